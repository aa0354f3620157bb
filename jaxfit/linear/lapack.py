"""Factorisations with derivatives, which any `vmap` may batch: see `in_turn`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array, lax

from jaxfit.arrays import leniently
from jaxfit.backend.compile import jit
from jaxfit.linalg import in_turn, matmul


@jit()
def solve(matrix: Array, b: Array) -> Array:
    """matrix⁻¹b."""
    fixed = lax.stop_gradient(matrix)
    forward, backward = (
        lambda _, b, a=a: in_turn(jnp.linalg.solve, a, b) for a in (fixed, fixed.T)
    )
    return lax.custom_linear_solve(partial(matmul, matrix), b, forward, backward)


@jit()
def solve_upper(r: Array, b: Array) -> Array:
    """r⁻¹b for an upper triangle r."""

    def substitute(_: Any, b: Array, trans: int = 0) -> Array:
        return in_turn(jsl.solve_triangular, lax.stop_gradient(r), b, trans=trans)

    return lax.custom_linear_solve(partial(matmul, r), b, substitute, partial(substitute, trans=1))


def solve_lower(r: Array, b: Array) -> Array:
    """r⁻ᵀb for an upper triangle r."""
    return solve_upper(r.T[::-1, ::-1], b[::-1])[::-1]


@jax.custom_jvp
def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin QR, which has a derivative at full column rank."""
    return in_turn(jsl.qr, matrix, mode="economic")


@qr.defjvp
@leniently
def _qr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    q, r = qr(*primals)
    turned = solve_lower(r, tangents[0].T).T
    inner = matmul(q.T, turned)
    upper = jnp.triu(inner) + jnp.tril(inner, -1).T
    return (q, r), (turned - matmul(q, upper), matmul(upper, r))


def pivoted_qr(matrix: Array, mode: str = "economic") -> tuple[Array, ...]:
    """Q, R and the order. Even for R alone, any other mode traces a square Q of all the rows."""
    return in_turn(jsl.qr, lax.stop_gradient(matrix), mode=mode, pivoting=True)
