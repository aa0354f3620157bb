"""Checked rows of data in memory, on which a search screens and runs its candidates."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxfit.backend.devices import fetched, on_all_cores, on_cpu, put
from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.fitting.chunks import (
    PerFit,
    at_row,
    at_rows,
    gather,
    map_chunks,
    map_per_fit,
    pad_per_fit,
    padded,
    power_of_two,
)
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.execute.rows import RowExecutor, Tiling
from jaxfit.fitting.execute.single import as_points, flat
from jaxfit.fitting.execute.stream import stratified
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.bins import adaptive_means
from jaxfit.fitting.search.candidates import Drawing
from jaxfit.fitting.search.rows import Deferred, Rows, reducer
from jaxfit.fitting.search.screening import Linear, evaluator, screener

_MOST_POINTS, _EXTREMES = 1 << 11, 32
_CPU_POINTS, _GPU_POINTS = 1 << 20, 1 << 23  # in a table
_LEAST_RESIDENT = 512  # rows; the host reduces fewer in far less time than a compilation takes
_REDUCED_POINTS = 1 << 20  # in one call


class SearchTable(Rows, RowExecutor):
    """The first `count` fits of some points, which are in memory.

    Attributes:
        resident: Whether the points are kept on an accelerator, which then does the reductions.
        whole: All of the points, if these are only a sample of one large fit.
        reduced: Whether these are a sample or means, from which any spikes have gone already.
    """

    reduced = False

    def __init__(
        self, problem: Problem, points: Points, whole: SearchTable | None = None, count: int = 1
    ) -> None:
        super().__init__(problem, math.prod(points.y.values.shape[1:]))
        self.noise, self.several_outputs = problem.data.noise, bool(problem.data.outputs)
        self.work = "bulk" if problem.data.batch else "brief"
        self._given, self.whole, self.count = points, whole, count
        self.resident = _is_resident(problem, count)
        self._copies: dict[Any, Points] = {}  # by device
        self._lock = threading.Lock()

    @functools.cached_property
    def points(self) -> Points:  # type: ignore[override]
        """On the host."""
        return at_rows(jax.tree.map(lambda a: np.asarray(a, float), self._given), slice(self.count))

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
            if isinstance(executor, RowExecutor) and _is_resident(problem, len(chunk)):
                points, valid = executor.read(rows[chunk], _capacity(len(chunk)))
            else:
                points, valid = executor.read(rows[chunk])
            own = problem._replace(parameters=problem.parameters.rows(rows[chunk]))
            if alone and valid[0]:
                yield chunk, cls._of_one_curve(own, points), valid
            else:
                yield chunk, cls(own, points, count=len(chunk)), valid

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
        return Anatomy.of(self.problem, len(self._given.inputs))

    @property
    def shares_all_but_y(self) -> bool:
        """Whether all fits have the same x, weights and bounds."""
        arrays = [*self._given.inputs, self._given.sqrt_weights]
        bounds = self.problem.parameters.bounds
        return PerFit not in map(type, arrays) and (bounds is None or len(bounds) == 1)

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
        self.points = self._given = self.points._replace(y=PerFit(cleaned.reshape(self.y.shape)))
        self._copies.clear()

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        if self.resident:
            return self.reduce(Rows.magnitude, np.arange(self.count))
        return super()._magnitudes

    def read(self, rows: np.ndarray, capacity: int = 0) -> tuple[Points, np.ndarray]:
        good = np.ones(len(rows), bool)
        if not (self.resident and capacity):
            return at_rows(self.points, rows), good
        with self._lock:
            device = jax.config.jax_default_device  # type: ignore[attr-defined]
            if device not in self._copies:
                whole = pad_per_fit(self._given, _capacity(self.count))
                self._copies[device] = put(whole, device if type(device) is jax.Device else None)
        index = np.pad(rows.astype(np.int32), (0, capacity - len(rows)), "edge")
        copy = self._copies[device]
        return map_per_fit(lambda a: PerFit(gather(a.values, index)), copy), good

    def residuals(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        capacity = power_of_two((1 << 16) / self.length)
        tiling = Tiling(self.length, min(capacity, 32), capacity, self.work)
        if not on_cpu():
            tiling = self.wide_tiling(len(rows), 4 * self.length)
        program = evaluator(self.problem.curve.program, tiling)
        return self._map(program, rows, tiling, self.length, PerFit(values))

    def signal(self, rows: np.ndarray, values: np.ndarray) -> Any:
        """For `reduce` alone, since it may be `Deferred`."""
        return Deferred(values) if self.resident else super().signal(rows, values)

    def reduce(
        self, function: Callable[..., Any], rows: np.ndarray, *arrays: Any, **settings: Any
    ) -> Any:
        """Run a reduction where the points are. `arrays` have a row for each of `rows`."""
        if not self.resident:
            return function(self, rows, *arrays, **settings)
        curve, capacity = self.problem.curve, max(2, power_of_two(_REDUCED_POINTS / self.length))
        form = curve.program, self.noise.for_kernel(), self.several_outputs
        program = reducer(function, *form, **settings)

        def run(first: int) -> Any:
            part, count = slice(first, first + capacity), min(capacity, len(rows) - first)
            data = curve.scalars, curve.captured, self.read(rows[part], capacity)[0]
            given = jax.tree.map(lambda a: padded(a[part], capacity), arrays)
            return jax.tree.map(lambda a: fetched(a)[:count], program(count, data, given))

        def joined(*parts: np.ndarray) -> np.ndarray:
            is_shared = len(parts[0]) == 1
            return np.concatenate(parts[:1] if is_shared else parts)

        return jax.tree.map(joined, *on_all_cores(run, range(0, len(rows), capacity)))

    def screen(self, rows: np.ndarray, linear: Linear, candidates: Any) -> np.ndarray:
        """For each row, the least sum of squares among its candidates, and then that candidate.

        `candidates` has shape (count, parameters), or is `PerFit` or a `Drawing`. Those that all
        rows share are matched with them in one matrix product.
        """
        shared, parameters = type(candidates) is np.ndarray, self.problem.parameters
        *_, count, size = (candidates.values if type(candidates) is PerFit else candidates).shape
        lanes = 256 if shared else power_of_two((1 << 14) / (count * self.length))
        tiles = 4 if shared else 256 if self.work == "bulk" else 32
        tiling = Tiling(self.length, lanes, lanes * tiles, self.work)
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
        return self._map(program, rows, tiling, 1 + size, candidates, bounds)

    def _map(self, program: Any, rows: np.ndarray, tiling: Tiling, width: int, *extras: Any) -> Any:
        """Run a program of `screening`. A `PerFit` in `extras` has a row for each of `rows`."""
        curve, capacity = self.problem.curve, tiling.capacity
        # Smaller chunks share the cores better, until they are too many for Python to hand out.
        size = capacity if type(extras[0]) is Drawing else min(capacity, 32 * tiling.lanes)

        def arguments(part: slice) -> Any:
            points, _ = self.read(rows[part], capacity)
            points = points._replace(inputs=points.inputs + curve.captured)
            given = [
                PerFit(a.chunk(part.start, capacity)) if type(a) is Drawing else at_rows(a, part)
                for a in extras
            ]
            return curve.scalars, points, given

        return map_chunks(program, arguments, np.empty((len(rows), width)), capacity, size=size)


def _is_resident(problem: Problem, count: int) -> bool:
    return count >= _LEAST_RESIDENT and not (on_cpu() or problem.curve.program.calls_host)


def _capacity(count: int) -> int:
    """The rows to which a resident table is padded, since each size is compiled."""
    return 1 << (count - 1).bit_length()
