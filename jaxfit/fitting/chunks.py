"""Running compiled code on any number of rows: cut into chunks, padded, and dealt to the cores."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import as_pytree
from jaxfit.backend.compile import jit
from jaxfit.backend.devices import fetched, on_all_cores, on_cpu, put
from jaxfit.drivers.progress import within
from jaxfit.drivers.tiles import map_tiled

_LEAST_THREADED = 1 << 14  # rows
_MOST_VALUES = 1 << 22  # in one temporary array on the host

gather = jit()(operator.getitem)  # some rows of an array on a device


@as_pytree
@dataclass
class PerFit:
    """Marks an array whose first axis runs over the fits. Every fit shares an unmarked array."""

    values: Any
    dtype: Any = field(default=np.float64, metadata={"static": True})  # once it is padded


def map_per_fit(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `function` applied to each `PerFit` in it."""

    def is_per_fit(leaf: Any) -> bool:
        return type(leaf) is PerFit

    return jax.tree.map(lambda a: function(a) if is_per_fit(a) else a, tree, is_leaf=is_per_fit)


def at_row(tree: Any, row: Array | int) -> Any:
    """One fit's view of `tree`."""
    if not isinstance(row, Array):
        return map_per_fit(lambda array: array.values[row], tree)
    pick = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return map_per_fit(lambda array: pick(array.values, row), tree)  # quicker to trace


def at_rows(tree: Any, rows: Any) -> Any:
    """`tree` for some of the fits."""
    return map_per_fit(lambda array: PerFit(array.values[rows], array.dtype), tree)


def with_fit_axis(array: Any) -> np.ndarray:
    """The values with a first axis that broadcasts over the fits."""
    return array.values if type(array) is PerFit else array[None]


def take(array: np.ndarray, rows: Any) -> np.ndarray:
    """`array[rows]`, where the first axis broadcasts over the fits as in NumPy."""
    return array if len(array) == 1 else array[rows]


def for_each_row(function: Callable[[Any], Any], capacity: int, lanes: int) -> Callable[..., Any]:
    """A program for `map_chunks`, which calls `function` on each fit's view of the arguments."""

    def program(count: Array, arguments: Any) -> Any:
        def one(row: Array) -> Any:
            return function(at_row(arguments, jnp.minimum(row, count - 1)))  # never the padding

        if lanes == capacity:
            return jax.vmap(one)(jnp.arange(capacity))
        return map_tiled(one, capacity, count, lanes)

    return program


def map_chunks(
    program: Callable[..., Any],
    arguments: Callable[[slice], Any],
    out: np.ndarray,
    capacity: int,
    *,
    size: int | None = None,
    finish: Callable[..., np.ndarray] = np.asarray,
    store: Callable[[slice, Any], None] | None = None,
) -> np.ndarray:
    """Fill the rows of `out`, `size` at a time, with `program(count, arguments(rows))`.

    Each `PerFit` argument is padded to `capacity` rows, so one compilation serves every count.
    `finish` turns the arrays that the program returns into the rows. If there is a `store`, it
    gets them instead, as they are.
    """
    report, counts = within.get(), []

    def run(first: int) -> None:
        count = min(size or capacity, len(out) - first)
        rows = slice(first, first + count)
        given = pad_per_fit(arguments(rows), capacity)
        if store:
            store(rows, program(count, given))
        else:
            arrays = jax.tree.leaves(program(count, given))
            out[rows] = finish(*[fetched(a)[:count] for a in arrays])
        if report:
            counts.append(count)
            report(sum(counts), len(out))

    on_all_cores(run, range(0, len(out), size or capacity))
    return out


def pad_per_fit(tree: Any, capacity: int) -> Any:
    """`tree` with `capacity` rows in each `PerFit`, which are sent to any accelerator in use."""
    return map_per_fit(functools.partial(_pad, capacity), tree)


def _pad(capacity: int, array: PerFit) -> PerFit:
    values, dtype = array.values, array.dtype
    if on_cpu() or isinstance(values, Array):
        return PerFit(padded(values, capacity, dtype))
    # The fewest bytes cross to an accelerator: counts as integers, and a repeated row once.
    if len(values) > 1 and not values.strides[0]:
        row = put(padded(values[:1], 1, dtype))
        return PerFit(jnp.broadcast_to(row, (capacity, *row.shape[1:])))
    is_narrow = values.dtype.kind in "iu" and values.itemsize < np.dtype(dtype).itemsize
    sent = np.dtype(values.dtype.name) if is_narrow else dtype  # in native byte order
    return PerFit(put(padded(values, capacity, sent)).astype(dtype))


@np.errstate(over="ignore")
def padded(array: np.ndarray, rows: int, dtype: Any = np.float64) -> np.ndarray:
    """`array` followed by junk, aligned so that JAX on a CPU need not copy it again."""
    if len(array) == rows and (rows == 1 or isinstance(array, Array) or not on_cpu()):
        return array.astype(dtype, copy=False)
    size = rows * math.prod(array.shape[1:])
    raw = np.empty(size + 64, dtype)
    first = -raw.ctypes.data % 64 // raw.itemsize
    padded = raw[first : first + size].reshape(rows, *array.shape[1:])
    padded[: len(array)] = array
    return padded


def by_column(
    write: Callable[..., Any], out: np.ndarray, *tables: np.ndarray, only: list[int] | None = None
) -> np.ndarray:
    """Call `write(out, *tables)`, on all of their columns or `only` some. A lone one is repeated.

    Large tables take a core for each column, since new memory is slow.
    """

    def one(column: int) -> None:
        write(*(table[..., column % table.shape[-1]] for table in (out, *tables)))

    if min(map(len, (out, *tables))) >= _LEAST_THREADED:
        on_all_cores(one, only or range(out.shape[-1]))
    elif only:
        for column in only:
            one(column)
    else:
        write(out, *tables)
    return out


def pieces(items: np.ndarray, values_each: int) -> Iterator[np.ndarray]:
    """`items` in groups that are small enough for the host to work on at once."""
    size = max(1, _MOST_VALUES // values_each)
    return (items[i : i + size] for i in range(0, len(items), size))


def power_of_two(value: float) -> int:
    return 1 << max(0, round(math.log2(value)))
