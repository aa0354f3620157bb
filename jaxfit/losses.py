"""Norms, robust losses, penalties, likelihoods and gridded objectives, as pure functions.

Each returns a sum over all elements, or along `axis` where it has one; `axis=()` keeps
every term. Without `axis`, residuals and weights may be any pytree. A wrong shape raises,
and an invalid value gives NaN, in the gradient too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit.arrays import is_traced
from jaxfit.backend.compile import blocking_jit, one_call
from jaxfit.linalg import matmul

Axis = int | tuple[int, ...] | None


def lp_norm(r: Any, p: ArrayLike = 2, axis: Axis = None) -> Array:
    """(Σ|r|^p)^(1/p) for 1 ≤ p ≤ ∞, without overflow. The gradient at r = 0 is zero.

    Examples:
        >>> [float(jf.losses.lp_norm(jnp.array([3.0, -4.0]), p)) for p in (1, 2, np.inf)]
        [7.0, 5.0, 4.0]
    """
    return _power_mean(r, _in_range("p", p, 1, np.inf), axis, False)


def lp_error(r: Any, p: ArrayLike = 2, axis: Axis = None) -> Array:
    """(Σ|r|^p / n)^(1/p): the mean absolute error at p = 1, RMS at 2 and the maximum at ∞.

    Examples:
        >>> float(jf.losses.lp_error(jnp.array([3.0, -4.0]), 1))
        3.5
    """
    return _power_mean(r, _in_range("p", p, 1, np.inf), axis, True)


@one_call("axis")
def huber(r: Any, scale: ArrayLike = 1.0, axis: Axis = None) -> Array:
    """Σρ(r), with ρ = r²/2 for |r| ≤ s and s(|r| − s/2) beyond, where s is `scale`.

    Examples:
        >>> float(jf.losses.huber(jnp.array([1.0, -3.0])))
        3.0
    """
    return _robust(lambda r, s: r * r / 2, lambda r, s: s * (r - s / 2), r, scale, axis)


@one_call("axis")
def soft_l1(r: Any, scale: ArrayLike = 1.0, axis: Axis = None) -> Array:
    """Σs²(√(1 + (r/s)²) − 1), where s is `scale`: a smooth Huber loss.

    Examples:
        >>> float(jf.losses.soft_l1(0.75))
        0.25
    """
    return _robust(
        lambda r, s: r * (r / (1 + jnp.sqrt(1 + (r / s) ** 2))),
        lambda r, s: s * (r * jnp.sqrt(1 + (s / r) ** 2) - s),
        *(r, scale, axis),
    )


@one_call("axis")
def cauchy(r: Any, scale: ArrayLike = 1.0, axis: Axis = None) -> Array:
    """Σ(s²/2)·log(1 + (r/s)²), where s is `scale`.

    Examples:
        >>> round(float(jf.losses.cauchy(1e200)), 3)
        460.517
    """
    return _robust(
        lambda r, s: s * s / 2 * jnp.log1p((r / s) ** 2),
        lambda r, s: s * s * (jnp.log(r) - jnp.log(s) + jnp.log1p((s / r) ** 2) / 2),
        *(r, scale, axis),
    )


@one_call("axis")
def bisquare(r: Any, scale: ArrayLike = 1.0, axis: Axis = None) -> Array:
    """Tukey's Σρ(r), with ρ = (s²/6)(1 − (1 − (r/s)²)³) for |r| ≤ s and s²/6 beyond.

    Examples:
        >>> float(jf.losses.bisquare(100.0, scale=3.0))
        1.5
    """

    def inner(r: Array, s: Array) -> Array:
        square = (r / s) ** 2
        return r * r / 2 * (1 - square + square * square / 3)

    return _robust(inner, lambda r, s: s * s / 6, r, scale, axis)


class Robust(NamedTuple):
    """A loss that `fit` and `linear.robust` know by name."""

    function: Callable[..., Array]
    cutoff: float  # in standard deviations, for 95% efficiency on Gaussian noise
    fading: bool  # whether a far outlier's pull falls to nothing


ROBUST = {
    "huber": Robust(huber, 1.345, False),
    "soft_l1": Robust(soft_l1, 1.287, False),
    "cauchy": Robust(cauchy, 2.385, True),
    "bisquare": Robust(bisquare, 4.685, True),
}
NORMAL_MEDIAN = 0.6744897501960817  # of |z|


def penalty(w: Any, q: ArrayLike = 2, axis: Axis = None) -> Array:
    """Σ|w|^q for q ≥ 0; q = 0 counts the non-zeros. The gradient at w = 0 is zero.

    Examples:
        >>> float(jf.losses.penalty(jnp.array([4.0, 0.0, -9.0]), 0.5))
        5.0
    """
    return _penalty(w, _in_range("q", q, 0, np.inf), axis)


@one_call("axis")
def _penalty(w: Any, q: Any, axis: Axis) -> Array:
    return _only_if(q >= 0, jnp.sum(_power(_values(w, axis), q), axis))


def elastic_net(w: Any, l1_ratio: ArrayLike = 0.5, axis: Axis = None) -> Array:
    """ρ‖w‖₁ + (1 − ρ)‖w‖²/2 with ρ = `l1_ratio`, as in scikit-learn.

    Examples:
        >>> float(jf.losses.elastic_net(jnp.array([1.0, -3.0])))
        4.5
    """
    return _elastic_net(w, _in_range("l1_ratio", l1_ratio, 0, 1), axis)


@one_call("axis")
def _elastic_net(w: Any, ratio: Any, axis: Axis) -> Array:
    sparse, smooth = penalty(w, 1, axis), penalty(w, 2, axis)
    ratio = jnp.asarray(ratio, sparse.dtype)
    return _only_if((ratio >= 0) & (ratio <= 1), ratio * sparse + (1 - ratio) * smooth / 2)


@one_call()
def tikhonov(w: ArrayLike, F: ArrayLike | None = None, g: ArrayLike = 0.0) -> Array:
    """‖Fw − g‖², for w of shape (n,), F of (m, n) or the identity, and g of (m,) or ().

    Examples:
        >>> float(jf.losses.tikhonov(jnp.array([1.0, 4.0]), jnp.array([[-1.0, 1.0]]), 1.0))
        4.0
    """
    image = _real(w) if F is None else matmul(_real(F), _real(w))
    _check_shapes(Fw=image, g=g)
    return penalty(image - jnp.asarray(g))


def penalised(
    loss: Callable[..., Array], *penalties: tuple[ArrayLike, Callable[[Any], Array]]
) -> Callable[..., Array]:
    """The objective (w, *args) ↦ loss(w, *args) + Σλ·penalty(w), from pairs (λ, penalty).

    Examples:
        >>> objective = jf.losses.penalised(lambda w, y: (w - y) ** 2, (0.5, jf.losses.penalty))
        >>> float(objective(2.0, 3.0))
        3.0
    """
    if not all(isinstance(p, tuple) and len(p) == 2 and callable(p[1]) for p in penalties):
        raise TypeError("each penalty must be a pair (weight, function)")

    def objective(w: Any, *args: Any) -> Array:
        return loss(w, *args) + sum(term(w) * weight for weight, term in penalties)

    return objective


@one_call("axis")
def gaussian_nll(
    y: ArrayLike, mean: ArrayLike, sigma: ArrayLike | None = None, axis: Axis = None
) -> Array:
    """Σ[(y − mean)²/2σ² + log σ + ½ log 2π].

    `sigma` is a scalar or one for each point, so it may be a function of x. None stands
    for its maximum-likelihood estimate, the RMS residual.

    Examples:
        >>> round(float(jf.losses.gaussian_nll(jnp.array([1.0, -1.0]), 0.0)), 4)
        2.8379
    """
    _check_shapes(y=y, mean=mean, sigma=sigma)
    r, constant = _real(y) - _real(mean), math.log(2 * math.pi) / 2
    if sigma is None:
        count = jnp.sum(jnp.ones_like(r), axis)
        return count * (jnp.log(lp_error(r, 2, axis)) + 0.5 + constant)
    sigma = _real(sigma)
    log_sigma = jnp.log(sigma)
    # r/σ, in a form whose derivative does not square σ.
    unit = lax.optimization_barrier(lax.stop_gradient(sigma))  # XLA would square a constant
    z = r / unit * jnp.exp(lax.stop_gradient(log_sigma) - log_sigma)
    return jnp.sum(z * z / 2 + log_sigma + constant, axis)


@one_call("axis")
def poisson_nll(counts: ArrayLike, rate: ArrayLike, axis: Axis = None) -> Array:
    """Σ[rate − counts·log(rate) + log(counts!)]. A zero count may have a zero rate.

    Examples:
        >>> round(float(jf.losses.poisson_nll(jnp.array([0, 1]), jnp.array([0.0, 1.0]))), 9)
        1.0
    """
    _check_shapes(counts=counts, rate=rate)
    counts, rate = _real(counts), _real(rate)
    log_rate = jnp.log(jnp.where((counts == 0) & (rate == 0), 1, rate))
    terms = rate - counts * log_rate + jax.scipy.special.gammaln(counts + 1)
    return jnp.sum(_only_if((counts >= 0) & (rate >= 0), terms), axis)


@one_call("axis")
def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike, axis: Axis = None) -> Array:
    """−Σ[y log σ(z) + (1 − y) log σ(−z)], for logits z and labels or probabilities y in [0, 1].

    Examples:
        >>> float(jf.losses.binary_cross_entropy(jnp.array([1e4, -1e4]), jnp.array([1, 1])))
        10000.0
    """
    _check_shapes(logits=logits, labels=labels)
    z, y = _real(logits), _real(labels)
    terms = _weighted(y, jax.nn.softplus(-z)) + _weighted(1 - y, jax.nn.softplus(z))
    return jnp.sum(_only_if((y >= 0) & (y <= 1), terms), axis)


@one_call("axis")
def cross_entropy(logits: ArrayLike, labels: ArrayLike, axis: Axis = None) -> Array:
    """−Σ y·log softmax(z), for logits z of shape (..., K).

    `labels` holds classes from 0 to K − 1 in shape (...), or probabilities that sum
    to one in shape (..., K). `axis` refers to the leading axes.

    Examples:
        >>> float(jf.losses.cross_entropy(jnp.zeros((1, 3)), jnp.array([3])))
        nan
    """
    z, y = _real(logits), jnp.asarray(labels)
    if z.ndim == 0 or z.shape[-1] < 2 or (y.ndim == z.ndim == 1 and y.dtype.kind != "f"):
        raise ValueError("logits need a last axis of classes: for one, use binary_cross_entropy")
    if y.shape == z.shape[:-1]:
        y = y[..., None] == jnp.arange(z.shape[-1])
    elif y.shape != z.shape:
        raise ValueError(f"labels must have shape {z.shape[:-1]} or {z.shape}, not {y.shape}")
    y = y.astype(z.dtype)
    valid = jnp.all(y >= 0, -1) & (jnp.abs(y.sum(-1) - 1) < 1e-4)
    return jnp.sum(_only_if(valid, _weighted(y, -jax.nn.log_softmax(z)).sum(-1)), axis)


def interpolated(axes: Sequence[ArrayLike], values: ArrayLike) -> Callable[[Array], Array]:
    """The objective x ↦ the cubic spline through `values`, NaN outside the grid.

    `values[i, j, ...]` lies at `(axes[0][i], axes[1][j], ...)`, as `meshgrid` gives with
    `indexing="ij"`. Each axis increases and has at least three points. The spline has two
    continuous derivatives, so every solver works on it, and is exact for a quadratic.

    Examples:
        >>> grid = jnp.arange(5.0)
        >>> objective = jf.losses.interpolated([grid], (grid - 1.7) ** 2)
        >>> jf.minimize(objective, 3.0, bounds=(0, 4)).x.round(9)
        Array(1.7, dtype=float64)
    """
    table = _real(values)
    knots = [jnp.array(axis, table.dtype) for axis in axes]
    if [k.shape for k in knots] != [(n,) for n in table.shape] or min(table.shape, default=0) < 3:
        raise ValueError(
            f"values of shape {table.shape} need one axis of that length, at least 3, for each "
            f"dimension, not axes of shapes {[k.shape for k in knots]}"
        )
    for at, axis in enumerate(knots):
        if not is_traced(axis) and not np.all(np.diff(np.asarray(axis)) > 0):
            raise ValueError(f"axes[{at}] must increase strictly")
        table = jnp.moveaxis(_with_bends(axis, jnp.moveaxis(table, at, 0)), 0, at)

    def objective(x: Array) -> Array:
        point = _values(x, None)
        if point.size != len(knots):
            raise ValueError(f"the grid has {len(knots)} axes, but x has {point.size} entries")
        rows, weights = zip(*map(_spline_weights, knots, point), strict=True)
        cell = table[jnp.ix_(*rows)]
        for weight in reversed(weights):
            cell = jnp.sum(cell * weight, -1)
        return cell

    return objective


@blocking_jit()
def _with_bends(knots: Array, table: Array) -> Array:
    """Append the spline's second derivatives along the first axis, constant in the end cells."""
    widths = jnp.diff(knots)
    turns = jnp.diff(jnp.diff(table.reshape(len(knots), -1), axis=0) / widths[:, None], axis=0)
    below = jnp.pad(widths[:-1], 1, constant_values=(0, -1))
    middle = jnp.pad(2 * (widths[:-1] + widths[1:]), 1, constant_values=1)
    above = jnp.pad(widths[1:], 1, constant_values=(-1, 0))
    bends = lax.linalg.tridiagonal_solve(below, middle, above, jnp.pad(6 * turns, ((1, 1), (0, 0))))
    bends = _only_if(jnp.all(widths > 0), bends)
    return jnp.concatenate([table, bends.reshape(table.shape)])


