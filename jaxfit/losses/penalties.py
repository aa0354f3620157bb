"""Penalties on weights, and objectives that add them to a loss."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit.backend.compile import one_call
from jaxfit.linalg import matmul
from jaxfit.losses.terms import (
    Axis,
    absolute_power,
    as_real,
    check_shapes,
    flattened,
    in_range,
    nan_unless,
)


def penalty(w: Any, q: ArrayLike = 2, axis: Axis = None) -> Array:
    """Σ|w|^q for q ≥ 0; q = 0 counts the non-zeros. The gradient at w = 0 is zero.

    Examples:
        >>> float(jf.losses.penalty(jnp.array([4.0, 0.0, -9.0]), 0.5))
        5.0
    """
    return _penalty(w, in_range("q", q, 0, np.inf), axis)


@one_call("axis")
def _penalty(w: Any, q: Any, axis: Axis) -> Array:
    return nan_unless(q >= 0, jnp.sum(absolute_power(flattened(w, axis), q), axis))


def l1(w: Any, axis: Axis = None) -> Array:
    """Σ|w|. Added to a smooth loss, as by `penalised`, it gives `minimize` exact zeros.

    Examples:
        >>> objective = jf.losses.penalised(lambda w, y: jnp.sum((w - y) ** 2), (1.0, jf.losses.l1))
        >>> jf.minimize(objective, jnp.ones(2), (jnp.array([0.3, 2.0]),)).x.round(9)
        Array([0. , 1.5], dtype=float64)
    """
    return penalty(w, 1, axis)


def elastic_net(w: Any, l1_ratio: ArrayLike = 0.5, axis: Axis = None) -> Array:
    """ρ‖w‖₁ + (1 − ρ)‖w‖²/2 with ρ = `l1_ratio`, as in scikit-learn.

    Examples:
        >>> float(jf.losses.elastic_net(jnp.array([1.0, -3.0])))
        4.5
    """
    return _elastic_net(w, in_range("l1_ratio", l1_ratio, 0, 1), axis)


@one_call("axis")
def _elastic_net(w: Any, ratio: Any, axis: Axis) -> Array:
    sparse, smooth = penalty(w, 1, axis), penalty(w, 2, axis)
    ratio = jnp.asarray(ratio, sparse.dtype)
    return nan_unless((ratio >= 0) & (ratio <= 1), ratio * sparse + (1 - ratio) * smooth / 2)


@one_call()
def tikhonov(w: ArrayLike, F: ArrayLike | None = None, g: ArrayLike = 0.0) -> Array:
    """‖Fw − g‖², for w of shape (n,), F of (m, n) or the identity, and g of (m,) or ().

    Examples:
        >>> float(jf.losses.tikhonov(jnp.array([1.0, 4.0]), jnp.array([[-1.0, 1.0]]), 1.0))
        4.0
    """
    image = as_real(w) if F is None else matmul(as_real(F), as_real(w))
    check_shapes(Fw=image, g=g)
    return penalty(image - jnp.asarray(g))


def penalised(
    loss: Callable[..., Any], *penalties: tuple[ArrayLike, Callable[[Any], Array]]
) -> Callable[..., Any]:
    """The objective (w, *args) ↦ loss(w, *args) + Σλ·penalty(w), from pairs (λ, penalty).

    A loss may return a pair (value, aux), for `has_aux=True`, and the objective then does too.

    Examples:
        >>> objective = jf.losses.penalised(lambda w, y: (w - y) ** 2, (0.5, jf.losses.penalty))
        >>> float(objective(2.0, 3.0))
        3.0
    """
    if not all(isinstance(p, tuple) and len(p) == 2 and callable(p[1]) for p in penalties):
        raise TypeError("each penalty must be a pair (weight, function)")

    def objective(w: Any, *args: Any) -> Any:
        value, added = loss(w, *args), sum(term(w) * weight for weight, term in penalties)
        return (value[0] + added, *value[1:]) if isinstance(value, tuple) else value + added

    return objective
