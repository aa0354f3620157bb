"""Bootstrap intervals: percentiles of the estimates from data drawn afresh."""

from typing import Any

import numpy as np

from jaxfit.fitting.chunks import at_rows, pieces, take
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise.base import Draw
from jaxfit.fitting.results import freedom
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.propagation import whiten
from jaxfit.fitting.results.sample import Sample, limits

_TOLERANCE = 1e-3  # standard errors: far below the scatter of a percentile


def bootstrap(
    sample: Sample, level: float, scheme: str, count: int, seed: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The ends (fits, 2, parameters), and the share of each fit's refits that failed."""
    result, rng = sample.result, np.random.default_rng(seed)
    parameters, estimates, size = result._parameters, result._all_values, result._estimates.size
    ends, failures = limits(result), np.zeros(len(estimates))
    slopes, undetermined = result._slopes, np.isinf(result._unit_stderr)
    # With no point to spare, the data show nothing of their noise.
    known = scheme in ("parametric", "events") and sample.noise.known_scale
    rows = np.flatnonzero(result._estimates.converged & (known | (np.ravel(result.dof) > 0)))
    tail = int((count + 1) * (1 - level) / 2 + 1e-9) - 1
    widening = _widening(result, level)
    for group in pieces(rows, max(count * size * (size + 4), sample.y.shape[1] * size**2)):
        residuals = (sample.y[group] - sample.fitted[group]) / sample.sd[group]
        stretch = widening[group]
        if scheme == "wild":
            residuals, stretch = _leveraged(sample, group, residuals, slopes[group], level)
        members, found = (
            np.arange(len(group)).repeat(count),
            Estimates.zeros(len(group) * count, size),
        )
        for part in pieces(np.arange(len(members)), sample.y.shape[1]):
            owners = group[members[part]]
            x, picks = at_rows(sample.x, owners), None
            if scheme in ("parametric", "events"):
                draw = sample.noise.simulate(rng, _source(sample, owners, x, rng))
                x, y = draw.inputs, draw.y
            else:
                y, picks = _draw(sample, owners, take(residuals, members[part]), scheme, rng)
            found[part] = sample.redraw(owners, x, y, picks, _TOLERANCE)
        values = parameters.expand(parameters.with_free(result._values[group[members]], found.x))
        values, loose = (
            a.reshape(len(group), count, -1) for a in (values, np.isinf(found.unit_stderr))
        )
        if sample.breaks:  # each refit ends in the middle of a gap, but could be anywhere in it
            values += (
                rng.standard_normal((*values.shape[:2], len(sample.breaks)))
                @ sample.break_errors()[group]
            )
        # A value that a refit did not find counts as lying beyond both ends.
        unknown = (
            ~found.converged.reshape(-1, count, 1)
            | (loose @ (slopes[group] != 0))
            | np.isnan(values)
        )
        for side, sign in enumerate((1, -1)):
            end = sign * np.partition(np.where(unknown, -np.inf, sign * values), tail, 1)[:, tail]
            ends[group, side] = end + (stretch - 1) * np.where(
                np.isinf(end), 0, end - estimates[group]
            )
        failures[group] = (unknown & ~undetermined[group, None]).any(2).mean(1)
    # Data drawn on a bound may never leave it, as with no counts from no background.
    stuck = np.isnan(result._unit_stderr) & (ends[:, 0] == ends[:, 1]) | undetermined
    return np.where(stuck[:, None], limits(result), ends), failures


def _widening(result: Fitted, level: float) -> np.ndarray:
    """New data take several estimated numbers of the noise for true, so the intervals are short.

    The refits do scatter for having estimated them, which is half of the `inflation`.
    """
    if not freedom.varies(result):
        return np.ones((len(result._estimates), 1))
    own = freedom.of_parameters(result)
    drawn = freedom.Freedom(np.full(own.dof.shape, np.inf), np.sqrt(own.inflation))
    return own.critical(level) / drawn.critical(level)


@np.errstate(all="ignore")
def _leveraged(
    sample: Sample, rows: np.ndarray, residuals: np.ndarray, slopes: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The residuals for a wild bootstrap, and the factor by which to widen each interval.

    A residual is smaller than its noise by √(1 − h), where h is its leverage. And a parameter that
    rests on few points has an uncertain error, so it needs Student's quantile. Its degrees of
    freedom are Satterthwaite's, for the variance Σc²r²/(1 − h) of an estimate Σc·y.
    """
    from scipy.special import ndtri, stdtrit  # slow to import

    basis, recipe, *_ = whiten(sample.jacobian(rows))
    leverage, dof = np.sum(basis**2, 1), np.ravel(sample.result.dof)[rows, None]
    alone = leverage > 1 - 1e-6  # such a point shows nothing of its noise, so it takes the mean
    typical = np.hypot.reduce(residuals, 1, keepdims=True) / np.sqrt(dof)
    residuals = np.where(alone, typical, residuals / np.sqrt(1 - leverage))
    shares = (recipe @ slopes).mT @ basis
    shares = (shares / abs(shares).max(2, keepdims=True)) ** 2
    weights = np.where(alone[:, None], 0, shares / (1 - leverage[:, None]))
    overlaps = np.einsum("fin,fpn,fjn->fpij", basis, weights, basis, optimize=True)
    variance = np.sum(weights**2 * (1 - 2 * leverage[:, None]), 2) + np.sum(overlaps**2, (2, 3))
    effective = np.fmin(shares.sum(2) ** 2 / variance, dof).clip(1)
    return residuals, stdtrit(effective, (1 + level) / 2) / ndtri((1 + level) / 2)


def _source(sample: Sample, owners: np.ndarray, x: list[Any], rng: Any) -> Draw:
    """The fitted distribution. A lone level varies by √(dof/χ²), which gives Student's t."""
    result, level = sample.result, np.ones((1, 1))
    if not sample.noise.known_scale:
        dof = np.ravel(result.dof)[owners, None]
        doubt = 1 if freedom.varies(result) else np.sqrt(dof / rng.chisquare(dof))
        level = result._noise_level[owners, None] * doubt
    y, fitted, sd = (take(a, owners) for a in (sample.y, sample.fitted, sample.sd))
    tuning = np.zeros((1, 0)) if sample.tuning is None else sample.tuning[owners]
    return Draw((len(owners), y.shape[1]), y, fitted, sd, level, x, tuning)


def _draw(
    sample: Sample, owners: np.ndarray, residuals: np.ndarray, scheme: str, rng: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """New measurements for each of `owners`, and for pairs the point that each belongs to."""
    y, fitted, sd, used = (
        take(a, owners) for a in (sample.y, sample.fitted, sample.sd, sample.used)
    )
    noise, shape, points = sample.noise, (len(owners), y.shape[1]), used.sum(1, keepdims=True)
    if scheme == "wild":
        return fitted + sd * residuals * noise.wild_multipliers(rng, shape), None
    if sample.additive:
        # Residuals are smaller than the noise, and only estimate it. Scaling each data set by
        # √(n/χ²) mends both: for a linear model the estimates then follow Student's t.
        scale = np.sqrt(points / rng.chisquare(np.ravel(sample.result.dof)[owners, None]))
        y = fitted + scale * sd * residuals
    order = np.argsort(~used, 1, stable=True)  # the points in use come first
    draws = (rng.random(shape) * (points * (1 + (scheme == "residuals")))).astype(np.intp)
    if scheme == "residuals":  # with either sign, so that they need no centring
        pool = np.take_along_axis(residuals, order, 1)[..., None] * [1, -1]
        return fitted + scale * sd * np.take_along_axis(pool.reshape(len(pool), -1), draws, 1), None
    picks = np.where(used, np.take_along_axis(order, draws, 1), np.arange(shape[1]))
    return np.take_along_axis(y, picks, 1), picks
