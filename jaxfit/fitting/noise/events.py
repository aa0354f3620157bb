"""Events on a line, as counts in bins whose weights are their widths."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.noise.base import Draw, Misfit, Noise, reweighted, weighted
from jaxfit.fitting.noise.counts import Poisson


@dataclass(frozen=True, kw_only=True)
class Histogram(Poisson):
    """y is a bin's count over its width, so the model is a density."""

    name, outside = "events", "not positive, as a density must be at an event,"

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        scale = weighted(sqrt_weights, y.shape, jnp.ones_like(y))
        counts = scale**2 * y.ravel()
        counts = jnp.where(scale > 0, counts, 0)

        def reweight(weighted_density: Array) -> Any:
            curvature, slope, loss = self.terms(counts, scale * weighted_density)
            return reweighted(scale**2 * curvature, scale * slope, loss)

        return Misfit(jnp.zeros_like(y), jnp.sqrt(counts), reweight)

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        return np.zeros(y.shape[:-1])


@dataclass(frozen=True, kw_only=True)
class Events(Histogram):
    """Each event is a bin of next to no width that holds one, and each quadrature node holds none.

    The loss is then 2∫f − 2Σlog f(event), and a constant.
    """

    pointwise = independent = False
    approximate = True
    misfit_name = ""  # since the constant is arbitrary

    @property
    def schemes(self) -> tuple[str, ...]:
        return ("events",)

    @property
    def guides(self) -> tuple[Noise, ...]:
        return ()

    def terms(self, counts: Array, rate: Array) -> tuple[Array, Array, Array]:
        """Events give the observed information and nodes the expected, so each gives half."""
        _, slope, loss = super().terms(counts, rate)
        curvature = jnp.where(counts > 0, counts / rate**2, jnp.minimum(1 / abs(rate), 1e6))
        return curvature / 2, slope, loss

    def observations(self, x: Any, y: Any, used: Any) -> tuple[Any, Any]:
        return np.broadcast_to(x[0].values, y.shape), used & (y > 0)

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        """Each event is taken a Poisson number of times, which also varies their total."""
        return draw._replace(y=draw.y * rng.poisson(1, draw.shape))

    def prediction_interval(self, *arguments: Any, **named: Any) -> NoReturn:
        raise ValueError('a density has no new readings to predict: use kind="confidence"')

    def describe_errors(self, dof: int) -> str:
        return "Errors follow from the curvature of the likelihood."
