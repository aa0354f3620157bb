"""Checked rows of data in memory, on which a search screens and runs its candidates."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxfit.backend.devices import on_cpu
from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.fitting.chunks import (
    PerFit,
    at_row,
    at_rows,
    map_chunks,
    power_of_two,
    take,
    with_fit_axis,
)
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.execute.rows import RowExecutor, Tiling
from jaxfit.fitting.execute.single import as_points, flat
from jaxfit.fitting.execute.stream import stratified
from jaxfit.fitting.model import broadcasts
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.bins import adaptive_means
from jaxfit.fitting.search.screening import Linear, evaluator, screener

_MOST_POINTS, _EXTREMES = 1 << 11, 32
_CPU_POINTS, _GPU_POINTS = 1 << 20, 1 << 23  # in a table


class SearchTable(RowExecutor):
    """Some fits of a problem, numbered from zero, whose `points` are in memory.

    Attributes:
        inputs, y, sqrt_weights: The points, each with a first axis that broadcasts over the fits.
        whole: All of the points, if these are only a sample of one large fit.
        reduced: Whether these are a sample or means, from which any spikes have gone already.
    """

    reduced = False

    def __init__(self, problem: Problem, points: Points, whole: SearchTable | None = None) -> None:
        self.points, self.whole = jax.tree.map(lambda a: np.asarray(a, float), points), whole
        inputs, y, sqrt_weights = self.points
        self.inputs, self.y = [*map(with_fit_axis, inputs)], y.values
        self.sqrt_weights = None if sqrt_weights is None else with_fit_axis(sqrt_weights)
        super().__init__(problem, self.y[0].size)
        self.work = "bulk" if problem.data.batch else "brief"

    @classmethod
    def over(
        cls, executor: Executor, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, SearchTable, np.ndarray]]:
        """Tables of an executor's `rows`: each with its places among them, and which are good."""
        problem = executor.problem
        length = problem.data.y.values.size // problem.fit_count
        long = problem.curve.any_length and length > 4 * _MOST_POINTS
        alone = long if problem.data.batch else problem.curve.pointwise
        most = max(1, (_CPU_POINTS if on_cpu() else _GPU_POINTS) // length)
        count = len(rows) if alone else -(-len(rows) // most)
        for chunk in np.array_split(np.arange(len(rows)), count):
            points, valid = executor.read(rows[chunk])
            own = problem._replace(parameters=problem.parameters.rows(rows[chunk]))
            table = cls._of_one_curve(own, points) if alone and valid[0] else cls(own, points)
            yield chunk, table, valid

    @classmethod
    def _of_one_curve(cls, problem: Problem, points: Points) -> SearchTable:
        """Flat and padded. Many points become their means over bins, or else a sample."""
        (inputs, y, sqrt_weights), curve = at_row(points, 0), problem.curve
        sqrt_weights = np.broadcast_to(1.0 if sqrt_weights is None else sqrt_weights, y.shape)
        columns = [flat(np.asarray(a), y.shape) for a in (*inputs, *curve.captured)]
        columns += [np.asarray(a).reshape(-1) for a in (y, sqrt_weights)]
        problem = problem._replace(curve=curve._replace(captured=[]))
        if not (used := columns[-1] > 0).all():
            columns = [a[used] if a.ndim else a for a in columns]
        if (count := len(columns[-1])) <= _MOST_POINTS:
            return cls.padded(problem, as_points(columns))
        whole = cls(problem, as_points(columns)._replace(y=PerFit(columns[-2][None])))
        if problem.data.noise.resists_outliers:
            whole.remove_spikes()
        if (line := whole.as_line()) and not whole.anatomy.periodic:
            table = cls.padded(problem, whole.with_constants(adaptive_means(*line)))
        else:
            level = columns[-2] = whole.y[0]
            extreme = np.argpartition(abs(level - level.mean()), -_EXTREMES)[-_EXTREMES:]
            picks = np.union1d(extreme, stratified(count, _MOST_POINTS - _EXTREMES)[0])
            table = cls.padded(
                problem, as_points(a[picks] if a.ndim else a for a in columns), whole
            )
        table.reduced = True
        return table

    @classmethod
    def padded(cls, problem: Problem, points: Points, whole: Any = None) -> SearchTable:
        """The table of one fit's flat `points`."""
        inputs, y, sqrt_weights = points
        spare = padded_length(len(y)) - len(y)
        *inputs, y, sqrt_weights = (
            np.pad(a, (0, spare)) if a.ndim else a for a in (*inputs, y, sqrt_weights)
        )
        return cls(problem, Points(inputs, PerFit(y[None]), sqrt_weights), whole)

    def as_line(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """x, y and the weights of one flat fit in the order of x, if x is all that varies."""
        x, *others = self.points.inputs or [self.y[0, 0]]
        if not x.ndim or any(a.ndim for a in others):
            return None
        order = np.argsort(x) if (x[1:] < x[:-1]).any() else slice(None)
        weights = self.points.sqrt_weights[order]
        return x[order], self.y[0, order], (weights / weights.max()) ** 2

    def with_constants(self, means: Points) -> Points:
        """The means of `as_line`, with the model's other inputs."""
        return means._replace(inputs=means.inputs + self.points.inputs[1:])

    @property
    def anatomy(self) -> Anatomy:
        return Anatomy.of(self.problem, len(self.inputs))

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
        data, size = self.problem.data, array[0].size
        spare = data.noise.unmeasured
        if (data.outputs or spare) and 1 < size < self.length and (self.length - spare) % size == 0:
            array = np.tile(array.reshape(len(array), -1), (self.length - spare) // size)
            array = np.pad(array, [(0, 0), (0, spare)])
        if size == 1 < self.length or not broadcasts(array.shape[1:], self.y.shape[1:]):
            return None
        values = self._flat(array)
        return values if self.sqrt_weights is None else np.where(self._weights > 0, values, np.nan)

    def root_weights(self, rows: np.ndarray) -> np.ndarray:
        """Shape (rows, length), and zero at the points left out."""
        return np.broadcast_to(take(self._weights, rows), (len(rows), self.length))

    def magnitude(self, rows: np.ndarray) -> np.ndarray:
        """The norm of each row's weighted y."""
        return self._magnitudes[rows]

    def in_order(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Values at each point, sorted by x, with those left out last."""
        return np.take_along_axis(values, take(self._order, rows), 1)

    def remove_spikes(self, window: int = 7) -> None:
        """Replace the points that lie far from the median of a `window` around them by that."""
        from scipy.ndimage import median_filter

        y = self.in_order(self.per_point(self.y), np.arange(len(self.y)))
        used = np.isfinite(y)
        y = np.take_along_axis(y, np.maximum.accumulate(used * np.arange(self.length), 1), 1)
        smooth = median_filter(y, (1, window), mode="mirror")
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
    def _weights(self) -> np.ndarray:
        """The roots of the weights, flat, and zero for a prior."""
        weights = self._flat(np.ones(1) if self.sqrt_weights is None else self.sqrt_weights)
        return weights * (np.arange(self.length) < self.length - self.problem.data.noise.unmeasured)

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        y = self.per_point(self.y) * self._weights
        return np.sqrt(np.nansum(y * y, 1))

    @functools.cached_property
    def _order(self) -> np.ndarray:
        keys = [x for x in map(self.per_point, self.inputs) if x is not None]
        # Several variables are likeliest a grid, which is in order already, as several outputs are.
        if len(keys) != 1 or self.problem.data.outputs:
            keys = [np.isnan(self.per_point(self.y))]
        return np.argsort(keys[0], kind="stable")

    def read(self, rows: np.ndarray, capacity: int = 0) -> tuple[Points, np.ndarray]:
        return at_rows(self.points, rows), np.ones(len(rows), bool)

    def residuals(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The weighted residuals of each row, at its `values` of the independent parameters."""
        capacity = power_of_two((1 << 16) / self.length)
        tiling = Tiling(self.length, min(capacity, 32), capacity, self.work)
        if not on_cpu():
            tiling = self.wide_tiling(len(rows), 4 * self.length)
        program = evaluator(self.problem.curve.program, tiling)
        return self._map(program, rows, tiling.capacity, self.length, PerFit(values))

    def centred(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Values at each point of `rows`, less their weighted mean, and then weighted."""
        weights = take(self._weights, rows)
        shares = (weights / weights.max(1, keepdims=True)) ** 2
        mean = np.sum(shares * values, 1, keepdims=True) / shares.sum(1, keepdims=True)
        return weights * (values - mean)

    def curve(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The model of each row at its `values`, and zero at the points left out."""
        residuals = self.residuals(rows, values) / take(self._weights, rows)
        return np.nan_to_num(residuals + take(self.per_point(self.y), rows))

    def screen(self, rows: np.ndarray, linear: Linear, candidates: Any) -> np.ndarray:
        """For each row, the least sum of squares among its candidates, and then that candidate.

        `candidates` has shape (count, parameters), or is `PerFit`. Those that all rows share are
        matched with them in one matrix product.
        """
        shared, parameters = type(candidates) is not PerFit, self.problem.parameters
        *_, count, size = with_fit_axis(candidates).shape
        lanes = 256 if shared else power_of_two((1 << 14) / (count * self.length))
        tiling = Tiling(self.length, lanes, lanes * (4 if shared else 32), self.work)
        if not on_cpu():
            columns = count * (len(linear.places) + 2)
            tiling = self.wide_tiling(len(rows), columns * (4 if shared else self.length))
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
