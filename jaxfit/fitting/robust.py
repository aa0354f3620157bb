"""A robust fit: at a fixed scale s, repeated until s is the residuals' own median|r|/0.6745."""

import numpy as np

from jaxfit.fitting.kernel import (
    NOISE,
    NORM,
    RANK,
    ROUNDING,
    STATUS,
    STEPS,
    TUNING,
    Fits,
    Pass,
    Spread,
    Vectors,
    summary_width,
)
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.fitting.passes import settle
from jaxfit.losses import NORMAL_MEDIAN, ROBUST
from jaxfit.status import Status

_EFFICIENCY = 0.95
# A change of the scale by this part moves the estimates by about 2e-5 standard errors.
_SCALE_TOLERANCE = 1e-4
_SECANT_ROUNDS, _MOST_ROUNDS = 8, 60


class RobustFit:
    """The state of each of `rows`, which number the fits from zero."""

    def __init__(self, fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass) -> None:
        self.fits, self.rows, self.careful = fits, rows, careful
        start = np.broadcast_to(take(parameters.start, rows), (len(rows), len(parameters.names)))
        # The loss's tuning values ride along as fixed parameters.
        self.start = np.hstack([start, np.ones((len(rows), TUNING))])
        self.parameters = parameters._replace(start=self.start)
        self.steps, self.rounding = np.zeros((2, len(rows)))
        self.spread = fits.measure(careful, rows, self.start)

    def solve(self) -> np.ndarray:
        sigma_given = self.careful.sigma_given
        # Huber's loss ignores no point, so it finds the way for those that do.
        fading = ROBUST[self.careful.loss].fading
        guide = self.careful._replace(loss="huber") if fading else self.careful
        # A wide first scale makes the loss nearly quadratic, and so quick to descend.
        given, scale = self.start.copy(), 3 * self._scale(self.rows)
        summary = self._fit(
            self.rows, scale, guide._replace(tolerance=0.3, max_steps=min(guide.max_steps, 50))
        )
        # The start's scale is too large, so outliers may have led this fit astray. If so, keep
        # only the smaller scale that it found.
        astray = summary[:, STATUS] != Status.CONVERGED
        self.start[astray], self.rounding[astray] = given[astray], 0
        live = np.flatnonzero(~np.isin(summary[:, STATUS], [Status.BAD_DATA, Status.NOT_FINITE]))
        if guide != self.careful or sigma_given:
            live = self._iterate(summary, live, scale, guide, 0.1)
        if sigma_given:
            scale[:] = 1
            summary[live] = self._fit(live, scale[live], self.careful)
            live = live[summary[live, STATUS] == Status.CONVERGED]
        else:
            live = self._iterate(summary, live, scale, self.careful, _SCALE_TOLERANCE)
        summary[live] = self._with_errors(summary[live], live, scale[live], sigma_given)
        summary[:, STEPS] = self.steps
        return summary

    def _iterate(
        self, summary: np.ndarray, live: np.ndarray, scale: np.ndarray, how: Pass, tolerance: float
    ) -> np.ndarray:
        """Solve measured(s) = s by secant steps within a bracket. Return the rows that settled."""
        how = how._replace(tolerance=tolerance / 10, damping=1e-6)
        low, high = np.zeros(len(scale)), np.full(len(scale), np.inf)
        last_scale, last_gap = np.full((2, len(scale)), np.nan)
        scale[live], rows = self._scale(live), live
        for count in range(_MOST_ROUNDS):
            if not rows.size:
                break
            summary[rows] = self._fit(rows, scale[rows], how)
            rows = rows[summary[rows, STATUS] == Status.CONVERGED]
            now = scale[rows]
            gap = self._scale(rows) - now
            low[rows], high[rows] = np.where(gap > 0, (now, high[rows]), (low[rows], now))
            with np.errstate(all="ignore"):
                stretch = (last_scale[rows] - now) / (gap - last_gap[rows])
            stretch = np.where(stretch > 0, np.clip(stretch, 0.5, 20), 1)
            if count >= _SECANT_ROUNDS:  # overshoot, to find a bracket and then to halve it
                stretch = np.full_like(now, 4.0 ** (count - _SECANT_ROUNDS + 1))
            guess = np.clip(now + gap * stretch, (now + gap) / 10, (now + gap) * 10)
            inside = (low[rows] < guess) & (guess < high[rows])
            guess = np.where(inside, guess, low[rows] / 2 + high[rows] / 2)
            last_scale[rows], last_gap[rows] = now, gap
            unsettled = np.minimum(abs(gap), high[rows] - low[rows]) > tolerance * now
            rows = rows[unsettled]
            scale[rows] = guess[unsettled]
        summary[rows, STATUS] = Status.MAX_STEPS
        return live[summary[live, STATUS] == Status.CONVERGED]

    def _scale(self, rows: np.ndarray) -> np.ndarray:
        spread = Spread(*self.spread[rows].T)
        # Over half of the residuals may be exactly zero.
        rounding = 100 * self.rounding[rows] / np.sqrt(np.maximum(spread.points, 1))
        least = np.maximum(1e-13 * spread.largest_value + 1e-140, rounding)
        return np.maximum(spread.median / NORMAL_MEDIAN, least)

    def _fit(
        self, rows: np.ndarray, scale: np.ndarray, how: Pass, uniform: bool = False
    ) -> np.ndarray:
        spread, free = Spread(*self.spread[rows].T), self.parameters.free
        # An outlier pulls no harder from further out, and would drown the rest in rounding.
        limit = 1e3 * spread.largest_value + 1e6 * np.maximum(scale, spread.median)
        tuning = ROBUST[how.loss].cutoff * scale, limit, np.full(len(rows), uniform)
        self.start[rows, -TUNING:] = np.transpose(tuning)
        if not rows.size:
            return np.empty((0, summary_width(len(free))))
        summary = settle(self.fits.run, self.parameters, rows, how)
        self.steps[rows] += np.nan_to_num(summary[:, STEPS])
        self.start[rows[:, None], free] = Vectors.of(summary, len(free)).x
        self.rounding[rows] = summary[:, ROUNDING]
        if not uniform:
            self.spread[rows] = self.fits.measure(how, rows, self.start[rows])
        return summary

    def _with_errors(
        self, weighted: np.ndarray, rows: np.ndarray, scale: np.ndarray, sigma_given: bool
    ) -> np.ndarray:
        """Huber's covariance, K²·[Σψ²/(n − p)]/mean(ψ′)²·(JᵀJ)⁻¹, with K for small samples."""
        # This pass finds JᵀJ. It has no need to move, as the last one met this tolerance.
        summary = self._fit(rows, scale, self.careful._replace(tolerance=_SCALE_TOLERANCE), True)
        spread, rank = Spread(*self.spread[rows].T), summary[:, RANK]
        errors, inlier_errors = (
            Vectors.of(s, len(self.parameters.free)).unit_stderr for s in (summary, weighted)
        )
        with np.errstate(all="ignore"):
            mean = spread.bend / spread.points
            correction = 1 + rank / spread.points * (
                spread.bend_squared / spread.points / mean**2 - 1
            )
            influence = np.maximum(np.sqrt(spread.influence), summary[:, ROUNDING])
            noise = correction * influence / mean / np.sqrt(spread.points - rank)
            # That formula assumes that outliers fall anywhere. Where they are the very points
            # that fix a parameter, its variance from the inliers is many times larger.
            lost = np.nan_to_num((inlier_errors / errors) ** 2, nan=1, posinf=1e30)
            errors *= np.maximum(lost / 3, 1)
        estimated = np.where(mean > 0, np.maximum(noise, 1e-300), np.inf)
        summary[:, NOISE] = _EFFICIENCY**-0.5 if sigma_given else estimated
        summary[:, NORM] = np.sqrt(spread.squares)
        # On an empty baseline the median says nothing of the noise under the signal.
        ignored = (spread.zeros > spread.points / 3) & (lost > 1.3).any(1) & (not sigma_given)
        if (loss := ROBUST[self.careful.loss]).fading:
            ignored |= (lost > 100).any(1) | (spread.median > loss.cutoff * scale)
        summary[ignored, STATUS] = Status.SIGNAL_REJECTED
        return summary
