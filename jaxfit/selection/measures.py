"""How far a model is from the truth, and which models no other beats."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import rel_entr

from jaxfit.arrays import Values, as_array, floating, is_traced
from jaxfit.backend.compile import blocking_jit
from jaxfit.backend.unpickling import opens_whole
from jaxfit.losses import lp_norm


@opens_whole
class RegionErrors(NamedTuple):
    interpolation: Array
    extrapolation: Array


def region_errors(predictions: Values, truth: Values, x: Values, x_train: Values) -> RegionErrors:
    """‖prediction − truth‖/‖truth‖ inside the range of `x_train`, and outside it.

    `predictions` has shape (..., n), `truth` (n,), and `x` (n,) or (n, d). An empty region is NaN.

    Examples:
        >>> [float(e) for e in jf.selection.region_errors([1, 1, 6], [1, 1, 2], [0, 1, 2], [0, 1])]
        [0.0, 2.0]
    """
    predictions, truth = as_array(predictions, "predictions"), as_array(truth, "truth", 1)
    x, x_train = as_array(x, "x"), as_array(x_train, "x_train")
    if not predictions.shape[-1:] == x.shape[:1] == truth.shape or x.shape[1:] != x_train.shape[1:]:
        shapes = ", ".join(str(a.shape) for a in (predictions, truth, x, x_train))
        raise ValueError(f"the shapes must be (..., n), (n,), (n, ...) and (m, ...), not {shapes}")
    return _region_errors(predictions, truth, x, x_train)


@blocking_jit()
def _region_errors(predictions: Array, truth: Array, x: Array, x_train: Array) -> RegionErrors:
    def error(region: Array) -> Array:
        misfit = lp_norm(jnp.where(region, predictions - truth, 0), 2, -1)
        return misfit / lp_norm(jnp.where(region, truth, 0))

    inside = (x >= jnp.nanmin(x_train, 0)) & (x <= jnp.nanmax(x_train, 0))
    inside = inside.reshape(len(x), -1).all(1)
    return RegionErrors(error(inside), error(~inside))


def pareto_front(error: Values, complexity: Values) -> Array:
    """True where no other model is as good in both and better in one. A NaN is never on it.

    Examples:
        >>> jf.selection.pareto_front([5.0, 1.0, 2.0, 0.5], [1, 2, 3, 4]).tolist()
        [True, True, False, True]
    """
    error, complexity = as_array(error, "error", 1), as_array(complexity, "complexity", 1)
    if error.shape != complexity.shape:
        raise ValueError(f"error has shape {error.shape}, but complexity has {complexity.shape}")
    return _front(error, complexity)


@blocking_jit()
def _front(error: Array, complexity: Array) -> Array:
    error = jnp.where(jnp.isnan(error + complexity), jnp.inf, error)
    order, place = jnp.lexsort((error, complexity)), jnp.arange(len(error))
    error, complexity = error[order], complexity[order]
    improves = error < jnp.append(jnp.inf, lax.cummin(error)[:-1])
    repeats = (error == jnp.roll(error, 1)) & (complexity == jnp.roll(complexity, 1))
    return improves.at[order].set(improves[lax.cummax(jnp.where(repeats, 0, place))])


def kl_divergence(p: Values, q: Values, x: Values, *, normalise: bool = False) -> Array:
    """∫p·ln(p/q) by the trapezoid rule, for densities of shape (..., n) on the rising grid x.

    It is infinite if q is zero where p is not. The grid must cover p, but need not cover q.
    `normalise` first scales both to unit area on the grid.

    Examples:
        >>> float(jf.selection.kl_divergence([1, 1], [1, 1], [0, 1]))
        0.0
    """
    p, q, x = as_array(p, "p"), as_array(q, "q"), as_array(x, "x", 1)
    if not p.shape[-1:] == q.shape[-1:] == x.shape:
        raise ValueError(f"p {p.shape} and q {q.shape} must end with the shape of x, {x.shape}")
    fault = (
        "p and q must be finite, non-negative densities on a rising grid, with an area within 5% "
        "of 1 for p and no more for q: widen or refine the grid, or pass normalise=True"
    )
    return _valid(fault, *_integrated(p, q, x, bool(normalise)))


@blocking_jit()
def _integrated(p: Array, q: Array, x: Array, normalise: Array) -> tuple[Array, Array]:
    p, q = (a / jnp.where(normalise, jnp.trapezoid(a, x)[..., None], 1) for a in (p, q))
    valid = (jnp.abs(jnp.trapezoid(p, x) - 1) < 0.05) & (jnp.trapezoid(q, x) < 1.05)
    valid &= (p >= 0).all(-1) & (q >= 0).all(-1) & (jnp.diff(x) > 0).all()
    return jnp.trapezoid(rel_entr(p, q), x), valid


def kl_from_samples(p: Values, q: Values, bins: Values = None, *, floor: Values = 0.0) -> Array:
    """Σ Pᵢ·ln(Pᵢ/Qᵢ), where P and Q are the shares of the samples p and q in each bin.

    Args:
        bins: Rising edges, beyond which lie two more bins; or a number of bins that hold equal
            shares of all the samples, by default the cube root of the smaller sample's size.
        floor: The least count of q in a bin that p occupies. With none, an empty bin gives
            infinity, whether q has no density there or only too few samples.

    Examples:
        >>> float(jf.selection.kl_from_samples([0.5, 1.5], [0.5, 0.7], bins=[0, 1, 2]))
        inf
    """
    p, q = as_array(p, "p", 1), as_array(q, "q", 1)
    bins = round(min(len(p), len(q)) ** (1 / 3)) + 1 if bins is None else bins
    if isinstance(bins, int | np.integer):
        if not 2 <= bins <= len(p) + len(q):
            raise ValueError(f"bins must be from 2 to the number of samples, not {bins}")
        bins = jnp.quantile(jnp.append(p, q) * 1.0, np.arange(1, bins) / bins, method="higher")
    fault = "the samples must be finite, the edges must rise, and floor must not be negative"
    return _valid(fault, *_binned(p, q, as_array(bins, "bins", 1), floor))


@blocking_jit()
def _binned(p: Array, q: Array, edges: Array, floor: Array) -> tuple[Array, Array]:
    valid = jnp.isfinite(p).all() & jnp.isfinite(q).all() & (jnp.diff(edges) >= 0).all()

    def counts(a: Array) -> Array:
        left, right = (jnp.searchsorted(edges, a, side) for side in ("left", "right"))
        # If several edges are equal, the values equal to them get a bin of their own.
        return jnp.bincount(right - (right > left + 1), length=len(edges) + 1).astype(floating(p))

    P, Q = counts(p), counts(q)
    Q = jnp.where(P > 0, jnp.maximum(Q, floor), Q)
    return rel_entr(P / P.sum(), Q / Q.sum()).sum(), valid & (floor >= 0)


def _valid(fault: str, value: Array, valid: Any) -> Array:
    """Raise if it can be known now, and give NaN under a transformation."""
    if not is_traced(valid) and not np.all(valid):
        raise ValueError(fault)
    return jnp.where(valid, value, jnp.nan)
