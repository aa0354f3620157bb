"""Solvers: frozen settings with a pure `init` and `step`. The drivers run them."""

import importlib
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxfit.solvers.coordinate_descent import CoordinateDescent
    from jaxfit.solvers.differential_evolution import DifferentialEvolution
    from jaxfit.solvers.gauss_newton import GaussNewton
    from jaxfit.solvers.lbfgs import LBFGS
    from jaxfit.solvers.levenberg_marquardt import LevenbergMarquardt
    from jaxfit.solvers.multistart import Multistart
    from jaxfit.solvers.nelder_mead import NelderMead
    from jaxfit.solvers.newton import Newton
    from jaxfit.solvers.optax import Optax
    from jaxfit.solvers.particle_swarm import ParticleSwarm
    from jaxfit.solvers.proximal import Proximal
    from jaxfit.solvers.simulated_annealing import SimulatedAnnealing
    from jaxfit.solvers.steepest_descent import SteepestDescent
    from jaxfit.solvers.trust_region import TrustRegion

__all__ = [
    "LBFGS",
    "CoordinateDescent",
    "DifferentialEvolution",
    "GaussNewton",
    "LevenbergMarquardt",
    "Multistart",
    "NelderMead",
    "Newton",
    "Optax",
    "ParticleSwarm",
    "Proximal",
    "SimulatedAnnealing",
    "SteepestDescent",
    "TrustRegion",
]


def __getattr__(name: str) -> Any:
    """Load each solver on first use, so that a fit does not wait for the others' imports."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxfit.solvers' has no attribute {name!r}")
    module = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
