"""A global fit whose rows all jump at one place. That is held in one gap after another."""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.strategy.breaks import Scan, add_moves
from jaxfit.fitting.strategy.shared import GlobalFit
from jaxfit.fitting.strategy.switches import crossings
from jaxfit.status import Status

_GAPS, _MOST_ROUNDS = 24, 6  # gaps in one pass; passes over all the breaks


@np.errstate(all="ignore")
def fit_across_shared_breaks(fit: GlobalFit, breaks: list[int]) -> tuple[Estimates, int]:
    """As `GlobalFit.solve`, where the shared parameters include these `breaks`."""
    parameters = fit.problem.parameters
    held = np.isin(np.arange(len(parameters.names)), breaks)
    values = parameters.starts(np.arange(fit.problem.fit_count)).copy()
    values[:, fit.shared] = fit.shared_start()
    for number in range(_MOST_ROUNDS):
        found, rank = fit.restarted(values, held, search=not number).solve()
        if not (rows := np.flatnonzero(found.converged)).size:
            return found, rank
        values[rows] = parameters.with_free(values[rows], found.x[rows])
        scans, before = [], values[0, breaks]
        for i in breaks:
            scans.append(scan_shared(fit, rows, values[rows], held, i))
            values[:, fit.shared], values[rows] = scans[-1].best[0, fit.shared], scans[-1].best
        if np.all(abs(values[0, breaks] - before) < [each.gap[0] / 100 for each in scans]):
            break
    else:
        found.status[rows] = Status.MAX_STEPS
    part, spare = found[rows], np.sum((found.points - found.rank)[rows]) - rank
    part.noise *= np.sqrt(spare / max(spare - len(breaks), 0))
    vectors, scale = [], 1 if fit.options.noise.known_scale else part.noise[0]
    for each in scans:  # the other parameters may follow a break within its gap
        step = each.gap[0] / 50
        moved = fit.least(rows, values[rows] + step * each.direction, held)[1]
        vectors.append((moved - values[rows])[:, parameters.free] / step * each.spread / scale)
    add_moves(part, vectors, held[[*parameters.free]])
    found[rows] = part
    return found, rank + len(breaks)


@np.errstate(all="ignore")
def scan_shared(
    fit: GlobalFit, rows: np.ndarray, values: np.ndarray, held: np.ndarray, i: int
) -> Scan:
    """Fit with the break `i` in gaps all along x, and then in closer ones near the best.

    This is one fit, so only `best` has an entry for each of `rows`.
    """
    direction = np.eye(len(held))[i]
    edges = np.unique(crossings(fit.problem, rows, values, direction))
    edges = edges[np.diff(edges, prepend=-np.inf) > 1e-12 * (np.nanmax(edges) - edges[0])]
    edges = edges if len(edges) > 1 else np.zeros(2)
    middles, first, last = (edges[1:] + edges[:-1]) / 2, 0, len(edges) - 2
    tried: dict[int, tuple[float, np.ndarray]] = {}
    while True:
        for gap in {*np.linspace(first, last, _GAPS).round().astype(int).tolist()} - tried.keys():
            tried[gap] = fit.least(rows, values + middles[gap] * direction, held)
        best = min(tried, key=lambda gap: tried[gap][0])
        if (stride := -(-(last - first) // (_GAPS - 1))) <= 1:
            break
        first, last = max(best - 3 * stride, 0), min(best + 3 * stride, len(middles) - 1)
    gaps = np.array(sorted(tried))
    rise = np.array([tried[gap][0] for gap in gaps]) ** 2 - tried[best][0] ** 2
    if not fit.options.noise.known_scale:
        spare = fit.executor.likelihood_terms()[0][rows].sum() - len(rows) * len(fit.own)
        rise = np.where(rise > 0, rise * (spare - len(fit.shared)) / tried[best][0] ** 2, 0)
    # Each gap that was tried stands for those around it that were not.
    limits = edges[np.r_[0, (gaps[1:] + gaps[:-1] + 1) // 2, len(middles)]][None] - middles[best]
    width = np.diff(edges)[[best]]
    return Scan(direction, limits[:, :-1], limits[:, 1:], rise[None], tried[best][1], width)
