"""A trust region whose subproblem is solved by Newton's method on the secular equation."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import pytree_class
from jaxfit.linalg import Linearisation, Solved, norm
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.descent_state import DescentState, damping_weights


@pytree_class
class TrustRegion(Descent):
    """Each step minimises ‖r + Jδ‖ subject to ‖Dδ‖ ≤ Δ, with D the recent column norms of J.

    Δ starts at ‖r‖, and shrinks or grows with how well the last step was predicted.

    Examples:
        >>> solver = jf.solvers.TrustRegion()
        >>> jf.least_squares(lambda x: x**2 - 4, 1.0, solver=solver).x.round(9)
        Array(2., dtype=float64)
    """

    def first_control(self, x: Array, model: Linearisation) -> Array:
        return model.norms[-1]

    def adapt(self, state: DescentState, gain: Array, measurable: Array) -> Array:
        length = norm(state.scale * (state.trial - state.x))
        if state.bundle is not None:  # a kink shortens the step that the radius allows
            allowed = jnp.minimum(state.control, state.model.norms[-1])
            length = jnp.where(state.bundle.active, allowed, length)
        shrunk = jnp.fmin(jnp.where(length > 0, length, jnp.inf), state.control)
        shrunk /= jnp.exp2(state.rejections + 1)
        grown = jnp.maximum(state.control, length * jnp.where(measurable, 2, 10))
        return jnp.where(gain < 0.25, shrunk, jnp.where(gain > 0.75, grown, state.control))

    def propose(self, state: DescentState, model: Any, free: Array) -> Solved:
        radius = state.control / model.norms[-1]
        weights = damping_weights(state)

        def too_long(carry: tuple[int, Array, Solved]) -> Array:
            count, _, solved = carry
            return (count < 20) & ~(norm(weights * solved.step) <= 1.1 * radius)

        def damp_more(carry: tuple[int, Array, Solved]) -> tuple[int, Array, Solved]:
            # 1/‖Dδ(λ)‖ is concave and nearly linear, so Newton rises to the root.
            count, damping, solved = carry
            length = norm(weights * solved.step)
            direction = weights**2 * solved.step / length
            if state.is_large:
                slope = model.inverse_form(free, damping * weights**2, direction)
            else:
                slope = jnp.sum(direction * solved.inverse * direction[:, None])
            damping = jnp.fmax(damping + (length / radius - 1) / slope, 2 * damping + eps**2)
            return count + 1, damping, model.solve(free, damping * weights**2)

        eps = jnp.finfo(radius.dtype).eps
        start = 0, jnp.zeros_like(radius), model.solve(free)
        return lax.while_loop(too_long, damp_more, start)[2]
