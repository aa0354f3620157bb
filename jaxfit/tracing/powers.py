"""Powers whose forward derivative is zero where the base is zero and does not move.

In (x/τ)^β at x = 0 the chain rule gives 0·∞. A base that does move keeps its infinite
slope. The rules branch on the tangent, so they serve forward mode only.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    return lax.pow_p.bind(base, exponent)


def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (base, exponent), (base_dot, exponent_dot) = primals, tangents
    value = _power(base, exponent)
    tangent = jnp.zeros_like(value)
    if not isinstance(base_dot, SymbolicZero):
        at_zero = jnp.where(exponent > 1, 0, jnp.where(exponent == 1, 1, jnp.inf))
        slope = jnp.where(base == 0, at_zero, value / base)  # saves a second power
        tangent += jnp.where(base_dot == 0, 0, exponent * slope * base_dot)
    if not isinstance(exponent_dot, SymbolicZero):
        tangent += jnp.where(value == 0, 0, value * jnp.log(base)) * exponent_dot
    return value, tangent


_power.defjvp(_power_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _root(square: Array) -> Array:
    return lax.sqrt(square)


@_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = _root(*primals)
    return value, jnp.where(tangents[0] == 0, 0, tangents[0] / (2 * value))


SAFE_RULES: dict[Any, Callable[..., Array]] = {lax.pow_p: _power, lax.sqrt_p: _root}
