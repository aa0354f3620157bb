"""Another noise model, with one more point that is a constraint and not a measurement."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit.fitting.noise.base import Misfit, Noise
from jaxfit.solvers.residuals import Reweighted


@dataclass(frozen=True)
class Constrained(Noise):
    """The loss of `measurements` on all points but the last, which adds its squared residual."""

    measurements: Noise

    def variance(self, mean: Any) -> Any:
        return self.measurements.variance(mean)

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        assert sqrt_weights is not None
        target, sizes, inner = self.measurements.misfit(y[:-1], sqrt_weights[:-1], tuning)

        def reweight(values: Array) -> Reweighted:
            assert inner is not None
            rows, last = inner(values[:-1]), values[-1]
            weights, residual = jnp.append(rows.sqrt_weight, 1), jnp.append(rows.residual, last)
            return Reweighted(weights, residual, rows.cost + last**2)

        sizes = jnp.append(sizes, jnp.abs(sqrt_weights[-1] * y[-1]))
        return Misfit(jnp.append(target, y[-1]), sizes, inner and reweight)
