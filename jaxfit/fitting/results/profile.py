"""Profile intervals: where the best fit with one parameter held is `critical` errors worse.

Each side of each parameter is a walk outwards from the estimate. A round fits a grid of
trials for every walk in one batch.
"""

import numpy as np

from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.results.sample import Sample, limits
from jaxfit.fitting.strategy.breaks import Scan
from jaxfit.status import Status

_OUTWARDS = np.array([0.3, 0.55, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.4, 1.7, 2.2, 3])
_ACROSS, _AROUND = np.linspace(0.2, 1, 5), np.array([-0.04, -0.015, -0.005, 0, 0.005, 0.015, 0.04])
_TOWARDS_ZERO = np.array([0.7, 0.95, 0.999, 0.99999])  # a narrow ridge often lies just before it
_OPEN = 1e6  # Wald half-widths
_ROUNDS, _TOLERANCE = 60, 1e-5


def profile(
    sample: Sample, critical: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ends and which were not found, both (fits, 2, parameters), and any better estimates.

    `critical` broadcasts to (fits, parameters).
    """
    result = sample.result
    ranges, estimates, stderr = limits(result), result._all_values, result._stderr
    found, noise = result._estimates, result._noise_level
    with np.errstate(all="ignore"):  # on a bound, start from the error with all others held
        alone = np.hypot.reduce(np.nan_to_num(result._slopes / found.column_norms[..., None]), 1)
        widths = critical * np.where(np.isnan(stderr), noise[:, None] * alone, stderr)
    # Without noise there is only rounding to profile, and Wald's interval is exact.
    exact = noise * np.sqrt(found.points) <= 100 * found.rounding
    ends = np.stack([estimates - widths, estimates + widths], 1)
    wanted = np.isfinite(ends) & (ranges != estimates[:, None]) & ~exact[:, None, None]
    lost, better = np.zeros(ends.shape, bool), np.full(estimates.shape, np.nan)
    wanted[..., np.take(result._places, sample.breaks).astype(int)] = False
    for group in pieces(np.argwhere(wanted), 16 * (sample.y.shape[1] + found.size**2)):
        where = tuple(group.T)
        ends[where], lost[where] = _Walks(sample, group, widths, critical, better).run()
    if sample.breaks:  # the walks held them
        owed = critical * np.hypot.reduce(sample.break_errors(), 1)
        reach = np.hypot(ends - estimates[:, None], owed[:, None])
        for rows in pieces(np.flatnonzero(found.converged), sample.y.shape[1]):
            moves = sum(reach_of_break(scan, level) for scan in sample.scans(rows))
            for i in sample.breaks:
                reach[rows, :, result._places[i]] = moves[..., i]  # type: ignore[index]
        ends = estimates[:, None] + [[-1], [1]] * reach
    return ends, lost, better


def reach_of_break(scan: Scan, level: float) -> np.ndarray:
    """How far each parameter falls and rises within the limit of χ² for a change point."""
    within = scan.rise <= -2 * np.log(1 - np.sqrt(level))
    moves = np.c_[np.where(within, scan.low, 0).min(1), np.where(within, scan.high, 0).max(1)]
    return abs(np.sort(moves[..., None] * scan.direction, 1))


class _Walks:
    """A walk knows its last point inside the interval, and any next one that was not."""

    def __init__(
        self,
        sample: Sample,
        walks: np.ndarray,
        widths: np.ndarray,
        critical: np.ndarray,
        better: np.ndarray,
    ) -> None:
        """Each row of `walks` is a fit, a side and a parameter. Lower minima go into `better`."""
        self.fit, side, self.index = walks.T
        self.sign, self.width, critical = (
            2 * side - 1,
            widths[self.fit, self.index],
            np.broadcast_to(critical, widths.shape)[self.fit, self.index],
        )
        self.better = better
        self.sample, result, each = sample, sample.result, np.arange(len(self.fit))
        self.inside, self.ranges = result._all_values[self.fit], limits(result)[self.fit]
        self.origin = self.inside[each, self.index]
        # Stop just short of a bound, on which the model may be undefined.
        bound = self.ranges[each, side, self.index]
        self.room = np.minimum(abs(bound - self.origin) * (1 - 1e-12), _OPEN * self.width)
        self.norm, self.rounding = (
            sample.norms[self.fit],
            result._estimates.rounding[self.fit],
        )
        self.unit = critical * result._noise_level[self.fit]
        covariance = result.covariance.reshape(-1, *result.covariance.shape[-2:])
        with np.errstate(all="ignore"):
            slope = (
                covariance[self.fit, self.index]
                * (self.sign * (critical / self.width) ** 2)[:, None]
            )
        self.slope = np.where(np.isfinite(slope), slope, 0)

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """Each end, which is infinite if the side is open or if it was lost, and which were."""
        count = len(self.fit)
        # Distances from the estimate, and the profile there in units of the critical value.
        near, low, far, high = np.array([[0], [0], [np.inf], [np.nan]]).repeat(count, 1)
        ends, lost, live = np.full(count, np.inf), np.zeros(count, bool), np.arange(count)
        for _ in range(_ROUNDS):
            with np.errstate(all="ignore"):
                span, part = far - near, (1 - low) / (high - low)
                collapsed = span <= 1e-11 * near + 4 * np.spacing(abs(self.origin))
                found = (high - low < 0.02) & (span < 0.02 * near) | collapsed & (high >= 1)
                ends[found] = (near + part * span)[found]
            lost = ~found & (near < self.room)
            if not (live := np.flatnonzero(lost & ~collapsed)).size:
                break
            trials = self._trials(live, near[live], span[live], np.nan_to_num(part[live], nan=0.5))
            heights, points = self._fit(live, trials, near[live])
            first = np.logical_and.accumulate(heights < 1, 1).sum(1)
            each, moved = np.arange(len(live)), first > 0
            far[live] = np.c_[trials, np.full(len(live), np.inf)][each, first]
            high[live] = np.c_[heights, np.full(len(live), np.nan)][each, first]
            live, last = live[moved], (each[moved], first[moved] - 1)
            step = np.maximum(trials[last] - near[live], np.finfo(float).tiny)
            self.slope[live] = (points[last] - self.inside[live]) / step[:, None]
            near[live], low[live], self.inside[live] = trials[last], heights[last], points[last]
        return self.origin + self.sign * ends, lost

    def _trials(self, live: np.ndarray, *bracket: np.ndarray) -> np.ndarray:
        """Distances across the bracket and around its likely crossing, or outwards if none."""
        near, span, part = (a[:, None] for a in bracket)
        parts = np.c_[np.tile(_ACROSS, (len(live), 1)), np.clip(part + _AROUND, 1e-3, 1)]
        outwards = np.maximum(self.width[live, None], 4 * near) * _OUTWARDS
        grid = near + np.where(np.isfinite(span), span * parts, outwards)
        last, zero = (
            grid.max(1, keepdims=True),
            -(self.sign * self.origin)[live, None] * _TOWARDS_ZERO,
        )
        grid = np.c_[grid, np.where((near < zero) & (zero < last), zero, last)]
        return np.sort(np.minimum(grid, self.room[live, None]))

    def _fit(
        self, live: np.ndarray, trials: np.ndarray, near: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The profile at each trial, NaN where a fit failed to tell, and the parameters there."""
        walk, rows = live.repeat(trials.shape[1]), np.arange(trials.size)
        inside, bounds, index = self.inside[walk], self.ranges[walk], self.index[walk]
        move = self.slope[walk] * (trials - near[:, None]).reshape(-1, 1)
        with np.errstate(all="ignore"):  # a start keeps its sign, as poles lie at zero
            start = np.where(move / inside < -0.5, inside / (-4 * move / inside), inside + move)
        start[rows, index] = self.origin[walk] + self.sign[walk] * trials.ravel()
        start = start.clip(bounds[:, 0], bounds[:, 1])
        owners, scale = self.fit[walk], self.width[walk] / self.unit[walk]
        found, reached = self.sample.hold(owners, index, start, scale, _TOLERANCE, quick=True)
        # More care is slow, so it goes only to the trials that hold a walk up.
        heights = self._heights(walk, found).reshape(trials.shape)
        again = np.flatnonzero(np.isnan(heights) & ~np.logical_or.accumulate(heights >= 1, 1))
        if again.size:
            found[again], reached[again] = self.sample.hold(
                owners[again], index[again], start[again], scale[again], _TOLERANCE, quick=False
            )
            heights = self._heights(walk, found).reshape(trials.shape)
        # Beyond the interval, a peak may be narrow enough to hide between a quadrature's nodes.
        unchecked = np.logical_or.accumulate(heights >= 1, 1) & self.sample.noise.approximate
        lower = np.flatnonzero((heights < -0.01) & ~unchecked)
        lower = lower[np.argsort(-heights.flat[lower])]
        self.better[self.fit[walk[lower]]] = reached[lower]
        return heights, reached.reshape(*trials.shape, -1)

    def _heights(self, walk: np.ndarray, found: Estimates) -> np.ndarray:
        """±√|rss − least rss| over the critical value. An unfinished fit bounds it from above."""
        norm, least, unit = found.norm, self.norm[walk], self.unit[walk]
        norm = np.where(norm < least, np.minimum(norm + 4 * self.rounding[walk], least), norm)
        with np.errstate(all="ignore"):
            rise = (norm - least) / unit * ((norm + least) / unit)
        settled = np.isin(found.status, [Status.CONVERGED, Status.PLATEAU])
        return np.where(settled | (rise < 1), np.sign(rise) * np.sqrt(abs(rise)), np.nan)
