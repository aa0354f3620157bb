"""A large pointwise fit: the same `step`, looped on the host, with J reduced block by block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.devices import free_memory, on_all_hosts, on_cpu, process_count, share_count
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.kernel import Kernel, summarise
from jaxfit.fitting.execute.single import BLOCK, SingleExecutor, as_points
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.linalg import Gram, Triangle
from jaxfit.solvers.residuals import Linearised
from jaxfit.status import Status

_LARGEST_WHOLE, _SAMPLE = 1 << 16, 1 << 13  # points
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 22  # the most points in one call


def executor_for_one(problem: Problem, points: Points) -> SingleExecutor:
    """A stream if the fit is large and can be cut up. A linear programme needs all of J."""
    large = points.y.size > _LARGEST_WHOLE and problem.curve.pointwise
    return (StreamExecutor if large and problem.data.noise.smooth else SingleExecutor)(
        problem, points
    )


def stratified(count: int, size: int) -> np.ndarray:
    """Two samples of `size` indices below `count`, each with one from every equal stretch."""
    edges = np.linspace(0, count, size + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:], (2, size))


class StreamExecutor(SingleExecutor):
    """The `Executor` of one large fit, whose points are cut into chunks of equal length."""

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
            self.chunks.append((first - begin, views))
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
            if Estimates(np.asarray(packed)[None], len(kernel.free)).status != Status.RUNNING:
                return packed

    def _measure(self, kernel: Kernel, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, totals = zip(*self._map(_programs(kernel).measure, vector), strict=True)
        largest, *sums = np.transpose(totals)
        return np.concatenate(sizes), np.append(largest.max(), np.sum(sums, 1))

    def _map(self, program: Callable[..., Any], *common: np.ndarray) -> list[Any]:
        def run(number: int) -> Any:
            if self.resident:
                self.chunks[number] = jax.device_put(self.chunks[number])
            return jax.device_get(program(*common, *self.chunks[number]))

        return list(on_all_hosts(run, range(len(self.chunks))))


class _Programs(NamedTuple):
    begin: Callable[..., Any]  # the solver's first state
    reduce: Callable[..., Any]  # one chunk's [J r] as a square, with its totals
    advance: Callable[..., Any]  # one step, from the squares of all chunks
    measure: Callable[..., Any]  # `Kernel.measure` on one chunk


@cached
def _programs(kernel: Kernel) -> _Programs:
    form, reweights = Triangle if kernel.careful else Gram, kernel.noise.reweights

    def arguments(vector: Array, skip: Array, columns: list[Array]) -> tuple[Any, ...]:
        inputs, y, sqrt_weights = as_points(a.astype(vector.dtype) for a in columns)
        sqrt_weights = jnp.where(jnp.arange(y.size) >= skip, sqrt_weights, 0)
        return *kernel.split(vector), Points(inputs, y, sqrt_weights)

    def begin(vector: Array) -> Any:
        settings, controls = kernel.split(vector)
        return kernel.solver(settings).init(Linearised(count=0), kernel.start(controls))

    def reduce(vector: Array, x: Array, skip: Array, columns: list[Array]) -> tuple[Array, Array]:
        size = as_points(columns).y.size
        length = BLOCK if on_cpu() else size

        def block(first: Array) -> tuple[Array, Array]:
            cut = [lax.dynamic_slice(a, (first,), (length,)) if a.ndim else a for a in columns]
            problem = kernel.residuals(*arguments(vector, skip - first, cut))
            weighted, cost = problem.weighted(x)
            totals = problem.count, problem.magnitude * problem.count**0.5, cost if reweights else 0
            return form.compress(weighted), jnp.array(totals)

        squares, totals = lax.map(block, jnp.arange(0, size, length))
        return form.merge(squares), totals.sum(0)

    def advance(vector: Array, state: Any, squares: Array, totals: Array) -> Any:
        (settings, controls), (count, magnitude, cost) = kernel.split(vector), totals
        problem = Linearised(
            count=count,
            bounds=kernel.bounds(controls),
            magnitude=magnitude / count**0.5,
            linear=kernel.linear(),
            noise=kernel.noise.typical_residual(kernel.tuning(controls)),
            linearisation=form.scale(form.merge(squares), cost if reweights else None),
        )
        state = kernel.solver(settings).step(problem, state)
        return state, summarise(problem, state)

    def measure(vector: Array, skip: Array, columns: list[Array]) -> tuple[Array, Array]:
        return kernel.measure(*arguments(vector, skip, columns))

    return _Programs(
        compiled(begin), compiled(reduce, "bulk"), compiled(advance), compiled(measure, "bulk")
    )
