"""Computing once what the columns of a Jacobian have in common.

Each column is traced with its own copy of the model. XLA merges those copies only as far as the
first barrier, and then repeats an exponential or a logarithm in every kernel that reads it.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxfit.backend.devices import on_cpu
from jaxfit.backend.tracing.jaxprs import is_literal, params_key
from jaxfit.backend.tracing.primitives import TRANSCENDENTAL

_DEAR = TRANSCENDENTAL | {"atan2", "cbrt", "pow"}


def without_repeats[T](function: Callable[[], T]) -> T:
    """`function()`, with each repeated operation done once, and on a CPU each dear one stored."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    done: dict[Any, Any] = {}
    stored = _DEAR if on_cpu() else ()

    def read(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    def name(atom: Any) -> Any:
        return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal(atom) else id(values[atom])

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        settings = tuple(params.items()) if primitive.name == "jit" else params_key(equation, False)
        key = primitive, settings, *map(name, equation.invars), object() if equation.effects else 0
        if key not in done:
            answer = primitive.bind(
                *map(read, equation.invars), **primitive.get_bind_params(params)
            )
            done[key] = lax.optimization_barrier(answer) if primitive.name in stored else answer
        answers = done[key] if primitive.multiple_results else [done[key]]
        values.update(zip(equation.outvars, answers, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))
