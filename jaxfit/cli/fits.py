"""From the text of a model and the columns of a table to fits."""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxfit.cli.table import Table, abridged
from jaxfit.criteria import Criteria
from jaxfit.fitting.api import fit, fit_batch
from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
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
    choice: Choice, table: Table, x: str | None, y: int, parameters: Collection[str]
) -> dict[str, int]:
    """The column of each variable. `parameters` are known not to be columns."""
    bound = {"x": table.find(x, "--x")} if x and "x" in choice.open_names else {}
    names = [name for name in choice.open_names if name not in (*bound, *parameters)]
    bound |= {name: table.find(name, "--model") for name in names if name in table.names}
    if y in bound.values():
        raise ValueError(f"{table.names[y]!r} is the fitted column: call it otherwise in the model")
    for name in names:  # in another case, but T is a parameter if t has taken the column
        if name not in bound and set(table.matches(name)) - {y, *bound.values()}:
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
    spare = [name for i, name in enumerate(table.names) if i not in (y, *bound.values())]
    for name in names:
        if name not in bound and (close := difflib.get_close_matches(name, spare, 1, 0.7)):
            table.notes.append(f"{name} is a parameter. Did you mean the column {close[0]!r}?")
    return bound


def complete_rows(table: Table, values: Mapping[int, np.ndarray], omit: bool) -> np.ndarray:
    """Which rows have a value in each of these columns."""
    kept = np.ones(len(table.lines), bool)
    for column, numbers in values.items():
        kept &= ~np.isnan(numbers)
        if not omit:
            fault = "is a missing value. Leave out all such lines with --nan-policy omit"
            table.require(column, kept, fault)
    if not kept.any():
        raise ValueError(f"no line has a value in each of {table.listed(values)}")
    known = np.array([numbers[kept] for numbers in values.values()])
    if kept.sum() > 5 and np.allclose(known[:, :-1].sum(1), known[:, -1], 1e-4, 0):
        last = table.lines[kept][-1]
        raise ValueError(
            f"line {last} is the total of those above: leave it out with --skip {last}"
        )
    if dropped := table.lines[~kept].tolist():
        table.notes.append(f"Left out for a missing value: line {abridged(dropped)}.")
    return kept


def fit_one(model: Model, data: dict[str, Any], lines: np.ndarray, **options: Any) -> FitResult:
    """The result, even of a failure."""
    try:
        return fit(model, **data, **options)
    except FitError as error:
        return error.result
    except ValueError as error:
        message = re.sub(r"data index (\d+)", lambda m: f"line {lines[int(m[1])]}", str(error))
        raise ValueError(message) from None


def described(result: FitResult, intervals: tuple[float, str] | None) -> dict[str, Any]:
    found = fields(result) | {"estimated": result.estimated}
    if result.success is False:  # the last state is no answer
        found["params"] = dict.fromkeys(result.names, np.nan)
    elif intervals:
        found["level"], found["method"] = intervals
        found["intervals"] = result.confidence_intervals(*intervals)
    return found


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
    intervals: tuple[float, str] | None,
    **options: Any,
) -> dict[str, Any]:
    """The fields of one fit for each of `count` groups, from batches in which padding is masked."""
    sizes, order = np.bincount(codes, minlength=count), np.argsort(codes, kind="stable")
    starts = sizes.cumsum() - sizes
    # One long group must not pad thousands of short ones, so very unequal lengths are run apart.
    apart = count * sizes.max() > max(4 * len(codes), _FREE_PADDING)
    classes = np.log2(sizes + 16).astype(int) // 2 * apart
    members, parts = [np.flatnonzero(classes == each) for each in np.unique(classes)], []
    for groups in members:
        places = np.arange(max(int(sizes[groups].max()), len(choice.names)))
        padding = places >= sizes[groups, None]
        rows = order.take(starts[groups, None] + places * ~padding, mode="clip")
        batch = {key: values[rows] for key, values in data.items() if key != "x"}
        batch["y"] = np.ma.array(batch["y"], mask=padding)
        x = {name: values[rows] for name, values in data["x"].items()}
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # the report names them
            result = fit_batch(choice.model, x, **batch, **options)
        parts.append(described(result, intervals))
    back = np.argsort(np.concatenate(members))

    def joined(*each: Any) -> Any:
        if isinstance(each[0], dict):
            return {key: joined(*(part[key] for part in each)) for key in each[0]}
        if isinstance(each[0], tuple):
            return tuple(map(joined, *each, strict=False))
        return np.concatenate(each)[back] if isinstance(each[0], np.ndarray) else each[0]

    return joined(*parts)
