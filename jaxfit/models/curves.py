"""Backgrounds, decays and waves."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import Formula

Bounds = dict[str, tuple[float, float]]

POSITIVE = 0.0, np.inf
_HIGHEST_DEGREE, _MOST_KNOTS = 64, 200


def constant(prefix: str = "") -> Model:
    """A flat baseline: offset."""
    return Model("offset", prefix=prefix, name="constant")


def polynomial(degree: int = 1, prefix: str = "") -> Model:
    """A polynomial: c0 + c1·x + c2·x² + ..., by default a line."""
    if not isinstance(degree, Integral) or not 0 <= degree <= _HIGHEST_DEGREE:
        raise ValueError(f"degree must be an integer from 0 to {_HIGHEST_DEGREE}, not {degree!r}")
    terms = ["c0", "c1*x", *(f"c{power}*x^{power}" for power in range(2, degree + 1))]
    return curve("polynomial", " + ".join(terms[: degree + 1]), prefix)


def spline(knots: Sequence[float], prefix: str = "") -> Model:
    """A smooth background: the natural cubic spline whose values at the `knots` are s0, s1, ...

    Beyond the outer knots it goes on as a line. Keep the knots further apart than a peak is wide.

    Examples:
        >>> float(jf.models.spline([0, 1, 2])(0.5, 0, 1, 0))
        0.6875
    """
    places = np.asarray(knots, float)
    if places.ndim != 1 or not 2 <= len(places) <= _MOST_KNOTS or not np.isfinite(places).all():
        raise ValueError(f"knots must be from 2 to {_MOST_KNOTS} finite values of x")
    if not (np.diff(places) > 0).all():
        raise ValueError("knots must rise, with none repeated")
    pairs = [f"{knot!r}, s{i}" for i, knot in enumerate(places.tolist())]
    return curve("spline", f"spline(x, {', '.join(pairs)})", prefix)


def exponential(prefix: str = "") -> Model:
    """An exponential decay: amplitude·exp(−rate·x).

    The lifetime is 1/rate. A negative rate gives growth.
    """
    return curve("exponential", "amplitude*exp(-rate*x)", prefix)


def stretched_exponential(prefix: str = "") -> Model:
    """A stretched decay: amplitude·exp(−(x/tau)^beta).

    It is defined for x ≥ 0, and has fallen to 1/e at x = tau.
    """
    # The power is kept away from zero, where its slope is infinite.
    formula = "amplitude*where(x == 0, 1, exp(-(x/tau + (x == 0))^beta))"
    return curve("stretched_exponential", formula, prefix, caption="amplitude*exp(-(x/tau)^beta)")


def power_law(prefix: str = "") -> Model:
    """A power law: amplitude·x^exponent.

    It is defined for x > 0, and at zero too if the exponent is positive.
    """
    return curve("power_law", "amplitude*x^exponent", prefix)


def sine(prefix: str = "") -> Model:
    """A sine wave: amplitude·sin(2π·frequency·x + phase).

    The frequency is in cycles per unit of x, and the phase in radians.
    """
    return curve("sine", "amplitude*sin(2*pi*frequency*x + phase)", prefix)


def damped_sine(prefix: str = "") -> Model:
    """A decaying sine wave: amplitude·sin(2π·frequency·x + phase)·exp(−rate·x)."""
    return curve("damped_sine", "amplitude*sin(2*pi*frequency*x + phase)*exp(-rate*x)", prefix)


def curve(
    name: str,
    formula: str,
    prefix: str,
    bounds: Bounds | None = None,
    caption: str = "",
    **derived: str,
) -> Model:
    """A model of the library, with its usual `bounds`, and formulas for what a fit also reports.

    A report shows the `caption` in place of a formula whose guards would hide its meaning.
    """
    variables = ("x", "y") if "y" in (expression := Expression(formula)).names else ("x",)
    form = Formula(
        expression, variables, bounds=bounds or {}, derived=tuple(derived.items()), caption=caption
    )
    return Model(form, prefix=prefix, name=name)
