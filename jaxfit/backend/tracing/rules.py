"""Forward-mode replacements for the primitives that are slow or fragile in a model.

In (x/τ)^β at x = 0 the chain rule gives 0·∞. Here a base that does not move contributes
nothing, and one that does keeps its infinite slope.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.arrays import only_when
from jaxfit.backend.tracing.elementary import REPLACEMENTS, power
from jaxfit.linalg import matmul

_MOST_DENSE = 256  # points of a signal that is convolved by one whole matrix


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    # A lone power is cheap, and may be compared with data, so it keeps its last bit.
    return (power if base.ndim or exponent.ndim else lax.pow_p.bind)(base, exponent)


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


def is_plain_correlation(params: dict[str, Any], signal: Array, taps: Array) -> bool:
    """Whether a convolution is that of `convolve` or `correlate`, on real vectors."""
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    vectors = all(a.shape[:-1] == (1, 1) and a.dtype.kind == "f" for a in (signal, taps))
    usual = set(params["dimension_numbers"]) == {(0, 1, 2)} and min(params["padding"][0]) >= 0
    return vectors and usual and steps == (1, 1, 1) and 0 < taps.size <= signal.size


def correlation(signal: Array, taps: Array, padding: tuple[int, int], fixed: list[bool]) -> Array:
    """Σⱼ signal[i + j]·taps[j], as a matrix product. `fixed` says if each is free of parameters.

    XLA's own convolution is slow for one channel. An FFT would lose the digits of a faint tail.
    """
    count, before = signal.size + sum(padding) - taps.size + 1, padding[0]
    signal, taps = signal.ravel(), taps.ravel()
    if fixed == [True, False]:  # the matrix is made of the taps, and many fits should share it
        signal, taps, before = taps[::-1], signal[::-1], before + signal.size - taps.size
    # The matrix's zeros and the padding would spread a NaN to outputs that do not read it.
    gaps, holes = ~jnp.isfinite(signal), ~jnp.isfinite(taps)
    signal, taps = jnp.where(gaps, 0, signal), jnp.where(holes, 0, taps)
    if any(fixed) and signal.size <= min(2 * taps.size + 64, _MOST_DENSE):
        sums = matmul(signal, _band(taps, count, before + signal.size)[:, before:].T)
    else:
        block = max(32, taps.size // 16)
        rows, spans = -(-count // block), -(-(taps.size + block - 1) // block)
        spare = (rows + spans) * block - signal.size - before
        blocks = jnp.pad(signal, (before, spare)).reshape(-1, block)
        windows = jnp.hstack([blocks[i : i + rows] for i in range(spans)])
        sums = matmul(windows, _band(taps, block, spans * block).T).ravel()[:count]

    def reached(gaps: Array, holes: Array) -> Array:
        first = jnp.arange(count) - before
        return _any_within(gaps, first, taps.size) | _any_within(holes, -first, signal.size)

    spoilt = only_when(gaps.any() | holes.any(), reached, jnp.zeros(count, bool), gaps, holes)
    return jnp.where(spoilt, jnp.nan, sums)[None, None]


def _band(taps: Array, rows: int, columns: int) -> Array:
    """The matrix whose row i holds the taps from column i on."""
    # Reading rows one entry shorter than they were written shifts each by one more.
    length = max(columns, taps.size + rows - 1)
    shifted = jnp.tile(jnp.pad(taps, (0, length + 1 - taps.size)), rows)
    return shifted[:-rows].reshape(rows, -1)[:, :columns]


def _any_within(flags: Array, firsts: Array, length: int) -> Array:
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    return before[(firsts + length).clip(0, flags.size)] > before[firsts.clip(0, flags.size)]


FORWARD_RULES: dict[Any, Callable[..., Array]] = {
    **REPLACEMENTS,
    lax.pow_p: _power,
    lax.sqrt_p: _root,
    lax.div_p: _quotient,
}
