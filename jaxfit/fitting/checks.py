"""Tests of a fit's residuals. Each gives a score that is about normal if the fit is sound.

The residuals r are in the order of x, and are scaled so that each has a variance s²·v with v ≤ 1.
v is zero at a point that is left out, and under one where a few counts are all that is expected.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import namespace
from jaxfit.backend.compile import subroutine

# The score beyond which each check fails. With them, each fails on under 0.5% of sound fits.
LIMITS = {"structure": 3.0, "uneven": 3.4, "scatter": 3.2}
# Noise alone seldom lets χ² fall by this much, even at the best of thousands of places.
FAR_LOWER = 25
LEAST_BINNED, BIN = 512, 8  # points
_NEIGHBOURHOOD = 32  # the bins over which the local noise is measured


class Terms(NamedTuple):
    """Flat arrays in the order of x, which are zero at the points left out."""

    r: Array
    v: Array
    level: Array  # the curve, less any constant
    misfit: Array  # the curve less y


class Sums(NamedTuple):
    """Over the points in use. Those of the parts of a long record add up."""

    count: Any
    squares: Any  # r²
    variance: Any  # v
    variance_squared: Any  # v²
    lagged: Any  # r times the r before it
    roughness: Any  # an estimate of the variance of `lagged` that uneven noise does not mislead
    size: Any  # |r|
    level: Any
    level_squared: Any
    size_by_level: Any
    place: Any  # the point's place in the order of x
    place_squared: Any
    size_by_place: Any
    misfit: Any  # squared

    @classmethod
    def of(cls, terms: Terms, place: Array) -> Sums:
        r, v, level, misfit = terms
        used = (v > 0).astype(r.dtype)
        place, size = used * place, jnp.abs(r)
        filled, known = r, v > 0
        for places in 1, 2, 4:  # a point that is left out passes on the residual before it
            filled = jnp.where(known, filled, _delayed(filled, places))
            known |= _delayed(known, places)
        last, second, third = (_delayed(filled, places) for places in (1, 2, 3))
        each = cls(
            count=used,
            squares=r * r,
            variance=v,
            variance_squared=v * v,
            lagged=r * last,
            roughness=used * ((r - last) * (second - third) / 2) ** 2,
            size=size,
            level=level,
            level_squared=level * level,
            size_by_level=size * level,
            place=place,
            place_squared=place * place,
            size_by_place=size * place,
            misfit=misfit * misfit,
        )
        return cls(*(term.sum() for term in each))


def _delayed(values: Array, places: int) -> Array:
    return lax.pad(values, values.dtype.type(0), [(places, -places, 0)])


class Scores(NamedTuple):
    structure: Any  # neighbouring residuals are alike
    uneven: Any  # their size follows the curve or x
    scatter: Any  # they are larger, or if negative smaller, than they would be with s = 1
    explained: Any  # no score: the curve's variation, as a share of that and the misfit


def binned(r: Array, v: Array, width: int = BIN) -> Array:
    """Σr, Σr² and Σv over each `width` neighbours: shape (3, bins)."""
    terms = [jnp.pad(term, (0, -r.size % width)) for term in (r, r * r, v)]
    return jnp.stack([term.reshape(-1, width).sum(1) for term in terms])


@subroutine
def scores_of(terms: Terms, rank: Array, unit: Array, rounding: Array) -> Array:
    """The `Scores` of all the points of one fit."""
    r, v, *_ = terms
    bins = binned(r, v) if r.size >= LEAST_BINNED else None
    sums = Sums.of(terms, jnp.arange(r.size, dtype=r.dtype))
    return jnp.stack(scores(sums, bins, rank, unit, rounding))


def scores(sums: Sums, bins: Any, rank: Any, unit: Any, rounding: Any) -> Scores:
    """For a fit of `rank` parameters, whose r is in this `unit` and has this much `rounding`."""
    xp, n = namespace(sums.count), sums.count
    noise = sums.squares / sums.variance  # s²
    # A sum of a few counts has a long tail. Bernstein's bound widens its variance to suit.
    skew = (1 - sums.variance_squared / sums.variance) / 3

    # Fitting a smooth curve makes neighbours unlike, by up to one s² for each parameter.
    lagged = sums.lagged / noise + rank * sums.variance_squared / sums.variance / 2
    spread = xp.maximum(sums.variance_squared, sums.roughness / noise**2) + 8 * skew * abs(lagged)
    structure = xp.sign(lagged) * _from_correlation(lagged**2 / spread / n, n)
    if bins is not None:
        structure = xp.maximum(structure, _largest_bump(bins, noise, skew))

    # This is Glejser's test, against whichever of the curve and x shows more.
    def trend(total: Any, squared: Any, by_size: Any) -> Any:
        variances = (squared - total**2 / n) * (sums.squares - sums.size**2 / n)
        return xp.where(variances > 0, (by_size - total * sums.size / n) ** 2 / variances, 0)

    by_level = trend(sums.level, sums.level_squared, sums.size_by_level)
    by_place = trend(sums.place, sums.place_squared, sums.size_by_place)
    uneven = _from_correlation(xp.maximum(by_level, by_place), n - rank)

    # This is the likelihood ratio for s, with Satterthwaite's degrees of freedom.
    squares = sums.squares * unit**2
    expected = xp.where(
        squares > sums.variance - rank, sums.variance * (1 - rank / n), sums.variance - rank
    )
    freedom = 2 * expected * sums.variance / (sums.variance + sums.variance_squared)
    ratio = squares / expected
    scatter = xp.sign(ratio - 1) * xp.sqrt(freedom * (ratio - 1 - xp.log(ratio)))

    noisy = (sums.squares > (100 * rounding / unit) ** 2) & (n > rank + 2)
    variation = sums.level_squared - sums.level**2 / n
    return Scores(
        structure=xp.where(noisy, structure, 0),
        uneven=xp.where(noisy, uneven, 0),
        scatter=xp.where(expected > 0, scatter, 0),
        explained=xp.where(noisy, variation / (variation + sums.misfit), 1),
    )


def _from_correlation(squared: Any, count: Any) -> Any:
    """The score of a correlation among `count` pairs, by its likelihood ratio."""
    xp = namespace(squared)
    return xp.sqrt(-count * xp.log(1 - xp.minimum(squared, 0.999)))


def _largest_bump(bins: Any, noise: Any, skew: Any) -> Any:
    """The score of the mean of r over any window, less what the best of so many has by chance."""
    xp = namespace(bins)

    def grouped(array: Any, size: int) -> Any:
        return xp.pad(array, ((0, 0), (0, -array.shape[1] % size))).reshape(len(array), -1, size)

    total, squares, variance = blocks = grouped(bins, _NEIGHBOURHOOD)
    local = xp.fmax(squares.sum(1) / variance.sum(1), noise)[:, None]
    level, largest = xp.stack([total, variance * local]).reshape(2, -1), 0
    while level.shape[1] > 1:
        total, variance = level[:, 1:] + level[:, :-1]
        spread = variance + 2 * skew * xp.sqrt(noise) * abs(total)
        largest = xp.maximum(largest, xp.where(spread > 0, total**2 / spread, 0).max())
        level = grouped(level, 4).sum(2)
    return xp.sqrt(xp.maximum(largest - 2 * math.log(blocks[0].size), 0))
