"""From a jaxpr to a Python function of straight-line NumPy.

Calling NumPy costs more than the arithmetic of a small fit, so the aim is few calls. Nested
calls are inlined, constants are folded, a repeated expression is computed once, an unused one
is dropped, and a broadcast is put off until something other than arithmetic needs it.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.backend.interpreter import factorisations, fourier, indexing, keys, shapes  # noqa: F401
from jaxfit.backend.interpreter.control import CONTROL, Exhausted, Meter
from jaxfit.backend.interpreter.elementwise import ELEMENTWISE, form_of
from jaxfit.backend.interpreter.rules import CALL, PARAMETERS, RULES, Step, dtype_of, require
from jaxfit.backend.tracing.jaxprs import is_literal

SUBROUTINE = "jaxfit_subroutine"  # the name of a call that is translated apart, and only once

_SCALAR = 100  # the cost of an operator on scalars
_MOST_FOLDED = 20 * CALL  # a costlier constant is left for the meter to count
_MOST_UNROLLED = 6  # steps of a short loop, in which what depends on the counter is then folded
_LARGE = 1024  # elements; such an array is freed after its last use, so its memory stays in cache

# Hints to the compiler and to differentiation, which return their operands.
_IDENTITIES = {"copy", "name", "optimization_barrier", "stop_gradient", "xla_metadata_value"}
# Operations that only move elements, and so leave a broadcast scalar as it is.
_MOVES = {"broadcast_in_dim", "reshape", "rev", "slice", "squeeze", "tile", "transpose"}
# The parameter that holds the program of each kind of call.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def to_host(value: Any, variable: Any) -> Any:
    """An argument or a constant as the interpreter holds it. NumPy's scalars are its fastest."""
    dtype = dtype_of(variable)
    if variable.aval.dtype == jax.dtypes.float0:
        return np.zeros(variable.aval.shape, dtype)
    if dtype != variable.aval.dtype:
        return keys.packed(np.asarray(jax.random.key_data(value)))
    return np.asarray(value, dtype)[()]


