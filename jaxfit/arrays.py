"""Arrays and pytrees, as every layer takes and handles them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Values = Any  # a JAX or NumPy array, a number, or nested lists of numbers


def as_array(value: Values, name: str, ndim: int | None = None) -> Any:
    """A real array; NumPy where possible, since an eager JAX operation costs as much as a fit."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    if not isinstance(value, Array):
        try:
            value = _from_frame(value, name) if hasattr(value, "to_numpy") else np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}")
    if not value.dtype.isnative:  # as from a FITS file
        value = value.astype(value.dtype.newbyteorder("="))
    if ndim is not None and (value.ndim != ndim or value.size == 0):
        wanted = ("a scalar", "a non-empty vector", "a non-empty matrix")[ndim]
        raise ValueError(f"{name} must be {wanted}, but it has shape {value.shape}")
    return value


def _from_frame(table: Any, name: str) -> np.ndarray:
    """A frame or series of pandas or polars, with booleans as numbers and missing values as NaN."""
    values = np.asarray(table)
    if values.dtype != object:
        return values
    if (labels := column_names(table)) is not None:
        series = (
            table.get_columns() if hasattr(table, "get_columns") else (s for _, s in table.items())
        )
        parts = [
            as_array(s, f"column {label!r} of {name}")
            for label, s in zip(labels, series, strict=True)
        ]
        return np.column_stack(parts)
    if (is_missing := getattr(table, "isna", getattr(table, "is_null", None))) is None:
        return values
    return np.array(np.where(is_missing(), np.nan, values).tolist())


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The labels of a frame's columns, or None for anything else."""
    return (
        tuple(table.columns) if hasattr(table, "columns") and hasattr(table, "to_numpy") else None
    )


def by_name(table: Any, names: tuple[Any, ...] | None, name: str) -> Any:
    """The columns `names` of a frame, in that order. Without names on both sides, `table`."""
    found = column_names(table)
    if names is None or found is None or found == names:
        return table
    if missing := [label for label in names if label not in found]:
        raise ValueError(f"{name} lacks the columns {missing}: it has {list(found)}")
    if repeated := {label for label in names if names.count(label) + found.count(label) > 2}:
        raise ValueError(
            f"the columns {list(repeated)} of {name} cannot be told apart: rename them"
        )
    return table[list(names)]


def dates_of(series: Any) -> Any:
    """The index of a pandas Series of several times, with their `freq` if any. Otherwise None."""
    index: Any = getattr(series, "index", None)
    if not hasattr(index, "freq") or len(index) < 2:
        return None
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return index if index.freq else type(index)(index, freq="infer")


def is_float64_on() -> bool:
    """Whether JAX's 64-bit mode is on here, for good or inside a scope."""
    return jax.enable_x64.value


def is_strict() -> bool:
    """Whether the user has JAX object to mixing ranks or dtypes."""
    ranks, dtypes = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value
    return ranks != "allow" or dtypes != "standard"


def leniently[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function` under JAX's usual rules of promotion, whatever the user's own code runs under."""

    @functools.wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **named)

    return call


def floating(*arrays: Any) -> Any:
    """The dtype to work in: that of the floating arrays, and at least float32."""
    dtypes = [jax.dtypes.canonicalize_dtype(a.dtype) for a in arrays]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return jnp.result_type(np.float32, *floats) if floats else jnp.result_type(float)


def namespace(*values: Any) -> Any:
    """NumPy, unless one of the values is JAX's."""
    for value in values:
        if type(value) is not np.ndarray and isinstance(value, jax.Array):
            return jnp
    return np


def whole(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def select(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def only_when[T](needed: Array, compute: Callable[..., T], otherwise: T, *inputs: Any) -> T:
    """`compute(*inputs)` or `otherwise`. Unlike `cond`, this loop is skipped under `vmap` too."""

    def once(carry: tuple[Array, T]) -> tuple[Array, T]:
        # Untied from the loop's state, the work would be hoisted out of it, and always done.
        return jnp.array(False), compute(*lax.optimization_barrier((inputs, carry[0]))[0])

    return lax.while_loop(lambda carry: carry[0], once, (needed, otherwise))[1]


def repeat[T](count: int, body: Callable[[Array, T], T], state: T) -> T:
    """`lax.fori_loop` from zero, which stays a loop where `jit` is switched off."""
    disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    with jax.disable_jit(False):
        return lax.fori_loop(np.int32(0), np.int32(count), jax.disable_jit(disabled)(body), state)


def static[T](default: T) -> T:
    """A setting that changes the compiled program. All other fields are pytree leaves."""
    return field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def pytree_class[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree, so a new value in it compiles nothing."""
    return as_pytree(dataclass(frozen=True, kw_only=True)(cls))


def as_pytree[T](cls: type[T]) -> type[T]:
    """Register a dataclass. With `register_dataclass`, classes of like fields have equal
    structures, so that on a collision of hashes `jit` runs one solver in place of another.
    """
    every = [(f.name, f.metadata.get("static")) for f in fields(cls)]  # type: ignore[arg-type]
    leaves, settings = ([name for name, kind in every if kind is k] for k in (None, True))
    defaults = {name: getattr(cls, name, None) for name in leaves + settings}
    keys = [*map(jax.tree_util.GetAttrKey, leaves)]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        values = defaults | vars(node)  # an older pickle may lack a field
        return [values[name] for name in leaves], tuple([values[name] for name in settings])

    def with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, fixed = flatten(node)
        return [*zip(keys, children, strict=True)], fixed

    def unflatten(fixed: Any, children: Any) -> T:
        return cls(**dict(zip(leaves + settings, (*children, *fixed), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
