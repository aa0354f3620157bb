"""Models that jump where x passes a parameter, as in a + b·(x > c).

The loss has no slope in such a parameter, only a step at each data point. So the parameter is held
in one gap between points after another, while the others are fitted.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.fitting.checks import FAR_LOWER
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.compare import Comparison, misfit
from jaxfit.fitting.strategy.local import Local
from jaxfit.fitting.strategy.switches import breaks_of, crossings, directions, enter_linearly

_GAPS, _MOST_ROUNDS = 48, 6  # gaps in one pass; passes over all directions


class Scan(NamedTuple):
    """For each fit, some ranges of a move from its `best` point, and the fit within each."""

    direction: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rise: np.ndarray  # of χ² over the least: infinite where there is no fit
    best: np.ndarray  # the independent parameters at the least
    gap: np.ndarray  # the width of the gap in whose middle that lies

    @property
    def spread(self) -> np.ndarray:
        """The root mean square of the move, with the likelihood for its density."""
        low, high = self.low, self.high
        mass = np.nan_to_num(np.exp(-self.rise / 2) * (high - low))
        return np.sqrt(np.nansum(mass * (low**2 + low * high + high**2) / 3, 1) / mass.sum(1))


@np.errstate(all="ignore")
def fit_across_breaks(
    executor: Executor, options: SolveOptions, rows: np.ndarray, starts: np.ndarray
) -> Estimates:
    """The minimum that each of `starts` leads to, over any hills that noise could have made."""
    problem, values = executor.problem, starts.copy()
    parameters, moves = problem.parameters, directions(problem, rows, starts)
    scans, live = [], np.arange(len(rows))
    for _ in range(0 if len(moves) == 1 and enter_linearly(problem) else _MOST_ROUNDS):
        moved = np.zeros(len(live), bool)
        for direction in moves:
            found_along = scan(executor, options, rows[live], values[live], direction)
            distance = abs(found_along.best - values[live])[:, np.flatnonzero(direction)[0]]
            moved |= distance > found_along.gap / 2
            values[live] = found_along.best
        if not (live := live[moved]).size:
            break
    for direction in moves:
        scans.append(scan(executor, options, rows, values, direction))
        values = scans[-1].best
    local = Local(executor, parameters, _holding(problem, options))
    found = local.fit(rows, values)
    # A parameter that also shapes the curve may do better elsewhere in its gap.
    released = Local(executor, parameters, options._replace(max_steps=30)).rough(rows, values)
    comparison = Comparison.of(executor, options, rows)
    if (lower := np.flatnonzero(comparison.rise(found, released) > 1e-3)).size:
        values[lower] = parameters.with_free(values, released.x)[lower]
        found.keep_better(lower, local.fit(rows[lower], values[lower]), margin=None)
    spare, count = comparison.spare + len(parameters.free) - found.rank, len(breaks_of(problem))
    found.noise *= np.sqrt(spare / (spare - count).clip(0))
    found.rank += count
    _add_errors(found, local, rows, parameters.with_free(values, found.x), scans)
    return found


def _add_errors(
    found: Estimates, local: Local, rows: np.ndarray, values: np.ndarray, scans: list[Scan]
) -> None:
    """Add the spread of each move to the covariance, with what other parameters follow of it."""
    noise, free = local.options.noise, list(local.parameters.free)
    scale = 1 if noise.known_scale and noise.is_likelihood else found.noise
    moving, vectors = np.zeros(len(free), bool), []
    for each in scans:
        i = np.flatnonzero(each.direction)[0]
        step = np.copysign(each.gap / 50, each.best[:, i] - values[:, i])  # which stays in the gap
        slopes = local.rough(rows, values + np.outer(step, each.direction)).x - found.x
        vectors.append(slopes / step[:, None] * (each.spread / scale)[:, None])
        moving |= each.direction[free] != 0
    add_moves(found, vectors, moving)


def add_moves(found: Estimates, vectors: list[np.ndarray], moving: np.ndarray) -> None:
    """Add each vector's outer product to the covariance. The `moving` parameters were held."""
    known = np.where(np.isfinite(found.unit_stderr), found.unit_stderr, 0)
    moving = moving | np.isfinite(found.unit_stderr)
    sizes = np.hypot.reduce([known, *vectors])
    parts, shares = np.stack(vectors, 2) / sizes[..., None], known / sizes
    correlation = np.nan_to_num(found.correlation) * shares[:, None] * shares[..., None]
    found.correlation = correlation + parts @ parts.mT
    found.unit_stderr = np.where(moving, np.nan_to_num(sizes, nan=np.inf), found.unit_stderr)


