"""Running many fits: chunks of rows on host threads, each a refilled tile in compiled code."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.compile import Work, cached, compiled, is_hot
from jaxfit.backend.devices import core_count, free_memory, on_cpu, put, worker_count
from jaxfit.drivers.tiles import map_tiled, run_tiled
from jaxfit.fitting.checks import Scores
from jaxfit.fitting.chunks import PerFit, at_row, for_each_row, map_chunks, power_of_two
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates, packed_columns
from jaxfit.fitting.execute.kernel import (
    Kernel,
    pack_controls,
    pack_settings,
    with_median,
)
from jaxfit.fitting.execute.split import packed_estimates, solver_of
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.resident import estimates_type
from jaxfit.solvers.residuals import Residuals, Tile
from jaxfit.status import Status

_TILE_POINTS = 1 << 13  # a tile's columns stay in the second-level cache
_CHUNK_POINTS = 1 << 18
_SLOW_CALL = 5e-4  # seconds
_GPU_ROWS = 1 << 17


class Tiling(NamedTuple):
    """The sizes for which a program is compiled. There are few, since each costs a compilation."""

    length: int  # points in a row
    lanes: int  # rows that step together
    capacity: int  # rows in a chunk
    work: Work


class Arguments(NamedTuple):
    """What a kernel's methods take, for a chunk of rows or for one."""

    settings: Any
    controls: Any
    points: Points


