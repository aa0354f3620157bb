"""Quadratic penalties: ridge regression, its path, and the trade-off between two objectives."""

import functools
from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import Values, as_array, by_name, column_names, pytree_class
from jaxfit.drivers.failures import rarely
from jaxfit.linalg import matmul, norm, rank_tolerance
from jaxfit.linear.data import (
    Data,
    Options,
    Regression,
    condensable,
    direct,
    implicit,
    is_penalty,
    regress,
    succeeded,
)
from jaxfit.linear.factor import (
    cholesky,
    compress,
    factorise,
    independent,
    least_squares,
    lengths,
    worth_a_gram,
)
from jaxfit.linear.lapack import pivoted_qr, solve_upper
from jaxfit.linear.singular import svd
from jaxfit.status import Status

_MOST_STACKED = 100  # columns of a wide design


def ridge(A: Values, y: Values, lam: Values, **options: Unpack[Options]) -> Regression:
    """Minimise ‖y − Aw‖² + λ‖w‖². Shapes, `weights` and `intercept` are those of `lstsq`.

    With `standardise=True`, the penalty acts as if each column had unit root mean square, after
    any centring. The coefficients are still returned in the units of A.

    Examples:
        >>> np.round(jf.linear.ridge([[1], [1]], [3, 3], 1.0).coef, 9).tolist()
        [2.0]
    """
    return regress(_ridge, A, y, as_array(lam, "lam", 0), **options)


@direct
@functools.partial(condensable, ridge=True)
def _ridge(data: Data, lam: Array) -> Regression:
    design, target = data.squares()
    if data.condensed:  # together with the penalty
        return data.finish(Regression, solve_upper(design[:-1], target[:-1]), valid=is_penalty(lam))
    if not worth_a_gram(design):
        return _ridge_by_qr(data, lam)
    _, inverse, norms, sound = cholesky(*lax.stop_gradient((design, lam)))
    refined = functools.partial(_ridge_by_cholesky, inverse, norms)
    return rarely(~sound, lambda _, *rest: _ridge_by_qr(*rest), refined, design, data, lam)


def _ridge_by_cholesky(
    inverse: Array, norms: Array, design: Array, data: Data, lam: Array
) -> Regression:
    target = data.squares()[1]
    unit, coef = lengths(target), jnp.zeros_like(norms)

    def slope(coef: Array) -> Array:
        residual = (target - matmul(design, coef)) / unit
        return matmul(residual, design) / norms - lam / norms * (coef / unit)

    for _ in range(2):
        coef += matmul(inverse, matmul(slope(coef), inverse)) / norms * unit
    return data.finish(Regression, implicit(slope, coef), valid=is_penalty(lam))


def _ridge_by_qr(data: Data, lam: Array) -> Regression:
    (matrix, target, empty), size = _cleaned(*data.compressed()), len(data.scale)
    if size <= max(2 * len(matrix), _MOST_STACKED):
        damping = jnp.sqrt(lam) * jnp.eye(size, dtype=lam.dtype)
        coef = _stacked(matrix, target, damping, 0 * damping[0])
        return data.finish(Regression, coef, valid=is_penalty(lam))
    # The shortest (w, r/√λ) with Aw + r = y costs time linear in p. The rounding of a huge
    # r/√λ would swamp w, so what no w can fit stays out, and acts only on the derivative.
    shift = matmul(target * empty, matrix) / jnp.where(lam > 0, lam, jnp.inf)
    widened = jnp.hstack([matrix, jnp.sqrt(lam) * jnp.eye(len(matrix), dtype=lam.dtype)])
    solved = least_squares(widened, target * ~empty - matmul(matrix, shift))
    status = succeeded(~solved.fell_back, Status.ILL_CONDITIONED)
    return data.finish(Regression, solved.coef[:size] + shift, status, is_penalty(lam))


def _cleaned(matrix: Array, target: Array) -> tuple[Array, Array, Array]:
    """Both rotated, with zeros for the rows of `matrix` that hold only rounding; and those rows.

    A light penalty would let that rounding fit the residual, with huge cancelling coefficients.
    """
    q, r, _ = pivoted_qr(matrix / lengths(matrix), "full")
    empty = ~jnp.pad(independent(jnp.abs(jnp.diag(r)), sharp=True), (0, len(r) - min(r.shape)))
    rotated = matmul(q.T, matrix)
    return rotated - lax.stop_gradient(rotated * empty[:, None]), matmul(target, q), empty


def _stacked(A: Array, y: Array, F: Array, g: Array) -> Array:
    """Heavy rows go first, or Householder's rounding errors would swamp the light ones."""
    both = jnp.vstack([A, F])
    order = jnp.argsort(-jnp.abs(lax.stop_gradient(both) / lengths(both)).max(1))
    factors = factorise(both[order], sharp=True)
    return least_squares(both[order], jnp.append(y, g)[order], factors=factors).coef


@pytree_class
class RidgePath(Regression):
    """One row for each λ.

    Attributes:
        rss: Σwr².
        dof: The effective number of parameters: the trace of the hat matrix.
        loo_residuals: Shape (λ, n): each y less its prediction by the fit without that row.
        loo: Their weighted mean square. The columns are not standardised anew for each row.
    """

    rss: Array
    dof: Array
    loo_residuals: Array
    loo: Array


