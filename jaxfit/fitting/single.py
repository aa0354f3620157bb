"""Running one fit: in one compiled call, or from a sample and then a stream if it is large."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.drivers.loop import run
from jaxfit.fitting.estimate import estimate, restarted
from jaxfit.fitting.kernel import (
    NOISE,
    NORMS,
    STATUS,
    STEPS,
    Kernel,
    Pass,
    Vectors,
    spread_of,
    summarise,
)
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import Parameters
from jaxfit.fitting.starts import Task, from_any_start
from jaxfit.fitting.stream import BLOCK, Stream
from jaxfit.fitting.table import Table
from jaxfit.linalg import MOST_PAIRED_COLUMNS
from jaxfit.status import Status

_LARGEST_WHOLE = 1 << 16  # points; a larger pointwise fit is streamed
_SAMPLE = 1 << 13
_SEARCHED, _EXTREMES = 1 << 11, 32
# Standard errors are tiny at this size, and each further digit costs a pass over the data.
_STREAM_TOLERANCE = 1e-6
_ONE_ROW, _ONE = np.zeros(1, int), np.ones(())


class OneCurve(NamedTuple):
    """A model and its data. `roots`, and a pointwise model's `inputs`, broadcast to `y`."""

    curve: Curve
    inputs: list[np.ndarray]  # the variables, and then what the model captured
    y: np.ndarray
    roots: np.ndarray | None


def solve_one(one: OneCurve, parameters: Parameters, careful: Pass) -> np.ndarray:
    """The summary of one fit."""

    def tabulate(rows: np.ndarray) -> tuple[Table, np.ndarray]:
        return _table(one, parameters), np.ones(1, bool)

    def solve(rows: np.ndarray, start: np.ndarray) -> np.ndarray:
        started = parameters if start is parameters.start else parameters._replace(start=start)
        return _from_start(one, started, careful)[None]

    return from_any_start(Task(one.curve, parameters, 1, one.y.size, tabulate, solve), careful)[0]


def _table(one: OneCurve, parameters: Parameters) -> Table:
    """The data to search on: if they are large, a sample with the points that stand out most."""
    curve, inputs, y, roots = one
    if not curve.pointwise:
        data = inputs[: len(inputs) - len(curve.captured)], y, roots
        return Table(curve, parameters, jax.tree.map(lambda a: a.astype(float)[None], data))
    columns = [_flat(a, y.shape) for a in (*inputs, y, _ONE if roots is None else roots)]
    columns[-2:] = (np.broadcast_to(a, y.size) for a in columns[-2:])
    curve, whole, picks = curve._replace(captured=[]), None, np.flatnonzero(columns[-1])

    def table(columns: list[np.ndarray]) -> Table:
        *x, y, roots = (a.astype(float, copy=False)[None] for a in columns)
        return Table(curve, parameters, (x, y, roots), whole)

    if len(picks) > _SEARCHED:
        whole, level = table(columns), columns[-2][picks]
        extreme = np.argpartition(abs(level - level.mean()), -_EXTREMES)[-_EXTREMES:]
        spread = _stratified(len(picks), _SEARCHED - _EXTREMES)[0]
        picks = picks[np.union1d(extreme, spread)]
    spare = padded_length(len(picks)) - len(picks)
    return table([np.pad(a[picks], (0, spare)) if a.ndim else a for a in columns])


