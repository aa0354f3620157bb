"""Penalties that give zeros: the lasso and its relatives, each with a certificate."""

from collections.abc import Callable
from typing import NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import Values, as_array, pytree_class
from jaxfit.linalg import matmul, norm
from jaxfit.linear.data import (
    Data,
    Options,
    Regression,
    condensable,
    implicit,
    is_penalty,
    regress,
    succeeded,
)
from jaxfit.linear.factor import compress, least_squares, lengths
from jaxfit.linear.homotopy import Path, follow
from jaxfit.linear.working_set import regress_sparsely
from jaxfit.losses import lp_norm
from jaxfit.status import Status


@pytree_class
class Sparse(Regression):
    """A fit with exact zeros.

    Attributes:
        gap: The duality gap: up to rounding, no coefficients lower the objective by more.
    """

    gap: Array


class Unit(NamedTuple):
    """A sum of squares in few rows, with columns and target of length one."""

    columns: Array  # (p, rows)
    y: Array
    norms: Array
    size: Array  # of the target

    @classmethod
    def of(cls, design: Array, target: Array) -> Self:
        if len(design) > design.shape[1] + 1:
            design, target = compress(design, target)
        norms, size = lengths(design), lengths(target)
        return cls((design / norms).T, target / size, norms, size)

    def residual(self, coef: Array) -> Array:
        return self.y - matmul(coef, self.columns)

    def correlations(self, residual: Array) -> Array:
        return matmul(residual, self.columns.T)

    def restore(self, coef: Array) -> Array:
        return coef * self.size / self.norms

    def follow(self, levels: Array, root: bool = False) -> Path:
        return follow(*lax.stop_gradient((self.columns, self.y, 1 / self.norms, levels)), root)

    def tracked(self, coef: Array, penalty_slope: Callable[[Array], Array]) -> Array:
        """`coef`, with derivatives from correlation = `penalty_slope` on its support."""
        sign = jnp.sign(lax.stop_gradient(coef))

        def balance(w: Array) -> Array:
            w, stray = jnp.where(sign != 0, w, 0), w
            excess = self.correlations(self.residual(w)) - sign * penalty_slope(w)
            return jnp.where(sign != 0, excess, stray)

        return implicit(balance, coef)


def lasso(A: Values, y: Values, lam: Values, **options: Unpack[Options]) -> Sparse:
    """Minimise ‖y − Aw‖²/2n + λ‖w‖₁ exactly. With weights, n is their sum.

    The other arguments are those of `ridge`.

    Examples:
        >>> np.round(jf.linear.lasso(np.eye(2), [3.0, 0.5], 0.5).coef, 9).tolist()
        [2.0, 0.0]
    """
    return regress_sparsely(_lasso, A, y, as_array(lam, "lam", 0), **options)


def lasso_path(A: Values, y: Values, lams: Values, **options: Unpack[Options]) -> Sparse:
    """`lasso` at each of `lams`, in the order given, for about the cost of the smallest.

    Examples:
        >>> np.round(jf.linear.lasso_path(np.eye(2), [3.0, 0.5], [1.0, 0.125]).coef, 9).tolist()
        [[1.0, 0.0], [2.75, 0.25]]
    """
    return regress(_lasso, A, y, as_array(lams, "lams", 1), **options)


@condensable
def _lasso(data: Data, lam: Array) -> Sparse:
    coef, status, gap = _solve(Unit.of(*data.squares()), lam, data.totals.weight)
    return data.finish(Sparse, coef, status, is_penalty(lam), gap=gap)


def _solve(unit: Unit, lam: Array, count: Array) -> tuple[Array, Array, Array]:
    """The lasso's coefficients, status and gap, with the leading shape of `lam`."""
    levels = jnp.ravel(jnp.where(is_penalty(lam), lam, jnp.finfo(lam.dtype).max))
    levels = jnp.minimum(levels * count / unit.size, 2 * unit.norms.max())
    order = jnp.argsort(-levels)
    path, back = unit.follow(levels[order]), jnp.argsort(order)
    limits = levels[:, None] / unit.norms
    optimal, gap = certify(*lax.stop_gradient((unit, path.coef[back], limits)))
    coef = jax.vmap(lambda w, limit: unit.tracked(w, lambda _: limit))(path.coef[back], limits)
    status, gap = _verdict(path.reached[back], optimal), gap * unit.size**2 / count
    return jax.tree.map(lambda a: a if lam.ndim else a[0], (unit.restore(coef), status, gap))


