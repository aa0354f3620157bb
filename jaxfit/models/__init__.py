"""Common curves, as `Model`s that add and multiply.

Each factory takes a `prefix` for its parameters' names. An amplitude is a height, not an area.
Only `dose_response` has a baseline of its own: add `constant()`, `polynomial(degree)` or `spline`.

Examples:
    >>> model = jf.models.gaussian("a_") + jf.models.gaussian("b_") + jf.models.constant()
    >>> model.parameters
    ('a_amplitude', 'a_centre', 'a_sigma', 'b_amplitude', 'b_centre', 'b_sigma', 'offset')
    >>> list(model.components)
    ['a_gaussian', 'b_gaussian', 'constant']
"""

from collections.abc import Callable

from jaxfit.fitting.model import Model
from jaxfit.models.curves import (
    constant,
    damped_sine,
    exponential,
    polynomial,
    power_law,
    sine,
    spline,
    stretched_exponential,
)
from jaxfit.models.kinetics import ode
from jaxfit.models.peaks import (
    doniach,
    exponential_gaussian,
    fano,
    gaussian,
    gaussian_2d,
    lorentzian,
    pearson7,
    pseudo_voigt,
    skewed_gaussian,
    skewed_voigt,
    voigt,
)
from jaxfit.models.sigmoids import (
    dose_response,
    gompertz,
    hill,
    logistic,
    michaelis_menten,
    step,
    weibull,
)

_FACTORIES: list[Callable[..., Model]] = [
    *(constant, polynomial, exponential, stretched_exponential, power_law, sine, damped_sine),
    *(gaussian, lorentzian, pseudo_voigt, voigt, pearson7, gaussian_2d),
    *(skewed_gaussian, skewed_voigt, exponential_gaussian, doniach, fano),
    *(step, logistic, gompertz, weibull, dose_response, hill, michaelis_menten),
]
LIBRARY = {factory.__name__: factory for factory in _FACTORIES}  # those that need no argument

__all__ = ["LIBRARY", "ode", "spline"]
__all__ += LIBRARY
