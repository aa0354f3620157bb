"""Intervals for a result's parameters, its curve and quantities derived from it."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxfit.fitting.columns import column
from jaxfit.fitting.model import Shape, broadcasts
from jaxfit.fitting.noise.stacked import Stacked
from jaxfit.fitting.results import freedom
from jaxfit.fitting.results.across import global_profile
from jaxfit.fitting.results.bootstrap import bootstrap
from jaxfit.fitting.results.fitted import Fitted, FitWarning
from jaxfit.fitting.results.profile import profile
from jaxfit.fitting.results.propagation import propagate
from jaxfit.fitting.results.sample import Sample, limits
from jaxfit.status import warn

MOST_RESAMPLES = 10**6


def confidence_intervals(
    result: Fitted,
    level: float = 0.95,
    method: str = "wald",
    *,
    resample: str | None = None,
    count: int = 2000,
    seed: Any = 0,
) -> dict[str, tuple[Any, Any]]:
    """`(low, high)` by name, within the bounds. An open side is infinite, and a failed row NaN.

    Args:
        method: `"wald"` is the estimate ± t·stderr, with t from Student's distribution, or the
            normal one if the noise is known. `"profile"` is where holding the parameter raises
            `rss` by t²s². `"bootstrap"` takes percentiles of `count` fits to redrawn data.
        resample: `"wild"`, `"residuals"`, `"pairs"` or `"parametric"`. The default suits the loss.
        seed: For `numpy.random.default_rng`.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> np.round(result.confidence_intervals()["a"], 3)
        array([1.717, 2.203])
    """
    if result._whole:
        options: Any = {"resample": resample, "count": count, "seed": seed}
        every = confidence_intervals(result._whole.joint, level, method, **options)
        return {name: every[other] for name, other in result._whole.names.items()}
    if result._record.kept.name and method != "wald":
        raise ValueError(f"{method} intervals need the whole of a joint fit, not one data set")
    _require_level(result, level)
    critical, estimates = freedom.of_parameters(result).critical(level), result._all_values
    failed = ~result._estimates.converged
    if method not in ("wald", "profile", "bootstrap"):
        raise ValueError(f'method must be "wald", "profile" or "bootstrap", not {method!r}')
    if resample is not None and method != "bootstrap":
        raise ValueError('resample applies only to method="bootstrap"')
    if result._whole_dof and method != "wald":
        raise ValueError(f"{method} intervals need the whole of a global fit: ask for them there")
    if result.shared and method == "bootstrap":
        raise ValueError('a fit with shared parameters has no bootstrap: use "wald" or "profile"')
    if method == "wald":
        require_errors(result, "Wald intervals")
        widths = critical * result._stderr
        ends = np.stack([estimates - widths, estimates + widths], 1)
    elif method == "profile":
        ends, beaten = _profile(result, critical, level)
        failed |= beaten
    else:
        ends = _bootstrap(result, level, resample, count, seed)
    low, high = np.split(limits(result), 2, 1)
    ends = np.where(low == high, low, ends.clip(low, high))
    ends = np.where(failed[:, None, None], np.nan, ends).T
    return {
        name: (result._shaped(low), result._shaped(high))
        for name, (low, high) in zip(result.names, ends, strict=True)
    }


def band(
    result: Fitted,
    x: Any,
    level: float = 0.95,
    kind: str = "confidence",
    *,
    sigma: Any = None,
    weights: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`(low, high)` at each point of `x`, shaped as from `predict`.

    A `"confidence"` band, f ± t·√(gᵀCg) with g = ∂f/∂params, holds the true curve. Its C
    includes any parameter that ended on a bound. A `"prediction"` band adds the noise, to hold a
    new measurement. If the fit's `sigma` or `weights` varied between points, give theirs at `x`.
    Each part of a complex curve has a band of its own.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> np.round(result.band([1.5], kind="prediction"), 2).ravel()
        array([3.39, 4.61])
    """
    _require_level(result, level)
    critical, noise = freedom.of_level(result).critical(level), result._noise
    require_errors(result, "bands")
    if kind not in ("confidence", "prediction"):
        raise ValueError(f'kind must be "confidence" or "prediction", not {kind!r}')
    weighable = kind == "prediction" and (noise.takes_weights or noise.weighting())
    if not weighable and (sigma is not None or weights is not None):
        raise ValueError("sigma and weights apply only to a prediction band, and not for counts")
    curve, inputs = result._curve_at(x)
    values, errors = propagate(result, curve, inputs, critical[:, 0])
    shape = result._batch + curve.shape
    if freedom.varies(result):
        slopes = curve.linearise(result._values, inputs)[1]
        of_curve, critical = (each.critical(level) for each in freedom.of_curve(result, slopes))
        errors = errors * of_curve / critical
    if kind == "confidence":
        ends = np.array([values - critical * errors, values + critical * errors])
    else:
        sd = _new_noise(result, shape, sigma, weights, curve.complex).reshape(errors.shape)
        if isinstance(noise, Stacked):
            noise = noise.at(Sample(result).tuning if noise.is_tuned else None)
        ends = noise.prediction_interval(values, errors, sd, critical, level)
    ends = ends.clip(*noise.support)
    return result._as_outputs(ends[0], curve), result._as_outputs(ends[1], curve)


