"""Levenberg–Marquardt, with geodesic acceleration in the careful setting."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.linalg import Linearisation, Solved
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.descent_state import DescentState, damping_weights, step_unit


@pytree_class
class LevenbergMarquardt(Descent):
    """The default for least squares: each step solves (JᵀJ + λD²)δ = −Jᵀr.

    D holds the recent column norms of J, and λ follows how well the last step was
    predicted. The careful setting bends the step along the model's curvature. It runs only
    if a first attempt in the fast setting leaves any doubt.

    Attributes:
        damping: The first λ.

    Examples:
        >>> solver = jf.solvers.LevenbergMarquardt(tolerance=1e-10)
        >>> jf.least_squares(lambda x: x**2 - 4, 1.0, solver=solver).x.round(9)
        Array(2., dtype=float64)
    """

    damping: float = 1e-3

    def first_control(self, x: Array, model: Linearisation) -> float:
        return self.damping

    def adapt(self, state: DescentState, gain: Array, measurable: Array) -> Array:
        limits = jnp.finfo(gain.dtype)
        fastest = 1 / 3 if self._bends(state) else 1 / 10
        relax = jnp.where(measurable, jnp.maximum(fastest, 1 - (2 * gain - 1) ** 3), 1e-2)
        factor = jnp.where(gain > 0, relax, jnp.exp2(state.rejections + 1))
        return jnp.clip(state.control * factor, limits.eps**2, limits.max)

    def propose(self, state: DescentState, model: Linearisation, free: Array) -> Solved:
        ridge = state.control * damping_weights(state) ** 2
        return model.solve(free, jnp.minimum(ridge, jnp.finfo(ridge.dtype).max * 1e-8))

    def _bends(self, state: DescentState) -> bool:
        return self.careful or (state.is_large and state.model.solves_cheaply)

    def accelerate(
        self, problem: Any, state: DescentState, inverse: Array, free: Array
    ) -> DescentState:
        """Add ½a, where a = −(JᵀJ + λD²)⁻¹Jᵀr″ cancels the second-order change of r."""
        if not self._bends(state):
            return state
        velocity = state.trial - state.x
        unit, weights = step_unit(state.model), damping_weights(state)
        if state.is_large:
            second = problem.second_derivative(state.x, velocity) / state.model.norms[-1]
            acceleration = self.propose(state, state.model.with_residual(second), free).step
        else:
            curvature = problem.curvature(state.x, velocity, state.model.norms)
            acceleration = -jnp.sum(inverse * curvature, 1)
        # A large correction means that the step leaves the region where the model holds.
        ratio = jnp.sum((weights * acceleration) ** 2) / jnp.sum((weights * velocity / unit) ** 2)
        return state._replace(
            trial=state.trial + jnp.where(ratio <= 0.75**2, acceleration * unit / 2, 0),
            predicted=jnp.where(ratio > 0.75**2, 0, state.predicted),
        )
