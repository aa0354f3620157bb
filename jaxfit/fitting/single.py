"""Running one fit: in one compiled call if it is small, block by block if it is large."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.drivers.compile import compiled, on_cpu
from jaxfit.drivers.loop import run
from jaxfit.drivers.tiles import on_all_cores
from jaxfit.fitting.kernel import NORM, STATUS, STEPS, Kernel, Pass, Runner, Vectors, summarise
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import Parameters
from jaxfit.fitting.passes import settle
from jaxfit.linalg import MOST_PAIRED_COLUMNS, Gram, Linearisation, Triangle
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status

_LARGEST_WHOLE = 1 << 16  # points; a larger pointwise fit is streamed
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 22  # the most points in one call
_BLOCK = 1 << 12  # points whose columns stay in cache
_SAMPLE = 1 << 13
# Standard errors are tiny at this size, and each further digit costs a pass over the data.
_STREAM_TOLERANCE = 1e-6
_ONE_ROW, _ONE = np.zeros(1, int), np.ones(())

# Runs a kernel, given the vector of its settings and scalars, then its controls.
Attempt = Callable[[Kernel, np.ndarray], Any]


def solve_one(
    curve: Curve,
    parameters: Parameters,
    inputs: list[np.ndarray],
    y: np.ndarray,
    roots: np.ndarray | None,
    careful: Pass,
) -> np.ndarray:
    """The summary of one fit. `roots`, and a pointwise model's `inputs`, broadcast to `y`."""

    def settled(
        attempt: Attempt, parameters: Parameters = parameters, **changes: Any
    ) -> np.ndarray:
        return settle(
            _runner(curve, parameters, attempt),
            parameters,
            _ONE_ROW,
            careful._replace(**changes) if changes else careful,
        )[0]

    if not curve.pointwise:
        x = [a.astype(float, copy=False) for a in inputs[: len(inputs) - len(curve.captured)]]
        data = [*x, *curve.captured], y.astype(float, copy=False), roots
        return settled(lambda kernel, vector: _whole_program(kernel)(vector, *data))

    columns = [*inputs, y, _ONE if roots is None else roots]
    if y.ndim != 1 or y.size > _LARGEST_WHOLE:
        columns = [
            np.broadcast_to(a, y.shape).reshape(-1) if a.size > 1 else a.reshape(())
            for a in columns
        ]
    if y.size <= _LARGEST_WHOLE:
        return settled(_padded(columns, y.size))

    # A sample finds the way, so that all the data need be read only about three times.
    edges = np.linspace(0, y.size, _SAMPLE + 1).astype(int)
    picked = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    careful = careful._replace(tolerance=_STREAM_TOLERANCE)
    rough = settled(_padded([a[picked] if a.ndim else a for a in columns], _SAMPLE))
    streamed = _Stream(columns, y.size)
    if rough[STATUS] == Status.CONVERGED:
        guess, start = Vectors.of(rough, len(parameters.free)), parameters.start.copy()
        start[0, parameters.free] = guess.x
        summary = settled(streamed, parameters._replace(start=start), damping=1e-12)
        found = Vectors.of(summary, len(parameters.free))
        # Trust the sample only if it missed no feature, and so came as close as it claimed.
        reach = 8 * guess.unit_stderr * max(rough[NORM], 1e-9 * streamed.magnitude) / _SAMPLE**0.5
        agrees = ~(abs(found.x - guess.x) > reach) & (
            np.isinf(found.unit_stderr) >= np.isinf(reach)
        )
        if summary[STATUS] == Status.CONVERGED and agrees.all():
            return summary + np.where(np.arange(summary.size) == STEPS, rough[STEPS], 0)
    return settled(streamed)


