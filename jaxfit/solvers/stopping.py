"""When a least-squares solve has ended, and whether that is a success."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when, select, static
from jaxfit.linalg import Solved, diagonal, norm, total
from jaxfit.solvers.descent_state import (
    DescentState,
    free_parameters,
    relative_slack,
    rounding,
    step_unit,
    typical_residual,
)
from jaxfit.solvers.hidden import judged
from jaxfit.solvers.kinks import Planes
from jaxfit.solvers.protocol import LeastSquaresProblem
from jaxfit.status import Status

# Steps without measurable progress before a nearly stationary point is accepted, and
# before any other is given up. The second lets the damping cross the whole float range.
_SETTLED, _STALLED = 8, 60
# A slope counts as level if it promises no more than this many rounding errors of ‖r‖².
_LEVEL = 64
_CLOSE = 1e-5  # standard errors, within which a large solve may stop
_MOST_FAST_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """Settings of every least-squares solver.

    With P the projection on the columns of J that no bound holds, ‖Pr‖ is the length
    of the Gauss–Newton step in the metric of the data, and s² = ‖r‖²/(n − p).

    Attributes:
        tolerance: Stop when ‖Pr‖ ≤ tolerance·s, which puts every parameter within
            that many standard errors of the stationary point, or when ‖Pr‖ is below
            the rounding error of r, which is what makes the stop follow the dtype.
        max_steps: The most trials.
        careful: Use QR and decide rank. Otherwise use normal equations, which are
            several times faster, and end as `ILL_CONDITIONED` where they do not suffice.
    """

    tolerance: float = 1e-9
    max_steps: int = 2000
    careful: bool = static(True)

    # How many steps the fast setting takes before it gives up on ill-conditioned ground.
    patience: ClassVar[float] = 50
    # The size of a parameter near zero, where the problem has natural units.
    least_size: ClassVar[float] = 0

    def hurried(self) -> Self:
        """The fast setting, for a first attempt. One that takes longer is in a curved valley."""
        most: Any = jnp.minimum(self.max_steps, _MOST_FAST_STEPS)
        return replace(self, careful=False, max_steps=most)

    def is_sure(self, problem: LeastSquaresProblem, state: DescentState, start: Array) -> Array:
        """Whether a success of the fast setting would be one of the careful setting too.

        A parameter that is running away has a fading column, and a step that is long for its size.
        Beside heavy rows, rounding can excuse a step that is small neither for x nor for the noise.
        """
        model, size, eps = state.model, jnp.abs(state.x), jnp.finfo(state.x.dtype).eps
        move = jnp.abs(state.newton.step * step_unit(model))
        short = move <= jnp.clip(self.tolerance, 1e-5, 1e-4) * jnp.maximum(size, jnp.abs(start))
        offset = state.newton.offset * model.norms[-1]
        short &= offset <= jnp.maximum(1e-4, 100 * self.tolerance) * typical_residual(
            problem, state
        )
        short |= move <= eps**0.6 * jnp.maximum(size, eps**0.3 * jnp.abs(start))
        # Far from the origin any step is short for x, so it must be so for the way travelled too.
        short &= (move <= 3e-3 * jnp.abs(state.x - start) + 16 * eps * size) | (state.steps <= 2)
        return jnp.all(short & (model.norms[:-1] >= 1e-4 * state.scale))

    def vouched(self, problem: LeastSquaresProblem, state: DescentState) -> DescentState:
        """The end of a solve, with the last tests of a success, which no step needs to repeat."""
        if (trail := state.trail) is None:
            return state
        x, model, newton, status = state.x, state.model, state.newton, state.status
        inexact = model.norms[-1] >= rounding(problem, state, ulps=64)
        # Beside the noise of other residuals, a solve can stop before a column has quite faded.
        fading = inexact & trail.fading(x, model, newton, 1e-3)
        status = jnp.where((status == Status.CONVERGED) & fading, np.int32(Status.RUNAWAY), status)
        if state.is_large:
            grown = trail.grown(x, model) & inexact
            status = judged(
                status, model, x, newton.step, free_parameters(problem, state, None), grown
            )
        return state._replace(status=status)

    def _sizes(self, x: Array) -> Array:
        return jnp.maximum(jnp.abs(x), self.least_size) if self.least_size else jnp.abs(x)

    def _test(
        self,
        problem: LeastSquaresProblem,
        state: DescentState,
        planes: Planes | None,
        improved: Array,
    ) -> DescentState:
        """Set the status from the undamped step, which no damping can make look small."""
        model, x, newton, bundle = state.model, state.x, state.newton, state.bundle
        if bundle is not None and planes is not None:
            # On a kink the slope of one side never vanishes, so test the mean of the sides.
            along_kink = planes.newton(
                newton, model, bundle, free_parameters(problem, state, planes)
            )
            on_kink = bundle.active & (along_kink.offset < newton.offset / 100)
            on_kink &= newton.offset**2 > _LEVEL * relative_slack(problem, state)
            newton, bundle = select(on_kink, along_kink, newton), bundle._replace(on_kink=on_kink)
        size, eps = model.norms[-1], jnp.finfo(x.dtype).eps
        offset = newton.offset * size
        noise, move = typical_residual(problem, state), newton.step * step_unit(model)
        progress = improved | (offset < 0.9 * state.least_offset)
        idle = jnp.where(progress, 0, state.idle)
        # One huge term can make the rounding look large, so first try any step that changes x.
        tried = (idle >= 2) | jnp.all(jnp.abs(move) <= 64 * eps * jnp.abs(x), 0)
        converged = (offset <= self.tolerance * noise) | tried & (
            offset <= rounding(problem, state)
        )
        near = _is_near(problem, state, newton)
        converged |= near & (idle >= _SETTLED)
        stalled = idle >= _STALLED

        trail = state.trail and state.trail.after_step(x, model, newton, problem.count)
        if trail is not None and state.is_large:
            converged = self._ends_large(problem, state, converged)
            # Follow a fading column until it is plain whether it leads anywhere.
            unclear = trail.fading(x, model, newton, 0.5) & ~trail.fading(x, model, newton, 1e-6)
            converged &= (idle >= _SETTLED) | ~unclear
            doubt = jnp.all(model.norms[:-1] == 0) & (size > 0), Status.PLATEAU
        elif trail is not None:
            # Where J is singular at a minimum, ‖Pr‖ stays large as the gradient vanishes.
            level = model.gradient**2 <= _LEVEL * relative_slack(problem, state)
            level |= ~free_parameters(problem, state, planes)
            flat = jnp.all(level | trail.at_extremum(x, model, state.scale))
            # The gradient is also small where parameters grow without limit and cancel each other.
            moderate = rounding(problem, state, ulps=1e-3) <= eps * (size + problem.magnitude)
            converged |= stalled & flat & moderate
            doubt = jnp.all(model.norms[:-1] == 0) & (size > 0), Status.PLATEAU
        else:
            # Save an evaluation when one more small step, at the rate seen, is enough.
            rate = jnp.clip(offset / state.least_offset, 0.01, 1)
            closing = (offset * rate <= self.tolerance * noise) & (state.steps > 0)
            closing &= jnp.all(jnp.abs(move) <= 1e-5 * self._sizes(x), 0)
            closed = x + move if problem.bounds is None else jnp.clip(x + move, *problem.bounds)
            x = jnp.where(closing & ~converged, closed, x)
            converged |= closing
            doubt = ~_normal_equations_suffice(problem, state, newton), Status.ILL_CONDITIONED
            converged |= doubt[0] & (state.steps >= self.patience)  # which ends it as a failure

        if self.careful or state.is_large:
            # XLA takes a subnormal r for zero. NumPy would go on with next to no digits.
            converged |= size < jnp.finfo(x.dtype).tiny
        status = jnp.where(state.steps >= self.max_steps, Status.MAX_STEPS, Status.RUNNING)
        status = jnp.where(stalled, Status.STALLED, status)
        status = jnp.where(converged, jnp.where(*doubt, Status.CONVERGED), status)
        if trail is not None:
            ran_away = trail.ran_away(x, model, state.scale, newton, _on_bound(problem, x))
            if not state.is_large:
                ran_away |= stalled & flat & ~near & trail.leads_on(x, model, newton)
            ran_away &= size >= rounding(problem, state, ulps=64)  # an exact fit is a minimum
            status = jnp.where((converged | stalled) & ran_away, Status.RUNAWAY, status)
        if state.is_large:
            status = jnp.where(model.faithful, status, Status.WRONG_PATTERN)
        status = jnp.where(jnp.isfinite(total(model.norms)), status, Status.NOT_FINITE)
        return state._replace(
            x=x,
            status=status.astype(jnp.int32),
            least_offset=jnp.where(progress, offset, state.least_offset),
            idle=idle,
            trail=trail,
            bundle=bundle,
        )

    def _ends_large(self, problem: Any, state: DescentState, settled: Array) -> Array:
        """Whether a large problem has converged, given whether a small one would have."""
        model, eps = state.model, jnp.finfo(state.x.dtype).eps
        size, terms = model.norms[-1], state.x * model.norms[:-1]
        offset, noise = state.newton.offset * size, size / problem.count**0.5
        # ‖Jx‖ is the scale of r. The terms are far larger where they cancel, as in a difference.
        scale = norm(model.times(terms))
        exact = size <= eps * jnp.maximum(500 * scale, 2 * norm(terms))
        # Heavy rows make the rounding look large, and it must excuse no error that matters.
        settled &= exact | (offset <= jnp.maximum(self.tolerance, eps**0.125) * noise)
        # Each step is dear, so stop once no other could lower the objective measurably.
        settled |= (state.newton.offset**2 <= relative_slack(problem, state)) & (
            offset <= _CLOSE * noise
        )
        if problem.count > len(state.x):
            return settled
        # With no residual to spare there is no noise, and r may fall slowly for ever. It is enough
        # that it is as small as the effect of a tiny relative change of x.
        slow = (state.steps >= _STALLED) & (state.predicted < 0.5)
        enough = 10 * self.tolerance * jnp.minimum(total(jnp.abs(terms)), 100 * scale)
        return settled | slow & (size <= enough)


def undamped_if_near(
    problem: LeastSquaresProblem, state: DescentState, free: Array, tolerance: float
) -> DescentState:
    """Until now `newton` is the damped solve, whose offset is smaller. That spares most others."""
    offset, share = state.newton.offset * state.model.norms[-1], jnp.maximum(tolerance, _CLOSE)
    needed = offset <= jnp.maximum(
        share * typical_residual(problem, state), rounding(problem, state)
    )
    needed |= _is_near(problem, state, state.newton) & (state.idle > 1)
    newton = only_when(needed, lambda model: model.undamped(free), state.newton, state.model)
    return state._replace(newton=newton)


def _is_near(problem: LeastSquaresProblem, state: DescentState, newton: Solved) -> Array:
    """Whether x would pass for stationary, if no further step made progress."""
    least = jnp.maximum(
        1e-4 * typical_residual(problem, state), rounding(problem, state, ulps=2000)
    )
    offset = newton.offset * state.model.norms[-1]
    return (newton.offset**2 <= relative_slack(problem, state)) | (offset <= least)


def _on_bound(problem: LeastSquaresProblem, x: Array) -> Array:
    lower, upper = problem.bounds or (-jnp.inf, jnp.inf)
    return (x <= lower) | (x >= upper)


def _normal_equations_suffice(
    problem: LeastSquaresProblem, state: DescentState, newton: Solved
) -> Array:
    """Whether no square underflowed and the inverse kept about half of its digits."""
    limits = jnp.finfo(state.x.dtype)
    smallest = limits.tiny**0.5 / limits.eps
    inflation = diagonal(newton.inverse)
    sound = (inflation >= 0) & (inflation < limits.eps**-0.55) & (state.model.norms[:-1] > smallest)
    if problem.bounds is not None:  # a parameter that cannot move needs no slope
        sound |= problem.bounds[0] == problem.bounds[1]
    return sound.all(0) & (state.model.norms[-1] + rounding(problem, state) > smallest)
