"""Loops, branches and callbacks, and the meter that lets a long run be given up."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jax.dtypes import canonicalize_dtype

from jaxfit.backend.callbacks import InPlace
from jaxfit.backend.interpreter.rules import dtype_of, require

# A `pure_callback` is no faster from compiled code, and the hand-off makes it slower.
_CALLBACK_CREDIT = 1_000_000


class Exhausted(Exception):
    """The run has cost, or is about to cost, more than it was allowed."""


class Meter:
    """Counts the cost of one run."""

    __slots__ = "limit", "spent"

    def __init__(self, limit: float) -> None:
        self.limit, self.spent = limit, 0.0

    def foresee(self, cost: float) -> None:
        if self.spent + cost > self.limit:
            raise Exhausted


class Body(Protocol):
    """A translated jaxpr. `cost` leaves out any loops and branches inside it."""

    @property
    def cost(self) -> float: ...

    def run(self, meter: Meter, *operands: Any) -> Any: ...


Translator = Callable[[Any], Body]


def _while(equation: Any, translated: Translator) -> Callable[..., Any]:
    params = equation.params
    test, body = translated(params["cond_jaxpr"]), translated(params["body_jaxpr"])
    first = params["cond_nconsts"]
    last = first + params["body_nconsts"]
    batched = params["cond_jaxpr"].outvars[0].aval.shape != ()

    def loop(meter: Meter, *operands: Any) -> Any:
        limits, constants, state = operands[:first], operands[first:last], operands[last:]
        while test.run(meter, *limits, *state)[0]:
            state = body.run(meter, *constants, *state)
        return state

    def loop_in_lanes(meter: Meter, *operands: Any) -> Any:
        """Under `vmap`, a lane that has finished keeps its state while the others go on."""
        limits, constants, state = operands[:first], operands[first:last], operands[last:]
        while (going := test.run(meter, *limits, *state)[0]).any():
            old, state = state, body.run(meter, *constants, *state)
            if not going.all():
                pairs = zip(state, old, strict=True)
                state = tuple(np.where(going.T, new.T, kept.T).T for new, kept in pairs)
        return state

    return loop_in_lanes if batched else loop


def _scan(equation: Any, translated: Translator) -> Callable[..., Any]:
    jaxpr, length = equation.params["jaxpr"], equation.params["length"]

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # The operands are constants, the carry and then stacks. The results are the last two.
    carried, last = (
        unstacked(equation.outvars, jaxpr.outvars),
        unstacked(equation.invars, jaxpr.invars),
    )
    blanks = [(var.aval.shape, dtype_of(var)) for var in equation.outvars[carried:]]
    body, order = translated(jaxpr), range(length)[:: -1 if equation.params["reverse"] else 1]

    def scan(meter: Meter, *operands: Any) -> Any:
        meter.foresee(length * body.cost)
        constants, carry = operands[: last - carried], operands[last - carried : last]
        stacks, filled = operands[last:], [np.empty(*blank) for blank in blanks]
        for i in order:
            results = body.run(meter, *constants, *carry, *[stack[i] for stack in stacks])
            carry = results[:carried]
            for stack, row in zip(filled, results[carried:], strict=True):
                stack[i] = row
        return *carry, *filled

    return scan


def _cond(equation: Any, translated: Translator) -> Callable[..., Any]:
    branches = [translated(branch) for branch in equation.params["branches"]]
    return lambda meter, index, *operands: branches[index].run(meter, *operands)


def _call(equation: Any, translated: Translator) -> Callable[..., Any]:
    return translated(equation.params["jaxpr"]).run


def _callback(equation: Any, translated: Translator) -> Callable[..., Any]:
    """By now `vmap` has applied its method, so this is one call on whatever shapes it left."""
    wanted = [(var.aval.shape, dtype_of(var)) for var in equation.outvars]
    require(all(isinstance(var.aval.dtype, np.dtype) for var in equation.invars), equation)

    def call(meter: Meter, *operands: Any) -> Any:
        meter.spent -= _CALLBACK_CREDIT
        # Copies both ways, since the function may write to its arguments or reuse its results.
        results = [*map(np.array, equation.params["callback"](*map(np.array, operands)))]
        found = [(result.shape, canonicalize_dtype(result.dtype)) for result in results]
        if found != wanted:
            raise RuntimeError(f"a callback returned shapes and dtypes {found}, not {wanted}")
        return [a.astype(dtype, copy=False) for a, (_, dtype) in zip(results, wanted, strict=True)]

    return call


def _in_place(equation: Any, translated: Translator) -> Callable[..., Any]:
    """Only for our own callbacks, since another may need what XLA tells it of the call."""
    wanted = [(var.aval.shape, dtype_of(var)) for var in equation.outvars]
    require(isinstance(callback := equation.params["callback"], InPlace), equation)

    def call(meter: Meter, *operands: Any) -> Any:
        callback(None, outputs := [np.empty(*each) for each in wanted], *operands)
        return outputs

    return call


# Each takes an equation and a translator, and gives a function of a meter and the operands.
CONTROL = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "jit": _call,
    "pure_callback": _callback,
    "buffer_callback": _in_place,
}
