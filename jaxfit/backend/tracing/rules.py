"""Forward-mode replacements for the primitives that are slow or fragile in a model.

In (x/τ)^β at x = 0 the chain rule gives 0·∞. Here a base that does not move contributes
nothing, and one that does keeps its infinite slope. XLA computes float64 sines one at a
time, and again in each kernel that reads them; here they are vectorised and stored.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.arrays import only_when
from jaxfit.linalg import matmul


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

# π/2 in three parts, the first two short enough that their multiples are exact.
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21


@jax.custom_jvp
@jax.jit
def sine_cosine(angle: Array) -> tuple[Array, Array]:
    """Good to 2e-16 below 1e6 radians, and to the spacing of floats at `angle` above."""
    if angle.dtype != jnp.float64:
        return lax.optimization_barrier((lax.sin(angle), lax.cos(angle)))
    quarters = jnp.floor(angle * (2 / math.pi) + 0.5)
    rest = angle
    for part in _HALF_PI:
        rest -= quarters * part
    rest = jnp.clip(rest, -1, 1)
    square, sine, cosine = rest * rest, *jnp.zeros(2)
    for order in range(16, 0, -2):
        sine = (1 / math.factorial(order + 1) - sine) * square
        cosine = (1 / math.factorial(order) - cosine) * square
    sine, cosine = rest - rest * sine, 1 - cosine
    quadrant = quarters - 4 * jnp.floor(quarters / 4)
    odd, sign = jnp.abs(quadrant - 2) == 1, jnp.where(quadrant < 2, 1, -1)
    pair = sign * jnp.where(odd, cosine, sine), sign * jnp.where(odd, -sine, cosine)
    return lax.optimization_barrier(pair)


@sine_cosine.defjvp
def _sine_cosine_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    sine, cosine = sine_cosine(*primals)
    return (sine, cosine), (cosine * tangents[0], -sine * tangents[0])


def is_plain_correlation(params: dict[str, Any], signal: Array, taps: Array) -> bool:
    """Whether a convolution is that of `convolve` or `correlate`, on real vectors."""
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    vectors = all(a.shape[:-1] == (1, 1) and a.dtype.kind == "f" for a in (signal, taps))
    usual = set(params["dimension_numbers"]) == {(0, 1, 2)} and min(params["padding"][0]) >= 0
    return vectors and usual and steps == (1, 1, 1) and 0 < taps.size <= signal.size


def correlation(signal: Array, taps: Array, padding: tuple[int, int]) -> Array:
    """Σⱼ signal[i + j]·taps[j], as a matrix product that yields a block of outputs for each row.

    XLA's own convolution is slow for one channel. An FFT would lose the digits of a faint tail.
    """
    count, block = signal.size + sum(padding) - taps.size + 1, max(32, taps.size // 16)
    rows, spans = -(-count // block), -(-(taps.size + block - 1) // block)
    spare = (rows + spans) * block - signal.size - padding[0]
    signal, taps = signal.ravel(), taps.ravel()
    # The band's zeros and the padding would spread a NaN to outputs that do not read it.
    gaps, holes = ~jnp.isfinite(signal), ~jnp.isfinite(taps)
    signal, taps = jnp.where(gaps, 0, signal), jnp.where(holes, 0, taps)
    blocks = jnp.pad(signal, (padding[0], spare)).reshape(-1, block)
    windows = jnp.hstack([blocks[i : i + rows] for i in range(spans)])
    # Reading rows one entry shorter than they were written shifts each by one more.
    shifted = jnp.tile(jnp.pad(taps, (0, spans * block + 1 - taps.size)), block)
    band = shifted[:-block].reshape(block, -1)

    def reached(gaps: Array, holes: Array) -> Array:
        first = jnp.arange(count) - padding[0]
        return _any_within(gaps, first, taps.size) | _any_within(holes, -first, signal.size)

    spoilt = only_when(gaps.any() | holes.any(), reached, jnp.zeros(count, bool), gaps, holes)
    return jnp.where(spoilt, jnp.nan, matmul(windows, band.T).ravel()[:count])[None, None]


def _any_within(flags: Array, firsts: Array, length: int) -> Array:
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    return before[(firsts + length).clip(0, flags.size)] > before[firsts.clip(0, flags.size)]


FORWARD_RULES: dict[Any, Callable[..., Array]] = {
    lax.pow_p: _power,
    lax.sqrt_p: _root,
    lax.div_p: _quotient,
    lax.sin_p: lambda angle: sine_cosine(angle)[0],
    lax.cos_p: lambda angle: sine_cosine(angle)[1],
}
