"""Searching for a better minimum where a fit converged, but its residuals are not noise.

A search costs tens of fits, and precise data nearly always show some structure. So a fit that
misses only slightly is searched only until a search has shown that the model can do no better.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.backend.devices import on_all_cores
from jaxfit.fitting.checks import FAR_LOWER, LIMITS, Scores
from jaxfit.fitting.estimates import Estimates, Glance, Origin
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.search import FEW_ROWS
from jaxfit.fitting.search.starts import find_starts
from jaxfit.fitting.search.table import SearchTable
from jaxfit.fitting.strategy.compare import Comparison, searches_alike
from jaxfit.fitting.strategy.empty import are_empty
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.fitting.strategy.sampling import fit_from

# With fewer points to spare than this, structure is hard to see, so a poor fit is itself a doubt.
_FEW_POINTS, _LEAST_EXPLAINED = 30, 0.8
_BLOCK = 1 << 16  # fits, whose scores stay in the cache
_PLAIN = 5  # a score for structure
_SLIGHT, _SAMPLE = 0.5, 4  # a severity; rows


@dataclass
class _Experience:
    excused: float = 0  # the severity up to which searches of this model have found nothing


def _is_suspect(scores: Scores, spare: Any, options: SolveOptions) -> Any:
    """Whether a fit with so many points to `spare` gives reason to look for a better minimum."""
    suspect = (scores.structure > LIMITS["structure"]) | _explains_little(scores.explained, spare)
    return suspect | (scores.scatter > LIMITS["scatter"]) if options.noise.known_scale else suspect


def needs_search(
    executor: Executor, options: SolveOptions, found: Estimates, scores: Scores
) -> Any:
    """Whether each fit is suspect, and no earlier search has excused so slight a misfit.

    Only the `scores` of `found` are read for every fit. A plain False means that none is suspect.
    """
    problem = executor.problem
    points, free = executor.likelihood_terms()[0], len(problem.parameters.free)

    def judge(first: int) -> np.ndarray:
        block = slice(first, first + _BLOCK)
        part = Scores._make(None if score is None else score[block] for score in scores)
        return _is_suspect(part, np.broadcast_to(points, len(found))[block] - free, options)

    if len(found) > _BLOCK:
        suspect = np.concatenate(on_all_cores(judge, range(0, len(found), _BLOCK)))
    else:
        suspect = _is_suspect(scores, points - free, options)
    if suspect is False or not (some := np.flatnonzero(suspect)).size:
        return False
    suspect = np.atleast_1d(suspect)
    suspect[some] = _severity(problem, found[some].glance()) > _experience_of(problem).excused
    return suspect


def _explains_little(explained: Any, spare: Any) -> Any:
    poor = (explained < _LEAST_EXPLAINED) & (spare < _FEW_POINTS)
    return poor | (explained * (spare + FAR_LOWER) < FAR_LOWER)


def reconsider(
    executor: Executor, options: SolveOptions, found: Estimates, findings: Findings, always: bool
) -> None:
    """Search where a converged fit is in doubt, or `always`, and take what is clearly better."""
    scores = Scores(found.structure, None, found.scatter, found.explained)
    suspect = needs_search(executor, options, found, scores)
    anatomy, parameters = Anatomy.of(executor.problem), executor.problem.parameters
    # A row of a large batch got a lighter search than it would have had alone.
    searched = (found.origin == Origin.RESCUE) | (parameters.missing == parameters.free)
    if options.noise.resists_outliers and anatomy.linear != parameters.free:
        # The fit may be of a run of outliers, which only the robust loss can tell from a peak.
        patterned = np.flatnonzero(searched & (found.unfinished | (found.structure > _PLAIN)))
        _search(executor, options, found, patterned, findings, runs=True)
    rows = np.flatnonzero(
        (suspect | always) & found.converged & ~(searched & (len(found) <= FEW_ROWS))
    )
    if options.triage and (again := rows[searched[rows]]).size:
        ends = parameters.with_free(parameters.starts(again), found.x[again])
        rows = np.setdiff1d(rows, again[are_empty(executor, again, ends)])
    if not rows.size or anatomy.linear == parameters.free:
        return
    if always:
        _search(executor, options, found, rows, findings, always)
        return
    severity = np.atleast_1d(_severity(executor.problem, found[rows].glance()))
    doubtful = _is_doubtful(
        Comparison.of(executor, options, rows), found[rows], severity, len(found)
    )
    experience = _experience_of(executor.problem)
    order = np.argsort(severity)
    order = order[doubtful[order]]
    rows, severity = rows[order], severity[order]
    slight = np.count_nonzero(severity <= _SLIGHT)
    tried = np.ones(len(rows), bool)
    tried[:slight] = np.isin(np.arange(slight), np.linspace(slight - 1, 0, _SAMPLE).astype(int))
    fruitful = _search(executor, options, found, rows[tried], findings)
    least = severity[tried][fruitful].min(initial=np.inf)
    if (barren := severity[tried & (severity < min(least, _SLIGHT))]).size:
        experience.excused = min(2 * barren.max(), (barren.max() + least) / 2, _SLIGHT)
    _search(executor, options, found, rows[~tried & (severity > experience.excused)], findings)


def _experience_of(problem: Problem) -> _Experience:
    curve, _, parameters = problem
    return _experience(curve.program, curve.opaque and curve.codes, parameters.free)


@functools.lru_cache(maxsize=256)
def _experience(*model: Any) -> _Experience:
    return _Experience()


@np.errstate(all="ignore")
def _severity(problem: Problem, found: Glance) -> Any:
    """The norm of the residuals, over that of the curve's variation or of its weakest feature."""
    severity = np.sqrt(np.divide(1, found.scores.explained) - 1)
    for places in Anatomy.of(problem).features:
        weakness = (np.divide(found.unit_stderr[k], abs(found.x[k])) for k in places)
        severity = np.fmax(severity, found.norm * functools.reduce(np.fmin, weakness))
    return np.fmin(severity, np.inf)  # which replaces a NaN


