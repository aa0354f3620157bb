"""One attempt at a fit: what is asked for, and who runs it."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxfit.fitting.chunks import take
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import Problem
from jaxfit.solvers import LevenbergMarquardt


class SolveOptions(NamedTuple):
    """How to attempt some fits. The first three, and whether any are held, select a program."""

    noise: Noise  # whose loss to minimise, which on the way need not be the problem's own
    careful: bool = False  # use QR and decide the rank, in place of the normal equations
    finite_difference_fallback: bool = False  # for derivatives that are not finite
    max_steps: int = LevenbergMarquardt.max_steps  # zero only evaluates the start
    tolerance: float = LevenbergMarquardt.tolerance  # in standard errors
    damping: float = LevenbergMarquardt.damping  # of the first step
    tuning: np.ndarray | None = None  # for each fit or for all, what the noise model takes
    check: bool = False  # score the residuals at the end
    triage: bool = False  # give up early on the rows that hold only noise
    held: np.ndarray | None = None  # (fits, independent parameters): those that keep their start

    def limits(
        self, parameters: ParameterMap, rows: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds of each of `rows`, which meet at a parameter that is held."""
        low, high = parameters.limits(rows)
        if self.held is None:
            return low, high
        held = take(self.held, rows)
        return np.where(held, starts, low), np.where(held, starts, high)


class Executor(Protocol):
    """Runs attempts on one problem, by one route.

    `rows` number its fits, and may repeat. `starts` has a row of independent parameters for each.
    """

    problem: Problem

    def run(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        """Solve from `starts`."""

    def measure(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """What `LocalSolver.measure` promises."""

    def read(self, rows: np.ndarray) -> tuple[Points, np.ndarray]:
        """The checked data of those fits, with y marked `PerFit`, and which fits have good data."""

    def samples(self) -> list[Executor]:
        """Two samples of the points, if a pass over all of them is so dear as to need a guide."""

    def likelihood_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """`Dataset.likelihood_terms` for each fit that has been run or read."""
