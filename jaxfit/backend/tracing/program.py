"""A traced function, split into a comparable program and the constants that it captured.

`jit` keyed on a function returns a stale answer once a global that it reads changes,
and compiles again for every new lambda. Keyed on a `Program` it does neither.
"""

import inspect
import os
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.tracing import dispatch
from jaxfit.backend.tracing.dispatch import ASSIGNMENT, CONVERSION, Proxy, Untraceable
from jaxfit.backend.tracing.rules import FORWARD_RULES, correlation, is_plain_correlation

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = "equinox", "jax", "jaxfit", "numpy", "pandas", "scipy"
_MIXED = (
    "A call of NumPy or SciPy cannot take the result of a call of JAX, nor the reverse: "
    "write the whole function with numpy, or the whole of it with jax.numpy"
)
_REMEDIES: dict[type, str] = {
    jax.errors.TracerBoolConversionError: (
        "if, and, or, min and max need plain numbers: write np.where(condition, a, b), "
        "&, |, np.minimum or np.maximum (jnp.where and so on with jax.numpy)"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "A boolean index changes the shape: write np.where(condition, a, b) or jnp.where"
    ),
    jax.errors.TracerArrayConversionError: _MIXED,
    jax.errors.TracerIntegerConversionError: "A count or an index cannot depend on a parameter",
    jax.errors.ConcretizationTypeError: (
        "math's functions, float, int, a size and an entry of a plain array need plain numbers: "
        "write np.exp (or jax.numpy's) for math.exp, and build arrays with np.where or np.stack"
    ),
}
_JITTED, _CONVOLUTION = type(jax.jit(abs)), lax.conv_general_dilated_p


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


class Program:
    """Straight-line code. Two programs are equal only if they compute the same function."""

    def __init__(self, instructions: Sequence[Instruction], outputs: Sequence[Slot]) -> None:
        self.instructions, self.outputs = tuple(instructions), tuple(outputs)
        self._key = (
            tuple((i.primitive, _params_key(i), *i[2:]) for i in instructions),
            self.outputs,
        )
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __call__(self, scalars: Any, inputs: Sequence[Any], forward: bool = False) -> list[Array]:
        """Evaluate. `forward` swaps in the rules that serve forward-mode derivatives only."""
        results: dict[int, Any] = {}
        sources: dict[str, Any] = {"input": inputs, "scalar": scalars, "result": results}

        def read(slot: Slot) -> Array:
            if slot.kind == "literal":
                return np.asarray(slot.at, slot.dtype)  # type: ignore[return-value]
            value = sources[slot.kind][slot.at]
            return value if value.dtype == slot.dtype else value.astype(slot.dtype)

        for primitive, params, slots, names in self.instructions:
            operands = [read(slot) for slot in slots]
            if primitive is lax.select_n_p:  # pointwise programs drop their broadcasts
                operands = list(jnp.broadcast_arrays(*operands))
            if forward and primitive in FORWARD_RULES and slots[0].dtype.kind == "f":
                answer = FORWARD_RULES[primitive](*operands)
            elif forward and primitive is _CONVOLUTION and is_plain_correlation(params, *operands):
                answer = correlation(operands[0], operands[1], params["padding"][0])
            else:
                if forward and "precision" in params and slots[0].dtype == np.float32:
                    params = {**params, "precision": (lax.Precision.HIGHEST,) * 2}  # not TF32
                answer = primitive.bind(*operands, **primitive.get_bind_params(params))
            results.update(
                zip(names, answer if primitive.multiple_results else [answer], strict=True)
            )
        return [jnp.asarray(read(slot)) for slot in self.outputs]


class Traced(NamedTuple):
    """`program(scalars, [*arguments, *arrays])` equals the function of `arguments`."""

    program: Program
    scalars: np.ndarray  # the float literals, so that changing one compiles nothing
    arrays: list[Any]  # captured arrays, which may be tracers
    outputs: list[Any]  # the shape and dtype of each output


