"""Losses other than ℓ2, as the weights that turn each step into a least-squares one.

For a loss Σρ(r) with ψ = ρ′ and a chosen curvature h > 0, the rows √h·J and the
residuals ψ/√h have the loss's exact gradient, and JᵀhJ in place of its Hessian.
"""

import functools
import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.losses import ROBUST
from jaxfit.solvers.residuals import Reweighted

# Fisher's curvature gives the errors. The observed one finds the way when counts are sparse.
POISSON = ("poisson", "observed poisson")


def derivatives(loss: str, r: Array, cutoff: Array) -> tuple[Array, Array, Array]:
    """ρ, ψ and ψ′ of a robust loss at each residual."""

    def with_slope(function: Callable[[Array], Array], r: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (r,), (jnp.ones_like(r),))

    terms = functools.partial(ROBUST[loss].function, scale=cutoff, axis=())
    (rho, psi), (_, bend) = with_slope(functools.partial(with_slope, terms), r)  # type: ignore[arg-type]
    return rho, psi, bend


def robust(loss: str, cutoff: Array, uniform: Array, r: Array) -> Reweighted:
    """Newton's h = ψ′, kept above a part of ψ/r. Where `uniform` is set, h = 1, to give JᵀJ."""
    rho, psi, bend = derivatives(loss, r, cutoff)
    curvature = jnp.where(uniform > 0, 1, jnp.fmax(bend, 0.25 * psi / r))
    return _reweighted(curvature, psi, rho)


def poisson(loss: str, counts: Array, rate: Array) -> Reweighted:
    """Fisher's h = 1/rate, and half the deviance for ρ. A negative rate has no likelihood."""
    seen, reciprocal = counts > 0, 1 / jnp.abs(rate)
    ratio = jnp.where(seen, rate / counts, 1)
    rho = jnp.where(seen, counts * (ratio - 1 - jnp.log(ratio)), jnp.where(rate < 0, jnp.nan, rate))
    # The second term bounds ψ/√h at a stray count in a far tail, which would swamp a QR.
    curvature = reciprocal * jnp.maximum(1, 1e-6 * counts * reciprocal)
    # An empty bin's loss is linear. Left unbounded, 1/rate would keep a background off zero.
    curvature = jnp.where(seen, curvature, jnp.minimum(reciprocal, 1e6))
    if loss == "observed poisson":
        curvature = jnp.where(seen, counts * reciprocal**2, jnp.minimum(reciprocal, 1) / 10)
    return _reweighted(curvature, jnp.where(seen, (rate - counts) * reciprocal, 1), rho)


def saturated_poisson(counts: np.ndarray) -> np.ndarray:
    """The log-likelihood of each count at a rate equal to it."""
    on_device = isinstance(counts, Array)
    special = importlib.import_module("jax." * on_device + "scipy.special")  # slow to import

    def exact(counts: np.ndarray) -> np.ndarray:
        return special.xlogy(counts, counts) - counts - special.gammaln(counts + 1)

    if on_device:
        return exact(counts.astype(float))
    largest = counts.max(initial=0)
    if largest < counts.size and np.array_equal(whole := counts.astype(np.intp), counts):
        return exact(np.arange(float(largest) + 1))[whole]
    return exact(counts.astype(float))


def _reweighted(curvature: Array, psi: Array, rho: Array) -> Reweighted:
    root = jnp.sqrt(curvature)
    return Reweighted(root, jnp.where(curvature > 0, psi / root, 0), 2 * jnp.sum(rho))
