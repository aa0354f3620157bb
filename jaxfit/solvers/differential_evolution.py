"""Differential evolution, with crossover rates that evolve too."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.population import Population, PopulationState, box, draw

_TOURNAMENT = 4
_NEW_RATE_CHANCE = 0.1


@pytree_class
class DifferentialEvolution(Population):
    """The first choice for a global search: each member is crossed with a + F(b − c).

    a is the best of four random members, b and c are any two, and F lies in [0.4, 0.9].
    A crossover rate survives with the trial that it made, so low rates take over where
    the parameters are separable and high ones where they are not.

    Examples:
        >>> wavy = lambda x: x**2 - 10 * jnp.cos(2 * jnp.pi * (x - 1))
        >>> solver, key = jf.solvers.DifferentialEvolution(), jax.random.key(0)
        >>> jf.minimize(wavy, 4.0, solver=solver, bounds=(-5, 5), key=key).x.round(6) + 0
        Array(0., dtype=float64)
    """

    def first_extra(self, members: Array) -> Array:
        return jnp.linspace(0, 1, len(members), dtype=members.dtype)

    def propose(self, problem: Objective, state: PopulationState) -> tuple[Array, Array]:
        members, (count, size) = state.members, state.members.shape
        numbers = draw(problem, state.steps, _TOURNAMENT + 5 + size, count, like=members)
        weight, renewal, certain = numbers[:3]
        b, c, *rivals = (numbers[3:-size] * count).astype(np.int32)
        a = rivals[0]
        for rival in rivals[1:]:
            a = jnp.where(state.values[rival] < state.values[a], rival, a)
        mutants = members[a] + (0.4 + weight[:, None] / 2) * (members[b] - members[c])
        # Halfway to a bound that it crossed: clipping would pile the members up there.
        inside = jnp.clip(mutants, *box(problem))
        mutants = jnp.where(inside == mutants, mutants, (inside + members) / 2)
        rates = jnp.where(renewal < _NEW_RATE_CHANCE, renewal / _NEW_RATE_CHANCE, state.extra)
        crossed = (numbers[-size:] < rates).T | (jnp.arange(size) == (certain * size // 1)[:, None])
        return jnp.where(crossed, mutants, members), rates

    def keep(self, state: PopulationState, values: Array, extra: Array) -> tuple[Array, Array]:
        kept = values <= state.values
        return kept, jnp.where(kept, extra, state.extra)
