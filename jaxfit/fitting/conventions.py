"""Among answers that fit equally, the one that people would write.

Each change is a guess at a symmetry of the model, and is kept only where the fit is no worse.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxfit.fitting.candidates import Axis
from jaxfit.fitting.table import Table
from jaxfit.tracing.roles import Role

_MOST_FLIPPED = 3


def conventional(
    table: Table,
    rows: np.ndarray,
    values: np.ndarray,
    roles: Sequence[Role],
    axes: Sequence[Axis],
    parts: Sequence[Sequence[int]],
    linear: Sequence[int],
) -> np.ndarray:
    """`values` with low frequencies, positive signs, small phases, and like `parts` in order."""
    values, bounds = values.copy(), table.parameters.bounds

    def offer(changed: np.ndarray, wanted: np.ndarray) -> None:
        if bounds is not None:
            limits = bounds if len(bounds) == 1 else bounds[rows]
            wanted = wanted & ((limits[:, 0] <= changed) & (changed <= limits[:, 1])).all(1)
        if (chosen := np.flatnonzero(wanted)).size:
            old, new = (table.residuals(rows[chosen], v[chosen]) for v in (values, changed))
            size = np.linalg.norm(old, axis=1) + 1e-4 * table.magnitude(rows[chosen])
            same = chosen[np.linalg.norm(new - old, axis=1) <= 1e-5 * size]
            values[same] = changed[same]

    for part in parts:
        phases = [i for i in part if roles[i].is_phase and i not in linear][:1]
        turn = np.zeros(values.shape[1])
        turn[phases] = [2 * np.pi * roles[i].factor for i in phases]
        for i in part:
            if roles[i].is_frequency and i not in linear:
                axis, (_, factor, _, _) = axes[roles[i].variable or 0], roles[i]
                rate, sampling = (
                    (values[:, i] / factor) ** -roles[i].power,
                    2 * np.pi / axis.gap[:, 0],
                )
                folded = np.round(rate / sampling) * sampling
                for sign in 1, -1:
                    changed = values + sign * np.outer(folded * axis.quantiles[:, 0], turn) / (
                        2 * np.pi
                    )
                    changed[:, i] = factor * (rate - folded) ** -roles[i].power
                    offer(changed, abs((values[:, i] / factor) ** -roles[i].power) > sampling / 2)

        # A width's or frequency's sign matters more than an amplitude's.
        weight = np.zeros(values.shape[1])
        weight[list(part)] = [1 if i in linear else 0 if roles[i].shifts else 4 for i in part]
        for count in range(1, _MOST_FLIPPED + 1):
            for flipped in itertools.combinations(part, count):
                for shift in (0, 0.5)[: 1 + len(phases)]:
                    changed = values + shift * turn
                    changed[:, flipped] *= -1
                    offer(changed, (changed < 0) @ weight < (values < 0) @ weight)
        for i in phases:
            turns = np.round(values[:, i] / turn[i])
            offer(values - np.outer(turns, turn), turns != 0)

    for first, second in itertools.combinations(parts, 2):
        keys = [k for k, i in enumerate(first) if i not in linear and i not in second]
        if len(first) == len(second) and keys:
            key = max(
                keys, key=lambda k: (roles[first[k]].is_location, roles[first[k]].is_frequency)
            )
            changed = values.copy()
            changed[:, [*first, *second]] = values[:, [*second, *first]]
            offer(changed, changed[:, first[key]] < values[:, first[key]])
    return values
