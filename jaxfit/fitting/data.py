"""Checking measurements, and turning sigma, weights, masks and NaNs into one weight per point."""

import datetime
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.arrays import namespace
from jaxfit.fitting.model import Layout, Model, broadcasts
from jaxfit.fitting.reweighting import saturated_poisson

MOST_COPIED = 1 << 18  # values in one array


class Column(NamedTuple):
    """One array that the user gave."""

    name: str
    values: np.ndarray
    mask: np.ndarray | None = None


def column(name: str, value: Any, lazy: bool = False) -> Column:
    """`value` as real numbers, in their own dtype and not copied.

    If `lazy`, a large array in a file or on an accelerator is left there, to be sliced.
    """
    if (type(value) is np.ndarray and value.dtype.kind == "f") or (lazy and is_elsewhere(value)):
        return Column(name, value)
    try:
        if _is_sliceable(value) and not hasattr(value, "__array__"):
            value = value[...]
        masked_rows = isinstance(value, list | tuple) and value and np.ndim(value[0])
        array = np.ma.asarray(value) if masked_rows else np.asanyarray(value)
        if array.dtype == object and value is not None:
            array = _from_objects(array, value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        remedy = {
            "c": "stack its real and imaginary parts",
            "M": "dates need a start and a unit, as in (t - t.min()) / np.timedelta64(1, 'D')",
            "m": "durations need a unit, as in t / np.timedelta64(1, 's')",
        }.get(array.dtype.kind, "convert it first")
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}: {remedy}")
    mask = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    return Column(name, np.asarray(array), mask)


def is_elsewhere(value: Any) -> bool:
    if not _is_sliceable(value) or len(value.shape) < 2:
        return False
    if isinstance(value, jax.Array):
        return _on_accelerator(value)
    stored = isinstance(value, np.memmap) or not isinstance(value, np.ndarray)
    return stored and math.prod(value.shape) > MOST_COPIED


