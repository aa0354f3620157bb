"""What the losses share: reading their arguments, and marking invalid terms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axis = int | tuple[int, ...] | None


def as_real(a: Any) -> Array:
    """A floating array. Integers become weakly typed, so they follow the floats beside them."""
    a = jnp.asarray(a)
    if jnp.iscomplexobj(a):
        raise TypeError("losses take real arrays: pass abs(r), or the real and imaginary parts")
    return a if jnp.issubdtype(a.dtype, jnp.floating) else a * 1.0


def flattened(tree: Any, axis: Axis) -> Array:
    """The leaves of a pytree as one vector. With an `axis`, the array as it is."""
    if axis is not None:
        return as_real(tree)
    return jnp.concatenate([as_real(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def absolute_power(r: Array, q: Any) -> Array:
    """|r|^q, with no slope at zero."""
    if isinstance(q, int | float) and q == 2:
        return r * r  # keeps the curvature at zero
    if isinstance(q, int | float) and q == 1:
        return r * lax.sign(r)  # which `backend/tracing/l1.py` looks for
    size = jnp.where(r == 0, 1, jnp.abs(r))
    if isinstance(q, int | float):
        power = size ** (int(q) if q % 1 == 0 else float(q))
    else:
        power = size ** jnp.asarray(q, r.dtype)
    return jnp.where(r == 0, jnp.where(q == 2, r, 0) ** 2, nan_unless(r == r, power))


def nan_unless(valid: Array, terms: Array) -> Array:
    """`terms`, or NaN where not `valid`. It multiplies, so that the gradient is NaN there too."""
    return terms * jnp.where(valid, 1.0, jnp.nan)


@jax.tree_util.register_static
class _Compiled(float):
    """A common exponent, which gets a compiled program of its own because that runs faster."""


def in_range(name: str, value: Any, low: float, high: float) -> Any:
    """Raise for a number out of range. An array cannot raise, so its caller gives NaN."""
    if not isinstance(value, int | float):
        return value
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return _Compiled(value) if value in (1, 2, np.inf) else float(value)


def check_shapes(**arrays: Any) -> None:
    """Refuse the (n,) against (n, 1) that would silently sum n² terms."""
    shapes = {name: np.shape(a) for name, a in arrays.items() if a is not None}
    if np.broadcast_shapes(*shapes.values()) not in shapes.values():
        raise ValueError(f"the shapes {shapes} broadcast to a larger one: make them match")
