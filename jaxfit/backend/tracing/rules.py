"""Forward-mode replacements for the primitives that are slow or fragile in a model.

In (x/τ)^β at x = 0 the chain rule gives 0·∞. Here a base that does not move contributes
nothing, and one that does keeps its infinite slope.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.backend.tracing.elementary import REPLACEMENTS, power


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _power(exact: bool, base: Array, exponent: Array) -> Array:
    is_lone = not (base.ndim or exponent.ndim)  # and so is cheap in any form
    return (lax.pow_p.bind if exact or is_lone else power)(base, exponent)


def _power_jvp(exact: bool, primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    (base, exponent), (base_dot, exponent_dot) = primals, tangents
    value = _power(exact, base, exponent)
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


@jax.custom_jvp
def _quotient(top: Array, bottom: Array) -> Array:
    return lax.div(top, bottom)


def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    # JAX's rule squares `bottom`, which overflows sooner and costs a division per column.
    value = _quotient(*primals)
    top_dot, bottom_dot = tangents
    change = 0 if isinstance(top_dot, SymbolicZero) else top_dot
    if not isinstance(bottom_dot, SymbolicZero):
        change = change - value * bottom_dot
    return value, jnp.broadcast_to(change * (1 / primals[1]), value.shape)


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)


# For values whose last bit matters. Our own formula gives 5^2.0 as a little more than 25.
EXACT_RULES: dict[Any, Callable[..., Array]] = {
    lax.pow_p: functools.partial(_power, True),
    lax.sqrt_p: _root,
    lax.div_p: _quotient,
    lax.sin_p: REPLACEMENTS[lax.sin_p],
    lax.cos_p: REPLACEMENTS[lax.cos_p],
}
FORWARD_RULES = REPLACEMENTS | EXACT_RULES | {lax.pow_p: functools.partial(_power, False)}
