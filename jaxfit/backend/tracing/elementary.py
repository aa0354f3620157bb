"""Functions that XLA computes slowly in float64 on a CPU, in terms of those that it vectorises.

Each is one operation with the name of JAX's own. So a trace stays short, the analyses and the
interpreter treat it as they do JAX's, and any other dtype or device gets JAX's.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.core import Primitive
from jax.interpreters import ad, batching, mlir

# π/2 in three parts, the first two short enough that their multiples are exact.
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
# B₂ₖ/2k, where B are Bernoulli's numbers.
_DIGAMMA_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12

REPLACEMENTS: dict[Any, Callable[..., Array]] = {}


def _replaces(original: Any, *slopes: Callable[..., Array]) -> Any:
    """Register a formula for a primitive. `slopes` take its value and operands, one for each."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        own = Primitive(original.name)

        def plain(*operands: Array) -> Array:
            return getattr(lax, original.name)(*operands)

        def on_cpu(*operands: Array) -> Array:
            if operands[0].dtype != np.float64:
                return plain(*operands)
            return formula(*operands)

        def shape(*operands: Any) -> Any:
            return jax.core.ShapedArray(
                np.broadcast_shapes(*[a.shape for a in operands]), operands[0].dtype
            )

        def jvp(operands: Any, tangents: Any) -> tuple[Array, Array]:
            value, pairs = own.bind(*operands), zip(slopes, tangents, strict=True)
            first, *rest = [f(value, *operands) * t for f, t in pairs if type(t) is not ad.Zero]
            return value, sum(rest, first)

        own.def_impl(plain)
        own.def_abstract_eval(shape)
        mlir.register_lowering(own, mlir.lower_fun(plain, multiple_results=False))
        mlir.register_lowering(own, mlir.lower_fun(on_cpu, multiple_results=False), "cpu")
        ad.primitive_jvps[own] = jvp
        (batching.defvectorized if len(slopes) == 1 else batching.defbroadcasting)(own)
        REPLACEMENTS[original] = own.bind
        return own.bind

    return register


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


def _short(value: Array) -> Array:
    """Rounded to 24 bits, so that the product of two is exact."""
    return lax.reduce_precision(value, 11, 23)


@_replaces(lax.pow_p)
def power(base: Array, exponent: Array) -> Array:
    """exp(y·log x), with the digits that the logarithm and the product would round away."""
    size, y = jnp.abs(base), exponent.astype(base.dtype)
    log = jnp.log(size)
    head = _short(log)
    gap = size * jnp.exp(-head) - 1
    is_large = (jnp.abs(log) > 1) & (jnp.abs(log) < 700)
    tail = jnp.where(is_large, gap * (1 - gap * (1 / 2 - gap / 3)), log - head)
    rest = y * tail + (y - _short(y)) * head
    rest = jnp.where(jnp.abs(rest) < 1e-3, rest, 0)  # any more is in a value of zero or infinity
    value = jnp.exp(_short(y) * head) * (1 + rest * (1 + rest * (1 / 2 + rest / 6)))
    value = jnp.where((size == 1) | (y == 0), 1, value)
    whole = y == jnp.floor(y)
    value = jnp.where(jnp.signbit(base) & whole & (y / 2 != jnp.floor(y / 2)), -value, value)
    value = jnp.where((base < 0) & (size < jnp.inf) & ~whole, jnp.nan, value)
    return lax.optimization_barrier(value)


@_replaces(lax.cbrt_p, lambda value, x: 1 / (3 * value * value))
def _cbrt(x: Array) -> Array:
    root = jnp.exp(jnp.log(jnp.abs(x)) / 3)
    better = root + (jnp.abs(x) / (root * root) - root) / 3  # one step of Newton's
    return jnp.copysign(jnp.where(jnp.isnan(better), root, better), x)


@_replaces(lax.rsqrt_p, lambda value, x: -0.5 * value / x)
def _rsqrt(x: Array) -> Array:
    return 1 / lax.optimization_barrier(jnp.sqrt(x))


