"""A traced model, and its values and slopes at the parameters of any number of fits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.compile import cached, compiled, jit
from jaxfit.backend.devices import on_cpu
from jaxfit.backend.tracing.opaque import Opaque
from jaxfit.backend.tracing.pointwise import pointwise
from jaxfit.backend.tracing.program import Program, Traced, trace
from jaxfit.backend.tracing.reuse import padded_length, recall
from jaxfit.fitting.chunks import (
    PerFit,
    at_rows,
    for_each_row,
    map_chunks,
    power_of_two,
    with_fit_axis,
)
from jaxfit.solvers.residuals import Residuals

Shape = tuple[int, ...]

_CHUNK_VALUES, _TILE_POINTS = 1 << 18, 1 << 12


class Curve(NamedTuple):
    """A model traced for one shape of x: `program(scalars, [*parameters, *x, *captured])`."""

    program: Program
    pointwise: bool  # each output reads only its own point of x, so the data may be padded or cut
    scalars: np.ndarray  # the numbers in the model
    captured: list[np.ndarray]  # copies of the arrays that it read
    shape: Shape  # of the output
    functions: tuple[Any, ...] = ()  # the user's functions in it, frozen when it was traced
    needs_check: bool = False  # whether the trace could differ from a plain call
    opaque: Opaque | None = None  # the function that the program calls, if it is not a trace
    complex: bool = False  # whether the first axis of the output is its real and imaginary parts
    source: Curve | None = None  # the user's curve, if this has priors after it

    @classmethod
    def of(cls, traced: Traced, shapes: Sequence[Shape]) -> Self:
        """From a trace whose array arguments have these shapes."""
        shape, captured = traced.outputs[0].shape, [np.asarray(array) for array in traced.arrays]
        lined_up = all(broadcasts(s, shape) for s in [*shapes, *map(np.shape, captured)])
        real = not any(array.dtype.kind == "c" for array in captured)
        simple = pointwise(traced.program) if lined_up and real else None
        return cls(simple or traced.program, bool(simple), traced.scalars, captured, shape)

    @property
    def any_length(self) -> bool:
        """Whether the program serves x of other lengths too."""
        return self.pointwise and all(array.size == 1 for array in self.captured)

    @property
    def precision(self) -> float:
        """The relative error of its values, if that may be more than rounding."""
        return self.opaque.noise.overall if self.opaque else 0.0

    @property
    def codes(self) -> tuple[Any, ...]:
        """What tells apart the user's functions in it, whatever values they read."""
        functions = [leaf.function for leaf in self.functions]
        return tuple([getattr(f, "__code__", None) or type(f).__name__ for f in functions])

    def equals(self, other: Curve) -> bool:
        """Whether the two are known to be the same function."""
        mine, theirs = [self.scalars, *self.captured], [other.scalars, *other.captured]
        return self is other or (
            self.program == other.program
            and all(a.tobytes() == b.tobytes() for a, b in zip(mine, theirs, strict=True))
        )

    def wrapped(
        self, wrapper: Callable[..., Array], size: int, shapes: Sequence[Shape], dtype: Any = float
    ) -> Curve:
        """The curve `wrapper(model, parameters, x)`, of `size` parameters and x of these `shapes`.

        `model(parameters, x)` is this curve. `wrapper` must be pure and hashable, since its trace
        is kept.
        """

        def function(values: Any, x: Any, captured: Any) -> Array:
            def model(values: Any, x: Any) -> Array:
                arrays = [*x, *captured]
                if self.pointwise:  # such a program has dropped its own broadcasts
                    arrays = [jnp.broadcast_to(a, self.shape) if a.ndim else a for a in arrays]
                output = self.program(self.scalars, [*values, *arrays])[0]
                return jnp.broadcast_to(output, self.shape)

            return wrapper(model, values, x)

        def make() -> Curve:
            values, x = ([jax.ShapeDtypeStruct(s, dtype) for s in a] for a in ([()] * size, shapes))
            return Curve.of(trace(function, values, x, self.captured), [*shapes, *own])

        own = [array.shape for array in self.captured]
        key = self.program, self.scalars.tobytes(), self.shape, (*own,), size, (*shapes,), dtype
        new = recall((wrapper,), key, make)
        return self._replace(
            program=new.program,
            pointwise=new.pointwise,
            scalars=new.scalars,
            captured=[*self.captured, *new.captured],
            shape=new.shape,
        )

    def evaluate(self, values: np.ndarray, x: Sequence[Any]) -> np.ndarray:
        """Shape (fits, points), for each row of `values`. A variable is shared or `PerFit`."""
        return self._columns(values, x, slopes=False)[:, 0]

    def linearise(self, values: np.ndarray, x: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """`evaluate`, and its derivatives in the shape (fits, parameters, points)."""
        columns = self._columns(values, x, slopes=True)
        return columns[:, -1], columns[:, :-1]

    def _columns(self, values: np.ndarray, x: Sequence[Any], slopes: bool) -> np.ndarray:
        """Rows and points are padded, so that a new number of either rarely compiles."""
        arrays, shape, points = [*x, *self.captured], self.shape, math.prod(self.shape)
        if self.pointwise:
            shape = (padded_length(points),)
            arrays = [_flattened(array, self.shape, *shape) for array in arrays]
        out = np.empty((len(values), 1 + slopes * values.shape[1], points))
        most = power_of_two(_CHUNK_VALUES / max(1, out.shape[1] * math.prod(shape)))
        capacity = 1 if len(values) == 1 else min(most, padded_length(len(values)))
        program = _evaluator(self.program, self.pointwise, shape, slopes, capacity, on_cpu())
        arguments = self.scalars, PerFit(values), arrays
        return map_chunks(
            program,
            lambda rows: arguments if len(out) <= capacity else at_rows(arguments, rows),
            out,
            capacity,
            finish=lambda columns: columns[..., :points],
        )


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _flattened(array: Any, shape: Shape, length: int) -> Any:
    """Each fit's values broadcast to `shape`, flattened, and followed by zeros up to `length`."""
    rows = with_fit_axis(array)
    if math.prod(rows.shape[1:]) == 1:
        flat = rows.reshape(len(rows))
    else:
        flat = np.zeros((len(rows), length), rows.dtype)
        aligned = rows.reshape(len(rows), *[1] * (len(shape) + 1 - rows.ndim), *rows.shape[1:])
        flat[:, : math.prod(shape)].reshape(len(rows), *shape)[:] = aligned
    return PerFit(flat) if type(array) is PerFit else flat[0]


@cached
def _evaluator(
    program: Program, pointwise: bool, shape: Shape, slopes: bool, capacity: int, cpu: bool
) -> Callable[..., Any]:
    def one(arguments: Any) -> Any:
        scalars, values, arrays = arguments
        arrays = [jnp.broadcast_to(a, shape) if pointwise else a for a in arrays]

        def model(values: Any) -> Array:
            output = program(scalars, [*values, *arrays], forward=True)[0]
            return jnp.broadcast_to(output, shape).ravel().astype(float)

        return Residuals(model, 0, separate=True).columns(values) if slopes else model(values)[None]

    if capacity == 1 or not cpu:
        return jit()(for_each_row(one, capacity, capacity))
    lanes = min(capacity, power_of_two(_TILE_POINTS / max(1, math.prod(shape))))
    return compiled(for_each_row(one, capacity, lanes), "bulk")
