"""Norms, robust losses, penalties, likelihoods and gridded objectives, as pure functions.

Each returns a sum over all elements, or along `axis` where it has one; `axis=()` keeps
every term. Without `axis`, residuals and weights may be any pytree. A wrong shape raises,
and an invalid value gives NaN, in the gradient too.
"""

from jaxfit.backend.precision import like_inputs, scope
from jaxfit.losses.grids import interpolated
from jaxfit.losses.likelihoods import binary_cross_entropy, cross_entropy, gaussian_nll, poisson_nll
from jaxfit.losses.norms import lp_error, lp_norm
from jaxfit.losses.penalties import elastic_net, l1, penalised, penalty, tikhonov
from jaxfit.losses.robust import NORMAL_MEDIAN, ROBUST, Robust, bisquare, cauchy, huber, soft_l1

__all__ = [
    "NORMAL_MEDIAN",
    "ROBUST",
    "Robust",
    "binary_cross_entropy",
    "bisquare",
    "cauchy",
    "cross_entropy",
    "elastic_net",
    "gaussian_nll",
    "huber",
    "interpolated",
    "l1",
    "lp_error",
    "lp_norm",
    "penalised",
    "penalty",
    "poisson_nll",
    "soft_l1",
    "tikhonov",
]

scope(globals(), like_inputs)
