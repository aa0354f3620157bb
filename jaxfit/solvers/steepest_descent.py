"""Steepest descent with an exact line search."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import pytree_class, select
from jaxfit.linalg import norm
from jaxfit.solvers.newton import Newton
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, integer, negligible, slack, unit
from jaxfit.status import Status

_MOST_EVALUATIONS = 200
_STALLED = 20  # steps without progress
_CONFIRMED = 1e-9  # the relative tolerance of Newton's test


class _Point(NamedTuple):
    """A point on the ray."""

    distance: Array
    value: Array
    gradient: Array  # zero where a bound holds x
    slope: Array


class SteepestState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    gradient: Array
    distance: Array  # of the last step
    least_gradient: Array  # its norm at the last progress
    idle: Array


@pytree_class
class SteepestDescent(Minimiser):
    """Move to the first minimum along −g, so that consecutive steps are orthogonal.

    Attributes:
        tolerance: Stop when the next step would move every xᵢ by under tolerance·|xᵢ|,
            or be lost in rounding.
        max_steps: The most line searches.
        polish: Short steps may only mean a narrow valley, so this decides the status.
            It moves the last point only if that was short of the minimum.

    Examples:
        >>> solver, start = jf.solvers.SteepestDescent(), jnp.array([3.0, 2.0])
        >>> int(jf.minimize(lambda x: x @ x, start, solver=solver).steps)
        1
    """

    tolerance: float = 1e-12
    max_steps: int = 50_000
    polish: Minimiser | None = Newton(max_steps=200)

    def init(self, problem: Objective, x: Array) -> SteepestState:
        x = problem.clip(x)
        value, _, gradient = problem.slope(x)
        extent, steps = jnp.maximum(jnp.abs(x), problem.extent), integer(0)
        ends = (
            (~jnp.isfinite(gradient).all(), Status.NOT_FINITE),
            (~gradient.any(), Status.CONVERGED),
        )
        status, distance = self.status(steps, x, value, *ends), unit(norm(extent)) / 64
        return SteepestState(
            x, value, steps, status, extent, gradient, distance, norm(gradient), steps
        )

    def step(self, problem: Objective, state: SteepestState) -> SteepestState:
        steepness = norm(state.gradient)
        direction = -state.gradient / steepness
        found = _first_minimum(problem, state, direction)
        x = problem.move(state.x, direction, found.distance)
        extent, left = jnp.maximum(state.extent, jnp.abs(x)), norm(found.gradient)
        progress = (found.value < state.value - slack(state.value)) | (left < state.least_gradient)
        idle = jnp.where(progress, 0, state.idle + 1)
        value, steps = jnp.minimum(state.value, found.value), state.steps + 1
        short = negligible(found.gradient / steepness * found.distance, x, extent, self.tolerance)
        stalled = (idle >= _STALLED) | jnp.all(x == state.x)
        status = self.status(steps, x, value, (stalled, Status.STALLED), (short, Status.CONVERGED))
        least = jnp.where(progress, left, state.least_gradient)
        return SteepestState(
            x, value, steps, status, extent, found.gradient, found.distance, least, idle
        )

    def keeps_end(self, state: SteepestState, polished: Array) -> Array:
        """Whether the polish only confirmed the last point. Moving it would bend the last step."""
        room = _CONFIRMED * jnp.abs(state.x) + epsilon(state.x) ** 0.75 * state.extent
        return jnp.all(jnp.abs(polished - state.x) <= room)


def _first_minimum(problem: Objective, state: SteepestState, direction: Array) -> _Point:
    """Walk out until the objective turns up, then find the root of its slope.

    The root is known to full precision, where values alone would give half of the digits.
    """
    room, eps = problem.room(state.x, direction), epsilon(direction)
    # Values within this of each other are ordered by their slopes alone.
    noise = slack(state.value) + eps * jnp.sum(jnp.abs(state.gradient * state.x))

    def narrow(carry: tuple[Array, _Point, _Point, Array]) -> tuple[Array, _Point, _Point, Array]:
        count, low, high, _ = carry
        width = high.distance - low.distance
        secant = low.slope / (low.slope - high.slope)
        # Every third trial bisects, since regula falsi can leave one end behind.
        share = jnp.where((high.slope > 0) & (secant > 0) & (count % 3 > 0), secant, 0.5)
        growth = jnp.where(count < 40, 1.5, 16).astype(width.dtype)
        outward = jnp.minimum(jnp.maximum(growth * low.distance, state.distance / 16), room)
        distance = jnp.where(width < np.inf, low.distance + share * width, outward)
        x = problem.move(state.x, direction, distance)
        value, _, gradient = problem.slope(x)
        point = _Point(distance, value, gradient, jnp.sum(gradient * direction))

        sound = (value <= low.value + noise) & jnp.isfinite(point.slope) | (value == -np.inf)
        level = jnp.abs(point.slope) <= 64 * eps * norm(gradient)
        level |= jnp.abs(point.slope) <= eps * norm(state.gradient)
        advanced = sound & ((point.slope < 0) | level | (value == -np.inf))
        low, high = select(advanced, (point, high), (low, point))
        done = advanced & (level | (distance >= room) | (value == -np.inf))
        done |= (width < np.inf) & jnp.all(jnp.abs(width * direction) <= 2 * eps * jnp.abs(x))
        done |= (width <= 2 * eps * distance) | (count >= _MOST_EVALUATIONS)
        return count + 1, low, high, done

    start = _Point(0 * state.value, state.value, state.gradient, -norm(state.gradient))
    beyond = start._replace(distance=start.distance + np.inf)
    carry = integer(0), start, beyond, jnp.array(False)
    _, low, high, _ = lax.while_loop(lambda carry: ~carry[-1], narrow, carry)
    nearer = (jnp.abs(high.slope) < jnp.abs(low.slope)) & (high.value <= low.value + noise)
    return select(nearer & (high.distance < np.inf), high, low)
