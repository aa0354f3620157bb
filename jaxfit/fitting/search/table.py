"""Checked rows of data in memory, on which a search screens and runs its candidates."""

import functools
from typing import Any, Self

import jax
import numpy as np

from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.fitting.chunks import PerFit, at_rows, map_chunks, power_of_two, take, with_fit_axis
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.execute.rows import RowExecutor, Tiling
from jaxfit.fitting.execute.single import as_points, flat
from jaxfit.fitting.execute.stream import stratified
from jaxfit.fitting.model import broadcasts
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.screening import Linear, evaluator, screener

_MOST_POINTS, _EXTREMES = 1 << 11, 32


class SearchTable(RowExecutor):
    """Some fits of a problem, numbered from zero, whose `points` are in memory.

    Attributes:
        inputs, y, sqrt_weights: The points, each with a first axis that broadcasts over the fits.
        whole: All of the points, if these are only a sample of one large fit.
    """

    def __init__(
        self, problem: Problem, points: Points, whole: "SearchTable | None" = None
    ) -> None:
        self.points, self.whole = jax.tree.map(lambda a: np.asarray(a, float), points), whole
        inputs, y, sqrt_weights = self.points
        self.inputs, self.y = [*map(with_fit_axis, inputs)], y.values
        self.sqrt_weights = None if sqrt_weights is None else with_fit_axis(sqrt_weights)
        super().__init__(problem, self.y[0].size)
        self.work = "bulk" if problem.data.batch else "brief"

    @classmethod
    def of(cls, executor: Executor, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """The table of some of an executor's rows, and which of them have good data."""
        (points, valid), problem = executor.read(rows), executor.problem
        problem = problem._replace(parameters=problem.parameters.rows(rows))
        if problem.data.batch or not problem.curve.pointwise:
            return cls(problem, points), valid
        return cls._of_one_curve(problem, points), valid

    @classmethod
    def _of_one_curve(cls, problem: Problem, points: Points) -> Self:
        """Flat and padded. If the points are many, a sample with those that stand out most."""
        y, curve = points.y.values[0], problem.curve
        sqrt_weights = np.broadcast_to(
            1.0 if points.sqrt_weights is None else points.sqrt_weights, y.shape
        )
        columns = [flat(a, y.shape) for a in (*points.inputs, *curve.captured)]
        columns += [y.reshape(-1), sqrt_weights.reshape(-1)]
        problem = problem._replace(curve=curve._replace(captured=[]))
        whole: SearchTable | None = None
        picks = np.flatnonzero(sqrt_weights)

        def table(columns: list[np.ndarray]) -> Any:
            points = as_points(columns)
            return cls(problem, points._replace(y=PerFit(points.y[None])), whole)

        if len(picks) > _MOST_POINTS:
            whole, level = table(columns), y.reshape(-1)[picks]
            extreme = np.argpartition(abs(level - level.mean()), -_EXTREMES)[-_EXTREMES:]
            picks = picks[np.union1d(extreme, stratified(len(picks), _MOST_POINTS - _EXTREMES)[0])]
        spare = padded_length(len(picks)) - len(picks)
        return table([np.pad(a[picks], (0, spare)) if a.ndim else a for a in columns])

    @property
    def shares_all_but_y(self) -> bool:
        """Whether all fits have the same x, weights and bounds."""
        arrays, bounds = (
            [*self.points.inputs, self.points.sqrt_weights],
            self.problem.parameters.bounds,
        )
        return PerFit not in map(type, arrays) and (bounds is None or len(bounds) == 1)

    def per_point(self, array: np.ndarray) -> Any:
        """Shape (rows, length), with NaN at the points left out; None unless it lines up with y."""
        if array[0].size == 1 < self.length or not broadcasts(array.shape[1:], self.y.shape[1:]):
            return None
        values = self._flat(array)
        return (
            values
            if self.sqrt_weights is None
            else np.where(self._flat(self.sqrt_weights) > 0, values, np.nan)
        )

    def magnitude(self, rows: np.ndarray) -> np.ndarray:
        """The norm of each row's weighted y."""
        return self._magnitudes[rows]

    def in_order(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Values at each point, sorted by x, with those left out last."""
        return np.take_along_axis(values, take(self._order, rows), 1)

    def remove_spikes(self) -> None:
        """Replace the points that lie far from the median of their neighbours by that median."""
        from scipy.ndimage import median_filter

        y = self.in_order(self.per_point(self.y), np.arange(len(self.y)))
        used = np.isfinite(y)
        y = np.take_along_axis(y, np.maximum.accumulate(used * np.arange(self.length), 1), 1)
        smooth = median_filter(y, (1, 7), mode="mirror")
        jumps = np.sort(np.where(used, abs(np.diff(y, prepend=y[:, :1])), np.inf))
        typical = np.take_along_axis(jumps, used.sum(1, keepdims=True) // 3, 1)
        cleaned = np.empty_like(y)
        np.put_along_axis(
            cleaned, self._order, np.where(abs(y - smooth) > 8 * typical, smooth, y), 1
        )
        self.y = cleaned.reshape(self.y.shape)
        self.points = self.points._replace(y=PerFit(self.y))

    def _flat(self, array: np.ndarray) -> np.ndarray:
        array = array.reshape(len(array), *[1] * (self.y.ndim - array.ndim), *array.shape[1:])
        return np.broadcast_to(array, (len(array), *self.y.shape[1:])).reshape(len(array), -1)

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        y = self.per_point(self.y) * (
            1 if self.sqrt_weights is None else self._flat(self.sqrt_weights)
        )
        return np.sqrt(np.nansum(y * y, 1))

    @functools.cached_property
    def _order(self) -> np.ndarray:
        keys = [x for x in map(self.per_point, self.inputs) if x is not None]
        if len(keys) != 1:  # several variables are likeliest a grid, which is in order already
            keys = [np.isnan(self.per_point(self.y))]
        return np.argsort(keys[0], kind="stable")

    def read(self, rows: np.ndarray, capacity: int = 0) -> tuple[Points, np.ndarray]:
        return at_rows(self.points, rows), np.ones(len(rows), bool)

    def residuals(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The weighted residuals of each row, at its `values` of the independent parameters."""
        capacity = power_of_two((1 << 16) / self.length)
        tiling = Tiling(self.length, min(capacity, 32), capacity, self.work)
        program = evaluator(self.problem.curve.program, tiling)
        return self._map(program, rows, capacity, self.length, PerFit(values))

    def screen(self, rows: np.ndarray, linear: Linear, candidates: Any) -> np.ndarray:
        """For each row, the least sum of squares among its candidates, and then that candidate.

        `candidates` has shape (count, parameters), or is `PerFit`. Those that all rows share are
        matched with them in one matrix product.
        """
        shared, parameters = type(candidates) is not PerFit, self.problem.parameters
        *_, count, size = with_fit_axis(candidates).shape
        lanes = 256 if shared else power_of_two((1 << 14) / (count * self.length))
        tiling = Tiling(self.length, lanes, lanes * (4 if shared else 32), self.work)
        bounds: Any = None
        if (
            parameters.bounds is not None
            and np.isfinite(parameters.bounds[..., linear.places]).any()
        ):
            bounds = (
                parameters.bounds[0] if shared else PerFit(np.stack(parameters.limits(rows), 1))
            )
        program = screener(self.problem.curve.program, tiling, linear, shared)
        return self._map(program, rows, tiling.capacity, 1 + size, candidates, bounds)

    def _map(self, program: Any, rows: np.ndarray, capacity: int, width: int, *extras: Any) -> Any:
        """Run a program of `screening`. A `PerFit` in `extras` has a row for each of `rows`."""
        curve = self.problem.curve

        def arguments(part: slice) -> Any:
            points = at_rows(self.points, rows[part])
            points = points._replace(inputs=points.inputs + curve.captured)
            return curve.scalars, points, at_rows(extras, part)

        return map_chunks(program, arguments, np.empty((len(rows), width)), capacity)
