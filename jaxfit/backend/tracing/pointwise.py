"""Proof that a program treats each point alone, so its data may be padded or cut into blocks."""

from jaxfit.backend.tracing.program import Program, Slot

_ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil complex
    conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic
    lt max min mul ne neg not or pow real rem round rsqrt select_n sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()
)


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
        if name in _ELEMENTWISE:
            kept.append(instruction._replace(operands=operands))
            continue
        if name != "broadcast_in_dim":
            return None
        rank, axes = len(params["shape"]), tuple(params["broadcast_dimensions"])
        if axes != tuple(range(rank - len(axes), rank)):
            return None
        aliases[instruction.results[0]] = operands[0]
    return Program(kept, [resolve(slot) for slot in program.outputs])
