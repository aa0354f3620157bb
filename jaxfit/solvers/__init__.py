"""Solvers: frozen settings with a pure `init` and `step`. The drivers run them."""

from jaxfit.solvers.gauss_newton import GaussNewton
from jaxfit.solvers.levenberg_marquardt import LevenbergMarquardt
from jaxfit.solvers.trust_region import TrustRegion

__all__ = ["GaussNewton", "LevenbergMarquardt", "TrustRegion"]
