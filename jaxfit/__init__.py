"""Fit models to data on JAX."""

import os

import jax

# In float32, thirty consecutive Unix seconds are one number. This is our only side effect.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxfit import solvers
from jaxfit.solve import Solution, least_squares
from jaxfit.status import Status
from jaxfit.fitting.front import fit, fit_batch
from jaxfit.fitting.model import Model
from jaxfit.fitting.result import FitError, FitResult, FitWarning

__all__ = ["FitError", "FitResult", "FitWarning", "Model", "Solution", "Status", "fit", "fit_batch", "least_squares", "solvers"]
