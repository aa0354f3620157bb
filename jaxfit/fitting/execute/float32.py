"""A batch whose first attempt is in float32, and is repeated in float64 wherever it is in doubt."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.compile import cached
from jaxfit.backend.devices import put
from jaxfit.backend.tracing.program import Program
from jaxfit.drivers.tiles import map_tiled
from jaxfit.fitting.chunks import at_row
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.execute.kernel import FLOAT32_DOUBT, Kernel
from jaxfit.fitting.execute.rows import Arguments, Tiling, compiled_by_column, solve_chunk
from jaxfit.fitting.model import Curve
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.status import Status

_TOLERANCE, _MOST_EXCESS_SCATTER = 1e-3, 2


class Float32Executor(BatchExecutor):
    """`curve` is the problem's own, traced in float32."""

    def __init__(self, problem: Problem, curve: Curve) -> None:
        super().__init__(problem)
        self.curve = curve

    def run(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        # Outliers would hide a robust fit's noise from the tests of float32.
        exacting = options.careful or options.held is not None or not options.max_steps
        if exacting or options.noise.resists_outliers:
            return super().run(options, rows, starts)
        constants = put((self.curve.scalars, self.curve.captured))

        def build(kernel: Kernel, tiling: Tiling) -> Callable[..., Array]:
            program = _solver(kernel, tiling, self.curve.program, len(self.problem.data.x))
            return lambda count, arguments: program(count, arguments, *constants)

        loose = options._replace(tolerance=max(options.tolerance, _TOLERANCE))
        rough = copy.copy(self)
        rough.dtype = np.float32
        found = rough.solve_with(build, loose, rows, starts)
        again = np.flatnonzero(self._doubtful(found, rows) & (found.status != Status.BAD_DATA))
        found.replace(again, super().run(options, rows[again], starts[again]))
        return found

    def _doubtful(self, found: Estimates, rows: np.ndarray) -> np.ndarray:
        """Which fits to repeat. Those on a bound that float32 rounded get its exact value."""
        parameters, doubtful = self.problem.parameters, ~found.converged
        # The tests measured against the scatter, but these errors come from a stated noise.
        if self.problem.data.noise.known_scale:
            doubtful |= found.noise > _MOST_EXCESS_SCATTER
        for bound in () if parameters.bounds is None else parameters.limits(rows):
            bound = bound[:, parameters.free]
            with np.errstate(all="ignore"):
                on_it = found.x == bound.astype(np.float32)
            rounded = np.flatnonzero((on_it & (found.x != bound)).any(1))
            held = found[rounded]
            with np.errstate(all="ignore"):
                gaps = np.where(on_it[rounded], abs(held.x - bound[rounded]) * held.column_norms, 0)
            doubtful[rounded] |= gaps.sum(1) > FLOAT32_DOUBT * held.noise
            np.copyto(found.x, bound, where=on_it)
        return doubtful


@cached
def _solver(kernel: Kernel, tiling: Tiling, program: Program, variables: int) -> Any:
    """Solve in float32, and pass only the rows whose residuals are the same in float64."""
    rough = kernel._replace(program=program)

    def solve(count: Array, exact: Arguments, scalars: Array, captured: list[Array]) -> Array:
        points = exact.points._replace(inputs=exact.points.inputs[:variables])
        short = Arguments(kernel.with_scalars(exact.settings, scalars), exact.controls, points)
        short = jax.tree.map(lambda a: a.astype(np.float32), short)
        short = short._replace(points=short.points._replace(inputs=short.points.inputs + captured))
        found = Estimates(solve_chunk(rough, tiling, count, short), len(kernel.free))

        def error(row: Array) -> Array:
            row = jnp.minimum(row, count - 1)
            settings, controls, points = at_row(exact, row)
            problem = kernel.residuals(
                settings, controls, points._replace(y=points.y.astype(float))
            )
            values = problem.function(found.x[row].astype(float))
            gap = values - rough.residuals(*at_row(short, row)).function(found.x[row])
            return jnp.linalg.norm(gap * (problem.loss(values).sqrt_weight if problem.loss else 1))

        limit = FLOAT32_DOUBT * found.noise
        sound = (map_tiled(error, tiling.capacity, count, tiling.lanes) < limit) & jnp.isfinite(
            limit
        )
        return found.with_status(jnp.where(sound, found.status, Status.ILL_CONDITIONED))

    return compiled_by_column(solve, kernel, tiling)
