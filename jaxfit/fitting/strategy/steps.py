"""The steps of every fit, on any executor."""

from typing import Literal

import numpy as np

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.fitting.estimates import Estimates, Origin, columns
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.starts import find_starts
from jaxfit.fitting.strategy.absence import leave_out_absent_parts
from jaxfit.fitting.strategy.compare import searches_alike
from jaxfit.fitting.strategy.doubt import needs_search, reconsider
from jaxfit.fitting.strategy.empty import are_empty, suits_triage
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.fitting.strategy.labels import follow_the_start, make_rows_agree
from jaxfit.fitting.strategy.sampling import fit_from
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status

SearchMode = bool | Literal["auto"]
_SURE_TO_NEED_REVIEW = 4096  # fits, among which chance always leaves some in doubt


def estimate(
    executor: Executor, options: SolveOptions, search: SearchMode, findings: Findings
) -> Estimates:
    """The checked and labelled estimates of every fit of the executor's problem."""
    parameters = executor.problem.parameters
    if search == "auto" and suits_triage(executor.problem):
        options = options._replace(triage=True)
    found = _first_fit(executor, options, findings)
    if search is True or _needs_review(executor, options, found):
        if search is not False:
            _rescue(executor, options, found, findings)
            reconsider(executor, options, found, findings, always=search is True)
            leave_out_absent_parts(executor, options, found)
        if parameters.missing != parameters.free:
            follow_the_start(executor, options, found, findings)
        else:
            make_rows_agree(executor, options, found, findings)
    found.points, constant = executor.likelihood_terms()
    found.constant = found.constant + constant if options.noise.is_tuned else constant
    return found


def solve(executor: Executor, options: SolveOptions) -> Estimates:
    """Only the first steps, for fits that are themselves a step of a global fit."""
    found = _first_fit(executor, options, Findings())
    _rescue(executor, options, found, Findings())
    return found


def _first_fit(executor: Executor, options: SolveOptions, findings: Findings) -> Estimates:
    """From the given starts, after a search for any that are missing."""
    rows = np.arange(executor.problem.fit_count)
    if rows.size and (missing := unknown_starts(executor.problem)):
        return _from_search(executor, options, rows, missing, findings)
    return fit_from(executor, options, rows, _given_starts(executor, rows))


def _needs_review(executor: Executor, options: SolveOptions, found: Estimates) -> bool:
    """False if every fit converged near its given start, and left only noise."""
    if len(found) > _SURE_TO_NEED_REVIEW:
        return True
    glance, problem = found.glance(), executor.problem
    needs = Anatomy.of(problem).moved_far(columns(problem.parameters.start), glance.x)
    needs = needs | (glance.status != 0) | (glance.origin != 0)
    needs = needs | needs_search(executor, options, found, glance.scores)
    return needs if isinstance(needs, bool) else bool(needs.any())


def unknown_starts(problem: Problem) -> tuple[int, ...]:
    """The missing starts, unless all of them enter linearly, so that the first step finds them."""
    missing, free = problem.parameters.missing, problem.parameters.free
    return missing and (() if affine_inputs(problem.curve.program, free) >= {*missing} else missing)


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
    executor: Executor,
    options: SolveOptions,
    rows: np.ndarray,
    missing: tuple[int, ...],
    findings: Findings,
) -> Estimates:
    (first, *others), reached = find_starts(
        executor, rows, missing, findings.exchangeable, options.triage
    )
    found = fit_from(executor, options, rows, first)
    found.steps += np.nan_to_num(reached.steps)
    found.origin = Origin.SEARCH
    for starts in others:
        _retry(executor, options, found, rows, starts, found.unfinished, Origin.SEARCH)
    return found


def _rescue(
    executor: Executor, options: SolveOptions, found: Estimates, findings: Findings
) -> None:
    """Search over all parameters for the fits that failed, or that needed a start nobody chose."""
    wanted = _is_doubtful(found) & (found.status != Status.SIGNAL_REJECTED)
    if options.max_steps < LevenbergMarquardt.max_steps:  # the caller wants it to stop there
        wanted &= found.status != Status.MAX_STEPS
    searched = unknown_starts(executor.problem) == executor.problem.parameters.free
    if searched or not (rows := np.flatnonzero(wanted)).size:
        return
    guesses, reached = find_starts(
        executor, rows, executor.problem.parameters.free, findings.exchangeable, options.triage
    )
    promising, empty = np.isfinite(reached.norm), found.status[rows] == Status.NO_SIGNAL
    if searches_alike(executor, options):  # where it did no better, a fit would only fail slowly
        promising &= reached.converged & ~(reached.norm > found.norm[rows] * (1 + 1e-3))
    if empty.any():  # they have had no careful attempt, which a real feature deserves
        real = ~are_empty(executor, rows[empty], guesses[0][empty])
        promising[empty] = promising[empty] & reached.converged[empty] | real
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
    disproved = (found.status[rows] == Status.NO_SIGNAL) & retried.worth_retrying
    disproved &= retried.norm < found.norm[rows]
    margin = 1e-6 if options.noise.comparable else None
    found.keep_better(rows, retried, margin, unstarted | disproved)


def _is_doubtful(found: Estimates) -> np.ndarray:
    return found.unfinished | (found.origin == Origin.MOVED)
