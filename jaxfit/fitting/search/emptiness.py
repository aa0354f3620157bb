"""Whether a row is only noise about a constant, as in the background of an image."""

from typing import Any

import numpy as np

from jaxfit.fitting.checks import FAR_LOWER
from jaxfit.fitting.search.rows import Rows
from jaxfit.fitting.search.table import SearchTable


@np.errstate(all="ignore")
def is_empty(table: SearchTable, rows: np.ndarray, signal: Any) -> np.ndarray:
    """Whether neither the curve that left `signal`, nor a window of points, beats a constant.

    The windows show a feature that the curve has missed, and the curve one that is not smooth.
    """
    anatomy, known_scale = table.anatomy, table.noise.known_scale
    counts = {"free": len(anatomy.free), "parts": len(anatomy.parts)}
    return table.reduce(
        _is_empty, rows, signal, **counts, opaque=anatomy.opaque, known_scale=known_scale
    )


def _is_empty(
    table: Rows, rows: Any, residuals: Any, free: int, parts: int, opaque: bool, known_scale: bool
) -> Any:
    xp, noise, roots = table.xp, table.noise, table.root_weights(rows)
    y = xp.nan_to_num(table.per_point(table.y)[rows])
    curve, weights = xp.where(roots > 0, y + residuals / roots, 0), roots**2
    counted, points = not noise.takes_weights, xp.count_nonzero(roots, axis=1)

    def deviance(weights: Any, y: Any, mean: Any) -> Any:
        terms = noise.deviance(y, mean) if counted else (y - mean) ** 2
        return xp.where(weights > 0, weights * terms, 0)

    total = weights.sum(1, keepdims=True)
    mean = xp.sum(weights * y, 1, keepdims=True) / total
    null = deviance(weights, y, mean).sum(1)

    def is_chance(fall: np.ndarray) -> np.ndarray:
        # Among few points, even a curve that explains most of them would be no surprise.
        spare = xp.maximum(points - free, FAR_LOWER)
        # A curve of several parts may so far have found only one of them.
        share = xp.minimum(-xp.expm1(-FAR_LOWER / spare), 1 / (parts + 0.5))
        return fall < (FAR_LOWER if counted else null * share)

    empty = is_chance(null - deviance(weights, y, curve).sum(1))
    if known_scale:  # the deviance of a few counts has a mean of up to 1.15
        empty &= null < 1.2 * points + 5 * xp.sqrt(2 * points)
    if opaque:  # it may be periodic, and the search cannot know
        gaps = table.in_order(roots * (y - mean), rows)
        strongest = abs(xp.fft.rfft(gaps, 2 * table.length)).max(1)
        empty &= is_chance(null * 2 * strongest**2 / (points * xp.sum(gaps**2, 1)))
    masses, sums = (table.in_order(a, rows) for a in (weights, weights * (y - mean)))
    for width in 2 ** np.arange(table.length.bit_length() - 1):
        best = xp.nan_to_num(sums**2 / (masses * (total - masses)), posinf=0).argmax(1)[:, None]
        mass, excess = (xp.take_along_axis(a, best, 1) for a in (masses, sums))
        sides = xp.hstack([mass, total - mass])
        levels = xp.clip(mean + excess * np.array([1, -1]) / sides, *noise.support)
        empty &= is_chance(deviance(sides, levels, mean).sum(1))
        masses, sums = (a[:, width:] + a[:, :-width] for a in (masses, sums))
    return empty
