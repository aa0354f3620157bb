"""The Faddeeva function w(z) = exp(−z²)·erfc(−iz) and the Voigt profile, each as one operation.

A trace then stays short, and the analyses of a program see a smooth function of each point. The
interpreter calls SciPy. Compiled code sums Weideman's series (SIAM J. Numer. Anal. 31, 1994) in
real arithmetic, which XLA vectorises. Its error is within 3e-15 of |w| in the upper half-plane.

The parameter `lower` says whether z may lie in the lower half-plane, which takes more work.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfit.backend.tracing.rules import sine_cosine

_TERMS = 40
_POLE = math.sqrt(_TERMS / math.sqrt(2))  # the series has its only pole at z = −i·_POLE
_FAR = 50  # beyond this |z|, the derivatives come from their asymptotic series
_NARROWEST = 1e-9  # a sigma below this part of gamma leaves a Lorentzian, to the last digit
_ROOT_PI = math.sqrt(math.pi)


def wofz(z: Any) -> Array:
    """As `scipy.special.wofz`."""
    return _wofz_p.bind(jnp.asarray(z, jnp.result_type(z, 1j)), lower=True)


def voigt_profile(x: Any, sigma: Any, gamma: Any, lower: bool = True) -> Array:
    """As SciPy's: Re w((x + i·gamma)/(sigma·√2))/(sigma·√2π)."""
    dtype, rank = jnp.result_type(x, sigma, gamma, float), max(map(jnp.ndim, (x, sigma, gamma)))
    if dtype.kind == "c":
        raise TypeError("the arguments of a Voigt profile must be real")
    arrays = [jnp.array(a, dtype, ndmin=jnp.ndim(a) and rank) for a in (x, sigma, gamma)]
    return _voigt_p.bind(*arrays, lower=lower)


def voigt(x: Any, sigma: Any, gamma: Any) -> Array:
    """A Voigt profile of unit area, whatever the signs of its widths."""
    # At zero, where a bound may hold a width, JAX's `abs` has the slope of the positive side.
    return voigt_profile(x, jnp.abs(sigma), jnp.abs(gamma), lower=False)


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


def _series(z: Array, lower: bool) -> Array:
    """w = q/√π + 2q²·p(2Lq − 1), where q = 1/(L − iz) and p is a polynomial."""
    x, y = z.real, z.imag
    sign = jnp.where(y < 0, -1, 1) if lower else 1
    q = _reciprocal(_POLE + sign * y, -sign * x)
    real, imaginary = 2 * _POLE * q.real - 1, 2 * _POLE * q.imag
    # Dividing p by a real quadratic with that root takes half the work of Horner's rule.
    twice, square = 2 * real, real * real + imaginary * imaginary
    slope, rest, *others = _coefficients()
    for coefficient in others:
        slope, rest = rest + twice * slope, coefficient - square * slope
    w = q * (1 / _ROOT_PI + q * lax.complex(2 * (slope * real + rest), 2 * slope * imaginary))
    if lower:  # w(z) = 2·exp(−z²) − w(−z)
        size, (sine, cosine) = 2 * jnp.exp((y - x) * (y + x)), sine_cosine(-2 * x * y)
        w = jnp.where(y < 0, lax.complex(size * cosine, size * sine) - w, w)
    # An infinite z has made NaN. XLA would sum the series again in each kernel that reads it.
    return lax.optimization_barrier(jnp.where(jnp.isinf(x) | (y == jnp.inf), 0, w))


def _slopes(z: Array, w: Array) -> tuple[Array, Array]:
    """w′ = −2zw + 2i/√π, and (zw)′. Far from the origin, the terms of those would cancel."""
    near = 2j / _ROOT_PI - 2 * z * w
    is_far = (z.real**2 + z.imag**2 > _FAR**2) & (z.imag >= 0)
    inverse = _reciprocal(jnp.where(is_far, z.real, 1), z.imag)
    t = inverse * inverse * 0.5
    tail = t * (3 + t * (15 + t * (105 + t * 945)))
    far = -2j / _ROOT_PI * t * (1 + tail)
    product = -inverse * (1j / _ROOT_PI * tail + 0.5 * far)
    return jnp.where(is_far, far, near), jnp.where(is_far, product, w + z * near)


def _argument(x: Array, sigma: Array, gamma: Array) -> tuple[Array, Array]:
    """z, and 1/(sigma·√2)."""
    least = _NARROWEST * gamma
    scale = 1 / (math.sqrt(2) * jnp.where(abs(sigma) <= abs(least), least, sigma))
    return lax.complex(*jnp.broadcast_arrays(x * scale, gamma * scale)), scale


def _profile(x: Array, sigma: Array, gamma: Array, lower: bool) -> Array:
    z, scale = _argument(x, sigma, gamma)
    return _wofz_p.bind(z, lower=lower).real * (scale / _ROOT_PI)


@functools.partial(jax.jit, static_argnames="lower")
def _profile_slopes(x: Array, sigma: Array, gamma: Array, lower: bool) -> tuple[Array, ...]:
    z, scale = _argument(x, sigma, gamma)
    slope, product = _slopes(z, _wofz_p.bind(z, lower=lower))
    unit = scale * scale / _ROOT_PI
    return unit * slope.real, -math.sqrt(2) * unit * product.real, -unit * slope.imag


@functools.partial(jax.jit, static_argnames="lower")
def _wofz_slope(z: Array, lower: bool) -> tuple[Array]:
    return (_slopes(z, _wofz_p.bind(z, lower=lower))[0],)


def _primitive(name: str, compute: Callable[..., Array], slopes: Callable[..., Any]) -> Any:
    """An operation on each element, whose `slopes` are its derivatives by each operand."""
    primitive = Primitive(name)

    def shape(*operands: Any, lower: bool) -> Any:
        shapes = [operand.shape for operand in operands]
        return jax.core.ShapedArray(np.broadcast_shapes(*shapes), operands[0].dtype)

    def jvp(operands: Any, tangents: Any, lower: bool) -> tuple[Array, Array]:
        pairs = zip(slopes(*operands, lower=lower), tangents, strict=True)
        terms = [slope * tangent for slope, tangent in pairs if type(tangent) is not ad.Zero]
        return primitive.bind(*operands, lower=lower), functools.reduce(jnp.add, terms)

    primitive.def_impl(jax.jit(compute, static_argnames="lower"))
    primitive.def_abstract_eval(shape)
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp
    (batching.defvectorized if compute is _series else batching.defbroadcasting)(primitive)
    return primitive


_wofz_p = _primitive("wofz", _series, _wofz_slope)
_voigt_p = _primitive("voigt", _profile, _profile_slopes)
