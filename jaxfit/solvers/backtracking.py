"""The step that Newton's method and L-BFGS share: evaluate one trial, then accept or shorten it.

With no inner search, no lane of a `vmap` waits for another's. The first trial is the
start, so the objective is compiled once.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import select
from jaxfit.solvers.objective import Objective, integer, slack
from jaxfit.status import Status


class SearchState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    gradient: Array  # zero where a bound holds x
    model: Any  # what the method knows of the curvature
    direction: Array
    length: Array
    trial: Array
    rejections: Array  # in a row
    least_promise: Array  # −gradient·direction, at the last progress
    idle: Array  # steps since the last progress


def begin(problem: Objective, x: Array, model: Any) -> SearchState:
    x, infinity = problem.clip(x), jnp.array(np.inf, x.dtype)
    return SearchState(
        x=x,
        value=infinity,
        steps=integer(-1),
        status=integer(Status.RUNNING),
        extent=jnp.maximum(jnp.abs(x), problem.extent),
        gradient=jnp.zeros_like(x),
        model=model,
        direction=jnp.zeros_like(x),
        length=jnp.ones_like(infinity),
        trial=x,
        rejections=integer(0),
        least_promise=infinity,
        idle=integer(0),
    )


def advance(
    problem: Objective,
    state: SearchState,
    value: Array,
    gradient: Array,
    model: Any,
    direction: Array,
    trusted: Array | bool = False,
) -> SearchState:
    """Judge the pending trial, from which the method would go on along `direction`.

    A `trusted` trial is known from derivatives to be better, whatever rounding does to `value`.
    """
    first = state.steps < 0
    expected = -jnp.sum(state.gradient * (state.trial - state.x))
    promise = -jnp.sum(gradient * direction)
    fall = state.value - value
    enough = (expected >= 0) & (fall + slack(state.value) >= 1e-4 * expected)
    finite = jnp.isfinite(value) & jnp.isfinite(promise)
    accepted = finite & (first | enough | trusted) | (value == -np.inf)
    progress = accepted & ((fall > slack(value)) | (promise < 0.9 * state.least_promise))
    accepted, progress = lax.optimization_barrier((accepted, progress))  # or each use recomputes

    moved = state._replace(
        x=state.trial,
        value=jnp.minimum(state.value, value),
        extent=jnp.maximum(state.extent, jnp.abs(state.trial)),
        gradient=gradient,
        model=model,
        direction=direction,
        length=jnp.ones_like(value),
        rejections=integer(0),
        least_promise=jnp.where(progress, promise, state.least_promise),
    )
    # The minimum of the interpolating parabola, cut ever harder as rejections mount.
    factor = jnp.fmin(jnp.fmax(expected / (2 * (expected - fall)), 0.1), 0.5)
    shorter = state.length * factor * jnp.exp2(-state.rejections.astype(value.dtype) / 2)
    # Stop at the first bound on the way, so that it can become active.
    room = problem.room(state.x, state.direction)
    shorter = jnp.where(room < state.length, jnp.maximum(shorter, room), shorter)
    state = select(accepted, moved, state._replace(length=shorter, rejections=state.rejections + 1))
    state = lax.optimization_barrier(state)
    return state._replace(
        steps=state.steps + 1,
        trial=problem.move(state.x, state.direction, state.length),
        idle=jnp.where(progress, 0, state.idle + 1),
    )
