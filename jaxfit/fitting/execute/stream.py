"""A large pointwise fit: the same `step`, looped on the host, with J reduced block by block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.devices import free_memory, on_all_hosts, on_cpu, process_count, share_count
from jaxfit.fitting.checks import BIN, Scores, Sums, binned, scores
from jaxfit.fitting.chunks import power_of_two
from jaxfit.fitting.data.dataset import Points, unsorted_variable
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.kernel import Kernel, summarise
from jaxfit.fitting.execute.single import BLOCK, SingleExecutor, as_points
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.linalg import Gram, Triangle
from jaxfit.solvers.residuals import Linearised
from jaxfit.status import Status

_LARGEST_WHOLE, _SAMPLE = 1 << 16, 1 << 13  # points
_PIN = 1e5  # times the typical weight of a residual
_MOST_BINS = 1 << 13
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 22  # the most points in one call


def executor_for_one(problem: Problem, points: Points) -> SingleExecutor:
    """A stream if the fit is large and can be cut up. A linear programme needs all of J."""
    large = points.y.size > _LARGEST_WHOLE and problem.curve.pointwise
    divisible = problem.data.noise.smooth and problem.data.noise.pointwise
    streams = large and divisible and not _has_pins(points.sqrt_weights)
    return (StreamExecutor if streams else SingleExecutor)(problem, points)


def _has_pins(sqrt_weights: np.ndarray | None) -> bool:
    """Whether a few points far outweigh the rest. The solver must see their rows to ease them."""
    if sqrt_weights is None or sqrt_weights.size == 1:
        return False
    sample = sqrt_weights.flat[:: max(1, sqrt_weights.size // 1000)]
    typical = np.median(sample[sample > 0]) if sample.any() else np.inf
    return 0 < np.count_nonzero(sqrt_weights > _PIN * typical) <= sample.size


def stratified(count: int, size: int) -> np.ndarray:
    """Two samples of `size` indices below `count`, each with one from every equal stretch."""
    edges = np.linspace(0, count, size + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:], (2, size))


class StreamExecutor(SingleExecutor):
    """The `Executor` of one large fit, whose points are cut into chunks of equal length."""

    sorts = False  # that would cost more than the fit

    def samples(self) -> list[Executor]:
        problem = self.problem._replace(curve=self.problem.curve._replace(captured=[]))
        return [
            SingleExecutor(problem, as_points(a[picks] if a.ndim else a for a in self.columns))
            for picks in stratified(self.points.y.size, _SAMPLE)
        ]

    def _prepare(self) -> None:
        count = self.points.y.size
        each = max(BLOCK, count // (process_count() if on_cpu() else share_count()))
        size = min(_CPU_CHUNK if on_cpu() else _GPU_CHUNK, 1 << (each.bit_length() - 1))
        # JAX takes neither a long double nor the byte order of a FITS file.
        self.columns = [
            a if a.dtype.isnative and a.itemsize <= 8 else a.astype(float) for a in self._columns()
        ]
        self.chunks: list[Any] = []
        for first in range(0, count, size):
            # The last chunk reaches back to full length, and skips what was already counted.
            begin = min(first, count - size)
            views = [a[begin : begin + size] if a.ndim else a for a in self.columns]
            self.chunks.append(_Chunk(begin, first - begin, views))
        # An accelerator keeps its chunks, if they fit, rather than fetch them for every step.
        held = sum(a.nbytes for a in self.columns) / share_count()
        self.resident = not on_cpu() and held < free_memory() / 2

    def _solve(self, kernel: Kernel, vector: np.ndarray) -> np.ndarray:
        programs = _programs(kernel)
        state = programs.begin(vector)
        while True:
            parts = self._map(programs.reduce, vector, np.asarray(state.trial))
            squares, totals = map(np.array, zip(*parts, strict=True))
            # Zero squares change neither a sum nor a QR, and spare a compilation for each size.
            spare = (1 << max(6, (len(squares) - 1).bit_length())) - len(squares)
            squares = np.pad(squares, ((0, spare), (0, 0), (0, 0)))
            state, packed = programs.advance(vector, state, squares, totals.sum(0))
            found = Estimates(np.asarray(packed)[None], len(kernel.free))
            if found.status != Status.RUNNING:
                wanted = kernel.must_check(vector) and found.converged
                blank = [np.nan] * len(Scores._fields)
                return np.append(packed, self._scores(kernel, vector, found) if wanted else blank)

    @np.errstate(all="ignore")
    def _scores(self, kernel: Kernel, vector: np.ndarray, found: Estimates) -> Scores:
        """If the points are out of order, they are sorted into bins by their x."""
        count, variables = self.points.y.size, len(self.points.inputs)
        sample = as_points(a[:: count // _SAMPLE] if a.ndim else a for a in self.columns)
        used = np.broadcast_to(sample.sqrt_weights > 0, sample.y.shape)
        unit, zero = max(found.norm[0], found.rounding[0]), sample.y[used][:1].sum()
        width, span = max(BIN, power_of_two(count / _MOST_BINS)), None
        inputs = [x[used] if x.ndim else x for x in sample.inputs[:variables]]
        if (key := unsorted_variable(inputs, (used.sum(),))) is not None:
            span = np.array([inputs[key].min(), inputs[key].max()], float)
        parts = self._map(_checker(kernel, width, key), vector, found.x[0], unit, float(zero), span)
        sums, bins = zip(*parts, strict=True)
        joined = np.hstack(bins) if span is None else np.sum(bins, 0)
        return scores(Sums(*np.sum(sums, 0)), joined, found.rank[0], unit, found.rounding[0])

    def _measure(self, kernel: Kernel, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, totals = zip(*self._map(_programs(kernel).measure, vector), strict=True)
        largest, *sums = np.transpose(totals)
        return np.concatenate(sizes), np.append(largest.max(), np.sum(sums, 1))

    def _map(self, program: Callable[..., Any], *common: Any) -> list[Any]:
        def run(number: int) -> Any:
            if self.resident:
                self.chunks[number] = jax.device_put(self.chunks[number])
            return jax.device_get(program(*common, self.chunks[number]))

        return list(on_all_hosts(run, range(len(self.chunks))))


class _Chunk(NamedTuple):
    begin: Any  # its place among all the points
    skip: Any  # how many of its first points the last chunk has counted
    columns: list[Any]

    def arguments(self, kernel: Kernel, vector: Array) -> tuple[Array, Array, Points]:
        """What the kernel's methods take."""
        inputs, y, sqrt_weights = as_points(a.astype(vector.dtype) for a in self.columns)
        sqrt_weights = jnp.where(jnp.arange(y.size) >= self.skip, sqrt_weights, 0)
        return *kernel.split(vector), Points(inputs, y, sqrt_weights)

    def map_blocks(self, function: Callable[[_Chunk], Any]) -> Any:
        """The answers for blocks that stay in cache, on a first axis."""
        size = as_points(self.columns).y.size
        length = BLOCK if on_cpu() else size

        def block(first: Array) -> Any:
            cut = [lax.dynamic_slice(a, (first,), (length,)) if a.ndim else a for a in self.columns]
            return function(_Chunk(self.begin + first, self.skip - first, cut))

        return lax.map(block, jnp.arange(0, size, length))


