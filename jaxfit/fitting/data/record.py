"""The data that a result keeps, for plots, intervals and comparisons."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.columns import MOST_COPIED, Column, column
from jaxfit.fitting.data.dataset import Dataset, weighting_column
from jaxfit.fitting.model import Shape, broadcasts
from jaxfit.fitting.model.forms import arranged
from jaxfit.fitting.noise import LEAST_SQUARES, LOSSES, Noise

_CHECKED = 1 << 12  # values of a large array
_NOTHING: Any = {"x": [], "auxiliary": (), "members": (), "y": None, "weighting": None}


class FitData(NamedTuple):
    """The data of a fit, as arguments for `fit`. Arrays that had a mask are masked arrays."""

    x: Any
    y: np.ndarray
    sigma: np.ndarray | None
    weights: np.ndarray | None
    nan_policy: str
    noise: Noise | None = None
    sigma_x: Any = None

    @property
    def used(self) -> np.ndarray:
        """Which entries of `y` were fitted."""
        x = self.x.values() if isinstance(self.x, dict) else self.x
        x = [column("x", array) for array in ([x] if isinstance(x, np.ndarray) else x)]
        own = self.noise if self.sigma is None and self.weights is None else None
        noise = own or LEAST_SQUARES
        y = abs(self.y)
        sigma, weights = (None if a is None else a.real for a in (self.sigma, self.weights))
        weighting = weighting_column(noise, sigma, weights, y.shape)
        if y.ndim > 2:  # the x of a batch has no axis of outputs
            x = [source for source in x if broadcasts(source.values.shape, y.shape)]
        return Dataset(x, column("y", y), weighting, noise).used()


class Record:
    """Copies of small arrays. A large one is shared with the caller, and sampled to see changes.

    Attributes:
        kept: The data set. Its columns are None if they were left behind by a pickle.
        weighting: The name of its weighting column, if it has one.
    """

    def __init__(self, data: Dataset) -> None:
        self.kept = data.map(_kept)
        self.weighting = data.weighting and data.weighting.name
        self.samples = self._sample()

    @property
    def in_memory(self) -> bool:
        return bool(self.kept.y) and all(map(_in_memory, self.kept.columns))

    @property
    def is_unchanged(self) -> bool:
        return self._sample() == self.samples

    def without_data(self, batch: Shape) -> Record:
        """The record of a batch of this shape, whose data cannot be read."""
        record = Record.__new__(Record)
        kept = self.kept._replace(**_NOTHING, batch=batch)
        vars(record).update(kept=kept, samples=[], weighting=self.weighting)
        return record

    def dataset(self) -> Dataset:
        """All of the data, read into memory."""
        if not self.kept.y:
            raise ValueError(
                "the data were not kept: they were changed in place after the fit, or were in a "
                "file or on a device, and were not pickled or saved"
            )
        if not self.is_unchanged:
            raise ValueError("the data have been changed in place since the fit: fit them again")
        try:
            return self.kept.map(lambda c: c if _in_memory(c) else column(c.name, c.values))
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError("the data cannot be read again: keep their file open") from error

    def arguments(self) -> FitData:
        data = self.dataset()
        given = {
            c.name: c.values if c.mask is None else np.ma.array(c.values, mask=c.mask)
            for c in data.columns
        }
        if data.outputs:
            for source in filter(None, (data.y, data.weighting)):
                given[source.name] = data.outputs.restored(given[source.name])
        x = arranged(data.layout, [given[source.name] for source in data.x], dict)
        errors = [given.get(f"sigma_{source.name}") for source in data.x]
        uncertain = any(error is not None for error in errors)
        return FitData(
            x,
            given["y"],
            sigma=None if data.noise.weighting() else given.get("sigma"),
            weights=given.get("weights"),
            nan_policy="omit" if data.omit_nan else "raise",
            noise=None if uncertain or data.noise.name in LOSSES else data.noise,
            sigma_x=arranged(data.layout, errors, dict) if uncertain else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, without data that are elsewhere or the repeats in a broadcast array."""
        data = self.kept.map(_compact) if self.in_memory else self.kept._replace(**_NOTHING)
        return {"dataset": data._asdict(), "samples": self.samples, "weighting": self.weighting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        data = Dataset(**state["dataset"])
        self.kept, self.samples = data.map(_expanded) if data.y else data, state["samples"]
        self.weighting = state["weighting"]

    def _sample(self) -> list[bytes]:
        columns = self.kept.columns if self.kept.y else []
        large = [c.values for c in columns if _in_memory(c) and c.values.size > MOST_COPIED]
        return [a.flat[:: a.size // _CHECKED | 1].tobytes() for a in large]


def _in_memory(source: Column) -> bool:
    return type(source.values) is np.ndarray


def _kept(source: Column) -> Column:
    name, values, mask, shared = source
    if type(values) is not np.ndarray or values.size > MOST_COPIED:
        return source
    return Column(name, values.copy(), None if mask is None else mask.copy(), shared)


def _compact(source: Column) -> Any:
    once = tuple(slice(None if stride else 1) for stride in source.values.strides)
    return {**source._asdict(), "values": source.values[once], "shape": source.values.shape}


def _expanded(stored: Any) -> Column:
    values = np.broadcast_to(stored["values"], stored["shape"])
    return Column(stored["name"], values, stored["mask"], stored["shared"])
