"""Maximising the likelihood, as a sum of squares, from several starts side by side.

With e the standardised prediction errors and F their variances, the likelihood at the best
mean and σ² falls as ‖e·(ΠF)^(1/2n)‖² rises. The unknowns are the inverse hyperbolic tangents of
the partial autocorrelations of both polynomials, so every trial is stationary and invertible.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import pytree_class
from jaxfit.backend.compile import fused
from jaxfit.backend.devices import on_cpu
from jaxfit.drivers.tiles import run_tiled
from jaxfit.linalg import Gram, total
from jaxfit.solvers.descent_state import DescentState
from jaxfit.solvers.levenberg_marquardt import LevenbergMarquardt
from jaxfit.solvers.residuals import ProblemDefaults
from jaxfit.status import Status
from jaxfit.timeseries.kalman import MISSING, Series, begin, levinson, standardised

# LLVM vectorises a loop over lanes only if it is too long to unroll. A few only hide latency.
_LANES, MANY_ROWS = 96, 128
_BLOCK_SAMPLES = 4096  # XLA declines to make one kernel of much more data


def moving_average(angles: Array) -> Array:
    return levinson(jnp.tanh(angles))[0][1:] if len(angles) else angles


def starts(p: int, q: int) -> np.ndarray:
    """Rows of angles. Rival maxima differ in where an AR root nearly cancels an MA root."""
    pairs: list[Any] = [([], [])] if q else [([0.3], []), ([-0.3], [])]
    if q:
        pairs += [([s * ar], [s * ma]) for ar, ma in [(0.9, 0.8), (0.8, 0.97)] for s in (1, -1)]
    if q > 1:  # complex roots, around the circle
        pairs += [([c, -0.8], [c, -0.9]) for c in np.cos(np.pi * (np.arange(8) + 0.5) / 8)]
    rows = [[*(ar + [0] * p)[:p], *(ma + [0] * q)[:q]] for ar, ma in pairs]
    return np.arctanh(rows)


def _products(p: int, x: Array, series: Series) -> tuple[Array, ...]:
    """Sums over time: of products among the slopes of e and e itself, and likewise of log F."""
    (size, lanes), (length, columns) = x.shape, series.columns.shape[:2]

    def start(x: Array, series: Series) -> Any:
        axes = jnp.broadcast_to(jnp.eye(size, dtype=x.dtype)[..., None], (size, size, lanes))
        return _with_slopes(lambda x: begin(x[:p], moving_average(x[p:]), series), (x,), (axes,))

    def step(carry: Any, sample: Any) -> tuple[Any, None]:
        (system, belief), (system_dot, belief_dot), products, logs = carry
        (belief, terms), (belief_dot, terms_dot) = _with_slopes(
            lambda *a: standardised(*a, *sample), (system, belief), (system_dot, belief_dot)
        )
        errors, log = jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), terms_dot, terms)
        errors = lax.optimization_barrier(errors)
        products += errors[:, :, None, None] * errors
        return ((system, belief), (system_dot, belief_dot), products, logs + log), None

    def block(carry: Any, samples: Any) -> tuple[Any, None]:
        return fused(functools.partial(lax.scan, step), carry, samples)

    def blocks(a: Array, fill: int) -> Array:
        count = -(-length * lanes // _BLOCK_SAMPLES)
        edges = [(0, -length % count)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(a, edges, constant_values=fill).reshape(count, -1, *a.shape[1:])

    products = jnp.zeros((size + 1, columns, size + 1, columns, lanes), x.dtype)
    carry = *fused(start, x, series), products, products[:, 0, 0, 0]
    return lax.scan(block, carry, (blocks(series.columns, 0), blocks(series.roles, MISSING)))[0][2:]


def _with_slopes(function: Callable[..., Any], point: Any, directions: Any) -> Any:
    return jax.vmap(functools.partial(jax.jvp, function, point), out_axes=(None, 0))(directions)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Likelihood(ProblemDefaults):
    """A tile of series, whose normal equations are summed inside the filter."""

    count: Array
    series: Series
    p: int
    last: DescentState | None = None

    def linearise(self, x: Array, careful: bool) -> Gram:
        square = self._square(x)
        return Gram.scale(square if self.last is None else self._secant(square, self.last))

    def _square(self, x: Array) -> Array:
        products, logs = _products(self.p, x, self.series)
        if products.shape[1] == 2:  # take out the best constant, and its column from the slopes
            weight = products[-1, 1, -1, 1]
            mean = products[-1, 0, -1, 1] / weight
            products = products[:, 0] - mean * products[:, 1]
            overlap = products[:, -1, 1]
            square = products[:, :, 0] - mean * products[:, :, 1]
            square -= overlap[:, None] * overlap / weight
        else:
            square = products[:, 0, :, 0]
        rates = jnp.concatenate([logs[:-1], jnp.zeros_like(logs[:1])]) / (2 * self.count)
        square += rates[:, None] * square[-1]
        square += rates * square[:, -1:]
        return square * jnp.exp(logs[-1] / self.count)

    def _secant(self, square: Array, last: DescentState) -> Array:
        """Once progress is slow, replace JᵀJ by a BFGS update (Fletcher and Xu's hybrid).

        These residuals are never small, so JᵀJ alone converges linearly, and crawls near a root.
        """
        old = last.model.matrix * last.model.norms * last.model.norms[:, None]
        step, change = last.trial - last.x, square[-1, :-1] - old[-1, :-1]
        expected = total(old[:-1, :-1] * step[:, None])
        curvature, assumed = total(step * change), total(step * expected)
        # Powell's damping keeps the matrix positive definite.
        share = jnp.where(curvature < 0.2 * assumed, 0.8 * assumed / (assumed - curvature), 1)
        change = share * change + (1 - share) * expected
        updated = old[:-1, :-1] - expected * expected[:, None] / assumed
        updated += change * change[:, None] / total(step * change)
        slow = (self.count * (old[-1, -1] / square[-1, -1] - 1) < 0.2) & (assumed > 0)
        block = jnp.where(slow, updated, square[:-1, :-1])
        return lax.dynamic_update_slice(square, block, (0, 0, 0))


@pytree_class
class _Hybrid(LevenbergMarquardt):
    patience = np.inf  # roots that cancel are ill-conditioned, and may be the answer
    least_size = 32  # about the width of the range of an angle

    def step(self, problem: Any, state: DescentState) -> DescentState:
        return super().step(dataclasses.replace(problem, last=state), state)


def search(series: Series, points: Array, free: Array, count: Any, p: int) -> tuple[Array, Array]:
    """The best angles and their status, for each of the first `count` rows of the arguments."""
    dtype, (capacity, size) = series.columns.dtype, free.shape
    tries = starts(p, size - p)
    width = -0.4 * float(np.log(jnp.finfo(dtype).eps))
    solver = _Hybrid(tolerance=1e-3, max_steps=1000, damping=0.3, careful=False)

    def tile_of(_: Any, tasks: Array) -> _Likelihood:
        rows = tasks // len(tries)
        tile, used, moving = jax.tree.map(
            lambda a: jnp.moveaxis(a[rows], 0, -1), (series, points, free)
        )
        bounds = -width * moving.astype(dtype), width * moving.astype(dtype)
        return _Likelihood(count=used, bounds=bounds, series=tile, p=p)

    def keep(_: Any, state: DescentState) -> Array:
        return jnp.vstack([state.x, state.model.norms[-1], state.status.astype(dtype)])

    first = jnp.tile(jnp.asarray(tries, dtype), (capacity, 1))
    lanes = (_LANES if capacity >= MANY_ROWS else len(tries)) if on_cpu() else len(first)
    tasks = count * len(tries)
    ends = run_tiled(solver, jnp.asarray, first, tasks, lanes, keep, size + 2, tile_of)
    ends = ends.reshape(capacity, len(tries), -1)
    # Ill-conditioned means stationary, with roots that cancel: the standard errors will say so.
    status = jnp.where(ends[..., -1] == Status.ILL_CONDITIONED, Status.CONVERGED, ends[..., -1])
    # A search that did not finish wins, and so fails the fit, if it found a higher likelihood.
    cost = points[:, None] * jnp.log(ends[..., -2]) + 1e-4 * (status != Status.CONVERGED)
    best = jnp.arange(capacity), jnp.argmin(jnp.where(jnp.isnan(cost), jnp.inf, cost), 1)
    return ends[best][:, :-2], status[best].astype(jnp.int32)
