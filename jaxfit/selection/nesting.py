"""Whether the further parameters of a model fit more than noise."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.linear import Polynomial
from jaxfit.selection.comparison import compare


class NestedTest(NamedTuple):
    """The outcome of `nested_test`. For batches the numbers are arrays, with NaN for a failure."""

    statistic: Any
    p_value: Any
    kind: str  # "F" or "likelihood ratio"
    dof: Any  # how many more parameters the larger model has


def nested_test(smaller: Any, larger: Any) -> NestedTest:
    """Test a model against a `larger` one, of which it is a special case, on the same data.

    If the level of the noise was estimated, the statistic is F = (Δrss/Δk)/(rss/dof), with the
    larger model's rss and dof. Otherwise it is the likelihood ratio 2Δℓ, which follows χ² with Δk
    degrees of freedom. A small `p_value` speaks for the larger model.

    Raises:
        ValueError: If the data or the noise differ, or `larger` is not larger, or fits worse. Also
            if it has a parameter that means nothing in the smaller model, such as the position
            of a further peak. That is free to follow the noise, so neither law holds.

    Examples:
        >>> x, y = [0, 1, 2, 3, 4], [1.1, 2.9, 5.1, 6.9, 9.0]
        >>> test = jf.selection.nested_test(jf.fit("a*x", x, y), jf.fit("a*x + b", x, y))
        >>> round(test.statistic, 1), round(test.p_value, 4)
        (150.2, 0.0012)
    """
    from scipy.special import chdtrc, fdtrc  # slow to import

    smaller, larger = (r.series if isinstance(r, Polynomial) else r for r in (smaller, larger))
    both = compare({"smaller": smaller, "larger": larger})
    gain, more = (a[1] - a[0] for a in (2 * both.log_likelihood, both.estimated))
    if _noise_of(smaller) != _noise_of(larger) or _weighted_otherwise(smaller, larger):
        raise ValueError("the two fits have different noise: give both one loss, sigma or weights")
    _require_identified(smaller, larger)
    if np.any(more <= 0) and not np.any(more > 0):
        raise ValueError("larger must have more independent parameters than smaller: swap them?")
    if not gain.ndim and gain < -1e-3:
        raise ValueError(
            "larger fits worse than smaller, so it is no generalisation of it, or has missed its "
            "minimum: start it from the smaller model's answer"
        )
    gain = np.where((gain < -1e-3) | (more <= 0), np.nan, gain.clip(0))
    with np.errstate(all="ignore"):
        if _noise_of(larger)[0]:
            statistic, p_value, kind = gain, chdtrc(more, gain), "likelihood ratio"
        else:  # for Gaussian noise, exp(2Δℓ/n) is the ratio of the two sums of squares
            points = np.asarray(larger.points)
            dof = getattr(larger, "dof", points - both.estimated[1] + 1)
            statistic = np.expm1(gain / points) * dof / more
            p_value, kind = fdtrc(more, dof, statistic), "F"
    if gain.ndim:
        return NestedTest(statistic, p_value, kind, more)
    return NestedTest(float(statistic), float(p_value), kind, float(more))


def _require_identified(smaller: Any, larger: Any) -> None:
    if hasattr(larger, "_unidentified") and (names := larger._unidentified(smaller)):
        raise ValueError(
            f"if the smaller model is true, the data do not determine {', '.join(names)} in the "
            "larger. They can follow the noise, so a p-value would be too small. Fix the position, "
            "width or rate of the added part at values known beforehand, or see how often "
            "`fit_batch` finds so large a gain in data simulated from the smaller fit"
        )
    if all(hasattr(result, "ma") for result in (smaller, larger)) and all(
        getattr(larger, part).shape[-1] > getattr(smaller, part).shape[-1] for part in ("ar", "ma")
    ):
        raise ValueError(
            "if the smaller model is true, a further ar and a further ma term cancel at any value, "
            "so a p-value would be wrong: raise one order at a time"
        )


def _weighted_otherwise(*results: Any) -> bool:
    """The part of the likelihood that no parameter changes shows it, where a result keeps that."""
    if not all(hasattr(result, "_noise") and not result._noise.is_tuned for result in results):
        return False
    first, second = (result._estimates.constant for result in results)
    return bool(np.any(abs(first - second) > 1e-6 * (1 + abs(first))))


def _noise_of(result: Any) -> tuple[bool, Any]:
    """Whether the level of the noise was known, and the name of its model."""
    noise = getattr(result, "_noise", None)
    return (noise.known_scale, noise.name) if noise else (False, "l2")
