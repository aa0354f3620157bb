"""The step that every least-squares method shares: evaluate, judge, test, propose.

A method supplies only its proposal and the rule that adapts its `control` (a
damping, a radius or a step length). Each `step` evaluates the function once, at the
pending trial. The first trial is the start, so the function is compiled only once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when, select, static
from jaxfit.linalg import Gram, Linearisation, Solved, Triangle, diagonal, norm, total
from jaxfit.solvers.hidden import judged
from jaxfit.solvers.kinks import Bundle, Planes
from jaxfit.solvers.pins import Pins
from jaxfit.solvers.protocol import LeastSquaresProblem
from jaxfit.solvers.trail import Trail, Visit
from jaxfit.status import Status

_LEAST_GAIN, _RISKY_MISS = 1e-4, 0.25
# Steps without measurable progress before a nearly stationary point is accepted, and
# before any other is given up. The second lets the damping cross the whole float range.
_SETTLED, _STALLED = 8, 60
# A slope counts as level if it promises no more than this many rounding errors of ‖r‖².
_LEVEL = 64
_MOST_PINNINGS = 4
_CLOSE = 1e-5  # standard errors, within which a large solve may stop
_MOST_FAST_STEPS = 100


class DescentState(NamedTuple):
    x: Array
    least_norm: Array  # of r so far; at x it may be larger by rounding
    steps: Array
    status: Array
    model: Any  # [J r] at x: a `Linearisation`, or an `Operator` if the problem is large
    newton: Solved  # its undamped solution, with the parameters that bounds hold left out
    scale: Array  # D: a running maximum of the column norms
    trial: Array
    predicted: Array  # the relative decrease of ‖r‖² expected at `trial`
    control: Array
    rejections: Array  # in a row
    least_offset: Array  # since the objective last fell measurably
    idle: Array  # steps since the last progress
    trail: Trail | None  # in the careful setting, and for a large problem
    bundle: Bundle | None  # in the careful setting, unless the problem is known to be smooth
    pins: Pins | None  # likewise, if the problem has rows to spare and can weigh them

    @property
    def value(self) -> Array:
        return self.least_norm**2 / 2

    @property
    def is_large(self) -> bool:
        """Whether `model` is an `Operator`, which takes neither setting's tests of rank."""
        return self.newton.inverse is None

    @property
    def on_kink(self) -> Array | bool:
        """Whether x is stationary only by a mean of the slopes around it."""
        return self.bundle is not None and self.bundle.on_kink


@dataclass(frozen=True, kw_only=True)
class Descent(ABC):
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
        free = _free(problem, state, planes)
        if state.is_large:
            state = self._propose(problem, state, planes, free)
            state = _undamped_if_near(problem, state, free, self.tolerance)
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
        short &= offset <= jnp.maximum(1e-4, 100 * self.tolerance) * _noise(problem, state)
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
            status = judged(status, model, x, newton.step, _free(problem, state, None), grown)
        return state._replace(status=status)

    def _sizes(self, x: Array) -> Array:
        return jnp.maximum(jnp.abs(x), self.least_size) if self.least_size else jnp.abs(x)

    def _judge(
        self, problem: LeastSquaresProblem, state: DescentState, candidate: Linearisation
    ) -> tuple[DescentState, Array]:
        """Accept or reject the trial. Also say whether the objective fell measurably."""
        first, anew = state.steps < 0, state.model.norms[-1] == jnp.inf
        finite = jnp.isfinite(total(candidate.norms))
        actual = 1 - (candidate.norms[-1] / state.model.norms[-1]) ** 2
        # Near the answer the decrease drowns in rounding long before the gradient does.
        # Adding the rounding error to both sides then takes the gain to one.
        slack = _slack(problem, state)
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
        planes = bundle.planes(x, model, step_unit(model), _slack(problem, state))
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
            along_kink = planes.newton(newton, model, bundle, _free(problem, state, planes))
            on_kink = bundle.active & (along_kink.offset < newton.offset / 100)
            on_kink &= newton.offset**2 > _LEVEL * _slack(problem, state)
            newton, bundle = select(on_kink, along_kink, newton), bundle._replace(on_kink=on_kink)
        size, eps = model.norms[-1], jnp.finfo(x.dtype).eps
        offset = newton.offset * size
        noise, move = _noise(problem, state), newton.step * step_unit(model)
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
            level = model.gradient**2 <= _LEVEL * _slack(problem, state)
            level |= ~_free(problem, state, planes)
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
        settled |= (state.newton.offset**2 <= _slack(problem, state)) & (offset <= _CLOSE * noise)
        if problem.count > len(state.x):
            return settled
        # With no residual to spare there is no noise, and r may fall slowly for ever. It is enough
        # that it is as small as the effect of a tiny relative change of x.
        slow = (state.steps >= _STALLED) & (state.predicted < 0.5)
        enough = 10 * self.tolerance * jnp.minimum(total(jnp.abs(terms)), 100 * scale)
        return settled | slow & (size <= enough)


