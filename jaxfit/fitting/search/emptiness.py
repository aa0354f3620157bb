"""Whether a row is only noise about a constant, as in the background of an image."""

from typing import Any

import numpy as np

from jaxfit.fitting.checks import FAR_LOWER
from jaxfit.fitting.search.table import SearchTable


@np.errstate(all="ignore")
def is_empty(table: SearchTable, rows: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Whether neither the curve that left `residuals`, nor a window of points, beats a constant.

    The windows show a feature that the curve has missed, and the curve one that is not smooth.
    """
    noise, roots = table.problem.data.noise, table.root_weights(rows)
    y = np.nan_to_num(table.per_point(table.y)[rows])
    curve, weights = np.where(roots > 0, y + residuals / roots, 0), roots**2
    counted, points = not noise.takes_weights, np.count_nonzero(roots, axis=1)

    def deviance(weights: Any, y: Any, mean: Any) -> Any:
        terms = noise.deviance(y, mean) if counted else (y - mean) ** 2
        return np.where(weights > 0, weights * terms, 0)

    total = weights.sum(1, keepdims=True)
    mean = np.sum(weights * y, 1, keepdims=True) / total
    null = deviance(weights, y, mean).sum(1)

    def is_chance(fall: np.ndarray) -> np.ndarray:
        # Among few points, even a curve that explains most of them would be no surprise.
        spare = np.maximum(points - len(table.anatomy.free), FAR_LOWER)
        # A curve of several parts may so far have found only one of them.
        share = np.minimum(-np.expm1(-FAR_LOWER / spare), 1 / (len(table.anatomy.parts) + 0.5))
        return fall < (FAR_LOWER if counted else null * share)

    empty = is_chance(null - deviance(weights, y, curve).sum(1))
    if noise.known_scale:  # the deviance of a few counts has a mean of up to 1.15
        empty &= null < 1.2 * points + 5 * np.sqrt(2 * points)
    if table.anatomy.opaque:  # it may be periodic, and the search cannot know
        gaps = table.in_order(roots * (y - mean), rows)
        strongest = abs(np.fft.rfft(gaps, 2 * table.length)).max(1)
        empty &= is_chance(null * 2 * strongest**2 / (points * np.sum(gaps**2, 1)))
    masses, sums = (table.in_order(a, rows) for a in (weights, weights * (y - mean)))
    for width in 2 ** np.arange(table.length.bit_length() - 1):
        best = np.nan_to_num(sums**2 / (masses * (total - masses)), posinf=0).argmax(1)[:, None]
        mass, excess = (np.take_along_axis(a, best, 1) for a in (masses, sums))
        sides = np.hstack([mass, total - mass])
        levels = np.clip(mean + excess * [1, -1] / sides, *noise.support)
        empty &= is_chance(deviance(sides, levels, mean).sum(1))
        masses, sums = (a[:, width:] + a[:, :-width] for a in (masses, sums))
    return empty
