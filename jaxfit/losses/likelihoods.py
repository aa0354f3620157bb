"""Negative log-likelihoods."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit.backend.compile import one_call
from jaxfit.losses.norms import lp_error
from jaxfit.losses.terms import (
    Axis,
    as_real,
    check_shapes,
    nan_unless,
)


@one_call("axis")
def gaussian_nll(
    y: ArrayLike, mean: ArrayLike, sigma: ArrayLike | None = None, axis: Axis = None
) -> Array:
    """Σ[(y − mean)²/2σ² + log σ + ½ log 2π].

    `sigma` is a scalar or one for each point, so it may be a function of x. None stands
    for its maximum-likelihood estimate, the RMS residual.

    Examples:
        >>> round(float(jf.losses.gaussian_nll(jnp.array([1.0, -1.0]), 0.0)), 4)
        2.8379
    """
    check_shapes(y=y, mean=mean, sigma=sigma)
    r, constant = as_real(y) - as_real(mean), math.log(2 * math.pi) / 2
    if sigma is None:
        count = jnp.sum(jnp.ones_like(r), axis)
        return count * (jnp.log(lp_error(r, 2, axis)) + 0.5 + constant)
    sigma = as_real(sigma)
    log_sigma = jnp.log(sigma)
    # r/σ, in a form whose derivative does not square σ.
    unit = lax.optimization_barrier(lax.stop_gradient(sigma))  # XLA would square a constant
    z = r / unit * jnp.exp(lax.stop_gradient(log_sigma) - log_sigma)
    return jnp.sum(z * z / 2 + log_sigma + constant, axis)


@one_call("axis")
def poisson_nll(counts: ArrayLike, rate: ArrayLike, axis: Axis = None) -> Array:
    """Σ[rate − counts·log(rate) + log(counts!)]. A zero count may have a zero rate.

    Examples:
        >>> round(float(jf.losses.poisson_nll(jnp.array([0, 1]), jnp.array([0.0, 1.0]))), 9)
        1.0
    """
    check_shapes(counts=counts, rate=rate)
    counts, rate = as_real(counts), as_real(rate)
    log_rate = jnp.log(jnp.where((counts == 0) & (rate == 0), 1, rate))
    terms = rate - counts * log_rate + jax.scipy.special.gammaln(counts + 1)
    return jnp.sum(nan_unless((counts >= 0) & (rate >= 0), terms), axis)


@one_call("axis")
def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike, axis: Axis = None) -> Array:
    """−Σ[y log σ(z) + (1 − y) log σ(−z)], for logits z and labels or probabilities y in [0, 1].

    Examples:
        >>> float(jf.losses.binary_cross_entropy(jnp.array([1e4, -1e4]), jnp.array([1, 1])))
        10000.0
    """
    check_shapes(logits=logits, labels=labels)
    z, y = as_real(logits), as_real(labels)
    terms = _weighted(y, jax.nn.softplus(-z)) + _weighted(1 - y, jax.nn.softplus(z))
    return jnp.sum(nan_unless((y >= 0) & (y <= 1), terms), axis)


@one_call("axis")
def cross_entropy(logits: ArrayLike, labels: ArrayLike, axis: Axis = None) -> Array:
    """−Σ y·log softmax(z), for logits z of shape (..., K).

    `labels` holds classes from 0 to K − 1 in shape (...), or probabilities that sum
    to one in shape (..., K). `axis` refers to the leading axes.

    Examples:
        >>> float(jf.losses.cross_entropy(jnp.zeros((1, 3)), jnp.array([3])))
        nan
    """
    z, y = as_real(logits), jnp.asarray(labels)
    if z.ndim == 0 or z.shape[-1] < 2 or (y.ndim == z.ndim == 1 and y.dtype.kind != "f"):
        raise ValueError("logits need a last axis of classes: for one, use binary_cross_entropy")
    if y.shape == z.shape[:-1]:
        y = y[..., None] == jnp.arange(z.shape[-1])
    elif y.shape != z.shape:
        raise ValueError(f"labels must have shape {z.shape[:-1]} or {z.shape}, not {y.shape}")
    y = y.astype(z.dtype)
    valid = jnp.all(y >= 0, -1) & (jnp.abs(y.sum(-1) - 1) < 1e-4)
    return jnp.sum(nan_unless(valid, _weighted(y, -jax.nn.log_softmax(z)).sum(-1)), axis)


def _weighted(weight: Array, term: Array) -> Array:
    """weight·term, with 0·∞ = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(term), 0, term)
