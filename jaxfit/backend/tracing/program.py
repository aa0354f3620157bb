"""A traced function, split into a comparable program and the constants that it captured.

`jit` keyed on a function returns a stale answer once a global that it reads changes,
and compiles again for every new lambda. Keyed on a `Program` it does neither.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.tracing.convolution import convolved, is_plain_correlation
from jaxfit.backend.tracing.frozen import JITTED, is_library_source
from jaxfit.backend.tracing.jaxprs import equations, hidden_rule, is_literal, jaxpr_key, params_key
from jaxfit.backend.tracing.modes import Modes, is_inexact
from jaxfit.backend.tracing.primitives import (
    CALLBACKS,
    CONTROL_FLOW,
    JUMPS,
    PARTLY_DEFINED,
    PARTLY_DIFFERENTIABLE,
)
from jaxfit.backend.tracing.refusals import jaxpr_of
from jaxfit.backend.tracing.reuse import Recent
from jaxfit.backend.tracing.rules import EXACT_RULES, FORWARD_RULES


class Slot(NamedTuple):
    """Where an operand comes from."""

    kind: str  # "input", "scalar", "result", or "literal"
    at: Any  # a position, or the literal's value
    dtype: np.dtype


class Instruction(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    operands: tuple[Slot, ...]
    results: tuple[int, ...]

    def apply(self, operands: Sequence[Any], forward: bool = False, exact: bool = False) -> Any:
        """`exact` says that the last bit of the result matters."""
        primitive, params = self.primitive, self.params
        if primitive is lax.select_n_p:  # pointwise programs drop their broadcasts
            operands = jnp.broadcast_arrays(*operands)
        rules = EXACT_RULES if exact else FORWARD_RULES
        if forward and primitive in rules and self.operands[0].dtype.kind == "f":
            return rules[primitive](*operands)
        if forward and "precision" in params and self.operands[0].dtype == np.float32:
            params = {**params, "precision": (lax.Precision.HIGHEST,) * 2}  # not TF32
        return primitive.bind(*operands, **primitive.get_bind_params(params))


class Program:
    """Straight-line code. Two programs are equal only if they compute the same function.

    Attributes:
        modes: The derivatives that JAX can take, if the program may lack some.
    """

    modes: Modes | None = None

    def __init__(
        self, instructions: Sequence[Instruction], outputs: Sequence[Slot], key: Hashable = None
    ) -> None:
        self.instructions, self.outputs = tuple(instructions), tuple(outputs)
        self._key = self.content(rules=True) if key is None else key
        self._hash = hash(self._key)

    def content(self, rules: bool) -> Hashable:
        """All that decides the values, and with `rules`, the identity of each derivative rule."""

        def params(instruction: Instruction) -> Hashable:
            if instruction.primitive.name == "jit":  # one that was not opened is too long to read
                return tuple(instruction.params.items())
            return params_key(instruction, rules) if instruction.params else None

        steps = [(i.primitive, params(i), i.operands, i.results) for i in self.instructions]
        return tuple(steps), self.outputs

    @functools.cached_property
    def has_loops(self) -> bool:
        """Whether it has control flow, which JAX compiles even in a call on plain arrays."""
        return any(e.primitive.name in CONTROL_FLOW for e in equations(self.instructions))

    @functools.cached_property
    def calls_host(self) -> bool:
        """Whether it calls out to Python, which makes each evaluation dear."""
        return any(e.primitive.name in CALLBACKS for e in equations(self.instructions))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __call__(self, scalars: Any, inputs: Sequence[Any], forward: bool = False) -> list[Array]:
        """Evaluate. `forward` swaps in the rules that serve forward-mode derivatives only."""
        if self.modes and (completed := self.modes.completed(forward)):
            return completed(*inputs, scalars)
        return self.run(scalars, inputs, forward)

    def run(
        self, scalars: Any, inputs: Sequence[Any], forward: bool = False, bind: Any = None
    ) -> list[Array]:
        """Evaluate each instruction in turn, by `bind(instruction, operands)` if that is given."""
        results: dict[int, Any] = {}
        sources: dict[str, Any] = {"input": inputs, "scalar": scalars, "result": results}

        exact = self._exact() if forward else set()

        def read(slot: Slot) -> Array:
            if slot.kind == "literal":
                return np.asarray(slot.at, slot.dtype)  # type: ignore[return-value]
            value = sources[slot.kind][slot.at]
            return value if value.dtype == slot.dtype else value.astype(slot.dtype)

        for instruction in self.instructions:
            operands = [read(slot) for slot in instruction.operands]
            if bind:
                answer = bind(instruction, operands)
            elif forward and is_plain_correlation(instruction, operands):
                answer = convolved(self, inputs, instruction, operands)
            else:
                answer = instruction.apply(
                    operands, forward, not exact.isdisjoint(instruction.results)
                )
            answers = answer if instruction.primitive.multiple_results else [answer]
            results.update(zip(instruction.results, answers, strict=True))
        return [jnp.asarray(read(slot)) for slot in self.outputs]

    def _exact(self) -> set[int]:
        """The results that reach a jump, or a difference whose sign matters, as in √(a − b)."""
        exact, signed = set[int](), set[int]()
        for primitive, params, operands, results in reversed(self.instructions):
            name, read = primitive.name, {slot.at for slot in operands if slot.kind == "result"}
            jumps = name in JUMPS or np.dtype(params.get("new_dtype", float)).kind in "iub"
            keeps_sign = not signed.isdisjoint(results)
            if jumps or not exact.isdisjoint(results) or (keeps_sign and name in ("sub", "neg")):
                exact |= read
            elif keeps_sign or name in PARTLY_DEFINED:
                signed |= read
        return exact


class Traced(NamedTuple):
    """`program(scalars, [*arguments, *arrays])` equals the function of `arguments`."""

    program: Program
    scalars: np.ndarray  # the float literals, so that changing one compiles nothing
    arrays: list[Any]  # captured arrays, which may be tracers
    outputs: list[Any]  # the shape and dtype of each output


def trace(function: Callable[..., Any], *arguments: Any, parameters: int | None = None) -> Traced:
    """Run `function` on placeholders shaped like `arguments`, bypassing JAX's trace cache.

    `parameters` says how many of the first arguments will be differentiated. By default all are.
    """
    closed = jaxpr_of(function, arguments)
    program, scalars, arrays, outputs = from_jaxpr(closed)
    # A trace outlives its call, and the user may write to a NumPy array meanwhile.
    arrays = [array if isinstance(array, Array) else np.array(array) for array in arrays]
    inner = list(equations(program.instructions))
    rules = set(filter(None, map(hidden_rule, inner)))
    if rules or any(equation.primitive.name in PARTLY_DIFFERENTIABLE for equation in inner):
        shapes: list[Any] = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in closed.in_avals]
        shapes += [*arrays, scalars]
        # What a transformation outside is tracing may be differentiated too.
        values = [*jax.tree.leaves(arguments), *arrays]
        count = len(closed.in_avals) if parameters is None else parameters
        moving = [i for i, a in enumerate(values) if i < count or isinstance(a, jax.core.Tracer)]
        moving = [i for i in moving if is_inexact(shapes[i])]
        program = _with_modes(program, shapes, moving, rules)
    return Traced(program, scalars, arrays, outputs)


_by_identity: Recent[tuple[Program, Modes]] = Recent(64)
_by_derivative: Recent[Program] = Recent(64)


def _with_modes(program: Program, shapes: list[Any], moving: list[int], rules: set[str]) -> Program:
    """The program with its `modes`, and equal to any other with the same values and derivative.

    A derivative rule is Python code, which is made anew for each trace and may read anything.
    So rules are compared by the derivative that they give now.
    """
    signature = tuple((a.shape, a.dtype) for a in shapes), tuple(moving)

    def identify() -> tuple[Program, Modes]:
        modes = Modes(lambda *values: program.run(values[-1], values[:-1]), shapes, moving)
        key: Hashable = program
        if rules and (derivative := modes.forward or modes.reverse):
            deeper = set(filter(None, map(hidden_rule, equations(derivative.eqns)))) - rules
            if all(map(is_library_source, deeper)):  # or the second derivative could differ
                key = program.content(rules=False), jaxpr_key(derivative, rules=False)
        return _by_derivative.get((key, signature), lambda: Program((), (), object())), modes

    known, modes = _by_identity.get((program, signature), identify)
    # Compiled code holds `known`, and must find today's rules if it is traced again.
    known.instructions, known.outputs, known.modes = program.instructions, program.outputs, modes
    return known


def from_jaxpr(closed: Any, inline: bool = True) -> Traced:
    """A closed jaxpr as a program, with its constants lifted out.

    Without `inline`, a nested `jit` stays one instruction, and each literal becomes an array.
    """
    instructions: list[Instruction] = []
    scalars: list[float] = []
    arrays: list[Any] = []
    numbers = itertools.count()
    inputs = [Slot("input", i, aval.dtype) for i, aval in enumerate(closed.in_avals)]

    def captured(value: Any, dtype: np.dtype) -> Slot:
        arrays.append(value)
        return Slot("input", len(inputs) + len(arrays) - 1, dtype)

    def literal(atom: Any, is_exponent: bool) -> Slot:
        value, dtype = np.asarray(atom.val), atom.aval.dtype
        if value.ndim or not inline:
            return captured(value.astype(dtype), dtype)
        # XLA turns these powers into products and roots, if it can see them.
        if dtype.kind != "f" or (is_exponent and value in (-1, -0.5, 0.5, 2, 3)):
            return Slot("literal", value.item(), dtype)
        scalars.append(value.item())
        return Slot("scalar", len(scalars) - 1, dtype)

    def walk(closed: Any, operands: Sequence[Slot]) -> list[Slot]:
        slots = dict(zip(closed.invars, operands, strict=True))
        for variable, value in zip(closed.constvars, closed.consts, strict=True):
            slots[variable] = captured(value, variable.aval.dtype)

        def read(atom: Any, is_exponent: bool = False) -> Slot:
            return literal(atom, is_exponent) if is_literal(atom) else slots[atom]

        for equation in closed.eqns:
            primitive = equation.primitive
            power = primitive is lax.pow_p
            operands = [read(atom, power and i == 1) for i, atom in enumerate(equation.invars)]
            if inline and primitive.name == "jit":
                results = walk(equation.params["jaxpr"], operands)
            else:
                results = [Slot("result", next(numbers), v.aval.dtype) for v in equation.outvars]
                names = tuple(result.at for result in results)
                instructions.append(Instruction(primitive, equation.params, tuple(operands), names))
            slots.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in closed.outvars]

    outputs = walk(closed, inputs)
    return Traced(Program(instructions, outputs), np.array(scalars), arrays, closed.out_avals)


def without_jit(function: Any) -> Any:
    """The function inside a `jax.jit`, which would otherwise recall a stale trace."""
    return inspect.unwrap(function, stop=lambda f: not isinstance(f, JITTED))
