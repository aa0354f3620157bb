"""Figures. Each function draws on the axes it is given, or on new ones, and returns them.

Colours and fonts follow the caller's matplotlib style. Names and labels are drawn as plain text.
"""

from jaxfit.backend.precision import in_float64, scope
from jaxfit.plots.fits import fit, maps, result
from jaxfit.plots.solving import cobweb, convergence, path
from jaxfit.plots.statistics import (
    bias_variance,
    boxes,
    cross_validation,
    forecast,
    pareto,
    regularisation_path,
)

__all__ = [
    "bias_variance",
    "boxes",
    "cobweb",
    "convergence",
    "cross_validation",
    "fit",
    "forecast",
    "maps",
    "pareto",
    "path",
    "regularisation_path",
    "result",
]

scope(globals(), in_float64)
