"""Bootstrap intervals: percentiles of the estimates from data drawn afresh."""

from typing import Any

import numpy as np

from jaxfit.fitting.kernel import NORMS, STATUS, Vectors
from jaxfit.fitting.parameters import take
from jaxfit.fitting.refit import Sample, limits, pieces, table
from jaxfit.status import Status

_TOLERANCE = 1e-3  # standard errors: far below the scatter of a percentile


def schemes(loss: str, sigma_given: bool) -> tuple[str, ...]:
    """The ways to draw data that suit a fit. The first is the default."""
    gaussian = ("parametric",) if sigma_given or loss == "l2" else ()
    if loss == "poisson":
        return "parametric", "pairs"
    if loss == "l2" and sigma_given:
        return "parametric", "residuals", "pairs"
    if loss in NORMS:  # whose residuals crowd at zero, or at their extreme
        return ("pairs", *gaussian) if loss == "l1" else gaussian
    return "residuals", "pairs", *gaussian


def bootstrap(
    sample: Sample, level: float, scheme: str, count: int, seed: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The ends (fits, 2, parameters), and the share of each fit's refits that failed."""
    result, rng = sample.result, np.random.default_rng(seed)
    estimates, undetermined = table(result.params), table(result.undetermined)
    free, bounds = result._parameters.free, result._parameters.bounds
    ends, failures = limits(result), np.zeros(len(estimates))
    # With no point to spare, the data show nothing of their noise.
    known = scheme == "parametric" and (result._sigma_given or result.loss == "poisson")
    rows = np.flatnonzero(np.ravel(result.success) & (known | (np.ravel(result.dof) > 0)))
    tail = int((count + 1) * (1 - level) / 2 + 1e-9) - 1
    for group in pieces(rows, count * len(free) * (len(free) + 4)):
        summaries = []
        for owners in pieces(group.repeat(count), sample.y.shape[1]):
            y, picks = _draw(sample, owners, scheme, known, rng)
            start, box = take(estimates, owners), None if bounds is None else take(bounds, owners)
            summaries.append(sample.refit(owners, start, box, _TOLERANCE, y=y, picks=picks))
        summary = np.concatenate(summaries).reshape(len(group), count, -1)
        found, failed = Vectors.of(summary, len(free)), summary[..., STATUS] != Status.CONVERGED
        # A value that a refit did not find counts as lying beyond both ends.
        unknown = failed[..., None] | np.isinf(found.unit_stderr)
        for side, sign in enumerate((1, -1)):
            ordered = np.partition(np.where(unknown, -np.inf, sign * found.x), tail, 1)
            ends[group[:, None], side, free] = sign * ordered[:, tail]
        failures[group] = (unknown & ~undetermined[group][:, None, free]).any(2).mean(1)
    # Data drawn on a bound may never leave it, as with no counts from no background.
    stuck = table(result.at_bound) & (ends[:, 0] == ends[:, 1]) | undetermined
    return np.where(stuck[:, None], limits(result), ends), failures


def _draw(
    sample: Sample, owners: np.ndarray, scheme: str, known: bool, rng: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """New measurements for each of `owners`, and for pairs the point that each belongs to."""
    arrays = sample.y, sample.fitted, sample.sd, sample.used
    y, fitted, sd, used = (take(a, owners) for a in arrays)
    shape, counts = (len(owners), y.shape[1]), sample.result.loss == "poisson"
    if known:
        return (rng.poisson(fitted, shape) if counts else rng.normal(fitted, sd, shape)), None
    residuals, points = (y - fitted) / sd, used.sum(1, keepdims=True)
    # Residuals are smaller than the noise, and only estimate it. Scaling each data set by
    # √(n/χ²) mends both: for a linear model the estimates then follow Student's t.
    dof = np.ravel(sample.result.dof)[owners, None]
    scale = 1.0 if counts else np.sqrt(points / rng.chisquare(dof))
    if scheme == "parametric":
        level = np.hypot.reduce(residuals, 1, keepdims=True) / np.sqrt(points)
        return rng.normal(fitted, scale * level * sd, shape), None
    order = np.argsort(~used, 1, stable=True)  # the points in use come first
    draws = (rng.random(shape) * (points * (1 + (scheme == "residuals")))).astype(np.intp)
    if scheme == "residuals":  # with either sign, so that they need no centring
        pool = np.take_along_axis(residuals, order, 1)[..., None] * [1, -1]
        return fitted + scale * sd * np.take_along_axis(pool.reshape(len(pool), -1), draws, 1), None
    picks = np.where(used, np.take_along_axis(order, draws, 1), np.arange(shape[1]))
    return np.take_along_axis(y if counts else fitted + scale * sd * residuals, picks, 1), picks
