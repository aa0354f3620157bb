"""Figures. Each function draws on the axes it is given, or on new ones, and returns them.

Colours and fonts follow the caller's matplotlib style. Names and labels are drawn as plain text.
"""

from jaxfit.backend.precision import in_float64, scope
from jaxfit.plots.batches import maps, page, result
from jaxfit.plots.fits import bode, fit, nyquist
from jaxfit.plots.likelihood import contour, profile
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
    "bode",
    "boxes",
    "cobweb",
    "contour",
    "convergence",
    "cross_validation",
    "fit",
    "forecast",
    "maps",
    "nyquist",
    "page",
    "pareto",
    "path",
    "profile",
    "regularisation_path",
    "result",
]

scope(globals(), in_float64)
