"""The step that every least-squares method shares: evaluate, judge, test, propose.

A method supplies only its proposal and the rule that adapts its `control` (a
damping, a radius or a step length). Each `step` evaluates the function once, at the
pending trial. The first trial is the start, so the function is compiled only once.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when, select
from jaxfit.linalg import Gram, Linearisation, Solved, Triangle, norm, total
from jaxfit.solvers.descent_state import (
    DescentState,
    free_parameters,
    relative_slack,
    rounding,
    step_unit,
)
from jaxfit.solvers.kinks import Bundle, Planes
from jaxfit.solvers.pins import Pins
from jaxfit.solvers.protocol import LeastSquaresProblem
from jaxfit.solvers.stopping import Stopping, undamped_if_near
from jaxfit.solvers.trail import Trail, Visit
from jaxfit.status import Status

_LEAST_GAIN, _RISKY_MISS = 1e-4, 0.25
_MOST_PINNINGS = 4


class Descent(Stopping, ABC):
    """A least-squares solver, whose settings are those of `Stopping`."""

    @abstractmethod
    def adapt(self, state: DescentState, gain: Array, measurable: Array) -> Array:
        """The next `control`, given the ratio of actual to predicted decrease."""

    @abstractmethod
    def propose(self, state: DescentState, model: Linearisation, free: Array) -> Solved:
        """A step on unit columns that moves the `free` parameters."""

    @abstractmethod
    def first_control(self, x: Array, model: Linearisation) -> Array | float:
        """The `control` for the first proposal."""

    def accepts(self, problem: LeastSquaresProblem, state: DescentState, gain: Array) -> Array:
        """Whether to take a trial. Across a pole or onto a bound, it must be well predicted."""
        good = gain > _LEAST_GAIN
        if problem.poles is not None:
            crosses = problem.poles & (jnp.sign(state.trial) * jnp.sign(state.x) < 0)
            good &= ~crosses.any(0) | (jnp.abs(gain - 1) < _RISKY_MISS)
        # A model often has a plateau on a bound. Among many parameters, some always land on one.
        for bound in () if state.is_large else problem.bounds or ():
            good &= ~((state.trial == bound) & (state.x != bound)).any(0) | (gain > 1 - _RISKY_MISS)
        return good

    def accelerate(
        self, problem: Any, state: DescentState, inverse: Array, free: Array
    ) -> DescentState:
        """A correction to the pending trial."""
        return state

    def init(self, problem: LeastSquaresProblem, x: Array) -> DescentState:
        if problem.bounds is not None:
            x = jnp.clip(x, *problem.bounds)
        size, lanes = len(x), x.shape[1:]

        def blank(*shape: int, value: float = 0, dtype: Any = x.dtype) -> Any:
            return jnp.full(shape + lanes, value, dtype)

        zero, infinity = blank(), blank(value=np.inf)
        rows = problem.weighable_rows(x) if self.careful else 0
        form = Triangle if self.careful else Gram
        operator, nothing = problem.blank_operator(x), blank(size)
        inverse: Any = blank(size, size) if operator is None else None
        return DescentState(
            x=x,
            least_norm=infinity,
            steps=blank(value=-1, dtype=np.int32),
            status=blank(value=Status.RUNNING, dtype=np.int32),
            model=operator or form(blank(size + 1), blank(size + 1, size + 1)),
            newton=Solved(nothing, inverse, zero, zero, blank(size, dtype=bool)),
            scale=nothing,
            trial=x,
            predicted=zero,
            control=zero,
            rejections=zero,
            least_offset=infinity,
            idle=blank(dtype=np.int32),
            trail=Trail.start(x) if self.careful or operator is not None else None,
            bundle=Bundle.empty(x) if self.careful and not problem.is_smooth(x) else None,
            pins=Pins(blank(rows, value=1), blank(dtype=bool)) if rows > size else None,
        )

    def step(self, problem: LeastSquaresProblem, state: DescentState) -> DescentState:
        columns = None
        if self.careful:
            problem, columns = problem.evaluated_at(state.trial, state.pins and state.pins.factors)
        trial = state.trial
        if state.is_large and state.model.solves_cheaply:
            candidate = _linearised_if_lower(problem, state)
        else:
            candidate = problem.linearise(state.trial, self.careful)
        origin = Visit(state.x, state.model.norms, state.newton.step)
        state, improved = self._judge(problem, state, candidate)
        state, planes = self._look_for_kinks(problem, state, candidate)
        free = free_parameters(problem, state, planes)
        if state.is_large:
            state = self._propose(problem, state, planes, free)
            state = undamped_if_near(problem, state, free, self.tolerance)
            state = _after_trial(
                state, origin, Visit(state.x, state.model.norms, state.newton.step)
            )
        else:
            state = _solve_undamped(state, candidate, origin, free)
            state = self._propose(problem, state, planes, free)
        state = self._test(problem, state, planes, improved)
        return state if columns is None else self._weigh_pins(state, columns, trial)

    def _weigh_pins(self, state: DescentState, columns: Array, trial: Array) -> DescentState:
        """Change the weight of any pins, given [J r] at the trial, and then evaluate x anew."""
        if state.pins is None:
            return state
        converged = state.status == Status.CONVERGED
        pins = state.pins.after_step(columns, trial, state.model.norms[-1], converged)
        changed = jnp.any(pins.factors != state.pins.factors) & (self.max_steps > 0)
        status = jnp.where(state.steps < self.max_steps, Status.RUNNING, Status.MAX_STEPS)
        anew = state._replace(
            status=status.astype(jnp.int32),
            model=state.model._replace(norms=state.model.norms.at[-1].set(jnp.inf)),
            scale=jnp.zeros_like(state.scale),
            trial=state.x,
            predicted=jnp.ones_like(state.predicted),
            bundle=state.bundle and Bundle.empty(state.x),
            pins=pins,
        )
        return select(changed & ((state.rejections == 0) | converged), anew, state)

    def _judge(
        self, problem: LeastSquaresProblem, state: DescentState, candidate: Linearisation
    ) -> tuple[DescentState, Array]:
        """Accept or reject the trial. Also say whether the objective fell measurably."""
        first, anew = state.steps < 0, state.model.norms[-1] == jnp.inf
        finite = jnp.isfinite(total(candidate.norms))
        actual = 1 - (candidate.norms[-1] / state.model.norms[-1]) ** 2
        # Near the answer the decrease drowns in rounding long before the gradient does.
        # Adding the rounding error to both sides then takes the gain to one.
        slack = relative_slack(problem, state)
        gain = (actual + slack) / (state.predicted + slack)
        gain = jnp.where(finite & (state.predicted > 0), gain, -1)
        good = self.accepts(problem, state, gain)
        accepted = jax.lax.optimization_barrier(first | good)  # or each use recomputes it
        gain = jnp.where(accepted, gain, -1)
        control = self.adapt(state, gain, state.predicted > slack)
        # D may halve in each step, to follow a column down over many decades. It stays for a
        # parameter whose whole effect is as small as r, where the curvature that J omits dominates.
        strong = state.scale * self._sizes(state.trial) > 3 * candidate.norms[-1]
        moved = (
            state.trial,
            jnp.where(
                anew, candidate.norms[-1], jnp.minimum(state.least_norm, candidate.norms[-1])
            ),
            candidate,
            jnp.maximum(candidate.norms[:-1], jnp.where(strong, state.scale / 2, state.scale)),
        )
        stayed = state.x, state.least_norm, state.model, state.scale
        x, least, model, scale = select(accepted, moved, stayed)
        improved = first | anew | (1 - (least / state.least_norm) ** 2 > slack)
        # A step that the damping kept far shorter than it could be says nothing about a stall.
        overdamped = (
            accepted
            & (state.predicted < 0.01 * state.newton.offset**2)
            & (control != state.control)
        )
        state = state._replace(
            x=x,
            least_norm=least,
            steps=state.steps + 1,
            model=model,
            scale=scale,
            control=jnp.where(first, self.first_control(x, model), control).astype(x.dtype),
            rejections=jnp.where(accepted, 0, state.rejections + 1),
            idle=state.idle + ~overdamped,
        )
        return state, improved

    def _look_for_kinks(
        self, problem: LeastSquaresProblem, state: DescentState, candidate: Linearisation
    ) -> tuple[DescentState, Planes | None]:
        """Add the trial to the bundle, and use its planes from the first kink that stops a step."""
        if state.bundle is None:
            return state, None
        x, model, bundle = state.x, state.model, state.bundle.with_trial(state.trial, candidate)
        planes = bundle.planes(x, model, step_unit(model), relative_slack(problem, state))
        met = ~bundle.active & (state.rejections > 0) & planes.sharp.any()
        # It was the kink that raised the damping, and the planes now hold the step back instead.
        control = jnp.where(met, self.first_control(x, model), state.control)
        bundle = bundle._replace(active=bundle.active | met)
        return state._replace(bundle=bundle, control=control), planes

    def _propose(
        self, problem: LeastSquaresProblem, state: DescentState, planes: Planes | None, free: Array
    ) -> DescentState:
        model, x, bundle = state.model, state.x, state.bundle
        unit = step_unit(model)
        if problem.linear is not None:
            # While the amplitudes are far too small, so is the apparent effect of the other
            # parameters, and a joint first step would throw those far away.
            amplitude = total(jnp.where(problem.linear, jnp.abs(x) * model.norms[:-1], 0))
            free &= problem.linear | (state.steps > 0) | (model.norms[-1] < 2 * amplitude)

        def solve(free: Array, shift: Array | None = None) -> tuple[Solved, Any]:
            solved = self.propose(state, model if shift is None else model.shifted(shift), free)
            if bundle is None or planes is None:
                return solved, None
            return planes.limit(solved, shift, bundle.active)

        solved, weights = solve(free)
        step = solved.step
        trial = x + step * unit
        if state.is_large:
            state = state._replace(newton=solved)
        if problem.bounds is not None and state.is_large:
            trial = _within(problem.bounds, x, trial, unit, free, lambda *a: solve(*a)[0].step)
            step = (trial - x) / unit
            free &= (problem.bounds[0] < trial) & (trial < problem.bounds[1])
        elif problem.bounds is not None:
            # Pin the parameters that cross a bound there, and solve again for the rest.
            clipped = jnp.clip(trial, *problem.bounds)
            pinned = clipped != trial
            shift = jnp.where(pinned, (clipped - x) / unit, 0)
            solved, weights = solve(free & ~pinned, shift)
            wanted = jnp.where(pinned, clipped, x + solved.step * unit)
            trial = jnp.clip(wanted, *problem.bounds)
            step = jnp.where(pinned | (trial != wanted), (trial - x) / unit, solved.step)
        predicted, inverse = model.decrease(step), solved.inverse
        if bundle is not None and planes is not None:
            predicted -= jnp.where(bundle.active, 2 * planes.heights(step).max(), 0)
            inverse *= ~bundle.active  # an acceleration would leave the kink
            bundle = bundle.with_weights(weights, planes)
        state = state._replace(trial=trial, predicted=predicted, bundle=bundle)
        state = self.accelerate(problem, state, inverse, free)
        # What is left after a near-total cancellation is noise: the answer may be zero.
        cancelled = jnp.abs(state.trial) < 16 * jnp.finfo(x.dtype).eps * jnp.abs(x)
        trial = jnp.where(cancelled, 0, state.trial)
        if problem.bounds is not None:
            trial = jnp.clip(trial, *problem.bounds)
        return state._replace(trial=trial)


def _solve_undamped(
    state: DescentState, candidate: Linearisation, origin: Visit, free: Array
) -> DescentState:
    """Update `newton` after a trial from `origin`. The trail learns from rejected trials too."""
    if state.trail is None:
        return state._replace(newton=state.model.solve(free))
    solved = candidate.solve(free)
    state = state._replace(newton=select(state.rejections == 0, solved, state.newton))
    return _after_trial(state, origin, Visit(state.trial, candidate.norms, solved.step))


def _after_trial(state: DescentState, old: Visit, new: Visit) -> DescentState:
    return state._replace(trail=state.trail and state.trail.after_trial(old, new))


def _linearised_if_lower(problem: Any, state: DescentState) -> Any:
    """The model at the trial. One that will be rejected needs no J, and gets an infinite ‖r‖."""
    norms = state.model.norms
    lower = norm(problem.function(state.trial)) <= 1.001 * norms[-1] + rounding(problem, state)
    wanted = (state.steps < 0) | lower & (state.predicted > 0)
    spared = replace(state.model, norms=norms.at[-1].set(jnp.inf))
    return only_when(wanted, problem.at, spared, state.trial)


def _within(
    bounds: tuple[Array, Array], x: Array, trial: Array, unit: Array, free: Array, solve: Any
) -> Array:
    """Pin the parameters that cross a bound, and solve again. Among many, that takes turns."""

    def crosses(carry: tuple[Array, Array, int]) -> Array:
        trial, _, turns = carry
        return jnp.any((trial < bounds[0]) | (trial > bounds[1])) & (turns < _MOST_PINNINGS)

    def pin(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        trial, moving, turns = carry
        clipped = jnp.clip(trial, *bounds)
        moving &= clipped == trial
        step = solve(moving, (clipped - x) / unit * ~moving)
        return jnp.where(moving, x + step * unit, clipped), moving, turns + 1

    return jnp.clip(jax.lax.while_loop(crosses, pin, (trial, free, 0))[0], *bounds)
