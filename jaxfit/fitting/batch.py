"""Running many fits: chunks of rows on host threads, each a refilled tile in compiled code."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.drivers.compile import compiled, on_cpu
from jaxfit.drivers.tiles import core_count, on_all_cores, run_tiled
from jaxfit.fitting.data import Column, filled, raise_fault, root_weights, weight_totals
from jaxfit.fitting.kernel import STATUS, Kernel, Pass, summarise, summary_width
from jaxfit.fitting.model import Curve, Shape, broadcasts
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.solvers.residuals import Residuals, Tile
from jaxfit.status import Status

_TILE_POINTS = 1 << 13  # a tile's columns stay in the second-level cache
_CHUNK_POINTS = 1 << 18


def as_rows(source: Column, batch: Shape) -> Column:
    """Reshape to (fits, points), or to (1, points) if all fits share it."""
    shape = source.values.shape
    if math.prod(shape[:-1]) != 1 and not broadcasts(shape[:-1], batch):
        raise ValueError(
            f"{source.name} has shape {shape}, but its leading axes must be absent or match the "
            f"batch's {batch}. Pass several variables as a tuple or a mapping"
        )

    def reshape(array: np.ndarray) -> np.ndarray:
        if math.prod(shape[:-1]) == 1:
            return array.reshape(1, *shape[-1:])
        return np.broadcast_to(array, batch + shape[-1:]).reshape(-1, shape[-1])

    return Column(
        source.name, reshape(source.values), None if source.mask is None else reshape(source.mask)
    )


class Batch:
    """The data of many fits, as from `as_rows`. Each chunk is checked and converted as it is run.

    Attributes:
        points, log_weights: For each fit that has been run, its `weight_totals`.
    """

    def __init__(
        self, parameters: Parameters, y: Column, x: list[Column], spread: Column | None, omit: bool
    ) -> None:
        self.parameters, self.y, self.x, self.spread, self.omit = parameters, y, x, spread, omit
        self.points, self.log_weights = np.zeros((2, len(y.values)))

    def run(
        self, curve: Curve, dtype: np.dtype, how: Pass, rows: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """A `Runner`, once it is given the model."""
        parameters, length = self.parameters, self.y.values.shape[1]
        kernel = Kernel(
            curve.program,
            len(parameters.names),
            parameters.free,
            parameters.bounds is not None,
            *how[:2],
        )
        lanes, capacity = _sizes(length, len(kernel.free), len(rows), how.careful)
        settings = np.concatenate([how[2:], curve.scalars]).astype(dtype)
        captured = jax.device_put(curve.captured)
        summary = np.full((len(rows), summary_width(len(kernel.free))), np.nan)
        summary[:, STATUS] = Status.BAD_DATA

        def pad(array: np.ndarray, shared: bool) -> np.ndarray:
            if shared:
                return array.astype(dtype)
            padded = _aligned((capacity, *array.shape[1:]), dtype)
            padded[: len(array)] = array
            return padded

        def run_chunk(places: slice) -> None:
            chosen = rows[places]
            x, y, roots, good = self._read(chosen)
            controls = np.broadcast_to(take(starts, places), (len(chosen), kernel.size))
            if parameters.bounds is not None:
                limits = take(parameters.bounds, chosen).reshape(-1, 2 * kernel.size)
                controls = np.hstack(
                    [controls, np.broadcast_to(limits, (len(chosen), 2 * kernel.size))]
                )
            inputs = [pad(a, len(c.values) == 1) for a, c in zip(x, self.x, strict=True)]
            weights = None if roots is None else pad(roots, self._shares_weights)
            data = inputs, pad(y, False), weights
            answer = _program(kernel, lanes)(
                settings, len(chosen), pad(controls, False), data, captured
            )
            np.copyto(summary[places], np.asarray(answer)[: len(chosen)], where=good[:, None])

        if not len(rows):
            return summary
        # Equal chunks, in a whole number of rounds over the cores.
        workers = min(core_count(), math.ceil(len(rows) / (4 * lanes))) if on_cpu() else 1
        size = math.ceil(len(rows) / (workers * math.ceil(len(rows) / (workers * capacity))))
        with np.errstate(over="ignore"):
            on_all_cores(run_chunk, (slice(i, i + size) for i in range(0, len(rows), size)))
        return summary

    @functools.cached_property
    def _shares_weights(self) -> bool:
        columns = [self.y, *self.x, *filter(None, [self.spread])]
        per_fit = [c for c in columns if len(c.values) > 1]
        return not any(self.omit or c.mask is not None or c is self.spread for c in per_fit)

    def _read(
        self, rows: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray | None, np.ndarray]:
        """x, y, the root weights and which rows are valid. A fault in shared data raises."""
        good = np.ones(len(rows), bool)
        if self.parameters.invalid is not None:
            good &= ~self.parameters.invalid[rows]
        consecutive = (np.diff(rows) == 1).all()
        index = slice(rows[0], rows[-1] + 1) if consecutive else rows
        shared = {c.name for c in [*self.x, self.spread] if c and len(c.values) == 1}

        def part(source: Column) -> Column:
            mask = None if source.mask is None else take(source.mask, index)
            return Column(source.name, take(source.values, index), mask)

        def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
            if source.name in shared:
                raise_fault(source, bad.any(0), what, remedy)
            good[:] &= ~bad.any(1)

        y, x = part(self.y), [part(source) for source in self.x]
        length = y.values.shape[1]
        per_point = [source for source in x if source.values.shape[1:] in ((), (1,), (length,))]
        roots = root_weights(y, per_point, self.spread and part(self.spread), self.omit, on_fault)
        with np.errstate(invalid="ignore"):
            points, self.log_weights[index] = weight_totals(roots, length)
        self.points[index] = points
        good &= points >= len(self.parameters.free)
        if not self._shares_weights:  # one program for every chunk, with or without gaps
            roots = np.broadcast_to(1.0 if roots is None else roots, y.values.shape)
        return (
            [filled(source) for source in x],
            y.values,
            None if roots is None else np.atleast_2d(roots),
            good,
        )


def _sizes(points: int, free: int, fits: int, careful: bool) -> tuple[int, int]:
    """The lanes of a tile and the rows of a chunk. Few values, since each pair is compiled."""
    if not on_cpu():
        most = _power_of_two((1 << 27) / (points * (free + 2) + 4 * free**2))
        capacity = min(most, 1 << max(8, -(-(fits - 1).bit_length() // 4) * 4))
        return max(1, capacity // 4), capacity
    lanes = min(128, _power_of_two(_TILE_POINTS / points))
    lanes = min(lanes, 4) if careful else lanes
    return lanes, max(lanes, min(4096, _power_of_two(_CHUNK_POINTS / points)))


def _power_of_two(value: float) -> int:
    return 1 << max(0, round(math.log2(value)))


def _aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that JAX can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    first = -raw.ctypes.data % 64
    return raw[first : first + size].view(dtype).reshape(shape)


@functools.lru_cache(maxsize=64)
def _program(kernel: Kernel, lanes: int) -> Callable[..., Array]:
    def solve(
        settings: Array, count: Array, controls: Array, data: Any, captured: list[Array]
    ) -> Array:
        def problem_at(row: Array) -> Residuals:
            inputs, y, roots = jax.tree.map(lambda a: a[0] if len(a) == 1 else a[row], data)
            return kernel.residuals(settings, controls[row], [*inputs, *captured], y, roots)

        starts = jax.vmap(kernel.start)(controls)
        return run_tiled(
            kernel.solver(settings),
            problem_at,
            starts,
            count,
            lanes,
            summarise,
            summary_width(len(kernel.free)),
            None if kernel.careful else Tile.of,
        )

    return compiled(solve, "bulk")
