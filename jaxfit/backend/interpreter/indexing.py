"""Reading and writing windows of an array at positions known only when the program runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfit.backend.interpreter.rules import CALL, Step, require, rule, shape_in, shape_out

_COMBINE = {
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-min": np.minimum,
    "scatter-max": np.maximum,
}


def _window(shape: Sequence[int], sizes: Sequence[int]) -> Callable[..., tuple[slice, ...]]:
    """The index of a window from its starts, which are moved until it fits."""
    axes = [(size, length - size) for size, length in zip(sizes, shape, strict=True)]

    def index(starts: Sequence[Any]) -> tuple[slice, ...]:
        slices = []
        for start, (size, last) in zip(starts, axes, strict=True):
            start = 0 if start < 0 else last if start > last else int(start)
            slices.append(slice(start, start + size))
        return tuple(slices)

    return index


@rule("dynamic_slice")
def _dynamic_slice(equation: Any, slice_sizes: Any) -> Step:
    index = _window(shape_in(equation), slice_sizes)
    return Step(lambda x, *starts: x[index(starts)], 2 * CALL)


@rule("dynamic_update_slice")
def _dynamic_update(equation: Any) -> Step:
    index = _window(shape_in(equation), shape_in(equation, 1))

    def update(x: Any, new: Any, *starts: Any) -> Any:
        x = np.array(x)
        x[index(starts)] = new
        return x

    return Step(update, 3 * CALL + math.prod(shape_in(equation)) / 2)


def _locator(
    equation: Any, sizes: Sequence[int], indexed: Sequence[int], paired: Any
) -> tuple[tuple[int, int], Callable[[Any], tuple[Any, Any]]]:
    """The operand's shape as a matrix, and a function of the indices.

    That gives the rows of the matrix that make up each window, and whether it fitted unmoved.

    Args:
        sizes: Of the window, on every axis of the operand.
        indexed: The axis of the operand that each entry of an index runs along.
        paired: Pairs of an axis of the operand and an axis of the indices, which run together.
    """
    shape, batch = shape_in(equation), shape_in(equation, 1)[:-1]
    # Trailing axes that the window spans are moved in one piece, which is far quicker.
    cut = [axis for axis in range(len(shape)) if sizes[axis] != shape[axis] or shape[axis] == 1]
    rank = 1 + max([-1, *cut])
    last = np.array([shape[axis] - sizes[axis] for axis in indexed], np.intp)
    rows = math.prod(shape[:rank]), math.prod(shape[rank:])
    shape, sizes = shape[:rank], sizes[:rank]
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.intp)
    steps = np.array([strides[axis] if axis < rank else 0 for axis in indexed], np.intp)
    grids = np.indices(batch, sparse=True)
    corners = sum(grids[other] * strides[axis] for axis, other in paired)
    offsets = np.ravel(sum(map(np.multiply, np.indices(sizes, sparse=True), strides, strict=False)))

    def locate(indices: Any) -> tuple[Any, Any]:
        starts = np.maximum(np.minimum(indices, last).astype(np.intp), 0)
        return (starts @ steps + corners)[..., None] + offsets, (starts == indices).all(-1)

    def look_up(indices: Any) -> tuple[Any, Any]:
        starts = np.clip(indices.astype(np.intp), 0, last[0])
        return starts, (starts == indices)[..., 0]

    # An index that is its own position, as in a vector, needs a third of the passes.
    is_plain = steps.tolist() == [1] and offsets.size == 1 and not np.any(corners)
    return rows, look_up if is_plain else locate


def _windows_last(window_axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in window_axes] + list(window_axes)


@rule("gather")
def _gather(
    equation: Any, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Step:
    axes, shape = dimension_numbers, shape_out(equation)
    paired = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
    rows, locate = _locator(equation, slice_sizes, axes.start_index_map, paired)
    order = _windows_last(axes.offset_dims, len(shape))
    gathered, back = [shape[axis] for axis in order], np.argsort(order).tolist()
    fills = mode.name == "FILL_OR_DROP"
    require(fill_value is not None or not fills, equation)

    def gather(x: Any, indices: Any) -> Any:
        positions, fitted = locate(indices)
        found = x.reshape(rows).take(positions, 0)
        if fills:
            found[~fitted] = fill_value
        return found.reshape(gathered).transpose(back)

    return Step(gather, 14 * CALL + math.prod(shape) * (0.5 + 5 / max(rows[1], 1)))


@rule("scatter", *_COMBINE)
def _scatter(equation: Any, dimension_numbers: Any, mode: Any, update_jaxpr: Any, **_: Any) -> Step:
    axes, shape, given = dimension_numbers, shape_in(equation), shape_in(equation, 2)
    combine = _COMBINE.get(equation.primitive.name)
    require(combine or update_jaxpr is None, equation)
    single = *axes.inserted_window_dims, *axes.operand_batching_dims
    lengths = (given[axis] for axis in axes.update_window_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(len(shape))]
    paired = zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
    rows, locate = _locator(equation, sizes, axes.scatter_dims_to_operand_dims, paired)
    order, drops = _windows_last(axes.update_window_dims, len(given)), mode.name != "CLIP"

    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        positions, fitted = locate(indices)
        matrix = x.flatten().reshape(rows)
        updates = updates.transpose(order).reshape(*positions.shape, rows[1])
        if drops and not fitted.all():
            positions, updates = positions[fitted], updates[fitted]
        if combine and rows[1] == 1:  # NumPy has a fast loop only for vectors
            combine.at(matrix.reshape(-1), positions.ravel(), updates.ravel())
        elif combine:
            combine.at(matrix, positions, updates)
        else:
            matrix[positions] = updates
        return matrix.reshape(shape)

    each = 20 if combine else 1 + 8 / max(rows[1], 1)
    return Step(scatter, 18 * CALL + math.prod(shape) / 2 + each * math.prod(given))