def _verdict(reached: Array | bool, optimal: Array) -> Array:
    return jnp.where(reached, succeeded(optimal, Status.ILL_CONDITIONED), Status.MAX_STEPS)


def _rounding(coef: Array) -> Array:
    """The error of a residual, or of its correlation with a unit column."""
    return 64 * jnp.finfo(coef.dtype).eps * (1 + jnp.abs(coef).sum(-1, keepdims=True))


def certify(unit: Unit, coef: Array, limits: Array) -> tuple[Array, Array]:
    """Check the optimality conditions against the data, trusting nothing from the path."""
    residual, rounding = unit.residual(coef), _rounding(coef)
    correlations = unit.correlations(residual)
    violation = jnp.abs(correlations - jnp.sign(coef) * limits) - jnp.where(coef == 0, limits, 0)
    optimal = jnp.all(violation <= rounding + jnp.finfo(coef.dtype).eps ** 0.5 * limits, -1)
    shrink = _feasible_share(correlations, limits + rounding)
    gap = jnp.sum(limits * jnp.abs(coef) - shrink[:, None] * coef * correlations, -1)
    return optimal, jnp.maximum(gap, 0) + (1 - shrink) ** 2 * jnp.sum(residual**2, -1) / 2


def _feasible_share(correlations: Array, limits: Array) -> Array:
    """The factor that brings a dual point with these correlations within `limits`."""
    return 1 / jnp.max(jnp.abs(correlations) / limits, -1, initial=1)


def elastic_net(
    A: Values, y: Values, lam: Values, l1_ratio: Values = 0.5, **options: Unpack[Options]
) -> Sparse:
    """Minimise ‖y − Aw‖²/2n + λρ‖w‖₁ + λ(1 − ρ)‖w‖²/2 exactly, with ρ = `l1_ratio`.

    Examples:
        >>> np.round(jf.linear.elastic_net(np.eye(2), [3.0, 0.5], 1.0).coef, 9).tolist()
        [1.0, 0.0]
    """
    numbers = as_array(lam, "lam", 0), as_array(l1_ratio, "l1_ratio", 0)
    return regress_sparsely(_elastic_net, A, y, *numbers, **options)


def elastic_net_path(
    A: Values, y: Values, lams: Values, l1_ratio: Values = 0.5, **options: Unpack[Options]
) -> Sparse:
    """`elastic_net` at each of `lams`. Each costs one lasso, since its ridge part differs.

    Examples:
        >>> jf.linear.elastic_net_path(np.eye(2), [3.0, 0.5], [1.0, 0.1, 0.01]).coef.shape
        (3, 2)
    """
    numbers = as_array(lams, "lams", 1), as_array(l1_ratio, "l1_ratio", 0)
    return regress(_elastic_net, A, y, *numbers, **options)


@condensable
def _elastic_net(data: Data, lam: Array, ratio: Array) -> Sparse:
    (matrix, target), count, size = data.compressed(), data.totals.weight, len(data.scale)

    def solve(lam: Array) -> tuple[Array, Array, Array]:
        ridge = count * lam * (1 - ratio)
        root = jnp.where(ridge > 0, jnp.sqrt(jnp.where(ridge > 0, ridge, 1)), 0)
        stacked = jnp.vstack([matrix, root * jnp.eye(size, dtype=lam.dtype)])
        return _solve(Unit.of(stacked, jnp.pad(target, (0, size))), lam * ratio, count)

    coef, status, gap = lax.map(solve, lam) if lam.ndim else solve(lam)
    return data.finish(Sparse, coef, status, is_penalty(lam) & (ratio >= 0) & (ratio <= 1), gap=gap)


