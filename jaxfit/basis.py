"""Design matrices: each function maps n points to an array of shape (n, terms).

A number x is a vector of shape (n,), and a point in d variables is a row of shape (n, d).
Floating inputs keep their dtype. Use `vmap` for a batch, and `jnp.hstack` to join bases.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import as_array, is_traced, whole
from jaxfit.backend.compile import blocking_jit
from jaxfit.backend.precision import like_inputs, scope


def polynomial(x: Any, degree: int) -> Array:
    """Every monomial of total degree up to `degree`, lowest first, starting with 1.

    In two variables the order is 1, a, b, a², ab, b², ... as `exponents` lists it. Monomials
    are nearly dependent when x is far from zero: `chebyshev` and `linear.polyfit` are not.

    Examples:
        >>> jf.basis.polynomial([[2, 3]], 2).tolist()
        [[1.0, 2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    return _polynomial(_points(x), whole(degree, "degree"))


@blocking_jit(1)
def _polynomial(x: Array, degree: int) -> Array:
    return _products(x, degree, lambda terms: terms[-1] * x)


def chebyshev(x: Any, degree: int, domain: Any = (-1.0, 1.0)) -> Array:
    """T₀(t), ..., T_degree(t), where t maps `domain` onto [−1, 1]; products in several variables.

    Args:
        domain: `(low, high)`, each a scalar or one for each variable. Use the range of the
            training data, and the same again to predict.

    Examples:
        >>> jf.basis.chebyshev([15.0], 2, domain=(0, 20)).tolist()
        [[1.0, 0.5, -0.5]]
    """
    x = _points(x)
    if len(domain) != 2:
        raise ValueError(f"domain must be (low, high), but it has {len(domain)} entries")
    ends = jax.device_get(domain)  # JAX would compile a program to split its own array
    low, high = (_each(end, "each end of domain", x.shape[1], x) for end in ends)
    return _chebyshev(x, low, high, whole(degree, "degree"))


@blocking_jit(3)
def _chebyshev(x: Array, low: Array, high: Array, degree: int) -> Array:
    t = ((x - low) - (high - x)) / (high - low)
    return _products(t, degree, lambda terms: 2 * t * terms[-1] - terms[-2])


def exponents(variables: int, degree: int) -> np.ndarray:
    """The degree of each variable in each column of `polynomial` and `chebyshev`.

    Examples:
        >>> jf.basis.exponents(2, 1).tolist()
        [[0, 0], [1, 0], [0, 1]]
    """
    return np.array(
        [
            [factors.count(variable) for variable in range(variables)]
            for total in range(degree + 1)
            for factors in itertools.combinations_with_replacement(range(variables), total)
        ]
    )


def _products(x: Array, degree: int, following: Callable[[list[Array]], Array]) -> Array:
    terms = [jnp.ones_like(x), x]
    while len(terms) <= degree:
        terms.append(following(terms))
    table, variables = jnp.stack(terms, -1), x.shape[1]
    powers = exponents(variables, degree).T
    return functools.reduce(jnp.multiply, (table[:, i, powers[i]] for i in range(variables)))


def gaussian(x: Any, centres: Any, width: Any, *, constant: bool = False) -> Array:
    """exp(−‖x − centre‖²/2width²) for each centre, after a column of ones if `constant`.

    Args:
        centres: Shape (k,), or (k, d) in d variables.
        width: A scalar, or one for each centre.

    Examples:
        >>> np.round(jf.basis.gaussian([0.0], [0.0, 1.0], 1.0), 4).tolist()
        [[1.0, 0.6065]]
    """
    return _bumps(*_placed(_points(x), centres, width), bool(constant), False)


def sigmoidal(x: Any, centres: Any, width: Any, *, constant: bool = False) -> Array:
    """1/(1 + exp(−(x − centre)/width)) in one variable, with the arguments of `gaussian`.

    Examples:
        >>> jf.basis.sigmoidal([2.0], [2.0], 0.1, constant=True).tolist()
        [[1.0, 0.5]]
    """
    return _bumps(*_placed(_numbers(x, "x"), centres, width), bool(constant), True)


@blocking_jit(3, 4)
def _bumps(x: Array, centres: Array, width: Array, constant: bool, steps: bool) -> Array:
    offsets = (x[:, None] - centres) / jnp.where(width == 0, jnp.nan, width)[..., None]
    columns = jax.nn.sigmoid(offsets[..., 0]) if steps else jnp.exp(-jnp.sum(offsets**2, -1) / 2)
    return _with_constant(columns, constant)


def fourier(x: Any, harmonics: int, period: Any = 1.0) -> Array:
    """1, cos θ, sin θ, cos 2θ, sin 2θ, ... with θ = 2πx/period: 2·harmonics + 1 columns.

    Examples:
        >>> np.round(jf.basis.fourier([1.0], 1, period=4.0), 9).tolist()
        [[1.0, 0.0, 1.0]]
    """
    x = _numbers(x, "x")
    return _fourier(x, _nonzero(period, "period", 1, x), whole(harmonics, "harmonics"))


@blocking_jit(2)
def _fourier(x: Array, period: Array, harmonics: int) -> Array:
    # The remainder is exact, so the phase keeps its digits when x is far from zero.
    angles = 2 * jnp.pi * jnp.fmod(x, period) / period
    angles *= jnp.arange(1, harmonics + 1, dtype=x.dtype)
    waves = jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1).reshape(len(x), 2 * harmonics)
    return _with_constant(waves, True)


def lagged(u: Any, delays: int, *, trim: bool = False) -> Array:
    """Rows u(t), u(t − 1), ..., u(t − delays): the design of a moving-average model.

    With several inputs, shape (n, d), each delay has d adjacent columns. The input is zero
    before the start, unless `trim` drops those rows: then fit `y[delays:]`.

    Examples:
        >>> jf.basis.lagged([1, 2, 3], 1).tolist()
        [[1.0, 0.0], [2.0, 1.0], [3.0, 2.0]]
    """
    u, delays = _points(u, "u"), whole(delays, "delays")
    if trim and delays >= len(u):
        raise ValueError(f"{delays} delays leave no rows of u, which has {len(u)}")
    return _lagged(u, delays, bool(trim))


@blocking_jit(1, 2)
def _lagged(u: Array, delays: int, trim: bool) -> Array:
    times = jnp.arange(delays if trim else 0, len(u))[:, None] - jnp.arange(delays + 1)
    return jnp.pad(u, ((delays, 0), (0, 0)))[times + delays].reshape(len(times), -1)


def _points(x: Any, name: str = "x") -> Array:
    """Floating, with shape (n, d)."""
    x = as_array(x, name)
    if x.ndim not in (1, 2) or x.size == 0:
        raise ValueError(f"{name} must have shape (n,) or (n, variables), not {x.shape}")
    x = x if x.dtype.kind == "f" else x.astype(float)
    return x.reshape(len(x), -1)


def _numbers(x: Any, name: str) -> Array:
    points = _points(x, name)
    if points.shape[1] != 1:
        raise ValueError(f"{name} must have shape (n,), not {points.shape}")
    return points


def _each(value: Any, name: str, count: int, like: Array) -> Array:
    value = as_array(value, name).astype(like.dtype)
    if value.shape not in ((), (count,)):
        raise ValueError(f"{name} must be a scalar or have shape ({count},), not {value.shape}")
    return value


def _nonzero(value: Any, name: str, count: int, like: Array) -> Array:
    """A divisor. A zero that is traced cannot raise, so it gives NaN."""
    if not is_traced(value) and not np.asarray(value).all():
        raise ValueError(f"{name} must not be zero")
    return _each(value, name, count, like)


def _placed(x: Array, centres: Any, width: Any) -> tuple[Array, Array, Array]:
    centres = _points(centres, "centres").astype(x.dtype)
    if centres.shape[1] != x.shape[1]:
        raise ValueError(f"centres must have shape (k, {x.shape[1]}), not {centres.shape}")
    return x, centres, _nonzero(width, "width", len(centres), x)


def _with_constant(columns: Array, wanted: bool) -> Array:
    return jnp.pad(columns, ((0, 0), (int(wanted), 0)), constant_values=1)


scope(globals(), like_inputs)
