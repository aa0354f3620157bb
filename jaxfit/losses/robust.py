"""Losses that equal r²/2 near zero, and give outliers less weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit.backend.compile import one_call
from jaxfit.losses.terms import Axis, as_real, check_shapes, flattened, nan_unless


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


def _robust(
    inner: Callable[..., Array], outer: Callable[..., Array], r: Any, scale: Any, axis: Axis
) -> Array:
    """Each formula sees only its own range, so the other cannot overflow into the gradient."""
    r = flattened(r, axis) if np.ndim(scale) == 0 else as_real(r)
    check_shapes(r=r, scale=scale)
    scale = jnp.asarray(scale, r.dtype)
    far = jnp.abs(r) > scale
    near_terms = inner(jnp.where(far, 0, r), scale)
    terms = jnp.where(far, outer(jnp.where(far, jnp.abs(r), scale), scale), near_terms)
    return jnp.sum(nan_unless(scale > 0, terms), axis)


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
