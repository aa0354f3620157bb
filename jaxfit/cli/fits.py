"""From the text of a model and the columns of a table to fits."""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.cli.points import Points
from jaxfit.cli.sources import MOST_CELLS
from jaxfit.cli.table import Table
from jaxfit.cli.text import printable
from jaxfit.criteria import Criteria
from jaxfit.fitting.api import fit, fit_batch
from jaxfit.fitting.data.labels import Coordinate, Labels
from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.noise import Binomial
from jaxfit.fitting.results.export import fields
from jaxfit.fitting.results.fitted import FitWarning
from jaxfit.fitting.results.result import FitError, FitResult
from jaxfit.models import LIBRARY

_LIBRARY_TERM = re.compile(rf"\s*({'|'.join(LIBRARY)})\s*(?:\(\s*(\d*)\s*\))?\s*(?:\+(?=.)|$)")
_FREE_PADDING = 1 << 20  # points


class Choice(NamedTuple):
    """One --model, and the names in it that could be columns."""

    text: str
    model: Model
    names: tuple[str, ...]
    open_names: tuple[str, ...]


def choose(text: str) -> Choice:
    """An expression, which may start with a sum of library models."""
    terms, rest = [], text
    while term := _LIBRARY_TERM.match(rest):
        terms.append(term.groups())
        rest = rest[term.end() :]
    if rest and terms == [("constant", None)]:  # more likely a parameter of that name
        terms, rest = [], text
    parts = []
    for name, degree in terms:
        if degree and name != "polynomial":
            raise ValueError(f"{name} takes no number")
        parts.append(LIBRARY[name](int(degree)) if degree else LIBRARY[name]())
    own = [name for part in parts for name in part.parameters]
    if len(set(own)) < len(own):
        parts = [Model(part, prefix=f"m{i}_") for i, part in enumerate(parts, 1)]
        own = [name for part in parts for name in part.parameters]
    first, *others = [*parts, Model(rest)] if rest or not parts else parts
    model = sum(others, first)
    names = Expression(str(model)).names
    return Choice(text, model, names, tuple(name for name in names if name not in own))


def bind(
    choice: Choice, table: Table, x: str, fitted: list[str], parameters: Collection[str]
) -> dict[str, int]:
    """The column of each variable. `fitted` is `--y`, and `parameters` are no columns."""
    y = [i for name in fitted for i in table.matches(name)]
    bound = {"x": table.find(x, "--x")} if x and "x" in choice.open_names else {}
    names = [name for name in choice.open_names if name not in (*bound, *parameters)]
    bound |= {name: table.find(name, "--model") for name in names if name in table.names}
    for name in [table.names[i] for i in bound.values() if i in y]:
        raise ValueError(f"{name!r} is the fitted column: call it otherwise in the model")
    # Of the columns that a pattern offers for fitting, A and C are not the parameters a and c.
    y += [i for name in fitted for i in table.matches_pattern(name) if i or bound]
    # In another case, but T is a parameter if t has taken the column.
    loose = [n for n in names if n not in bound and set(table.matches(n)) - {*y, *bound.values()}]
    # Beside a column of times, the species or the wells A and C are not the parameters a and c.
    if bound or any(name[1:] for name in loose):
        loose = [name for name in loose if name[1:] or name == "x"]
    for name in loose:
        if set(table.matches(name)) - {*bound.values()}:
            bound[name] = table.find(name, "--model")
            label = table.names[bound[name]]
            table.notes.append(f"{name} is the column {label!r}. To fit it, give it a --start.")
    if "x" in names and "x" not in bound:
        raise ValueError(f"the model reads x: say with --x which of {table.listed()} that is")
    if not bound and choice.text.strip() != "constant":
        raise ValueError(
            f"the model has no variable: none of {', '.join(choice.names)} is among the columns "
            f"{table.listed()} of line {table.header}. Write x for a column and name it with --x, "
            "or see `jaxfit models` for the library"
        )
    spare = [name for i, name in enumerate(table.names) if i not in (*y, *bound.values())]
    for name in names:
        close = difflib.get_close_matches(name, spare, 1, 0.7) or [*{name.swapcase()} & {*spare}]
        if name not in bound and close:
            table.notes.append(f"{name} is a parameter. Did you mean the column {close[0]!r}?")
    return bound


class Extras(NamedTuple):
    """What is asked for beside the estimates."""

    intervals: tuple[float, str] | None  # the level and the method
    derived: Mapping[str, str]  # formulas by name


