"""Judging the end of a proximal solve, where Newton's test does not apply as it stands."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.arrays import select
from jaxfit.drivers.loop import resume
from jaxfit.drivers.polish import End, as_successor, polished
from jaxfit.krylov import balancing_units, probe
from jaxfit.solvers.curvature import MOST_DENSE_PARAMETERS
from jaxfit.solvers.newton import with_hessian
from jaxfit.solvers.objective import Objective, epsilon, slack, unit
from jaxfit.solvers.protocol import Solver
from jaxfit.status import Status


def polished_in_halves(solver: Solver, problem: Objective, state: Any) -> End:
    """`polished` for an objective with ℓ1 terms, which are smooth in the two halves of x."""
    units = jnp.ones_like(state.x)
    if 2 * units.size > MOST_DENSE_PARAMETERS:  # then Newton's method cannot find its own units
        unbounded = dataclasses.replace(problem, bounds=None)
        units = balancing_units(with_hessian(unbounded, state.x, unit(state.extent))[1], units)
    halves, z, join = problem.in_halves(state.x, units)
    end = polished(solver, halves, state._replace(x=z, extent=jnp.tile(state.extent / units, 2)))
    return end._replace(x=join(end.x))


def run_again_nearby(solver: Any, problem: Any, state: Any) -> End:
    """The polish on a set: from near a minimum, a second run comes back or ends level with it."""
    x, value, converged = state.x, state.value, state.status == Status.CONVERGED
    share = epsilon(x) ** 0.4
    nudge = share * jnp.where(x != 0, jnp.abs(x), unit(jnp.abs(x).max()))
    start = solver.init(problem, x + nudge * probe(0, x.size, x.dtype))
    start = start._replace(status=jnp.where(converged, start.status, state.status))
    later = resume(solver, problem, start)
    fall, distance = value - later.value, jnp.abs(later.x - x).max() / nudge.max()
    rounding = 4 * slack(value) + jnp.abs(start.value - value) * (4 * epsilon(x) / share) ** 2
    differs = converged & (jnp.abs(fall) > rounding)

    # In a valley so narrow that its steps are lost in rounding, the slope goes on past both ends.
    beyond = problem.function(problem.project(x + 16 * jnp.sign(fall) * (later.x - x)))
    stuck = differs & (distance > 0.03) & (value - beyond > 8 * jnp.abs(fall))
    first = End(x, value, jnp.where(stuck, np.int32(Status.STALLED), state.status))
    # From near a saddle or a maximum, the second run ends far away and lower.
    left = differs & (fall > 0) & (distance > 10)
    return select(left, End(later.x, later.value, as_successor(later.status)), first)
