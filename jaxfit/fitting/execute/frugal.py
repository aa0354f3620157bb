"""Few calls of a model whose derivatives are numerical, and so cost two calls each.

A trial that will be rejected needs no derivative. Far from the answer one call for each will do.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import only_when
from jaxfit.solvers.descent_state import DescentState, rounding
from jaxfit.solvers.residuals import Residuals

_FAR = 0.1  # standard errors
_LONGEST = 1e-3  # the step of a one-sided difference, as a part of its parameter


def with_few_calls(problem: Residuals, state: DescentState) -> Residuals:
    """The problem with [J r] at the trial, where J is only as exact as this step needs."""
    x, norms, begun = state.trial, state.model.norms, state.steps >= 0
    residual, noise = problem.function(x), rounding(problem, state)

    def knowing(slopes: Array) -> Residuals:
        return dataclasses.replace(problem, known=(x, jnp.vstack([slopes, residual])))

    slopes = jnp.zeros((x.size, residual.size))
    size = knowing(slopes).linearise(x, careful=False).norms[-1]
    wanted = ~begun | (size <= 1.001 * norms[-1] + 100 * noise)

    # Each step changes r by the geometric mean of the size of the values and their noise.
    steps = jnp.sqrt(noise * (problem.magnitude + norms[-1])) / norms[:-1]
    far = state.newton.offset**2 * (problem.count - x.size) > _FAR**2
    rough = wanted & begun & far & jnp.all(steps < _LONGEST * jnp.abs(x))
    for bound in problem.bounds or ():
        rough &= jnp.all(jnp.abs(bound - x) > steps)

    def one_sided(x: Array) -> Array:
        changes = jax.vmap(problem.function)(x + jnp.diag(steps)) - residual
        return changes / (x + steps - x)[:, None]

    slopes = only_when(rough, one_sided, slopes, x)
    exact = wanted & ~(rough & jnp.isfinite(slopes).all())
    return knowing(only_when(exact, lambda x: jnp.asarray(problem.columns(x))[:-1], slopes, x))
