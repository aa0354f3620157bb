"""The terms c·|xᵢ| of an objective, which a proximal solver treats exactly.

A term is |z|, which the losses write as z·sign(z). It counts if z is a multiple of one entry of x,
and the objective is linear in it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.backend.tracing.modes import Modes
from jaxfit.backend.tracing.primitives import LINEAR_MAPS, PRODUCTS, SUMS
from jaxfit.backend.tracing.program import Instruction, Program, Slot

_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather neg pad reshape
    rev slice split squeeze stack transpose unstack""".split()
)
_CONSTANT, _ENTRY, _TERM, _OTHER = range(4)


@functools.lru_cache(maxsize=256)
def l1_path(program: Program, leaves: int, with_abs: bool = True) -> frozenset[tuple[int, ...]]:
    """The instructions from x, which is the first inputs, through its ℓ1 terms to the output.

    `abs` has other uses, as in a p-norm. If it has one here, only the losses' terms count.
    """
    kinds: dict[Any, int] = {("input", i): _ENTRY for i in range(leaves)}
    signs: dict[Any, Slot] = {}
    path = set()

    def kind_of(slot: Slot) -> int:
        return kinds.get(slot[:2], _CONSTANT)

    for instruction in program.instructions:
        name, operands = instruction.primitive.name, instruction.operands
        given = [*map(kind_of, operands)]
        moving = set(given) - {_CONSTANT}
        scales = (name in PRODUCTS and _CONSTANT in given) or (name == "div" and not given[1])
        chooses = name == "select_n" and not given[0]
        if name == "sign":
            signs["result", instruction.results[0]] = operands[0]
        by_sign = name == "mul" and signs.get(operands[1][:2]) == operands[0]
        by_abs = name == "abs" and with_abs and operands[0].dtype.kind != "c"
        if (by_sign or by_abs) and given[0] == _ENTRY:
            kind = _TERM
        elif _TERM in moving:
            if _ENTRY in moving or not (
                scales or chooses or name in (SUMS - {"select_n"}) | LINEAR_MAPS
            ):
                return l1_path(program, leaves, False) if with_abs else frozenset()
            kind = _TERM
        elif moving == {_ENTRY} and (
            name in _MOVES or chooses or (scales and name in ("mul", "div"))
        ):
            kind = _ENTRY
        else:
            kind = _OTHER if moving else _CONSTANT
        if kind == _ENTRY and not jnp.issubdtype(
            instruction.params.get("new_dtype", float), jnp.floating
        ):
            kind = _OTHER  # a conversion to whole numbers is not linear
        kinds.update({("result", number): kind for number in instruction.results})
        if kind in (_ENTRY, _TERM):
            path.add(instruction.results)
    return frozenset(path if [*map(kind_of, program.outputs)] == [_TERM] else ())


def with_level_zeros(program: Program, leaves: int) -> Program:
    """The program with z·sign(z) for each ℓ1 term's |z|, to which JAX gives a slope of 1 at 0."""
    path, instructions = l1_path(program, leaves), []
    for instruction in program.instructions:
        if instruction.results in path and instruction.primitive is lax.abs_p:
            (z,), number = instruction.operands, -1 - instruction.results[0]
            instructions.append(Instruction(lax.sign_p, {}, (z,), (number,)))
            sign = z._replace(kind="result", at=number)
            instruction = Instruction(lax.mul_p, {"out_dtype": None}, (z, sign), (-1 - number,))
        instructions.append(instruction)
    level = Program(instructions, program.outputs)
    if (modes := program.modes) is not None:
        level.modes = Modes(lambda *a: level.run(a[-1], a[:-1]), modes.arguments, modes.moving)
    return level


def l1_weights(
    program: Program,
    scalars: Any,
    like: Array,
    unravel: Callable[[Array], Any],
    arrays: Sequence[Any],
) -> Array:
    """The weight of each |xᵢ|: the slope of the ℓ1 terms alone, where x is positive."""
    path = l1_path(program, len(jax.tree.leaves(unravel(like))))

    def bind(instruction: Instruction, operands: list[Any]) -> Any:
        on_path = instruction.results in path
        return instruction.apply(operands if on_path else lax.stop_gradient(operands))

    def terms(x: Array) -> Array:
        inputs = [*jax.tree.leaves(unravel(x)), *arrays]
        return program.run(scalars, inputs, bind=bind)[0].sum()

    return jax.grad(terms)(jnp.ones_like(like))
