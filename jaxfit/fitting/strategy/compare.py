"""How much better one fit of some data is than another."""

from typing import NamedTuple

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.strategy.switches import breaks_of


class Comparison(NamedTuple):
    """Compares fits of some rows."""

    noise: Noise
    spare: np.ndarray  # each row's points, less the free parameters

    @classmethod
    def of(cls, executor: Executor, options: SolveOptions, rows: np.ndarray) -> Comparison:
        """For rows that the executor has run."""
        points = np.broadcast_to(executor.likelihood_terms()[0], executor.problem.fit_count)
        return cls(options.noise, points[rows] - len(executor.problem.parameters.free))

    def rise(self, higher: Estimates, lower: Estimates) -> np.ndarray:
        """By how much χ² is greater in the first fit of each row than in the second."""
        return self.between(misfit(self.noise, higher), misfit(self.noise, lower))

    @np.errstate(all="ignore")
    def between(self, higher: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """`rise` for misfits whose last axis is the rows. The lower gives the noise level."""
        if not (self.noise.takes_weights or self.noise.is_tuned):  # counts state their own
            return higher**2 - lower**2
        return np.maximum(self.spare, 1) * ((higher / lower) ** 2 - 1)


def searches_alike(executor: Executor, options: SolveOptions) -> bool:
    """Whether this is a batch whose search minimises the same loss, and so foretells its fits."""
    noise, problem = options.noise, executor.problem
    plain = noise.smooth and noise.independent and not noise.reweights
    return plain and problem.fit_count > 1 and not breaks_of(problem)


def misfit(noise: Noise, found: Estimates) -> np.ndarray:
    """The norm of the residuals, or its like where norms are not comparable. NaN if unknown."""
    size = found.norm if noise.comparable else np.where(found.converged, found.misfit, np.nan)
    return size if noise.is_tuned else np.maximum(size, 100 * found.rounding)
