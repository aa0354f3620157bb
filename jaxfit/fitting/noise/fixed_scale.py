"""Robust losses as SciPy defines them: Σρ(z), where z is a squared residual in units of a scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.backend.callbacks import call_host
from jaxfit.fitting.noise.base import Misfit, Noise, reweighted
from jaxfit.fitting.noise.gaussian import Gaussian
from jaxfit.solvers.residuals import Reweighted


def _huber(z: Any, xp: Any) -> Any:
    root, outside = xp.sqrt(xp.maximum(z, 1)), z > 1
    return xp.where(outside, 2 * root - 1, z), 1 / root, xp.where(outside, -0.5 / root**3, 0)


# Each gives ρ, ρ′ and ρ″.
_NAMED: dict[str, Callable[[Any, Any], Any]] = {
    "huber": _huber,
    "soft_l1": lambda z, xp: (
        2 * z / (1 + xp.sqrt(1 + z)),
        (1 + z) ** -0.5,
        -((1 + z) ** -1.5) / 2,
    ),
    "cauchy": lambda z, xp: (xp.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2),
    "arctan": lambda z, xp: (xp.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2),
}


@dataclass(frozen=True)
class FixedScale(Gaussian):
    """`rho` is a name, or a function of z that gives ρ, ρ′ and ρ″. The weights hold the scale."""

    rho: str | Callable[[np.ndarray], Any] = "huber"
    reweights = resists_outliers = True

    def __post_init__(self) -> None:
        if not callable(self.rho) and self.rho not in _NAMED:
            raise ValueError(f"`loss` must be one of {['linear', *_NAMED]} or a callable")

    def terms(self, r: Any) -> tuple[Any, Any, Any]:
        """At each residual, ρ(r²)/2 and its first two derivatives by r."""
        z, xp, rho = r * r, namespace(r), self.rho
        if isinstance(rho, str):
            value, first, second = _NAMED[rho](z, xp)
        elif xp is np:
            value, first, second = rho(z)
        else:
            value, first, second = call_host(
                lambda z: np.asarray(rho(z)), jax.ShapeDtypeStruct((3, z.size), z.dtype), z
            )
        return value / 2, first * r, first + 2 * second * z

    def contributions(self, y: np.ndarray, mean: np.ndarray, sqrt_weights: Any) -> np.ndarray:
        return np.sqrt(2 * self.terms((r := sqrt_weights * (mean - y)).ravel())[0]).reshape(r.shape)

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        def reweight(r: Array) -> Reweighted:
            # The curvature is Newton's, kept above a part of ψ/r so that it stays positive.
            loss, slope, curvature = self.terms(r)
            return reweighted(jnp.fmax(curvature, 0.25 * slope / r), slope, loss)

        return super().misfit(y, sqrt_weights, tuning)._replace(reweight=reweight)

    def for_kernel(self) -> Noise:
        return self