@np.errstate(all="ignore")
def scan(
    executor: Executor,
    options: SolveOptions,
    rows: np.ndarray,
    values: np.ndarray,
    direction: np.ndarray,
) -> Scan:
    """Fit in gaps all along a `direction`, and then in closer ones near the best."""
    problem, each = executor.problem, np.arange(len(rows))[:, None]
    edges = crossings(problem, rows, values, direction)
    last = np.maximum(np.isfinite(edges).sum(1, keepdims=True) - 2, 0)
    begin = np.minimum((edges < 0).sum(1, keepdims=True).clip(1) - 1, last)
    quick = _holding(problem, options)._replace(max_steps=30, tolerance=1e-3, check=False)
    local, first, final = Local(executor, problem.parameters, quick), 0 * last, last
    gaps, sizes, ends = np.zeros((len(rows), 0), int), [], []
    for level in range(64):
        count = min(_GAPS, int((final - first).max()) + 1)
        new = first + (final - first) * np.arange(count) // max(1, count - 1)
        for gap in new.T[..., None]:
            trial = values + (edges[each, gap] + edges[each, gap + 1]) / 2 * direction
            found = local.rough(rows, trial)
            sizes.append(misfit(options.noise, found))
            ends.append(problem.parameters.with_free(trial, found.x))
        gaps, size = np.c_[gaps, new], np.nan_to_num(np.transpose(sizes), nan=np.inf, posinf=np.inf)
        if not level:
            comparison = Comparison.of(executor, options, rows)
            barred = _beyond_a_hill(_rises(comparison, size), (new < begin).sum(1))
        size[:, : barred.shape[1]][barred] = np.inf
        choice = size.argmin(1)
        if (stride := -(-(final - first) // max(1, count - 1))).max() <= 1:
            break
        centre = gaps[each, choice[:, None]]
        first, final = np.maximum(centre - 3 * stride, 0), np.minimum(centre + 3 * stride, last)
    best = np.where(
        np.isfinite(size.min(1))[:, None], np.stack(ends, 1)[each[:, 0], choice], values
    )
    chosen, order = gaps[each, choice[:, None]], np.argsort(gaps, stable=True)
    below, above = edges[each, chosen], edges[each, chosen + 1]
    gaps, rises = gaps[each, order], _rises(comparison, size)[each, order]
    # Each gap that was tried stands for those around it that were not.
    middles = (gaps[:, 1:] + gaps[:, :-1] + 1) // 2
    limits = edges[each, np.c_[0 * last, middles, last + 1]] - (below + above) / 2
    return Scan(direction, limits[:, :-1], limits[:, 1:], rises, best, (above - below)[:, 0])


def _holding(problem: Problem, options: SolveOptions) -> SolveOptions:
    held = np.isin(np.arange(len(problem.parameters.names)), breaks_of(problem))[None]
    return options._replace(held=held if options.held is None else held | options.held)


def _rises(comparison: Comparison, misfits: np.ndarray) -> np.ndarray:
    return comparison.between(misfits.T, misfits.min(1)).T


def _beyond_a_hill(rises: np.ndarray, begin: np.ndarray) -> np.ndarray:
    """Which columns cannot be reached from the column `begin` without a climb that is real."""
    barred, columns = np.zeros(rises.shape, bool), np.arange(rises.shape[1])
    for step, ahead in (1, columns >= begin[:, None]), (-1, columns <= begin[:, None]):
        path = np.where(ahead & np.isfinite(rises), rises, np.nan)[:, ::step]
        climb = path - np.fmin.accumulate(path, 1) > FAR_LOWER
        barred |= np.logical_or.accumulate(climb, 1)[:, ::step]
    return barred