def _is_doubtful(
    comparison: Comparison, found: Estimates, severity: np.ndarray, among: int
) -> np.ndarray:
    """Which of these suspect fits, `among` so many, have more against them than chance gives."""
    score = np.fmax(found.structure, found.scatter if comparison.noise.known_scale else 0)
    # A grave misfit is seldom chance, and neither is one that most rows show.
    chance = np.where(severity > 1, 0, math.log(among / len(found)) * 2 + math.log(among) / 2)
    unexplained = _explains_little(found.explained, comparison.spare)
    return unexplained | (score > np.sqrt(LIMITS["structure"] ** 2 + chance))


def _search(
    executor: Executor,
    options: SolveOptions,
    found: Estimates,
    rows: np.ndarray,
    findings: Findings,
    always: bool = False,
    runs: bool = False,
) -> np.ndarray:
    """Search `rows`, and say which have a far lower minimum. `always` takes any that is lower."""
    if not rows.size:
        return np.zeros(0, bool)
    parameters, own = executor.problem.parameters, found[rows]
    (starts, *others), reached = find_starts(
        executor, rows, parameters.free, findings.exchangeable, options.triage, runs
    )
    chosen = (own.origin != Origin.RESCUE) & (parameters.missing != parameters.free)
    new, hopeful = found[rows], np.ones(len(rows), bool)
    if searches_alike(executor, options) and not always:
        # A row of pure noise has many minima, each slow to reach and none far lower than another.
        promise = Comparison.of(executor, options, rows).between(own.norm, reached.norm)
        hopeful = ~(chosen & (promise < FAR_LOWER / 2))
    if options.triage and (adrift := np.flatnonzero(hopeful & ~reached.converged)).size:
        hopeful[adrift] = ~are_empty(executor, rows[adrift], starts[adrift])
    new.steps = 0
    if hopeful.any():
        new[hopeful] = fit_from(executor, options, rows[hopeful], starts[hopeful])
    for starts in others:
        if (again := np.flatnonzero(new.unfinished)).size:
            new.keep_better(again, fit_from(executor, options, rows[again], starts[again]), None)
    gain = np.where(new.converged, Comparison.of(executor, options, rows).rise(own, new), 0)
    gain[new.converged & own.unfinished] = np.inf
    far_lower = gain > FAR_LOWER
    taken = np.where(chosen & (not always), far_lower, gain > 1e-3)
    contested = taken & chosen & (new.structure > LIMITS["structure"]) & (not always)
    if contested.any():
        taken[contested] = ~_deserves_to_stay(
            executor, rows[contested], own[contested], new[contested]
        )
    new.origin = np.where(chosen, Origin.BETTER, own.origin)
    found.replace(rows, new, taken)
    if (beaten := far_lower & ~taken).any():
        found.beaten[rows[beaten]] = True
        if findings.lower is None:
            findings.lower = parameters.with_free(starts, new.x)[beaten][0]
    return far_lower


@np.errstate(all="ignore")
def _deserves_to_stay(
    executor: Executor, rows: np.ndarray, own: Estimates, rival: Estimates
) -> np.ndarray:
    """Whether each fit explains half as much as its `rival`, or is a real feature at its start."""
    parameters, stays = executor.problem.parameters, own.explained > rival.explained / 2
    for chunk, table, _ in SearchTable.over(executor, rows):
        each, start = np.arange(len(chunk)), parameters.starts(rows[chunk])
        fitted = parameters.with_free(start, own.x[chunk])
        start = np.where(np.isin(np.arange(start.shape[1]), parameters.missing), fitted, start)
        drawn, curve = (
            table.centred(table.curve(each, values), each) for values in (start, fitted)
        )
        # Differences between neighbours show the noise, whatever the fit has left unexplained.
        steps = abs(np.diff(table.in_order(table.residuals(each, fitted), each)))
        noise = np.ma.median(np.ma.masked_equal(steps, 0), 1).filled(0) / 0.954
        size, likeness = np.linalg.norm(curve, axis=1), np.sum(drawn * curve, 1)
        likeness /= size * np.linalg.norm(drawn, axis=1)
        stays[chunk] |= (likeness > 0.3) & (size**2 > FAR_LOWER * noise**2)
    return stays
