"""Fit models to data on JAX."""

import importlib
from types import ModuleType

from jaxfit import noise, solvers
from jaxfit.backend import precision
from jaxfit.fitting.api import fit, fit_batch
from jaxfit.fitting.compat import curve_fit
from jaxfit.fitting.density import fit_density
from jaxfit.fitting.joint import Dataset, fit_joint
from jaxfit.fitting.model import Model
from jaxfit.fitting.results import migration  # noqa: F401  It lets pickle find released results.
from jaxfit.fitting.results.fitted import FitWarning
from jaxfit.fitting.results.result import FitError, FitResult, load
from jaxfit.solve import Solution, least_squares, minimize
from jaxfit.status import Status

__all__ = [
    "Dataset",
    "FitError",
    "FitResult",
    "FitWarning",
    "Model",
    "Solution",
    "Status",
    "curve_fit",
    "fit",
    "fit_batch",
    "fit_density",
    "fit_joint",
    "least_squares",
    "load",
    "minimize",
    "noise",
    "solvers",
]

# In float32, thirty consecutive Unix seconds are one number, so all fitting is in float64.
precision.scope(globals(), precision.like_inputs, ["Model", "least_squares", "minimize"])
precision.scope(globals(), precision.in_float64, {*__all__} - {"Solution", "Status"})

# Loaded on first use, so that a plain fit does not wait for their imports.
_LAZY_MODULES = "basis ensemble linear losses models plots selection timeseries uncertainty".split()


def __getattr__(name: str) -> ModuleType:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")
    return importlib.import_module(f"jaxfit.{name}")
