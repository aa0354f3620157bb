"""A particle swarm on a ring."""

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.population import Population, PopulationState, draw


@pytree_class
class ParticleSwarm(Population):
    """v ← inertia·v + attraction·(u₁(own − x) + u₂(leader − x)), then x ← x + v.

    `own` is a particle's best point, `leader` the best of its own and its two neighbours',
    and u₁, u₂ are uniform in [0, 1). News spreads slowly round a ring, so several basins
    are searched at once.

    Examples:
        >>> solver, key = jf.solvers.ParticleSwarm(), jax.random.key(0)
        >>> jf.minimize(jnp.cos, 0.0, solver=solver, bounds=(-1, 6), key=key).x.round(6)
        Array(3.141593, dtype=float64)
    """

    inertia: float = 0.7298
    attraction: float = 1.4962

    def first_extra(self, members: Array) -> tuple[Array, Array]:
        return members, (jnp.roll(members, 2, 0) - members) / 4

    def propose(
        self, problem: Objective, state: PopulationState
    ) -> tuple[Array, tuple[Array, Array]]:
        own, (position, velocity) = state.members, state.extra
        leader, least = own, state.values
        for side in 1, -1:
            values = jnp.roll(state.values, side)
            leader = jnp.where((values < least)[:, None], jnp.roll(own, side, 0), leader)
            least = jnp.minimum(least, values)
        pulls = draw(problem, state.steps, 2, *own.shape, like=own)
        pull = pulls[0] * (own - position) + pulls[1] * (leader - position)
        velocity = (self.inertia * velocity + self.attraction * pull).astype(own.dtype)
        moved = problem.clip(position + velocity)
        return moved, (moved, jnp.where(moved == position + velocity, velocity, -velocity / 2))