def _spline_weights(knots: Array, x: Array) -> tuple[Array, Array]:
    """The rows of the two values and two bends around x, and their weights."""
    count = len(knots)
    cell = jnp.sum(knots[1:-1] <= x)
    width = knots[cell + 1] - knots[cell]
    shares = jnp.stack([knots[cell + 1] - x, x - knots[cell]]) / width
    weights = jnp.concatenate([shares, (shares**3 - shares) * width**2 / 6])
    inside = (knots[0] <= x) & (x <= knots[-1])
    return cell + np.array([0, 1, count, count + 1]), _only_if(inside, weights)


@one_call("axis", "mean")
def _power_mean(r: Any, p: Any, axis: Axis, mean: bool) -> Array:
    r, reduce = _values(r, axis), jnp.mean if mean else jnp.sum
    largest = jnp.max(_power(r, 1), axis, keepdims=True, initial=0)
    usable = (largest > 0) & (largest < np.inf)
    unit = lax.stop_gradient(jnp.where(usable, largest, 1))
    if isinstance(p, int | float):
        finite_p: Any = 1 if p == np.inf else p
    else:
        finite_p = jnp.where(p == np.inf, 1, p).astype(r.dtype)
    total = reduce(_power(r / unit, finite_p), axis, keepdims=True)
    root = unit * jnp.where(usable, total, 1) ** (1 / finite_p)
    return _only_if(p >= 1, jnp.squeeze(jnp.where(usable & (p != np.inf), root, largest), axis))


