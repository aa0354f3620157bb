"""The Faddeeva function w(z) = exp(−z²)·erfc(−iz), and the Voigt profile, by one operation.

`faddeeva(x, y, width)` is w(z)/width at z = (x + iy)/width. A trace then stays short, and the
analyses of a program see a smooth function of each point. The interpreter calls SciPy. Compiled
code sums Weideman's series (SIAM J. Numer. Anal. 31, 1994) in real arithmetic, which XLA
vectorises. Its error is within 3e-15 of |w| in the upper half-plane.

The parameter `lower` says whether z may lie in the lower half-plane, which takes more work.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfit.backend.tracing.elementary import sine_cosine

_TERMS = 40
_POLE = math.sqrt(_TERMS / math.sqrt(2))  # the series has its only pole at z = −i·_POLE
_FAR = 50  # beyond this |z|, the derivatives come from their asymptotic series
_NARROWEST = 1e-9  # a width below this part of y gives the Lorentzian limit, to the last digit
_ROOT_PI = math.sqrt(math.pi)

_faddeeva_p = Primitive("faddeeva")


def wofz(z: Any) -> Array:
    """As `scipy.special.wofz`."""
    return _faddeeva(jnp.real(z), jnp.imag(z), 1.0, lower=True)


def erfcx(x: Any) -> Array:
    """exp(x²)·erfc(x), for x ≥ 0."""
    return _faddeeva(0.0, x, 1.0, lower=False).real


def voigt_profile(x: Any, sigma: Any, gamma: Any, lower: bool = True) -> Array:
    """As SciPy's: Re w((x + i·gamma)/(sigma·√2))/(sigma·√2π)."""
    return _faddeeva(x, gamma, math.sqrt(2) * sigma, lower).real * (1 / _ROOT_PI)


def voigt(x: Any, sigma: Any, gamma: Any) -> Array:
    """A Voigt profile of unit area, whatever the signs of its widths."""
    # At zero, where a bound may hold a width, JAX's `abs` has the slope of the positive side.
    return voigt_profile(x, jnp.abs(sigma), jnp.abs(gamma), lower=False)


def on_host(x: Any, y: Any, width: Any) -> Any:
    """The operation, for the interpreter."""
    from scipy import special  # slow to import

    scale = _scale(y, width, np)
    return special.wofz(x * scale + 1j * (y * scale)) * scale


def _faddeeva(x: Any, y: Any, width: Any, lower: bool) -> Array:
    dtype, rank = jnp.result_type(x, y, width, float), max(map(np.ndim, (x, y, width)))
    if np.issubdtype(dtype, np.complexfloating):
        raise TypeError("the arguments of a Voigt profile must be real")
    arrays = [jnp.asarray(a, dtype) for a in (x, y, width)]
    arrays = [lax.broadcast_to_rank(a, rank) if a.ndim else a for a in arrays]
    return _faddeeva_p.bind(*arrays, lower=lower)


def _scale(y: Any, width: Any, xp: Any = jnp) -> Any:
    """1/width, which stays finite at a width of zero."""
    return 1 / xp.where(abs(width) <= abs(_NARROWEST * y), _NARROWEST * y, width)


@functools.cache
def _coefficients() -> list[Any]:
    """From the highest power down. They are the Fourier coefficients of (L² + t²)·exp(−t²)."""
    angles = np.pi * (np.arange(2 * _TERMS) + 0.5) / (2 * _TERMS)
    t = _POLE * np.tan(angles / 2)
    waves = np.cos(np.arange(_TERMS, 0, -1)[:, None] * angles)
    return (waves @ ((_POLE**2 + t**2) * np.exp(-(t**2))) / len(angles)).tolist()


def _reciprocal(real: Array, imaginary: Array) -> Array:
    """XLA's own complex division is several times slower."""
    scale = 1 / (real * real + imaginary * imaginary)
    return lax.complex(real * scale, -imaginary * scale)


