import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit import solvers


def rastrigin(x):
    return jnp.sum(x * x + 10 - 10 * jnp.cos(2 * np.pi * x))


def ackley(x):
    """Its minimum is a kink, where the polish stalls."""
    waves = jnp.exp(jnp.mean(jnp.cos(2 * np.pi * x)))
    return 20 + np.e - 20 * jnp.exp(-0.2 * jnp.sqrt(jnp.mean(x * x))) - waves


def partly_undefined(x):
    return jnp.where(x[0] > 1, jnp.nan, rastrigin(x))


@pytest.mark.parametrize(
    ("solver", "size"),
    [
        (solvers.DifferentialEvolution(), 5),
        (solvers.SimulatedAnnealing(fallback=None), 5),
        (solvers.ParticleSwarm(fallback=None), 3),
        (solvers.Multistart(population=1000, fallback=None), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_global_minimum_is_found_in_any_units(solver, size):
    def objective(x, index, scale):
        return scale * jax.lax.switch(index, [rastrigin, ackley, partly_undefined], x - 0.3)

    def solve(index, scale, seed):
        options = {"solver": solver, "bounds": (-5, 5), "key": jax.random.key(seed)}
        return jf.minimize(objective, np.full(size, 3.0), (np.array(index), scale), **options)

    for index in (0, 1, 2) if solver.fallback else (0, 2):
        for seed, scale in enumerate([1.0, 1e12, 1e-12]):
            solution = solve(index, scale, seed)
            assert solution.success, (index, scale)
            np.testing.assert_allclose(solution.x, 0.3, atol=1e-7)
    assert solve(2, scale, seed).steps == solution.steps
