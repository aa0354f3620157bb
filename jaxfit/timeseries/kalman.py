"""An ARIMA model in state-space form, and its Kalman filter for unit noise variance.

With c(z) = (1 − Σφᵢzⁱ)(1 − z)ᵈ and θ = (1, θ₁, ...), the series is the first entry of the state
α ← Tα + θε, where (Tα)ᵢ = αᵢ₊₁ − cᵢ₊₁α₀. Every array may have a last axis of lanes.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

MISSING = -1
_over_orders = functools.partial(lax.scan, unroll=4)  # a short loop compiles sooner unrolled


class System(NamedTuple):
    feedback: Array  # (r,): −c₁, −c₂, ...
    loading: Array  # (r,): θ
    gains: Array  # (d, r): for the observations that fix the unknown level, slope, ...


class Belief(NamedTuple):
    mean: Array  # (r, columns): several columns of data share one covariance
    covariance: Array  # (r, r)


class Series(NamedTuple):
    columns: Array  # (n, 1 or 2): the series, and the regressor of its constant
    roles: Array  # (n,): `MISSING`, or how many observations came earlier, up to d
    trends: Array  # (d, r): the polynomial that each of the first d adds to the next r values


def shift(a: Array, *places: int) -> Array:
    """Move entries along the leading axes towards higher indices, and fill with zeros."""
    edges = [(k, -k, 0) for k in places] + [(0, 0, 0)] * (a.ndim - len(places))
    return lax.pad(a, jnp.zeros((), a.dtype), edges)


def resized(a: Array, size: int) -> Array:
    return lax.pad(a, jnp.zeros((), a.dtype), [(0, size - len(a), 0)] + [(0, 0, 0)] * (a.ndim - 1))


def levinson(partials: Array) -> tuple[Array, Array]:
    """1 − Σφᵢzⁱ from partial autocorrelations, and the backward polynomial of each lower order.

    Partial autocorrelations in (−1, 1) give just the polynomials with no root in the unit disc.
    """

    def extend(pair: Any, partial: Array) -> tuple[Any, Array]:
        forward, backward = pair[0], shift(pair[1], 1)
        return (forward - partial * backward, backward - partial * forward), pair[1][:-1]

    one = resized(jnp.ones((1, *partials.shape[1:]), partials.dtype), len(partials) + 1)
    (forward, _), backward = _over_orders(extend, (one, one), partials)
    return forward, backward


def stationary(angles: Array, loading: Array) -> tuple[Array, Array]:
    """The AR polynomial of partials tanh(angles), and rows sⱼ with Cov(α) = Σsⱼsⱼᵀ.

    The state is ΣNⱼu(t − j) for the pure autoregression u, whose backward prediction errors
    are independent. Unlike a Lyapunov solve, this stays accurate next to a unit root.
    """
    polynomial, backward = levinson(jnp.tanh(angles))

    def weigh(row: Array, coefficient: Array) -> tuple[Array, Array]:
        row = shift(row, -1) - polynomial[1:] * row[0] + coefficient * loading
        return row, row

    def peel(carry: Any, order: Any) -> tuple[Any, Array]:
        (weights, spread), (error, angle) = carry, order
        row, spread = weights[-1], spread * jnp.cosh(angle)
        return (shift(weights - error[:, None] * row, 1), spread), row * spread

    weights = _over_orders(weigh, jnp.zeros_like(loading), polynomial[:-1])[1]
    size = len(angles)
    # `peel` shifts the weights along, so that the row it takes is always the last.
    errors = jnp.stack([shift(backward[j], size - 1 - j) for j in range(size)])
    start = weights, jnp.ones_like(angles[0])
    return polynomial, _over_orders(peel, start, (errors, angles), reverse=True)[1]


def begin(angles: Array, ma: Array, series: Series) -> tuple[System, Belief]:
    """The model, and the stationary state of the differenced series."""
    (d, size), lanes = series.trends.shape[:2], ma.shape[1:]
    loading = resized(jnp.concatenate([jnp.ones((1, *lanes), ma.dtype), ma]), size)
    polynomial, rows = stationary(resized(angles, size), loading)
    covariance = functools.reduce(lax.add, jnp.unstack(rows[:, None] * rows[:, :, None]))
    # The filter subtracts terms of this size to leave ones near 1, so refuse what would be noise.
    covariance *= jnp.where(covariance[0, 0] < jnp.finfo(ma.dtype).eps ** -0.75, 1, jnp.nan)
    for _ in range(d):
        polynomial -= shift(polynomial, 1)
    gains = series.trends
    for lag in range(1, size if d else 0):
        gains += polynomial[lag] * shift(series.trends, 0, lag)
    mean = jnp.zeros((size, series.columns.shape[1], *lanes), ma.dtype)
    return System(-polynomial[1:], loading, gains), Belief(mean, covariance)


def advance(
    system: System, belief: Belief, values: Array, role: Array
) -> tuple[Belief, tuple[Array, Array]]:
    """The belief about the next state, and the error and variance of this prediction.

    A gain other than the best adds variance·(best − gain)² to the covariance. A missing value
    has no gain, and the first d observations have the fixed gains of an exact diffuse start.
    """
    (mean, covariance), d = belief, len(system.gains)
    errors, variance, cross = values - mean[0], covariance[0, 0], shift(covariance[0], -1)
    slopes = cross * (1 / variance)
    best = system.feedback + slopes
    gain = jnp.where(role == d, best, 0)
    for j in range(d):
        gain = jnp.where(role == j, system.gains[j], gain)
    lost = best - gain
    mean = shift(mean, -1) + system.feedback[:, None] * mean[0] + gain[:, None] * errors
    covariance = shift(covariance, -1, -1) - slopes[:, None] * cross
    covariance += system.loading[:, None] * system.loading + lost[:, None] * (lost * variance)
    return Belief(mean, covariance), (errors, variance)


def standardised(
    system: System, belief: Belief, values: Array, role: Array
) -> tuple[Belief, tuple[Array, Array]]:
    """`advance`, with the terms of the likelihood: errors of unit variance, and log variance."""
    belief, (errors, variance) = advance(system, belief, values, role)
    used = role == len(system.gains)
    variance = jnp.where(used, variance, 1)
    return belief, (errors * jnp.where(used, lax.rsqrt(variance), 0), jnp.log(variance))
