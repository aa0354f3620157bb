"""Simulated annealing, in many chains at once."""

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.population import Population, PopulationState, box, draw


@pytree_class
class SimulatedAnnealing(Population):
    """Each chain accepts a rise Δ with probability exp(−Δ/T), as T = spread·coolingᵏ falls.

    A trial moves about two parameters, by anything from 1/1000 of the box to all of it.
    The search ends when coolingᵏ < tolerance; `patience` plays no part.

    Examples:
        >>> solver, key = jf.solvers.SimulatedAnnealing(), jax.random.key(0)
        >>> jf.minimize(jnp.cos, 0.0, solver=solver, bounds=(-1, 6), key=key).x.round(6)
        Array(3.141593, dtype=float64)
    """

    cooling: float = 0.99

    def first_extra(self, members: Array) -> Array:
        return jnp.zeros_like(members[:, 0])

    def propose(self, problem: Objective, state: PopulationState) -> tuple[Array, Array]:
        """The trials, and the rise that each may make."""
        members, (count, size) = state.members, state.members.shape
        lower, upper = box(problem)
        numbers = draw(problem, state.steps, count, 2 * size + 2, like=members)
        choice, jump, reach, luck = jnp.split(numbers, [size, 2 * size, 2 * size + 1], 1)
        moving = (choice * size < 1) | (choice == choice.min(1, keepdims=True))
        moves = (2 * jump - 1) * 1e-3 ** (reach**2) * (upper - lower)
        trials = members + jnp.where(moving, moves, 0)
        temperature = state.spread * self.cooling**state.steps
        allowance = -temperature * jnp.log1p(-luck[:, 0])
        return 2 * problem.clip(trials) - trials, allowance.astype(members.dtype)

    def keep(self, state: PopulationState, values: Array, extra: Array) -> tuple[Array, Array]:
        return values <= state.values + extra, extra

    def settled(self, state: PopulationState) -> Array:
        return self.cooling**state.steps < self.tolerance
