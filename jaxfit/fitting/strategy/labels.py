"""Choosing among equivalent answers, for fits that no search has put in order, and across rows."""

import functools
from typing import Any

import numpy as np

from jaxfit.fitting.estimates import Estimates, Origin
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.conventions import Conventions
from jaxfit.fitting.search.table import SearchTable
from jaxfit.fitting.strategy.compare import Comparison
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.fitting.strategy.local import Local
from jaxfit.fitting.strategy.sampling import fit_from

_SAMPLE = 16  # rows
_EQUAL = 1e-3  # in χ²


def follow_the_start(
    executor: Executor, options: SolveOptions, found: Estimates, findings: Findings
) -> None:
    """Relabel the fits that changed a sign or an order on their way, or turned an angle too far."""
    curve, _, parameters = executor.problem
    anatomy, start = Anatomy.of(executor.problem), parameters.start
    ends = found.x if len(anatomy.free) == start.shape[1] else parameters.with_free(start, found.x)
    changes: dict[Any, np.ndarray] = {}
    for i in np.flatnonzero(anatomy.signed).tolist():
        if (flipped := ends[:, i] * np.sign(start[:, i]) < 0).any():
            changes[i] = flipped
    for i in anatomy.angles:
        changes["turn", i] = abs(ends[:, i] - start[:, i]) > anatomy.turns[i] / 2
    for i, j in (exchange.key for exchange in anatomy.exchanges):
        now, then = ends[:, [i, j]], start[:, [i, j]]
        changes[i, j] = abs(now[:, ::-1] - then).sum(1) < abs(now - then).sum(1) * (1 - 1e-9)
    if not changes:
        return
    # A change that the model has no symmetry to undo is not worth a look in every later fit.
    lasting = _lasting_changes(
        curve.program, parameters.free, parameters.bounds is None or parameters.bounds[0].tobytes()
    )
    local = found.converged & ((found.origin == Origin.GIVEN) | (found.origin == Origin.MOVED))
    changes = {
        kind: rows & local for kind, rows in changes.items() if kind not in lasting and rows.any()
    }
    if changes and (rows := np.flatnonzero(np.any([*changes.values()], 0))).size:
        relabelled = np.zeros(len(found), bool)
        relabelled[rows] = _relabel(executor, options, found, rows, findings)
        lasting.update(
            kind for kind, rows in changes.items() if rows.any() and not (rows & relabelled).any()
        )


def make_rows_agree(
    executor: Executor, options: SolveOptions, found: Estimates, findings: Findings
) -> None:
    """Give searched rows the labels of a typical one, under any symmetry that the model has.

    A fit that starts from the typical row ends at the equivalent answer that is nearest to it.
    """
    parameters = executor.problem.parameters
    rows = np.flatnonzero(found.converged & np.isfinite(found.unit_stderr).all(1))
    if len(rows) < 2 or not Anatomy.of(executor.problem).parts:
        return
    x, free = found.x[rows], list(parameters.free)
    some = x[:: -(-len(x) // 256)]
    centre = np.median(some, 0)
    unit = np.median(abs(some - centre), 0) + 1e-9 * abs(some).max(0) + 1e-300
    if findings.typical is None:
        central = np.log1p(abs(some - centre) / unit).sum(1).argmin()
        findings.typical = parameters.with_free(parameters.start[:1], some[[central]])[0]
    typical = findings.typical[free]

    def distance(x: np.ndarray) -> np.ndarray:
        return np.log1p(abs(x - typical) / unit).sum(1)

    farthest = rows[np.argsort(-distance(x))]
    sample = farthest[np.unique(np.geomspace(1, len(rows), _SAMPLE).astype(int) - 1)]
    quick = options._replace(max_steps=min(options.max_steps, 40))
    for chosen in sample, np.setdiff1d(rows, sample):
        starts = parameters.with_free(
            parameters.starts(chosen), typical[None].repeat(len(chosen), 0)
        )
        new, own = Local(executor, parameters, quick).rough(chosen, starts), found[chosen]
        errors = own.unit_stderr * own.noise[:, None]
        twin = new.converged & (
            abs(Comparison.of(executor, options, chosen).rise(new, own)) < _EQUAL
        )
        twin &= (abs(new.x - own.x) > errors).any(1) & (distance(new.x) < distance(own.x))
        if not twin.any():
            return
        new.origin = own.origin
        found.replace(chosen, new, twin)
        if _relabel(executor, options, found, chosen[twin], findings).all():
            return  # the conventions know this symmetry, and have had the last word


def _relabel(
    executor: Executor,
    options: SolveOptions,
    found: Estimates,
    rows: np.ndarray,
    findings: Findings,
) -> np.ndarray:
    """Apply the conventions to `rows`, and say which were changed."""
    parameters, own = executor.problem.parameters, found[rows]
    before = parameters.with_free(parameters.starts(rows), own.x)
    after = before.copy()
    for chunk, table, _ in SearchTable.over(executor, rows):
        with np.errstate(all="ignore"):
            conventions = Conventions(table, np.arange(len(chunk)), before[chunk])
            after[chunk] = conventions.apply()
        findings.exchangeable |= conventions.exchangeable
    if (changed := (after != before).any(1)).any():
        new = fit_from(executor, options, rows[changed], after[changed])
        new.origin, new.beaten = own.origin[changed], own.beaten[changed]
        no_worse = new.converged & (
            Comparison.of(executor, options, rows[changed]).rise(new, own[changed]) < _EQUAL
        )
        found.replace(rows[changed], new, no_worse)
    return changed


@functools.lru_cache(maxsize=256)
def _lasting_changes(*model: Any) -> set[Any]:
    return set()
