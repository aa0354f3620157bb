"""Reading unknowns from a standard curve."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.columns import column
from jaxfit.fitting.model.forms import arranged
from jaxfit.fitting.results.fitted import Fitted, FitWarning
from jaxfit.fitting.results.intervals import band
from jaxfit.fitting.results.sample import Sample
from jaxfit.status import warn

_GRID = 128
_DOUBLINGS = 24  # of a step, below the range of the standards and again above it
_HALVINGS = 48


class Inverse(NamedTuple):
    """The x that gives a reading, and the ends of its interval."""

    x: Any
    low: Any
    high: Any


def invert(
    result: Fitted, y: Any, level: float = 0.95, *, sigma: Any = None, weights: Any = None
) -> Inverse:
    """The x at which the curve gives each new reading `y`, as `(x, low, high)`.

    The interval holds every x nearby whose prediction band contains the reading. So it allows for
    the reading's own noise and for the error of the curve, and for a line it is exact. An open
    side, as near a plateau, is infinite. A reading that the curve never gives has NaN, with a
    `FitWarning`.

    Args:
        y: A number or an array. For a batch, its last axis is of readings, as that of x is.
        sigma: The standard deviations of the readings, as for `band`.
        weights: Their weights instead. The mean of three replicates has weight 3.

    Raises:
        ValueError: If the curve gives a reading twice within the range of the standards.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> np.round(result.invert(4.0), 2)
        array([1.5 , 1.19, 1.81])
    """
    standards, batch = _standards(result), result._batch
    readings = column("y", y).filled().astype(float)
    shape = batch + readings.shape[-1:] if batch else readings.shape

    def as_rows(values: Any) -> Any:
        return np.broadcast_to(values, shape).reshape(len(standards), -1)

    def at(x: np.ndarray) -> Any:
        return arranged(result._record.kept.layout, [x.reshape(*batch, -1)], dict)

    def curve(x: np.ndarray) -> np.ndarray:
        return result.predict(at(x)).reshape(x.shape)

    noise = {"sigma": sigma, "weights": weights}
    noise = {
        k: np.tile(as_rows(a), 2).reshape(*batch, -1) for k, a in noise.items() if a is not None
    }
    y, span = as_rows(readings), np.ptp(standards, axis=1, keepdims=True)

    def in_band(x: np.ndarray) -> np.ndarray:
        low, high = (a.reshape(x.shape) for a in band(result, at(x), level, "prediction", **noise))
        return (low <= np.tile(y, 2)) & (np.tile(y, 2) <= high)

    x = _roots(curve, y, standards, bool(batch))
    if lost := np.count_nonzero(np.isnan(x) & ~np.isnan(y) & result._estimates.converged[:, None]):
        warn(f"the curve has no one x for {lost} of the readings, so those are NaN", FitWarning)
    steps = span * 2.0**-_DOUBLINGS * np.repeat([-1, 1], y.shape[1])
    low, high = np.hsplit(_edge(in_band, np.tile(x, 2), steps), 2)
    return Inverse(*(a.reshape(shape) if shape else a.item() for a in (x, low, high)))


def _standards(result: Fitted) -> np.ndarray:
    """For each fit, a rising grid over the x that were fitted, half of which follows the points."""
    data, sample = result._record.dataset(), Sample(result)
    used, curve = sample.as_given(sample.used), result._curve_for(data.layout, data.x)[0]
    if len(data.x) != 1 or used.ndim != 2 or curve.complex or not (curve.pointwise or curve.opaque):
        raise ValueError("invert needs a model that gives one real value for each value of one x")
    x = np.where(used, (data.rows() if data.batch else data).x[0].filled(), np.nan)
    x = np.sort(np.where(used.any(1, keepdims=True), x, 0), 1)
    steps, last = np.linspace(0, 1, _GRID), np.isfinite(x).sum(1, keepdims=True) - 1
    own = np.take_along_axis(x, np.rint(steps * last).astype(int), 1)
    return np.sort(np.c_[own, own[:, :1] + steps * np.ptp(own, axis=1, keepdims=True)], 1)


def _roots(curve: Callable[..., Any], y: np.ndarray, grid: np.ndarray, lenient: bool) -> np.ndarray:
    """Where the curve meets `y`: within the `grid`, or else beyond the end that comes nearer."""
    excess = curve(grid)[:, None] - y[..., None]
    crossings = np.diff(excess > 0, axis=2) & ~np.isnan(np.diff(excess, axis=2))
    if (twice := crossings.sum(2) > 1).any() and not lenient:
        raise ValueError(
            f"the curve gives {y[twice][0]:g} at more than one x: fit the standards on one side "
            "of its turning point"
        )
    inside, upwards = crossings.any(2), abs(excess[..., -1]) < abs(excess[..., 0])
    first = np.where(inside, crossings.argmax(2), -1 * upwards)
    start, after = (np.take_along_axis(grid, first + k, 1) for k in (0, 1))
    outwards = np.ptp(grid, axis=1, keepdims=True) * 2.0**-_DOUBLINGS * np.where(upwards, 1, -1)
    offset = np.take_along_axis(excess, first[..., None], 2)[..., 0]
    step = np.where(inside, after - start, outwards)
    x = _edge(lambda x: np.sign(curve(x) - y) * offset > 0, start, step)
    x = np.where(np.isfinite(x), x, start)
    # The sign also changes at a pole or a jump, and is lost where the model has no value.
    size = np.fmax.reduce(abs(excess), 2)
    return np.where(~twice & (abs(curve(x) - y) <= 1e-7 * size), x, np.nan)


def _edge(holds: Callable[..., Any], start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Where a condition first fails, going from `start` in doubling steps. Infinite if nowhere."""
    near, far = start, start + step
    for _ in range(2 * _DOUBLINGS):
        if not (open_ := holds(far)).any():
            break
        near, far = np.where(open_, far, near), np.where(open_, 2 * far - start, far)
    for _ in range(_HALVINGS):
        good = holds(middle := near / 2 + far / 2)
        near, far = np.where(good, middle, near), np.where(good, far, middle)
    return np.where(open_, np.copysign(math.inf, step), near)