class _Programs(NamedTuple):
    begin: Callable[..., Any]  # the solver's first state
    reduce: Callable[..., Any]  # one chunk's [J r] as a square, with its totals
    advance: Callable[..., Any]  # one step, from the squares of all chunks
    measure: Callable[..., Any]  # `Kernel.measure` on one chunk


@cached
def _programs(kernel: Kernel) -> _Programs:
    form, reweights = Triangle if kernel.careful else Gram, kernel.noise.reweights

    def begin(vector: Array) -> Any:
        settings, controls = kernel.split(vector)
        return kernel.solver(settings).init(Linearised(count=0), kernel.start(controls))

    def reduce(vector: Array, x: Array, chunk: _Chunk) -> tuple[Array, Array]:
        def block(part: _Chunk) -> tuple[Array, Array]:
            problem = kernel.residuals(*part.arguments(kernel, vector))
            weighted, cost = problem.weighted(x)
            totals = problem.count, problem.magnitude * problem.count**0.5, cost if reweights else 0
            return form.compress(weighted), jnp.array(totals)

        squares, totals = chunk.map_blocks(block)
        return form.merge(squares), totals.sum(0)

    def advance(vector: Array, state: Any, squares: Array, totals: Array) -> Any:
        (settings, controls), (count, magnitude, cost) = kernel.split(vector), totals
        problem = Linearised(
            count=count,
            bounds=kernel.bounds(controls),
            magnitude=magnitude / count**0.5,
            linear=kernel.linear(),
            poles=kernel.poles(),
            noise=kernel.noise.typical_residual(kernel.tuning(controls)),
            linearisation=form.scale(form.merge(squares), cost if reweights else None),
        )
        state = kernel.solver(settings).step(problem, state)
        return state, summarise(problem, state)

    def measure(vector: Array, chunk: _Chunk) -> tuple[Array, Array]:
        return kernel.measure(*chunk.arguments(kernel, vector))

    return _Programs(
        compiled(begin), compiled(reduce, "bulk"), compiled(advance), compiled(measure, "bulk")
    )


@cached
def _checker(kernel: Kernel, width: int, key: int | None) -> Callable[..., tuple[Array, Array]]:
    """Gives a chunk's `Sums` and its bins: of `width` neighbours, or over input `key`'s `span`."""

    def check(vector: Array, x: Array, unit: Array, zero: Array, span: Any, chunk: _Chunk) -> Any:
        def block(part: _Chunk) -> tuple[Array, Any]:
            arguments = *_, points = part.arguments(kernel, vector)
            r, v, *_ = terms = kernel.terms(*arguments, x, unit, zero)
            if span is None:
                place = part.begin + jnp.arange(r.size, dtype=r.dtype)
                return jnp.stack(Sums.of(terms, place)), binned(r, v, min(width, r.size))
            place = jnp.nan_to_num((points.inputs[key or 0] - span[0]) / (span[1] - span[0])).clip(
                0, 1
            )
            return jnp.stack(Sums.of(terms, place)), (place, jnp.stack([r, r * r, v], 1))

        sums, bins = chunk.map_blocks(block)
        if span is None:
            return sums.sum(0), bins.swapaxes(0, 1).reshape(3, -1)
        index = (bins[0].ravel() * (_MOST_BINS - 1)).astype(np.int32)
        return sums.sum(0), jax.ops.segment_sum(bins[1].reshape(-1, 3), index, _MOST_BINS).T

    return compiled(check, "bulk")
