"""The linear model ‖r + Jδ‖ that least-squares solvers minimise, in two precisions.

Both forms hold [J r] with its columns scaled to unit length, so a step u is
dimensionless, uᵢ = δᵢ‖Jᵢ‖/‖r‖, and nothing depends on units. Small factorisations are
plain array operations: LAPACK's call overhead exceeds their whole cost under `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, custom_batching, lax

from jaxfit.arrays import namespace, only_when, repeat

MOST_PAIRED_COLUMNS = 9
_MOST_WITHOUT_LAPACK = 16  # parameters


def matmul(a: Array, b: Array) -> Array:
    """a @ b at full precision; a GPU would otherwise round float32 to TF32."""
    return jnp.matmul(a, b, precision=_precision(a, b))


def _precision(*arrays: Array) -> str | None:
    # float64 is never rounded, and asking takes XLA's CPU back end off its fast kernels.
    return None if jnp.result_type(*arrays) == np.float64 else "highest"


def in_turn(function: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
    """function(*arrays, **options), which has no reverse derivative.

    On a CPU, jaxlib spreads a batched LAPACK call over its thread pool and waits for it in that
    same pool, so as many independent calls as there are cores deadlock. This takes a batch in turn.
    """
    call = functools.partial(function, **options)
    return lax.platform_dependent(*arrays, cpu=custom_batching.sequential_vmap(call), default=call)


def norm(a: Array, axis: int = 0) -> Array:
    """The Euclidean norm along `axis`, without overflow or underflow in the squares."""
    largest = jnp.max(jnp.abs(a), axis, keepdims=True)
    unit = a / jnp.where(largest > 0, largest, 1)
    return largest.squeeze(axis) * jnp.sqrt(jnp.sum(unit * unit, axis))


def rank_tolerance(dtype: jnp.dtype) -> float:
    """The least part of a unit column that counts as independent: 1e-13 in float64."""
    return float(jnp.finfo(dtype).eps) ** 0.83


def gram_schmidt_step(vectors: Any, k: Any, length: int) -> tuple[Any, Any, Any]:
    """Take the direction of vector k out of all `vectors`, which are rows, in NumPy or in JAX.

    Only the first `length` entries count in a product. Any others began as an identity, and so
    record what each vector has lost, and how much rounding that left in it.

    Returns the new vectors, the old ones' products with vector k, and whether it was independent.
    """
    xp, vector = namespace(vectors), vectors[..., k, :]
    products = xp.sum(vectors[..., :length] * vector[..., None, :length], -1)
    rounding = rank_tolerance(vectors.dtype) ** 2 * xp.sum(vector[..., length:] ** 2, -1)
    kept = products[..., k] > rounding
    shares = kept[..., None] * products / xp.where(kept, products[..., k], 1)[..., None]
    return vectors - shares[..., None] * vector[..., None, :], products, kept


class Solved(NamedTuple):
    """The minimiser of ‖r + Ju‖² + Σ ridgeᵢuᵢ² over the free parameters."""

    step: Array
    inverse: Array  # (JᵀJ + ridge)⁻¹ on the free, independent columns; zero elsewhere
    offset: Array  # the length of the part of r that the step removes
    rank: Array
    dependent: Array  # free parameters that take part in a linear dependence


class Gram(NamedTuple):
    """Normal equations: cheap to accumulate, but they square the condition number.

    Every array may have a last axis of lanes, one for each of a tile of problems.
    """

    norms: Array  # (p + 1,): ‖Jᵢ‖, then ‖r‖
    matrix: Array  # (p + 1, p + 1): [J r]ᵀ[J r] on unit columns

    @staticmethod
    def compress(columns: Sequence[Array] | Array) -> Array:
        """Reduce the p + 1 columns of [J r], each of shape (n,) or (lanes, n), to a square."""
        size, shape = len(columns), columns[0].shape
        if size > MOST_PAIRED_COLUMNS:
            stacked = jnp.asarray(columns)
            return jnp.einsum("i...n,j...n->ij...", stacked, stacked, precision=_precision(stacked))
        if (
            len(shape) == 1 and shape[0] <= 256
        ):  # one kernel is slower than many, but compiles sooner
            stacked = lax.optimization_barrier(jnp.asarray(columns))
            return jnp.sum(stacked * stacked[:, None], -1)
        columns = lax.optimization_barrier(list(columns))  # or each kernel recomputes them
        pairs = [(i, j) for i in range(size) for j in range(i + 1)]
        sums = {(i, j): jnp.sum(columns[i] * columns[j], -1) for i, j in pairs}
        entries = [sums[max(i, j), min(i, j)] for i in range(size) for j in range(size)]
        return lax.optimization_barrier(jnp.stack(entries)).reshape(size, size, *shape[:-1])

    @staticmethod
    def merge(squares: Array) -> Array:
        """Combine the squares of blocks of points, stacked on the first axis."""
        return squares.sum(0)

    @classmethod
    def scale(cls, square: Array, cost: Array | None = None) -> Self:
        """Scale to unit columns. `cost` stands in for ‖r‖² under a loss other than ℓ2."""
        norms = jnp.sqrt(
            diagonal(square)
            if cost is None
            else jnp.concatenate([diagonal(square)[:-1], cost[None]])
        )
        reciprocal = jnp.where(norms > 0, 1 / norms, 0)
        return cls(norms, square * reciprocal * reciprocal[:, None])

    @property
    def gradient(self) -> Array:
        """Jᵀr: the cosine of the angle between each column and the residual."""
        return self.matrix[-1, :-1]

    def decrease(self, step: Array) -> Array:
        """‖r‖² − ‖r + Ju‖²."""
        return -total(step * (2 * self.gradient + total(self.matrix[:-1, :-1] * step[:, None])))

    def shifted(self, step: Array) -> Self:
        """The same model with r + Ju for r. Only the last row is kept up to date."""
        row = self.matrix[-1] + total(self.matrix[:-1] * step[:, None])
        return self._replace(matrix=jnp.concatenate([self.matrix[:-1], row[None]]))

    def solve(self, free: Array, ridge: Array | float = 0.0) -> Solved:
        """Invert by Gauss–Jordan sweeps, or by Cholesky. If singular, it comes out huge or NaN."""
        size, lanes = len(free), free.shape[1:]
        both = free & free[:, None]
        rows, columns = np.indices((size, size, *[1] * len(lanes)), np.int32, sparse=True)[:2]
        normal = jnp.where(both, self.matrix[:-1, :-1], 0)
        normal = jnp.where(rows == columns, jnp.where(free, normal + ridge, 1), normal)

        def sweep(k: Array | int, a: Array) -> Array:
            row = lax.dynamic_index_in_dim(a, k, allow_negative_indices=False)
            pivot = lax.dynamic_index_in_dim(row, k, 1, allow_negative_indices=False)
            row = jnp.where(columns == k, -1, row)
            return jnp.where((rows == k) | (columns == k), 0, a) - row * (1 / pivot) * row.swapaxes(
                0, 1
            )

        if lanes and size < MOST_PAIRED_COLUMNS:
            swept = normal
            for k in range(size):
                swept = sweep(k, lax.optimization_barrier(swept))
            swept = lax.optimization_barrier(swept)
        elif lanes or size <= _MOST_WITHOUT_LAPACK:
            swept = repeat(size, sweep, normal)
        else:
            lower = in_turn(lax.linalg.cholesky, normal, symmetrize_input=False)
            identity = jnp.eye(size, dtype=lower.dtype)
            whitener = in_turn(lax.linalg.triangular_solve, lower, identity, lower=True)
            swept = -matmul(whitener.T, whitener)
        inverse = jnp.where(both, -swept, 0)
        step = -total(inverse * self.gradient[:, None])
        offset = jnp.sqrt(jnp.abs(total(step * self.gradient)))
        return Solved(step, inverse, offset, total(free.astype(step.dtype)), jnp.zeros_like(free))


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
    def scale(cls, square: Array, cost: Array | None = None) -> Self:
        """Scale to unit columns. `cost` stands in for ‖r‖² under a loss other than ℓ2."""
        norms = norm(square) if cost is None else norm(square).at[-1].set(jnp.sqrt(cost))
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
        """As `reveal`, which many well-conditioned parameters do not need."""
        size, dtype = free.size, self.matrix.dtype
        if size <= _MOST_WITHOUT_LAPACK:
            return self.reveal(free, ridge)
        identity = jnp.eye(size, size + 1, dtype=dtype)
        damping = identity * jnp.where(free, jnp.sqrt(ridge), 1).astype(dtype)[:, None]
        stacked = jnp.vstack([damping, self.matrix * jnp.append(free, True)])  # heavy rows first
        factor = in_turn(jnp.linalg.qr, stacked, mode="r")[:-1]
        whitener = in_turn(lax.linalg.triangular_solve, factor[:, :-1], identity[:, :-1])  # R⁻¹
        whitener, removed = jnp.where(free & free[:, None], whitener, 0), factor[:, -1] * free
        inverse, rank = matmul(whitener, whitener.T), jnp.sum(free, dtype=dtype)
        solved = Solved(-matmul(whitener, removed), inverse, norm(removed), rank, free & False)
        sound = jnp.trace(inverse) < 0.01 / rank_tolerance(dtype) ** 2
        return only_when(~sound, Triangle.reveal, solved, self, free, jnp.asarray(ridge, dtype))

    def reveal(self, free: Array, ridge: Array | float = 0.0) -> Solved:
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
        measured = 2 * size + 1

        def eliminate(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            work, waiting, whitener, removed = carry
            lengths = jnp.where(waiting, _row_sums(work[:-1, :measured] ** 2), 0)
            pivot = jnp.argmax(lengths)
            length = jnp.sqrt(lengths[pivot])
            keep = length > tolerance
            unit = jnp.where(keep, work[pivot] / length, 0)
            overlap = _row_sums((work * unit)[:, :measured])
            return (
                work - overlap[:, None] * unit,
                waiting & ~(keep & (jnp.arange(size) == pivot)),
                whitener.at[k].set(unit[-size:]),
                removed + overlap[-1] ** 2,
            )

        start: Any = (work, free, jnp.zeros((size, size), dtype), jnp.zeros((), dtype))
        work, dropped, whitener, removed = repeat(size, eliminate, start)
        inverse = matmul(whitener.T, whitener)
        # An entry of a null vector counts if it exceeds what rounding could put there.
        # A large one always counts, since then the parameter has next to no digits of its own.
        least = jnp.minimum(tolerance * jnp.sqrt(diagonal(inverse)), 0.01)
        involved = jnp.abs(work[:-1, -size:]) > least
        dependent = jnp.any(involved & dropped[:, None], 0)
        rank = jnp.sum(free & ~dropped, dtype=dtype)
        return Solved(work[-1, -size:], inverse, jnp.sqrt(removed), rank, dependent)


Linearisation = Gram | Triangle


def diagonal(square: Array) -> Array:
    """Of the first two axes: a slice, which fuses with its neighbours where a gather cannot."""
    flat = square.reshape(-1, *square.shape[2:])
    return lax.slice_in_dim(flat, 0, len(flat), len(square) + 1)


def _row_sums(a: Array) -> Array:
    """Under `vmap`, XLA hands a short reduction to a library that is ten times slower at it."""
    if a.shape[1] <= 2 * MOST_PAIRED_COLUMNS:
        return functools.reduce(lax.add, jnp.unstack(a, axis=1))
    return jnp.sum(a, 1)


def total(a: Array) -> Array:
    """The sum over the first axis. Across lanes, XLA vectorises additions but not a reduction."""
    if a.ndim > 1 and len(a) <= MOST_PAIRED_COLUMNS:
        return lax.optimization_barrier(functools.reduce(lax.add, jnp.unstack(a)))
    return jnp.sum(a, 0)
