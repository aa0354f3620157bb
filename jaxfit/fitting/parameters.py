"""Starts, bounds and fixed values, from the forms that users give to arrays."""

import difflib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.data import column, filled
from jaxfit.fitting.model import Model, Shape, broadcasts


class Parameters(NamedTuple):
    """Each array has one row per fit, or a single row that all fits share."""

    names: tuple[str, ...]
    free: tuple[int, ...]  # positions in `names`
    start: np.ndarray  # (rows, len(names)), fixed values included
    bounds: np.ndarray | None  # (rows, 2, len(names))
    invalid: np.ndarray | None  # (rows,): fits whose own start or bounds are bad
    missing: tuple[int, ...] | None = None  # positions whose start is only a placeholder

    def rows(self, rows: Any) -> "Parameters":
        """Those of some fits."""
        start, bounds, invalid = (a if a is None else take(a, rows) for a in self[2:5])
        return self._replace(start=start, bounds=bounds, invalid=invalid)  # type: ignore[arg-type]


def parameters(
    names: tuple[str, ...],
    model: Model,
    p0: Any,
    bounds: Any,
    fixed: Any,
    batch: Shape = (),
) -> Parameters:
    """Check and arrange. A bad value that all fits share raises; one of a single fit is marked."""
    given = _starts(names, p0)
    if bounds is None and fixed is None and names and not model.bounds:  # the usual call
        plain = [given.get(name) for name in names]
        if all(isinstance(value, (float, int)) and math.isfinite(value) for value in plain):
            return Parameters(
                names, (*range(len(names)),), np.array([plain], float), None, None, ()
            )
    fixed = _by_name("fixed", fixed, names, '{"c": 0.0}')
    usual = {name: pair for name, pair in model.bounds.items() if name not in fixed}
    bounds = {**usual, **_by_name("bounds", bounds, names, '{"k": (0, None)}')}
    defaults = model.defaults
    free = tuple([i for i, name in enumerate(names) if name not in fixed])
    if not free:
        raise ValueError(
            "the model has no free parameters: " + ("all are fixed" if names else "it takes only x")
        )
    invalid: Any = False

    def require(good: Any, message: str) -> None:
        nonlocal invalid
        if isinstance(good, np.ndarray):
            invalid = invalid | ~good
        elif not good:
            raise ValueError(
                message.format(name=name, value=value, low=low, high=high, argument=argument)
            )

    starts, lows, highs = [], [], []
    for name in names:
        value, low, high, argument = None, -np.inf, np.inf, "fixed" if name in fixed else "p0"
        if bounds.get(name) is not None:
            low, high = _pair(name, bounds[name], batch)
            usable = (low <= high) & (low < np.inf) & (high > -np.inf)
            require(
                usable,
                "bounds for {name} are ({low}, {high}): need a finite point, and lower ≤ upper",
            )
        if name in fixed or given.get(name) is not None:
            value = _number(argument, name, (fixed if name in fixed else given)[name], batch)
            require(abs(value) < np.inf, "{argument} for {name} is {value}: it must be finite")
            require(
                (low <= value) & (value <= high),
                "{argument} for {name} is {value}, outside its bounds ({low}, {high}): move either",
            )
        else:
            value = defaults.get(name, 1.0)
            value = inside(value, low, high) if name in bounds else value
        starts.append(value)
        lows.append(low)
        highs.append(high)

    limits = _rows(lows + highs, batch).reshape(-1, 2, len(names)) if bounds else None
    marked = None if invalid is False else np.broadcast_to(invalid, batch).ravel()
    missing = tuple([i for i in free if given.get(names[i]) is None and names[i] not in defaults])
    return Parameters(names, free, _rows(starts, batch), limits, marked, missing)


def inside(value: Any, low: Any, high: Any) -> Any:
    """`value` if it is strictly within the bounds; otherwise a point that is."""
    with np.errstate(invalid="ignore"):
        middle = np.where(np.isinf(high), low + np.maximum(abs(low), 1), low / 2 + high / 2)
        middle = np.where(np.isinf(low), high - np.maximum(abs(high), 1), middle)
    return np.where((low < value) & (value < high), value, middle)[()]


def take(array: np.ndarray, rows: Any) -> np.ndarray:
    """Those rows of an array that has one row per fit, or the single row that they share."""
    return array if len(array) == 1 else array[rows]


def _starts(names: tuple[str, ...], p0: Any) -> Mapping[str, Any]:
    if p0 is None or hasattr(p0, "keys"):
        return _by_name("p0", p0, names, "")
    if not isinstance(p0, list | tuple):
        p0 = np.atleast_1d(p0)
        p0 = p0.tolist() if p0.ndim == 1 else p0
    if len(p0) != len(names):
        raise ValueError(
            f"p0 has {len(p0)} entries, but the model has {len(names)} parameters "
            f"({', '.join(names)}): give one for each, or a mapping by name. Each entry is one "
            "number, or in a batch one for each fit; for a vector of parameters write f(x, *p)"
        )
    return dict(zip(names, p0, strict=True))


def _by_name(argument: str, values: Any, names: tuple[str, ...], example: str) -> Mapping[str, Any]:
    if values is None:
        return {}
    if not hasattr(values, "keys"):
        raise TypeError(f"{argument} must be a mapping by name, such as {example}")
    values = dict(values)
    for key in values:
        if key not in names:
            close = difflib.get_close_matches(str(key), names, n=1)
            raise ValueError(
                f"{argument} names {key!r}, but the parameters are {', '.join(names)}"
                + (f". Did you mean {close[0]!r}?" if close else "")
            )
    return values


def _pair(name: str, pair: Any, batch: Shape) -> tuple[Any, Any]:
    try:
        low, high = pair
    except (TypeError, ValueError):
        raise TypeError(
            f"bounds for {name} must be (lower, upper), with None for no bound"
        ) from None
    return (
        -np.inf if low is None else _number("bounds", name, low, batch),
        np.inf if high is None else _number("bounds", name, high, batch),
    )


def _number(argument: str, name: str, value: Any, batch: Shape) -> Any:
    """A float, or an array with one value per fit."""
    if isinstance(value, float | int):
        return float(value)
    array = filled(column(f"{argument} for {name}", value)).astype(float)
    if array.size == 1:
        return array.item()
    if array.ndim != len(batch) or not broadcasts(array.shape, batch):
        wanted = f"a scalar or the batch's shape {batch}" if batch else "a scalar"
        raise ValueError(f"{argument} for {name} has shape {array.shape}: it must be {wanted}")
    return array


def _rows(values: list[Any], batch: Shape) -> np.ndarray:
    if not batch or not any(map(np.ndim, values)):
        return np.array([values])
    return np.stack([np.broadcast_to(value, batch).ravel() for value in values], -1)
