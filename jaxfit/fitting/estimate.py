"""What each loss adds around the passes: a scale to estimate, or a start to find."""

import numpy as np

from jaxfit.fitting.kernel import NORM, NORMS, STATUS, Fits, Pass, Vectors
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.fitting.passes import settle
from jaxfit.fitting.robust import RobustFit
from jaxfit.losses import ROBUST
from jaxfit.status import Status

LOSSES = ("l2", *ROBUST, "poisson", *NORMS)


def estimate(fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass) -> np.ndarray:
    """The summary of every fit under `careful.loss`. `rows` numbers them from zero."""
    if careful.loss in ROBUST:
        return RobustFit(fits, parameters, rows, careful).solve()
    if careful.loss in NORMS:
        return _least_norm(fits, parameters, rows, careful)
    summary = settle(fits.run, parameters, rows, careful)
    # Fisher's steps crawl over empty bins, and negative rates wall off a distant start.
    for guide in ("observed poisson", "l2") if careful.loss == "poisson" else ():
        stuck = np.flatnonzero(~np.isin(summary[:, STATUS], [Status.CONVERGED, Status.BAD_DATA]))
        if stuck.size:
            rough = settle(fits.run, parameters, stuck, careful._replace(loss=guide))
            again = settle(fits.run, restarted(parameters, stuck, rough, len(rows)), stuck, careful)
            repaired = again[:, STATUS] == Status.CONVERGED
            summary[stuck[repaired]] = again[repaired]
    return summary


def _least_norm(fits: Fits, parameters: Parameters, rows: np.ndarray, careful: Pass) -> np.ndarray:
    """Each step solves a linear programme, so start from the answer of a cheaper, similar loss."""
    similar = careful._replace(loss="huber" if careful.loss == "l1" else "l2", sigma_given=False)
    rough = estimate(fits, parameters, rows, similar)
    found = rough[:, STATUS] == Status.CONVERGED
    near = restarted(parameters, rows[found], rough[found], len(rows))
    summary = np.array(settle(fits.run, near, rows, careful))
    ends = take(restarted(parameters, rows, summary, len(rows)).start, rows)
    summary[:, NORM] = fits.run(Pass("l2", False, False, 0), rows, ends)[:, NORM]
    return summary


def restarted(
    parameters: Parameters, rows: np.ndarray, summary: np.ndarray, count: int
) -> Parameters:
    """`parameters` for `count` fits, of which `rows` start where `summary` ended."""
    start = np.broadcast_to(parameters.start, (count, len(parameters.names))).copy()
    start[rows[:, None], parameters.free] = Vectors.of(summary, len(parameters.free)).x
    return parameters._replace(start=start)
