"""How close the curve comes to the data, and where each fit began."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.estimates import Origin
from jaxfit.fitting.model.normalised import Normalised
from jaxfit.fitting.noise.events import Events
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample


def residuals(result: Fitted) -> np.ndarray:
    """Data minus curve, unweighted and in the shape of y. A point that was left out has NaN."""
    if not result._noise.misfit_name:
        raise ValueError("events have no residuals: compare a histogram of them with the density")
    sample = Sample(result)
    found = sample.as_given(np.where(sample.used, sample.y - sample.fitted, np.nan))
    return found.reshape(result._batch + found.shape[1:])


def r_squared(result: Fitted) -> Any:
    """1 − Σw|y − f|²/Σw|y − ȳ|² for each fit, with the weights of `sigma` or `weights`, if any.

    It is negative for a curve that is worse than the mean ȳ, and NaN if y does not vary. It is
    NaN for a density too, and for a joint fit, whose data sets each have their own.
    """
    if result.datasets or not result._noise.misfit_name:
        return result._shaped(np.full(len(result._estimates), np.nan))
    sample = Sample(result)
    measured = slice(sample.y.shape[1] - sample.noise.unmeasured)
    y, fitted, factors = (
        a[:, measured].reshape(len(a), 1 + sample.outputs.complex, -1)  # each part has its mean
        for a in (sample.y, sample.fitted, sample.used / sample.sd)
    )
    with np.errstate(all="ignore"):
        weights = (factors / factors.max((1, 2), keepdims=True)) ** 2
        mean = np.sum(weights * y, 2, keepdims=True) / weights.sum(2, keepdims=True)
        misfit, spread = (
            np.hypot.reduce(np.hypot.reduce(factors * (y - a), 2), 1) for a in (fitted, mean)
        )
        return result._shaped(np.where(spread > 0, 1 - (misfit / spread) ** 2, np.nan))


class Observed(NamedTuple):
    """The events of a `fit_density`."""

    values: np.ndarray
    low: float  # of the range, or of the events if the range reaches far beyond them
    high: float
    factor: float  # from `predict` to the expected number of events for each unit of x


def events(result: Fitted) -> Observed | None:
    """Those of one fit, if it is of a density."""
    if not isinstance(result._record.kept.noise, Events):
        return None
    data = result._record.dataset()
    x, is_event = data.noise.observations(data.x, data.y.values, data.used())
    values, nodes = x[is_event], x[data.used() & ~is_event]
    seen, ends = (np.array([a.min(), a.max()]) for a in (values if values.size else nodes, nodes))
    low, high = np.where(abs(ends - seen) > 20 * np.ptp(seen), seen, ends)
    is_normalised = isinstance(result.model._form, Normalised)
    return Observed(values, low, high, len(values) if is_normalised else 1)


def correlation(result: Fitted) -> np.ndarray:
    """Shape (..., p, p), in the order of `names`. NaN for a parameter with no finite error."""
    unit = result._unit_stderr
    known = np.isfinite(unit) & (unit > 0)
    found = np.where(
        known[..., None] & known[:, None], result._errors.correlation.clip(-1, 1), np.nan
    )
    np.einsum("...ii->...i", found)[known] = 1
    return found.reshape(result._batch + found.shape[1:])


def origin(result: Fitted) -> Any:
    """Where the start came from, as a word. For a batch, an array of them.

    `"given"` is `p0`, and `"search"` a search for a missing start. `"rescue"` is a search after the
    given start failed, and `"better"` one that found a lower minimum than it. `"moved"` is a point
    near the given start. `"corrected"` is a global fit whose bias was removed.
    """
    words = np.array([kind.name.lower() for kind in Origin], object)
    return result._shaped(words[np.nan_to_num(result._estimates.origin).astype(int)])
