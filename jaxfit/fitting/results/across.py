"""Profile intervals of a global fit, and the errors of quantities that read several rows."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxfit.fitting.estimates import Origin
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.profile import profile, reach_of_break
from jaxfit.fitting.results.sample import Sample, limits
from jaxfit.fitting.strategy.shared import GlobalFit
from jaxfit.fitting.strategy.shared_steps import scan_shared

_FEW_ROWS = 8  # up to here, each trial of a row's own parameter refits all of the rows
_OPEN = 1e6  # Wald half-widths


@np.errstate(all="ignore")
def global_profile(
    result: Fitted, critical: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `profile` gives, for a fit with shared parameters."""
    found, values, sample = result._estimates, result._values, Sample(result)
    if (found.origin == Origin.CORRECTED).any():
        raise ValueError(
            'this fit was corrected for bias, so it is not at the peak of a likelihood: use "wald"'
        )
    estimates, every = result._all_values, np.arange(len(found))
    if not (rows := np.flatnonzero(found.converged)).size:
        return profile(sample, critical, level)
    options = SolveOptions(result._noise, tolerance=1e-6)
    fit = GlobalFit(sample._own_data(every).problem, result.shared, options)
    # First each row is profiled with the shared values held, and their part is added to that.
    own = fit.fit_own(every, values)[1]
    own.noise, own.points = found.noise, found.points
    parameters = result._parameters._replace(free=(*fit.own,), start=values.copy())
    stderr = np.where(np.isnan(result._stderr), 0, result._stderr)
    reach, owed = np.zeros((len(found), 2, len(result.names))), stderr**2
    lost, better = np.zeros(reach.shape, bool), np.full(estimates.shape, np.nan)
    if fit.own:
        alone = dataclasses.replace(result, _parameters=parameters, _estimates=own, shared=())
        ends, lost, better = profile(Sample(alone), critical, level)
        reach, owed = abs(ends - estimates[:, None]), np.fmax(owed - alone._stderr**2, 0)
    reach = np.hypot(reach, (critical * np.sqrt(owed))[:, None])
    unit, ranges = (critical[:, 0] * result._noise_level)[rows[0]], limits(result)
    breaks = np.isin(np.arange(values.shape[1]), sample.breaks)
    least = np.hypot.reduce(found.norm[rows])

    def refine(i: int, chosen: np.ndarray) -> None:
        """Profile the independent parameter `i` of the `chosen` rows by whole global fits."""
        row, place = chosen[0], result._places[i]
        move = np.outer(np.isin(rows, chosen), np.eye(values.shape[1])[i])

        def height(step: float) -> float:
            norm, reached = fit.least(rows, values[rows] + step * move, breaks | (move > 0))
            if (rise := (norm - least) * (norm + least) / unit**2) < -1e-4:
                better[rows] = result._parameters.expand(reached)
            return np.sqrt(max(rise, 0)) if np.isfinite(rise) else np.nan

        for side, sign in enumerate((-1, 1)):
            room = abs(ranges[row, side, place] - estimates[row, place]) * (1 - 1e-12)
            guess = reach[row, side, place]
            guess = guess if 0 < guess < np.inf else unit / np.linalg.norm(found.column_norms[row])
            if room > 0 and not result.undetermined[result.names[place]].flat[row]:
                end = _crossing(height, sign * guess, min(room, _OPEN * guess))
                reach[chosen, side, place] = np.inf if np.isnan(end) else end
                lost[chosen, side, place] = np.isnan(end)

    for i in fit.shared if not found.exact[rows].all() else ():
        if breaks[i]:
            moves = reach_of_break(scan_shared(fit, rows, values[rows], breaks, i), level)
            reach[..., result._places[i]] = moves[..., i]
        elif not breaks.any():
            refine(i, rows)
    if len(rows) <= _FEW_ROWS and not breaks.any() and not found.exact[rows].all():
        for i in fit.own:
            for row in rows[:, None]:
                refine(i, row)
    return _with_ties(result, estimates[:, None] + [[-1], [1]] * reach), lost, better


def _with_ties(result: Fitted, ends: np.ndarray) -> np.ndarray:
    """A parameter that is tied to one other takes its values at that one's ends."""
    parameters = result._parameters
    reads = (np.nan_to_num(result._slopes) != 0).any(0)
    for i, row in zip(parameters.free if parameters.ties else (), reads, strict=False):
        moved = np.repeat(result._values[:, None], 2, 1)
        moved[..., i] = ends[..., result._places[i]]
        mapped = parameters.expand(np.concatenate(moved)).reshape(ends.shape)
        ends = np.where(
            row & (reads.sum(0) == 1) & ~np.isnan(mapped).any(1, keepdims=True),
            np.sort(mapped, 1),
            ends,
        )
    return ends


def _crossing(height: Callable[[float], float], guess: float, room: float) -> float:
    """The distance towards `guess` at which `height` is one: infinite if none, or NaN if lost."""
    near, low, far, high, step = 0.0, 0.0, np.inf, np.nan, min(abs(guess), room)
    for count in range(40):
        value = height(np.copysign(step, guess))
        if abs(value - 1) < 1e-4 or far - near < 1e-6 * step:
            return step if high >= 1 or abs(value - 1) < 1e-4 else np.nan
        if value < 1 and step == room:
            return np.inf
        near, low, far, high = (step, value, far, high) if value < 1 else (near, low, step, value)
        if far == np.inf:
            step = min(step / max(value, 0.1) * 2 ** max(count - 3, 0), room)
        else:
            part = (1 - low) / (high - low)
            step = near + (far - near) * (part if count < 8 and 0 < part < 1 else 0.5)
    return np.nan


@np.errstate(all="ignore")
def error_across_rows(result: Fitted, slopes: np.ndarray) -> np.ndarray:
    """√(gᵀCg) for gradients of shape (outputs, rows, parameters), where C spans all the rows.

    The rows are correlated only through the shared parameters, so their blocks give all of C.
    """
    kept = result._estimates.converged
    stderr, correlation = (array[kept] for array in result._errors)
    terms = np.where(slopes[:, kept] == 0, 0, slopes[:, kept] * stderr)
    unknown = np.where(np.isfinite(terms), 0, abs(terms)).sum((1, 2))
    terms, correlation = np.where(np.isfinite(terms), terms, 0), np.nan_to_num(correlation)
    spread = np.matvec(correlation, terms)
    variance, shared = np.sum(terms * spread, (1, 2)), np.isin(result.names, result.shared)
    if shared.any() and kept.any():
        each, inverse = spread[..., shared], np.linalg.pinv(correlation[0][shared][:, shared])
        total = each.sum(1)
        variance += np.sum(total @ inverse * total, 1) - np.sum(each @ inverse * each, (1, 2))
    return np.sqrt(variance.clip(0)) + unknown
