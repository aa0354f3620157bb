"""Noise models for the `noise` argument of a fit."""

from jaxfit.fitting.noise import Binomial, Noise
from jaxfit.fitting.noise.correlated import AR1, Covariance
from jaxfit.fitting.noise.proportional import Proportional

__all__ = ["AR1", "Binomial", "Covariance", "Noise", "Proportional"]