def _polynomial(z: Array) -> Array:
    """p(z), as four polynomials in z⁴, so that no multiplication waits for the one before it."""
    fourth = (z * z) * (z * z)
    # Dividing by a real quadratic with that root takes half the work of Horner's rule.
    twice, square, parts = 2 * fourth.real, fourth.real**2 + fourth.imag**2, []
    for first in range(4):
        slope, rest, *others = _coefficients()[first::4]
        for coefficient in others:
            slope, rest = rest + twice * slope, coefficient - square * slope
        parts.append(lax.complex(slope * fourth.real + rest, slope * fourth.imag))
    return functools.reduce(lambda total, part: total * z + part, parts)


@functools.partial(jax.jit, static_argnames="lower")
def _series(x: Array, y: Array, width: Array, lower: bool) -> Array:
    """w = q/√π + 2q²·p(2Lq − 1), where q = 1/(L − iz) and p is a polynomial."""
    scale = _scale(y, width)
    # The barriers give the series a kernel of its own, or XLA would sum it in each that reads it.
    x, y, scale = lax.optimization_barrier((x * scale, y * scale, scale))
    sign = jnp.where(y < 0, -1, 1) if lower else 1
    q = _reciprocal(_POLE + sign * y, -sign * x)
    w = q * (1 / _ROOT_PI + 2 * q * _polynomial(2 * _POLE * q - 1))
    if lower:  # w(z) = 2·exp(−z²) − w(−z)
        size, (sine, cosine) = 2 * jnp.exp((y - x) * (y + x)), sine_cosine(-2 * x * y)
        w = jnp.where(y < 0, lax.complex(size * cosine, size * sine) - w, w)
    return lax.optimization_barrier(jnp.where(jnp.isinf(x) | (y == jnp.inf), 0, w * scale))


@jax.jit
def _slopes(x: Array, y: Array, width: Array, value: Array) -> tuple[Array, ...]:
    """By each operand, from w′ = −2zw + 2i/√π. Far from the origin those two terms would cancel."""
    scale = _scale(y, width)
    x, y, w = jnp.broadcast_arrays(x * scale, y * scale, value * (1 / scale))
    z, is_far = lax.complex(x, y), (x * x + y * y > _FAR**2) & (y >= 0)
    near = 2j / _ROOT_PI - 2 * z * w
    inverse = _reciprocal(jnp.where(is_far, x, 1), y)
    t = inverse * inverse * 0.5
    tail = t * (3 + t * (15 + t * (105 + t * 945)))
    far = -2j / _ROOT_PI * t * (1 + tail)
    by_x = jnp.where(is_far, far, near) * scale**2
    by_width = jnp.where(is_far, inverse * (1j / _ROOT_PI * tail + 0.5 * far), -w - z * near)
    by_x, by_width = map(lax.optimization_barrier, (by_x, by_width * scale**2))
    return by_x, 1j * by_x, by_width


def _jvp(operands: Any, tangents: Any, lower: bool) -> tuple[Array, Array]:
    value = _faddeeva_p.bind(*operands, lower=lower)
    pairs = zip(_slopes(*operands, value), tangents, strict=True)
    terms = [slope * tangent for slope, tangent in pairs if type(tangent) is not ad.Zero]
    return value, functools.reduce(jnp.add, terms)


def _shape(*operands: Any, lower: bool) -> Any:
    shape = np.broadcast_shapes(*[operand.shape for operand in operands])
    return jax.core.ShapedArray(shape, np.result_type(operands[0].dtype, np.complex64))


_faddeeva_p.def_impl(_series)
_faddeeva_p.def_abstract_eval(_shape)
mlir.register_lowering(_faddeeva_p, mlir.lower_fun(_series, multiple_results=False))
ad.primitive_jvps[_faddeeva_p] = _jvp
batching.defbroadcasting(_faddeeva_p)
