"""The least mean or greatest error. These losses have kinks, so each step is a linear programme."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise.base import LocalSolver, Noise
from jaxfit.fitting.noise.gaussian import LEAST_SQUARES, Gaussian
from jaxfit.fitting.noise.robust import Robust
from jaxfit.solvers.protocol import Solver


@dataclass(frozen=True)
class LeastNorm(Gaussian):
    """Minimises the ℓp norm of the residuals, for p = 1 or ∞."""

    p: ClassVar[float]
    similar: ClassVar[Noise]  # a cheaper loss, whose answer is the start
    is_likelihood = smooth = False
    effort = 32

    def solver(self, careful: bool, max_steps: Any, tolerance: Any, damping: Any) -> Solver:
        from jaxfit.linear.successive import SuccessiveLinear  # kept out of a plain fit's start

        return SuccessiveLinear(p=self.p, max_steps=max_steps)

    def solve(self, local: LocalSolver, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        rough, restart = self.similar.solve(local, rows, starts), local.parameters.with_free
        starts = np.where(rough.converged[:, None], restart(starts, rough.x), starts)
        found = local.solve(self, rows, starts)
        found.misfit = found.norm
        found.norm = local.evaluate(LEAST_SQUARES, rows, restart(starts, found.x)).norm
        found.scores[:] = np.where(rough.converged[:, None], rough.scores, np.nan)
        return found

    def describe_errors(self, dof: int) -> str:
        return f"No standard errors: the {self.name} loss has no curvature to take them from."

    def for_kernel(self) -> Noise:
        return replace(self, known_scale=False)


class LeastAbsolute(LeastNorm):
    name, p, similar, resists_outliers = "l1", 1, Robust(name="huber"), True

    @property
    def schemes(self) -> tuple[str, ...]:
        """Its residuals crowd at zero, so they cannot stand for the noise."""
        return ("pairs", "parametric") if self.known_scale else ("pairs",)


class Minimax(LeastNorm):
    name, p, similar = "linf", np.inf, LEAST_SQUARES

    @property
    def schemes(self) -> tuple[str, ...]:
        """It rests on extremes, which no resampling reproduces."""
        return ("parametric",) if self.known_scale else ()
