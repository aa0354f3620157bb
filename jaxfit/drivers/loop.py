"""The one loop over `step`, with or without a record of the path."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.backend.unpickling import opens_whole
from jaxfit.solvers.protocol import Solver, State
from jaxfit.status import Status


@opens_whole
class History(NamedTuple):
    """The start, then one row per step. Rows after the end repeat the last."""

    x: Any
    value: Array


def run(solver: Solver, problem: Any, x: Array) -> Any:
    """Step from `x` until the status is no longer `RUNNING`, and return that state."""
    return resume(solver, problem, solver.init(problem, x))


def resume(solver: Solver, problem: Any, state: State) -> Any:
    """`run`, from a state."""
    return lax.while_loop(is_running, lambda state: solver.step(problem, state), state)


def record(solver: Solver, problem: Any, state: Any, rows: int) -> tuple[Any, History]:
    """`resume`, with a history of `rows` rows, which must exceed the steps that it may take."""
    first = jnp.maximum(state.steps, 0)

    def advance(carry: tuple[State, History]) -> tuple[State, History]:
        state, history = solver.step(problem, carry[0]), carry[1]
        row = state.steps - first
        return state, History(
            history.x.at[row].set(state.x), history.value.at[row].set(state.value)
        )

    history = History(jnp.tile(state.x, (rows, 1)), jnp.full(rows, state.value))
    state, history = lax.while_loop(lambda carry: is_running(carry[0]), advance, (state, history))
    last = jnp.minimum(jnp.arange(rows), state.steps - first)
    return state, History(history.x[last], history.value[last])


def is_running(state: State) -> Array:
    return state.status == Status.RUNNING
