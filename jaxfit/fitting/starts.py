"""When to search: for the starts that are missing, and again to rescue a fit that failed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.fitting.batch import Batch
from jaxfit.fitting.estimate import estimate
from jaxfit.fitting.kernel import NOISE, NORM, ORIGIN, STATUS, STEPS, Origin, Pass, Vectors
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.fitting.search import Search
from jaxfit.fitting.table import Table
from jaxfit.losses import ROBUST
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status

_CHUNK_POINTS = 1 << 20


class Task(NamedTuple):
    """Fits, numbered from zero, whose starts may have to be found."""

    curve: Curve
    parameters: Parameters
    fits: int
    length: int
    # Some rows as a table, and which of them are valid.
    tabulate: Callable[[np.ndarray], tuple[Table, np.ndarray]]
    # The summaries of some rows, from the given starts.
    solve: Callable[[np.ndarray, np.ndarray], np.ndarray]


def solve_batch(fits: Batch, careful: Pass) -> np.ndarray:
    """The summary of every fit of a batch."""
    curve, parameters, count = fits.curve, fits.parameters, len(fits.points)

    def tabulate(rows: np.ndarray) -> tuple[Table, np.ndarray]:
        twice = np.resize(rows, max(2, len(rows)))  # one row would pass for data that all share
        data, valid = fits.read(twice, len(twice))
        table = Table(curve, parameters.rows(twice), jax.tree.map(np.asarray, data))
        return table, valid[: len(rows)]

    def solve(rows: np.ndarray, start: np.ndarray) -> np.ndarray:
        chosen = fits if len(rows) == count else _Chosen(fits, rows)
        restarted = (parameters if chosen is fits else parameters.rows(rows))._replace(start=start)
        return estimate(chosen, restarted, np.arange(len(rows)), careful)

    return from_any_start(Task(curve, parameters, count, fits.length, tabulate, solve), careful)


class _Chosen(NamedTuple):
    """`Fits` for some rows of a batch, numbered from zero."""

    fits: Batch
    rows: np.ndarray

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self.fits.run(how, self.rows[rows], starts)

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self.fits.measure(how, self.rows[rows], starts)


def from_any_start(task: Task, careful: Pass) -> np.ndarray:
    """The summary of every fit."""
    parameters, rows = task.parameters, np.arange(task.fits)
    missing, start = parameters.missing or (), parameters.start
    linear = affine_inputs(task.curve.program, parameters.free) if missing else frozenset()
    if linear.issuperset(missing) or not task.fits:
        if missing and careful.loss != "poisson":  # from zero, the first step solves for them
            start = start.copy()
            start[:, missing] = 0
            start = _clipped(start, parameters, rows)
        summary, missing = task.solve(rows, start), ()
    else:
        summary = _searched(task, rows, missing, careful, None)

    eventful = np.count_nonzero(summary[:, STATUS]) or np.count_nonzero(summary[:, ORIGIN])
    if eventful and missing != parameters.free:
        doubtful = _is_doubtful(summary) & (summary[:, STATUS] != Status.SIGNAL_REJECTED)
        if careful.max_steps < LevenbergMarquardt.max_steps:  # the caller wants it to stop there
            doubtful &= summary[:, STATUS] != Status.MAX_STEPS
        if (failed := np.flatnonzero(doubtful)).size:
            summary = np.array(summary)
            summary[failed] = _searched(task, failed, parameters.free, careful, summary[failed])
    return summary


def _is_doubtful(summary: np.ndarray) -> np.ndarray:
    """The fits that failed on good data, or converged only from a start that nobody chose."""
    failed = ~np.isin(summary[:, STATUS], [Status.CONVERGED, Status.BAD_DATA])
    return failed | (summary[:, ORIGIN] == Origin.MOVED)


def _searched(
    task: Task, rows: np.ndarray, missing: tuple[int, ...], careful: Pass, failed: Any
) -> np.ndarray:
    """Fit `rows` from the search's starts. A `failed` fit yields only to a success no worse."""
    starts, reached = _search(task, rows, missing, careful)
    summary = failed
    if failed is None:
        summary, starts = np.array(task.solve(rows, starts[0])), starts[1:]
        summary[:, STEPS] += np.nan_to_num(reached[:, STEPS])
        summary[:, ORIGIN] = Origin.SEARCH
    for start in starts:
        trying = _is_doubtful(summary)
        if failed is not None:
            trying &= np.isfinite(reached[:, NORM])
        if careful.loss == "l2" and task.fits > 1:  # most would only fail again, and slowly
            trying &= reached[:, STATUS] == Status.CONVERGED
            trying &= ~(reached[:, NORM] > summary[:, NORM] * (1 + 1e-3))
        if (chosen := np.flatnonzero(trying)).size:
            old, new = summary[chosen], np.array(task.solve(rows[chosen], start[chosen]))
            margin = np.where(old[:, STATUS] == Status.CONVERGED, -1e-6, 1e-6)
            worse = new[:, NORM] > old[:, NORM] * (1 + margin)
            worse &= careful.loss in ("l2", "poisson")
            kept = (new[:, STATUS] == Status.CONVERGED) & ~worse
            # Of two failures from our own starts, the one that got under way says more.
            kept |= (old[:, STATUS] == Status.NOT_FINITE) & (failed is None)
            new[:, STEPS] += np.nan_to_num(old[:, STEPS])
            new[:, ORIGIN] = Origin.SEARCH if failed is None else Origin.RESCUE
            summary[chosen[kept]] = new[kept]
    return summary


def _search(
    task: Task, rows: np.ndarray, missing: tuple[int, ...], careful: Pass
) -> tuple[list[np.ndarray], np.ndarray]:
    """Starts to try in turn, and the summary of the least-squares solve that found them."""
    found, size = [], max(1, _CHUNK_POINTS // task.length)
    for chunk in np.array_split(rows, -(-len(rows) // size)):
        table, valid = task.tabulate(chunk)
        if careful.loss in ROBUST or careful.loss == "l1":
            table.remove_spikes()
        with np.errstate(all="ignore"):
            search = Search(table, len(chunk), missing)
            search.run(np.flatnonzero(valid))
        found.append((search.values, search.summary))
    values, reached = map(np.concatenate, zip(*found, strict=True))
    starts = [values]
    if careful.loss == "poisson":  # least squares can leave a rate that is not positive
        free, linear = task.parameters.free, list(search.linear)
        errors = np.zeros_like(values)
        errors[:, free] = Vectors.of(reached, len(free)).unit_stderr * reached[:, NOISE, None]
        lifted = values.copy()
        lifted[:, linear] = abs(values[:, linear]) + np.nan_to_num(
            errors[:, linear], nan=0.1, posinf=0.1
        )
        starts.append(lifted)
    return [_clipped(start, task.parameters, rows) for start in starts], reached


def _clipped(start: np.ndarray, parameters: Parameters, rows: np.ndarray) -> np.ndarray:
    if parameters.bounds is None:
        return start
    return np.clip(start, *take(parameters.bounds, rows).swapaxes(0, 1))
