"""Gauss–Newton with backtracking."""

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.linalg import Linearisation, Solved
from jaxfit.solvers.descent import Descent, DescentState


@pytree_class
class GaussNewton(Descent):
    """Step by tδ, where δ minimises ‖r + Jδ‖. t starts at 1 and halves when a trial fails.

    It solves a linear problem in one step, and needs a good start on a nonlinear one.

    Examples:
        >>> solver = jf.solvers.GaussNewton()
        >>> int(jf.least_squares(lambda x: 2 * x - 4, 0.0, solver=solver).steps)
        1
    """

    def first_control(self, x: Array, model: Linearisation) -> float:
        return 1.0

    def adapt(self, state: DescentState, gain: Array, measurable: Array) -> Array:
        return jnp.where(gain > 0.25, jnp.minimum(2 * state.control, 1), state.control / 2)

    def propose(self, state: DescentState, model: Linearisation, free: Array) -> Solved:
        solved = model.solve(free)
        return solved._replace(
            step=state.control * solved.step, inverse=state.control * solved.inverse
        )