class RowExecutor(ABC):
    """An `Executor` for rows of `length` points, which are read a chunk at a time."""

    work: Work = "bulk"

    def __init__(self, problem: Problem, length: int) -> None:
        self.problem, self.length = problem, length

    @abstractmethod
    def read(self, rows: np.ndarray, capacity: int = 0) -> tuple[Points, np.ndarray]:
        """As for any `Executor`. Data on a device are padded there to `capacity` rows."""

    def samples(self) -> list[Executor]:
        return []

    def run(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        return self.solve_with(_solver, options, rows, starts)

    def measure(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), 3 + options.noise.residual_sum_count))
        finish = with_median if on_cpu() else np.asarray
        self.map(_measurer, options._replace(careful=False), rows, starts, out, finish)
        return out

    def solve_with(
        self, build: Callable[..., Any], options: SolveOptions, rows: np.ndarray, starts: Any
    ) -> Estimates:
        """`run`, with the program that `build(kernel, tiling)` gives."""
        found: Any = estimates_type().zeros(len(rows), len(self.problem.parameters.free))
        out, store = (found.packed, None) if on_cpu() else (found.buffer, found.store)
        if not (good := self.map(build, options, rows, starts, out, store=store)).all():
            found.blank(np.flatnonzero(~good))
            found.status[~good], found.steps[~good] = Status.BAD_DATA, np.nan
        return found

    def map(
        self,
        build: Callable[[Kernel, Tiling], Any],
        options: SolveOptions,
        rows: np.ndarray,
        starts: np.ndarray,
        out: np.ndarray,
        finish: Callable[..., np.ndarray] = np.asarray,
        store: Any = None,
    ) -> np.ndarray:
        """Fill `out` from a program of `Arguments`, with NaN for bad data. Say which were good."""
        problem, good = self.problem, np.ones(len(rows), bool)
        if not len(rows):
            return good
        kernel, tiling = Kernel.of(problem, options), self._tiling(len(rows), options.careful)
        settings = np.array(pack_settings(options, problem.curve), float)
        captured = put(problem.curve.captured)

        def arguments(part: slice) -> Arguments:
            points, good[part] = self.read(rows[part], tiling.capacity)
            controls = PerFit(pack_controls(problem, options, rows[part], starts[part]))
            return Arguments(settings, controls, points._replace(inputs=points.inputs + captured))

        program = build(kernel, tiling)
        size = _chunk_size(len(rows), tiling, options.careful, is_hot(program))
        map_chunks(program, arguments, out, tiling.capacity, size=size, finish=finish, store=store)
        if not store:
            out[np.flatnonzero(~good)] = np.nan
        return good

    def _tiling(self, fits: int, careful: bool) -> Tiling:
        length, free = self.length, len(self.problem.parameters.free)
        if not on_cpu():
            return self.wide_tiling(fits, (length * (free + 3) + 8 * free**2) * (1 + 3 * careful))
        lanes = min(4 if careful else 128, power_of_two(_TILE_POINTS / length))
        capacity = max(lanes, min(4096, power_of_two(_CHUNK_POINTS / length)))
        if (opaque := self.problem.curve.opaque) and opaque.seconds_per_call > _SLOW_CALL:
            lanes, capacity = min(lanes, 8), 16  # short chunks let progress show
        return Tiling(length, lanes, capacity, self.work)

    def wide_tiling(self, fits: int, values_each: int) -> Tiling:
        """For an accelerator, where all rows of a chunk step together, each with so many values."""
        # Every thread may have a chunk on the device.
        most = min(_GPU_ROWS, power_of_two(free_memory() / (16 * values_each * core_count())))
        capacity = min(most, 1 << max(9, -(-(fits // worker_count()).bit_length() // 3) * 3))
        return Tiling(self.length, capacity, capacity, self.work)


def _chunk_size(count: int, tiling: Tiling, careful: bool, hot: bool) -> int:
    """Equal chunks, in a whole number of rounds over the cores. The interpreter uses only one."""
    if not on_cpu():
        return min(tiling.capacity, math.ceil(count / worker_count()))
    workers = min(worker_count() if hot else 1, math.ceil(count / tiling.lanes))
    size = math.ceil(count / (workers * math.ceil(count / (workers * tiling.capacity))))
    return min(size, 16 * tiling.lanes) if careful else size  # or Ctrl-C could wait for minutes


def solve_chunk(kernel: Kernel, tiling: Tiling, count: Array, arguments: Arguments) -> Array:
    """The packed estimates of the first `count` rows, and their scores."""

    def problem_at(row: Array) -> Residuals:
        return kernel.residuals(*at_row(arguments, row))

    def scores_at(row: Array) -> Array:
        row = jnp.minimum(row, count - 1)
        settings, controls, points = at_row(arguments, row)
        return kernel.scores(settings, controls, points, packed[row])

    solver, lanes = solver_of(kernel, arguments.settings), tiling.lanes
    starts = jax.vmap(kernel.start)(arguments.controls.values)
    width = packed_columns(len(kernel.free))[Scores._fields[0]].start
    tile_of = None if kernel.careful else Tile.of
    packed = run_tiled(solver, problem_at, starts, count, lanes, packed_estimates, width, tile_of)
    if tiling.work == "brief":  # the search of one fit, which checks nothing
        return jnp.pad(packed, ((0, 0), (0, len(Scores._fields))))
    wanted = count * kernel.must_check(arguments.settings)
    return jnp.hstack([packed, map_tiled(scores_at, tiling.capacity, wanted, lanes)])


def compiled_by_column(solve: Callable[..., Array], kernel: Kernel, tiling: Tiling) -> Any:
    """Compile `solve`. An accelerator returns each field apart and by column, which is how it is
    stored: it transposes faster than its host.
    """

    def by_field(*arguments: Any) -> dict[str, Array]:
        columns = solve(*arguments).T
        return {name: columns[at] for name, at in packed_columns(len(kernel.free)).items()}

    return compiled(solve if kernel.cpu else by_field, tiling.work)


@cached
def _solver(kernel: Kernel, tiling: Tiling) -> Callable[..., Array]:
    def solve(count: Array, arguments: Arguments) -> Array:
        return solve_chunk(kernel, tiling, count, arguments)

    return compiled_by_column(solve, kernel, tiling)


@cached
def _measurer(kernel: Kernel, tiling: Tiling) -> Callable[..., Any]:
    def measure(row: Arguments) -> Any:
        measured = kernel.measure(*row)
        return measured if kernel.cpu else with_median(*measured)

    return compiled(for_each_row(measure, tiling.capacity, tiling.lanes), "bulk")
