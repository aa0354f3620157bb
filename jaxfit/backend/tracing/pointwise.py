"""Proof that a program treats each point alone, so its data may be padded or cut into blocks."""

from jaxfit.backend.tracing.primitives import ELEMENTWISE
from jaxfit.backend.tracing.program import Program, Slot


def pointwise(program: Program) -> Program | None:
    """The same program, free of shapes, if it only broadcasts and maps; otherwise None.

    Each output element then depends only on the input elements that NumPy's rules
    broadcast to it. A sum, a slice, an index or a loop fails the proof.
    """
    aliases: dict[int, Slot] = {}

    def resolve(slot: Slot) -> Slot:
        return aliases.get(slot.at, slot) if slot.kind == "result" else slot

    kept = []
    for instruction in program.instructions:
        name, params = instruction.primitive.name, instruction.params
        operands = tuple(map(resolve, instruction.operands))
        if name in ELEMENTWISE:
            kept.append(instruction._replace(operands=operands))
            continue
        if name != "broadcast_in_dim":
            return None
        rank, axes = len(params["shape"]), tuple(params["broadcast_dimensions"])
        if axes != tuple(range(rank - len(axes), rank)):
            return None
        aliases[instruction.results[0]] = operands[0]
    return Program(kept, [resolve(slot) for slot in program.outputs])
