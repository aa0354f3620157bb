"""A user's estimator on each of many data sets or folds: in tiles, and on all cores."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import is_traced, pytree_class, static
from jaxfit.backend import turns
from jaxfit.backend.compile import cached, is_hot, jit
from jaxfit.backend.devices import on_all_hosts, on_cpu, one_blas_thread, process_count, share_count
from jaxfit.backend.tracing.program import from_jaxpr
from jaxfit.backend.tracing.sizes import sizes
from jaxfit.drivers.progress import progress

# jaxlib hands a larger batch of them to its thread pool, where two at once deadlock.
_MOST_FACTORING = 1 << 14
_SECONDS = 0.2  # of one call, after which progress shows and Ctrl-C takes effect


@pytree_class
class Members:
    """`function(index)`, or `function(index, value)` over a grid, as a pytree.

    What the function captured are leaves, so a `jit` of this neither goes stale nor compiles again.
    """

    captured: list[Any]
    grid: Any
    program: Any = static(None)
    structure: Any = static(None)

    def __call__(self, index: Array) -> Any:
        def at(*value: Array) -> Any:
            return self.structure.unflatten(self.program(None, [index, *value, *self.captured]))

        if self.grid is None:
            return at()
        return lax.map(at, self.grid) if on_cpu() else jax.vmap(at)(self.grid)


def is_numeric(grid: Any) -> bool:
    """Whether a grid is traced. Anything but floats, such as an order, stays a Python value."""
    if np.isscalar(grid) or getattr(grid, "shape", None) == () or not len(grid):
        raise ValueError(f"grid must be a non-empty sequence, not {grid!r}")
    values = [grid] if hasattr(grid, "dtype") else grid
    return any(
        isinstance(v, float) or np.dtype(getattr(v, "dtype", int)).kind == "f" for v in values
    )


def members(function: Callable[..., Any], grid: Any = None) -> Members:
    """Trace `function` without opening a nested `jit`, which would cost more than its fits."""
    if grid is not None and not is_numeric(grid):
        values = grid.tolist() if hasattr(grid, "tolist") else grid
        return members(lambda i: jax.tree.map(_stack, *(function(i, value) for value in values)))
    grid = None if grid is None else jnp.asarray(grid)
    value = [] if grid is None else [jax.ShapeDtypeStruct(grid.shape[1:], grid.dtype)]
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(np.int32(0), *value)
    program, _, captured, _ = from_jaxpr(closed, inline=False)
    structure = jax.tree.structure(shapes)
    return Members(captured=captured, grid=grid, program=program, structure=structure)


def _stack(*parts: Array) -> Array:
    return jnp.stack(parts)


def predicted(fit: Any, x: Any, predict: Callable[..., Any] | None) -> Any:
    if predict is None and not hasattr(fit, "predict"):
        raise TypeError(f"{type(fit).__name__} has no predict method: pass predict=lambda fit, x:")
    return fit.predict(x) if predict is None else predict(fit, x)


def sound(success: Any, finite: Array) -> Array:
    """Which candidates to trust. A path has one status, and blanks the parts that failed."""
    return finite & (success if jnp.ndim(success) else success | ~finite.all())


def stacked(each: Members, count: int, tile: int | None = None) -> Any:
    """The first `count` members, along a new leading axis."""
    return _joined(shares(each, count, tile), count)


@jit(1)
def _joined(parts: list[Any], count: int) -> Any:
    return jax.tree.map(lambda *a: jnp.concatenate(a)[:count], *parts)


def shares(each: Members, count: int, tile: int | None, total: Any = None) -> list[Any]:
    """Runs of members or, given a class with `of(values, live)` and `join`, their total."""
    if tile is not None and (not isinstance(tile, int | np.integer) or tile < 1):
        raise ValueError(f"tile must be a positive integer, not {tile!r}")
    if is_traced(each):
        share = _Share.of(each, count, tile, total)
        return [share.advance(share.blank(each), each, 0, count, 0, share.tiles)]
    size, stop = -(-count // share_count()), threading.Event()
    shapes = tuple(map(jax.typeof, jax.tree.leaves(each)))
    share, blank, advance = _compiled(jax.tree.structure(each), shapes, size, tile, total, on_cpu())

    def work(first: int) -> Any:
        with turns.any_order():
            part, end, done, stride = blank(each), min(first + size, count), 0, 1
        while done < share.tiles and not stop.is_set():
            began, last = time.perf_counter(), min(done + stride, share.tiles)
            with turns.expecting(share.tiles - done):
                part = jax.block_until_ready(advance(part, each, first, end, done, last))
            report(len(range(first, end)[done * share.lanes : last * share.lanes]))
            # The clock must not decide which members are interpreted.
            growth = min(64, _SECONDS / (time.perf_counter() - began)) * is_hot(advance)
            done, stride = last, 1 + int(stride * growth)
        return part

    with one_blas_thread(), progress(count // process_count()) as report:
        try:
            return list(on_all_hosts(work, range(0, count, size)))
        finally:
            stop.set()


class _Share(NamedTuple):
    """One worker's `size` members, in `tiles` of `lanes`."""

    size: int
    tiles: int
    lanes: int
    total: Any

    @classmethod
    def of(cls, each: Members, size: int, tile: int | None, total: Any) -> _Share:
        tiles = -(-size // (tile or _lanes(each)))
        return cls(size, tiles, -(-size // tiles), total)

    def blank(self, each: Members) -> Any:
        one = jax.eval_shape(self._tile, each, np.int32(0), np.int32(1))
        if self.total is not None:
            return jax.tree.map(jnp.zeros_like, one)
        return jax.tree.map(lambda a: jnp.zeros((self.size, *a.shape[1:]), a.dtype), one)

    def advance(self, part: Any, each: Members, first: Any, end: Any, done: Any, last: Any) -> Any:
        """`part` with tiles `done` to `last` added, of the members from `first` to `end`."""

        def add(tile: Array, part: Any) -> Any:
            if self.total is not None:
                return part.join(self._tile(each, first + tile * self.lanes, end))
            row = jnp.minimum(tile * self.lanes, self.size - self.lanes)  # the last one overlaps
            write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
            return jax.tree.map(write, part, self._tile(each, first + row, end))

        return lax.fori_loop(done, last, add, part)

    def _tile(self, each: Members, first: Array, end: Array) -> Any:
        rows = (first + jnp.arange(self.lanes)).astype(jnp.int32)
        if self.lanes == 1:  # under `vmap` a loop copies its state, and a `cond` runs both branches
            values = jax.tree.map(lambda a: a[None], each(jnp.minimum(rows[0], end - 1)))
        else:
            values = jax.vmap(each)(jnp.minimum(rows, end - 1))
        return values if self.total is None else self.total.of(values, rows < end)


# `cpu` is in the key because the lanes depend on it.
@cached
def _compiled(
    structure: Any, shapes: Any, size: int, tile: int | None, total: Any, cpu: bool
) -> tuple[_Share, Any, Any]:
    each = structure.unflatten(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in shapes)
    share = _Share.of(each, size, tile, total)
    return share, jit()(share.blank), jit(donate=0)(share.advance)


def _lanes(each: Members) -> int:
    """As many members as keep a tile in a CPU's cache, or in modest memory on a GPU."""
    largest, work = sizes(Members.__call__, each, np.int32(0))
    if not on_cpu():
        return max(1, min(1 << 14, (1 << 24) // largest))
    lanes = min(256, (1 << 16) // largest, _MOST_FACTORING // work)
    return lanes if lanes >= 4 else 1
