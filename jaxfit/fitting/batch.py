"""Running many fits: chunks of rows on host threads, each a refilled tile in compiled code."""

import copy
import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.backend.compile import Work, cached, compiled, jit
from jaxfit.backend.devices import (
    core_count,
    fetched,
    free_memory,
    on_all_cores,
    on_cpu,
    worker_count,
)
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.tracing.reuse import shared_length
from jaxfit.drivers.tiles import map_tiled, run_tiled
from jaxfit.fitting.data import Column, Observations, filled, raise_fault
from jaxfit.fitting.kernel import (
    FLOAT32_DOUBT,
    NOISE,
    STATUS,
    Kernel,
    Pass,
    Spread,
    Vectors,
    spread_of,
    summarise,
    summary_width,
)
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.losses import ROBUST
from jaxfit.solvers.residuals import Residuals, Tile
from jaxfit.status import Status

_TILE_POINTS = 1 << 13  # a tile's columns stay in the second-level cache
_CHUNK_POINTS = 1 << 18
_MOST_PADDING = 1 << 22  # points, which take a small part of the time of a compilation
_GPU_ROWS = 1 << 17
_FLOAT32_TOLERANCE, _MOST_EXCESS_SCATTER = 1e-3, 2


class Rows(ABC):
    """`Fits` for rows of `length` points, which are read a chunk at a time."""

    def __init__(self, curve: Curve, parameters: Parameters, length: int) -> None:
        self.curve, self.parameters, self.length = curve, parameters, length
        self.work: Work = "bulk"
        self.short: Curve | None = None  # the model in float32, if that is to take the steps

    @abstractmethod
    def read(self, rows: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
        """`(x, y, roots)`, each with `capacity` rows or one for all, and which rows are valid."""

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        blank = np.full(summary_width(len(self.parameters.free)), np.nan)
        blank[STATUS] = Status.BAD_DATA
        return self.map(_solver, np.asarray, blank, how, rows, starts)

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        blank = np.full(len(Spread._fields), np.nan)
        return self.map(_measurer, spread_of, blank, how, rows, starts)

    def map(
        self,
        make: Callable[..., Any],
        finish: Callable[..., np.ndarray],
        blank: np.ndarray,
        how: Pass,
        rows: np.ndarray,
        starts: np.ndarray,
    ) -> np.ndarray:
        """Run a program on each chunk, and `finish` its arrays. A bad row's answer is `blank`."""
        out = np.empty((len(rows), len(blank)), order="F")  # results are read a column at a time
        if not len(rows):
            return out
        kernel, bounds = Kernel.of(self.curve, self.parameters, how), self.parameters.bounds
        kernel = kernel._replace(work=self.work)
        slow = how.careful and make is _solver
        lanes, capacity = _sizes(self.length, len(kernel.free), len(rows), slow)
        settings = np.concatenate([how.settings, self.curve.scalars])
        program, captured = make(kernel, lanes, self.length), [jax.device_put(self.curve.captured)]
        if self.short:
            program = _solver(kernel, lanes, self.length, self.short.program)
            captured += jax.device_put((self.short.scalars, self.short.captured))

        def run_chunk(places: slice) -> None:
            chosen = rows[places]
            data, good = self.read(chosen, capacity)
            parts = [take(starts, places)]
            if bounds is not None:
                parts.append(take(bounds, chosen).reshape(-1, 2 * kernel.size))
            controls = np.hstack([np.broadcast_to(a, (len(chosen), a.shape[1])) for a in parts])
            answer = program(settings, len(chosen), padded(controls, capacity), data, *captured)
            arrays = [fetched(array) for array in jax.tree.leaves(answer)]
            if make is _solver and not kernel.cpu:
                arrays = [arrays[0].T]
            out[places] = finish(*(array[: len(chosen)] for array in arrays))
            out[places][~good] = blank

        # Equal chunks, in a whole number of rounds over the cores. A full one needs no padding.
        workers = min(worker_count(), math.ceil(len(rows) / min(4 * lanes, capacity)))
        size = math.ceil(len(rows) / (workers * math.ceil(len(rows) / (workers * capacity))))
        size = min(size, 16 * lanes) if slow else size  # or Ctrl-C could leave minutes to run
        size = size if kernel.cpu else capacity
        on_all_cores(run_chunk, (slice(i, i + size) for i in range(0, len(rows), size)))
        return out


class Batch(Rows):
    """Columns from `as_rows`. Each chunk is checked and converted as it is run.

    Attributes:
        points, constants: For each fit that has been run, its `likelihood_terms`.
    """

    def __init__(self, curve: Curve, parameters: Parameters, observed: Observations) -> None:
        count, length = observed.y.values.shape
        sources = [source.values for source in (observed.y, *observed.x, observed.spread) if source]
        self.on_device = namespace(*sources) is not np
        if curve.any_length and not self.on_device:
            length = shared_length(curve.program, length, _MOST_PADDING / max(count, 1))
        super().__init__(curve, parameters, length)
        self.observed = observed
        self.points, self.constants = np.full((2, count), np.nan)

    @functools.cached_property
    def _shares_weights(self) -> bool:
        y, x, spread, omit, _ = self.observed
        per_fit = [c for c in (y, *x, spread) if c and len(c.values) > 1]
        return not any(omit or c.mask is not None or c is spread for c in per_fit)

    def read(self, rows: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
        """A fault in shared data raises."""
        (y, x, spread, _, _), count = self.observed, len(rows)
        xp = jnp if self.on_device else np
        if self.on_device:  # checked on the device, where each new shape would be compiled
            rows = np.pad(rows, (0, capacity - count), "edge")
        good = np.ones(len(rows), bool)
        if self.parameters.invalid is not None:
            good &= ~self.parameters.invalid[rows]
        index: Any = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        shared = {c.name for c in (*x, spread) if c and len(c.values) == 1}

        def part(source: Column) -> Column:
            mask = None if source.mask is None else take(source.mask, index)
            if isinstance(source.values, Array):
                return Column(source.name, _gathered(source.values, rows))
            values = take(source.values, index)
            if self.on_device:  # JAX takes no foreign byte order
                values = values.astype(float, copy=False)
            return Column(source.name, values, mask)

        def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
            if source.name in shared:
                raise_fault(source, np.asarray(bad.any(0)), what, remedy)
            good[:] &= ~np.asarray(bad.any(1))

        y, x, length = part(y), [part(source) for source in x], y.values.shape[1]
        per_point = [source for source in x if source.values.shape[1:] in ((), (1,), (length,))]
        chunk = self.observed._replace(y=y, x=per_point, spread=spread and part(spread))
        roots = chunk.root_weights(on_fault)
        if np.isnan(self.points[index]).any():
            self.points[index], self.constants[index] = chunk.likelihood_terms(y.values, roots)
        good &= self.points[index] >= len(self.parameters.free)

        def widened(a: np.ndarray) -> np.ndarray:
            if self.length == length or a.shape[1:] != (length,):
                return a
            return np.hstack([a, np.zeros((len(a), self.length - length), a.dtype)])

        dtype = np.float32 if self.short else np.float64
        if not self._shares_weights:  # one program for every chunk, with or without gaps
            roots = xp.broadcast_to(1.0 if roots is None else roots, y.values.shape)
            roots = padded(widened(roots), capacity, dtype)
        elif self.length > length:
            roots = np.broadcast_to(1.0 if roots is None else roots, (1, length))
            roots = padded(widened(roots), 1, dtype)
        elif roots is not None:  # a bare 1 comes from a bad row, and is worth no second program
            roots = padded(np.asarray(roots), 1, dtype) if roots.ndim else None
        inputs = [padded(widened(filled(c)), 1 if c.name in shared else capacity) for c in x]
        return (inputs, padded(widened(y.values), capacity, dtype), roots), good[:count]


class Float32Batch(Batch):
    """Runs the fast setting in float32, and again in float64 wherever that does not succeed."""

    def __init__(
        self, curve: Curve, parameters: Parameters, observed: Observations, short: Curve
    ) -> None:
        super().__init__(curve, parameters, observed)
        self.rough = copy.copy(self)
        self.rough.short = short

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        # Outliers hide a robust fit's noise from the tests of float32.
        if how.careful or not how.max_steps or how.loss in ROBUST:
            return super().run(how, rows, starts)
        loose = how._replace(tolerance=max(how.tolerance, _FLOAT32_TOLERANCE))
        summary = Batch.run(self.rough, loose, rows, starts)
        found, noise = Vectors.of(summary, len(self.parameters.free)), summary[:, NOISE]
        # The tests measured against the scatter, but these errors come from a stated noise.
        stated = self.observed.counts or getattr(self.observed.spread, "name", "") == "sigma"
        doubtful = noise > (_MOST_EXCESS_SCATTER if stated else np.inf)
        if (bounds := self.parameters.bounds) is not None:  # which float32 has rounded
            for bound in take(bounds, rows)[..., self.parameters.free].swapaxes(0, 1):
                with np.errstate(all="ignore"):
                    on_it = found.x == bound.astype(np.float32)
                    moved = np.where(on_it, abs(found.x - bound) * found.norms, 0).sum(1)
                doubtful |= moved > FLOAT32_DOUBT * noise
                np.copyto(found.x, bound, where=on_it)
        doubtful |= summary[:, STATUS] != Status.CONVERGED
        again = np.flatnonzero(doubtful & (summary[:, STATUS] != Status.BAD_DATA))
        summary[again] = super().run(how, rows[again], take(starts, again))
        return summary


def _sizes(points: int, free: int, fits: int, careful: bool) -> tuple[int, int]:
    """The lanes of a tile and the rows of a chunk. Few values, since each pair is compiled."""
    if not on_cpu():
        # Every thread may have a chunk on the device.
        each = 16 * (points * (free + 3) + 8 * free**2) * core_count() * (1 + 3 * careful)
        most = min(_GPU_ROWS, power_of_two(free_memory() / each))
        capacity = min(most, 1 << max(8, -(-(fits // worker_count()).bit_length() // 3) * 3))
        return capacity, capacity
    lanes = min(128, power_of_two(_TILE_POINTS / points))
    lanes = min(lanes, 4) if careful else lanes
    return lanes, max(lanes, min(4096, power_of_two(_CHUNK_POINTS / points)))


def power_of_two(value: float) -> int:
    return 1 << max(0, round(math.log2(value)))


@np.errstate(over="ignore")
def padded(array: np.ndarray, rows: int, dtype: Any = np.float64) -> np.ndarray:
    """`array` followed by junk, aligned so that JAX on a CPU need not copy it again."""
    if len(array) == rows and (isinstance(array, Array) or not on_cpu()):
        return array.astype(dtype, copy=False)
    size = rows * math.prod(array.shape[1:])
    raw = np.empty(size + 16, dtype)
    first = -raw.ctypes.data % 64 // raw.itemsize
    padded = raw[first : first + size].reshape(rows, *array.shape[1:])
    padded[: len(array)] = array
    return padded


def _gathered(array: Array, rows: np.ndarray) -> Array:
    """Rows of an array on a device, moved to another only if one has been chosen."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.device_put(_take(array, rows), chosen if isinstance(chosen, jax.Device) else None)


_take = jit()(operator.getitem)


def at_row(arrays: Any, row: Array) -> Any:
    """One fit's part of arrays that each have a row for every fit, or one for all."""
    return jax.tree.map(lambda a: a[0] if len(a) == 1 else a[row], arrays)


def row_arguments(settings: Array, controls: Array, arrays: Any, row: Array) -> Any:
    """The arguments of a kernel's methods for one fit."""
    data, captured = arrays
    inputs, y, roots = at_row(data, row)
    return settings, controls[row], [*inputs, *captured], y, roots


# `length` is in the keys so that the caches also bound the shapes for which code is kept.
@cached
def _solver(
    kernel: Kernel, lanes: int, length: int, short: Program | None = None
) -> Callable[..., Array]:
    def solve(*given: Any) -> Array:
        found = _checked(short, kernel, lanes, *given) if short else _solved(kernel, lanes, *given)
        return found if kernel.cpu else found.T  # an accelerator transposes faster than its host

    return compiled(solve, kernel.work)


def _solved(
    kernel: Kernel, lanes: int, settings: Array, count: Array, controls: Array, *data: Any
) -> Array:
    def problem_at(row: Array) -> Residuals:
        return kernel.residuals(*row_arguments(settings, controls, data, row))

    solver, starts = kernel.solver(settings), jax.vmap(kernel.start)(controls)
    width, tile_of = summary_width(len(kernel.free)), None if kernel.careful else Tile.of
    return run_tiled(solver, problem_at, starts, count, lanes, summarise, width, tile_of)


def _checked(short: Program, kernel: Kernel, lanes: int, *given: Any) -> Array:
    """Solve in float32, and pass only the rows whose residuals are the same in float64."""
    settings, count, controls, data, captured, scalars, arrays = given
    rough, narrow = kernel._replace(program=short), (jnp.append(settings[:3], scalars), controls)
    settings32, controls32, data32 = jax.tree.map(lambda a: a.astype(np.float32), (*narrow, data))
    found = _solved(rough, lanes, settings32, count, controls32, data32, arrays)

    def error(row: Array) -> Array:
        x = Vectors.of(found[row], len(kernel.free)).x
        _, start, inputs, y, roots = row_arguments(settings, controls, (data, captured), row)
        exact = kernel.residuals(settings, start, inputs, y.astype(float), roots)
        values = exact.function(x.astype(float))
        seen = rough.residuals(
            *row_arguments(settings32, controls32, (data32, arrays), row)
        ).function(x)
        return jnp.linalg.norm(
            (values - seen) * (exact.loss(values).sqrt_weight if exact.loss else 1)
        )

    limit, status = FLOAT32_DOUBT * found[:, NOISE], found[:, STATUS]
    sound = (map_tiled(error, len(found), count, lanes) < limit) & jnp.isfinite(limit)
    return found.at[:, STATUS].set(jnp.where(sound, status, Status.ILL_CONDITIONED))


@cached
def _measurer(kernel: Kernel, lanes: int, length: int) -> Callable[..., tuple[Array, Array]]:
    def measure(settings: Array, count: Array, controls: Array, *data: Any) -> tuple[Array, Array]:
        def one(row: Array) -> tuple[Array, Array]:
            return kernel.measure(*row_arguments(settings, controls, data, row))

        return map_tiled(one, len(controls), count, lanes)

    return compiled(measure, "bulk")
