"""What each loss adds around the passes: a scale to estimate, or a start to find."""

from typing import Protocol

import numpy as np

from jaxfit.fitting.kernel import (
    NOISE,
    NORM,
    NORMS,
    RANK,
    ROUNDING,
    STATUS,
    STEPS,
    TUNING,
    Pass,
    Spread,
    Vectors,
)
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.fitting.passes import settle
from jaxfit.fitting.reweighting import ROBUST
from jaxfit.status import Status

LOSSES = ("l2", *ROBUST, "poisson", *NORMS)

_NORMAL_MEDIAN = 0.6744897501960817  # of |z|
# A change of the scale by this part moves the estimates by about 2e-5 standard errors.
_SCALE_TOLERANCE = 1e-4
_MOST_ROUNDS = 60


class Fits(Protocol):
    """Data and a model, on which passes can be run. `starts` has a row for each of `rows`."""

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The summary of each solve."""

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The `Spread` of the residuals at each start."""


def estimate(
    fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass, noise_known: bool
) -> np.ndarray:
    """The summary of every fit under `careful.loss`. `rows` numbers them from zero."""
    if careful.loss in ROBUST:
        return _RobustFit(fits, parameters, rows, careful, noise_known).solve()
    if careful.loss in NORMS:
        return _least_norm(fits, parameters, rows, careful)
    summary = settle(fits.run, parameters, rows, careful)
    if careful.loss == "poisson":
        # Far from the answer, rates that turn negative block the way. ℓ2 has no such wall.
        stuck = np.flatnonzero(~np.isin(summary[:, STATUS], [Status.CONVERGED, Status.BAD_DATA]))
        if stuck.size:
            rough = settle(fits.run, parameters, rows[stuck], careful._replace(loss="l2"))
            again = settle(
                fits.run, restarted(parameters, rows[stuck], rough, len(rows)), rows[stuck], careful
            )
            repaired = again[:, STATUS] == Status.CONVERGED
            summary[stuck[repaired]] = again[repaired]
    return summary


def _least_norm(fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass) -> np.ndarray:
    """Each step solves a linear programme, so start from the answer of a cheaper, similar loss."""
    similar = careful._replace(loss="huber" if careful.loss == "l1" else "l2")
    rough = estimate(fits, parameters, rows, similar, noise_known=False)
    found = rough[:, STATUS] == Status.CONVERGED
    near = restarted(parameters, rows[found], rough[found], len(rows))
    summary = np.array(settle(fits.run, near, rows, careful))
    ends = take(restarted(parameters, rows, summary, len(rows)).start, rows)
    summary[:, NORM] = fits.run(Pass("l2", False, False, 0), rows, ends)[:, NORM]
    return summary


def restarted(
    parameters: Parameters, rows: np.ndarray, summary: np.ndarray, count: int
) -> Parameters:
    """`parameters` for `count` fits, of which `rows` start where `summary` ended."""
    start = np.broadcast_to(parameters.start, (count, len(parameters.names))).copy()
    start[rows[:, None], parameters.free] = Vectors.of(summary, len(parameters.free)).x
    return parameters._replace(start=start)