def _is_sliceable(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf" and hasattr(value, "__getitem__")


def _on_accelerator(array: jax.Array) -> bool:
    return next(iter(array.devices())).platform != "cpu"


def _from_objects(array: np.ndarray, source: Any) -> np.ndarray:
    """Floats, with pandas' NA as NaN. Times give an empty array of their kind, to be refused."""
    if hasattr(source, "isna"):
        array = np.where(source.isna(), np.nan, array)
    for kind in set(map(type, array.flat)):
        if issubclass(kind, datetime.date | np.datetime64):
            return np.empty(0, "datetime64[s]")
        if issubclass(kind, datetime.timedelta | np.timedelta64):
            return np.empty(0, "timedelta64[s]")
    return array.astype(float)


def _columns_read(model: Model, frame: Any) -> tuple[str, ...]:
    """The named columns that the model uses, so that a gap or text in another costs nothing."""
    labels = tuple(key for key in frame.columns if isinstance(key, str) and model.reads(key))
    if not labels or not model.reads(""):  # only a function may read any key at all
        return labels
    try:
        names = model.names(labels, None)
    except ValueError:  # f(x, *p) cannot be tried without its p0
        return tuple(label for label in labels if frame[label].dtype.kind != "O")
    program = model.curve(names, labels, (frame.shape[:1],) * len(labels), np.dtype(float)).program
    slots = [*program.outputs, *(slot for step in program.instructions for slot in step.operands)]
    used = {slot.at - len(names) for slot in slots if slot.kind == "input"}
    return tuple(label for i, label in enumerate(labels) if i in used) or labels


def variables(model: Model, x: Any, lazy: bool = False) -> tuple[Layout, list[Column]]:
    """The arrays in `x` that the model can read, and how they were arranged."""
    layout: Layout
    if hasattr(x, "columns") and (labels := _columns_read(model, x)):
        x = {label: x[label] for label in labels}
    if type(x) is not np.ndarray and isinstance(x, Mapping):
        layout = tuple(filter(model.reads, x))
        columns = [column(f"x[{key!r}]", x[key], lazy) for key in layout]
    elif isinstance(x, tuple) and any(map(np.ndim, x)):
        layout, columns = len(x), [column(f"x[{i}]", part, lazy) for i, part in enumerate(x)]
    else:
        layout, columns = None, [column("x", x, lazy)]
    for source in columns:
        if not is_elsewhere(source.values):  # which is checked a slice at a time
            check_digits(source)
    return layout, columns


def check_digits(source: Column) -> None:
    """Past 2⁵³ float64 rounds whole numbers. It must keep five digits of their variation."""
    name, values, _ = source
    if values.dtype.kind not in "iu" or not values.size:
        return
    low, high = int(values.min()), int(values.max())
    if (size := max(-low, high)) > 1 << 53 and 0 < high - low < 2e-11 * size:
        raise ValueError(f"{name} varies too little for float64 to hold: subtract its first value")


def observations(
    y: Column,
    x: Sequence[Column],
    sigma: Any,
    weights: Any,
    loss: str,
    nan_policy: str,
    lazy: bool = False,
) -> "Observations":
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit", not {nan_policy!r}')
    spread = None
    if sigma is not None and weights is not None:
        raise ValueError("give sigma (true standard deviations) or weights (relative), not both")
    if sigma is not None or weights is not None:
        spread = column("weights", weights, lazy) if sigma is None else column("sigma", sigma, lazy)
        if loss == "poisson":
            raise ValueError(f"Poisson counts fix their own variance: leave out {spread.name}")
        if not broadcasts(spread.values.shape, y.values.shape):
            raise ValueError(
                f"{spread.name} has shape {spread.values.shape}, but y has shape {y.values.shape}: "
                "give a scalar or one value per point (or, for one per fit of a batch, add a last "
                "axis of 1)"
            )
    return Observations(y, x, spread, nan_policy == "omit", loss == "poisson")


# Called with the column, which of its entries are bad, what they are, and the remedy.
OnFault = Callable[[Column, np.ndarray, str, str], None]


def raise_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
    raise ValueError(
        f"{source.name} has {what}{first_index(bad, ' (first at index {})')}: {remedy}"
    )


def first_index(bad: np.ndarray, template: str) -> str:
    """`template` filled with the first true index of `bad`, or nothing for a scalar."""
    index = tuple(np.argwhere(bad)[0].tolist())
    return template.format(index[0] if len(index) == 1 else index) if index else ""


class Observations(NamedTuple):
    """The measurements, with columns that all broadcast to `y`."""

    y: Column
    x: Sequence[Column]
    spread: Column | None
    omit: bool  # NaNs
    counts: bool  # under a Poisson loss

    def root_weights(self, on_fault: OnFault) -> np.ndarray | None:
        """What each residual is multiplied by: zero for a point left out, None if all are one.

        A bad value at a point left out is no fault.
        """
        y, x, spread, omit, counts = self
        columns = [y, *x] if spread is None else [y, *x, spread]
        xp = namespace(*[c.values for c in columns])
        unclean = [c for c in columns if c.mask is not None or not xp.isfinite(c.values).all()]
        if spread is None and not unclean and not (counts and y.values.min(initial=0) < 0):
            return None
        dropped: Any = np.False_
        if spread and spread.name == "weights":
            dropped = spread.values == 0
        for source in unclean:
            if source.mask is not None:
                dropped = dropped | source.mask
            if omit:
                dropped = dropped | xp.isnan(source.values)

        def forbid(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
            if bad.any() and (bad := bad & ~dropped).any():
                on_fault(source, bad, what, remedy)

        for source in unclean:
            forbid(
                source, xp.isnan(source.values), "NaN entries", 'drop them with nan_policy="omit"'
            )
            forbid(
                source,
                xp.isinf(source.values),
                "infinite entries",
                "values must be finite; mask them",
            )
        if counts:
            forbid(
                y, y.values < 0, "negative entries", "Poisson counts cannot be; fit the raw counts"
            )
        roots: Any = 1.0
        if spread:
            forbid(spread, spread.values < 0, "negative entries", "correct or mask them")
            with np.errstate(all="ignore"):
                if spread.name == "sigma":
                    forbid(
                        spread,
                        spread.values == 0,
                        "zero entries",
                        "it must be positive; correct or mask them",
                    )
                    roots = 1 / spread.values.astype(float)
                else:
                    roots = xp.sqrt(spread.values.astype(float))
        return xp.where(dropped, 0.0, roots) if dropped.any() else xp.asarray(roots)

    def likelihood_terms(self, y: np.ndarray, roots: np.ndarray | None) -> tuple[Any, Any]:
        """The points used, and the part of the log-likelihood that no parameter changes.

        Both are sums along the last axis of `y`, to which `roots` broadcasts.
        """
        points, constant, xp = y.shape[-1], 0.0, namespace(y, roots)
        if roots is not None:
            roots = xp.atleast_1d(roots)
            repeats, used = points // roots.shape[-1], roots > 0
            points = used.sum(-1) * repeats
            constant = xp.log(xp.where(used, roots, 1)).sum(-1) * repeats
        if not self.counts:
            return points, constant - points * math.log(2 * math.pi) / 2
        counts = y if roots is None else xp.where(used & (y > 0) & (y < np.inf), y, 0)
        return points, saturated_poisson(counts).sum(-1)


def filled(source: Column) -> np.ndarray:
    """The values with NaN under the mask, so that what is hidden there can reach no result."""
    return source.values if source.mask is None else np.where(source.mask, np.nan, source.values)
