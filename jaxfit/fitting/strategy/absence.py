"""Parts of a model of which the data show no sign.

Such a part wanders off, or takes a share of its neighbour, so it is left out of the fit.
"""

import numpy as np

from jaxfit.fitting.checks import FAR_LOWER
from jaxfit.fitting.chunks import take
from jaxfit.fitting.estimates import Estimates, Origin
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.strategy.compare import Comparison, misfit
from jaxfit.fitting.strategy.local import Local
from jaxfit.status import Status

_MOST_STEPS = 100
_IN_PLACE = 9  # the fall of χ² that noise seldom gives a part that cannot choose its position


def leave_out_absent_parts(executor: Executor, options: SolveOptions, found: Estimates) -> None:
    """Where a start failed or a part strayed, take a fit with fewer parts that does as well."""
    anatomy, parameters = Anatomy.of(executor.problem), executor.problem.parameters
    if len(anatomy.parts) < 2 or not anatomy.removable:
        return
    every = np.arange(len(found))
    troubled = found.worth_retrying | np.isin(found.origin, [Origin.RESCUE, Origin.MOVED])
    if options.max_steps < _MOST_STEPS:  # the caller wants it to stop there
        troubled &= found.status != Status.MAX_STEPS
    if (strayed := _has_strayed(anatomy, parameters, every, found)).any():
        amplitudes = [
            anatomy.free.index(i) for part in anatomy.removable for i in part if i in anatomy.linear
        ]
        errors = found.unit_stderr[:, amplitudes] * found.noise[:, None]
        troubled = troubled | strayed & ~(found.x[:, amplitudes] ** 2 > FAR_LOWER * errors**2).all(
            1
        )
    if not (rows := np.flatnonzero(troubled & np.isfinite(found.x).all(1))).size:
        return
    starts, options = (
        parameters.starts(rows),
        options._replace(max_steps=min(options.max_steps, _MOST_STEPS)),
    )
    ends = parameters.with_free(starts, found.x[rows])
    missing = np.isin(np.arange(starts.shape[1]), parameters.missing)
    _eliminate(executor, options, found, rows, np.where(missing, ends, starts))
    if (again := found.unfinished[rows]).any() and not missing.all():
        _eliminate(executor, options, found, rows[again], ends[again])


def absent_parameters(anatomy: Anatomy, found: Estimates) -> np.ndarray:
    """Shape (fits, independent parameters): those of the parts that were left out."""
    absent = np.zeros((len(found), len(anatomy.roles)), bool)
    for part in anatomy.removable:
        places = [anatomy.free.index(i) for i in part if i in anatomy.linear]
        gone = (found.x[:, places] == 0) & np.isinf(found.unit_stderr[:, places])
        absent[:, part] = gone.all(1)[:, None]
    return absent


def _eliminate(
    executor: Executor,
    options: SolveOptions,
    found: Estimates,
    rows: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Leave out whichever part is missed least, and then another, until the fit is sound."""
    anatomy, parameters = Anatomy.of(executor.problem), executor.problem.parameters
    size, low, high = len(parameters.names), *parameters.limits(np.arange(len(found)))
    masks = np.array([np.isin(np.arange(size), part) for part in anatomy.removable])
    linear, located = (
        np.isin(np.arange(size), anatomy.linear),
        [r.is_location or r.is_frequency for r in anatomy.roles],
    )
    allowances = np.where((masks & located).any(1), FAR_LOWER, _IN_PLACE)
    held, allowed = np.zeros((len(found), size), bool), np.zeros(len(found))
    for _ in range(min(len(masks), len(anatomy.parts) - 1)):
        sizes = np.full((len(rows), len(masks)), np.inf)
        for number, mask in enumerate(masks):
            possible = ((low[rows] <= 0) & (high[rows] >= 0))[:, mask & linear].all(1)
            if (some := np.flatnonzero(possible & ~held[rows][:, mask].any(1))).size:
                zeroed = np.where((held[rows[some]] | mask) & linear, 0, starts[some])
                local = Local(executor, parameters, options._replace(held=held | mask))
                new = local.rough(rows[some], zeroed)
                # Where either of two parts could explain the data, the one that starts there stays.
                strayed = _has_strayed(anatomy, parameters, rows[some], new)
                sizes[some, number] = misfit(options.noise, new) * (1 + 0.01 * strayed)
        sizes[np.isnan(sizes)] = np.inf
        chosen = sizes.argmin(1)
        held[rows] |= masks[chosen]
        allowed[rows] += allowances[chosen]
        comparison = Comparison.of(executor, options, rows)
        gap = comparison.between(sizes.min(1), misfit(options.noise, found[rows]))
        rows, starts = rows[gap < allowed[rows]], starts[gap < allowed[rows]]
        if not rows.size:
            break
        local = Local(executor, parameters, options._replace(held=held))
        best = local.rough(rows, np.where(held[rows] & linear, 0, starts))
        absent = held[rows][:, parameters.free]
        sound = best.converged & ~(np.isinf(best.unit_stderr) & ~absent).any(1)
        sound &= ~_has_strayed(anatomy, parameters, rows, best)
        best.unit_stderr[absent] = np.inf
        best.origin = np.where(found.origin[rows] == Origin.SEARCH, Origin.SEARCH, Origin.GIVEN)
        found.replace(rows, best, sound)
        rows, starts = rows[~sound], starts[~sound]


def _has_strayed(
    anatomy: Anatomy, parameters: ParameterMap, rows: np.ndarray, found: Estimates
) -> np.ndarray:
    """Whether some part has ended nearer to another's given position than to its own."""
    strayed, start = np.zeros(len(rows), bool), take(parameters.start, rows)
    for first, _, key in anatomy.exchanges:
        if (
            len(first) > 1
            and anatomy.roles[key[0]].is_location
            and not {*key} & {*parameters.missing}
        ):
            for i, j in key, key[::-1]:
                end = found.x[:, anatomy.free.index(i)]
                strayed |= abs(end - start[:, j]) < abs(end - start[:, i])
    return strayed
