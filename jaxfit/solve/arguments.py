"""The user's start, bounds and function, checked and put in one form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.tracing.program import Traced, trace, without_jit
from jaxfit.backend.tracing.reuse import recall
from jaxfit.backend.tracing.snapshot import UNKNOWN, snapshot
from jaxfit.solve.bounds import lower_and_upper, with_dtype


def start_and_bounds(x0: Any, bounds: Any) -> tuple[Any, Any]:
    """Floating arrays of one dtype, with each side of the bounds shaped like `x0`."""
    x0 = _floating(x0)
    return x0, None if bounds is None else lower_and_upper(x0, bounds)


def first_rows(args: Any, count: int) -> Any:
    """`args` with each array of one or more dimensions cut to a mini-batch."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(args) if _has_rows(leaf)}
    if len(lengths) != 1:
        raise ValueError(
            f"mini-batches need arrays of one length in args, not of {sorted(lengths)}: "
            "let the objective close over whatever is not data"
        )
    if not 0 < count <= min(lengths):
        raise ValueError(f"batch_size must be between 1 and {min(lengths)}, not {count}")
    return jax.tree.map(lambda leaf: leaf[:count] if _has_rows(leaf) else leaf, args)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | Array) and leaf.ndim > 0


def traced_with(
    function: Callable[..., Any], x0: Any, args: Any, has_aux: bool = False
) -> tuple[Traced, list[Any]]:
    """Trace with the arrays in `args` as inputs; its other leaves stay Python values."""
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(value,)")
    function = without_jit(function)
    leaves, structure = jax.tree.flatten((x0, args))
    is_array = [isinstance(leaf, np.ndarray | Array) for leaf in leaves]
    arrays = [leaf for leaf, flag in zip(leaves, is_array, strict=True) if flag]
    others = tuple(None if flag else leaf for leaf, flag in zip(leaves, is_array, strict=True))

    def call(*values: Array) -> Any:
        given = iter(values)
        x, args = jax.tree.unflatten(structure, [next(given) if o is None else o for o in others])
        return _without_aux(function(x, *args)) if has_aux else function(x, *args)

    # A custom pytree node may have methods that read anything.
    state = (UNKNOWN,) if "CustomNode" in str(structure) else snapshot((function, others))
    key = structure, has_aux, tuple(map(jax.typeof, arrays))
    traced = recall(state, key, lambda: trace(call, *arrays))
    return traced, arrays[len(jax.tree.leaves(x0)) :]


def _without_aux(outputs: Any) -> Any:
    if not (isinstance(outputs, tuple | list) and len(outputs) == 2):
        raise TypeError("with has_aux=True, the function must return a pair (value, aux)")
    return outputs[0]


def _floating(x0: Any) -> Any:
    """Each leaf as a real floating array. Python numbers follow the arrays beside them."""
    leaves = jax.tree.leaves(x0)
    if not sum(np.size(leaf) for leaf in leaves):
        raise ValueError("x0 holds no parameters")
    dtype = jnp.result_type(float, *leaves)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"x0 must be real, not {dtype}: pass real and imaginary parts separately")
    return jax.tree.map(lambda leaf: with_dtype(leaf, dtype), x0)
