"""The delta method: the standard error √(gᵀCg) of a function with gradient g."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.fitting.curves import evaluate
from jaxfit.fitting.kernel import NOISE
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import take
from jaxfit.fitting.refit import Sample, pieces, table
from jaxfit.linalg import rank_tolerance

if TYPE_CHECKING:
    from jaxfit.fitting.result import FitResult


def noise_level(result: "FitResult") -> np.ndarray:
    """The standard deviation of a weighted residual, for each fit."""
    estimated = result._summary[..., NOISE].ravel()
    return np.ones_like(estimated) if result._sigma_given or result._noise_known else estimated


def propagate(result: "FitResult", curve: Curve, x: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Values and errors (fits, outputs), and slopes (fits, free parameters, outputs)."""
    free = result._parameters.free
    values, slopes = _linearised(result, curve, x, slice(None))
    stderr = table(result.stderr)[:, free, None]
    correlation = np.nan_to_num(result._vectors.correlation).reshape(-1, len(free), len(free))
    moving = np.where(np.isnan(stderr), 0, slopes)
    with np.errstate(all="ignore"):
        terms = np.where(moving == 0, 0, moving * stderr)
        most = abs(terms).sum(1)
        terms /= most[:, None]
        share = np.sum(terms * (correlation @ terms), 1)
        errors = most * np.sqrt(np.fmax(share, 1e-14))
    # The terms cancel beyond the covariance's digits, or their infinities may cancel.
    lost = (most > 0) & ~(share > 1e-9) & np.isfinite(slopes).all(1)
    doubtful = np.flatnonzero(lost.any(1) & np.isfinite(noise_level(result)))
    if doubtful.size and not result.shared:
        sample = Sample(result)
        for rows in pieces(doubtful, sample.y.shape[1] * len(free)):
            errors[rows] = _from_jacobian(sample, rows, moving[rows], stderr[rows])
    failed = ~np.reshape(result.success, (-1, 1)) | np.isnan(values)
    return np.where(failed, np.nan, values), np.where(failed, np.nan, errors), slopes


def _from_jacobian(sample: Sample, rows: np.ndarray, slopes: Any, stderr: Any) -> np.ndarray:
    """s‖J⁺ᵀg‖, which is infinite only where g has a part that J does not see."""
    fitted, jacobian = _linearised(sample.result, sample.curve, sample.x, rows)
    with np.errstate(all="ignore"):
        sd = np.sqrt(fitted.clip(1e-6)) if sample.result.loss == "poisson" else sample.sd[rows]
        jacobian = np.where(sample.used[rows, None] & ~np.isnan(stderr), jacobian / sd[:, None], 0)
        norms = np.hypot.reduce(jacobian, 2, keepdims=True)
        norms[norms == 0] = 1
        axes, sizes, _ = np.linalg.svd(jacobian / norms, full_matrices=False)
        seen = sizes[..., None] > rank_tolerance(sizes.dtype)
        whitener = np.where(seen, axes.mT / norms.mT / sizes[..., None], 0)
        parts = axes.mT @ (slopes / norms)
        unseen = (~seen & (abs(parts) > 1e-9 * abs(parts).max(1, keepdims=True))).any(1)
        # A robust fit's errors can exceed what the noise alone gives.
        implied = np.where(np.isfinite(stderr), stderr, 0)[..., 0] / np.hypot.reduce(whitener, 1)
        noise = np.fmax(noise_level(sample.result)[rows], np.fmax.reduce(implied, 1))
        return np.where(unseen, np.inf, noise[:, None] * np.hypot.reduce(whitener @ slopes, 1))


def _linearised(result: "FitResult", curve: Curve, x: list[np.ndarray], rows: Any) -> Any:
    columns = evaluate(curve, table(result.params)[rows], [take(a, rows) for a in x], True)
    return columns[:, -1], columns[:, result._parameters.free]
