"""Gauss–Newton with backtracking."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.linalg import Linearisation, Solved
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.descent_state import DescentState
from jaxfit.solvers.protocol import LeastSquaresProblem


@pytree_class
class GaussNewton(Descent):
    """Step by the δ that minimises ‖r + Jδ‖, halved for as long as ‖r‖ does not fall.

    It solves a linear problem in one step, and needs a good start on a nonlinear one.

    Examples:
        >>> solver = jf.solvers.GaussNewton()
        >>> int(jf.least_squares(lambda x: 2 * x - 4, 0.0, solver=solver).steps)
        1
    """

    def first_control(self, x: Array, model: Linearisation) -> float:
        return 1.0

    def accepts(self, problem: LeastSquaresProblem, state: DescentState, gain: Array) -> Array:
        return gain > 1e-4

    def adapt(self, state: DescentState, gain: Array, measurable: Array) -> Array:
        return jnp.where(gain > 0, 1, state.control / 2)

    def propose(self, state: DescentState, model: Linearisation, free: Array) -> Solved:
        solved = model.solve(free)
        step, inverse = jax.tree.map(lambda a: state.control * a, (solved.step, solved.inverse))
        return solved._replace(step=step, inverse=inverse)
