"""How measurements scatter about the model. Only this package knows one loss from another."""

from typing import Any

from jaxfit.fitting.noise.base import Noise
from jaxfit.fitting.noise.binomial import Binomial
from jaxfit.fitting.noise.counts import Poisson
from jaxfit.fitting.noise.gaussian import IN_ORDER, LEAST_SQUARES, Gaussian
from jaxfit.fitting.noise.norms import LeastAbsolute, Minimax
from jaxfit.fitting.noise.robust import Robust
from jaxfit.losses import ROBUST

__all__ = [
    "IN_ORDER",
    "LEAST_SQUARES",
    "LOSSES",
    "Binomial",
    "Gaussian",
    "Noise",
    "Poisson",
    "choose_noise",
]


def _by_name(sigma_given: bool) -> dict[str, Noise]:
    robust = [Robust(sigma_given, name) for name in ROBUST]
    norms = LeastAbsolute(sigma_given), Minimax(sigma_given)
    return {noise.name: noise for noise in (Gaussian(sigma_given), *robust, Poisson(), *norms)}


_NAMED = {sigma_given: _by_name(sigma_given) for sigma_given in (False, True)}
LOSSES = tuple(_NAMED[False])


def choose_noise(loss: str, noise: Any, sigma_given: bool) -> Noise:
    """The noise model that the arguments `loss` and `noise` of a fit ask for."""
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
    if noise is None:
        return _NAMED[sigma_given][loss]
    if not isinstance(noise, Noise):
        raise TypeError(f"noise must be a noise model such as jf.noise.Binomial(20), not {noise!r}")
    if loss != LEAST_SQUARES.name:
        raise ValueError(f"noise and loss={loss!r} both say what to minimise: give only one")
    return noise.prepared(sigma_given)
