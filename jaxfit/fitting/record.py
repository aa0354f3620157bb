"""The data that a result keeps, for plots, intervals and comparisons."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.data import MOST_COPIED, Column, Observations, column
from jaxfit.fitting.model import Layout, broadcasts

_CHECKED = 1 << 12


class FitData(NamedTuple):
    """The data of a fit, as arguments for `fit`. Arrays that had a mask are masked arrays."""

    x: Any
    y: np.ndarray
    sigma: np.ndarray | None
    weights: np.ndarray | None
    nan_policy: str

    @property
    def used(self) -> np.ndarray:
        """Which entries of `y` were fitted."""
        x = self.x.values() if isinstance(self.x, dict) else self.x
        x = [self.x] if isinstance(self.x, np.ndarray) else x
        x = [row for a in x for row in (a if a.shape[1:] == self.y.shape else [a])]  # a stack
        used = np.broadcast_to(self.weights is None or self.weights != 0, self.y.shape)
        for array in self.y, self.sigma, self.weights, *x:
            if array is not None and broadcasts(array.shape, self.y.shape):
                used = used & ~np.ma.getmaskarray(array) & ~np.isnan(np.ma.getdata(array))
        return used


class Record:
    """Copies of small arrays. A large one is shared with the caller, and sampled to see changes."""

    def __init__(self, layout: Layout, x: Sequence[Column], observed: Observations) -> None:
        self.layout, self.omit, self.variables = layout, observed.omit, len(x)
        spread = [observed.spread] if observed.spread else []
        self.columns = [_kept(source) for source in (*x, observed.y, *spread)]
        self.samples = self._sample()

    def data(self) -> FitData:
        if not self.columns:
            raise ValueError("the data were in a file or on a device, and were not pickled")
        if self._sample() != self.samples:
            raise ValueError("the data have been changed in place since the fit: fit them again")
        try:
            columns = [c if _in_memory(c) else column(*c[:2]) for c in self.columns]
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError("the data cannot be read again: keep their file open") from error
        arrays = [v if mask is None else np.ma.array(v, mask=mask) for _, v, mask in columns]
        x: Any = tuple(arrays[: self.variables])
        if not isinstance(self.layout, int):
            x = x[0] if self.layout is None else dict(zip(self.layout, x, strict=True))
        last = {self.columns[-1].name: arrays[-1]}
        policy = "omit" if self.omit else "raise"
        return FitData(x, arrays[self.variables], last.get("sigma"), last.get("weights"), policy)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would write out every repeat in a broadcast array."""
        if not all(map(_in_memory, self.columns)):
            return {**vars(self), "columns": []}
        return {**vars(self), "columns": [(*_compact(c), c.values.shape) for c in self.columns]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = [Column(n, np.broadcast_to(v, shape), m) for n, v, m, shape in state["columns"]]
        vars(self).update(state, columns=columns)

    def _sample(self) -> list[bytes]:
        large = [c.values for c in self.columns if _in_memory(c) and c.values.size > MOST_COPIED]
        return [a.flat[:: a.size // _CHECKED | 1].tobytes() for a in large]


def _in_memory(source: Column) -> bool:
    return type(source.values) is np.ndarray


def _kept(source: Column) -> Column:
    name, values, mask = source
    if not _in_memory(source) or values.size > MOST_COPIED:
        return source
    return Column(name, values.copy(), None if mask is None else mask.copy())


def _compact(source: Column) -> Column:
    once = tuple(slice(None if stride else 1) for stride in source.values.strides)
    return source._replace(values=source.values[once])
