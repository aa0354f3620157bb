"""The linear model ‖r + Jδ‖ that least-squares solvers minimise, in two precisions.

Both forms hold [J r] with its columns scaled to unit length, so a step u is
dimensionless, uᵢ = δᵢ‖Jᵢ‖/‖r‖, and nothing depends on units. The factorisations are
plain array operations: LAPACK's call overhead exceeds their whole cost under `vmap`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

# Up to this many columns, loops are unrolled and products are summed pair by pair.
FEW_COLUMNS = 9


def matmul(a: Array, b: Array) -> Array:
    """a @ b at full precision; a GPU would otherwise round float32 to TF32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def norm(a: Array, axis: int = 0) -> Array:
    """The Euclidean norm along `axis`, without overflow or underflow in the squares."""
    largest = jnp.max(jnp.abs(a), axis, keepdims=True)
    unit = a / jnp.where(largest > 0, largest, 1)
    return largest.squeeze(axis) * jnp.sqrt(jnp.sum(unit * unit, axis))


def rank_tolerance(dtype: jnp.dtype) -> float:
    """The least part of a unit column that counts as independent: 1e-13 in float64."""
    return float(jnp.finfo(dtype).eps) ** 0.83


class Solved(NamedTuple):
    """The minimiser of ‖r + Ju‖² + Σ ridgeᵢuᵢ² over the free parameters."""

    step: Array
    inverse: Array  # (JᵀJ + ridge)⁻¹ on the free, independent columns; zero elsewhere
    offset: Array  # the length of the part of r that the step removes
    rank: Array
    dependent: Array  # free parameters that take part in a linear dependence


class Gram(NamedTuple):
    """Normal equations: cheap to accumulate, but they square the condition number."""

    norms: Array  # (p + 1,): ‖Jᵢ‖, then ‖r‖
    matrix: Array  # (p + 1, p + 1): [J r]ᵀ[J r] on unit columns

    @staticmethod
    def compress(columns: Sequence[Array] | Array) -> Array:
        """Reduce the p + 1 columns of [J r], each of shape (n,), to a square."""
        size = len(columns)
        if size > FEW_COLUMNS:
            stacked = jnp.asarray(columns)
            return matmul(stacked, stacked.T)
        pairs = [(i, j) for i in range(size) for j in range(i + 1)]
        sums = {(i, j): lax.reduce_sum(columns[i] * columns[j], (0,)) for i, j in pairs}
        entries = [sums[max(i, j), min(i, j)] for i in range(size) for j in range(size)]
        return jnp.stack(entries).reshape(size, size)

    @staticmethod
    def merge(squares: Array) -> Array:
        """Combine the squares of blocks of points, stacked on the first axis."""
        return squares.sum(0)

    @classmethod
    def scale(cls, square: Array) -> Self:
        norms = jnp.sqrt(diagonal(square))
        reciprocal = jnp.where(norms > 0, 1 / norms, 0)
        return cls(norms, square * reciprocal * reciprocal[:, None])

    @property
    def gradient(self) -> Array:
        """Jᵀr: the cosine of the angle between each column and the residual."""
        return self.matrix[-1, :-1]

    def decrease(self, step: Array) -> Array:
        """‖r‖² − ‖r + Ju‖²."""
        return -jnp.sum(step * (self.gradient + self.shifted(step).gradient))

    def shifted(self, step: Array) -> Self:
        """The same model with r + Ju for r. Only the last row is kept up to date."""
        row = jnp.sum(self.matrix * jnp.append(step, 1), 1)
        return self._replace(matrix=jnp.concatenate([self.matrix[:-1], row[None]]))

    def solve(self, free: Array, ridge: Array | float = 0.0) -> Solved:
        """Invert by Gauss–Jordan sweeps. A singular matrix gives a huge or NaN inverse."""
        size = free.size
        index = jnp.arange(size)
        both = free & free[:, None]
        damping = jnp.where(index == index[:, None], ridge, 0)
        normal = jnp.where(both, self.matrix[:-1, :-1] + damping, index == index[:, None])

        def sweep(k: int | Array, a: Array) -> Array:
            row = jnp.where(index == k, -1, a[k])
            rest = jnp.where((index == k) | (index[:, None] == k), 0, a)
            return rest - row * (1 / a[k, k]) * row[:, None]

        if size < FEW_COLUMNS:
            for k in range(size):
                normal = sweep(k, normal)
        else:
            normal = lax.fori_loop(0, size, sweep, normal)
        inverse = jnp.where(both, -normal, 0)
        step = -jnp.sum(inverse * self.gradient, 1)
        offset = jnp.sqrt(jnp.abs(jnp.sum(step * self.gradient)))
        return Solved(step, inverse, offset, free.sum(), jnp.zeros_like(free))


