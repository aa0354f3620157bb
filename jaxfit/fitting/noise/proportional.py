"""Noise that grows with the signal."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.fitting.noise.base import (
    Dependence,
    Forbid,
    Misfit,
    ModelAt,
    Noise,
    raised_amplitudes,
    weighted,
)
from jaxfit.fitting.noise.gaussian import LEAST_SQUARES

_HIGHEST_POWER = 3


@dataclass(frozen=True)
class Proportional(Noise):
    """The standard deviation of a reading is s·μ^`power`, where μ is the fitted curve.

    The fit solves the quasi-likelihood equations Σ(y − μ)·μ′/μ^(2·power) = 0, as a generalised
    linear model does, and s is Pearson's estimate. If the fit has `sigma`, that is s. Both y and
    the curve must be positive.

    Args:
        power: 1 for a constant coefficient of variation, or ½ for noise like that of counts. None
            estimates it, and `result.noise_parameters` then has it.

    Examples:
        >>> result = jf.fit("a*x", [1, 2, 4], [1, 4, 12], noise=jf.noise.Proportional())
        >>> round(result.params["a"], 6)
        2.0
    """

    power: Any = 1.0
    known_scale: bool = False
    name, is_tuned = "proportional", True
    support, outside = (0, math.inf), "not positive, as it must be under proportional noise,"

    def __post_init__(self) -> None:
        power, free = self.power, self.power is None
        if not (free or (isinstance(power, Real) and 0 <= float(power) <= _HIGHEST_POWER)):
            raise ValueError(f"power must be from 0 to {_HIGHEST_POWER}, or None, not {power!r}")
        # The tuning is the power less one.
        vars(self).update(tuning_size=int(free), estimated_count=int(free), independent=not free)
        vars(self).update(residual_sum_count=6 * free)

    @property
    def schemes(self) -> tuple[str, ...]:
        return ("parametric",)

    def variance(self, mean: Any) -> Any:
        return abs(mean) ** (2 * self._power)

    def deviance(self, y: Any, mean: Any) -> Any:
        xp, q = namespace(y, mean, self.power), 2 * self._power
        u = xp.log(y / mean)

        def integral(a: Any) -> Any:
            """Of exp(a·t), from 0 to u."""
            tiny = abs(a) < 1e-12
            return xp.where(tiny, u, xp.expm1(a * u) / xp.where(tiny, 1, a))

        return 2 * mean ** (2 - q) * (y / mean * integral(1 - q) - integral(2 - q))

    def check(self, y: Any, weighting: Any, forbid: Forbid) -> None:
        forbid("y", y <= 0, "entries that are not positive", "proportional noise needs them to be")

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        return Noise.misfit(self.at(tuning), y, sqrt_weights, tuning)

    def standardised(
        self, y: Array, mean: Array, sqrt_weights: Any, tuning: Array
    ) -> tuple[Array, Any]:
        return Noise.standardised(self.at(tuning), y, mean, sqrt_weights, tuning)

    def residual_sums(self, model: ModelAt, points: Any, tuning: Array) -> list[Array]:
        if self.power is not None:
            return []
        (_, y, weights), mean = points, model(points.inputs)
        logs, squares = jnp.log(mean), self.standardised(y, mean, weights, tuning)[0] ** 2
        terms = jnp.ones_like(y), logs, squares, squares * logs, squares * logs**2, jnp.log(y)
        return [weighted(1.0 * (weights > 0), y.shape, term).sum() for term in terms]

    def retuned(self, tuning: np.ndarray, sums: np.ndarray, rank: Any) -> np.ndarray:
        """Newton's step on the Gaussian likelihood of the residuals, at its best s."""
        if self.power is not None:
            return tuning
        count, logs, squares, first, second, _ = sums.T[..., None]
        step = (first / squares - logs / count) / (2 * (second / squares - (first / squares) ** 2))
        return np.clip(tuning + step.clip(-0.5, 0.5), -1, _HIGHEST_POWER - 1)

    def tuned_constant(self, tuning: np.ndarray, sums: np.ndarray) -> Any:
        return 0 if self.power is not None else -tuning[:, 0] * sums[:, -1]

    def estimates(self, tuning: np.ndarray) -> dict[str, np.ndarray]:
        return {"power": 1 + tuning[:, 0]} if self.power is None else {}

    def at(self, tuning: Any) -> Self:
        if self.power is not None:
            return self
        fixed = replace(self, power=1.0)
        vars(fixed).update(power=1 + (tuning[:, :1] if tuning.ndim == 2 else tuning[0]))
        return fixed

    def dependence(self, jacobian: np.ndarray, mean: Any, used: Any, tuning: Any) -> Dependence:
        plain = Noise.dependence(self.at(tuning), jacobian, np.where(used, mean, 1), used, tuning)
        if self.power is not None:
            return plain
        logs = np.log(np.where(used, mean, 1))
        if not self.known_scale:  # whose level is then that in the middle of the curve's range
            logs -= used * logs.sum(1, keepdims=True) / used.sum(1, keepdims=True)
        slope = -plain.whitened * logs[:, None]
        return Dependence(plain.whitened, slope, 2 * logs.sum(1), 4 * np.sum(logs**2, 1))

    @property
    def guides(self) -> tuple[Noise, ...]:
        return (LEAST_SQUARES,)

    def first_guesses(self, values: np.ndarray, linear: Any, errors: np.ndarray) -> list[Any]:
        return [values, raised_amplitudes(values, linear, errors)]

    def draw(self, rng: np.random.Generator, mean: Any, sd: Any, shape: Any) -> np.ndarray:
        """From a gamma distribution, which is never negative."""
        mean = np.where(mean > 0, mean, 1)  # a point that is left out has none
        scale = sd**2 * self.variance(mean) / mean
        return np.maximum(rng.gamma(mean / scale, scale, shape), 1e-300)

    def prepared(self, sigma_given: bool) -> Self:
        return replace(self, known_scale=sigma_given)

    @property
    def _power(self) -> Any:
        return 1.0 if self.power is None else self.power
