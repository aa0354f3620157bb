"""Parameters that lose their meaning in a special case, such as the place of a vanished peak."""

import numpy as np

from jaxfit.fitting.chunks import at_rows, take
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.noise.events import Events
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.strategy.local import Local

_JUDGES = 5  # the fits of a batch, with the most signal, whose majority decides
_SHIFTS = np.array([0.5, 1])  # standard errors; one alone might hit the special case by chance
_NEGLIGIBLE, _ROUNDING = 1e-3, 1e-11
_MOST_STEPS = 100


@np.errstate(all="ignore")
def unidentified(larger: Fitted, smaller: object) -> list[str]:
    """The parameters that could take other values while `larger` gives the curve of `smaller`.

    A parameter in which the model is linear is never named: it is free only if another is.
    """
    sample, first = Sample(larger), np.array([larger._strongest])
    free, names = larger._parameters.free, larger._parameters.names
    linear = Anatomy.of(sample._own_data(first).problem).linear
    if not (nonlinear := [i for i in free if i not in linear]):
        return []
    if not isinstance(smaller, Fitted):
        raise ValueError("larger is not linear in its parameters, so give smaller to `fit` too")
    found, other = larger._estimates, Sample(smaller)
    rows = np.flatnonzero(found.converged & smaller._estimates.converged)
    if not (rows := rows[np.argsort(-found.rounding[rows])[:_JUDGES]]).size:
        return []
    if len(sample.breaks) > len(other.breaks):
        return [names[i] for i in sample.breaks]
    curves, starts = other.fitted[rows], larger._values[rows]
    if len(sample.breaks) == len(other.breaks):  # no slope would lead a break to its place
        starts[:, sample.breaks] = smaller._values[rows][:, other.breaks]
    if isinstance(larger._noise, Events):  # each density has quadrature nodes of its own
        data = larger._record.dataset()
        curve, x = smaller._curve_for(data.layout, data.x)
        curves = curve.evaluate(smaller._values[rows], at_rows(x, rows))
    # A part that was left out, or that shrank onto one point, is undetermined even as fitted.
    loose = (np.isinf(found.unit_stderr) | _is_idle(larger))[rows][:, [*map(free.index, nonlinear)]]
    loose &= (_lost_rank(larger) > _lost_rank(smaller))[rows, None]
    loose |= _is_free(sample, rows, nonlinear, curves, starts) & ~np.isin(nonlinear, sample.breaks)
    if 2 * loose.any(1).sum() <= len(rows):
        return []
    every = [names[i] for i in np.compress(loose.any(0), nonlinear)]
    # Like parts can trade places, which frees the old one too. The new one is of more use to name.
    return [name for name in every if name not in smaller.names] or every


def _is_idle(result: Fitted) -> np.ndarray:
    """Which parameters have no effect. A bound may hold one, which then has no error to show it."""
    return result._estimates.column_norms == 0


def _lost_rank(result: Fitted) -> np.ndarray:
    found = result._estimates
    return (~np.isnan(found.unit_stderr) | _is_idle(result)).sum(1) - found.rank


def _is_free(
    sample: Sample, rows: np.ndarray, tried: list[int], curves: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Shape (rows, tried): whether a shift that spoils the fitted curve costs `curves` nothing.

    Each parameter is held off its estimate, and the others are fitted to both, without noise.
    """
    result, count = sample.result, len(tried) * len(_SHIFTS)
    found, values = result._estimates, result._values[rows][:, tried]
    places = [*map(result._parameters.free.index, tried)]
    units = found.unit_stderr[rows][:, places]
    units = np.where(np.isfinite(units), units, 1 / found.column_norms[rows][:, places])
    below, above = (side[:, tried] - values for side in result._parameters.limits(rows))
    units = np.nan_to_num(units * result._error_scale[rows, None], posinf=0)
    moves = np.clip(np.where(above >= -below, units, -units), below / 2, above / 2)

    owners = np.repeat(rows, count)
    held = np.eye(len(result._parameters.names), dtype=bool)[tried].repeat(len(_SHIFTS), 0)
    held = np.tile(held, (len(rows), 1))
    shifts = held * (moves[..., None] * _SHIFTS).reshape(-1, 1)
    options = SolveOptions(LEAST_SQUARES, max_steps=_MOST_STEPS, held=held | sample.pinned[owners])

    def misfit(y: np.ndarray, starts: np.ndarray) -> np.ndarray:
        executor = sample._own_data(owners, y.repeat(count, 0))
        local = Local(executor, executor.problem.parameters, options)
        ends = local.fit(np.arange(len(owners)), starts.repeat(count, 0) + shifts)
        return ends.norm.reshape(len(rows), len(tried), -1)

    own = misfit(sample.fitted[rows], result._values[rows])
    sizes = np.linalg.norm(sample.fitted[rows] / take(sample.sd, rows), axis=1)
    real = own > _ROUNDING * sizes[:, None, None]
    return (real & (misfit(curves, starts) < _NEGLIGIBLE * own)).all(-1)
