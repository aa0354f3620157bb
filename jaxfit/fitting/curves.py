"""A traced model's values and slopes, at the parameters of any number of fits."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.compile import cached, jit
from jaxfit.backend.devices import on_all_cores
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.fitting.data import filled, variables
from jaxfit.fitting.model import Curve, Model, Shape
from jaxfit.fitting.parameters import take
from jaxfit.fitting.slices import as_rows
from jaxfit.solvers.residuals import Residuals

if TYPE_CHECKING:
    from jaxfit.fitting.result import FitResult

_CHUNK_VALUES = 1 << 18


def curve_at(
    result: "FitResult", x: Any, part: Model | None = None
) -> tuple[Curve, list[np.ndarray]]:
    """The traced model or `part`, and each variable with a first axis of fits, or of one."""
    model, batch = result.model, result._batch
    layout, columns = variables(model, x)
    if model.names(layout, result.names) != result.names:
        raise ValueError("x must have the same variables as in the fit")
    inputs = [filled(as_rows(c, batch)) if batch else filled(c)[None] for c in columns]
    shapes = tuple(a.shape[1:] for a in inputs)
    curve = model.curve(result.names, layout, shapes, np.dtype(float))
    shape = curve.shape or np.broadcast_shapes(*shapes)
    if part is not None:  # which, even if it is constant, has a value at each point
        curve = part.curve(result.names, layout, shapes, np.dtype(float))
    return curve._replace(shape=shape), [a.astype(float, copy=False) for a in inputs]


def flat_values(
    program: Program, pointwise: bool, shape: Shape, scalars: Any, values: Any, arrays: Any
) -> Array:
    """A program's output on one axis."""
    arrays = [jnp.broadcast_to(a, shape) if pointwise else a for a in arrays]
    output = program(scalars, [*values, *arrays], forward=True)[0]
    return jnp.broadcast_to(output, shape).ravel().astype(float)


def evaluate(curve: Curve, values: np.ndarray, x: list[np.ndarray], slopes: bool) -> np.ndarray:
    """Shape (fits, columns, points): any slopes, and then the model, for each row of `values`.

    Rows and points are padded, so that a new number of either rarely compiles.
    """
    arrays, shape, points = (
        [*x, *(a[None] for a in curve.captured)],
        curve.shape,
        math.prod(curve.shape),
    )
    if curve.pointwise:
        shape = (padded_length(points),)
        arrays = [_spread(a, curve.shape, *shape) for a in arrays]
    out = np.empty((len(values), 1 + slopes * values.shape[1], points))
    most = max(1, _CHUNK_VALUES // max(1, out.shape[1] * math.prod(shape)))
    size = 1 if len(values) == 1 else min(most, padded_length(len(values)))
    program = _evaluator(curve.program, curve.pointwise, shape, slopes)

    def run(first: int) -> None:
        rows = np.arange(first, first + size).clip(None, len(out) - 1) if size > 1 else [first]
        found = program(curve.scalars, values[rows], [take(a, rows) for a in arrays])
        out[first : first + size] = np.asarray(found)[: len(out) - first, :, :points]

    on_all_cores(run, range(0, len(out), size))
    return out


def _spread(array: np.ndarray, shape: Shape, length: int) -> np.ndarray:
    """Each row broadcast to `shape`, flattened, and followed by zeros up to `length`."""
    if math.prod(array.shape[1:]) == 1:
        return array.reshape(len(array))
    padded = np.zeros((len(array), length), array.dtype)
    aligned = array.reshape(len(array), *[1] * (len(shape) + 1 - array.ndim), *array.shape[1:])
    padded[:, : math.prod(shape)].reshape(len(array), *shape)[:] = aligned
    return padded


@cached
def _evaluator(program: Program, pointwise: bool, shape: Shape, slopes: bool) -> Callable[..., Any]:
    def one(scalars: Array, values: Array, arrays: list[Array]) -> Any:
        def model(values: Any) -> Array:
            return flat_values(program, pointwise, shape, scalars, values, arrays)

        return Residuals(model, 0, separate=True).columns(values) if slopes else model(values)[None]

    @jit()
    def each(scalars: Array, values: Array, arrays: list[Array]) -> Array:
        axes = [None if len(a) == 1 else 0 for a in arrays]
        arrays = [a[0] if len(a) == 1 else a for a in arrays]
        return jax.vmap(one, (None, 0, axes))(scalars, values, arrays)

    return each
