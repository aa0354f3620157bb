"""Many solves at once: a tile of lanes under `vmap`, refilled as its solves finish."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import leniently, only_when, select
from jaxfit.backend.compile import traced_once
from jaxfit.backend.devices import on_cpu
from jaxfit.drivers.loop import is_running
from jaxfit.solvers.protocol import Solver

T = TypeVar("T")

_LANES = 128


def run_tiled(
    solver: Solver,
    problem_at: Callable[[Array], Any],
    starts: Array,
    count: Array,
    lanes: int,
    keep: Callable[[Any, Any], Array],
    width: int,
    tile_of: Callable[..., Any] | None = None,
) -> Array:
    """Solve `problem_at(i)` from `starts[i]` for each i < `count`; row i is `keep(problem, state)`.

    A lane that finishes takes the next problem at once, so a slow solve holds up no
    other, and each answer is independent of its neighbours. `count` is traced, so one
    compilation serves every count up to `len(starts)`.
    """

    def over_lanes(function: Callable[[Any, Any], T], rows: Array, lanewise: Any) -> T:
        rows = jnp.minimum(rows, count - 1)  # spare lanes repeat the last problem
        if tile_of is not None:
            return function(tile_of(problem_at, rows), lanewise)
        return jax.vmap(lambda row, lane: function(problem_at(row), lane), -1, -1)(rows, lanewise)

    @traced_once
    def begin(rows: Array) -> Any:
        return over_lanes(solver.init, rows, starts[jnp.minimum(rows, count - 1)].T)

    def step(problem: Any, state: Any) -> tuple[Any, Array]:
        state = solver.step(problem, state)
        return state, keep(problem, state)

    def advance(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        rows, states, kept = carry
        states, answers = over_lanes(step, rows, states)
        kept = kept.at[rows].set(answers.T, mode="drop", unique_indices=True)
        done = lax.optimization_barrier(~is_running(states))
        rows = jnp.where(done, rows.max() + jnp.cumsum(done, dtype=rows.dtype), rows)
        return rows, select(done, begin(rows), states), kept

    rows = jnp.arange(lanes, dtype=jnp.int32)
    start = rows, begin(rows), jnp.zeros((len(starts), width), starts.dtype)
    return lax.while_loop(lambda carry: carry[0].min() < count, advance, start)[2]


def map_tiled[T](function: Callable[[Array], T], capacity: int, count: Array, lanes: int) -> T:
    """`function(i)` for each i < `count`, a tile at a time, in arrays of `capacity` rows."""

    def fill(tile: Array, results: T) -> T:
        values = over_lanes(tile * lanes + rows)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=tile * lanes, axis=0)
        return jax.tree.map(write, results, values)

    over_lanes, rows = traced_once(jax.vmap(function)), jnp.arange(lanes)
    shapes = jax.eval_shape(over_lanes, rows)
    blank = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, -(-count // lanes), fill, blank)


def tiled_under_vmap[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, without derivatives, which a large `vmap` on a CPU runs a tile at a time.

    A tile stays in cache, and waits only for its own slowest solve.
    """
    if not on_cpu():
        return function
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @leniently
    def rule(count: int, batched: Any, *args: Any) -> tuple[T, Any]:
        flags = tuple(batched)
        mapped = jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, flags))

        def tile(rows: Array) -> T:
            return mapped(*_members(flags, args, rows))

        if count < 4 * _LANES:
            result = mapped(*args)
        else:  # the last tile repeats a row, since a shorter one would be compiled anew
            rows = jnp.minimum(jnp.arange(count + -count % _LANES), count - 1)
            result = lax.map(tile, rows.reshape(-1, _LANES))
            result = jax.tree.map(lambda a: a.reshape(rows.size, *a.shape[2:])[:count], result)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def where_needed[T](function: Callable[..., T]) -> Callable[..., T]:
    """`only_when` as a function of `(needed, otherwise, *args)`, without derivatives.

    Under `vmap` on a CPU, the members that need it run one by one. So none waits for another, the
    rest cost nothing, and there is no batched form to compile.
    """
    function = traced_once(function)

    def plain(needed: Array, otherwise: T, *args: Any) -> T:
        return only_when(needed, function, otherwise, *args)

    if not on_cpu():
        return plain
    wrapped = jax.custom_batching.custom_vmap(plain)

    @wrapped.def_vmap
    @leniently
    def rule(count: int, batched: Any, *inputs: Any) -> tuple[T, Any]:
        def spread(flag: bool, a: Array) -> Array:
            return a if flag else jnp.broadcast_to(a, (count, *a.shape))

        needed, results = jax.tree.map(spread, tuple(batched[:2]), inputs[:2])
        rows = jnp.flatnonzero(needed, size=count)

        def fill(i: Array, results: T) -> T:
            end = function(*_members(tuple(batched[2:]), inputs[2:], rows[i]))
            return jax.tree.map(lambda a, new: a.at[rows[i]].set(new), results, end)

        results = lax.fori_loop(0, needed.sum(), fill, results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def _members(batched: Any, args: Any, rows: Array) -> Any:
    return jax.tree.map(lambda flag, a: a[rows] if flag else a, batched, args)
