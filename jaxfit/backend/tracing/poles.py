"""Which parameters give a program a pole or a branch point when they are zero."""

import functools
import math
from typing import Any

import numpy as np

from jaxfit.backend.tracing.program import Instruction, Program

# These are zero wherever an operand is, or for a quotient or a power, the first operand.
_VANISH = frozenset(
    """abs broadcast_in_dim concatenate convert_element_type copy div dynamic_slice gather
    integer_pow mul neg pow reshape rev slice split sqrt square squeeze stack transpose
    unstack""".split()
)
# The operand that must not be zero.
_SINGULAR = {"div": 1, "log": 0, "log2": 0, "pow": 0, "rsqrt": 0, "sqrt": 0}


@functools.lru_cache(maxsize=256)
def poles(program: Program, shapes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """A mask over the entries of the first inputs, which have these shapes.

    An entry is marked if it is a factor of a divisor, or of the operand of a logarithm or a root.
    """
    edges = np.cumsum([0, *map(math.prod, shapes)])
    marked = np.zeros(edges[-1], bool)
    # For a plain part of the inputs, its entries' numbers. For anything else, a set of factors.
    values: dict[Any, Any] = {
        ("input", i): np.arange(*edges[i : i + 2]).reshape(shape) for i, shape in enumerate(shapes)
    }
    for instruction in program.instructions:
        name, operands = instruction.primitive.name, instruction.operands
        given = [values.get(slot[:2], set()) for slot in operands]
        factors = [each if isinstance(each, set) else {*each.flat} for each in given]
        whole_power = name == "pow" and operands[1].kind == "literal" and operands[1].at in (2, 3)
        if (name in _SINGULAR and not whole_power) or instruction.params.get("y", 0) < 0:
            marked[[*factors[_SINGULAR.get(name, 0)]]] = True
        if name in _VANISH:
            zeros = set().union(*factors[: 1 if name in ("div", "pow") else None])
            parts = _parts(instruction, given[0]) or [zeros] * len(instruction.results)
            values.update(zip((("result", n) for n in instruction.results), parts, strict=True))
    return marked


def _parts(instruction: Instruction, numbers: Any) -> list[Any] | None:
    """The results, if the instruction only takes a plain part of the inputs apart."""
    name, params = instruction.primitive.name, instruction.params
    if isinstance(numbers, set):
        return None
    if name == "slice":
        strides = params["strides"] or [1] * numbers.ndim
        limits = params["start_indices"], params["limit_indices"], strides
        return [numbers[*map(slice, *limits, strict=True)]]
    if name == "squeeze":
        return [np.asarray(numbers.squeeze(params["dimensions"]))]
    if name == "unstack":
        return [*map(np.asarray, np.unstack(numbers, axis=params["axis"]))]
    return None
