"""Watching a solve, stopping it, and resuming it with the solver's memory."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import pytree_class, select, static
from jaxfit.backend.callbacks import call_host
from jaxfit.drivers.loop import is_running
from jaxfit.status import Status


@pytree_class
class Memory:
    """A solver's state as one array, which has no derivative and costs little to pass around."""

    words: Array  # the bits of every leaf
    owner: str = static("")  # the solver, and the shapes of its state


def owner_of(solver: Any, state: Any) -> str:
    shapes = (f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(state))
    return f"{type(solver).__name__} {''.join(shapes)}"


def _plain(leaf: Array) -> Array:
    """A leaf in a dtype of one word or more."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    return leaf.astype(np.float32) if leaf.dtype.itemsize < 4 else leaf


def as_words(state: Any) -> Array:
    parts = [lax.bitcast_convert_type(_plain(a), np.uint32) for a in jax.tree.leaves(state)]
    return lax.concatenate([lax.reshape(part, (part.size,)) for part in parts], 0)


def _from_words(words: Array, like: Any) -> Any:
    edge = 0

    def read(leaf: Array) -> Array:
        nonlocal edge
        plain = _plain(leaf)
        shape = (*plain.shape, *[2] * (plain.dtype.itemsize == 8))
        part, edge = words[edge : edge + math.prod(shape)], edge + math.prod(shape)
        value = lax.bitcast_convert_type(part.reshape(shape), plain.dtype)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
        return value.astype(leaf.dtype)

    return jax.tree.map(read, like)


def resumed(solver: Any, fresh: Any, memory: Memory, value: Array, bounds: Any) -> tuple[Any, Any]:
    """The solver with more steps allowed, and the state to go on from.

    That is the `fresh` one at the same point, unless this solver was interrupted on this problem:
    the memory of another would pass for knowledge. `value` is the objective there now.
    """
    if memory.owner != owner_of(solver, fresh):
        return solver, fresh
    state = _from_words(memory.words, fresh)
    intact = (state.status == Status.MAX_STEPS) | (state.status == Status.STOPPED)
    intact &= jnp.abs(state.value - value) <= 256 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    for point in (state.x, getattr(state, "trial", state.x)) if bounds else ():
        intact &= jnp.all((bounds[0] <= point) & (point <= bounds[1]))

    def reopen(path: Any, leaf: Array) -> Array:
        if getattr(path[-1], "name", None) != "status":
            return leaf
        paused = (leaf == Status.MAX_STEPS) | (leaf == Status.STOPPED)
        return jnp.where(paused & (solver.max_steps > 0), np.int32(Status.RUNNING), leaf)

    state = select(intact, jax.tree.map_with_path(reopen, state), fresh)
    return _extended(solver, jnp.maximum(state.steps, 0)), state


def _extended(solver: Any, steps: Array) -> Any:
    if "max_steps" in vars(solver):
        return dataclasses.replace(solver, max_steps=solver.max_steps + steps)
    return dataclasses.replace(solver, solver=_extended(solver.solver, steps))


@dataclasses.dataclass
class _Watcher:
    callback: Callable[..., Any]
    structure: Any  # of x
    error: BaseException | None = None


# A program takes a callback by its number, so that a new one compiles nothing.
_watchers: dict[int, _Watcher] = {}
_numbers = itertools.count()


@contextlib.contextmanager
def watching(callback: Callable[..., Any] | None, x: Any, eager: bool) -> Iterator[Any]:
    """The number for `Watched`. After an `eager` solve, raise whatever the callback raised."""
    if callback is None:
        yield None
        return
    if not callable(callback):
        raise TypeError(f"callback must be a function of (step, x, value), not {callback!r}")
    watcher = _watchers[number := next(_numbers)] = _Watcher(callback, jax.tree.structure(x))
    try:
        yield np.array([number, eager], np.int32)
    finally:
        if eager:  # a traced solve may run at any later time
            del _watchers[number]
    if watcher.error is not None:
        raise watcher.error


def _report(number: Any, wanted: Any, step: Any, value: Any, *leaves: Any) -> bool:
    watcher, eager = _watchers[number[0]], number[1]
    x = jax.tree.unflatten(watcher.structure, [leaf[()] for leaf in leaves])
    try:
        return bool(wanted and watcher.callback(int(step), x, value[()]))
    except BaseException as error:  # XLA would replace it with an error of its own
        if not eager:
            raise
        watcher.error = error
        return True


class Watched(NamedTuple):
    """`solver`, which reports each step to a callback and stops if that says so."""

    solver: Any
    number: Array
    unravel: Callable[[Array], Any]

    def step(self, problem: Any, old: Any) -> Any:
        state = self.solver.step(problem, old)
        # Under `vmap`, a lane that has finished is stepped too.
        wanted, x = is_running(old) & (state.steps > 0), jax.tree.leaves(self.unravel(state.x))
        answer = jax.ShapeDtypeStruct((), bool)
        stop = call_host(_report, answer, self.number, wanted, state.steps, state.value, *x)
        status = jnp.where(stop & is_running(state), np.int32(Status.STOPPED), state.status)
        return state._replace(status=status)
