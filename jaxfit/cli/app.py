"""The commands and their options."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from typer import Argument, Option

from jaxfit.cli import BAD_INPUT, FAILED_FIT, fits, output
from jaxfit.cli.table import Format, abridged, read
from jaxfit.fitting.noise import LOSSES
from jaxfit.models import LIBRARY

app = typer.Typer(
    help="Fit models to tables. Exits with 2 for bad input, and with 3 if a fit fails.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def run(arguments: Sequence[str]) -> None:
    """Run a command and exit. A warning or a user's error is one line of standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _tell(message)
        try:
            app(list(arguments), prog_name="jaxfit")
        except (OSError, TypeError, ValueError) as error:
            _tell(re.sub(r"\bp0\b(?=,| for|:| \()", "--start", str(error)))
            sys.exit(BAD_INPUT)


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, show_default=False)


Text = str | None
Texts = list[str] | None


@app.command()
def fit(
    file: Annotated[Path, Argument(help="CSV, TSV, spaced columns, .xlsx, or - for stdin.")],
    model: Annotated[list[str], _option("TEXT", "An expression or a name. Repeat to compare.")],
    y: Annotated[str, Option(metavar="COLUMN", help="What is fitted.")] = "y",
    x: Annotated[Text, _option("COLUMN", "The column that the model calls x.")] = None,
    sigma: Annotated[Text, _option("COLUMN|NUMBER", "True standard deviations of y.")] = None,
    start: Annotated[Texts, _option("a=1,k=2", "Starts. The others are searched for.")] = None,
    bounds: Annotated[Texts, _option("a=0:5,k=0:", "Lower and upper bounds.")] = None,
    fixed: Annotated[Texts, _option("c=0", "Parameters that are not fitted.")] = None,
    loss: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(LOSSES)}.")] = "l2",
    search: Annotated[
        bool | None, Option(help="Search in any case, or never. By default, when in doubt.")
    ] = None,
    intervals: Annotated[
        Literal["wald", "profile", "bootstrap"] | None, Option(help="Add confidence intervals.")
    ] = None,
    level: Annotated[float, Option(help="The confidence of the intervals.")] = 0.95,
    by: Annotated[Text, _option("COLUMN", "Fit each group of rows on its own.")] = None,
    plot: Annotated[Path | None, _option("FILE", "Save a .png, .pdf or .svg.")] = None,
    out: Annotated[Path | None, _option("FILE", "Save a .csv, .tsv, .xlsx or .json.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the report.")] = False,
    nan_policy: Annotated[Literal["raise", "omit"], Option(help="For missing values.")] = "raise",
    missing: Annotated[Texts, _option("TEXT", "A cell that stands for no value.")] = None,
    skip: Annotated[Texts, _option("2,7-9", "Lines to leave out.")] = None,
    sep: Annotated[Text, _option("CHARACTER", "Between cells; also 'tab' or 'space'.")] = None,
    decimal: Annotated[Literal[".", ","], Option(help="The decimal mark.")] = ".",
    thousands: Annotated[str, _option("CHARACTER", "The mark between thousands.")] = "",
    encoding: Annotated[str, Option(metavar="NAME", help="Of a text file.")] = "utf-8",
    sheet: Annotated[Text, _option("NAME", "Of a workbook; by default the first.")] = None,
) -> None:
    """Fit a model to a table: jaxfit fit data.csv --model "a*exp(-k*t) + c" --y signal

    Names in the model that are columns are variables, and the rest are parameters.
    """
    output.check("--out", out, output.TABLES, file)
    output.check("--plot", plot, output.FIGURES, file)
    choices = [fits.choose(text) for text in dict.fromkeys(model)]
    if choices[1:] and loss not in ("l2", "poisson"):
        raise ValueError("models are compared only with --loss l2 or poisson")
    if not 0 < level < 1:
        raise ValueError(f"--level must lie between 0 and 1, such as 0.95, not {level:g}")
    given = {
        "p0": _by_name("--start", start, float, "a=1.5", choices),
        "bounds": _by_name("--bounds", bounds, _limits, "a=0:5, or a=0: for an open side", choices),
        "fixed": _by_name("--fixed", fixed, float, "a=1.5", choices),
    }
    sep = {"tab": "\t", r"\t": "\t", "space": " "}.get(sep or "", sep)
    if sep and (len(sep.encode()) > 1 or sep in '"\r\n'):
        raise ValueError(f"--sep must be one ASCII character, tab or space, not {sep!r}")
    if thousands not in {"", ",", ".", "'", " "} - {decimal}:
        raise ValueError("--thousands must be a comma, point, ' or space, and unlike --decimal")
    form = Format(_lines(skip), sep, decimal, thousands, missing or (), encoding, sheet)
    wanted = [y, x, sigma, by, *(name for c in choices for name in c.open_names)]
    table = read(file, form, list(filter(None, wanted)))

    columns = {"y": table.find(y, "--y")}
    # A Gaussian's sigma is not the column of errors.
    parameters = {sigma or "", *(name for each in given.values() for name in each)}
    bound = [fits.bind(choice, table, x, columns["y"], parameters) for choice in choices]
    if x and not any("x" in variables for variables in bound):
        raise ValueError(f"--x binds {x!r} to x, but no model reads x")
    options: dict[str, Any] = {"loss": loss, "search": "auto" if search is None else search}
    if sigma and not table.matches(sigma) and Format().number(sigma) is not None:
        options["sigma"] = Format().number(sigma)
    elif sigma:
        columns["sigma"] = table.find(sigma, "--sigma")
    used = [*(i for variables in bound for i in variables.values()), *columns.values()]
    values = {i: table.numbers(i) for i in dict.fromkeys(used)}
    if "sigma" in columns:
        table.require(columns["sigma"], ~(values[columns["sigma"]] <= 0), "must be positive")
    if loss == "poisson":
        table.require(columns["y"], ~(values[columns["y"]] < 0), "is a negative count")
    checked = values
    if by:
        codes, groups = table.groups(grouping := table.find(by, "--by"))
        checked = {grouping: np.where(codes < 0, np.nan, 0), **values}
    kept = fits.complete_rows(table, checked, nan_policy == "omit")

    report = [f"Data: {kept.sum():,} rows. Fitted column: {table.names[columns['y']]!r}"]
    if unused := table.listed(i for i in range(len(table.names)) if i not in checked):
        report.append(f"Columns not used: {unused}")
    notes = list(dict.fromkeys(table.notes))
    for note in notes:
        _tell(note)

    results: dict[str, Any] = {}
    each, asked = {}, (level, intervals) if intervals else None
    for choice, variables in zip(choices, bound, strict=True):
        data: dict[str, Any] = {key: values[i][kept] for key, i in columns.items()}
        data["x"] = {name: values[i][kept] for name, i in variables.items()}
        for key, named in given.items():
            options[key] = {name: value for name, value in named.items() if name in choice.names}
        if by:
            found = fits.fit_groups(choice, data, codes[kept], len(groups), asked, **options)
            found |= {"by": table.names[grouping], "groups": groups}
        else:
            results[choice.text] = fits.fit_one(choice.model, data, table.lines[kept], **options)
            found = fits.described(results[choice.text], asked)
        found["variables"] = {name: table.names[i] for name, i in variables.items()}
        each[choice.text] = found = found | {"y": table.names[columns["y"]]}
        report += [] if json else output.report(found, results.get(choice.text), bool(out))
    if choices[1:]:
        ranking, found = fits.compared(each)
        report.append(f"\n{ranking}")
        for text in each if by else ():
            if won := list(map(repr, groups[ranking.best == text])):
                report.append(f"{text} is best for {abridged(won)}")
    found["notes"] = notes
    if out and np.any(found["success"]):
        output.save_table(out, found)
    if plot and np.any(found["success"]):
        output.save_figure(plot, found, None if by else results[found.get("best", model[0])])
    print(output.as_json(found) if json else "\n".join(report))
    if failures := list(output.failures(found)):
        _tell("\njaxfit: ".join(failures))
        raise typer.Exit(FAILED_FIT)


