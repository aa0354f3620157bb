"""Minimise ‖r(x)‖₁ or ‖r(x)‖∞ by solving the linearised problem exactly, in a trust region.

Where the optimum is a vertex this is Newton's method on the residuals that define it.
Elsewhere the trust region closes in on it, and the multipliers of the region's walls,
which are the gradient along the ridge, tell a stationary point from a stalled one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxfit.arrays import pytree_class, select, static
from jaxfit.linalg import matmul, norm, rank_tolerance
from jaxfit.linear.simplex import Kinks, least_norm
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status

# Proposals too small to measure before the point is judged. Each still squares the error.
_SETTLED = 3
_MOST_CORRECTIONS = 3


class SuccessiveState(NamedTuple):
    x: Array
    value: Array  # ‖r‖₁ or ‖r‖∞
    steps: Array
    status: Array
    columns: Array  # (p + 1, n): [J r] at x
    scale: Array  # a running maximum of the column norms that halves each step
    radius: Array  # in the units of r
    trial: Array
    move: Array  # the last leg of the way there
    expected: Array  # r there, by the linear model of that leg
    length: Array  # of the first leg, as `radius` measures it
    predicted: Array  # the decrease that the first leg promised
    corrections: Array  # how often `trial` has been pulled back towards the kinks
    idle: Array  # proposals below rounding since the last one well above it
    flat: Array  # whether one of those showed the point to be stationary


class _Proposal(NamedTuple):
    trial: Array
    length: Array
    cosine: Array  # the gradient that only the trust region resists, as a share of the largest
    solved: Array


@pytree_class
class SuccessiveLinear:
    """Sequential linear programming, with a second-order correction after a poor step.

    It converges when the linear model promises no decrease above the rounding error of the
    objective and the gradient along the kinks has vanished, or when r is at rounding level.
    At an optimum that is not a vertex, x has about half the digits of the objective.

    Attributes:
        p: The norm, 1 or `inf`.
        max_steps: The most trials.

    Examples:
        >>> from jaxfit.drivers.loop import run
        >>> y = jnp.array([1.0, 4.0, 100.0])
        >>> state = run(SuccessiveLinear(p=1), Residuals(lambda x: x**2 - y, 3), jnp.ones(1))
        >>> int(state.status), round(float(state.x[0]), 9)
        (0, 2.0)
    """

    p: float = static(1)
    max_steps: int = 1000

    def init(self, problem: Residuals, x: Array) -> SuccessiveState:
        if self.p not in (1, np.inf):
            raise ValueError(f"p must be 1 or inf, not {self.p}")
        if problem.bounds is not None:
            x = jnp.clip(x, *problem.bounds)
        shape = jax.eval_shape(lambda x: jnp.asarray(problem.columns(x)), x).shape
        zero = jnp.zeros((), x.dtype)
        return SuccessiveState(
            x=x,
            value=zero + jnp.inf,
            steps=jnp.int32(-1),
            status=jnp.int32(Status.RUNNING),
            columns=jnp.zeros(shape, x.dtype),
            scale=jnp.zeros_like(x),
            radius=zero,
            trial=x,
            move=jnp.zeros_like(x),
            expected=jnp.zeros(shape[1], x.dtype),
            length=zero,
            predicted=zero,
            corrections=jnp.int32(0),
            idle=jnp.int32(0),
            flat=jnp.array(False),
        )

    def step(self, problem: Residuals, state: SuccessiveState) -> SuccessiveState:
        candidate = jnp.asarray(problem.columns(state.trial), state.x.dtype)
        state = self._judge(problem, state, candidate)
        # A correction starts from the trial, and may move about as far as the model was wrong.
        again, error = state.corrections > 0, 2 * norm(candidate[-1] - state.expected)
        fresh = state.x, state.columns, state.radius, jnp.zeros_like(error)
        correcting = state.trial, candidate, error, 4 * error / norm(state.move * state.scale)
        x, columns, radius, damping = select(again, correcting, fresh)
        whitener = _whitener(x, columns, state.scale, damping)
        proposal = self._propose(problem, x, columns, whitener, radius)
        move = proposal.trial - x
        expected = columns[-1] + matmul(move, columns[:-1])
        state = state._replace(
            trial=proposal.trial,
            move=move,
            expected=expected,
            length=jnp.where(again, state.length, proposal.length),
            predicted=jnp.where(again, state.predicted, state.value - self._size(expected)),
        )
        return self._test(problem, state, proposal)

    def _size(self, residual: Array) -> Array:
        return jnp.linalg.norm(residual, self.p)

    def _rounding(self, problem: Residuals, state: SuccessiveState, ulps: float = 4) -> Array:
        """The change in the objective when the data and x move by a few last places."""
        terms = self._size(matmul(jnp.append(jnp.abs(state.x), 1), jnp.abs(state.columns)))
        data = problem.magnitude * jnp.asarray(problem.count, terms.dtype) ** (1 / self.p - 0.5)
        # Parameters that run off to huge, cancelling values must not excuse a bad fit.
        most = jnp.where(data > 0, 1e-4 * (data + state.value), jnp.inf)
        return jnp.minimum(ulps * jnp.finfo(terms.dtype).eps * (terms + data), most)

    def _judge(
        self, problem: Residuals, state: SuccessiveState, candidate: Array
    ) -> SuccessiveState:
        """Accept the trial, or ask for its correction, or shrink the region."""
        first, finite = state.steps < 0, jnp.isfinite(candidate).all()
        value, slack = self._size(candidate[-1]), self._rounding(problem, state)
        measurable = state.predicted > slack
        actual = state.value - value
        gain = jnp.where(measurable, actual / state.predicted, 1.0 * (actual >= -slack))
        gain = jnp.where(finite, gain, -1)
        correct = ~first & finite & (state.corrections < _MOST_CORRECTIONS) & (gain < 0.7)
        accepted = first | ~correct & (gain > 0.01)
        wider = jnp.maximum(state.radius, 2 * state.length)
        radius = jnp.where(measurable & (gain > 0.7), wider, state.radius)
        radius = jnp.where(correct | (gain > 0.25), radius, state.length / 4)
        radius = jnp.where(first, norm(candidate[-1]), radius)
        moved = state.trial, value, candidate, jnp.maximum(norm(candidate[:-1], 1), state.scale / 2)
        stayed = state.x, state.value, state.columns, state.scale
        x, value, columns, scale = select(accepted, moved, stayed)
        return state._replace(
            x=x,
            value=value,
            steps=state.steps + 1,
            columns=columns,
            scale=scale,
            radius=radius,
            corrections=jnp.where(correct, state.corrections + 1, 0),
        )

    def _propose(
        self, problem: Residuals, x: Array, columns: Array, whitener: Array, radius: Array
    ) -> _Proposal:
        """Minimise ‖r + Jδ‖ over δ = Wu with ‖u‖∞ ≤ radius, inside the bounds."""
        count = columns.shape[1]
        walls, limits = jnp.eye(len(x), dtype=x.dtype), jnp.full((2, len(x)), -radius)
        if problem.bounds is not None:
            lower, upper = problem.bounds
            reach = norm(whitener, 1)
            reach = jnp.where(reach > 0, reach, 1)
            room = jnp.stack([lower - x, x - upper]) / reach
            # A bound that the region cannot reach would only blur the scale of the problem.
            room = jnp.where(room < -len(x) * radius, -jnp.inf, room)
            walls = jnp.vstack([walls, whitener / reach[:, None]])
            limits = jnp.hstack([limits, room])
        price = (count / jnp.finfo(x.dtype).eps) ** 0.5
        kinks = Kinks.walls(jnp.vstack([walls, -walls]), limits.ravel(), price)
        vertex = least_norm(matmul(columns[:-1].T, whitener), -columns[-1], self.p, kinks)
        pressure = vertex.slopes[count:].reshape(2, -1, len(x))
        trial = x + matmul(whitener, vertex.x)
        # What is left after a near-total cancellation is noise: the answer may be zero.
        trial = jnp.where(jnp.abs(trial) < 16 * jnp.finfo(x.dtype).eps * jnp.abs(x), 0, trial)
        if problem.bounds is not None:
            held = pressure[:, 1] > 0
            trial = jnp.where(held[0], lower, jnp.where(held[1], upper, trial))
            trial = jnp.clip(trial, lower, upper)
        cosine = norm(pressure[0, 0] - pressure[1, 0]) / count ** (0.5 / self.p)
        return _Proposal(trial, jnp.abs(vertex.x).max(), cosine, vertex.status == Status.CONVERGED)

    def _test(
        self, problem: Residuals, state: SuccessiveState, proposal: _Proposal
    ) -> SuccessiveState:
        rounding = self._rounding(problem, state)
        idle = state.idle + ((state.predicted <= rounding) & (state.corrections == 0))
        idle = jnp.where(state.predicted > 16 * rounding, 0, idle)
        # A region scaled by columns that have since shrunk would hide their gradient.
        norms = norm(state.columns[:-1], 1)
        stale = (idle > 0) & jnp.any(state.scale > 4 * norms)
        idle = jnp.where(stale, 0, idle)
        # On a smooth ridge the decrease left is the square of the gradient.
        flat = proposal.cosine <= jnp.minimum(30 * jnp.sqrt(rounding / state.value), 0.02)
        flat &= proposal.solved & (state.predicted >= -100 * rounding)
        flat |= state.value <= self._rounding(problem, state, ulps=2000)
        flat = (idle > 0) & (state.flat | flat & (idle > state.idle))

        ending = jnp.where(flat, Status.CONVERGED, Status.STALLED)
        ending = jnp.where(jnp.all(norms == 0), Status.PLATEAU, ending)
        status = jnp.where(state.steps >= self.max_steps, Status.MAX_STEPS, Status.RUNNING)
        status = jnp.where((idle >= _SETTLED) & (state.corrections == 0), ending, status)
        status = jnp.where(state.value <= rounding / 4, Status.CONVERGED, status)
        status = jnp.where(jnp.isfinite(state.columns).all(), status, Status.NOT_FINITE)
        scale = jnp.where(stale, norms, state.scale)
        return state._replace(status=status.astype(jnp.int32), idle=idle, flat=flat, scale=scale)


def _whitener(x: Array, columns: Array, scale: Array, least_damping: Array) -> Array:
    """W, which makes the columns of JW orthonormal wherever the data determine x.

    Correlated parameters then cost no extra steps. In a direction that the data hardly
    see, a step of ‖r‖ changes a parameter by about its own size and no more.
    """
    size, unit = norm(columns[-1]), jnp.where(scale > 0, scale, 1)
    damping = jnp.where(size > 0, size / (size + jnp.abs(x) * scale), 1)
    damping = jnp.maximum(damping, jnp.fmax(least_damping, rank_tolerance(x.dtype)))
    triangle = jnp.linalg.qr(jnp.vstack([columns[:-1].T / unit, jnp.diag(damping)]), mode="r")
    inverse = solve_triangular(triangle, jnp.eye(len(x), dtype=x.dtype))
    return jnp.where(scale[:, None] > 0, inverse / unit[:, None], 0)