def _from_start(one: OneCurve, parameters: Parameters, careful: Pass) -> np.ndarray:
    curve, inputs, y, roots = one

    def solve(source: Any, start: Parameters, how: Pass) -> np.ndarray:
        return estimate(_OneFit(curve, parameters, source), start, _ONE_ROW, how)[0]

    if not curve.pointwise:
        x = [a.astype(float, copy=False) for a in inputs[: len(inputs) - len(curve.captured)]]
        whole = _InMemory(([*x, *curve.captured], y.astype(float, copy=False), roots))
        return solve(whole, parameters, careful)

    columns = [*inputs, y, _ONE if roots is None else roots]
    if y.ndim != 1 or y.size > _LARGEST_WHOLE:
        columns = [_flat(a, y.shape) for a in columns]
    if y.size <= _LARGEST_WHOLE or careful.loss in NORMS:
        return solve(_padded(columns, y.size), parameters, careful)

    # A sample finds the way, so that all the data need be read only about three times.
    picks = _stratified(y.size, _SAMPLE)
    samples = [_padded([a[pick] if a.ndim else a for a in columns], _SAMPLE) for pick in picks]
    stream, free = Stream(columns, y.size), len(parameters.free)
    careful = careful._replace(tolerance=_STREAM_TOLERANCE)
    rough = solve(samples[0], parameters, careful)
    if rough[STATUS] == Status.CONVERGED:
        near = restarted(parameters, _ONE_ROW, rough[None], 1)
        summary = solve(stream, near, careful._replace(damping=1e-12))
        summary[STEPS] += rough[STEPS]
        # The sample must not have changed which minimum is found. It did not if it saw
        # every feature that the start describes, and came as close as it claimed.
        at_start = Pass("l2", False, False, 0), _ONE_ROW, parameters.start
        first, second = (
            Vectors.of(_OneFit(curve, parameters, s).run(*at_start), free).norms for s in samples
        )
        guess, found = Vectors.of(rough, free), Vectors.of(summary, free)
        missed = abs(found.x - guess.x) > 8 * guess.unit_stderr * rough[NOISE] + 1e-9 * abs(found.x)
        missed |= np.isinf(guess.unit_stderr) > np.isinf(found.unit_stderr)
        if (
            summary[STATUS] == Status.CONVERGED
            and not missed.any()
            and np.all(abs(first - second) < 0.1 * first)
        ):
            return summary
    return solve(stream, parameters, careful)


class _OneFit:
    """`Fits` for one curve. Its numbers travel in one vector, as each array costs a transfer."""

    def __init__(self, curve: Curve, parameters: Parameters, source: "_InMemory | Stream") -> None:
        self.curve, self.parameters, self.source = curve, parameters, source

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._each(self.source.solve, how, starts)

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._each(lambda *call: spread_of(*self.source.measure(*call)), how, starts)

    def _each(self, work: Callable[..., Any], how: Pass, starts: np.ndarray) -> np.ndarray:
        kernel, bounds = Kernel.of(self.curve, self.parameters, how), self.parameters.bounds
        head = [*how.settings, *self.curve.scalars.tolist()]
        tail = [] if bounds is None else bounds.ravel().tolist()
        return np.array([work(kernel, np.array(head + start + tail)) for start in starts.tolist()])


class _InMemory:
    """Data that one call takes whole: `(inputs, y, roots)`, or a table with a row for each."""

    def __init__(self, data: Any, length: int | None = None) -> None:
        self.data, self.length = data, length

    def solve(self, kernel: Kernel, vector: np.ndarray) -> Array:
        return _solver(kernel, self.length)(vector, self.data)

    def measure(self, kernel: Kernel, vector: np.ndarray) -> tuple[Array, Array]:
        return _measurer(kernel)(vector, self.data)


def _flat(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(array, shape).reshape(-1) if array.size > 1 else array.reshape(())


def _stratified(count: int, size: int) -> np.ndarray:
    """Two samples of `size` indices below `count`, each with one from every equal stretch."""
    edges = np.linspace(0, count, size + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:], (2, size))


def _padded(columns: Sequence[np.ndarray], count: int) -> _InMemory:
    table = np.zeros((len(columns), padded_length(count)))
    for row, values in enumerate(columns):
        table[row, :count] = values
    return _InMemory(table, table.shape[1])


def _arguments(kernel: Kernel, vector: Array, data: Any) -> tuple[Any, ...]:
    if not isinstance(data, tuple):
        *inputs, y, roots = data
        data = inputs, y, roots
    return *kernel.split(vector), *data


@cached
def _solver(kernel: Kernel, length: int | None) -> Callable[..., Array]:
    def solve(vector: Array, data: Any) -> Array:
        settings, controls = kernel.split(vector)
        problem = kernel.residuals(*_arguments(kernel, vector, data))
        return summarise(problem, run(kernel.solver(settings), problem, kernel.start(controls)))

    if length is None:
        return compiled(solve)
    tiny = not kernel.careful and len(kernel.free) < MOST_PAIRED_COLUMNS and length <= 256
    return compiled(solve, "tiny" if tiny else "plain" if length < BLOCK else "bulk")


@cached
def _measurer(kernel: Kernel) -> Callable[..., tuple[Array, Array]]:
    return compiled(lambda vector, data: kernel.measure(*_arguments(kernel, vector, data)))
