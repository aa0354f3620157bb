"""Whether a function is sure to have no kinks."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from jaxfit.backend.tracing.jaxprs import equations, is_literal
from jaxfit.backend.tracing.primitives import LINEAR_MAPS, PRODUCTS, SUMS, TRANSCENDENTAL

# A selection is smooth, because it is the comparison before it that makes a kink.
_SMOOTH = (SUMS | PRODUCTS | LINEAR_MAPS | TRANSCENDENTAL).union(
    ("complex", "conj", "div", "imag", "integer_pow", "pow", "rsqrt", "square", "faddeeva"),
    ("custom_jvp_call", "jit", "optimization_barrier", "scan", "split", "unstack"),
)


def are_smooth(operations: Iterable[Any]) -> bool:
    """Whether all these equations or instructions are known to be smooth."""
    return _SMOOTH.issuperset(part.primitive.name for part in equations(operations))


def is_smooth(function: Callable[[Array], Array], x: Array) -> bool:
    """Whether everything that depends on x goes through operations that are known to be smooth."""
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(x.shape, x.dtype))
    moving = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(not is_literal(atom) and atom in moving for atom in equation.invars):
            if not are_smooth([equation]):
                return False
            moving.update(equation.outvars)
    return True
