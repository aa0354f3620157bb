"""Linear algebra on a matrix that is known only by its products with vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import repeat

Product = Callable[[Array], Array]

MOST_DENSE = 1000  # parameters, beyond which a dense matrix costs more than iterations do
_PROBES, _BALANCING_ROUNDS = 16, 8
_MOST_ITERATIONS = 20_000


class Iterated(NamedTuple):
    """An approximate solution of Au = b."""

    solution: Array
    remainder: Array  # b − Au
    settled: Array  # whether that met the tolerance
    concave: Array  # the direction in which A was not positive, or zeros


def conjugate_gradients(
    times: Product, b: Array, tolerance: Any, diagonal: Any = 1, most: int = _MOST_ITERATIONS
) -> Iterated:
    """Solve Au = b to a relative `tolerance`, with A's `diagonal` as the preconditioner.

    It stops unsettled at a direction in which A is not positive.
    """
    size = jnp.max(jnp.abs(b))
    b = b / jnp.where(size > 0, size, 1)  # so that no square underflows
    start = jnp.sum(b * b / diagonal)
    goal, most = tolerance**2 * start, min(100 + 10 * b.size, most)

    def unsettled(carry: tuple[Array, ...]) -> Array:
        count, positive, left, *_ = carry
        return (left > goal) & positive & (count < most)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, left, u, remainder, direction = carry
        image = times(direction)
        curvature = jnp.sum(direction * image)
        positive = curvature > 0
        length = jnp.where(positive, left / curvature, 0)
        u, remainder = u + length * direction, remainder - length * image
        now = jnp.sum(remainder * remainder / diagonal)
        direction = jnp.where(positive, remainder / diagonal + now / left * direction, direction)
        return count + 1, positive, now, u, remainder, direction

    first: Any = np.int32(0), np.True_, start, jnp.zeros_like(b), b, b / diagonal
    _, positive, left, u, remainder, direction = lax.while_loop(unsettled, iterate, first)
    concave = jnp.where(positive, 0, direction * size)
    return Iterated(u * size, remainder * size, left <= goal, concave)


def probe(number: Any, length: int, dtype: Any) -> Array:
    """Fixed pseudo-random values of zero mean and unit variance. A key would compile slowly."""
    bits = lax.iota(np.uint32, length) + jnp.asarray(number + 1, np.uint32) * np.uint32(0x9E3779B9)
    for factor in 0x7FEB352D, 0x846CA68B:
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    uniform = (bits >> 8).astype(dtype) / 2**23 - 1
    # No value is near zero, so a column of one entry is measured well.
    return (jnp.where(uniform < 0, -0.95, 0.95) + uniform / 10).astype(dtype)


def column_norms(transposed: Product, rows: int, like: Array) -> Array:
    """Estimates of the norms of A's columns, from products of Aᵀ with probes.

    An estimate that is within its error of the typical one is replaced by that. Otherwise its
    noise would spoil the conditioning of a problem whose columns are alike.
    """

    def add(number: Array, norms: Array) -> Array:
        return jnp.hypot(norms, transposed(probe(number, rows, like.dtype)))

    norms = repeat(_PROBES, add, jnp.zeros_like(like)) / _PROBES**0.5
    used = norms > 0
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(used, norms, 1))) / jnp.maximum(used.sum(), 1))
    return jnp.where((norms > typical / 2) & (norms < 2 * typical), typical, norms).astype(
        like.dtype
    )


def balancing_units(times: Product, like: Array) -> Array:
    """Powers of two, s, for which the symmetric diag(s)·A·diag(s) has columns of like norms."""

    def balance(_: Array, units: Array) -> Array:
        norms = column_norms(lambda v: units * times(units * v), like.size, like)
        return jnp.where((norms > 0) & jnp.isfinite(norms), units * lax.rsqrt(norms), units)

    # Each of Ruiz's rounds halves the range of the logarithms.
    units = repeat(_BALANCING_ROUNDS, balance, jnp.ones_like(like))
    return jnp.ldexp(jnp.ones_like(like), jnp.frexp(units)[1])