class _RobustFit:
    """Fit at a fixed scale s, and repeat until s is the residuals' own median|r|/0.6745."""

    def __init__(
        self, fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass, noise_known: bool
    ) -> None:
        self.fits, self.rows, self.careful, self.noise_known = fits, rows, careful, noise_known
        start = np.broadcast_to(take(parameters.start, rows), (len(rows), len(parameters.names)))
        # The loss's tuning values ride along as fixed parameters.
        self.parameters = parameters._replace(
            start=np.hstack([start, np.ones((len(rows), TUNING))])
        )
        self.steps = np.zeros(len(rows))
        self.spread = fits.measure(careful, rows, self.parameters.start)

    def solve(self) -> np.ndarray:
        # Huber's loss ignores no point, so it finds the way for those that do.
        first = "huber" if self.careful.loss in ("cauchy", "bisquare") else self.careful.loss
        scale, given = self._scale(self.rows), self.parameters.start.copy()
        steps = min(self.careful.max_steps, 50)
        rough = self.careful._replace(loss=first, tolerance=1e-2, max_steps=steps)
        summary = self._fit(self.rows, scale, rough)
        # The start's scale is too large, so outliers may have led this fit astray. If so, keep
        # only the smaller scale that it found.
        astray = summary[:, STATUS] != Status.CONVERGED
        self.parameters.start[astray] = given[astray]
        summary[astray, ROUNDING] = 0
        live = np.flatnonzero(~np.isin(summary[:, STATUS], [Status.BAD_DATA, Status.NOT_FINITE]))
        if first != self.careful.loss:
            live = self._iterate(summary, live, scale, self.careful._replace(loss=first), 0.1)
        live = self._iterate(summary, live, scale, self.careful, _SCALE_TOLERANCE)
        if live.size:
            summary[live] = self._with_errors(
                self._fit(live, scale[live], self.careful, uniform=True), live
            )
        summary[:, STEPS] = self.steps
        return summary

    def _iterate(
        self, summary: np.ndarray, live: np.ndarray, scale: np.ndarray, how: Pass, tolerance: float
    ) -> np.ndarray:
        """Solve measured(s) = s by secant steps within a bracket. Return the rows that settled."""
        how = how._replace(tolerance=tolerance / 10, damping=1e-6)
        low, high = np.zeros(len(scale)), np.full(len(scale), np.inf)
        last_scale, last_gap = np.full((2, len(scale)), np.nan)
        scale[live] = self._scale(live, summary[live])
        open_ = live
        for _ in range(_MOST_ROUNDS):
            if not open_.size:
                break
            summary[open_] = self._fit(open_, scale[open_], how)
            open_ = open_[summary[open_, STATUS] == Status.CONVERGED]
            now = scale[open_]
            gap = self._scale(open_, summary[open_]) - now
            low[open_], high[open_] = np.where(gap > 0, (now, high[open_]), (low[open_], now))
            with np.errstate(all="ignore"):
                stretch = (last_scale[open_] - now) / (gap - last_gap[open_])
            guess = np.maximum(
                now + gap * np.clip(np.nan_to_num(stretch, nan=1), 0.5, 20), (now + gap) / 10
            )
            inside = (low[open_] < guess) & (guess < high[open_])
            last_scale[open_], last_gap[open_] = now, gap
            unsettled = np.minimum(abs(gap), high[open_] - low[open_]) > tolerance * now
            guess = np.where(inside, guess, low[open_] / 2 + high[open_] / 2)
            open_ = open_[unsettled]
            scale[open_] = guess[unsettled]
        summary[open_, STATUS] = Status.MAX_STEPS
        return live[summary[live, STATUS] == Status.CONVERGED]

    def _scale(self, rows: np.ndarray, summary: np.ndarray | None = None) -> np.ndarray:
        spread = Spread(*self.spread[rows].T)
        if self.noise_known:
            return np.ones(len(rows))
        # Over half of the residuals may be exactly zero.
        least = 1e-13 * spread.largest_value + 1e-140
        if summary is not None:
            least = np.maximum(least, 100 * summary[:, ROUNDING] / np.sqrt(spread.points))
        return np.maximum(spread.median / _NORMAL_MEDIAN, least)

    def _fit(
        self, rows: np.ndarray, scale: np.ndarray, how: Pass, uniform: bool = False
    ) -> np.ndarray:
        start, free = self.parameters.start, self.parameters.free
        # An outlier pulls no harder from further out, and would drown the rest in rounding.
        limit = 1e3 * Spread(*self.spread[rows].T).largest_value + 1e6 * scale
        start[rows, -TUNING:] = np.transpose(
            [ROBUST[how.loss][1] * scale, limit, np.full(len(rows), uniform)]
        )
        summary = settle(self.fits.run, self.parameters, rows, how)
        self.steps[rows] += np.nan_to_num(summary[:, STEPS])
        start[rows[:, None], free] = Vectors.of(summary, len(free)).x
        self.spread[rows] = self.fits.measure(how, rows, start[rows])
        return summary

    def _with_errors(self, summary: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Huber's covariance, K²·[Σψ²/(n − p)]/mean(ψ′)²·(JᵀJ)⁻¹, with K for small samples."""
        spread, rank = Spread(*self.spread[rows].T), summary[:, RANK]
        with np.errstate(all="ignore"):
            mean = spread.bend / spread.points
            correction = 1 + rank / spread.points * (
                spread.bend_squared / spread.points / mean**2 - 1
            )
            noise = correction * np.maximum(np.sqrt(spread.influence), summary[:, ROUNDING]) / mean
            noise /= np.sqrt(spread.points - rank)
        summary[:, NOISE] = np.where(mean > 0, np.maximum(noise, 1e-300), np.inf)
        summary[:, NORM] = np.sqrt(spread.squares)
        return summary