def _runner(curve: Curve, parameters: Parameters, attempt: Attempt) -> Runner:
    bounded = parameters.bounds is not None
    scalars = curve.scalars.tolist()
    limits = [] if parameters.bounds is None else parameters.bounds.ravel().tolist()

    def run_pass(how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        kernel = Kernel(curve.program, len(parameters.names), parameters.free, bounded, *how[:2])
        vectors = [np.array([*how[2:], *scalars, *start, *limits]) for start in starts.tolist()]
        return np.array([attempt(kernel, vector) for vector in vectors])

    return run_pass


def _split(kernel: Kernel, vector: Array) -> tuple[Array, Array]:
    """The settings and scalars, and the controls."""
    controls = kernel.size * (3 if kernel.bounded else 1)
    return vector[:-controls], vector[-controls:]


def _solve(
    kernel: Kernel, vector: Array, inputs: Sequence[Array], y: Array, roots: Array | None
) -> Array:
    settings, controls = _split(kernel, vector)
    problem = kernel.residuals(settings, controls, inputs, y, roots)
    return summarise(problem, run(kernel.solver(settings), problem, kernel.start(controls)))


@functools.lru_cache(maxsize=64)
def _whole_program(kernel: Kernel) -> Callable[..., Array]:
    return compiled(functools.partial(_solve, kernel))


@functools.lru_cache(maxsize=64)
def _padded_program(kernel: Kernel, length: int) -> Callable[..., Array]:
    def solve(vector: Array, table: Array) -> Array:
        *inputs, y, roots = table
        return _solve(kernel, vector, inputs, y, roots)

    if length >= _BLOCK:
        return compiled(solve, "bulk")
    tiny = not kernel.careful and len(kernel.free) < MOST_PAIRED_COLUMNS and length <= 256
    return compiled(solve, "tiny" if tiny else "plain")


def _padded(columns: Sequence[np.ndarray], count: int) -> Attempt:
    """Pad with weightless points to one of a few lengths, so that a new length rarely compiles."""
    bits = max(6, (count - 1).bit_length())
    table = np.zeros((len(columns), 1 << (bits + bits % 2 if bits < 10 else bits)))
    for row, values in enumerate(columns):
        table[row, :count] = values
    return lambda kernel, vector: _padded_program(kernel, table.shape[1])(vector, table)


class _Stream:
    """The same `step`, looped on the host, with [J r] reduced in blocks on all cores."""

    def __init__(self, columns: Sequence[np.ndarray], count: int) -> None:
        size = min(_CPU_CHUNK if on_cpu() else _GPU_CHUNK, 1 << (count.bit_length() - 1))
        self.chunks: list[Any] = []
        for first in range(0, count, size):
            # The last chunk reaches back to full length, and skips what was already counted.
            begin = min(first, count - size)
            self.chunks.append(
                (first - begin, [a[begin : begin + size] if a.ndim else a for a in columns])
            )
        if not on_cpu():
            self.chunks = jax.device_put(self.chunks)
        *_, y, roots = (a[:: count // _SAMPLE] if a.ndim else a for a in columns)
        self.count = count if not columns[-1].ndim else np.count_nonzero(columns[-1])
        self.magnitude = np.abs(np.where(roots > 0, y, 0) * roots).mean() * count**0.5

    def __call__(self, kernel: Kernel, vector: np.ndarray) -> Array:
        begin, reduce, advance = _stream_programs(kernel)

        def square(trial: np.ndarray, chunk: Any) -> np.ndarray:
            return np.asarray(reduce(vector, trial, *chunk))

        state = begin(vector)
        while True:
            work = functools.partial(square, np.asarray(state.trial))
            squares = on_all_cores(work, self.chunks)
            # Zero squares change neither a sum nor a QR, and spare a compilation for each size.
            spare = (1 << max(6, (len(squares) - 1).bit_length())) - len(squares)
            stacked = np.pad(squares, ((0, spare), (0, 0), (0, 0)))
            state, summary = advance(vector, state, stacked, self.count, self.magnitude)
            if np.asarray(summary)[STATUS] != Status.RUNNING:
                return summary


@dataclass(frozen=True, kw_only=True)
class _Evaluated(Residuals):
    """A problem whose one evaluation in this step has been made already."""

    linearisation: Linearisation

    def linearise(self, x: Array, careful: bool) -> Linearisation:
        return self.linearisation

    def curvature(self, x: Array, velocity: Array, norms: Array) -> Array:
        return jnp.zeros_like(x)  # not worth a second pass: the sample has had the benefit


@functools.lru_cache(maxsize=64)
def _stream_programs(kernel: Kernel) -> tuple[Callable[..., Any], ...]:
    form = Triangle if kernel.careful else Gram

    def begin(vector: Array) -> Any:
        settings, controls = _split(kernel, vector)
        return kernel.solver(settings).init(Residuals(jnp.asarray, 0), kernel.start(controls))

    def reduce(vector: Array, x: Array, skip: Array, columns: list[Array]) -> Array:
        size = columns[-2].size
        block = _BLOCK if on_cpu() else size

        def square(first: Array) -> Array:
            *inputs, y, roots = (
                (lax.dynamic_slice(a, (first,), (block,)) if a.ndim else a).astype(x.dtype)
                for a in columns
            )
            roots = jnp.where(first + jnp.arange(block) >= skip, roots, 0)
            return form.compress(
                kernel.residuals(*_split(kernel, vector), inputs, y, roots).columns(x)
            )

        return form.merge(lax.map(square, jnp.arange(0, size, block)))

    def advance(vector: Array, state: Any, squares: Array, count: Array, magnitude: Array) -> Any:
        settings, controls = _split(kernel, vector)
        evaluated = form.scale(form.merge(squares))
        problem = _Evaluated(
            jnp.asarray, count, kernel.bounds(controls), magnitude, linearisation=evaluated
        )
        state = kernel.solver(settings).step(problem, state)
        return state, summarise(problem, state)

    return compiled(begin), compiled(reduce, "bulk"), compiled(advance)
