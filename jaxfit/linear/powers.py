"""The penalty Σ|w|^q for any q > 0: reweighted lassos up to one, and Newton's method beyond."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import Values, as_array
from jaxfit.linalg import rank_tolerance
from jaxfit.linear import newton
from jaxfit.linear.data import Data, Options, Regression, condensable, is_penalty, regress
from jaxfit.linear.factor import least_squares
from jaxfit.linear.homotopy import follow
from jaxfit.linear.sparse import Unit, certify, lasso
from jaxfit.status import Status

_MOST_REWEIGHTINGS = 2000


def bridge(A: Values, y: Values, lam: Values, q: float, **options: Unpack[Options]) -> Regression:
    """Minimise ‖y − Aw‖²/2n + λΣ|w|^q. The other arguments are those of `lasso`.

    Below q = 1 the objective is not convex, and the answer is the local minimum that
    descent from the least-squares solution reaches. Up to q = 1 it has exact zeros.

    Examples:
        >>> np.round(jf.linear.bridge(np.eye(2), [4.5, 0.5], 1.0, q=0.5).coef, 6).tolist()
        [4.0, 0.0]
    """
    if not 0 < q < float("inf"):
        raise ValueError(f"q must be positive and finite, not {q}: for q = 0 use best_subset")
    if q == 1:
        return lasso(A, y, lam, **options)
    return regress(_bridge, A, y, as_array(lam, "lam", 0), q=float(q), **options)


@condensable
def _bridge(data: Data, lam: Array, q: float) -> Regression:
    unit = Unit.of(*data.squares())
    # On unit columns, the slope of the penalty is strength·|w|^(q − 1).
    strength = q * lam * data.totals.weight / unit.size * (unit.size / unit.norms) ** (q - 1)
    strength /= unit.norms
    solve = _concave if q < 1 else _convex
    coef, status = solve(*lax.stop_gradient((unit, strength)), q)
    coef = unit.tracked(coef, lambda w: strength * jnp.abs(jnp.where(w == 0, 1, w)) ** (q - 1))
    return data.finish(Regression, unit.restore(coef), status, is_penalty(lam))


def _concave(unit: Unit, strength: Array, q: float) -> tuple[Array, Array]:
    """Each tangent to the penalty lies above it, so each weighted lasso lowers the objective."""

    def tangent(coef: Array) -> tuple[Unit, Array]:
        """A coefficient at zero stays there, because the penalty has an infinite slope."""
        alive = coef != 0
        slopes = strength * jnp.abs(jnp.where(alive, coef, 1)) ** (q - 1)
        return unit._replace(columns=unit.columns * alive[:, None]), slopes

    def reweight(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coef, _, steps = carry
        rest, slopes = tangent(coef)
        level = slopes.max(keepdims=True)
        path = follow(rest.columns, rest.y, jnp.where(level > 0, slopes / level, 1), level)
        rest, slopes = tangent(path.coef[0])
        stationary = certify(rest, path.coef, slopes[None])[0][0]
        status = jnp.where(steps < _MOST_REWEIGHTINGS, Status.RUNNING, Status.MAX_STEPS)
        status = jnp.where(stationary, Status.CONVERGED, status)
        return path.coef[0], jnp.where(path.reached[0], status, Status.STALLED), steps + 1

    start = least_squares(unit.columns.T, unit.y).coef, jnp.array(-1), jnp.array(0)
    return lax.while_loop(lambda carry: carry[1] == Status.RUNNING, reweight, start)[:2]


def _convex(unit: Unit, strength: Array, q: float) -> tuple[Array, Array]:
    """The margins are the residuals, then the coefficients."""
    size, height = unit.columns.shape
    design = jnp.vstack([unit.columns.T, jnp.eye(size, dtype=strength.dtype)])
    factors = jnp.concatenate([jnp.ones_like(unit.y), strength])

    def near(margins: Array, _: Array, smoothing: Array) -> newton.Local:
        powers = jnp.where(jnp.arange(len(margins)) < height, 2, q).astype(margins.dtype)
        curvatures = factors * newton.power_curvatures(margins, powers, smoothing)
        return newton.Local(
            lambda m: factors * newton.power_slopes(m, powers, smoothing),
            jnp.sqrt(curvatures)[:, None] * design,
            curvatures * jnp.abs(margins) + rank_tolerance(margins.dtype),
        )

    point = newton.minimise_powers(design, jnp.pad(-unit.y, (0, size)), min(q, 2), near)
    # The smoothing hides a coefficient too small to move the residual, which gives it directly.
    coef = point.margins[height:]
    correlations = unit.correlations(unit.residual(coef))
    tiny = jnp.sign(correlations) * (jnp.abs(correlations) / strength) ** (1 / (q - 1))
    least = jnp.finfo(coef.dtype).eps ** 0.5 * jnp.abs(correlations)
    hidden = jnp.abs(tiny) + jnp.abs(coef) < least
    return jnp.where(hidden, tiny, coef), point.status