def sqrt_lasso(A: Values, y: Values, lam: Values, **options: Unpack[Options]) -> Sparse:
    """Minimise ‖y − Aw‖₂ + λ‖w‖₁ exactly. The norm is not squared, so λ ignores the noise level.

    Examples:
        >>> np.round(jf.linear.sqrt_lasso([[1.0], [0.0]], [5.0, 4.0], 0.6).coef, 9).tolist()
        [2.0]
    """
    return regress(_sqrt_lasso, A, y, as_array(lam, "lam", 0), **options)


@condensable
def _sqrt_lasso(data: Data, lam: Array) -> Sparse:
    unit = Unit.of(*data.squares())
    path, limits = unit.follow(lam[None], root=True), lam / unit.norms
    coef = unit.tracked(path.coef[0], lambda w: limits * lp_norm(unit.residual(w)))
    # The dual point is residual/‖residual‖, in a form that survives an exact fit.
    dual = lam * path.shrinkage
    dual += jnp.sqrt(jnp.maximum(1 - jnp.sum(dual**2), 0)) * path.unfitted / lengths(path.unfitted)
    value = norm(unit.residual(coef)) + jnp.sum(limits * jnp.abs(coef))
    status, gap = _bounded(unit, path, value, dual / jnp.maximum(norm(dual), 1), limits)
    return data.finish(Sparse, unit.restore(coef), status, is_penalty(lam), gap=gap * unit.size)


def _bounded(unit: Unit, path: Path, value: Array, dual: Array, limits: Array) -> tuple[Array, ...]:
    """The status and gap of a homogeneous objective, which yᵀdual bounds from below."""
    unit, value, dual, limits = lax.stop_gradient((unit, value, dual, limits))
    eps, length = jnp.finfo(value.dtype).eps, norm(dual)
    share = _feasible_share(unit.correlations(dual), limits + 64 * eps * lengths(dual))
    gap = jnp.maximum(value - share * matmul(unit.y, dual), 0)
    rounding = _rounding(path.coef[0])[0] * jnp.where(length > 0, length, 1)
    return _verdict(path.reached[0], gap <= eps**0.55 * value + rounding), gap


def min_norm(A: Values, y: Values, p: float = 2, *, intercept: bool = False) -> Regression:
    """The x of least ℓ1 or ℓ2 norm with Ax = y. If there is none, the status is `INFEASIBLE`.

    With p = 1 it has at most rank(A) non-zeros, and the result has a `gap`. An `intercept`
    counts in neither norm.

    Examples:
        >>> np.round(jf.linear.min_norm([[1, 2]], [10]).coef, 9).tolist()
        [2.0, 4.0]
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    return regress(_min_norm, A, y, intercept=intercept, every_row=True, p=float(p))


def _min_norm(data: Data, p: float) -> Regression:
    design, target = data.columns, data.y
    if data.intercept:  # a centred row may be all rounding, which the scaling below would magnify
        design, target = design - design[0], target - target[0]
    # An equation's units must not decide whether it counts.
    scale = lengths((design / lengths(design)).T)
    design, target = design / scale[:, None], target / scale

    def judged(coef: Array, status: Array) -> Array:
        terms = norm(matmul(jnp.abs(design), jnp.abs(coef)))
        eps = jnp.finfo(coef.dtype).eps
        misses = norm(matmul(design, coef) - target) > eps**0.6 * norm(target) + 64 * eps * terms
        return jnp.where(misses & (status != Status.MAX_STEPS), Status.INFEASIBLE, status)

    if p == 2:
        coef, fell_back, *_ = least_squares(design, target)
        return data.finish(Regression, coef, judged(coef, _verdict(True, ~fell_back)))
    unit = Unit.of(design, target)
    path, limits = unit.follow(jnp.zeros(1, target.dtype)), 1 / unit.norms
    coef = unit.restore(unit.tracked(path.coef[0], jnp.zeros_like))
    status, gap = _bounded(unit, path, jnp.abs(coef).sum() / unit.size, path.shrinkage, limits)
    return data.finish(Sparse, coef, judged(coef, status), gap=gap * unit.size)
