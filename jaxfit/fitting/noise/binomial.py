"""Successes out of a known number of trials.

The successes and the failures are two Poisson counts whose total is fixed, so the loss is the sum
of theirs. The response is the share of successes, and its weight is the number of trials.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.fitting.noise.base import Forbid, Misfit, Noise, reweighted, weighted
from jaxfit.fitting.noise.counts import Counts, Poisson, saturated
from jaxfit.solvers.residuals import Reweighted


@dataclass(frozen=True)
class Binomial(Counts):
    """`y` counts the successes in `trials`, and the model is the probability p of one.

    The fit maximises Σ[y·log p + (trials − y)·log(1 − p)]. Curves, bands and plots are on the
    scale of p. A prediction band holds the share of successes in new trials, whose number is its
    `weights` if the fit's varied.

    Args:
        trials: Whole numbers that broadcast to `y`. A point with none is left out.

    Examples:
        >>> dose, dead = [1, 2, 4, 8, 16], [1, 4, 9, 16, 19]
        >>> result = jf.fit("expit(n*log(x/ld50))", dose, dead, noise=jf.noise.Binomial(20))
        >>> round(result.params["ld50"], 2)
        4.15
    """

    trials: Any = field(compare=False)
    name = "binomial"
    support, outside = (0, 1), "not between 0 and 1, as a probability must be,"
    residual_name = "Pearson residual"

    def variance(self, mean: Any) -> Any:
        return mean * (1 - mean)

    def deviance(self, y: Any, mean: Any) -> Any:
        return Poisson().deviance(y, mean) + Poisson().deviance(1 - y, 1 - mean)

    def weighting(self) -> tuple[str, Any]:
        return "trials", self.trials

    def with_weighting(self, change: Callable[[str, Any], Any]) -> Self:
        return replace(self, trials=change(*self.weighting()))

    def check(self, y: Any, weighting: Any, forbid: Forbid) -> None:
        super().check(y, weighting, forbid)
        remedy = "give whole numbers of successes and trials, not proportions"
        with np.errstate(invalid="ignore"):
            for name, counts in ("y", y), ("trials", weighting):
                forbid(name, abs(counts - counts.round()) > 1e-6, "fractions", remedy)
        forbid("y", y > weighting, "more successes than trials", "correct or mask them")

    def response(self, y: Any, weighting: Any) -> Any:
        return y.astype(float) / namespace(weighting).maximum(weighting.astype(float), 1)

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        xp = namespace(y, sqrt_weights)
        trials = xp.broadcast_to(xp.round(sqrt_weights**2), y.shape)
        valid = (y >= 0) & (y <= 1) & (trials < np.inf)
        trials, share = xp.where(valid, trials, 0), xp.where(valid, y, 0)
        successes = xp.round(share * trials)
        return (saturated(successes) + saturated(trials - successes) - saturated(trials)).sum(-1)

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        scale = weighted(sqrt_weights, y.shape, jnp.ones_like(y))
        trials, share = scale**2, jnp.where(scale > 0, y.ravel(), 0)

        def reweight(weighted_probability: Array) -> Reweighted:
            p = jnp.where(scale > 0, weighted_probability / scale, 0)
            successes = self.terms(trials * share, trials * p)
            failures = self.terms(trials * (1 - share), trials * (1 - p))
            curvature, _, loss = map(jnp.add, successes, failures, strict=False)
            return reweighted(trials * curvature, scale * (successes[1] - failures[1]), loss)

        return Misfit(jnp.zeros_like(y), scale, reweight)

    def first_guesses(self, values: np.ndarray, linear: Any, errors: np.ndarray) -> list[Any]:
        """Least squares can also leave a probability above one, so lower its amplitudes too."""
        guesses = super().first_guesses(values, linear, errors)
        is_linear = np.isin(np.arange(values.shape[1]), linear)
        return guesses + [np.where(is_linear, part, 1) * guesses[-1] for part in (0.9, 0.5)]

    def draw(self, rng: np.random.Generator, mean: Any, sd: Any, shape: Any) -> np.ndarray:
        trials = np.round(sd**-2.0).astype(np.int64)
        return rng.binomial(trials, np.clip(mean, 0, 1), shape) / trials

    def prediction_interval(
        self, mean: Any, errors: Any, sd: Any, critical: Any, level: float
    ) -> np.ndarray:
        """A count whose probability is uncertain follows a beta-binomial of the same variance."""
        from scipy.stats import betabinom  # slow to import

        with np.errstate(all="ignore"):
            p, trials = np.clip(mean, 1e-12, 1 - 1e-12), np.round(sd**-2.0)
            strength = np.clip(self.variance(p) / errors**2 - 1, 1e-6, 1e8)
            ends = betabinom.interval(level, trials, p * strength, (1 - p) * strength)
        return np.array(ends) / trials

    def prepared(self, sigma_given: bool) -> Self:
        if self.trials is None:
            raise TypeError("trials must be a number, or one for each point, not None")
        return replace(self, trials=copy.deepcopy(self.trials))

    def for_kernel(self) -> Noise:
        return replace(self, trials=None)
