"""Operations that rearrange, reduce, sort or multiply whole arrays."""

import itertools
import math
from typing import Any

import numpy as np

from jaxfit.backend.interpreter.rules import (
    CALL,
    Step,
    dtype_of,
    require,
    rule,
    shape_in,
    shape_out,
)

_VIEW = 250  # the cost of an operation that moves no elements
_UFUNCS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "logsumexp": "logaddexp",
}


def _operands(equation: Any) -> str:
    return "".join(f"{{{i}}}, " for i in range(len(equation.invars)))


def _along(axis: int, index: Any) -> str:
    return f"{{0}}[{':, ' * axis}{index}]"


@rule("reshape", "squeeze")
def _reshape(equation: Any, **params: Any) -> Step:
    source, shape = "{0}", shape_out(equation)
    if equation.primitive.name == "reshape" and params["dimensions"] is not None:
        source = f"{{0}}.transpose({tuple(map(int, params['dimensions']))})"
    elif shape == shape_in(equation):
        return Step("{0}")
    elif not shape:
        return Step(f"{{0}}[{'0, ' * len(shape_in(equation))}]", _VIEW)
    return Step(f"{source}.reshape({shape})", _VIEW)


@rule("bitcast_convert_type")
def _bitcast(equation: Any, new_dtype: np.dtype) -> Step:
    viewed = f"{{0}}.ravel().view(np.{dtype_of(equation.outvars[0]).name})"
    return Step(f"{viewed}.reshape({shape_out(equation)})[()]")


@rule("transpose")
def _transpose(equation: Any, permutation: Any) -> Step:
    return Step(f"{{0}}.transpose({tuple(map(int, permutation))})", _VIEW)


@rule("rev")
def _reverse(equation: Any, dimensions: Any) -> Step:
    index = ("::-1, " if axis in dimensions else ":, " for axis in range(len(shape_in(equation))))
    return Step(f"{{0}}[{''.join(index)}...]", _VIEW)