def _power(r: Array, q: Any) -> Array:
    """|r|^q, with no slope at zero."""
    if isinstance(q, int | float) and q == 2:
        return r * r  # keeps the curvature at zero
    size = jnp.where(r == 0, 1, jnp.abs(r))
    if isinstance(q, int | float):
        power = size ** (int(q) if q % 1 == 0 else float(q))
    else:
        power = size ** jnp.asarray(q, r.dtype)
    return jnp.where(r == 0, jnp.where(q == 2, r, 0) ** 2, _only_if(r == r, power))


def _robust(
    inner: Callable[..., Array], outer: Callable[..., Array], r: Any, scale: Any, axis: Axis
) -> Array:
    """Each formula sees only its own range, so the other cannot overflow into the gradient."""
    r = _values(r, axis) if np.ndim(scale) == 0 else _real(r)
    _check_shapes(r=r, scale=scale)
    scale = jnp.asarray(scale, r.dtype)
    far = jnp.abs(r) > scale
    near_terms = inner(jnp.where(far, 0, r), scale)
    terms = jnp.where(far, outer(jnp.where(far, jnp.abs(r), scale), scale), near_terms)
    return jnp.sum(_only_if(scale > 0, terms), axis)


def _real(a: Any) -> Array:
    """A floating array. Integers become weakly typed, so they follow the floats beside them."""
    a = jnp.asarray(a)
    if jnp.iscomplexobj(a):
        raise TypeError("losses take real arrays: pass abs(r), or the real and imaginary parts")
    return a if jnp.issubdtype(a.dtype, jnp.floating) else a * 1.0


def _values(tree: Any, axis: Axis) -> Array:
    if axis is not None:
        return _real(tree)
    return jnp.concatenate([_real(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def _weighted(weight: Array, term: Array) -> Array:
    """weight·term, with 0·∞ = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(term), 0, term)


def _only_if(valid: Array, terms: Array) -> Array:
    """A factor of NaN, unlike a selection, reaches the gradient too."""
    return terms * jnp.where(valid, 1.0, jnp.nan)


@jax.tree_util.register_static
class _Compiled(float):
    """A number that selects a program, since it is worth one of its own."""


def _in_range(name: str, value: Any, low: float, high: float) -> Any:
    """Raise for a number out of range. An array cannot raise, so its caller gives NaN."""
    if not isinstance(value, int | float):
        return value
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return _Compiled(value) if value in (1, 2, np.inf) else float(value)


def _check_shapes(**arrays: Any) -> None:
    """Refuse the (n,) against (n, 1) that would silently sum n² terms."""
    shapes = {name: np.shape(a) for name, a in arrays.items() if a is not None}
    if np.broadcast_shapes(*shapes.values()) not in shapes.values():
        raise ValueError(f"the shapes {shapes} broadcast to a larger one: make them match")
