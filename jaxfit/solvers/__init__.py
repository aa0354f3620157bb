"""Solvers: frozen settings with a pure `init` and `step`. The drivers run them."""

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
    "SimulatedAnnealing",
    "SteepestDescent",
    "TrustRegion",
]
