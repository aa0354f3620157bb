"""Which attempts a fit gets: the fast one, then more care for whatever that flags."""

import numpy as np

from jaxfit.fitting.kernel import (
    NORM,
    NORMS,
    ORIGIN,
    RANK,
    ROUNDING,
    STATUS,
    STEPS,
    Origin,
    Pass,
    Runner,
    Vectors,
)
from jaxfit.fitting.parameters import Parameters, inside, take
from jaxfit.status import Status

# A fit that takes longer is in a curved valley, where the careful setting does better.
_FAST_STEPS = 200
_PROBES = np.outer([1, -1], 10.0 ** np.arange(-12, 13, 3)).ravel()


def settle(run: Runner, parameters: Parameters, rows: np.ndarray, careful: Pass) -> np.ndarray:
    """The summary of each of `rows`, from the cheapest attempt that can vouch for it."""
    steps = min(careful.max_steps, _FAST_STEPS)
    fast = Pass(careful.loss, False, False, steps, careful.tolerance, careful.damping)
    start = take(parameters.start, rows)
    summary = run(careful if careful.loss in NORMS else fast, rows, start)
    if not np.count_nonzero(summary[:, STATUS]):
        return summary
    summary = np.array(summary, float)
    start = np.broadcast_to(start, (len(rows), start.shape[1]))

    def redo(attempt: Pass, chosen: np.ndarray) -> None:
        if chosen.any():
            spent = summary[chosen, STEPS]
            summary[chosen] = run(attempt, rows[chosen], start[chosen])
            summary[chosen, STEPS] += spent

    status = summary[:, STATUS]
    usable, was_fast = status != Status.BAD_DATA, careful.loss not in NORMS
    # Where only the derivative is at fault. This compiles one more program, so not for a lone fit.
    slopeless = (status == Status.NOT_FINITE) & np.isfinite(summary[:, NORM])
    redo(fast._replace(mend=True), was_fast & slopeless & (len(rows) > 1))
    redo(careful, was_fast & usable & (status != Status.CONVERGED) & ~np.isnan(summary[:, NORM]))

    free = len(parameters.free)
    degenerate = np.isinf(Vectors.of(summary, free).unit_stderr).any(1) & ~_is_exact(summary)
    doubtful = np.flatnonzero(usable & ((status != Status.CONVERGED) | degenerate))
    if doubtful.size:
        bounds = np.array([[-np.inf], [np.inf]])[None]
        if parameters.bounds is not None:
            bounds = take(parameters.bounds, rows[doubtful])[..., parameters.free]
        bounds = np.broadcast_to(bounds, (doubtful.size, 2, free))
        review = _Review(run, careful, parameters.free, rows[doubtful], start[doubtful], bounds)
        summary[doubtful] = review.mark_plateaus(review.restart(summary[doubtful]))
    return summary


class _Review:
    """A second look at fits that failed or lost rank."""

    def __init__(
        self,
        run: Runner,
        careful: Pass,
        free: tuple[int, ...],
        rows: np.ndarray,
        start: np.ndarray,
        bounds: np.ndarray,
    ) -> None:
        self.run, self.careful, self.free = run, careful, list(free)
        self.rows, self.start, self.low, self.high = rows, start, bounds[:, 0], bounds[:, 1]
        # Unequal factors, so that no two parameters are moved alike.
        self.factors = 1 + 0.5 * (np.arange(1, len(free) + 1) * 0.618 % 1)

    def restart(self, summary: np.ndarray) -> np.ndarray:
        """Try again from a start moved off bounds, zeros and symmetries; keep the lower end."""
        given = self.start[:, self.free]
        on_bound = (given == self.low) | (given == self.high)
        moved = np.where(given == 0, 1, given) * self.factors
        moved = np.where(
            (self.low < moved) & (moved < self.high), moved, inside(given, self.low, self.high)
        )
        unstarted = summary[:, STATUS] == Status.NOT_FINITE
        chosen = np.flatnonzero(~unstarted | on_bound.any(1))
        if chosen.size:
            old, new = summary[chosen], self._from(self.careful, chosen, moved[chosen])
            new[:, STEPS] += old[:, STEPS]
            new[:, ORIGIN] = Origin.MOVED
            repaired = (old[:, STATUS] != Status.CONVERGED) & (new[:, STATUS] == Status.CONVERGED)
            better = new[:, NORM] < old[:, NORM] * np.where(repaired, 1 + 1e-9, 1 - 1e-9)
            better = np.where(unstarted[chosen], repaired, better)
            summary[chosen[better]] = new[better]
        return summary

    def mark_plateaus(self, summary: np.ndarray) -> np.ndarray:
        """Fail the fits whose undetermined parameters would be determined at other values.

        A redundant parameter is redundant everywhere. A peak that has left the data is not.
        """
        vectors = Vectors.of(summary, len(self.free))
        open_ = (summary[:, STATUS] == Status.CONVERGED) & ~_is_exact(summary)
        undetermined = np.isinf(vectors.unit_stderr) & open_[:, None]
        plateau = np.zeros(len(summary), bool)
        # The second test finds a step's position, whose derivative is zero everywhere.
        for moving, field in (undetermined, RANK), (undetermined & (vectors.norms == 0), NORM):
            chosen = np.flatnonzero(moving.any(1) & ~plateau)
            if chosen.size:
                each = np.repeat(chosen, _PROBES.size)
                values = np.tile(_PROBES, chosen.size)[:, None] * self.factors
                values = np.clip(values, self.low[each], self.high[each])
                evaluate = self.careful._replace(max_steps=0)
                probed = self._from(evaluate, each, np.where(moving[each], values, vectors.x[each]))
                change = probed[:, field] - summary[each, field]
                differs = change > 0 if field == RANK else abs(change) > 1e-9 * summary[each, NORM]
                differs &= probed[:, STATUS] != Status.NOT_FINITE
                plateau[chosen] = differs.reshape(chosen.size, -1).sum(1) > 1
        summary[plateau, STATUS] = Status.PLATEAU
        return summary

    def _from(self, attempt: Pass, chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
        start = self.start[chosen]
        start[:, self.free] = values
        return np.array(self.run(attempt, self.rows[chosen], start), float)


def _is_exact(summary: np.ndarray) -> np.ndarray:
    return summary[:, NORM] <= 100 * summary[:, ROUNDING]
