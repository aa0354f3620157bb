"""The rows of a batch that hold only noise, as the background of an image does.

Noise has many minima, each slow to reach and none far lower than another. So a row whose first
attempt fails, and shows neither a curve nor a pattern, gets a short search and no other retry.
"""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.options import Executor
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.search.emptiness import is_empty
from jaxfit.fitting.search.search import FEW_ROWS
from jaxfit.fitting.search.table import SearchTable
from jaxfit.status import Status


def suits_triage(problem: Problem) -> bool:
    """Whether a batch is large, has a shape that noise leaves loose, and has plain noise."""
    if problem.fit_count <= FEW_ROWS:
        return False
    noise = problem.data.noise
    plain = noise.pointwise and noise.independent and not (noise.is_tuned or noise.unmeasured)
    anatomy = Anatomy.of(problem)
    shapes = [anatomy.roles[i] for i in anatomy.free if i not in anatomy.linear]
    # A chirp or a chord that one round has missed looks like noise, however strong it is.
    rates = sum(role.periodic and not (role.is_phase or role.is_location) for role in shapes)
    return plain and bool(shapes) and rates < 2


def mark_empty(executor: Executor, found: Estimates, rows: np.ndarray, starts: np.ndarray) -> None:
    """Give the status `NO_SIGNAL` to the failed attempts in `found` whose rows are empty."""
    if (failed := np.flatnonzero(found.unfinished & np.isfinite(found.norm))).size:
        ends = executor.problem.parameters.with_free(starts[failed], found.x[failed])
        found.status[failed[are_empty(executor, rows[failed], ends)]] = Status.NO_SIGNAL


def are_empty(executor: Executor, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`is_empty` for each of `rows`, given the `values` at which its fit ended."""
    empty = np.zeros(len(rows), bool)
    for chunk, table, _ in SearchTable.over(executor, rows):
        if table.reduced:  # means over bins are chosen to stand out
            continue
        if executor.problem.data.noise.resists_outliers:
            table.remove_spikes()
        each = np.arange(len(chunk))
        empty[chunk] = is_empty(table, each, table.signal(each, values[chunk]))
    return empty