class Triangle(NamedTuple):
    """The R of [J r] = QR: as accurate as J itself, and aware of rank."""

    norms: Array  # (p + 1,): ‖Jᵢ‖, then ‖r‖
    matrix: Array  # (p + 1, p + 1): R on unit columns

    @staticmethod
    def compress(columns: Sequence[Array] | Array) -> Array:
        """Reduce the p + 1 columns of [J r], each of shape (n,), to a square."""
        tall = jnp.asarray(columns).T
        missing_rows = max(0, tall.shape[1] - tall.shape[0])
        return jnp.linalg.qr(jnp.pad(tall, ((0, missing_rows), (0, 0))), mode="r")

    @classmethod
    def merge(cls, squares: Array) -> Array:
        """Combine the squares of blocks of points, stacked on the first axis."""
        return cls.compress(squares.reshape(-1, squares.shape[-1]).T)

    @classmethod
    def scale(cls, square: Array) -> Self:
        norms = norm(square)
        return cls(norms, square / jnp.where(norms > 0, norms, 1))

    @property
    def gradient(self) -> Array:
        """Jᵀr: the cosine of the angle between each column and the residual."""
        return jnp.sum(self.matrix[:, :-1] * self.matrix[:, -1:], 0)

    def decrease(self, step: Array) -> Array:
        """‖r‖² − ‖r + Ju‖²."""
        change = jnp.sum(self.matrix[:, :-1] * step, 1)
        return -jnp.sum(change * (2 * self.matrix[:, -1] + change))

    def shifted(self, step: Array) -> Self:
        """The same model with r + Ju for r."""
        residual = jnp.sum(self.matrix * jnp.append(step, 1), 1)
        return self._replace(matrix=self.matrix.at[:, -1].set(residual))

    def solve(self, free: Array, ridge: Array | float = 0.0) -> Solved:
        """Orthogonalise [J; √ridge] by modified Gram–Schmidt with column pivoting.

        An identity carried underneath records each column's recipe. That of a kept
        column is a row of W, with inverse WᵀW; that of a dropped one is a null vector.
        """
        size = free.size
        dtype = self.matrix.dtype
        tolerance = rank_tolerance(dtype)
        identity = jnp.eye(size + 1, size, dtype=dtype)
        # One row of `work` for each column of [J r; √ridge 0; I 0].
        work = jnp.hstack([self.matrix.T, identity * jnp.sqrt(ridge), identity])
        measured = jnp.arange(work.shape[1]) <= 2 * size

        def eliminate(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            work, waiting, whitener, removed = carry
            lengths = jnp.where(waiting, jnp.sum(jnp.where(measured, work[:-1], 0) ** 2, 1), 0)
            pivot = jnp.argmax(lengths)
            length = jnp.sqrt(lengths[pivot])
            keep = length > tolerance
            unit = jnp.where(keep, work[pivot] / length, 0)
            overlap = jnp.sum(jnp.where(measured, work * unit, 0), 1)
            return (
                work - overlap[:, None] * unit,
                waiting & ~(keep & (jnp.arange(size) == pivot)),
                whitener.at[k].set(unit[-size:]),
                removed + overlap[-1] ** 2,
            )

        start = (work, free, jnp.zeros((size, size), dtype), jnp.zeros((), dtype))
        work, dropped, whitener, removed = lax.fori_loop(0, size, eliminate, start)
        inverse = matmul(whitener.T, whitener)
        # An entry of a null vector counts if it exceeds what rounding could put there.
        involved = jnp.abs(work[:-1, -size:]) > tolerance * jnp.sqrt(diagonal(inverse))
        dependent = jnp.any(involved & dropped[:, None], 0)
        rank = jnp.sum(free & ~dropped)
        return Solved(work[-1, -size:], inverse, jnp.sqrt(removed), rank, dependent)


Linearisation = Gram | Triangle


def diagonal(square: Array) -> Array:
    """A strided slice, which fuses with its neighbours where `jnp.diagonal` gathers."""
    return lax.slice(square.reshape(-1), (0,), (square.size,), (len(square) + 1,))
