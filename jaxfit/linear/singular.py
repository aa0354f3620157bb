"""The thin SVD, which keeps the small singular values of columns in any units."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import leniently
from jaxfit.backend.devices import on_cpu
from jaxfit.linalg import matmul, norm
from jaxfit.linear.lapack import pivoted_qr

_MOST_SWEEPS = 40


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the falling singular values, and Vᵀ."""
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)  # or LAPACK may never return
    if len(matrix) >= matrix.shape[1]:
        order = jnp.argsort(-norm(lax.stop_gradient(matrix)))
        u, values, v = _tall(matrix[:, order], True)
    else:
        q, r, order = pivoted_qr(matrix)
        graded = r + matmul(q.T, matrix - lax.stop_gradient(matrix))[:, order]
        v, values, u = _tall(graded.T, False)
        u = matmul(q, u)
    return u, values, v[jnp.argsort(order)].T


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tall(matrix: Array, transpose: bool) -> tuple[Array, Array, Array]:
    """U, the values and V, for columns that fall in size."""
    if not on_cpu():  # cuSOLVER's SVD is accurate only beside the largest value
        return _jacobi(matrix)
    # Past 25 columns, LAPACK's default is divide and conquer, which also loses the small values.
    algorithm = lax.linalg.SvdAlgorithm.QR if matrix.shape[1] > 25 else None
    given = matrix.T if transpose else matrix
    left, values, right = lax.linalg.svd(given, full_matrices=False, algorithm=algorithm)
    return (right.T, values, left) if transpose else (left, values, right.T)


@_tall.defjvp
@leniently
def _tall_jvp(transpose: bool, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    u, values, v = _tall(*primals, transpose)
    turned = matmul(tangents[0], v)
    inner, same = matmul(u.T, turned), np.eye(len(values), dtype=bool)
    gaps = jnp.where(same, np.inf, (values - values[:, None]) * (values + values[:, None]))
    left, right = inner * values, inner * values[:, None]
    beyond = (turned - matmul(u, inner)) / jnp.where(values > 0, values, np.inf)
    u_dot, v_dot = matmul(u, (left + left.T) / gaps), matmul(v, (right + right.T) / gaps)
    return (u, values, v), (u_dot + beyond, jnp.diag(inner), v_dot)


def _jacobi(matrix: Array) -> tuple[Array, Array, Array]:
    """Rotate pairs of columns, all of them at once, until they are orthogonal."""
    (count, size), limits = matrix.shape, jnp.finfo(matrix.dtype)
    # One row for each column, with an identity alongside that becomes V.
    work = jnp.pad(
        jnp.hstack([matrix.T, jnp.eye(size, dtype=matrix.dtype)]), ((0, size % 2), (0, 0))
    )
    half, tolerance = len(work) // 2, 2 * count**0.5 * limits.eps
    # In this round-robin order, every pair of columns meets once in a sweep.
    next_order = np.r_[0, np.roll(np.arange(1, len(work)), 1)]

    def rotate(work: Array, _: None) -> tuple[Array, Array]:
        lengths = norm(work[:, :count], 1)
        units = (
            work[:, :count]
            / jnp.where(lengths > limits.tiny / limits.eps, lengths, np.inf)[:, None]
        )
        (a, b), (first, second) = ((x[:half], x[half:][::-1]) for x in (lengths, work))
        cosine = jnp.sum(units[:half] * units[half:][::-1], 1)
        oblique, ratio = jnp.abs(cosine) > tolerance, jnp.minimum(a, b) / jnp.maximum(a, b)
        gap = (1 - ratio) * (1 + ratio)
        slope = 2 * cosine * ratio / (gap + jnp.hypot(gap, 2 * cosine * ratio))
        slope = jnp.where(oblique, jnp.where(b < a, -slope, slope), 0)[:, None]
        pair = jnp.vstack([first - slope * second, (second + slope * first)[::-1]])
        cosines = lax.rsqrt(1 + jnp.vstack([slope, slope[::-1]]) ** 2)
        return (pair * cosines)[next_order], oblique.any()

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        work, moved = lax.scan(rotate, carry[0], length=len(next_order) - 1)
        return work, moved.any(), carry[2] + 1

    start = work, jnp.array(True), jnp.array(0)
    work = lax.while_loop(lambda carry: carry[1] & (carry[2] < _MOST_SWEEPS), sweep, start)[0]
    values = norm(work[:size, :count], 1)
    work, values = work[order := jnp.argsort(-values)], values[order]
    return work[:, :count].T / jnp.where(values > 0, values, 1), values, work[:, count:].T
