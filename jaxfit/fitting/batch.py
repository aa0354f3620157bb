"""Running many fits: chunks of rows on host threads, each a refilled tile in compiled code."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.drivers.compile import compiled, on_cpu
from jaxfit.drivers.tiles import core_count, map_tiled, on_all_cores, run_tiled
from jaxfit.fitting.data import Column, Observations, filled, raise_fault
from jaxfit.fitting.kernel import STATUS, Kernel, Pass, Spread, spread_of, summarise, summary_width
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


class Rows(ABC):
    """`Fits` for rows of `length` points, which are read a chunk at a time."""

    def __init__(self, curve: Curve, parameters: Parameters, length: int) -> None:
        self.curve, self.parameters, self.length = curve, parameters, length

    @abstractmethod
    def read(self, rows: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
        """`(x, y, roots)`, each with `capacity` rows or one for all, and which rows are valid."""

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        summary = np.full((len(rows), summary_width(len(self.parameters.free))), np.nan)
        summary[:, STATUS] = Status.BAD_DATA
        return self.map(_solver, lambda answer: answer, summary, how, rows, starts)

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        spread = np.full((len(rows), len(Spread._fields)), np.nan)
        return self.map(_measurer, spread_of, spread, how, rows, starts)

    def map(
        self,
        make: Callable[..., Any],
        finish: Callable[..., np.ndarray],
        out: np.ndarray,
        how: Pass,
        rows: np.ndarray,
        starts: np.ndarray,
    ) -> np.ndarray:
        """Fill `out` for the valid rows, by running a program on each chunk."""
        if not len(rows):
            return out
        kernel, bounds = Kernel.of(self.curve, self.parameters, how), self.parameters.bounds
        slow = how.careful and make is _solver
        lanes, capacity = _sizes(self.length, len(kernel.free), len(rows), slow)
        program = make(kernel, lanes)
        settings = np.concatenate([how.settings, self.curve.scalars])
        captured = jax.device_put(self.curve.captured)

        def run_chunk(places: slice) -> None:
            chosen = rows[places]
            data, good = self.read(chosen, capacity)
            parts = [take(starts, places)]
            if bounds is not None:
                parts.append(take(bounds, chosen).reshape(-1, 2 * kernel.size))
            controls = np.hstack([np.broadcast_to(a, (len(chosen), a.shape[1])) for a in parts])
            answer = program(settings, len(chosen), padded(controls, capacity), data, captured)
            arrays = [np.asarray(array)[: len(chosen)] for array in jax.tree.leaves(answer)]
            np.copyto(out[places], finish(*arrays), where=good[:, None])

        # Equal chunks, in a whole number of rounds over the cores.
        workers = min(core_count(), math.ceil(len(rows) / min(4 * lanes, capacity)))
        size = math.ceil(len(rows) / (workers * math.ceil(len(rows) / (workers * capacity))))
        on_all_cores(run_chunk, (slice(i, i + size) for i in range(0, len(rows), size)))
        return out


class Batch(Rows):
    """Columns from `as_rows`. Each chunk is checked and converted as it is run.

    Attributes:
        points, constants: For each fit that has been run, its `likelihood_terms`.
    """

    def __init__(self, curve: Curve, parameters: Parameters, observed: Observations) -> None:
        super().__init__(curve, parameters, observed.y.values.shape[1])
        self.observed = observed
        self.points, self.constants = np.full((2, len(observed.y.values)), np.nan)

    @functools.cached_property
    def _shares_weights(self) -> bool:
        y, x, spread, omit, _ = self.observed
        per_fit = [c for c in (y, *x, spread) if c and len(c.values) > 1]
        return not any(omit or c.mask is not None or c is spread for c in per_fit)

    def read(self, rows: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
        """A fault in shared data raises."""
        good = np.ones(len(rows), bool)
        if self.parameters.invalid is not None:
            good &= ~self.parameters.invalid[rows]
        index = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        y, x, spread, _, _ = self.observed
        shared = {c.name for c in (*x, spread) if c and len(c.values) == 1}

        def part(source: Column) -> Column:
            mask = None if source.mask is None else take(source.mask, index)
            return Column(source.name, take(source.values, index), mask)

        def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
            if source.name in shared:
                raise_fault(source, np.asarray(bad.any(0)), what, remedy)
            good[:] &= ~bad.any(1)

        y, x, length = part(y), [part(source) for source in x], y.values.shape[1]
        per_point = [source for source in x if source.values.shape[1:] in ((), (1,), (length,))]
        chunk = self.observed._replace(y=y, x=per_point, spread=spread and part(spread))
        roots = chunk.root_weights(on_fault)
        if np.isnan(self.points[index]).any():
            self.points[index], self.constants[index] = chunk.likelihood_terms(y.values, roots)
        good &= self.points[index] >= len(self.parameters.free)

        if not self._shares_weights:  # one program for every chunk, with or without gaps
            roots = padded(
                np.broadcast_to(1.0 if roots is None else roots, y.values.shape), capacity
            )
        elif roots is not None:
            roots = np.atleast_2d(roots)
        inputs = [
            filled(c).astype(float) if c.name in shared else padded(filled(c), capacity) for c in x
        ]
        return (inputs, padded(y.values, capacity), roots), good


def _sizes(points: int, free: int, fits: int, careful: bool) -> tuple[int, int]:
    """The lanes of a tile and the rows of a chunk. Few values, since each pair is compiled."""
    if not on_cpu():
        # Moderate chunks, so that the threads' checks and copies overlap the device's work.
        most = min(1 << 15, power_of_two((1 << 24) / (points * (free + 2) + 4 * free**2)))
        capacity = min(most, 1 << max(8, -(-(fits - 1).bit_length() // 4) * 4))
        return capacity, capacity
    lanes = min(128, power_of_two(_TILE_POINTS / points))
    lanes = min(lanes, 4) if careful else lanes
    return lanes, max(lanes, min(4096, power_of_two(_CHUNK_POINTS / points)))


def power_of_two(value: float) -> int:
    return 1 << max(0, round(math.log2(value)))


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """`array` in float64 and followed by junk, aligned so that JAX need not copy it again."""
    size = rows * math.prod(array.shape[1:])
    raw = np.empty(size + 8)
    first = -raw.ctypes.data % 64 // 8
    padded = raw[first : first + size].reshape(rows, *array.shape[1:])
    padded[: len(array)] = array
    return padded


def row_arguments(settings: Array, controls: Array, arrays: Any, row: Array) -> Any:
    """The arguments of a kernel's methods for one fit."""
    data, captured = arrays
    inputs, y, roots = jax.tree.map(lambda a: a[0] if len(a) == 1 else a[row], data)
    return settings, controls[row], [*inputs, *captured], y, roots


@functools.lru_cache(maxsize=64)
def _solver(kernel: Kernel, lanes: int) -> Callable[..., Array]:
    def solve(settings: Array, count: Array, controls: Array, *data: Any) -> Array:
        def problem_at(row: Array) -> Residuals:
            return kernel.residuals(*row_arguments(settings, controls, data, row))

        solver, starts = kernel.solver(settings), jax.vmap(kernel.start)(controls)
        width, tile_of = summary_width(len(kernel.free)), None if kernel.careful else Tile.of
        return run_tiled(solver, problem_at, starts, count, lanes, summarise, width, tile_of)

    return compiled(solve, "bulk")


@functools.lru_cache(maxsize=64)
def _measurer(kernel: Kernel, lanes: int) -> Callable[..., tuple[Array, Array]]:
    def measure(settings: Array, count: Array, controls: Array, *data: Any) -> tuple[Array, Array]:
        def one(row: Array) -> tuple[Array, Array]:
            return kernel.measure(*row_arguments(settings, controls, data, row))

        return map_tiled(one, len(controls), count, lanes)

    return compiled(measure, "bulk")
