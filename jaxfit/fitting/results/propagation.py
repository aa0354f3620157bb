"""The delta method: the standard error √(gᵀCg) of a function with gradient g."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.model import Curve
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample
from jaxfit.linalg import rank_tolerance

_SCORE_ROUNDS = 8


class Propagated(NamedTuple):
    values: np.ndarray  # (fits, outputs)
    errors: np.ndarray  # (fits, outputs)


def propagate(
    result: Fitted, curve: Curve, x: list[Any], critical: np.ndarray | None = None
) -> Propagated:
    """The errors of a curve, with any parameter that is on a bound held there.

    Given the `critical` multiple of the errors that an interval will span, such a parameter is
    released instead, since the truth may lie inside the bound.
    """
    values, slopes = curve.linearise(result._values, x)
    return errors_from(result, values, slopes[:, result._parameters.free], critical)


def errors_from(
    result: Fitted, values: np.ndarray, slopes: np.ndarray, critical: np.ndarray | None = None
) -> Propagated:
    """The same from `slopes` of shape (fits, free parameters, outputs)."""
    found, held = result._estimates, np.isnan(result._estimates.unit_stderr)
    moving = np.where(held[..., None], 0, slopes)
    with np.errstate(all="ignore"):
        stderr = found.unit_stderr * result._error_scale[:, None]
        terms = np.where(moving == 0, 0, moving * stderr[..., None])
        most = abs(terms).sum(1)
        terms /= most[:, None]
        share = np.sum(terms * (np.nan_to_num(found.correlation) @ terms), 1)
        errors = most * np.sqrt(np.fmax(share, 1e-14))
    # The terms cancel beyond the covariance's digits, or their infinities may cancel.
    lost = ((most > 0) & ~(share > 1e-9) & np.isfinite(slopes).all(1)).any(1)
    released = held & result._movable & (critical is not None)
    usable = found.converged & np.isfinite(result._error_scale)
    if (again := usable & (lost | released.any(1))).any():
        sample, moving = Sample(result), ~held | released
        if critical is not None:  # a band is that of the parts that are present
            moving &= ~sample.absent[:, result._parameters.free]
        groups = pieces(np.flatnonzero(again), sample.y.shape[1] * held.shape[1])
        for rows in [np.flatnonzero(usable)] if result.shared else groups:
            reach = 0 if critical is None else (critical * released.any(1))[rows, None]
            direct = _from_jacobian(sample, rows, moving[rows], slopes[rows], reach)
            # Releasing only widens, and the covariance may hold more than J shows, as of a bias.
            errors[rows] = np.maximum(
                direct, np.where(lost[rows, None], 0, np.nan_to_num(errors[rows]))
            )
    failed = ~found.converged[:, None] | np.isnan(values)
    return Propagated(np.where(failed, np.nan, values), np.where(failed, np.nan, errors))


@np.errstate(all="ignore")
def _from_jacobian(
    sample: Sample, rows: np.ndarray, moving: np.ndarray, slopes: np.ndarray, reach: Any
) -> np.ndarray:
    """s‖J⁺ᵀg‖ over the `moving` parameters. It is infinite where J misses a part of g."""
    result, noise, fitted = sample.result, sample.noise, sample.fitted[rows]
    jacobian = np.where(moving[..., None], sample.jacobian(rows), 0)
    slopes = np.where(moving[..., None] & ~np.isnan(slopes), slopes, 0)
    names = [result._parameters.names[i] for i in result._parameters.free]
    shared, width = np.isin(names, result.shared), 0
    # A rate at zero has no variance, and would seem certain. As in a score interval, take the
    # variance at the far end of the band, which takes a few rounds to settle.
    for _ in range(1 if sample.additive or not np.any(reach) else _SCORE_ROUNDS):
        ends = (np.clip(fitted + sign * width, *noise.support) for sign in (-1, 1))
        variance = np.maximum(*map(noise.variance, ends))
        weighted = jacobian / np.sqrt(np.where(variance > 0, variance, 1e-6) + 0 * fitted)[:, None]
        if not sample.additive:
            width = reach * _lengths(weighted, jacobian * sample.sd[rows, None], shared)
    scale = result._error_scale[rows]
    if not (noise.is_likelihood and noise.independent):  # J alone does not give such errors
        unit = _lengths(weighted, np.eye(len(names)) * moving[..., None], shared)
        ratios = result._estimates.unit_stderr[rows] / unit
        scale = scale * np.where(np.isfinite(ratios), ratios, 1).max(
            1, initial=int(noise.independent)
        )
    return scale[:, None] * _lengths(weighted, slopes, shared)


def _lengths(jacobian: np.ndarray, slopes: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """‖J⁺ᵀg‖ for each fit and column g of `slopes`. All the fits inform the `shared` rows."""
    own, lengths = jacobian[:, ~shared], np.zeros(1)
    if shared.any():  # what is left of their columns when each fit's own parameters follow them
        basis, recipe, *_ = whiten(own)
        overlap = jacobian[:, shared] @ basis.mT
        left = np.hstack(jacobian[:, shared] - overlap @ basis)[None]
        lengths = _own_lengths(left, slopes[:, shared] - overlap @ recipe @ slopes[:, ~shared])
    return np.hypot(lengths, _own_lengths(own, slopes[:, ~shared]))


def _own_lengths(jacobian: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    whitened = whiten(jacobian)
    parts = abs(whitened.axes @ slopes)
    unseen = ~whitened.seen & (parts > 1e-9 * parts.max(1, keepdims=True, initial=0))
    return np.where(unseen.any(1), np.inf, np.hypot.reduce(whitened.recipe @ slopes, 1, initial=0))


class Whitened(NamedTuple):
    """The singular value decomposition of each Jᵀ, on unit columns of J."""

    basis: np.ndarray  # (fits, parameters, points): orthonormal rows, or zeros, that span J
    recipe: np.ndarray  # (fits, parameters, parameters): basis = recipe·Jᵀ
    axes: np.ndarray  # as `recipe`, for all singular vectors and without their singular values
    seen: np.ndarray  # (fits, parameters, 1): whether each singular value is more than rounding


@np.errstate(all="ignore")
def whiten(jacobian: np.ndarray) -> Whitened:
    """`jacobian` has shape (fits, parameters, points)."""
    norms = np.hypot.reduce(jacobian, 2, keepdims=True)
    norms[norms == 0] = 1
    axes, sizes, basis = np.linalg.svd(jacobian / norms, full_matrices=False)
    seen, axes = sizes[..., None] > rank_tolerance(sizes.dtype), axes.mT / norms.mT
    return Whitened(basis * seen, np.where(seen, axes / sizes[..., None], 0), axes, seen)
