"""Alternating one-variable minimisation, free of derivatives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import only_when, pytree_class
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, integer, negligible, slack, unit
from jaxfit.solvers.probes import coupled, edge_and_plateau
from jaxfit.status import Status

_MOST_EVALUATIONS = 200
_GOLDEN = (3 - 5**0.5) / 2


class CoordinateState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    heading: Array  # a running sum of the moves
    fall: Array  # in the last sweep
    quiet: Array  # sweeps in a row that left little to gain


@pytree_class
class CoordinateDescent(Minimiser):
    """Each step is a sweep that minimises along x₁, then x₂, and so on.

    A point that no single parameter improves is a minimum only if any kink there is
    parallel to the axes, as the lasso's are. At any other kink this ends as `STALLED`.

    Attributes:
        tolerance: Stop when all later sweeps, at the rate seen, would together move every
            xᵢ by under tolerance·|xᵢ|, or when a sweep's gain is lost in rounding.
        max_steps: The most sweeps.

    Examples:
        >>> solver = jf.solvers.CoordinateDescent()
        >>> jf.minimize(lambda x: abs(x - 2).sum(), jnp.zeros(2), solver=solver).x.round(6)
        Array([2., 2.], dtype=float64)
    """

    tolerance: float = 1e-8
    max_steps: int = 50_000

    def init(self, problem: Objective, x: Array) -> CoordinateState:
        x, zero = problem.clip(x), integer(0)
        value, extent = problem.cost(x), unit(jnp.maximum(jnp.abs(x), problem.extent))
        status = self.status(zero, x, value)
        return CoordinateState(x, value, zero, status, extent, 0 * x, 0 * value, zero)

    def step(self, problem: Objective, state: CoordinateState) -> CoordinateState:
        def along(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            return _line_minimum(problem, *best, i, state.extent[i])

        x, value = lax.fori_loop(0, state.x.size, along, (state.x, state.value))
        extent, fall = jnp.maximum(state.extent, jnp.abs(x)), state.value - value
        rate = jnp.sqrt(fall / state.fall)
        short = (rate < 1) & negligible((x - state.x) / (1 - rate), x, extent, self.tolerance)
        quiet = jnp.where(short | (fall <= slack(value)), state.quiet + 1, 0)
        steps, ended = state.steps + 1, (quiet >= 2) & (state.status == Status.RUNNING)
        heading = 0.98 * state.heading + (x - state.x)

        def probe(x: Array) -> Array:
            flags = edge_and_plateau(problem, x, value, extent)
            return flags.at[0].max(coupled(problem, x, value, extent, heading))

        stuck, flat = only_when(ended, probe, jnp.zeros(2, bool), x)
        ends = (stuck, Status.STALLED), (flat, Status.PLATEAU), (ended, Status.CONVERGED)
        status = self.status(steps, x, value, *ends)
        return CoordinateState(x, value, steps, status, extent, heading, fall, quiet)


def _line_minimum(
    problem: Objective, x: Array, value: Array, i: Array, size: Array
) -> tuple[Array, Array]:
    """Bracket a minimum in xᵢ, then narrow it by parabolas and golden sections in turn."""
    lower, upper = (-np.inf, np.inf) if problem.bounds is None else (b[i] for b in problem.bounds)

    def narrow(carry: Any) -> Any:
        # a ≤ b ≤ c, with the least value at b. An end not yet found is infinite.
        count, stride, a, b, c, fa, fb, fc = carry
        left, right, rise_left, rise_right = b - a, c - b, fa - fb, fc - fb
        wider, seeking = jnp.where(right >= left, right, -left), jnp.isinf(c - a)
        vertex = (right**2 * rise_left - left**2 * rise_right) / 2
        vertex /= right * rise_left + left * rise_right
        vertex = jnp.where(jnp.abs(vertex) < jnp.abs(wider) / 1000, wider / 1000, vertex)
        offset = jnp.where(jnp.isfinite(vertex) & (count % 3 > 0), vertex, _GOLDEN * wider)
        t = jnp.clip(b + jnp.where(seeking, jnp.sign(wider) * stride, offset), lower, upper)
        ft = problem.cost(x.at[i].set(t))
        # A tie may only mean that the stride is too short to matter.
        tie = seeking & (ft == fb) & (lower < t) & (t < upper) & (stride < jnp.maximum(size, 1))
        better, ahead = ft < fb, wider * (t == b) + (t - b) > 0
        end, f_end = jnp.where(better, b, t), jnp.where(better, fb, ft)
        a, fa = (jnp.where((better == ahead) & ~tie, *pair) for pair in ((end, a), (f_end, fa)))
        c, fc = (jnp.where((better != ahead) & ~tie, *pair) for pair in ((end, c), (f_end, fc)))
        stride *= jnp.where(tie, 16, jnp.where(better, 2, 1))
        return count + 1, stride, a, jnp.where(better, t, b), c, fa, jnp.minimum(fb, ft), fc

    def is_wide(carry: tuple[Array, ...]) -> Array:
        count, _, a, b, c, fa, fb, fc = carry
        wide = c - a > 4 * epsilon(x) * (jnp.abs(b) + epsilon(x) * size)
        return wide & (jnp.maximum(fa, fc) - fb > slack(fb)) & (count < _MOST_EVALUATIONS)

    far = jnp.full_like(value, np.inf)
    found = lax.while_loop(
        is_wide, narrow, (integer(0), size / 64, -far, x[i], far, far, value, far)
    )
    return x.at[i].set(found[3]), found[6]