def _free(problem: LeastSquaresProblem, state: DescentState, planes: Planes | None) -> Array:
    """The parameters that have an effect, and that no bound holds."""
    free = state.model.norms[:-1] > 0
    if problem.bounds is None:
        return free
    gradient = state.model.gradient
    if state.bundle is not None and planes is not None:
        gradient += planes.slope(state.bundle.weights * state.bundle.active)
    lower, upper = problem.bounds
    return free & ~((state.x <= lower) & (gradient >= 0) | (state.x >= upper) & (gradient <= 0))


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


def _undamped_if_near(
    problem: LeastSquaresProblem, state: DescentState, free: Array, tolerance: float
) -> DescentState:
    """Until now `newton` is the damped solve, whose offset is smaller. That spares most others."""
    offset, share = state.newton.offset * state.model.norms[-1], jnp.maximum(tolerance, _CLOSE)
    needed = offset <= jnp.maximum(share * _noise(problem, state), rounding(problem, state))
    needed |= _is_near(problem, state, state.newton) & (state.idle > 1)
    newton = only_when(needed, lambda model: model.undamped(free), state.newton, state.model)
    return state._replace(newton=newton)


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


def _noise(problem: LeastSquaresProblem, state: DescentState) -> Array:
    """The size of a typical residual."""
    spare = jnp.maximum(problem.count - len(state.x), 1).astype(state.x.dtype)
    noise = state.model.norms[-1] * jax.lax.rsqrt(spare)
    return noise if problem.noise is None else jnp.minimum(noise, problem.noise)


def _is_near(problem: LeastSquaresProblem, state: DescentState, newton: Solved) -> Array:
    """Whether x would pass for stationary, if no further step made progress."""
    least = jnp.maximum(1e-4 * _noise(problem, state), rounding(problem, state, ulps=2000))
    offset = newton.offset * state.model.norms[-1]
    return (newton.offset**2 <= _slack(problem, state)) | (offset <= least)


def step_unit(model: Linearisation) -> Array:
    """‖r‖/‖Jᵢ‖, which turns a step on unit columns into a change of x."""
    return jnp.where(model.norms[:-1] > 0, model.norms[-1] / model.norms[:-1], 1)


def damping_weights(state: DescentState) -> Array:
    """D on unit columns, kept small enough to square."""
    norms = state.model.norms[:-1]
    largest = jnp.finfo(norms.dtype).max ** 0.25
    return jnp.where(norms > 0, jnp.minimum(state.scale / norms, largest), 1)


def rounding(problem: LeastSquaresProblem, state: DescentState, ulps: float = 2) -> Array:
    """The change in r when the data and each parameter move by a few units in the last place."""
    terms = jnp.abs(state.x) * state.model.norms[:-1]
    # Among many parameters the errors add as at random, and their plain sum would hide progress.
    terms = (4 * norm(terms) if state.is_large else total(terms)) + problem.magnitude
    # Parameters that run off to huge, cancelling values must not excuse a bad fit.
    most = jnp.where(problem.magnitude > 0, 1e-4 * problem.magnitude, jnp.inf)
    error = jnp.minimum(ulps * jnp.finfo(terms.dtype).eps * terms, most)
    if problem.precision is None or ulps < 1:
        return error
    # The function's own noise is measured, so it needs a smaller margin than rounding does.
    return jnp.maximum(error, (2 * ulps) ** 0.5 * problem.precision * problem.magnitude)


def _on_bound(problem: LeastSquaresProblem, x: Array) -> Array:
    lower, upper = problem.bounds or (-jnp.inf, jnp.inf)
    return (x <= lower) | (x >= upper)


def _slack(problem: LeastSquaresProblem, state: DescentState) -> Array:
    """The relative rounding error of ‖r‖²."""
    summing = 8 + jnp.sqrt(jnp.asarray(problem.count, state.x.dtype)) / 4
    return rounding(problem, state) / state.model.norms[-1] + summing * jnp.finfo(state.x.dtype).eps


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