def fit_one(model: Model, data: dict[str, Any], lines: np.ndarray, **options: Any) -> FitResult:
    """The result, even of a failure."""
    try:
        return fit(model, **_arguments(data, options))
    except FitError as error:
        return error.result
    except ValueError as error:
        message = re.sub(r"data index (\d+)", lambda m: f"line {lines[int(m[1])]}", str(error))
        raise ValueError(message) from None


def described(result: FitResult, extras: Extras) -> dict[str, Any]:
    found: dict[str, Any] = fields(result) | {
        "estimated": result.estimated,
        "shared": list(result.shared),
        "noise": result.noise_parameters,
    }
    if result.success is False:  # the last state is no answer
        return found | {"params": dict.fromkeys(result.names, np.nan)}
    if extras.intervals:
        found["level"], found["method"] = extras.intervals
        found["intervals"] = result.confidence_intervals(*extras.intervals)
    for name, formula in extras.derived.items():
        if set(Expression(formula).names) <= set(result.names):  # another model may have them
            found.setdefault("derived", {})[name] = result.derived(formula)._asdict()
    return found


def label(result: FitResult, table: Table, x: list[int], y: list[int], points: Points) -> None:
    """Give the result the table's names, for its plots and its own tables."""
    names, dim = (
        {printable(table.label(i)) for i in y if table.names[i]},
        printable(points.grouping),
    )
    labels = Labels(
        tuple(printable(table.label(i)) for i in x), names.pop() if len(names) == 1 else ""
    )
    if points.groups is not None:
        groups = Coordinate((dim,), np.array([*map(printable, points.groups)], object), {})
        labels = labels._replace(dims=(dim,), coords={dim: groups}, levels=(dim,))
    result._traced = result._traced._replace(labels=labels)


def _arguments(data: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """All of those of `fit`. Trials are a column here, and there a part of the noise model."""
    merged = data | options
    if "trials" in merged:
        merged["noise"] = Binomial(merged.pop("trials"))
    return merged


class _Fitted(Criteria, SimpleNamespace):
    """Fields as a result, since the groups can come from several batches."""

    fingerprint = 0  # every model has the same rows


def compared(each: dict[str, dict[str, Any]]) -> tuple[Any, Any]:
    """The ranking, and the fields of the model that is most often best, with those of all."""
    from jaxfit.selection import compare

    ranking, found = compare({k: _Fitted(**v) for k, v in each.items()}), list(each.values())
    for one, difference, weight in zip(found, ranking.differences, ranking.weights, strict=True):
        one |= {"difference": difference, "weight": weight}
    return ranking, found[ranking.chosen.argmax()] | {"best": ranking.best, "comparison": found}


def fit_groups(
    choice: Choice,
    data: dict[str, Any],
    codes: np.ndarray,
    count: int,
    extras: Extras,
    together: bool,
    **options: Any,
) -> tuple[dict[str, Any], FitResult]:
    """One fit for each of `count` groups, from batches in which padding is masked.

    Returns the fields of all, and the batch with the most groups. If they must be fitted
    `together`, that is the only batch.
    """
    sizes = np.bincount(codes, minlength=count)
    order = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")  # by radix, if small
    starts = sizes.cumsum() - sizes
    # One long group must not pad thousands of short ones, so very unequal lengths are run apart.
    apart = count * sizes.max() > max(4 * len(codes), _FREE_PADDING)
    if together and count * sizes.max() > 2 * MOST_CELLS:
        raise ValueError("the groups differ too much in length for --shared, --save or --plot")
    classes = np.log2(sizes + 16).astype(int) // 2 * (apart and not together)
    members = sorted((np.flatnonzero(classes == each) for each in np.unique(classes)), key=len)
    parts = []
    for groups in members:
        places = np.arange(max(int(sizes[groups].max()), len(choice.names)))
        padding = places >= sizes[groups, None]
        rows = order.take(starts[groups, None] + places * ~padding, mode="clip")
        batch = jax.tree.map(lambda a, rows=rows: a[rows] if np.ndim(a) else a, data)
        batch["y"] = np.ma.array(batch["y"], mask=padding)
        batch["x"] = {name: batch["x"][name] for name in data["x"]}  # JAX sorted them
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # the report names them
            result = fit_batch(choice.model, **_arguments(batch, options))
        parts.append(described(result, extras))
    back = np.argsort(np.concatenate(members))

    def joined(*each: Any) -> Any:
        if isinstance(each[0], dict):
            return {key: joined(*(part[key] for part in each)) for key in each[0]}
        if isinstance(each[0], tuple):
            return tuple(map(joined, *each, strict=False))
        return np.concatenate(each)[back] if isinstance(each[0], np.ndarray) else each[0]

    return joined(*parts) if parts[1:] else parts[0], result
