"""Among answers that fit equally, the one that people would write.

Each change is a guess at a symmetry of the model, and is kept only where the fit is no worse.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxfit.backend.tracing.roles import Role
from jaxfit.fitting.chunks import take
from jaxfit.fitting.search.candidates import Axis
from jaxfit.fitting.search.table import SearchTable

_MOST_FLIPPED = 3


def conventional(
    table: SearchTable,
    rows: np.ndarray,
    values: np.ndarray,
    roles: Sequence[Role],
    axes: Sequence[Axis],
    parts: Sequence[Sequence[int]],
    linear: Sequence[int],
) -> np.ndarray:
    """`values` with low frequencies, positive signs, small phases, and like `parts` in order.

    Signs and order follow any starts that were given, so a rescued row matches its neighbours.
    """
    values, parameters = values.copy(), table.problem.parameters
    given = ~np.isin(np.arange(len(parameters.names)), parameters.missing)
    start, (low, high) = np.where(given, take(parameters.start, rows), 0), parameters.limits(rows)
    signs = np.where(start < 0, -1, 1)

    def offer(changed: np.ndarray, wanted: np.ndarray) -> None:
        wanted = wanted & ((low <= changed) & (changed <= high)).all(1)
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
                axis, factor, power = axes[roles[i].variable or 0], roles[i].factor, -roles[i].power
                rate, sampling = (values[:, i] / factor) ** power, 2 * np.pi / axis.gap[:, 0]
                folded = np.round(rate / sampling) * sampling
                turns = folded * axis.quantiles[:, 0] / (2 * np.pi)
                for sign in 1, -1:
                    changed = values + sign * np.outer(turns, turn)
                    changed[:, i] = factor * (rate - folded) ** power
                    offer(changed, abs((values[:, i] / factor) ** power) > sampling / 2)

        # A width's or frequency's sign matters more than an amplitude's.
        weight = np.zeros(values.shape[1])
        weight[list(part)] = [1 if i in linear else 0 if roles[i].shifts else 4 for i in part]
        for count in range(1, _MOST_FLIPPED + 1):
            for flipped in itertools.combinations(part, count):
                for shift in (0, 0.5)[: 1 + len(phases)]:
                    changed = values + shift * turn
                    changed[:, flipped] *= -1
                    offer(changed, (changed * signs < 0) @ weight < (values * signs < 0) @ weight)
        for i in np.flatnonzero(weight > 1).tolist() if linear else ():  # a step, from its far end
            if (wrong := (values * signs)[:, i] < 0).any():
                changed = values.copy()
                changed[:, i] *= -1
                changed[wrong] = _matched(table, rows[wrong], values[wrong], changed[wrong], linear)
                offer(changed, wrong)
        for i in phases:
            turns = np.round(values[:, i] / turn[i])
            offer(values - np.outer(turns, turn), turns != 0)

    for first, second in [*itertools.combinations(parts, 2)] * (len(parts) - 1):
        keys = [k for k, i in enumerate(first) if i not in linear and i not in second]
        if len(first) == len(second) and keys:
            key = max(
                keys, key=lambda k: (roles[first[k]].is_location, roles[first[k]].is_frequency)
            )
            changed = values.copy()
            changed[:, [*first, *second]] = values[:, [*second, *first]]
            i, j = first[key], second[key]
            here, there = (
                np.where(given[k], start[:, k], values[:, [i, j]].mean(1)) for k in (i, j)
            )
            offer(changed, (values[:, i] > values[:, j]) != (here > there))
    return values


def _matched(
    table: SearchTable,
    rows: np.ndarray,
    values: np.ndarray,
    changed: np.ndarray,
    linear: Sequence[int],
) -> np.ndarray:
    """`changed`, with the `linear` parameters that bring its curve closest to that of `values`."""
    steps = np.eye(values.shape[1])[list(linear), None] * abs(values[:, linear]).max(1)[:, None]
    curves = np.stack([table.residuals(rows, v) for v in (changed, values, *changed + steps)], 2)
    gap, columns = np.split(
        np.nan_to_num(curves[..., 1:] - curves[..., :1], posinf=0, neginf=0), [1], 2
    )
    return changed + np.einsum("rk,krp->rp", (np.linalg.pinv(columns) @ gap)[..., 0], steps)
