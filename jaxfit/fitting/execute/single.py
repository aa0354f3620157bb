"""Running one fit in one compiled call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.tracing.jaxprs import equations
from jaxfit.backend.tracing.primitives import INLINE
from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.drivers.loop import run
from jaxfit.fitting.chunks import PerFit
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.kernel import (
    Kernel,
    pack_controls,
    pack_settings,
    with_median,
)
from jaxfit.fitting.execute.split import packed_estimates, solver_of
from jaxfit.fitting.model import Shape
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.linalg import MOST_PAIRED_COLUMNS

BLOCK = 1 << 12  # points whose columns stay in cache
# Up to these sizes, one kernel is quicker than many: in points, and in the values of all arrays.
_SMALL_POINTWISE, _SMALL_IN_ALL = 256, 1 << 13
_SMALL_CONVOLVED = 256  # values of an array: XLA writes out the products of such a convolution
_ONE = np.ones(())


class _Form(NamedTuple):
    """How a fit's inputs, y and weights reach its program."""

    length: int | None  # to which they are padded, if the model is pointwise
    small: bool
    # Their shapes, if they travel with the settings as one array, since each costs a transfer.
    joined: tuple[Shape | None, ...] = ()

    def unpacked(self, vector: Array, columns: Any = None) -> tuple[Array, Points]:
        """The vector of settings and controls, and the points, from a program's arguments."""
        if self.joined:
            sizes = [0 if shape is None else math.prod(shape) for shape in self.joined]
            *parts, vector = lax.split(vector, [*sizes, len(vector) - sum(sizes)])
            pairs = zip(parts, self.joined, strict=True)
            columns = [None if shape is None else part.reshape(shape) for part, shape in pairs]
        return vector, as_points(columns)


