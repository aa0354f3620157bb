"""The Nelder–Mead simplex, restarted until it finds nothing new."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when, pytree_class, select
from jaxfit.solvers.objective import Minimiser, Objective, integer, negligible, slack, unit
from jaxfit.solvers.probes import coupled, edge_and_plateau, lowest_nearby
from jaxfit.status import Status


class SimplexState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    simplex: Array  # (p + 1, p)
    values: Array  # (p + 1,)
    anchor: Array  # the best point at the last restart
    anchor_value: Array
    idle_restarts: Array  # restarts in a row that came back to their anchor


@pytree_class
class NelderMead(Minimiser):
    """Reflect, stretch and shrink a simplex. Free of derivatives; best below ten parameters.

    A simplex can collapse far from any minimum, above all on a kink. So a fresh one, turned
    at random, is built there, and success needs several in a row to return to the same point.
    Where kinks meet, even they can miss the way down, so `lowest_nearby` must agree.

    Attributes:
        tolerance: A simplex has collapsed when its vertices agree to tolerance·|xᵢ|, or
            their values agree to rounding.
        max_steps: The most steps, restarts included.

    Examples:
        >>> solver = jf.solvers.NelderMead()
        >>> jf.minimize(lambda x: abs(x - 2).max(), jnp.zeros(2), solver=solver).x.round(6)
        Array([2., 2.], dtype=float64)
    """

    tolerance: float = 1e-11
    max_steps: int = 100_000

    def init(self, problem: Objective, x: Array) -> SimplexState:
        x, zero = problem.clip(x), integer(0)
        value, extent = problem.cost(x), jnp.maximum(jnp.abs(x), problem.extent)
        # It begins collapsed, so that the first step builds it as a restart would.
        simplex, values = jnp.tile(x, (x.size + 1, 1)), jnp.full(x.size + 1, value)
        status = self.status(zero, x, value)
        return SimplexState(x, value, zero, status, extent, simplex, values, x, value, zero - 1)

    def step(self, problem: Objective, state: SimplexState) -> SimplexState:
        x, value, extent, size = state.x, state.value, state.extent, state.x.size
        level = state.values.max() - value <= slack(value)
        collapsed = level | negligible(state.simplex - x, x, extent, self.tolerance)
        returned = negligible(x - state.anchor, x, extent, 10 * self.tolerance)
        returned |= state.anchor_value - value <= slack(value)
        idle_restarts = jnp.where(
            collapsed, jnp.where(returned, state.idle_restarts + 1, 0), state.idle_restarts
        )
        simplex, values, stuck = _replace_worst(problem, state.simplex, state.values)

        def rebuild(state: SimplexState) -> tuple[Array, Array]:
            shrunk = x + (1 - 1 / max(size, 2)) * (state.simplex - x)
            points = jnp.where(collapsed, _fresh(problem, state, idle_restarts), shrunk)
            return points, jax.vmap(problem.cost)(points)

        simplex, values = only_when(collapsed | stuck, rebuild, (simplex, values), state)
        best, steps = values.argmin(), state.steps + 1
        ended = (idle_restarts > min(size, 8)) & (values[best] >= value - slack(value))
        ended &= state.status == Status.RUNNING  # under `vmap`, a finished lane would probe on

        def probe(x: Array) -> tuple[Array, ...]:
            kinked = ended & coupled(problem, x, value, extent, jnp.ones_like(x))
            lowest = only_when(
                kinked, partial(lowest_nearby, problem), (x, value), x, value, extent
            )
            return *edge_and_plateau(problem, x, value, extent), *lowest

        unprobed: tuple[Array, ...] = *jnp.zeros(2, bool), x, value
        edge, flat, point, lower = only_when(ended, probe, unprobed, x)
        beaten = (lower < value - slack(value)) & ~negligible(
            point - x, x, extent, 100 * self.tolerance
        )
        simplex, values = select(beaten, (point, lower), (simplex, values))
        ended, edge, flat = (flag & ~beaten for flag in (ended, edge, flat))
        ends = (edge, Status.STALLED), (flat, Status.PLATEAU), (ended, Status.CONVERGED)
        return SimplexState(
            x=simplex[best],
            value=values[best],
            steps=steps,
            status=self.status(steps, simplex[best], values[best], *ends),
            extent=jnp.maximum(extent, jnp.abs(simplex[best])),
            simplex=simplex,
            values=values,
            anchor=jnp.where(collapsed, x, state.anchor),
            anchor_value=jnp.where(collapsed, value, state.anchor_value),
            idle_restarts=jnp.where(beaten, 0, idle_restarts),
        )


def _replace_worst(problem: Objective, simplex: Array, values: Array) -> tuple[Array, Array, Array]:
    """One move, with coefficients that grow milder with the dimension, and whether it failed."""
    size = max(simplex.shape[1], 2)
    is_worst = jnp.arange(len(values)) == values.argmax()
    worst = simplex[values.argmax()]
    towards = jnp.sum(simplex - worst, 0) / simplex.shape[1]  # the centroid of the others
    reflected = problem.clip(worst + 2 * towards)
    first = problem.cost(reflected)
    contraction = 0.75 - 0.5 / size
    inner = jnp.where(first < values.max(), contraction, -contraction)
    reach = jnp.where(first < values.min(), 1 + 2 / size, inner).astype(simplex.dtype)
    other = problem.clip(worst + (1 + reach) * towards)
    second = problem.cost(other)
    good = first < jnp.where(is_worst, -np.inf, values).max()
    use_other = (second < jnp.minimum(first, values.max())) & (~good | (reach > 1))
    point, value = jnp.where(use_other, other, reflected), jnp.where(use_other, second, first)
    simplex = jnp.where(is_worst[:, None], point, simplex)
    return simplex, jnp.where(is_worst, value, values), ~(good | use_other)


def _fresh(problem: Objective, state: SimplexState, idle_restarts: Array) -> Array:
    """A right-angled simplex at x: along the axes at first, and mirrored at random later."""
    x, size = state.x, unit(state.extent)
    # One restart has a common scale, in case a parameter began too small to matter.
    size = jnp.where(idle_restarts == 1, jnp.maximum(size.max(), 1), size)
    normal = jnp.sin(state.steps * jnp.arange(1, x.size + 1, dtype=x.dtype) ** 1.5)
    edges = jnp.eye(x.size, dtype=x.dtype) - 2 * jnp.outer(normal, normal) / unit(
        jnp.sum(normal**2)
    )
    if problem.bounds is not None:
        size = jnp.minimum(size, problem.bounds[1] - problem.bounds[0])
    edges *= size / 20
    # A bound would flatten the simplex: go the other way, and by unequal amounts.
    edges = jnp.where(problem.clip(x + edges) == x + edges, edges, -edges / 2)
    return jnp.vstack([x, problem.clip(x + edges)])
