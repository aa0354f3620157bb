"""The way in to the search: from an executor's rows to their starts."""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.options import Executor
from jaxfit.fitting.resident import estimates_type
from jaxfit.fitting.search.anatomy import Exchange
from jaxfit.fitting.search.bins import folded_means
from jaxfit.fitting.search.candidates import tones
from jaxfit.fitting.search.opaque import OpaqueSearch
from jaxfit.fitting.search.search import Search
from jaxfit.fitting.search.table import SearchTable


@np.errstate(all="ignore")
def find_starts(
    executor: Executor,
    rows: np.ndarray,
    missing: tuple[int, ...],
    exchangeable: set[Exchange],
    triage: bool = False,
    runs: bool = False,
) -> tuple[list[np.ndarray], Estimates]:
    """Starts to try in turn, and the least-squares solves that found them.

    Any exchange that is seen to leave the curve as it is, is added to `exchangeable`. With `runs`,
    a loss that resists outliers disregards whole runs of them, and so any narrow peak too.
    With `triage`, a row that holds only noise gets one round.
    """
    _, data, parameters = executor.problem
    values = np.empty((len(rows), len(parameters.names)))
    reached = estimates_type().zeros(len(rows), len(parameters.free))
    for chunk, table, valid in SearchTable.over(executor, rows):
        if data.noise.resists_outliers and runs:
            table.remove_spikes(max(9, table.length // 8) | 1)
        elif data.noise.resists_outliers and not table.reduced:
            table.remove_spikes()
        search = (OpaqueSearch if table.problem.curve.opaque else Search)(table, missing, triage)
        search.run(np.flatnonzero(valid))
        search = _with_faint_tone(search, missing)
        values[chunk], reached[chunk] = search.values, search.reached
        exchangeable |= search.exchangeable
    errors = parameters.with_free(np.zeros(1), reached.unit_stderr * reached.noise[:, None])
    guesses = data.noise.first_guesses(values, list(search.linear), errors)
    return [guess.clip(*parameters.limits(rows)) for guess in guesses], reached


def _with_faint_tone(search: Search, missing: tuple[int, ...]) -> Search:
    """If the search of a sample has left a tone in the whole record, search means in its phase."""
    whole, problem = search.table.whole, search.table.problem
    if not (whole and search.periodic and (line := whole.as_line())):
        return search

    def linearised(x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = [x, *whole.points.inputs[1:]]
        curve, slopes = problem.curve._replace(shape=x.shape).linearise(values, inputs)
        return curve[0], np.nan_to_num(slopes[0, list(search.linear)])

    def refitted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the amplitudes that suit the whole record, where a tone of noise has none."""
        (curve, slopes), values = linearised(x, values), values.copy()
        change = np.linalg.lstsq(
            (slopes * weights**0.5).T, np.nan_to_num(y - curve) * weights**0.5
        )[0]
        values[:, search.linear] += change
        return values, y - curve - change @ slopes

    x, y, weights = line
    values, left = refitted(search.values)
    rates, powers = tones(x[None], (weights * left)[None])
    if not powers.max() > (np.log(len(x)) + 6) * np.sum((weights * left) ** 2):
        return search
    means = folded_means(x, left, weights, rates.flat[powers.argmax()])
    means = means._replace(y=means.y + linearised(means.inputs[0], values)[0])
    second = Search(SearchTable.padded(problem, whole.with_constants(means), whole), missing)
    second.run(np.arange(1))
    return second if weights @ refitted(second.values)[1] ** 2 < weights @ left**2 else search
