"""The way in to a global fit, which chooses its method."""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.shared import GlobalFit
from jaxfit.fitting.strategy.shared_steps import fit_across_shared_breaks
from jaxfit.fitting.strategy.switches import breaks_of, find_breaks_by_calls


def fit_globally(
    problem: Problem, shared: tuple[str, ...], options: SolveOptions
) -> tuple[Estimates, int]:
    """Every row's estimates, with the rank of its own parameters, and the shared rank."""
    names = problem.parameters.names
    find_breaks_by_calls(problem, problem.parameters.starts(np.zeros(1, int))[0])
    breaks = [i for i in breaks_of(problem) if names[i] in shared]
    if not options.noise.is_likelihood:
        if jumping := breaks_of(problem):
            raise ValueError(
                f"the model jumps at {names[jumping[0]]}, so shared cannot take a robust loss"
            )
        plain = options._replace(noise=LEAST_SQUARES)
        return options.noise.solve_globally(problem, lambda rows: GlobalFit(rows, shared, plain))
    fit = GlobalFit(problem, shared, options)
    return fit_across_shared_breaks(fit, breaks) if breaks and fit.rows.size else fit.solve()
