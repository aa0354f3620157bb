"""A batch a slice at a time: in flat memory, over any processes, and with a progress bar."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.backend.devices import (
    on_all_cores,
    on_all_hosts,
    on_cpu,
    process_count,
    share_count,
)
from jaxfit.drivers.progress import progress
from jaxfit.fitting.data import Column, column, is_elsewhere
from jaxfit.fitting.kernel import STATUS
from jaxfit.fitting.model import Curve, Shape, broadcasts
from jaxfit.fitting.parameters import Parameters

_CPU_POINTS, _GPU_POINTS = 1 << 21, 1 << 27  # in a slice: for each core, and in all
_LEAST_ROWS = 128  # for each core
_OPEN_ENDED = ("conv_general_dilated", "pure_callback", "scan", "while")

# The summaries of some rows, and two more values for each.
Solved = tuple[np.ndarray, np.ndarray, np.ndarray]


def rows_per_slice(curve: Curve, parameters: Parameters, loss: str, length: int) -> float:
    """A guess at a second's work. A timing would make a search depend on the machine's load."""
    if not on_cpu():
        return _GPU_POINTS / length
    effort = max(1, len(parameters.free) / 8) ** 2 * (4 if parameters.missing else 1)
    effort *= {"l2": 1, "poisson": 1, "l1": 32, "linf": 32}.get(loss, 2)
    if any(step.primitive.name in _OPEN_ENDED for step in curve.program.instructions):
        effort *= 128
    cores = share_count() / process_count()
    return cores * max(_CPU_POINTS / length / effort, min(_LEAST_ROWS, _CPU_POINTS / length))


def solve_slices(solve: Callable[[slice], Solved], count: int, size: float) -> Solved:
    """`solve` for `count` rows, about `size` at a time."""
    # A lone row would pass for data that all rows share.
    slices = min(max(math.ceil(count / size), process_count()), count // 2)
    if slices <= 1:
        return solve(slice(0, count))
    edges = np.linspace(0, count, slices + 1).astype(int).tolist()
    parts = [slice(*ends) for ends in itertools.pairwise(edges)]
    whole: Any = None
    with progress(count // process_count()) as advance:

        def reported(part: slice) -> Solved:
            solved = solve(part)
            advance(part.stop - part.start, int(np.count_nonzero(solved[0][:, STATUS])))
            return solved

        for part, solved in zip(parts, on_all_hosts(reported, parts, map), strict=True):
            whole = whole or tuple(np.empty((count, *a.shape[1:]), order="F") for a in solved)
            targets = [*whole[0][part].T, *(a[part] for a in whole[1:])]
            pairs = zip(targets, [*solved[0].T, *solved[1:]], strict=True)
            on_all_cores(lambda pair: np.copyto(*pair), pairs)
    return whole


def as_rows(source: Column, batch: Shape, rows: slice = slice(None)) -> Column:
    """Some or all of the fits in the shape (fits, points), or (1, points) if they share it."""
    name, values, mask = source
    shape = values.shape
    if math.prod(shape[:-1]) != 1 and not broadcasts(shape[:-1], batch):
        raise ValueError(
            f"{name} has shape {shape}, but its leading axes must be absent or match the "
            f"batch's {batch}. Pass several variables as a tuple or a mapping"
        )

    def reshape(array: Any) -> Any:
        if math.prod(shape[:-1]) == 1:
            return np.asanyarray(array[...]).reshape(1, *shape[-1:])
        if shape[:-1] != batch:
            array = namespace(array).broadcast_to(array[...], batch + shape[-1:])
        pieces = list(_pieces(array, (), *rows.indices(math.prod(batch))[:2]))
        xp = np.ma if np.ma.isMaskedArray(pieces[0]) else namespace(pieces[0])
        return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces)

    if is_elsewhere(values):
        return column(name, reshape(values), isinstance(values, Array))
    return Column(name, reshape(values), None if mask is None else reshape(mask))


def _pieces(array: Any, prefix: tuple[int, ...], first: int, end: int) -> Iterator[Any]:
    """Rows `first` to `end` of `array[prefix]`, with its leading axes flattened, by slicing."""
    inner = max(1, math.prod(array.shape[len(prefix) + 1 : -1]))
    (head, skipped), (tail, kept) = divmod(first, inner), divmod(end, inner)
    if skipped:
        yield from _pieces(array, (*prefix, head), skipped, min(inner, end - head * inner))
        head += 1
    if head < tail or first == end:
        piece = array[(*prefix, slice(head, tail))]
        yield (piece if isinstance(piece, Array) else np.asanyarray(piece)).reshape(
            -1, array.shape[-1]
        )
    if kept and head <= tail:
        yield from _pieces(array, (*prefix, tail), 0, kept)
