"""How a solve ended. Compiled code carries the integer; people read the advice."""

import os
import warnings
from enum import IntEnum


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's own line, however many of jaxfit's calls lie between."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


class Status(IntEnum):
    """The outcome of a solve. Only `CONVERGED` is a success, and `advice` explains the rest.

    Examples:
        >>> Status(2).name
        'STALLED'
    """

    RUNNING = -1
    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3
    PLATEAU = 4
    ILL_CONDITIONED = 5
    BAD_DATA = 6
    UNBOUNDED = 7
    SADDLE = 8
    SIGNAL_REJECTED = 9
    INFEASIBLE = 10
    DIVERGED = 11
    RUNAWAY = 12
    RANK_DEFICIENT = 13
    BIASED = 14
    STOPPED = 15
    WRONG_PATTERN = 16
    NO_SIGNAL = 17

    @property
    def advice(self) -> str:
        """What happened, and what to do about it."""
        return _ADVICE[self]


_ADVICE = {
    Status.RUNNING: "the solve has not finished",
    Status.CONVERGED: "the point is stationary",
    Status.MAX_STEPS: (
        "the step limit was reached; start closer, or check for a parameter "
        "that is running off to infinity"
    ),
    Status.STALLED: (
        "no step improves a point that is not stationary; start closer, and check "
        "that the function is smooth there"
    ),
    Status.NOT_FINITE: "the function or its derivative is not finite at the start",
    Status.PLATEAU: (
        "a parameter has no effect here, though it has elsewhere; start it where "
        "the function responds to it"
    ),
    Status.ILL_CONDITIONED: (
        "the answer cannot be vouched for at this precision; centre or rescale the problem, "
        "or use float64 and the careful setting"
    ),
    Status.SIGNAL_REJECTED: (
        "the loss takes the points that fix a parameter for outliers; the noise is probably "
        "uneven, so give a true sigma or weights, or use the poisson loss"
    ),
    Status.BAD_DATA: (
        "the data, start or bounds are invalid or inconsistent, or there are too few points"
    ),
    Status.UNBOUNDED: "the objective falls without limit; add bounds or a penalty",
    Status.INFEASIBLE: "no coefficients fit the data exactly; use a regression instead",
    Status.DIVERGED: "the updates grew without limit; lower the learning rate",
    Status.RUNAWAY: (
        "a parameter ran away: the data show no response to fix it, or the minimum lies at "
        "infinity; bound or fix that parameter, or start elsewhere"
    ),
    Status.RANK_DEFICIENT: (
        "the data do not determine every coefficient; lower the degree, or add distinct points"
    ),
    Status.BIASED: (
        "the rows are too dim to fix their own parameters, which biases the shared ones by more "
        "than can be corrected; add rows together, leave out the dimmest, or fix or share more "
        "parameters"
    ),
    Status.STOPPED: "the callback stopped the solve; pass this solution as the start to resume",
    Status.WRONG_PATTERN: (
        "the Jacobian has entries outside the given pattern; add them, or let the pattern be found"
    ),
    Status.NO_SIGNAL: (
        "the data are no more than noise about a constant, so they cannot fix the curve's shape; "
        "leave out such rows, or fix the shape and fit only the amplitudes"
    ),
    Status.SADDLE: "the point is stationary, but curves downwards; start somewhere else",
}
