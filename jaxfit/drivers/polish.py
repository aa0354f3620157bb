"""Hand the end of one solve to the next solver, which may improve it and decides the status."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when, select
from jaxfit.drivers.loop import resume
from jaxfit.solvers.protocol import Solver
from jaxfit.status import Status

# Which of a solver's successors runs after which endings. None runs after a step limit.
_SUCCESSORS = {
    "polish": (Status.CONVERGED, Status.STALLED),
    "fallback": (Status.STALLED, Status.NOT_FINITE),
}


class End(NamedTuple):
    x: Array
    value: Array
    status: Array


def polished(solver: Solver, problem: Any, state: Any, wanted: Array | bool = True) -> End:
    """Where `state` ends up once the successors of `solver`, and theirs, have run."""
    end = End(state.x, state.value, state.status)
    for name, endings in _SUCCESSORS.items():
        if (successor := getattr(solver, name, None)) is None:
            continue
        needed = wanted & ((end.status == endings[0]) | (end.status == endings[1]))
        problem = dataclasses.replace(problem, extent=state.extent)
        if problem.dear and hasattr(successor, "confirms"):
            arrived = needed & (end.status == Status.CONVERGED)
            confirms = functools.partial(successor.confirms, problem)
            needed &= ~only_when(arrived, confirms, jnp.array(False), end.x)
        start = successor.init(problem, end.x)
        # A finished state takes no step, which skips the work even under vmap.
        start = start._replace(status=jnp.where(needed, start.status, state.status))
        later = polished(successor, problem, resume(successor, problem, start), needed)
        later = End(later.x, jnp.fmin(later.value, end.value), as_successor(later.status))
        end = select(needed, later, end)
    # A solver that is used for its path may keep its own end, and take only the status.
    if (keeps_end := getattr(solver, "keeps_end", None)) is not None:
        end = select(keeps_end(state, end.x), End(state.x, state.value, end.status), end)
    return end


def as_successor(status: Array) -> Array:
    """The user's own step limit was not reached, so raising it would not help."""
    return jnp.where(status == Status.MAX_STEPS, np.int32(Status.STALLED), status)
