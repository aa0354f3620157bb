"""The nearest minimum: a fast attempt, and then more care for whatever that flags."""

from typing import Any

import numpy as np

from jaxfit.fitting.estimates import Estimates, Origin
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.parameters import ParameterMap, inside
from jaxfit.fitting.strategy.empty import mark_empty
from jaxfit.status import Status

# A fit that takes longer is in a curved valley, where the careful setting does better.
_FAST_STEPS = 200
_TRIAGE_STEPS = 50  # after which a fit that is still going is asked whether its row is empty
_PROBES = np.outer([1, -1], 10.0 ** np.arange(-12, 13, 3)).ravel()


class Local:
    """The `LocalSolver` that a noise model drives, over the `run` and `measure` of an executor."""

    def __init__(self, executor: Any, parameters: ParameterMap, options: SolveOptions) -> None:
        self.executor, self.parameters, self.options = executor, parameters, options

    def fit(self, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        """Solve under the problem's own noise model, at any tuning that the options fix."""
        noise, solve = self.options.noise, self.options.tuning is None
        return noise.solve(self, rows, starts) if solve else self.solve(noise, rows, starts)

    def rough(self, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        """One attempt, unless the loss has numbers of its own to find."""
        if self.options.noise.comparable:
            return self.executor.run(self.options, rows, starts)
        return self.fit(rows, starts)

    def evaluate(self, noise: Noise, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        return self.executor.run(SolveOptions(noise, max_steps=0), rows, starts)

    def measure(self, noise: Noise, rows: np.ndarray, starts: np.ndarray, **changes: Any) -> Any:
        return self.executor.measure(SolveOptions(noise, **changes), rows, starts)

    def solve(
        self, noise: Noise, rows: np.ndarray, starts: np.ndarray, **changes: Any
    ) -> Estimates:
        """Each fit from the cheapest attempt that can vouch for it."""
        options, run = self.options, self.executor.run
        if changes or noise is not options.noise:
            steps = min(options.max_steps, changes.get("max_steps", options.max_steps))
            options = options._replace(**{**changes, "noise": noise, "max_steps": steps})
        fast = options._replace(max_steps=min(options.max_steps, _FAST_STEPS))
        first = fast if noise.smooth else _careful(options)
        hasty = options.triage and first.max_steps > _TRIAGE_STEPS
        found = run(first._replace(max_steps=_TRIAGE_STEPS) if hasty else first, rows, starts)
        if not np.count_nonzero(found.status):
            return found
        careful = _careful(options)

        def retry(options: SolveOptions, wanted: np.ndarray) -> None:
            if (chosen := np.flatnonzero(wanted)).size:
                found.replace(chosen, run(options, rows[chosen], starts[chosen]))

        if options.triage:
            mark_empty(self.executor, found, rows, starts)
            retry(first, hasty & (found.status == Status.MAX_STEPS))
        if noise.smooth:
            # Where only the derivative is at fault, the fast setting may do. That compiles one more
            # program, which a lone fit would not repay.
            slopeless = (found.status == Status.NOT_FINITE) & np.isfinite(found.norm)
            retry(fast._replace(finite_difference_fallback=True), slopeless & (len(rows) > 1))
            retry(careful, found.worth_retrying & ~np.isnan(found.norm))
        degenerate = (np.isinf(found.unit_stderr) | _is_stuck(found)).any(1) & ~found.exact
        degenerate &= found.status != Status.NO_SIGNAL
        if (doubtful := np.flatnonzero(found.worth_retrying | degenerate)).size:
            review = _Review(self, careful, rows[doubtful], starts[doubtful])
            found[doubtful] = review.mark_plateaus(review.restart(found[doubtful]))
        return found


def _is_stuck(found: Estimates) -> np.ndarray:
    """On a bound where its slope vanishes, as c in c² at zero, a parameter may be at a maximum."""
    stuck = np.isnan(found.unit_stderr) & found.converged[:, None]
    rows = np.flatnonzero(stuck.any(1))  # the norms of the others can stay on an accelerator
    stuck[rows] &= found[rows].column_norms == 0
    return stuck


def _careful(options: SolveOptions) -> SolveOptions:
    return options._replace(careful=True, finite_difference_fallback=True)


class _Review:
    """A second look at the fits of `rows`, which failed or lost rank."""

    def __init__(
        self, local: Local, careful: SolveOptions, rows: np.ndarray, starts: np.ndarray
    ) -> None:
        self.local, self.careful, self.rows, self.starts = local, careful, rows, starts
        free = self.free = list(local.parameters.free)
        self.low, self.high = (
            side[:, free] for side in careful.limits(local.parameters, rows, starts)
        )
        # The factors are unequal, so that no two parameters are moved alike.
        self.factors = 1 + 0.5 * (np.arange(1, len(free) + 1) * 0.618 % 1)

    def restart(self, found: Estimates) -> Estimates:
        """Try again from a start moved off bounds, zeros and symmetries, and keep the lower end."""
        given = self.starts[:, self.free]
        on_bound = (given == self.low) | (given == self.high)
        moved = np.where(given == 0, 1, given) * self.factors
        within = (self.low < moved) & (moved < self.high)
        moved = np.where(within, moved, inside(given, self.low, self.high))
        stuck = _is_stuck(found)
        moved = np.where(stuck.any(1, keepdims=True) & ~stuck, found.x, moved)
        unstarted = found.status == Status.NOT_FINITE
        if (chosen := np.flatnonzero(~unstarted | on_bound.any(1))).size:
            retried = self._run(self.careful, chosen, moved[chosen])
            retried.origin = Origin.MOVED
            found.norm[chosen[unstarted[chosen] & retried.converged]] = np.inf
            # A lower end shows that the first was no minimum, even if it is itself a failure.
            lower = (retried.norm < found.norm[chosen] * (1 - 1e-9)) & ~unstarted[chosen]
            found.keep_better(chosen, retried, margin=1e-9, also=lower)
        return found

    def mark_plateaus(self, found: Estimates) -> Estimates:
        """Fail the fits whose undetermined parameters would be determined at other values.

        A redundant parameter is redundant everywhere. A peak that has left the data is not.
        """
        undetermined = np.isinf(found.unit_stderr) & (found.converged & ~found.exact)[:, None]
        plateau = self._responds(found, undetermined, lambda new, old: new.rank > old.rank)
        # The position of a step has no derivative anywhere, but it does change the loss.
        idle = undetermined & (found.column_norms == 0) & ~plateau[:, None]
        plateau |= self._responds(
            found, idle, lambda new, old: abs(new.norm - old.norm) > 1e-9 * old.norm
        )
        found.status[plateau] = Status.PLATEAU
        return found

    def _responds(self, found: Estimates, moving: np.ndarray, differs: Any) -> np.ndarray:
        """Which fits `differ` at several far values of their `moving` parameters."""
        responds = np.zeros(len(found), bool)
        if (chosen := np.flatnonzero(moving.any(1))).size:
            each = np.repeat(chosen, _PROBES.size)
            values = np.tile(_PROBES, chosen.size)[:, None] * self.factors
            values = np.where(
                moving[each], values.clip(self.low[each], self.high[each]), found.x[each]
            )
            probed = self._run(self.careful._replace(max_steps=0), each, values)
            changed = differs(probed, found[each]) & (probed.status != Status.NOT_FINITE)
            responds[chosen] = changed.reshape(chosen.size, -1).sum(1) > 1
        return responds

    def _run(self, options: SolveOptions, chosen: np.ndarray, values: np.ndarray) -> Estimates:
        starts = self.local.parameters.with_free(self.starts[chosen], values)
        return self.local.executor.run(options, self.rows[chosen], starts)
