"""JAX's random keys, bit for bit: Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""

import math
from typing import Any

import numpy as np

from jaxfit.backend.interpreter.rules import CALL, KEY, Step, dtype_of, require, rule, shape_out

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def packed(words: Any) -> Any:
    """Keys as the interpreter holds them, from their two words on the last axis."""
    return _joined(words[..., 0], words[..., 1])


def _joined(high: Any, low: Any) -> Any:
    return high.astype(KEY) << 32 | low


def _words(number: Any) -> tuple[Any, Any]:
    return (number >> 32).astype(np.uint32), number.astype(np.uint32)


def _hashed(key: Any, counter: Any) -> tuple[Any, Any]:
    first, second = _words(key)
    schedule = first, second, first ^ second ^ _PARITY
    high, low = _words(counter)
    high, low = high + first, low + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            high += low
            low = (low << bits | low >> 32 - bits) ^ high
        high += schedule[group % 3]
        low += schedule[(group + 1) % 3] + group
    return high, low


def _counted(keys: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The hashes of 0, 1, 2, ... in `shape`, for each key."""
    counters = np.arange(math.prod(shape), dtype=KEY).reshape(shape)
    return _hashed(keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _cost(equation: Any) -> float:
    return 150 * CALL + 35 * math.prod(shape_out(equation))


@rule("random_seed")
def _seed(equation: Any, **_: Any) -> Step:
    size = dtype_of(equation.invars[0]).itemsize
    return Step(f"{{0}}.astype('u{max(size, 4)}').astype(np.{dtype_of(equation.outvars[0]).name})")


@rule("random_wrap")
def _wrap(equation: Any, **_: Any) -> Step:
    return Step(packed)


@rule("random_unwrap")
def _unwrap(equation: Any) -> Step:
    return Step(lambda keys: np.stack(_words(keys), -1))


@rule("random_fold_in")
def _fold_in(equation: Any) -> Step:
    def fold_in(keys: Any, data: Any) -> Any:
        return _joined(*_hashed(keys, data.astype(np.uint32).astype(KEY)))

    return Step(fold_in, _cost(equation))


@rule("random_split")
def _split(equation: Any, shape: tuple[int, ...], **_: Any) -> Step:
    return Step(lambda keys: _joined(*_counted(keys, shape)), _cost(equation))


@rule("random_bits")
def _bits(
    equation: Any, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **_: Any
) -> Step:
    def bits(keys: Any) -> Any:
        high, low = _counted(keys, shape)
        return _joined(high, low) if bit_width == 64 else (high ^ low).astype(f"u{bit_width // 8}")

    require(num_streams == 1, equation)
    listed = equation.primitive.multiple_results
    return Step((lambda keys: [bits(keys)]) if listed else bits, _cost(equation))
