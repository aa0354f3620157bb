"""The steps of every fit, on any executor: find a start, solve, and rescue what failed."""

import numpy as np

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.fitting.estimates import Estimates, Origin
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.search.starts import find_starts
from jaxfit.fitting.strategy.sampling import fit_from
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status


def solve(executor: Executor, options: SolveOptions) -> Estimates:
    """The estimates of every fit of the executor's problem."""
    parameters, rows = executor.problem.parameters, np.arange(executor.problem.fit_count)
    searched = _must_be_searched(executor) if parameters.missing and rows.size else ()
    if searched:
        found = _from_search(executor, options, rows, searched)
    else:
        found = fit_from(executor, options, rows, _given_starts(executor, rows))
    if searched != parameters.free and not found.uneventful:
        _rescue(executor, options, found)
    found.points, found.constant = executor.likelihood_terms()
    return found


def _must_be_searched(executor: Executor) -> tuple[int, ...]:
    """The missing starts, unless all of them enter linearly, so that the first step finds them."""
    curve, _, parameters = executor.problem
    linear = affine_inputs(curve.program, parameters.free)
    return () if linear.issuperset(parameters.missing) else parameters.missing


def _given_starts(executor: Executor, rows: np.ndarray) -> np.ndarray:
    """The user's starts. A missing linear one is zero, if the model may be."""
    _, data, parameters = executor.problem
    starts = parameters.starts(rows)
    if parameters.missing and data.noise.support[0] < 0:
        starts = starts.copy()
        starts[:, parameters.missing] = 0
        starts = starts.clip(*parameters.limits(rows))
    return starts


def _from_search(
    executor: Executor, options: SolveOptions, rows: np.ndarray, missing: tuple[int, ...]
) -> Estimates:
    (first, *others), reached = find_starts(executor, rows, missing)
    found = fit_from(executor, options, rows, first)
    found.steps += np.nan_to_num(reached.steps)
    found.origin = Origin.SEARCH
    for starts in others:
        _retry(executor, options, found, rows, starts, found.unfinished, Origin.SEARCH)
    return found


def _rescue(executor: Executor, options: SolveOptions, found: Estimates) -> None:
    """Search over all parameters for the fits that failed, or that needed a start nobody chose."""
    wanted = _is_doubtful(found) & (found.status != Status.SIGNAL_REJECTED)
    if options.max_steps < LevenbergMarquardt.max_steps:  # the caller wants it to stop there
        wanted &= found.status != Status.MAX_STEPS
    if not (rows := np.flatnonzero(wanted)).size:
        return
    guesses, reached = find_starts(executor, rows, executor.problem.parameters.free)
    promising = np.isfinite(reached.norm)
    if not options.noise.reweights and options.noise.smooth and len(found) > 1:
        # The search minimised the same loss. Where it did no better, a fit would only fail slowly.
        promising &= reached.converged & ~(reached.norm > found.norm[rows] * (1 + 1e-3))
    for starts in guesses:
        wanted = promising & _is_doubtful(found[rows])
        _retry(executor, options, found, rows, starts, wanted, Origin.RESCUE)


def _retry(
    executor: Executor,
    options: SolveOptions,
    found: Estimates,
    rows: np.ndarray,
    starts: np.ndarray,
    wanted: np.ndarray,
    origin: Origin,
) -> None:
    """Fit the `wanted` ones of `rows` from `starts`, and keep what is better."""
    if not (rows := rows[wanted]).size:
        return
    retried = fit_from(executor, options, rows, starts[wanted])
    retried.origin = origin
    # Of two failures from the search's own starts, the one that got under way says more.
    unstarted = (found.status[rows] == Status.NOT_FINITE) & (origin == Origin.SEARCH)
    found.keep_better(rows, retried, 1e-6 if options.noise.is_likelihood else None, unstarted)


def _is_doubtful(found: Estimates) -> np.ndarray:
    return found.unfinished | (found.origin == Origin.MOVED)