@_replaces(lax.tan_p, lambda value, x: 1 + value * value)
def _tan(x: Array) -> Array:
    return jnp.divide(*sine_cosine(x))


@_replaces(lax.asin_p, lambda value, x: _rsqrt((1 - x) * (1 + x)))
def _asin(x: Array) -> Array:
    return jnp.arctan(x / lax.optimization_barrier(jnp.sqrt((1 - x) * (1 + x))))


@_replaces(lax.acos_p, lambda value, x: -_rsqrt((1 - x) * (1 + x)))
def _acos(x: Array) -> Array:
    return 2 * jnp.arctan(jnp.sqrt((1 - x) / (1 + x)))


@_replaces(
    lax.atan2_p, lambda value, y, x: x / (x * x + y * y), lambda value, y, x: -y / (x * x + y * y)
)
def _atan2(y: Array, x: Array) -> Array:
    ratio = jnp.where(jnp.abs(y) == jnp.abs(x), jnp.abs(jnp.sign(y)), jnp.abs(y / x))
    angle = jnp.arctan(ratio)
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


@_replaces(lax.sinh_p, lambda value, x: _cosh(x))
def _sinh(x: Array) -> Array:
    rise = jnp.expm1(jnp.abs(x) / 2)  # by way of half the angle, so that nothing overflows early
    return jnp.copysign(rise * (1 + 1 / (1 + rise)) * ((1 + rise + 1 / (1 + rise)) / 2), x)


@_replaces(lax.cosh_p, lambda value, x: _sinh(x))
def _cosh(x: Array) -> Array:
    half = 1 + jnp.expm1(jnp.abs(x) / 2)
    return half * (half / 2) + 0.5 / (half * half)


@_replaces(lax.asinh_p, lambda value, x: _rsqrt(x * x + 1))
def _asinh(x: Array) -> Array:
    size = jnp.abs(x)
    near = size + size * size / (1 + jnp.sqrt(size * size + 1))
    far = size > 1e10
    return jnp.copysign(jnp.log1p(jnp.where(far, size - 1, near)) + far * math.log(2), x)


@_replaces(lax.acosh_p, lambda value, x: _rsqrt((x - 1) * (x + 1)))
def _acosh(x: Array) -> Array:
    far = x > 1e10
    rise = x - 1 + jnp.where(far, 0, jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.log1p(rise) + far * math.log(2)


@_replaces(lax.erf_p, lambda value, x: 2 / math.sqrt(math.pi) * lax.exp(-(x * x)))
def _erf(x: Array) -> Array:
    """1 − erfc, or Taylor's series near zero, where that would cancel."""
    series = jnp.zeros_like(x)
    for k in range(12, -1, -1):
        series = 2 / math.sqrt(math.pi) / (math.factorial(k) * (2 * k + 1)) - series * (x * x)
    return jnp.where(jnp.abs(x) < 0.5, x * series, jnp.copysign(1 - lax.erfc(jnp.abs(x)), x))


@_replaces(lax.digamma_p, lambda value, x: lax.polygamma(jnp.ones_like(x), x))
def _digamma(x: Array) -> Array:
    """The asymptotic series ten places on, with the reflection ψ(x) = ψ(1 − x) − π·cot(πx)."""
    z = jnp.where(x > 0, x, 1 - x)
    inverse, series = 1 / (z + 10), jnp.zeros_like(z)
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * inverse**2
    value = jnp.log(z + 10) - inverse / 2 - series - sum(1 / (z + k) for k in range(10))
    sine, cosine = sine_cosine(math.pi * (x - jnp.floor(x + 0.5)))
    return jnp.where(x > 0, value, jnp.where(sine == 0, jnp.nan, value - math.pi * cosine / sine))


_replaces(lax.lgamma_p, lambda value, x: _digamma(x))(lax.lgamma)  # only for its slope
REPLACEMENTS[lax.sin_p] = lambda angle: sine_cosine(angle)[0]
REPLACEMENTS[lax.cos_p] = lambda angle: sine_cosine(angle)[1]