class SingleExecutor:
    """The `Executor` of one fit, whose `points` have been checked.

    A pointwise model's arrays are padded to one of a few lengths, and travel as one table.
    """

    sorts = True

    def __init__(self, problem: Problem, points: Points) -> None:
        if (
            problem.curve.any_length
            and points.y.ndim == 1
            and self.sorts
            and problem.data.noise.pointwise
        ):
            points = points.in_order()
        self.problem, self.points = problem, points
        _, y, sqrt_weights = points
        if sqrt_weights is not None and y.ndim != 1:
            sqrt_weights = np.broadcast_to(sqrt_weights, y.shape).ravel()
        count, constant = problem.data.likelihood_terms(y.reshape(-1), sqrt_weights)
        self.terms = int(count), constant  # NumPy's integers would slow each later test of the fit
        self._prepare()

    def run(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        found = Estimates.zeros(len(rows), len(self.problem.parameters.free))
        kernel, packed = Kernel.of(self.problem, options), found.packed
        for i, vector in enumerate(self._vectors(options, rows, starts)):
            packed[i] = self._solve(kernel, vector)
        return found

    def measure(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        kernel, vectors = Kernel.of(self.problem, options), self._vectors(options, rows, starts)
        return np.array([with_median(*self._measure(kernel, vector)) for vector in vectors])

    def read(self, rows: np.ndarray) -> tuple[Points, np.ndarray]:
        return self.points._replace(y=PerFit(self.points.y[None])), np.ones(1, bool)

    def samples(self) -> list[Executor]:
        return []

    def likelihood_terms(self) -> tuple[Any, Any]:
        return self.terms

    def _vectors(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> list[Any]:
        settings = pack_settings(options, self.problem.curve)
        controls = pack_controls(self.problem, options, rows, starts)
        return [np.array(settings + each) for each in controls.tolist()]

    def _columns(self) -> list[np.ndarray]:
        """A pointwise fit's inputs, y and weights, each flat or a scalar."""
        inputs, y, sqrt_weights = self.points
        columns = [
            *inputs,
            *self.problem.curve.captured,
            y,
            _ONE if sqrt_weights is None else sqrt_weights,
        ]
        return columns if y.ndim == 1 and y.size <= BLOCK else [flat(a, y.shape) for a in columns]

    def _prepare(self) -> None:
        (inputs, y, sqrt_weights), curve = self.points, self.problem.curve
        self.data: Any
        if curve.pointwise:
            self.data = _table(self._columns(), y.size)
            count, length = self.data.shape
            if length <= _SMALL_POINTWISE:
                self.data, self.form = self.data.ravel(), _Form(length, True, ((length,),) * count)
            else:
                self.form = _Form(length, False)
            return
        *inputs, y = (array.astype(float, copy=False) for array in (*inputs, y))
        self.data = [*inputs, *curve.captured, y, sqrt_weights]
        self.form = _Form(None, small=sum(a.size for a in self.data[:-1]) <= _SMALL_IN_ALL)
        if self.form.small and all(array.dtype == float for array in curve.captured):
            self.form = _Form(None, True, tuple([a if a is None else a.shape for a in self.data]))
            self.data = np.concatenate([a for a in self.data if a is not None], None)

    def _solve(self, kernel: Kernel, vector: np.ndarray) -> Any:
        return self._call(_solver(kernel, self.form), vector)

    def _measure(self, kernel: Kernel, vector: np.ndarray) -> tuple[Any, Any]:
        both = np.asarray(self._call(_measurer(kernel, self.form), vector))
        edge = len(both) - 2 - kernel.noise.residual_sum_count
        return both[:edge], both[edge:]

    def _call(self, program: Callable[..., Array], vector: np.ndarray) -> Any:
        given = [np.concatenate([self.data, vector])] if self.form.joined else [vector, self.data]
        if opaque := self.problem.curve.opaque:
            return opaque.run(program, *given)
        return program(*given)


def flat(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` at every point of this shape, on one axis, unless it is one number."""
    return np.broadcast_to(array, shape).reshape(-1) if array.size > 1 else array.reshape(())


def as_points(columns: Any) -> Points:
    """The inverse of `SingleExecutor._columns`."""
    *inputs, y, sqrt_weights = columns
    return Points(inputs, y, sqrt_weights)


def _table(columns: Sequence[np.ndarray], count: int) -> np.ndarray:
    table = np.zeros((len(columns), padded_length(count)))
    for row, values in enumerate(columns):
        table[row, :count] = values
    return table


@cached
def _solver(kernel: Kernel, form: _Form) -> Callable[..., Array]:
    def solve(*arguments: Any) -> Array:
        vector, points = form.unpacked(*arguments)
        settings, controls = kernel.split(vector)
        problem = kernel.residuals(settings, controls, points)
        state = run(solver_of(kernel, settings), problem, kernel.start(controls))
        packed = packed_estimates(problem, state)
        return jnp.concatenate([packed, kernel.scores(settings, controls, points, packed)])

    if _suits_one_kernel(kernel, form):
        return compiled(solve, "tiny")
    return compiled(solve, "bulk" if form.length and form.length >= BLOCK else "plain")


@cached
def _measurer(kernel: Kernel, form: _Form) -> Callable[..., Array]:
    def measure(*arguments: Any) -> Array:
        vector, points = form.unpacked(*arguments)
        return jnp.concatenate(kernel.measure(*kernel.split(vector), points))

    return compiled(measure, "tiny" if _suits_one_kernel(kernel, form) else "plain")


def _suits_one_kernel(kernel: Kernel, form: _Form) -> bool:
    """Whether the fit is small, and nothing would call a library, which such a kernel cannot do."""
    if not form.small or kernel.careful or len(kernel.free) >= MOST_PAIRED_COLUMNS:
        return False
    names = {equation.primitive.name for equation in equations(kernel.program.instructions)}
    if form.joined and all(math.prod(shape or ()) <= _SMALL_CONVOLVED for shape in form.joined):
        names.discard("conv_general_dilated")
    return names <= INLINE
