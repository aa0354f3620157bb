"""The rows of a batch, checked and converted a chunk at a time, as they are run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.backend.tracing.reuse import shared_length
from jaxfit.fitting.chunks import PerFit, gather, take
from jaxfit.fitting.columns import Column, raise_fault
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.execute.rows import RowExecutor
from jaxfit.fitting.problem import Problem

_MOST_PADDING = 1 << 22  # points, which take a small part of the time of a compilation


class BatchExecutor(RowExecutor):
    """The `Executor` of a problem from `Problem.rows`."""

    dtype: Any = np.float64  # of y and the weights

    def __init__(self, problem: Problem) -> None:
        count, length = problem.data.y.values.shape
        self.on_device = namespace(*[source.values for source in problem.data.columns]) is not np
        if problem.curve.any_length and not self.on_device:
            length = shared_length(problem.curve.program, length, _MOST_PADDING / max(count, 1))
        super().__init__(problem, length)
        self.point_counts, self.constants = np.full((2, count), np.nan)

    def likelihood_terms(self) -> tuple[np.ndarray, np.ndarray]:
        return self.point_counts, self.constants

    def read(self, rows: np.ndarray, capacity: int = 0) -> tuple[Points, np.ndarray]:
        """A fault in shared data raises, and any other marks its own row as bad."""
        (curve, data, parameters), count = self.problem, len(rows)
        if self.on_device:  # checked on the device, where each new shape would be compiled
            rows = np.pad(rows, (0, max(0, capacity - count)), "edge")
        good = np.ones(len(rows), bool)
        if parameters.invalid is not None:
            good &= ~take(parameters.invalid, rows)

        def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
            if source.shared:
                raise_fault(source, np.asarray(bad.any(0)), what, remedy)
            good[:] &= ~np.asarray(bad.any(1))

        index: Any = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        chunk = data.map(lambda c: _on_device(c, rows)) if self.on_device else data.take(index)
        points = chunk.points(on_fault)
        inputs, y, sqrt_weights = (
            points.in_order() if curve.any_length and data.noise.pointwise else points
        )
        if np.isnan(self.point_counts[index]).any():
            self.point_counts[index], self.constants[index] = chunk.likelihood_terms(
                y, sqrt_weights
            )
        good &= self.point_counts[index] >= len(parameters.free)
        inputs = [self._marked(a, c.shared, float) for a, c in zip(inputs, data.x, strict=True)]
        marked_y = self._marked(y, False, self.dtype)
        return Points(inputs, marked_y, self._weights(sqrt_weights, y.shape)), good[:count]

    def _weights(self, sqrt_weights: Any, shape: tuple[int, ...]) -> Any:
        """The weights in one form for every chunk, with or without gaps, so one program serves."""
        factors = 1.0 if sqrt_weights is None else sqrt_weights
        if not self._shares_weights:
            return self._marked(
                (jnp if self.on_device else np).broadcast_to(factors, shape), False, self.dtype
            )
        if self.length > shape[1]:
            return self._marked(np.broadcast_to(factors, (1, shape[1])), True, self.dtype)
        # A bare 1 comes from a bad row, and is worth no second program.
        return self._marked(factors, True, self.dtype) if np.ndim(factors) else None

    @functools.cached_property
    def _shares_weights(self) -> bool:
        data = self.problem.data
        if data.weighting and not all(source.shared for source in data.x):
            return False  # each row may have them in another order
        own = [source for source in data.columns if not source.shared]
        return not any(data.omit_nan or c.mask is not None or c is data.weighting for c in own)

    def _marked(self, array: Any, shared: bool, dtype: Any) -> Any:
        """An array of rows as compiled code takes it, with weightless points up to `length`."""
        given = self.problem.data.y.values.shape[1]
        if self.length > given and array.shape[1:] == (given,):
            array = np.hstack([array, np.zeros((len(array), self.length - given), array.dtype)])
        return np.asarray(array, dtype)[0] if shared else PerFit(array, dtype)


def _on_device(source: Column, rows: np.ndarray) -> Column:
    """Rows of a column of a batch that is on a device, moved to another only if one was chosen."""
    if not isinstance(source.values, Array):
        part = source.take(rows)
        return part._replace(values=part.values.astype(float, copy=False))  # in native byte order
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    device = chosen if isinstance(chosen, jax.Device) else None
    return Column(source.name, jax.device_put(gather(source.values, rows), device))