def ridge_path(A: Values, y: Values, lams: Values, **options: Unpack[Options]) -> RidgePath:
    """`ridge` at each of `lams`, with its leave-one-out errors, from one factorisation.

    Examples:
        >>> path = jf.linear.ridge_path([[1], [1]], [3, 3], [0.0, 1.0])
        >>> np.round(path.coef[:, 0], 9).tolist(), np.round(path.loo, 9).tolist()
        ([3.0, 2.0], [0.0, 2.25])
    """
    return regress(_ridge_path, A, y, as_array(lams, "lams", 1), **options)


@direct
def _ridge_path(data: Data, lams: Array) -> RidgePath:
    design, target = data.squares()
    tolerance, norms = rank_tolerance(lams.dtype), norm(lax.stop_gradient(design))
    u, values, vt = svd(design)
    reach = norm(vt * norms, 1)  # the rank is that of the unit columns
    kept = independent(lax.stop_gradient(jnp.where(reach > 0, values / reach, 0)), sharp=True)
    u, values = u * kept, jnp.where(kept, values, 1)
    # Each column must be reproduced to within its own size, or that of the penalty.
    error = norm(matmul(u * values, vt) - design)
    sound = (error <= tolerance**0.7 * (norms + jnp.sqrt(lams)[:, None])) | (norms == 0)

    damped = lams[:, None] / values
    gain, shrinkage = 1 / (values + damped), damped / (values + damped)
    projection = matmul(target, u)
    coef = matmul(gain * projection, vt) * (norms > 0)
    # The residuals and 1 − leverage each have a part at λ = 0, and a part that λ adds.
    share = data.weights / data.weights.sum()
    slack = 1 - jnp.sum(u * u, 1) - share * data.intercept
    free = slack > tolerance
    residuals = free * (target - matmul(u, projection)) + matmul(shrinkage * projection, u.T)
    slack = free * slack + matmul(shrinkage, (u * u).T)
    used = data.weights > 0
    loo = jnp.where(used, residuals / jnp.where(used, slack * data.sqrt_weights, 1), 0)
    return data.finish(
        RidgePath,
        coef,
        succeeded(sound.all(1), Status.ILL_CONDITIONED),
        is_penalty(lams),
        rss=jnp.sum(residuals**2, 1),
        dof=jnp.sum(kept * gain * values, 1) + data.intercept,
        loo_residuals=loo,
        loo=matmul(loo**2, share),
    )


@pytree_class
class Tradeoff(Regression):
    """A point of the trade-off curve, or one row for each μ.

    Attributes:
        rss: ‖Ax − y‖².
        penalty: ‖Fx − g‖².
    """

    rss: Array
    penalty: Array


def tradeoff(
    A: Values,
    y: Values,
    mu: Values,
    F: Values | None = None,
    g: Values | None = None,
    *,
    weights: Values | None = None,
    intercept: bool = False,
) -> Tradeoff:
    """Minimise ‖Ax − y‖² + μ‖Fx − g‖², at one μ or along a vector of them.

    Args:
        F: Shape (k, p); the identity by default.
        g: Shape (k,); zero by default.

    Examples:
        >>> curve = jf.linear.tradeoff([[1]], [0], [1.0, 3.0], F=[[1]], g=[4])
        >>> np.round(curve.rss, 9).tolist(), np.round(curve.penalty, 9).tolist()
        ([4.0, 9.0], [4.0, 1.0])
    """
    size, mu = as_array(A, "A", 2).shape[1], as_array(mu, "mu")
    mu = as_array(mu, "mu", min(mu.ndim, 1))
    if F is not None and (F := as_array(by_name(F, column_names(A), "F"), "F", 2)).shape[1] != size:
        raise ValueError(f"F must have {size} columns, as A does, but it has shape {F.shape}")
    rows = size if F is None else len(F)
    if g is not None and (g := as_array(g, "g")).shape != (rows,):
        raise ValueError(f"g must have shape ({rows},), not {g.shape}")
    return regress(_tradeoff, A, y, mu, F, g, weights=weights, intercept=intercept)


@direct
@condensable
def _tradeoff(data: Data, mu: Array, F: Array | None, g: Array | None) -> Tradeoff:
    F = jnp.eye(len(data.scale), dtype=mu.dtype) if F is None else F
    g = jnp.zeros(len(F), mu.dtype) if g is None else g
    (A, y, _), (G, h) = _cleaned(*data.compressed()), compress(F, g)

    def point(mu: Array) -> tuple[Array, ...]:
        coef = _stacked(A, y, jnp.sqrt(mu) * G, jnp.sqrt(mu) * h)
        return coef, jnp.sum((matmul(A, coef) - y) ** 2), jnp.sum((matmul(G, coef) - h) ** 2)

    coef, rss, penalty = lax.map(point, mu) if mu.ndim else point(mu)
    valid = is_penalty(mu) & jnp.isfinite(F).all() & jnp.isfinite(g).all()
    return data.finish(Tradeoff, coef, valid=valid, rss=rss, penalty=penalty)
