"""Counted events."""

import importlib
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.fitting.noise.base import (
    Forbid,
    Misfit,
    Noise,
    raised_amplitudes,
    reweighted,
    weighted,
)
from jaxfit.fitting.noise.gaussian import LEAST_SQUARES


@dataclass(frozen=True, kw_only=True)
class Counts(Noise):
    """What Poisson and binomial noise have in common.

    Attributes:
        observed_curvature: Step by the observed information, which finds the way when counts
            are sparse. The errors always come from Fisher's.
    """

    observed_curvature: bool = False
    known_scale, takes_weights = True, False

    def check(self, y: Any, weighting: Any, forbid: Forbid) -> None:
        if not y.min(initial=0) >= 0:
            forbid("y", y < 0, "negative entries", "counts cannot be; fit the raw counts")

    def terms(self, counts: Array, rate: Array) -> tuple[Array, Array, Array]:
        """The curvature, slope and value of half the Poisson deviance, as functions of the rate.

        A negative rate has no likelihood, so its value is NaN.
        """
        seen, reciprocal = counts > 0, 1 / jnp.abs(rate)
        ratio = jnp.where(seen, rate / counts, 1)
        empty = jnp.where(rate < 0, jnp.nan, rate)
        loss = jnp.where(seen, counts * (ratio - 1 - jnp.log(ratio)), empty)
        # The second term keeps the residual of a stray count in a far tail from swamping a QR.
        curvature = reciprocal * jnp.maximum(1, 1e-6 * counts * reciprocal)
        # An empty bin's loss is linear. Left unbounded, 1/rate would keep a background off zero.
        curvature = jnp.where(seen, curvature, jnp.minimum(reciprocal, 1e6))
        if self.observed_curvature:
            curvature = jnp.where(seen, counts * reciprocal**2, jnp.minimum(reciprocal, 1) / 10)
        return curvature, jnp.where(seen, (rate - counts) * reciprocal, 1), loss

    def standardised(
        self, y: Array, mean: Array, sqrt_weights: Any, tuning: Array
    ) -> tuple[Array, Any]:
        """Adding one to the variance keeps a stray count in a tail from swamping the rest."""
        variance = jnp.maximum(sqrt_weights**2 * self.variance(mean), 1e-30)
        return sqrt_weights**2 * (mean - y) / jnp.sqrt(variance + 1), variance / (variance + 1)

    @property
    def guides(self) -> tuple[Noise, ...]:
        """Fisher's steps crawl over empty bins, and negative rates wall off a distant start."""
        return replace(self, observed_curvature=True), LEAST_SQUARES

    def first_guesses(self, values: np.ndarray, linear: Any, errors: np.ndarray) -> list[Any]:
        return [values, raised_amplitudes(values, linear, errors)]

    def describe_errors(self, dof: int) -> str:
        return f"Errors follow from {type(self).__name__} statistics."

    def prepared(self, sigma_given: bool) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class Poisson(Counts):
    """Counts whose expected value is the model: the same as `loss="poisson"`."""

    name = "poisson"
    support, outside = (0, math.inf), "not positive, as a Poisson rate must be,"
    residual_name = "residual / √fit"

    def variance(self, mean: Any) -> Any:
        return mean

    def deviance(self, y: Any, mean: Any) -> Any:
        return 2 * _special(y).kl_div(y, mean)

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        if sqrt_weights is not None:
            y = namespace(y).where((sqrt_weights > 0) & (y > 0) & (y < np.inf), y, 0)
        return namespace(y).einsum("...i->...", saturated(y))  # quicker than `sum` on short rows

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        counts = jnp.abs(weighted(sqrt_weights, y.shape, y))
        # The loss takes the rate itself, since subtracting a count would round a tiny rate away.
        return Misfit(
            jnp.zeros_like(y), jnp.sqrt(counts), lambda rate: reweighted(*self.terms(counts, rate))
        )

    def draw(self, rng: np.random.Generator, mean: Any, sd: Any, shape: Any) -> np.ndarray:
        return rng.poisson(mean, shape)

    def prediction_interval(
        self, mean: Any, errors: Any, sd: Any, critical: Any, level: float
    ) -> np.ndarray:
        """A count whose rate is uncertain follows a negative binomial of the same variance."""
        with np.errstate(all="ignore"):
            excess = np.maximum(errors**2 / mean, 1e-8)
            tails = np.reshape([1 - level, 1 + level], (2, 1, 1)) / 2
            low, high = np.ceil(_special(mean).nbdtrik(tails, mean / excess, 1 / (1 + excess)))
        # The interval is never narrower than that of the rate itself.
        least, most = np.ceil(mean - critical * errors), np.floor(mean + critical * errors)
        return np.array([np.fmin(low, least), np.fmax(high, most)])


def saturated(counts: Any) -> Any:
    """The Poisson log-likelihood of each count at a rate equal to it."""
    special = _special(counts)

    def exact(counts: np.ndarray) -> np.ndarray:
        return special.xlogy(counts, counts) - counts - special.gammaln(counts + 1)

    if not isinstance(counts, Array) and (largest := counts.max(initial=0)) < counts.size:
        whole = counts.astype(np.intp)
        # A table of the few values is quicker.
        if counts.dtype.kind == "u" or np.array_equal(whole, counts):
            return exact(np.arange(float(largest) + 1))[whole]
    return exact(counts.astype(float))


def _special(array: Any) -> Any:
    """SciPy's special functions or JAX's, which are slow to import."""
    return importlib.import_module("jax." * isinstance(array, Array) + "scipy.special")
