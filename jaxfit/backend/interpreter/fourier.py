"""Fourier transforms."""

import math
from typing import Any

import numpy as np

from jaxfit.backend.interpreter.rules import CALL, Step, dtype_of, rule, shape_out


@rule("fft")
def _fft(equation: Any, fft_type: Any, fft_lengths: tuple[int, ...]) -> Step:
    transform, dtype = getattr(np.fft, f"{fft_type.name.lower()}n"), dtype_of(equation.outvars[0])
    axes, size = tuple(range(-len(fft_lengths), 0)), math.prod(shape_out(equation))
    cost = 20 * CALL + size * math.log2(1 + math.prod(fft_lengths))
    return Step(lambda x: transform(x, fft_lengths, axes).astype(dtype, copy=False), cost)
