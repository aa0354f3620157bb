"""How much memory and work one call of a function takes, from its jaxpr."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxfit.backend.tracing.jaxprs import equations
from jaxfit.backend.tracing.primitives import FACTORISATIONS


class Sizes(NamedTuple):
    array: int  # the elements of the largest array
    factoring: int  # the operations in the largest factorisation, roughly


def sizes(function: Callable[..., Any], *arguments: Any) -> Sizes:
    largest = work = 1
    for equation in equations(jax.make_jaxpr(function)(*arguments).eqns):
        size = max((getattr(v.aval, "size", 1) for v in equation.outvars), default=1)
        largest = max(largest, size)
        if equation.primitive.name in FACTORISATIONS:
            work = max(work, size * min(equation.invars[0].aval.shape[-2:]))
    return Sizes(largest, work)
