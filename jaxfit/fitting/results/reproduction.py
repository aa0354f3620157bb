"""Whether a model that was given again is the one that was fitted."""

import numpy as np

from jaxfit.fitting.data.dataset import ignore_fault
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.execute.single import SingleExecutor
from jaxfit.fitting.noise.stacked import Stacked
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.local import Local


def leaves_misfit(problem: Problem, found: Estimates, values: np.ndarray) -> bool:
    """Whether a problem of one fit has the norm that was `found`, at these independent `values`."""
    curve, data, parameters = problem
    noise, row, points = data.noise, np.arange(1), data.points(ignore_fault)
    if noise.independent:
        _, y, sqrt_weights = points
        fitted = curve.evaluate(values, data.inputs()).reshape(curve.shape)
        with np.errstate(all="ignore"):
            factors = 1.0 if sqrt_weights is None else sqrt_weights
            terms = noise.contributions(y.astype(float), fitted, factors)
            norm = np.hypot.reduce(np.where(factors > 0, terms, 0), None)
    else:
        executor = BatchExecutor(problem) if data.batch else SingleExecutor(problem, points)
        options = SolveOptions(noise, max_steps=0)
        if isinstance(noise, Stacked) and noise.is_tuned:
            tuning = noise.tuning_at(Local(executor, parameters, options), row, values, found.rank)
            options = options._replace(tuning=tuning)
        norm = executor.run(options, row, values).norm[0]
    # A deviance loses half of its digits where it is near zero, and a tuning is only so exact.
    part = 1e-3 if noise.is_tuned else 1e-4
    slack = part * found.norm[0] + 100 * found.rounding[0] + 1e-3 * noise.known_scale
    return bool(abs(norm - found.norm[0]) <= slack)
