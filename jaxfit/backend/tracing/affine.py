"""Which inputs of a program enter it linearly."""

import functools

import numpy as np

from jaxfit.backend.tracing.primitives import LINEAR_MAPS, PRODUCTS, SUMS
from jaxfit.backend.tracing.program import Program, Slot

_CURVED = 2
_LINEAR = SUMS | LINEAR_MAPS


@functools.lru_cache(maxsize=256)
def affine_inputs(program: Program, candidates: tuple[int, ...]) -> frozenset[int]:
    """Inputs in which the program is jointly affine: of a and b in a*b*x, only the first."""
    chosen: set[int] = set()
    for candidate in candidates:
        if _degree(program, chosen | {candidate}) == 1:
            chosen.add(candidate)
    return frozenset(chosen)


def _degree(program: Program, inputs: set[int]) -> int:
    """0 if the outputs are constant in `inputs`, 1 if affine, and more otherwise."""
    degrees: dict[int, int] = {}

    def of(slot: Slot) -> int:
        if slot.kind == "result":
            return degrees[slot.at]
        return int(slot.kind == "input" and slot.at in inputs)

    for primitive, params, operands, results in program.instructions:
        parts = [of(slot) for slot in operands]
        if np.dtype(params.get("new_dtype", float)).kind in "biu":  # a rounding
            degree = _CURVED * any(parts)
        elif primitive.name in _LINEAR or (primitive.name == "div" and not parts[1]):
            degree = max(parts)
        elif primitive.name in PRODUCTS:
            degree = min(sum(parts), _CURVED)
        else:
            degree = _CURVED * any(parts)
        degrees.update(dict.fromkeys(results, degree))
    return max(map(of, program.outputs))