class Block:
    """A jaxpr, which is translated when it is first needed: many branches never are."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = weakref.ref(jaxpr)

    @functools.cached_property
    def _function(self) -> tuple[Callable[..., Any], float]:
        with np.errstate(all="ignore"):
            return _Writer().function(self._jaxpr())

    @property
    def cost(self) -> float:
        return self._function[1]

    def run(self, meter: Meter, *operands: Any) -> Any:
        """The results, as a tuple. They may share memory with operands and constants."""
        function, cost = self._function
        if meter.spent + cost > meter.limit:
            raise Exhausted
        meter.spent += cost
        return function(meter, *operands)


_blocks: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()


def block_of(jaxpr: Any) -> Block:
    """The one translation of `jaxpr`, which lasts as long as JAX keeps that."""
    return _blocks.setdefault(jaxpr, Block(jaxpr))


class _Value(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as it is held: (), or with ones on the axes yet to be broadcast


class _Line(NamedTuple):
    results: list[_Value]
    unpacks: bool
    expression: str
    operands: Sequence[_Value]
    cost: float


class _Writer:
    """Writes one function. A value is constant if its name is among the function's globals."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {"np": np}
        self.lines: list[_Line] = []
        self.known: dict[Any, Any] = {}
        self.numbers = itertools.count()

    def function(self, jaxpr: Any) -> tuple[Callable[..., Any], float]:
        """The function of a meter and the operands, and its cost."""
        inputs = [self._fresh(var.aval.shape) for var in jaxpr.invars]
        outputs = self._whole(self._inline(jaxpr, inputs), jaxpr.outvars)
        backwards, needed, cost = [f"return ({_listed(outputs)})"], set(outputs), float(CALL)
        for line in reversed(self.lines):
            if needed.isdisjoint(line.results):
                continue
            last_used = {v for v in line.operands if v not in needed and v.name not in self.globals}
            if freed := [value for value in last_used if math.prod(value.shape) >= _LARGE]:
                backwards.append(f"del {_listed(freed)}")
            targets = _listed(line.results) if line.unpacks else line.results[0].name
            backwards.append(f"{targets} = {line.expression}")
            needed.update(line.operands)
            cost += line.cost
        source = "\n ".join([f"def run(meter, {_listed(inputs)}):", *reversed(backwards)])
        exec(compile(source, "<jaxfit's interpreter>", "exec"), self.globals)
        return self.globals.pop("run"), cost

    def _inline(self, jaxpr: Any, operands: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[var] = self._constant(to_host(constant, var))

        def read(atom: Any) -> _Value:
            return self._constant(to_host(atom.val, atom)) if is_literal(atom) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, operands: list[_Value]) -> Sequence[_Value]:
        name, params = equation.primitive.name, equation.params
        if name in ELEMENTWISE or name in RULES:
            require(PARAMETERS.issuperset(params), equation)
        if name in ELEMENTWISE:
            return self._elementwise(equation, operands)
        if name in _IDENTITIES or (name in _MOVES and not operands[0].shape):
            return operands
        if name == "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(params["shape"])))
            require(list(sizes) == sorted(sizes), equation)
            code = "{0}" if shape == operands[0].shape else f"{{0}}.reshape({shape})"
            return self._emit(code, operands, [shape], CALL / 3)
        if name in CALLS and params.get("name") != SUBROUTINE:
            return self._inline(params[CALLS[name]], operands)
        if name == "custom_linear_solve":
            edges = [*itertools.accumulate(params["const_lengths"])]
            used = operands[edges[1] : edges[2]] + operands[edges[3] :]
            return self._inline(params["jaxprs"].solve, used)
        if name == "platform_index":
            fitting = (i for i, p in enumerate(params["platforms"]) if p is None or "cpu" in p)
            return [self._constant(np.int32(next(fitting)))]
        if name == "cond" and operands[0].name in self.globals:
            return self._inline(params["branches"][self.globals[operands[0].name]], operands[1:])
        if name == "scan" and params["length"] <= _MOST_UNROLLED and _only_carries(equation):
            first = len(operands) - len(equation.outvars)
            fixed, carry = operands[:first], operands[first:]
            for _ in range(params["length"]):
                carry = self._inline(params["jaxpr"], fixed + carry)
            return carry
        if name == "device_put" and not any(params["devices"]):
            return operands
        return self._on_whole_arrays(equation, self._whole(operands, equation.invars))

    def _elementwise(self, equation: Any, operands: list[_Value]) -> Sequence[_Value]:
        form, held = form_of(equation), {value.shape for value in operands} - {()}
        if not held:
            code = form.scalar or form.code
            cost = _SCALAR if isinstance(code, str) and "(" not in code else CALL
            return self._emit(code, operands, [()], cost)
        shape = held.pop() if len(held) == 1 else np.broadcast_shapes(*held)
        if form.scalar and equation.primitive.name == "select_n" and not operands[0].shape:
            cases = [self._broadcast(value, shape) for value in operands[1:]]
            return self._emit(form.scalar, [operands[0], *cases], [shape], _SCALAR)
        return self._emit(form.code, operands, [shape], CALL + form.weight * math.prod(shape))

    def _on_whole_arrays(self, equation: Any, operands: list[_Value]) -> Sequence[_Value]:
        name, several = equation.primitive.name, equation.primitive.multiple_results
        require(name in CONTROL or name in RULES, name)
        for var in equation.outvars:
            dtype_of(var)  # which refuses a dtype that NumPy lacks
        results = [var.aval.shape for var in equation.outvars]
        if name in CONTROL:
            function, meter = CONTROL[name](equation, block_of), _Value("meter", ())
            return self._emit(function, [meter, *operands], results, CALL, several)
        step: Step = RULES[name](equation, **equation.params)
        cost = step.cost or CALL + max(map(math.prod, [*results, *(v.shape for v in operands)]))
        return self._emit(step.code, operands, results, cost, several)

    def _emit(
        self,
        code: str | Callable[..., Any],
        operands: Sequence[_Value],
        held: list[tuple[int, ...]],
        cost: float,
        unpacks: bool = False,
    ) -> Sequence[_Value]:
        """The results of `code`, whose shapes will be `held`."""
        if code == "{0}":
            return operands[:1]
        names = [value.name for value in operands]
        if isinstance(code, str):
            expression = code.format(*names)
        else:
            expression = f"{self._global(code, code)}({', '.join(names)})"
        if expression in self.known:
            return self.known[expression]
        if cost <= _MOST_FOLDED and all(name in self.globals for name in names):
            answer = eval(expression, self.globals)
            results = [self._constant(part[()]) for part in (answer if unpacks else [answer])]
        else:
            results = [self._fresh(shape) for shape in held]
            self.lines.append(_Line(results, unpacks, expression, operands, cost))
        self.known[expression] = results
        return results

    def _whole(self, values: Sequence[_Value], atoms: Sequence[Any]) -> list[_Value]:
        return [self._broadcast(v, a.aval.shape) for v, a in zip(values, atoms, strict=True)]

    def _broadcast(self, value: _Value, shape: tuple[int, ...]) -> _Value:
        if value.shape == shape:
            return value
        size = math.prod(shape)
        if size == math.prod(value.shape):
            return self._emit(f"{{0}}.reshape({shape})", [value], [shape], CALL)[0]
        if size < _LARGE:  # filling is quicker than making a view
            return self._emit(f"np.full({shape}, {{0}})", [value], [shape], 2 * CALL)[0]
        return self._emit(f"np.broadcast_to({{0}}, {shape})", [value], [shape], 5 * CALL)[0]

    def _fresh(self, shape: tuple[int, ...]) -> _Value:
        return _Value(f"v{next(self.numbers)}", shape)

    def _constant(self, value: Any) -> _Value:
        key = (value.dtype, value.shape, value.tobytes()) if value.size < _LARGE else id(value)
        return _Value(self._global(key, value), value.shape)

    def _global(self, key: Any, value: Any) -> str:
        if key not in self.known:
            self.known[key] = name = f"g{next(self.numbers)}"
            self.globals[name] = value
        return self.known[key]


def _only_carries(scan: Any) -> bool:
    """Whether a scan has a short body, and neither reads nor fills a stack."""
    body = scan.params["jaxpr"]
    pairs = zip([*scan.invars, *scan.outvars], [*body.invars, *body.outvars], strict=True)
    return len(body.eqns) < 50 and all(a.aval.ndim == b.aval.ndim for a, b in pairs)


def _listed(values: Sequence[_Value]) -> str:
    return "".join(f"{value.name}, " for value in values)