@rule("slice")
def _slice(equation: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Step:
    ranges = zip(start_indices, limit_indices, strides or itertools.repeat(1), strict=False)
    return Step(f"{{0}}[{''.join(f'{a}:{b}:{c}, ' for a, b, c in ranges)}...]", _VIEW)


@rule("split")
def _split(equation: Any, sizes: Any, axis: int) -> Step:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return Step("".join(_along(axis, f"{a}:{b}") + ", " for a, b in edges), _VIEW * len(sizes))


@rule("unstack")
def _unstack(equation: Any, axis: int) -> Step:
    count = len(equation.outvars)
    return Step("".join(_along(axis, i) + ", " for i in range(count)), _VIEW * count)


@rule("concatenate")
def _concatenate(equation: Any, dimension: int) -> Step:
    return Step(f"np.concatenate(({_operands(equation)}), {dimension})")


@rule("stack")
def _stack(equation: Any, axis: int) -> Step:
    order = [*range(1, len(shape_out(equation)))]
    order.insert(axis, 0)
    return Step(f"np.array(({_operands(equation)}))" + f".transpose({order})" * (axis > 0))


@rule("tile")
def _tile(equation: Any, reps: Any) -> Step:
    return Step(f"np.tile({{0}}, {tuple(map(int, reps))})")


@rule("iota")
def _iota(equation: Any, dimension: int, **_: Any) -> Step:
    shape, dtype = shape_out(equation), dtype_of(equation.outvars[0])
    counted = f"np.indices({shape}, np.{dtype.name}, sparse=True)[{dimension}]"
    return Step(f"np.broadcast_to({counted}, {shape})")


@rule("empty", "empty2")
def _empty(equation: Any, **_: Any) -> Step:
    return Step(f"np.zeros({shape_out(equation)}, np.{dtype_of(equation.outvars[0]).name})")


@rule("pad")
def _pad(equation: Any, padding_config: Any) -> Step:
    """Negative padding crops, so pad by the positive parts and then slice."""
    if not any(map(any, padding_config)):
        return Step("{0}")
    grown, placed, kept = [], [], []
    for size, (low, high, gap) in zip(shape_in(equation), padding_config, strict=True):
        end = max(low, 0) + size + max(size - 1, 0) * gap
        grown.append(end + max(high, 0))
        placed.append(slice(max(low, 0), end, gap + 1))
        kept.append(slice(max(-low, 0), end + high))

    def pad(x: Any, value: Any) -> Any:
        padded = np.full(grown, value)
        padded[tuple(placed)] = x
        return padded[tuple(kept)]

    return Step(pad)


def _reduction_cost(equation: Any) -> float:
    """NumPy starts a new inner loop for each run of the last axis."""
    shape = shape_in(equation)
    return 3 * CALL + math.prod(shape) + 15 * math.prod(shape[:-1])


@rule(*(f"reduce_{name}" for name in "sum prod max min and or xor".split()))
def _reduce(equation: Any, axes: Any, **_: Any) -> Step:
    name, dtype = equation.primitive.name.removeprefix("reduce_"), dtype_of(equation.outvars[0])
    require(dtype.kind != "c" or name in ("sum", "prod"), equation)
    code = f"np.{_UFUNCS[name]}.reduce({{0}}, {tuple(map(int, axes))}, np.{dtype.name})"
    return Step(code, _reduction_cost(equation))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _accumulate(equation: Any, axis: int, reverse: bool) -> Step:
    name, dtype = equation.primitive.name.removeprefix("cum"), dtype_of(equation.outvars[0])
    require(dtype.kind != "c" or name in ("sum", "prod"), equation)
    flip = f"[{':, ' * axis}::-1]" * reverse
    code = f"np.{_UFUNCS[name]}.accumulate({{0}}{flip}, {axis}, np.{dtype.name}){flip}"
    return Step(code, 2 * _reduction_cost(equation))


@rule("argmax", "argmin")
def _extreme(equation: Any, axes: Any, index_dtype: np.dtype) -> Step:
    code = f"{{0}}.{equation.primitive.name}({axes[0]}).astype(np.{np.dtype(index_dtype).name})"
    return Step(code, _reduction_cost(equation))


def _sorting_cost(equation: Any) -> float:
    return 15 * CALL + 60 * math.prod(shape_in(equation))


@rule("sort")
def _sort(equation: Any, dimension: int, num_keys: int, **_: Any) -> Step:
    def sort(*arrays: Any) -> list[Any]:
        order = np.lexsort(arrays[:num_keys][::-1], dimension)
        return [np.take_along_axis(array, order, dimension) for array in arrays]

    require(all(dtype_of(key).kind != "c" for key in equation.invars[:num_keys]), equation)
    return Step(sort, _sorting_cost(equation))


@rule("top_k")
def _top(equation: Any, k: int, axis: int, **_: Any) -> Step:
    def top(x: Any) -> tuple[Any, Any]:
        key = x
        if x.dtype.kind == "f":  # XLA orders floats by their bits, signed zeros and NaNs too
            key = x.view(f"i{x.itemsize}")
            key = np.where(key < 0, key ^ np.iinfo(key.dtype).max, key)
        order = np.argsort(~key, axis, stable=True).take(np.arange(k), axis)
        return np.take_along_axis(x, order, axis), order.astype(np.int32)

    return Step(top, _sorting_cost(equation))


@rule("dot_general")
def _dot(equation: Any, dimension_numbers: Any, **_: Any) -> Step:
    """Any contraction is one `matmul` of (batch, kept, summed) by (batch, summed, kept)."""
    dtype, factors, shapes = dtype_of(equation.outvars[0]), [], []
    for side, (summed, batch) in enumerate(zip(*dimension_numbers, strict=True)):
        shape = shape_in(equation, side)
        kept = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
        groups = (batch, summed, kept) if side else (batch, kept, summed)
        order = tuple(int(axis) for group in groups for axis in group)
        shapes.append(tuple(math.prod(shape[axis] for axis in group) for group in groups))
        factor = f"{{{side}}}.transpose({order}).reshape({shapes[-1]})"
        if dtype_of(equation.invars[side]) != dtype:
            require(np.can_cast(dtype_of(equation.invars[side]), dtype), equation)
            factor += f".astype(np.{dtype.name})"
        factors.append(factor)
    (count, rows, inner), (_, _, columns) = shapes  # type: ignore[assignment]
    touched = rows * inner + inner * columns + rows * columns
    code = f"({' @ '.join(factors)}).reshape({shape_out(equation)})[()]"
    return Step(code, 4 * CALL + count * (60 + touched / 2 + rows * inner * columns / 10))