@app.command()
def models() -> None:
    """List the models that --model takes by name."""
    for name, factory in LIBRARY.items():
        summary = (inspect.getdoc(factory) or "").partition("\n")[0]
        print(f"{name}\n    {summary}\n    {factory()}")


@app.command()
def demo(plot: Annotated[Path, Option(help="The figure.")] = Path("out/demo.png")) -> None:
    """Fit real enzyme kinetics, then 100,000 simulated replicas."""
    from jaxfit.cli import demo

    demo.main(plot)


def _tell(message: Any) -> None:
    print(f"jaxfit: {message}", file=sys.stderr)


def _by_name(
    option: str, texts: Texts, parse: Callable[[str], Any], form: str, choices: list[fits.Choice]
) -> dict[str, Any]:
    values, names = {}, dict.fromkeys(name for choice in choices for name in choice.names)
    for text in ",".join(texts).split(",") if texts else ():
        name, _, value = map(str.strip, text.partition("="))
        try:
            values[name] = parse(value)
        except ValueError:
            raise ValueError(f"cannot read {text!r} in {option}: write {form}") from None
        if name not in names:
            raise ValueError(f"{option} names {name!r}, but the model has {', '.join(names)}")
    return values


def _limits(text: str) -> tuple[float | None, float | None]:
    low, high = (float(side) if side.strip() else None for side in text.split(":"))
    return low, high


def _lines(texts: Texts) -> list[range]:
    spans = []
    for text in ",".join(texts).split(",") if texts else ():
        ends = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text.strip())
        if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise ValueError(f"cannot read {text!r} in --skip: give lines from 1, as in 2,7-9")
        spans.append(span)
    return spans
