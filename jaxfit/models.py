"""Common curves, as `Model`s that add and multiply.

Each factory takes a `prefix` for its parameters' names. An amplitude is a height, not an
area, and no curve has a baseline of its own: add `constant()` or `polynomial(degree)`.

Examples:
    >>> model = jf.models.gaussian("a_") + jf.models.gaussian("b_") + jf.models.constant()
    >>> model.parameters
    ('a_amplitude', 'a_centre', 'a_sigma', 'b_amplitude', 'b_centre', 'b_sigma', 'offset')
    >>> list(model.components)
    ['a_gaussian', 'b_gaussian', 'constant']
"""

from collections.abc import Callable
from numbers import Integral

from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import Formula

_HIGHEST_DEGREE = 64


def constant(prefix: str = "") -> Model:
    """A flat baseline: offset."""
    return Model("offset", prefix=prefix, name="constant")


def polynomial(degree: int = 1, prefix: str = "") -> Model:
    """A polynomial: c0 + c1·x + c2·x² + ..., by default a line."""
    if not isinstance(degree, Integral) or not 0 <= degree <= _HIGHEST_DEGREE:
        raise ValueError(f"degree must be an integer from 0 to {_HIGHEST_DEGREE}, not {degree!r}")
    terms = ["c0", "c1*x", *(f"c{power}*x^{power}" for power in range(2, degree + 1))]
    return _curve("polynomial", " + ".join(terms[: degree + 1]), prefix)


def exponential(prefix: str = "") -> Model:
    """An exponential decay: amplitude·exp(−rate·x).

    The lifetime is 1/rate. A negative rate gives growth.
    """
    return _curve("exponential", "amplitude*exp(-rate*x)", prefix)


def stretched_exponential(prefix: str = "") -> Model:
    """A stretched decay: amplitude·exp(−(x/tau)^beta).

    It is defined for x ≥ 0, and has fallen to 1/e at x = tau.
    """
    # The power is kept away from zero, where its slope is infinite.
    formula = "amplitude*where(x == 0, 1, exp(-(x/tau + (x == 0))^beta))"
    return _curve("stretched_exponential", formula, prefix)


def power_law(prefix: str = "") -> Model:
    """A power law: amplitude·x^exponent.

    It is defined for x > 0, and at zero too if the exponent is positive.
    """
    return _curve("power_law", "amplitude*x^exponent", prefix)


def gaussian(prefix: str = "") -> Model:
    """A Gaussian peak: amplitude·exp(−(x − centre)²/(2·sigma²)).

    Its full width at half maximum is 2.3548·sigma, and its area is √(2π)·amplitude·sigma.
    """
    return _curve("gaussian", "amplitude*exp(-0.5*((x - centre)/sigma)^2)", prefix)


def lorentzian(prefix: str = "") -> Model:
    """A Lorentzian peak: amplitude/(1 + (x − centre)²/hwhm²).

    hwhm is the half width at half maximum, and the area is π·amplitude·hwhm.
    """
    return _curve("lorentzian", "amplitude/(1 + ((x - centre)/hwhm)^2)", prefix)


def pseudo_voigt(prefix: str = "") -> Model:
    """A Gaussian and a Lorentzian peak of one amplitude, centre and fwhm, mixed by fraction.

    fwhm is the full width at half maximum, and fraction is the Lorentzian's share of the
    height, which is bounded to (0, 1) unless a fit says otherwise. The area is
    amplitude·fwhm·(fraction·π/2 + (1 − fraction)·1.06447).
    """
    square = "((x - centre)/fwhm)^2"
    formula = f"amplitude*(exp2(-4*{square})*(1 - fraction) + fraction/(1 + 4*{square}))"
    return _curve("pseudo_voigt", formula, prefix, fraction=(0, 1))


def gaussian_2d(prefix: str = "") -> Model:
    """A Gaussian spot in x and y, with an amplitude, and a centre and a sigma on each axis.

    amplitude·exp(−(x − centre_x)²/(2·sigma_x²) − (y − centre_y)²/(2·sigma_y²)). Pass the
    coordinates as `(x, y)` or `{"x": x, "y": y}`.
    """
    formula = "amplitude*exp(-0.5*(((x - centre_x)/sigma_x)^2 + ((y - centre_y)/sigma_y)^2))"
    return Model(formula, prefix=prefix, name="gaussian_2d", variables=("x", "y"))


def sine(prefix: str = "") -> Model:
    """A sine wave: amplitude·sin(2π·frequency·x + phase).

    The frequency is in cycles per unit of x, and the phase in radians.
    """
    return _curve("sine", "amplitude*sin(2*pi*frequency*x + phase)", prefix)


def damped_sine(prefix: str = "") -> Model:
    """A decaying sine wave: amplitude·sin(2π·frequency·x + phase)·exp(−rate·x)."""
    return _curve("damped_sine", "amplitude*sin(2*pi*frequency*x + phase)*exp(-rate*x)", prefix)


def logistic(prefix: str = "") -> Model:
    """A logistic step: amplitude/(1 + exp(−rate·(x − centre))).

    It is at half height at the centre, and falls if the rate is negative.
    """
    return _curve("logistic", "amplitude*expit(rate*(x - centre))", prefix)


def hill(prefix: str = "") -> Model:
    """A dose–response curve: amplitude·xⁿ/(kⁿ + xⁿ).

    It is defined for x ≥ 0 and is at half height at x = k. It falls if n is negative.
    """
    # Through the logarithm no power overflows. At zero it takes its limit.
    formula = "amplitude*where(x == 0, n < 0, expit(n*log(x/k + (x == 0))))"
    return _curve("hill", formula, prefix)


def michaelis_menten(prefix: str = "") -> Model:
    """A saturating rate: vmax·x/(km + x)."""
    return _curve("michaelis_menten", "vmax*x/(km + x)", prefix)


def _curve(name: str, formula: str, prefix: str, **bounds: tuple[float, float]) -> Model:
    return Model(Formula(Expression(formula), ("x",), bounds=bounds), prefix=prefix, name=name)


_FACTORIES: list[Callable[..., Model]] = [
    *(constant, polynomial, exponential, stretched_exponential, power_law),
    *(gaussian, lorentzian, pseudo_voigt, gaussian_2d),
    *(sine, damped_sine, logistic, hill, michaelis_menten),
]
LIBRARY = {factory.__name__: factory for factory in _FACTORIES}
