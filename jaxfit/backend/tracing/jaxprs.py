"""Reading JAX's jaxprs, and comparing them by content."""

import functools
import os
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The modules whose rules call a function of the user's.
_WRAPPERS = "control_flow", "custom_derivatives", "experimental"
# The parameters that hold a derivative rule, which is Python code that no jaxpr shows.
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")  # importing the class from `jax.extend` would add 40 ms


def equations(outer: Any) -> Iterator[Any]:
    """Each of some equations or instructions, and all those of the jaxprs inside them."""
    for equation in outer:
        yield equation
        for value in jax.tree.leaves(list(equation.params.values())):
            if hasattr(value, "eqns"):
                yield from equations(value.eqns)


def hidden_rule(equation: Any) -> str | None:
    """Where the derivative rule of this equation was written, unless it is JAX's own and pure."""
    if _is_root(equation):
        return f"custom_root at {_JAX_FOLDER}"
    if (names := _RULES.get(equation.primitive.name)) is None:
        return None
    source = equation.params[names[0]].debug_info.func_src_info or "?"
    own = f" at {_JAX_FOLDER}" in source and not any(name in source for name in _WRAPPERS)
    return None if own and equation.primitive.name == "custom_jvp_call" else source


def _is_root(equation: Any) -> bool:
    """From jax 0.12, `custom_root` is an object that holds functions, and prints its jaxpr."""
    return type(equation.params.get("_prim")).__name__ == "CustomRoot"


def params_key(equation: Any, rules: bool = True) -> Hashable:
    """What an equation's parameters hold. Without `rules`, only what decides its value."""
    params = (
        equation.params["_prim"].pp_params()
        if _is_root(equation) and not rules
        else dict(equation.params)
    )
    if (names := _RULES.get(equation.primitive.name)) and not (rules and hidden_rule(equation)):
        params.update(dict.fromkeys(names, params[names[0]].debug_info.func_src_info))
    return _value_key(params, rules)


def jaxpr_key(jaxpr: Any, rules: bool = True) -> Hashable:
    """A key that two jaxprs share only if they compute the same."""
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if is_literal(atom):
            return _value_key(np.asarray(atom.val), rules)
        return numbers.setdefault(atom, len(numbers)), atom.aval

    return (
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(
            (e.primitive, params_key(e, rules), *map(name, [*e.invars, *e.outvars]))
            for e in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
        _value_key(getattr(jaxpr, "consts", ()), rules),
    )


def _value_key(value: Any, rules: bool) -> Hashable:
    """Data are compared by content, and code as JAX compares it, which is mostly by identity."""
    if hasattr(value, "eqns"):
        return jaxpr_key(value, rules)
    if isinstance(value, tuple | list):
        return tuple([_value_key(item, rules) for item in value])
    if type(value) is dict:
        return tuple([(name, _value_key(item, rules)) for name, item in value.items()])
    if isinstance(value, jax.tree_util.PyTreeDef):  # Equinox keeps jaxprs in its nodes
        return _value_key((value.node_data(), value.children()), rules)
    if type(value) is functools.partial:
        return _value_key((value.func, value.args, value.keywords), rules)
    if isinstance(value, jax.core.Tracer):
        return object()
    if hasattr(value, "__array__") and not isinstance(value, type):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, _value_key(jax.random.key_data(value), rules)
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    # Equinox makes these anew for each trace. They raise its errors and arrange its outputs.
    function = getattr(value, "callback_func", type(value))
    origin = getattr(function, "__module__", None), getattr(function, "__name__", None)
    if origin[0] == "equinox._errors" or origin == ("equinox.internal._primitive", "Flatten"):
        return origin
    try:
        hash(value)
    except TypeError:
        return object()
    return value
