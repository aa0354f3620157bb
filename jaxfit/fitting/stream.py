"""A large pointwise fit: the same `step`, looped on the host, with J reduced block by block."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.devices import free_memory, on_all_hosts, on_cpu, process_count, share_count
from jaxfit.fitting.kernel import STATUS, Kernel, summarise
from jaxfit.linalg import Gram, Triangle
from jaxfit.solvers.residuals import Linearised
from jaxfit.status import Status

BLOCK = 1 << 12  # points whose columns stay in cache
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 22  # the most points in one call


class Stream:
    """The columns `(*inputs, y, roots)`, each a scalar or of length `count`, cut into chunks."""

    def __init__(self, columns: Sequence[np.ndarray], count: int) -> None:
        each = max(BLOCK, count // (process_count() if on_cpu() else share_count()))
        size = min(_CPU_CHUNK if on_cpu() else _GPU_CHUNK, 1 << (each.bit_length() - 1))
        # JAX takes neither a long double nor the byte order of a FITS file.
        columns = [a if a.dtype.isnative and a.itemsize <= 8 else a.astype(float) for a in columns]
        self.chunks: list[Any] = []
        for first in range(0, count, size):
            # The last chunk reaches back to full length, and skips what was already counted.
            begin = min(first, count - size)
            views = [a[begin : begin + size] if a.ndim else a for a in columns]
            self.chunks.append((first - begin, views))
        # An accelerator keeps its chunks, if they fit, rather than fetch them for every step.
        held = sum(a.nbytes for a in columns) / share_count()
        self.resident = not on_cpu() and held < free_memory() / 2

    def solve(self, kernel: Kernel, vector: np.ndarray) -> np.ndarray:
        begin, reduce, advance, _ = _programs(kernel)
        state = begin(vector)
        while True:
            parts = self._map(reduce, vector, np.asarray(state.trial))
            squares, totals = map(np.array, zip(*parts, strict=True))
            # Zero squares change neither a sum nor a QR, and spare a compilation for each size.
            spare = (1 << max(6, (len(squares) - 1).bit_length())) - len(squares)
            squares = np.pad(squares, ((0, spare), (0, 0), (0, 0)))
            state, summary = advance(vector, state, squares, totals.sum(0))
            if (summary := np.asarray(summary))[STATUS] != Status.RUNNING:
                return summary

    def measure(self, kernel: Kernel, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, sums = zip(*self._map(_programs(kernel)[3], vector), strict=True)
        return np.concatenate(sizes), np.append(np.max(sums, 0)[0], np.sum(sums, 0)[1:])

    def _map(self, program: Callable[..., Any], *common: np.ndarray) -> list[Any]:
        def run(number: int) -> Any:
            if self.resident:
                self.chunks[number] = jax.device_put(self.chunks[number])
            return jax.device_get(program(*common, *self.chunks[number]))

        return list(on_all_hosts(run, range(len(self.chunks))))


@cached
def _programs(kernel: Kernel) -> tuple[Callable[..., Any], ...]:
    form = Triangle if kernel.careful else Gram

    def arguments(vector: Array, skip: Array, columns: list[Array]) -> tuple[Any, ...]:
        *inputs, y, roots = (a.astype(vector.dtype) for a in columns)
        return *kernel.split(vector), inputs, y, jnp.where(jnp.arange(y.size) >= skip, roots, 0)

    def begin(vector: Array) -> Any:
        settings, controls = kernel.split(vector)
        return kernel.solver(settings).init(Linearised(count=0), kernel.start(controls))

    def reduce(vector: Array, x: Array, skip: Array, columns: list[Array]) -> tuple[Array, Array]:
        size = columns[-2].size
        length = BLOCK if on_cpu() else size

        def block(first: Array) -> tuple[Array, Array]:
            cut = [lax.dynamic_slice(a, (first,), (length,)) if a.ndim else a for a in columns]
            problem = kernel.residuals(*arguments(vector, skip - first, cut))
            weighted, cost = problem.weighted(x)
            totals = (
                problem.count,
                problem.magnitude * problem.count**0.5,
                0 if cost is None else cost,
            )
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
            noise=kernel.noise(controls),
            linearisation=form.scale(form.merge(squares), None if kernel.loss == "l2" else cost),
        )
        state = kernel.solver(settings).step(problem, state)
        return state, summarise(problem, state)

    def measure(vector: Array, skip: Array, columns: list[Array]) -> tuple[Array, Array]:
        return kernel.measure(*arguments(vector, skip, columns))

    return compiled(begin), compiled(reduce, "bulk"), compiled(advance), compiled(measure, "bulk")
