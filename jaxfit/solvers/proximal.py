"""Accelerated proximal gradients, for ℓ1 terms and for sets that have a projection."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import as_pytree, select
from jaxfit.linalg import norm
from jaxfit.solvers.lbfgs import LBFGS
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, integer, slack, unit
from jaxfit.status import Status

# Negligible steps in a row, once the momentum has stopped growing, and in any case.
_SETTLED, _SURELY_SETTLED = 8, 200
_HANDOVER = 500  # steps, after which a polish is quicker


class ProximalState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    ahead: Array  # where the momentum has carried x
    streak: Array  # steps since the momentum was dropped
    length: Array  # of a step, for each unit of the gradient
    longest: Array  # of the lengths that were accepted after the first rejection; zero before it
    quiet: Array  # negligible steps in a row


@as_pytree
@dataclass(frozen=True)
class Proximal(Minimiser):
    """Step down the smooth part of the objective, then shrink or project (FISTA, with restarts).

    It is the default for an objective with terms in |xᵢ|, such as `jf.losses.l1`. Zeros are exact.

    Attributes:
        projection: Maps a pytree like x to the nearest point of a convex set, as those of
            `optax.projections` do. The solution has derivatives by whatever it closes over.
        tolerance: Stop when every |δᵢ| ≤ tolerance·|xᵢ|, or is lost in rounding, for eight steps.
        max_steps: The most trials.
        polish: Finishes and judges the solve. With a projection, Newton's steps along the set
            take its place, and a second run from a nearby point leads off a saddle or a maximum.

    Examples:
        >>> from optax.projections import projection_simplex
        >>> target, solver = jnp.array([0.9, 0.5, -1.0]), jf.solvers.Proximal(projection_simplex)
        >>> jf.minimize(lambda w: jnp.sum((w - target) ** 2), target, solver=solver).x.round(9)
        Array([0.7, 0.3, 0. ], dtype=float64)
    """

    projection: Callable[[Any], Any] | None = field(default=None, metadata={"static": True})
    tolerance: float = 1e-12
    max_steps: int = 100_000
    polish: Minimiser | None = LBFGS()  # noqa: RUF009

    def check(self, bounds: Any, key: Any) -> None:
        if self.projection is not None and bounds is not None:
            raise ValueError("give bounds or a projection: the two in turn would not project")

    def init(self, problem: Objective, x: Array) -> ProximalState:
        x, none = _shrunk(problem, x, 0), integer(0)
        value, gradient = jax.value_and_grad(problem.function)(x)
        status = self.status(none, x, value, (~jnp.isfinite(gradient).all(), Status.NOT_FINITE))
        extent, length = jnp.maximum(abs(x), problem.extent), unit(norm(x)) / unit(norm(gradient))
        return ProximalState(x, value, none, status, extent, x, none, length, 0 * length, none)

    def step(self, problem: Objective, state: ProximalState) -> ProximalState:
        def smooth(x: Array) -> tuple[Array, Array]:
            value = problem.function(x)
            terms = 0 if problem.l1 is None else jnp.sum(problem.l1 * x * jnp.sign(x))
            return value - terms, value

        slope, ahead, length = jax.value_and_grad(smooth, has_aux=True), state.ahead, state.length
        (before, _), gradient = slope(ahead)
        trial = _shrunk(problem, ahead - length * gradient, length)
        (after, value), new_gradient = slope(trial)
        move, eps = trial - ahead, epsilon(trial)
        most, rounding = jnp.sum(move * move) / length, 4 * slack(abs(before) + abs(value))
        floor = 16 * eps * (jnp.abs(trial).max() + length * jnp.abs(gradient).max())
        # Near the answer values drown in rounding, so it is the gradients that limit the length.
        sound = jnp.sum(move * (new_gradient - gradient)) <= most
        sound |= jnp.all(jnp.abs(move) <= floor) & jnp.isfinite(new_gradient).all()
        close = jnp.all(jnp.abs(move) <= eps**0.4 * jnp.abs(trial).max()) & jnp.isfinite(value)
        sound &= close | (after <= before + jnp.sum(gradient * move) + most + rounding)
        accepted = sound & (close | (value <= state.value + rounding))

        change = trial - state.x
        streak = jnp.where(jnp.sum(move * change) < 0, 0, state.streak + 1)
        small = jnp.all(jnp.abs(change) <= self.tolerance * jnp.abs(trial) + floor)
        moved = state._replace(
            x=trial,
            value=jnp.minimum(state.value, value),
            extent=jnp.maximum(state.extent, jnp.abs(trial)),
            ahead=trial + change * (streak / (streak + 3)).astype(trial.dtype),
            streak=streak,
            length=length * jnp.where(small, 1, jnp.where(state.longest > 0, 1.05, 4)),
            longest=jnp.where(state.longest > 0, jnp.maximum(state.longest, length), 0),
            quiet=jnp.where(small, state.quiet + 1, 0),
        )
        # The length was at fault, unless the momentum left the domain or led uphill.
        too_long = ~sound & jnp.isfinite(before) & jnp.isfinite(gradient).all()
        shorter = state._replace(
            length=length / 2, longest=jnp.maximum(state.longest, jnp.finfo(trial.dtype).tiny)
        )
        stayed = select(too_long, shorter, state._replace(ahead=state.x, streak=integer(0)))
        state = select(accepted, moved, stayed)._replace(steps=state.steps + 1)

        # On a kink the length collapses, and then a short step proves nothing.
        stalled = state.length <= eps**0.6 * state.longest
        if self.polish is not None:
            stalled |= state.steps >= _HANDOVER
        # In a narrow valley the steps are short too, but there the momentum keeps growing.
        settled = state.quiet >= jnp.where(jnp.sum(move * change) > 0, _SURELY_SETTLED, _SETTLED)
        ends = (stalled, Status.STALLED), (settled, Status.CONVERGED)
        return state._replace(status=self.status(state.steps, state.x, state.value, *ends))


def _shrunk(problem: Objective, x: Array, length: Any) -> Array:
    """The proximal map of the ℓ1 terms and the bounds, or else the projection."""
    if problem.project is not None:
        return problem.project(x)
    if problem.l1 is not None:
        x -= jnp.clip(x, -length * problem.l1, length * problem.l1)
    return problem.clip(x)