def trace(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Run `function` on placeholders shaped like `arguments`, bypassing JAX's trace cache."""
    closed = _jaxpr(function, arguments)
    instructions: list[Instruction] = []
    scalars: list[float] = []
    arrays: list[Any] = []
    count = 0

    def inline(closed: Any, operands: Sequence[Slot]) -> list[Slot]:
        nonlocal count
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            slots[variable] = Slot("input", len(inputs) + len(arrays), _dtype(variable))
            arrays.append(value)

        def read(atom: Any, is_exponent: bool = False) -> Slot:
            if not _is_literal(atom):
                return slots[atom]
            value, dtype = np.asarray(atom.val), _dtype(atom)
            if value.ndim:
                arrays.append(value)
                return Slot("input", len(inputs) + len(arrays) - 1, dtype)
            # XLA turns these powers into products and roots, if it can see them.
            if dtype.kind != "f" or (is_exponent and value in (-1, -0.5, 0.5, 2, 3)):
                return Slot("literal", value.item(), dtype)
            scalars.append(value.item())
            return Slot("scalar", len(scalars) - 1, dtype)

        for equation in jaxpr.eqns:
            primitive = equation.primitive
            power = primitive is lax.pow_p
            operands = [read(atom, power and i == 1) for i, atom in enumerate(equation.invars)]
            if primitive.name == "jit":
                results = inline(equation.params["jaxpr"], operands)
            else:
                names = tuple(range(count, count + len(equation.outvars)))
                count += len(names)
                instructions.append(Instruction(primitive, equation.params, tuple(operands), names))
                dtypes = (_dtype(variable) for variable in equation.outvars)
                results = [Slot("result", *pair) for pair in zip(names, dtypes, strict=True)]
            slots.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    inputs = [Slot("input", i, aval.dtype) for i, aval in enumerate(closed.in_avals)]
    outputs = inline(closed, inputs)
    # A trace outlives its call, and the user may write to a NumPy array meanwhile.
    arrays = [array if isinstance(array, Array) else np.array(array) for array in arrays]
    return Traced(Program(instructions, outputs), np.array(scalars), arrays, closed.out_avals)


def _jaxpr(function: Callable[..., Any], arguments: Sequence[Any], proxies: bool = False) -> Any:
    """Trace with JAX's own tracers, and if NumPy refuses those, with proxies."""
    call = dispatch.with_proxies(function) if proxies else function
    try:
        closed = jax.make_jaxpr(lambda *values: call(*values))(*arguments)
        # A plain constant is what a model's own `except` returns once NumPy has refused.
        plain = [_is_literal(v) or v in closed.jaxpr.constvars for v in closed.jaxpr.outvars]
        if proxies or not (plain and all(plain)):
            return closed
    except (TypeError, ValueError, IndexError) as error:
        if (remedy := _remedy(error)) is None:
            raise
        if proxies or remedy is not _MIXED:
            line, names = _users_place(error)
            with dispatch.converting(names if proxies else {}) as changed:
                if changed:
                    return _jaxpr(function, arguments, proxies=True)
            raise TypeError(f"cannot trace {line}\n{remedy}") from error
    return _jaxpr(function, arguments, proxies=True)


def _remedy(error: BaseException) -> str | None:
    """What to write instead, or None if the function would fail on plain numbers too."""
    if isinstance(error, Untraceable):
        return str(error)
    if type(error) in _REMEDIES:
        return _REMEDIES[type(error)]
    if "JAX arrays are immutable" in str(error):
        return f"{ASSIGNMENT}. With jax.numpy, write y = y.at[i].set(new)"
    if "__jax_array__" in str(error) or repr(Proxy) in str(error):
        return _MIXED
    if f"of type {Proxy.__name__}" in str(error):  # a ufunc on np.array([a, b])
        return CONVERSION
    return _remedy(error.__cause__) if error.__cause__ else None


def _users_place(error: BaseException) -> tuple[str, dict[str, Any]]:
    """The innermost line in the traceback that is in none of the libraries, and its globals."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            (place,) = traceback.StackSummary.extract(iter([(frame, line)]))
            text = f"{place.name}, at line {line} of {place.filename}:\n    {place.line}"
            return text, frame.f_globals
    return "the function.", {}


def without_jit(function: Any) -> Any:
    """The function inside a `jax.jit`, which would otherwise recall a stale trace."""
    return inspect.unwrap(function, stop=lambda f: not isinstance(f, _JITTED))


def _is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")  # importing the class from `jax.extend` would add 40 ms


def _dtype(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _params_key(equation: Any) -> Hashable:
    params = dict(equation.params)
    if equation.primitive.name == "custom_jvp_call":
        # JAX's own rules are pure. A user's may read anything, so it never compares equal.
        source = params["jvp_jaxpr_fun"].debug_info.func_src_info or ""
        own = f" at {_JAX_FOLDER}" in source and "custom_derivatives" not in source  # not a wrapper
        params["jvp_jaxpr_fun"] = source if own else object()
    return tuple((name, _value_key(value)) for name, value in params.items())


def _value_key(value: Any) -> Hashable:
    """A key by content. Anything whose behaviour is hidden gets a key that matches nothing."""
    if hasattr(value, "eqns"):
        return _jaxpr_key(getattr(value, "jaxpr", value)), _value_key(getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return tuple(map(_value_key, value))
    if isinstance(value, jax.core.Tracer) or (callable(value) and not isinstance(value, _PLAIN)):
        return object()
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()
    return value


_PLAIN = type, jax.sharding.Mesh, jax.sharding.AbstractMesh  # callable, but only data


def _jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if _is_literal(atom):
            return _value_key(np.asarray(atom.val))
        return numbers.setdefault(atom, len(numbers)), atom.aval

    return (
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(
            (e.primitive, _params_key(e), *map(name, [*e.invars, *e.outvars])) for e in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )
