"""The way in to the search: from an executor's rows to their starts."""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.options import Executor
from jaxfit.fitting.search.search import Search
from jaxfit.fitting.search.table import SearchTable

_CHUNK_POINTS = 1 << 20


def find_starts(
    executor: Executor, rows: np.ndarray, missing: tuple[int, ...]
) -> tuple[list[np.ndarray], Estimates]:
    """Starts to try in turn, and the least-squares solves that found them."""
    _, data, parameters = executor.problem
    values, reached = (
        np.empty((len(rows), len(parameters.names))),
        Estimates.zeros(len(rows), len(parameters.free)),
    )
    length = data.y.values.size // executor.problem.fit_count
    chunks = -(-len(rows) // max(1, _CHUNK_POINTS // length))
    for chunk in np.array_split(np.arange(len(rows)), chunks):
        table, valid = SearchTable.of(executor, rows[chunk])
        if data.noise.resists_outliers:
            table.remove_spikes()
        with np.errstate(all="ignore"):
            search = Search(table, missing)
            search.run(np.flatnonzero(valid))
        values[chunk], reached[chunk] = search.values, search.reached
    errors = parameters.with_free(np.zeros(1), reached.unit_stderr * reached.noise[:, None])
    guesses = data.noise.first_guesses(values, list(search.linear), errors)
    return [guess.clip(*parameters.limits(rows)) for guess in guesses], reached
