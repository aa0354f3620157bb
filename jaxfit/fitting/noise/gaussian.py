"""Gaussian noise, which gives least squares."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.fitting.noise.base import Misfit, Noise, weighted


@dataclass(frozen=True)
class Gaussian(Noise):
    """Noise whose size does not follow the curve. It is known if `sigma` was given."""

    known_scale: bool = False
    name, reweights = "l2", False
    residual_name = "residual"

    @property
    def misfit_name(self) -> str:  # type: ignore[override]
        return "chi-square" if self.known_scale and self.is_likelihood else "RSS"

    @property
    def schemes(self) -> tuple[str, ...]:
        if self.known_scale:
            return "parametric", "wild", "residuals", "pairs"
        return "wild", "residuals", "pairs", "parametric"

    def variance(self, mean: Any) -> float:
        return 1.0

    def deviance(self, y: Any, mean: Any) -> Any:
        return (y - mean) ** 2

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        each = -math.log(2 * math.pi) / 2
        if sqrt_weights is None:
            return y.shape[-1] * each
        xp, used = namespace(sqrt_weights), sqrt_weights > 0
        logs = xp.log(xp.where(used, sqrt_weights, 1)).sum(-1)
        return (logs + used.sum(-1) * each) * (y.shape[-1] // used.shape[-1])

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        return Misfit(y, jnp.abs(weighted(sqrt_weights, y.shape, y)))

    def describe_errors(self, dof: int) -> str:
        if self.known_scale:
            return "Errors follow from the given sigma."
        return super().describe_errors(dof)

    def prepared(self, sigma_given: bool) -> Gaussian:  # type: ignore[override]
        return self

    def for_kernel(self) -> Noise:
        return LEAST_SQUARES


class InOrder(Gaussian):
    """For points that must be neither sorted nor taken a block at a time."""

    pointwise = False


LEAST_SQUARES, IN_ORDER = Gaussian(), InOrder()
