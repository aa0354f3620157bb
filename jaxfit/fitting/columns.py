"""The arrays that users give, as real numbers."""

import datetime
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxfit.arrays import namespace
from jaxfit.fitting.model import Shape, broadcasts

MOST_COPIED = 1 << 18  # values in one array


class Column(NamedTuple):
    """One array that the user gave."""

    name: str  # as error messages call it
    values: np.ndarray
    mask: np.ndarray | None = None  # true at the entries to leave out
    shared: bool = False  # in a batch: every fit has these values, whose first axis has length one

    def filled(self) -> np.ndarray:
        """The values with NaN under the mask, so that what is hidden there can reach no result."""
        return self.values if self.mask is None else np.where(self.mask, np.nan, self.values)

    def take(self, rows: Any) -> Column:
        """Some fits of a column from `as_rows`."""
        if self.shared:
            return self
        return Column(self.name, self.values[rows], None if self.mask is None else self.mask[rows])


def column(name: str, value: Any, lazy: bool = False, complex: bool = False) -> Column:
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
    if array.dtype.kind not in ("biufc" if complex else "biuf"):
        remedy = {
            "c": "only y and its sigma may be complex",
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


def check_digits(source: Column) -> None:
    """Past 2⁵³ float64 rounds whole numbers. It must keep five digits of their variation."""
    name, values = source.name, source.values
    if values.dtype.kind not in "iu" or not values.size:
        return
    low, high = int(values.min()), int(values.max())
    if (size := max(-low, high)) > 1 << 53 and 0 < high - low < 2e-11 * size:
        raise ValueError(f"{name} varies too little for float64 to hold: subtract its first value")


def raise_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"{source.name} has {what}{first_index(bad, ' (first at index {})')}: {remedy}"
    )


def first_index(bad: np.ndarray, template: str) -> str:
    """`template` filled with the first true index of `bad`, or nothing for a scalar."""
    index = tuple(np.argwhere(bad)[0].tolist())
    return template.format(index[0] if len(index) == 1 else index) if index else ""


def as_rows(source: Column, batch: Shape, rows: slice = slice(None)) -> Column:
    """Some or all of the fits in the shape (fits, points), or (1, points) if they share it."""
    name, values, mask, _ = source
    shape = values.shape
    shared = math.prod(shape[:-1]) == 1 and shape[:-1] != batch
    if not shared and not broadcasts(shape[:-1], batch):
        raise ValueError(
            f"{name} has shape {shape}, but its leading axes must be absent or match the "
            f"batch's {batch}. Pass several variables as a tuple or a mapping"
        )

    def reshape(array: Any) -> Any:
        if shared:
            return np.asanyarray(array[...]).reshape(1, *shape[-1:])
        if shape[:-1] != batch:
            array = namespace(array).broadcast_to(array[...], batch + shape[-1:])
        pieces = list(_pieces(array, (), *rows.indices(math.prod(batch))[:2]))
        xp = np.ma if np.ma.isMaskedArray(pieces[0]) else namespace(pieces[0])
        return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces)

    if is_elsewhere(values):
        return column(name, reshape(values), isinstance(values, jax.Array))._replace(shared=shared)
    return Column(name, reshape(values), None if mask is None else reshape(mask), shared)


def _pieces(array: Any, prefix: tuple[int, ...], first: int, end: int) -> Iterator[Any]:
    """Rows `first` to `end` of `array[prefix]`, with its leading axes flattened, by slicing."""
    inner = max(1, math.prod(array.shape[len(prefix) + 1 : -1]))
    (head, skipped), (tail, kept) = divmod(first, inner), divmod(end, inner)
    if skipped:
        yield from _pieces(array, (*prefix, head), skipped, min(inner, end - head * inner))
        head += 1
    if head < tail or first == end:
        piece = array[(*prefix, slice(head, tail))]
        yield (piece if isinstance(piece, jax.Array) else np.asanyarray(piece)).reshape(
            -1, array.shape[-1]
        )
    if kept and head <= tail:
        yield from _pieces(array, (*prefix, tail), 0, kept)
