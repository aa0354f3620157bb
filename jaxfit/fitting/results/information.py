"""Errors from the observed information, which is the Hessian of the likelihood."""

import numpy as np

from jaxfit.fitting.chunks import at_rows, pieces
from jaxfit.fitting.data.dataset import ignore_fault
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.problem import Problem

# Of the error that a parameter would have if the others were known.
_STEP, _OPAQUE_STEP = 1e-5, 2e-3
_FLAT = 1e-4  # a curvature, where each parameter's own is about one


@np.errstate(all="ignore")
def use_observed_information(problem: Problem, found: Estimates, values: np.ndarray) -> None:
    """Put its errors in place of those that were `found` at these independent `values`.

    They are kept at a kink, where differences of the gradient miss the curvature.
    """
    determined = np.isfinite(found.unit_stderr)
    moving = ~np.isnan(found.unit_stderr) & (found.column_norms > 0)
    units = np.where(moving, 1 / found.column_norms, 0)
    hessian, pairs = _hessian(problem, values, units), moving[:, None] & moving[..., None]
    hessian = np.where(pairs, hessian + hessian.mT, 2 * np.eye(found.size)) / 2
    sizes, axes = np.linalg.eigh(np.nan_to_num(hessian, posinf=0, neginf=0))
    # Redundant parameters, such as amplitudes of which only the ratio counts, leave flat axes.
    flat = (abs(sizes) < _FLAT) & np.isinf(found.unit_stderr).any(1, keepdims=True)
    sizes[flat] = np.inf
    covariance = axes / sizes[:, None] @ axes.mT
    errors = np.sqrt(np.einsum("fii->fi", covariance))
    ratios = np.where(determined, errors * units / found.unit_stderr, 1)
    sound = (sizes > 0).all(1) & (abs(np.log(ratios)) < 0.7).all(1)
    sound &= moving.sum(1) - flat.sum(1) == found.rank
    pairs = determined[:, None] & determined[..., None]
    correlation = np.where(
        pairs, covariance / errors[:, None] / errors[..., None], found.correlation
    )
    found.unit_stderr[sound] *= ratios[sound]
    found.correlation[sound] = correlation[sound]


def _hessian(problem: Problem, values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """By differences of the gradient Σw(μ − y)μ′/V(μ), with the parameters in these `units`."""
    curve, data, parameters = problem
    data, free, fits = data.rows() if data.batch else data, list(parameters.free), len(values)
    _, y, sqrt_weights = data.points(ignore_fault)
    y, weights = (np.broadcast_to(a, y.shape).reshape(fits, 1, -1) for a in (y, sqrt_weights**2))
    own, high = values[:, free], parameters.limits(np.arange(fits))[1][:, free]
    steps = units * (_OPAQUE_STEP if curve.opaque else _STEP)
    steps = np.where(own + steps < high, own + steps, own - steps) - own
    trials = values[:, None].repeat(len(free) + 1, 1)  # the first of which stays where it is
    trials[:, 1 + np.arange(len(free)), free] += steps
    trials = trials.reshape(-1, values.shape[1])
    x, gradients = data.inputs(), np.empty(trials.shape)
    for part in pieces(np.arange(len(trials)), 8 * y[0].size * values.shape[1]):
        rows = part // (len(free) + 1)
        mean, slopes = curve.linearise(trials[part], at_rows(x, rows))
        measured, weight = y[rows, 0], weights[rows, 0]
        factors = weight * (mean - measured) / data.noise.variance(mean)
        factors = np.where(np.isfinite(factors), factors, weight)  # as at a rate of zero
        gradients[part] = (slopes @ factors[..., None])[..., 0]
    gradients = gradients.reshape(fits, len(free) + 1, -1)[..., free]
    return (gradients[:, 1:] - gradients[:, :1]) * units[:, None] * (units / steps)[..., None]
