"""Bounds as `(lower, upper)` or in either of SciPy's forms, put in the shape of the start."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import is_traced


def lower_and_upper(x0: Any, bounds: Any) -> tuple[Any, Any]:
    """Two pytrees like `x0`, from `(lower, upper)`, a `Bounds`, or a pair for each parameter."""
    if hasattr(bounds, "lb"):
        lower, upper = (_from_flat(x0, side) for side in (bounds.lb, bounds.ub))
    elif _holds_pairs(x0, bounds):
        lower, upper = (_from_flat(x0, side) for side in _sides(*zip(*bounds, strict=True)))
    elif len(bounds) == 2:
        lower, upper = bounds
    else:
        raise ValueError(
            "bounds must be (lower, upper), a scipy.optimize.Bounds, or one (low, high) for each "
            f"entry of a flat x0, but it has {len(bounds)} entries"
        )
    return _like(x0, lower, -np.inf), _like(x0, upper, np.inf)


def _holds_pairs(x0: Any, bounds: Any) -> bool:
    """Whether `bounds` is SciPy's sequence of `(low, high)`, one for each entry of a vector."""
    count = sum(leaf.size for leaf in jax.tree.leaves(x0))
    if not (_is_flat(x0) and len(bounds) == count and all(map(_is_pair, bounds))):
        return False
    if count != 2:
        return True
    # With two parameters, both forms are two rows of two. A tuple of lists or arrays is never
    # SciPy's. Otherwise the numbers must rule one reading out.
    is_tuple = isinstance(bounds, tuple)
    if is_tuple and not all(isinstance(row, tuple) for row in bounds):
        return False
    if not is_traced(bounds):
        as_sides, as_pairs = np.array(_sides(*bounds)), np.array(_sides(*zip(*bounds, strict=True)))
        pairs_fit = _is_box(as_pairs, may_pin=not is_tuple)
        if not (pairs_fit and _is_box(as_sides, may_pin=is_tuple)) or np.all(as_sides == as_pairs):
            return pairs_fit
    raise ValueError(
        f"bounds={bounds} could be (lower, upper), or (low, high) for each of the two parameters: "
        "write ([low0, low1], [high0, high1]), or pass a scipy.optimize.Bounds"
    )


def _is_flat(x0: Any) -> bool:
    if type(x0) in (list, tuple):
        return all(getattr(entry, "shape", None) == () for entry in x0)
    return isinstance(x0, np.ndarray | Array) and x0.ndim <= 1


def _is_pair(entry: Any) -> bool:
    if isinstance(entry, list | tuple):
        return len(entry) == 2 and not any(np.ndim(limit) for limit in entry)
    return np.shape(entry) == (2,)


def _is_box(sides: np.ndarray, may_pin: bool) -> bool:
    """Whether anyone would mean these bounds. Equal ones may pin some parameters, but not all."""
    lower, upper = sides
    room = lower < upper
    return bool(room.all() or (may_pin and room.any() and np.all(lower <= upper)))


def _sides(lower: Any, upper: Any) -> tuple[list[Any], list[Any]]:
    """Both sequences, with None as an infinity."""
    return [-np.inf if a is None else a for a in lower], [np.inf if a is None else a for a in upper]


def _from_flat(x0: Any, side: Any) -> Any:
    """One limit for all, or one for each parameter in the order of `ravel_pytree`."""
    side = (jnp if is_traced(side) else np).asarray(side)
    if side.size == 1:
        return side.reshape(())
    if _is_flat(x0) or side.ndim > 1:
        return side
    flat, unravel = ravel_pytree(x0)
    if side.shape != flat.shape:
        raise ValueError(f"bounds have {side.size} entries, but x0 has {flat.size}")
    return unravel(side.astype(flat.dtype))


def with_dtype(value: Any, dtype: Any) -> Any:
    # NumPy where possible: an eager JAX operation costs as much as a solver step.
    if isinstance(value, Array):
        return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    return np.asarray(value, dtype)


def _is_none(value: Any) -> bool:
    return value is None


def _like(x0: Any, side: Any, default: float) -> Any:
    """One side of the bounds, broadcast to the structure and shapes of `x0`."""

    def broadcast(bound: Any, leaf: Any) -> Any:
        if bound is None or isinstance(bound, list | tuple):
            bound = jax.tree.map(lambda b: default if b is None else b, bound, is_leaf=_is_none)
            bound = (
                jnp.asarray(bound)
                if any(isinstance(b, Array) for b in jax.tree.leaves(bound))
                else bound
            )
        bound = with_dtype(bound, leaf.dtype)
        return (jnp if isinstance(bound, Array) else np).broadcast_to(bound, leaf.shape)

    def fill(part: Any, bound: Any) -> Any:
        return jax.tree.map(functools.partial(broadcast, bound), part)

    try:
        if isinstance(x0, np.ndarray | Array):
            return broadcast(side, x0)
        if type(x0) in (list, tuple) and (
            isinstance(side, list | tuple) or np.shape(side) == (len(x0),)
        ):
            side = type(x0)(side)
        return jax.tree.map(lambda b, part: fill(part, b), side, x0, is_leaf=_is_none)
    except ValueError as error:
        raise ValueError(f"bounds do not match the shape of x0: {error}") from None