def _require_level(result: Fitted, level: float) -> None:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    require_success(result)


def require_success(result: Fitted) -> None:
    if not result._batch and not result.success:
        raise ValueError("the fit did not converge, so it has no uncertainties")


def require_errors(result: Fitted, what: str) -> None:
    if not result._noise.smooth:
        raise ValueError(
            f"{what} need standard errors, which loss={result.loss!r} does not give: "
            'use confidence_intervals(method="bootstrap"), or another loss'
        )


def _profile(result: Fitted, critical: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    if not result._noise.is_likelihood:
        other = "wald" if result.shared else "bootstrap"
        raise ValueError(f'loss={result.loss!r} has no likelihood to profile: use "{other}"')
    ends, lost, better = (
        global_profile(result, critical, level)
        if result.shared
        else profile(Sample(result), critical, level)
    )
    if (beaten := np.isfinite(better).all(1)).any():
        values = better[beaten][0, result._places].tolist()
        start = dict(zip(result._parameters.names, values, strict=True))
        advice = f"the profile found a lower minimum than the fit: fit again from p0={start}"
        if not result._batch:
            raise ValueError(advice)
        first = np.argwhere(beaten.reshape(result._batch))[0].tolist()
        _warn(f"the intervals of {beaten.sum()} fits are NaN. For the first, at {first}, {advice}")
    if names := [n for n, a in zip(result.names, lost[~beaten].T, strict=True) if a.any()]:
        _warn(
            f"fits failed along the profile of {', '.join(names)}, so a side is reported as open: "
            "bound the parameters to where the model is defined"
        )
    return ends, beaten


def _bootstrap(result: Fitted, level: float, resample: Any, count: int, seed: Any) -> Any:
    allowed = result._noise.schemes
    if not allowed or resample not in (None, *allowed):
        advice = "use " + " or ".join(map(repr, allowed)) if allowed else "give sigma"
        raise ValueError(f"resample={resample!r} does not suit this {result.loss} fit: {advice}")
    least = int(np.ceil(2 / (1 - level) - 1e-9))
    if not isinstance(count, Integral) or not least <= count <= MOST_RESAMPLES:
        raise ValueError(
            f"count must be an integer from {least} to {MOST_RESAMPLES}, not {count!r}"
        )
    ends, failures = bootstrap(Sample(result), level, resample or allowed[0], count, seed)
    if (worst := failures.max(initial=0)) > (1 - level) / 20:
        _warn(
            f"up to {worst:.1%} of the bootstrap fits failed or left a parameter undetermined. "
            "They count as lying beyond both ends, which widens the intervals"
        )
    return ends


def _new_noise(result: Fitted, shape: Shape, sigma: Any, weights: Any, complex: bool) -> Any:
    """The standard deviation of a new measurement at each point."""
    weighting, each = (
        result._record.weighting,
        result._batch + (1,) * (len(shape) - len(result._batch)),
    )
    name, given, other = (
        ("sigma", sigma, weights) if weighting == "sigma" else ("weights", weights, sigma)
    )
    if other is not None:
        raise ValueError(f"this fit's prediction band takes the noise of new points as {name}")
    sd: Any = 1.0
    if given is not None:
        given = column(name, given, complex=complex).filled()
        if complex:  # whose parts have an axis of their own, after the batch's
            given = np.broadcast_to(given, np.delete(shape, axis := len(result._batch)))
            given = np.stack([given.real, given.imag if np.iscomplexobj(given) else given], axis)
        if not broadcasts(given.shape, shape) or (given < 0).any():
            raise ValueError(f"{name} must not be negative, and must broadcast to shape {shape}")
        with np.errstate(divide="ignore"):
            sd = given if name == "sigma" else 1 / np.sqrt(given)
    elif weighting:
        sample = Sample(result)
        sd = np.where(sample.used & result._estimates.converged[:, None], sample.sd, np.nan)
        sd = sd[:, : sd.shape[1] - sample.noise.unmeasured]
        if (np.fmin.reduce(sd, 1) < (largest := np.fmax.reduce(sd, 1))).any():
            raise ValueError(f"the fit's {weighting} varied between points: give {name} at x too")
        sd = largest.reshape(each)
    return np.broadcast_to(result._noise_level.reshape(each) * sd, shape)


def _warn(message: str) -> None:
    warn(message, FitWarning)
