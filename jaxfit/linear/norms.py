"""Regression under other losses than the square: any ℓp norm, and the robust ones."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import Values, as_array, pytree_class
from jaxfit.linalg import matmul
from jaxfit.linear import newton
from jaxfit.linear.data import Data, Regression, implicit, regress, succeeded
from jaxfit.linear.factor import compress, factorise, whiten, worth_a_gram
from jaxfit.linear.simplex import least_norm
from jaxfit.losses import NORMAL_MEDIAN, ROBUST, lp_norm
from jaxfit.status import Status

_MOST_REWEIGHTINGS = 3000


@pytree_class
class NormFit(Regression):
    """A fit in an ℓp norm.

    Attributes:
        value: The least norm. At p = 1 and ∞, other coefficients may reach it too.
    """

    value: Array


def lp(
    A: Values, y: Values, p: float, *, weights: Values | None = None, intercept: bool = False
) -> NormFit:
    """Minimise ‖√weights·(y − Aw)‖ₚ for 1 ≤ p ≤ ∞, exactly at both ends.

    Shapes are those of `lstsq`. A column that depends on others gets a zero coefficient.

    Examples:
        >>> round(float(jf.linear.lp(np.ones((3, 1)), [1.0, 2.0, 9.0], 1).coef[0]), 9)
        2.0
    """
    if not p >= 1:
        raise ValueError(f"p must be between 1 and inf, not {p}")
    return regress(_lp, A, y, weights=weights, intercept=intercept, p=float(p))


def _lp(data: Data, p: float) -> NormFit:
    rows, whitener, kept = whiten(data.with_constant() * data.sqrt_weights[:, None])
    target = data.y * data.sqrt_weights
    if p in (1, jnp.inf):
        x, _, status = least_norm(rows, target, p)
    else:
        x, status = _smooth(rows, target, kept, p)
    value = lp_norm(target - matmul(rows, x), p)
    return data.finish(NormFit, matmul(whitener, x), status, value=value)


def _projection(rows: Array, target: Array) -> Array:
    """Least squares on columns that are orthonormal up to the conditioning of the design."""
    x = matmul(target, rows)
    for _ in range(2):
        x += matmul(target - matmul(rows, x), rows)
    return x


def _smooth(rows: Array, target: Array, kept: Array, p: float) -> tuple[Array, Array]:
    design, fixed = lax.stop_gradient((rows, target))
    eps, x = jnp.finfo(rows.dtype).eps, _projection(design, fixed)

    def largest(margins: Array) -> Array:
        size = jnp.abs(lax.stop_gradient(margins)).max()
        return jnp.where(size > 0, size, 1)

    def near(margins: Array, power: Array, smoothing: Array) -> newton.Local:
        unit = largest(margins) if p > 2 else 1  # so that no power overflows
        curvatures = newton.power_curvatures(margins / unit, power, smoothing) / unit
        return newton.Local(
            lambda m: newton.power_slopes(m / unit, power, smoothing),
            jnp.sqrt(curvatures)[:, None] * design,
            curvatures * jnp.abs(margins),
        )

    def gradient(x: Array) -> Array:
        margins = matmul(rows, x) - target
        slopes = newton.power_slopes(margins / largest(margins), p, eps**0.5)
        return jnp.where(kept, matmul(slopes, rows), x)

    margins = matmul(design, x) - fixed
    unit = largest(margins)
    inexact = unit > 8 * eps * matmul(jnp.abs(design), jnp.abs(x)).max()
    point = newton.minimise_powers(design, inexact * margins / unit, p, near)
    return implicit(gradient, x + unit * point.x), point.status


@pytree_class
class RobustFit(Regression):
    """An M-estimate.

    Attributes:
        scale: The noise level σ that it used.
        weights: Shape (n,): how much each row counted, from 0 for an outlier to 1.
    """

    scale: Array
    weights: Array


def robust(
    A: Values,
    y: Values,
    loss: str = "bisquare",
    *,
    scale: Values | None = None,
    tuning: Values | None = None,
    weights: Values | None = None,
    intercept: bool = False,
) -> RobustFit:
    """Minimise Σρ(√weights·(y − Aw)) by reweighted least squares, starting from the plain fit.

    It resists outliers in y, but not outlying rows of A. A fading loss's minimum is local.

    Args:
        loss: `"bisquare"`, `"cauchy"`, `"huber"` or `"soft_l1"`, with its corner at tuning·scale.
        scale: The noise level; by default median|r|/0.6745 of the final residuals.
        tuning: By default 4.685, 2.385, 1.345 and 1.287, in that order: 95% efficient.

    Examples:
        >>> fit = jf.linear.robust(np.ones((5, 1)), [0.9, 1.0, 1.0, 1.1, 50.0])
        >>> round(float(fit.coef[0]), 6), float(fit.weights[-1])
        (1.0, 0.0)
    """
    if loss not in ROBUST:
        raise ValueError(f"loss must be one of {', '.join(ROBUST)}, not {loss!r}")
    tuning = as_array(ROBUST[loss].cutoff if tuning is None else tuning, "tuning", 0)
    scale = None if scale is None else as_array(scale, "scale", 0)
    return regress(_robust, A, y, scale, tuning, weights=weights, intercept=intercept, loss=loss)


def _robust(data: Data, given: Array | None, tuning: Array, loss: str) -> RobustFit:
    rows, whitener, kept = whiten(data.with_constant() * data.sqrt_weights[:, None])
    target, limits = data.y * data.sqrt_weights, jnp.finfo(tuning.dtype)
    design, fixed, corner = lax.stop_gradient((rows, target, tuning))

    def rounding(x: Array) -> Array:
        terms = matmul(jnp.abs(design), jnp.abs(lax.stop_gradient(x)))
        return 8 * limits.eps * terms.max() + limits.tiny / limits.eps

    def noise(residual: Array, x: Array) -> Array:
        if given is not None:
            return given
        median = jnp.nanmedian(jnp.where(data.weights > 0, jnp.abs(residual), jnp.nan))
        return jnp.maximum(median / NORMAL_MEDIAN, rounding(x))

    def irls_weight(z: Array) -> Array:
        """ρ′(z)/z for residuals in units of the corner."""
        z = jnp.clip(jnp.abs(z), limits.eps, limits.max)
        return jnp.maximum(jax.grad(ROBUST[loss].function)(z) / z, 0)

    def reweight(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, last, _, steps = carry
        residual = fixed - matmul(design, x)
        scale = lax.stop_gradient(noise(residual, x))
        # The fit and the median can cycle for ever, so after many steps the median is damped.
        lag = jnp.where(steps < 30, 0, (last - scale) * (1 - 30 / (steps + 30)))
        root = jnp.sqrt(irls_weight(residual / (corner * (scale + lag))))
        matrix, side = root[:, None] * design, root * residual
        if worth_a_gram(matrix):
            matrix, side = compress(matrix, side)
        step = (factors := factorise(matrix)).solve(side)
        move = jnp.maximum(jnp.abs(matmul(design, step)).max(), jnp.abs(lag))
        status = jnp.where(steps < _MOST_REWEIGHTINGS, Status.RUNNING, Status.MAX_STEPS)
        ending = succeeded(factors.kept.sum() >= kept.sum(), Status.PLATEAU)
        status = jnp.where(move > limits.eps**0.7 * scale + rounding(x), status, ending)
        return x + step, scale + lag, status, steps + 1

    def gradient(x: Array) -> Array:
        residual = target - matmul(rows, x)
        slopes = residual * irls_weight(residual / (tuning * noise(residual, x)))
        return jnp.where(kept, matmul(slopes, rows), x)

    zero = jnp.zeros_like(corner)
    start: tuple[Array, ...] = _projection(design, fixed), zero, jnp.array(-1), zero
    x, _, status, _ = lax.while_loop(lambda carry: carry[2] == Status.RUNNING, reweight, start)
    x = implicit(gradient, x)
    residual = target - matmul(rows, x)
    scale = noise(residual, x)
    counted = irls_weight(residual / (tuning * scale)) * (data.weights > 0)
    valid = (tuning > 0) & (scale > 0)
    return data.finish(RobustFit, matmul(whitener, x), status, valid, scale=scale, weights=counted)
