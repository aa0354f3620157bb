"""Noise models for the `noise` argument of `fit` and `fit_batch`."""

from jaxfit.fitting.noise import Binomial, Noise

__all__ = ["Binomial", "Noise"]
