"""The commands and their options."""

import inspect
import re
import sys
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from typer import Argument, Option

from jaxfit.backend.precision import in_float64
from jaxfit.cli import BAD_INPUT, FAILED_FIT, arguments, fits, output
from jaxfit.cli.points import Roles, fitted_columns, gather
from jaxfit.cli.sources import Format
from jaxfit.cli.table import Table
from jaxfit.cli.text import abridged
from jaxfit.fitting.noise import LOSSES
from jaxfit.models import LIBRARY

app = typer.Typer(
    help="Fit models to tables. Exits with 2 for bad input, and with 3 if a fit fails.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@in_float64
def run(words: Sequence[str]) -> None:
    """Run a command and exit. A warning or a user's error is one line of standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _tell(message)
        try:
            app(list(words), prog_name="jaxfit")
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
    y: Annotated[Texts, _option("COLUMN", "What is fitted. Repeat it, or use * and ?.")] = None,
    xs: Annotated[Texts, Option("--x", metavar="COLUMN", help="What the model calls x.")] = None,
    sigma: Annotated[Texts, _option("COLUMN|NUMBER", "True standard deviations of y.")] = None,
    sigma_x: Annotated[Texts, _option("COLUMN|NUMBER", "Standard deviations of x.")] = None,
    start: Annotated[Texts, _option("a=1,k=2", "Starts. The others are searched for.")] = None,
    bounds: Annotated[Texts, _option("a=0:5,k=0:", "Lower and upper bounds.")] = None,
    fixed: Annotated[Texts, _option("c=0", "Parameters that are not fitted.")] = None,
    tied: Annotated[Texts, _option("b=2*a", "Parameters that follow from others.")] = None,
    shared: Annotated[Texts, _option("k,c", "Parameters that all groups have in common.")] = None,
    derived: Annotated[Texts, _option("half=log(2)/k", "Quantities to report too.")] = None,
    loss: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(LOSSES)}.")] = "l2",
    noise: Annotated[Text, _option("NAME", f"One of {arguments.NOISES}.")] = None,
    search: Annotated[
        bool | None, Option(help="Search in any case, or never. By default, when in doubt.")
    ] = None,
    intervals: Annotated[
        Literal["wald", "profile", "bootstrap"] | None, Option(help="Add confidence intervals.")
    ] = None,
    level: Annotated[float, Option(help="The confidence of the intervals.")] = 0.95,
    by: Annotated[Texts, _option("COLUMN", "Fit each group of rows on its own.")] = None,
    plot: Annotated[Path | None, _option("FILE", "Save a .png, .pdf or .svg.")] = None,
    out: Annotated[Path | None, _option("FILE", "Save a .csv, .tsv, .xlsx or .json.")] = None,
    save: Annotated[Path | None, _option("FILE", "Save the result, for jaxfit.load.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the report.")] = False,
    nan_policy: Annotated[Literal["raise", "omit"], Option(help="For missing values.")] = "raise",
    missing: Annotated[Texts, _option("TEXT", "A cell that stands for no value.")] = None,
    skip: Annotated[Texts, _option("2,7-9", "Lines to leave out.")] = None,
    keep: Annotated[Texts, _option("41", "Lines that are data, though they look odd.")] = None,
    sep: Annotated[Text, _option("CHARACTER", "Between cells; also 'tab' or 'space'.")] = None,
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal mark.")] = None,
    thousands: Annotated[Text, _option("CHARACTER", "The mark between thousands.")] = None,
    encoding: Annotated[Text, _option("NAME", "Of text that is not Unicode or cp1252.")] = None,
    sheet: Annotated[Text, _option("NAME", "By default the first that has --y.")] = None,
    date_format: Annotated[Text, _option("%d/%m/%Y", "For dates that are ambiguous.")] = None,
    time_unit: Annotated[
        Literal["ms", "s", "min", "h", "d"] | None, Option(help="Of dates and times.")
    ] = None,
    time_origin: Annotated[Text, _option("TIME", "Time zero; by default the earliest.")] = None,
) -> None:
    """Fit a model to a table: jaxfit fit data.csv --model "a*exp(-k*t) + c" --y signal

    Names in the model that are columns are variables, and the rest are parameters.
    """
    output.check("--out", out, output.TABLES, file)
    output.check("--plot", plot, output.FIGURES, file)
    output.check("--save", save, (), file)
    if save and save.resolve() in [path.resolve() for path in (out, plot) if path]:
        raise ValueError("--save needs a file of its own")
    noise_model, trials = arguments.noise(noise)
    choices = [fits.choose(text) for text in dict.fromkeys(model)]
    if choices[1:] and loss not in ("l2", "poisson"):
        raise ValueError("models are compared only with --loss l2 or poisson")
    if not 0 < level < 1:
        raise ValueError(f"--level must lie between 0 and 1, such as 0.95, not {level:g}")
    ties = arguments.formulas("--tied", tied, "b=2*a")
    names = arguments.parameter_names(choices, ties)
    given = {
        "p0": arguments.by_name("--start", start, float, "a=1.5", names),
        "bounds": arguments.by_name("--bounds", bounds, arguments.limits, "a=0:5 or a=0:", names),
        "fixed": arguments.by_name("--fixed", fixed, float, "a=1.5", names),
        "tied": arguments.known("--tied", ties, names),
        "shared": arguments.known("--shared", dict.fromkeys(arguments.items(shared)), names),
    }
    asked = arguments.derived(derived, names)
    extras = fits.Extras((level, intervals) if intervals else None, asked)
    if thousands not in {None, ",", ".", "'", " "} or (thousands and thousands == decimal):
        raise ValueError("--thousands must be a comma, point, ' or space, and unlike --decimal")
    form = Format(
        skip=arguments.lines("--skip", skip),
        keep=arguments.lines("--keep", keep),
        sep=arguments.separator(sep),
        decimal=decimal,
        thousands=thousands,
        missing=missing or (),
        encoding=encoding,
        sheet=sheet,
        date_format=date_format,
        time_unit=time_unit,
        time_origin=time_origin,
    )
    x, *others = xs or [""]
    if others:
        raise ValueError("--x names one column: write the names of any others in the model")
    y, sigma, by = y or ["y"], sigma or [], by or []
    wanted = [*y, x, *sigma, *by, *(name for c in choices for name in c.open_names)]
    table = Table(file, form, list(filter(None, wanted)))

    data: dict[str, Any] = {}
    errors: dict[str, list[list[int]]] = {}
    for key, texts in {"sigma": sigma, "sigma_x": sigma_x, "trials": trials and [trials]}.items():
        option = "--noise" if key == "trials" else f"--{key.replace('_', '-')}"
        match texts:
            case [text] if not table.matches(text) and arguments.is_number(text):
                data[key] = float(text)
            case [_, *_]:
                errors[key] = [[*chain(*table.headings(t, option, ()).values())] for t in texts]
    grouping = [table.find(name, "--by") for name in by]
    # A Gaussian's sigma is not the column of errors.
    parameters = {*sigma, *(name for each in given.values() for name in each)}
    bound = [fits.bind(choice, table, x, y, parameters) for choice in choices]
    if x and not any("x" in variables for variables in bound):
        raise ValueError(f"--x binds {x!r} to x, but no model reads x")
    inputs = list(dict.fromkeys(i for variables in bound for i in variables.values()))
    if sigma_x and len(inputs) != 1:
        raise ValueError(
            f"--sigma-x needs one variable, but the model reads {table.listed(inputs)}"
        )
    taken = {*grouping, *inputs, *chain(*chain(*errors.values()))}
    roles = Roles.of(table, fitted_columns(table, y, taken), inputs, errors, grouping)
    points = gather(table, roles, nan_policy == "omit", loss == "poisson")
    data |= {"y": points.y, **points.errors}
    if (groups := points.groups) is None and shared:
        raise ValueError("--shared needs several groups: give --by, or more than one --y")

    headings = abridged([*map(repr, roles.y)], 30)
    report = [
        f"Data: {np.count_nonzero(np.bincount(points.lines)):,} rows. Fitted column: {headings}"
    ]
    if unused := table.listed(set(range(len(table.names))) - taken - set(roles.fitted)):
        report.append(f"Columns not used: {unused}")
    notes = list(dict.fromkeys(table.notes))
    for note in notes:
        _tell(note)

    results, each = {}, {}
    for choice, variables in zip(choices, bound, strict=True):
        data["x"] = {name: points.variables[i] for name, i in variables.items()}
        options: dict[str, Any] = {
            "loss": loss,
            "noise": noise_model,
            "search": "auto" if search is None else search,
        }
        options |= arguments.for_model(choice, given)
        if groups is None:
            result = fits.fit_one(choice.model, data, points.lines, **options)
            found = fits.described(result, extras)
        else:
            found, result = fits.fit_groups(
                choice,
                data,
                points.codes,
                len(groups),
                extras,
                bool(shared or save or plot),
                **options,
            )
            found |= {"by": points.grouping, "groups": groups}
        found["variables"] = {name: table.names[i] for name, i in variables.items()}
        found["units"] = {table.names[i]: unit for i, unit in table.units.items() if unit}
        found["y"] = list(roles.y) if len(roles.y) > 1 else table.names[roles.fitted[0]]
        if plot or save:
            fits.label(result, table, [*variables.values()], roles.fitted, points)
        results[choice.text], each[choice.text] = result, found
        report += [] if json else output.report(found, choice.model, result, bool(out))
    if choices[1:]:
        ranking, found = fits.compared(each)
        report.append(f"\n{ranking}")
        for text in each if np.ndim(ranking.best) else ():
            if won := list(map(repr, found["groups"][ranking.best == text])):
                report.append(f"{text} is best for {abridged(won)}")
    found["notes"] = notes
    if np.any(found["success"]):
        best = next(results[text] for text in each if each[text]["model"] == found["model"])
        if out:
            output.save_table(out, found)
        if save:
            best.save(save)
        if plot:
            output.save_figure(plot, best)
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
