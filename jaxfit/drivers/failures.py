"""Derivatives of an answer that may have failed: NaN where it is used, and zero where it is not.

The chain rule multiplies a failure's NaN by the zero that masks it, which gives NaN, and so
one bad member of a `vmap` would spoil a gradient that all share. Here the derivative of a
failure never passes through its arithmetic. It takes a separate path, which only records
whether anything but zero came in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.arrays import leniently, select


def maskable[T](function: Callable[..., T], failed: Callable[[T], Array]) -> Callable[..., T]:
    """`function` of pytrees of arrays, whose failures can be masked out of a derivative.

    `failed(result)` says that the whole result is void. A single NaN in it is a failure too,
    but masking that one relies on finite arithmetic inside `function`.
    """

    @jax.custom_jvp
    def wrapped(*args: Any) -> T:
        result = function(*args)
        void = failed(result)
        # Under `vmap` this batches each value wherever its tangent is batched, as JAX requires.
        return jax.tree.map(lambda a: jnp.where(void, a, a), result)

    def rule(primals: Any, tangents: Any) -> tuple[T, Any]:
        result = wrapped(*primals)
        void = failed(result)
        rebuild, moving, dots = moving_part(primals, tangents)
        # This evaluates `function` again, and XLA merges the two.
        _, result_dot = jax.jvp(
            lambda moving: function(*rebuild(moving)),
            [stop_gradient_if(void, moving)],
            [zeroed(void, dots)],
        )
        signal = tangent_signal(moving, dots)

        def tangent(value: Array, dot: Array) -> Any:
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return zero_tangent(value)
            return nan_if_failed(void | jnp.isnan(value), dot, signal)

        return result, jax.tree.map(tangent, result, result_dot)

    wrapped.defjvp(leniently(rule), symbolic_zeros=True)
    return wrapped


def rarely[T](needed: Array, rare: Callable[..., T], usual: Callable[..., T], *operands: Any) -> T:
    """`lax.cond` for use inside `maskable`. Under `vmap`, `rare` runs only if a member needs it.

    JAX cannot transpose the tangent of a `cond` whose predicate was batched afterwards.
    """

    def both() -> T:
        return select(
            needed,
            rare(*stop_gradient_if(~needed, operands)),
            usual(*stop_gradient_if(needed, operands)),
        )

    return lax.cond(_in_any_member(needed), both, lambda: usual(*operands))


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Array) -> Array:
    return flag


_in_any_member.def_vmap(lambda count, batched, flags: (_in_any_member(flags.any()), False))


def moving_part(tree: Any, tangent: Any) -> tuple[Callable[[Any], Any], Any, Any]:
    """A function that rebuilds `tree` from the leaves that move, those leaves, and their tangents.

    Only what moves is differentiated: a constant's zero could meet an infinite slope.
    """
    leaves, structure = jax.tree.flatten(tree)
    dots = {i: dot for i, dot in enumerate(jax.tree.leaves(tangent)) if _moves(dot)}

    def rebuild(moving: dict[int, Array]) -> Any:
        return jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(leaves)])

    return rebuild, {i: leaves[i] for i in dots}, dots


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def zero_tangent(value: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(value).to_tangent_aval())


def stop_gradient_if[T](failed: Array, values: T) -> T:
    """`values`, which are constants to any further derivative if `failed`."""
    return jax.tree.map(lambda a: jnp.where(failed, lax.stop_gradient(a), a), values)


def zeroed[T](failed: Array, tangents: T) -> T:
    """`tangents`, to which no cotangent returns if `failed`."""
    return jax.tree.map(lambda a: jnp.where(failed, 0, a), tangents)


def tangent_signal(values: Any, tangents: Any) -> Array:
    """A scalar that is zero only if all `tangents` are, and whose transpose turns the rest to NaN.

    It depends on `values` in the same way, so that higher derivatives of a failure are NaN too.
    """
    return jnp.exp(_zero(values)) * _count(tangents)


def nan_if_failed(failed: Array, tangent: Array, signal: Array) -> Array:
    """`tangent`, or where `failed`, NaN unless the `tangent_signal` or the cotangent is zero."""
    signal = jnp.where(failed, jnp.broadcast_to(signal.astype(tangent.dtype), tangent.shape), 0)
    return jnp.where(failed, _as_linear(signal, forward=jnp.nan, backward=1), tangent)


def _count(tangents: Any) -> Array:
    flags = (_as_linear(a, forward=1, backward=jnp.nan) for a in jax.tree.leaves(tangents))
    return sum((jnp.sum(flag).real for flag in flags), jnp.zeros((), jnp.float32))


def _as_linear(a: Array, forward: float, backward: float) -> Array:
    """Replace non-zeros by `forward`, in a map whose transpose replaces them by `backward`."""

    def replace(value: float, _: Any, b: Array) -> Array:
        return jnp.where(b == 0, b, value)

    solve, transpose = (functools.partial(replace, value) for value in (forward, backward))
    return lax.custom_linear_solve(lambda b: b, a, solve, transpose)


@jax.custom_jvp
def _zero(values: Any) -> Array:
    """Zero, with the derivative of `_count`."""
    return 0 * _count(jax.tree.map(lambda a: a.ravel()[:1], values))


_zero.defjvp(leniently(lambda primals, tangents: (_zero(*primals), _count(tangents))))
