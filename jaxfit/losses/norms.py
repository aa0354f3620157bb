"""ℓp norms of residuals."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit.backend.compile import one_call
from jaxfit.losses.terms import Axis, absolute_power, flattened, in_range, nan_unless


def lp_norm(r: Any, p: ArrayLike = 2, axis: Axis = None) -> Array:
    """(Σ|r|^p)^(1/p) for 1 ≤ p ≤ ∞, without overflow. The gradient at r = 0 is zero.

    Examples:
        >>> [float(jf.losses.lp_norm(jnp.array([3.0, -4.0]), p)) for p in (1, 2, np.inf)]
        [7.0, 5.0, 4.0]
    """
    return _power_mean(r, in_range("p", p, 1, np.inf), axis, False)


def lp_error(r: Any, p: ArrayLike = 2, axis: Axis = None) -> Array:
    """(Σ|r|^p / n)^(1/p): the mean absolute error at p = 1, RMS at 2 and the maximum at ∞.

    Examples:
        >>> float(jf.losses.lp_error(jnp.array([3.0, -4.0]), 1))
        3.5
    """
    return _power_mean(r, in_range("p", p, 1, np.inf), axis, True)


@one_call("axis", "mean")
def _power_mean(r: Any, p: Any, axis: Axis, mean: bool) -> Array:
    r, reduce = flattened(r, axis), jnp.mean if mean else jnp.sum
    largest = jnp.max(absolute_power(r, 1), axis, keepdims=True, initial=0)
    usable = (largest > 0) & (largest < np.inf)
    unit = lax.stop_gradient(jnp.where(usable, largest, 1))
    if isinstance(p, int | float):
        finite_p: Any = 1 if p == np.inf else p
    else:
        finite_p = jnp.where(p == np.inf, 1, p).astype(r.dtype)
    total = reduce(absolute_power(r / unit, finite_p), axis, keepdims=True)
    root = unit * jnp.where(usable, total, 1) ** (1 / finite_p)
    return nan_unless(p >= 1, jnp.squeeze(jnp.where(usable & (p != np.inf), root, largest), axis))
