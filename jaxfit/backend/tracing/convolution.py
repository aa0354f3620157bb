"""A convolution of vectors in a model, as a matrix product that a batch of fits can share."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import only_when
from jaxfit.linalg import matmul

_MOST_DENSE = 256  # points of a signal that is convolved by one whole matrix


def is_plain_correlation(instruction: Any, operands: Any) -> bool:
    """Whether this is the convolution of `convolve` or `correlate`, on real vectors."""
    if instruction.primitive is not lax.conv_general_dilated_p:
        return False
    params, (signal, taps) = instruction.params, operands
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    vectors = all(a.shape[:-1] == (1, 1) and a.dtype.kind == "f" for a in (signal, taps))
    usual = set(params["dimension_numbers"]) == {(0, 1, 2)} and min(params["padding"][0]) >= 0
    return vectors and usual and steps == (1, 1, 1) and 0 < taps.size <= signal.size


def convolved(program: Any, inputs: Sequence[Any], instruction: Any, operands: Any) -> Array:
    """The result of a plain correlation, with zeros for an end that the program cuts off."""
    (signal, taps), (before, after) = operands, instruction.params["padding"][0]
    moving = _moving(program, inputs)
    fixed = [(slot.kind, slot.at) not in moving for slot in instruction.operands]
    count = signal.size + before + after - taps.size + 1
    unread = min(after, count - max(1, _reach(program, instruction.results[0], count)))
    read = _correlation(signal, taps, (before, after - unread), fixed)
    return jnp.pad(read, [(0, 0), (0, 0), (0, unread)])


def _moving(program: Any, inputs: Sequence[Any]) -> set[tuple[str, int]]:
    """The slots that depend on a lone number, which is likely a parameter."""
    moving = {("input", i) for i, value in enumerate(inputs) if not np.ndim(value)}
    for instruction in program.instructions:
        if any((slot.kind, slot.at) in moving for slot in instruction.operands):
            moving.update(("result", at) for at in instruction.results)
    return moving


def _reach(program: Any, result: int, length: int) -> int:
    """How far the program reads into a result that is one row of this `length`."""

    def reads(slots: Any) -> bool:
        return any(slot.kind == "result" and slot.at == result for slot in slots)

    def reach_of(reader: Any) -> int:
        name, params = reader.primitive.name, reader.params
        if name == "squeeze" and length > 1:
            return _reach(program, reader.results[0], length)
        if name != "slice":
            return length
        whole = params["start_indices"][-1] == 0 and params["limit_indices"][-1] == length
        if whole and not params["strides"]:
            return _reach(program, reader.results[0], length)
        return params["limit_indices"][-1]

    readers = [step for step in program.instructions if reads(step.operands)]
    return length if reads(program.outputs) else max(map(reach_of, readers), default=0)


def _correlation(signal: Array, taps: Array, padding: tuple[int, int], fixed: list[bool]) -> Array:
    """Σⱼ signal[i + j]·taps[j], as a matrix product. `fixed` says if each is free of parameters.

    XLA's own convolution is slow for one channel. An FFT would lose the digits of a faint tail.
    """
    count, before = signal.size + sum(padding) - taps.size + 1, padding[0]
    signal, taps = signal.ravel(), taps.ravel()
    if fixed == [True, False]:  # the matrix is made of the taps, and many fits should share it
        signal, taps, before = taps[::-1], signal[::-1], before + signal.size - taps.size
    # The matrix's zeros and the padding would spread a NaN to outputs that do not read it.
    gaps, holes = ~jnp.isfinite(signal), ~jnp.isfinite(taps)
    signal, taps = jnp.where(gaps, 0, signal), jnp.where(holes, 0, taps)
    if any(fixed) and signal.size <= min(2 * taps.size + 64, _MOST_DENSE):
        sums = matmul(signal, _band(taps, count, before + signal.size)[:, before:].T)
    else:
        block = max(32, taps.size // 16)
        rows, spans = -(-count // block), -(-(taps.size + block - 1) // block)
        spare = (rows + spans) * block - signal.size - before
        blocks = jnp.pad(signal, (before, spare)).reshape(-1, block)
        windows = jnp.hstack([blocks[i : i + rows] for i in range(spans)])
        sums = matmul(windows, _band(taps, block, spans * block).T).ravel()[:count]

    def reached(gaps: Array, holes: Array) -> Array:
        first = jnp.arange(count) - before
        return _any_within(gaps, first, taps.size) | _any_within(holes, -first, signal.size)

    spoilt = only_when(gaps.any() | holes.any(), reached, jnp.zeros(count, bool), gaps, holes)
    return jnp.where(spoilt, jnp.nan, sums)[None, None]


def _band(taps: Array, rows: int, columns: int) -> Array:
    """The matrix whose row i holds the taps from column i on."""
    # Reading rows one entry shorter than they were written shifts each by one more.
    length = max(columns, taps.size + rows - 1)
    shifted = jnp.tile(jnp.pad(taps, (0, length + 1 - taps.size)), rows)
    return shifted[:-rows].reshape(rows, -1)[:, :columns]


def _any_within(flags: Array, firsts: Array, length: int) -> Array:
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    return before[(firsts + length).clip(0, flags.size)] > before[firsts.clip(0, flags.size)]
