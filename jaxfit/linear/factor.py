"""Least squares in two stages: compress the rows, then decide rank on unit columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import leniently
from jaxfit.drivers.failures import rarely
from jaxfit.linalg import in_turn, matmul, norm, rank_tolerance
from jaxfit.linear.lapack import pivoted_qr, qr, solve_lower, solve_upper
from jaxfit.losses import lp_norm

# Below this many multiplications, Householder's method costs less than compiling another.
_LEAST_GRAM_WORK = 1_000_000


@jax.custom_jvp
def compress(design: Array, target: Array) -> tuple[Array, Array]:
    """R and b, of min(n, p) + 1 rows, with ‖Rw − b‖ = ‖design·w − target‖ for all w."""
    if not worth_a_gram(design):
        return _householder(design, target)[1]
    factor, inverse, norms, sound = cholesky(design)

    def refined() -> tuple[Array, Array]:
        def project(residual: Array) -> Array:
            return matmul(matmul(residual / unit, design) / norms, inverse) * unit

        unit = lengths(target)
        first = project(target)
        residual = target - matmul(design, matmul(inverse, first) / norms)
        second = project(residual)
        length = lengths(residual)
        left = norm(residual) * jnp.sqrt(jnp.maximum(1 - jnp.sum((second / length) ** 2), 0))
        return jnp.pad(factor * norms, ((0, 1), (0, 0))), jnp.append(first + second, left)

    return lax.cond(sound, refined, lambda: _householder(design, target)[1])


def triangle(design: Array) -> Array:
    """The R of `compress`, without a target or a derivative."""

    def householder() -> Array:
        return in_turn(jnp.linalg.qr, design, mode="r")

    if not worth_a_gram(design):
        return householder()
    factor, _, norms, sound = cholesky(design)
    return lax.cond(sound, lambda: factor * norms, householder)


def worth_a_gram(design: Array) -> bool:
    count, size = design.shape
    return count >= 4 * size and count * size**2 >= _LEAST_GRAM_WORK


def cholesky(design: Array, ridge: Array | float = 0) -> tuple[Array, Array, Array, Array]:
    """R on unit columns, its inverse, their norms, and whether it `is_sound`."""
    gram = matmul(design.T, design)
    gram += ridge * jnp.eye(len(gram), dtype=design.dtype)
    norms = jnp.sqrt(jnp.diag(gram))
    factor = in_turn(jnp.linalg.cholesky, gram / norms / norms[:, None], upper=True)
    inverse = solve_upper(factor, jnp.eye(len(gram), dtype=design.dtype))
    return factor, inverse, norms, is_sound(jnp.sum(inverse**2), norms)


def is_sound(inverse_size: Any, norms: Any) -> Any:
    """Whether one refinement mends the normal equations, given a norm of gram⁻¹ on unit columns."""
    limits = jnp.finfo(norms.dtype)
    return (inverse_size < limits.eps**-0.42) & (norms.min() > limits.tiny**0.4)


@compress.defjvp
@leniently
def _compress_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    # Qᵀ·tangent keeps RᵀR right and, unlike the tangent of QR, exists at any rank.
    # It is not triangular, so callers treat R as a full matrix.
    rotation, compressed = _householder(*primals)
    return compressed, tuple(matmul(rotation.T, tangent) for tangent in tangents)


def _householder(design: Array, target: Array) -> tuple[Array, tuple[Array, Array]]:
    q, r = qr(design)
    first = matmul(target, q)
    residual = target - matmul(q, first)
    second = matmul(residual, q)
    residual = (residual - matmul(q, second)) * (len(q) > len(r))
    length = lp_norm(residual)
    rotation = jnp.column_stack([q, residual / jnp.where(length > 0, length, 1)])
    return rotation, (jnp.pad(r, ((0, 1), (0, 0))), jnp.append(first + second, length))


def lengths(a: Array) -> Array:
    """Column norms to divide by: one for a zero column, and constant to differentiation."""
    norms = norm(lax.stop_gradient(a))
    return jnp.where(norms > 0, norms, 1)


class Factors(NamedTuple):
    """matrix[:, chosen]/norms[chosen] = q·r, where `kept`; elsewhere q is zero."""

    norms: Array  # (p,)
    chosen: Array  # (k,), k = min(n, p)
    kept: Array  # (k,)
    q: Array  # (n, k)
    r: Array  # (k, k)

    def expand(self, coordinates: Array) -> Array:
        """The coefficients, zero on dependent columns, of q·coordinates."""
        solved = solve_upper(self.r, coordinates)
        solved = (solved.T * self.kept / self.norms[self.chosen]).T
        scattered = jnp.zeros((len(self.norms), *solved.shape[1:]), solved.dtype)
        return scattered.at[self.chosen].set(solved, unique_indices=True)

    def solve(self, target: Array) -> Array:
        """The basic least-squares solution."""
        return self.expand(matmul(self.q.T, target))

    @property
    def whitener(self) -> Array:
        """W, with matrix·W = q."""
        return self.expand(jnp.eye(len(self.r), dtype=self.r.dtype))


def factorise(matrix: Array, sharp: bool = False) -> Factors:
    norms = lengths(matrix)
    unit, size = matrix / norms, min(matrix.shape)
    # Of two equal columns keep the first, whatever rounding says.
    favour = 1 - 16 * jnp.finfo(unit.dtype).eps * jnp.arange(len(norms), dtype=unit.dtype)
    _, r, order = pivoted_qr(unit * favour)
    chosen, kept = order[:size], independent(jnp.abs(jnp.diag(r)), sharp)
    return Factors(norms, chosen, kept, *_masked_qr(unit[:, chosen], kept))


def independent(pivots: Array, sharp: bool) -> Array:
    """Which pivots of unit columns are real: if `sharp`, even those that slide into rounding."""
    least, eps = rank_tolerance(pivots.dtype), jnp.finfo(pivots.dtype).eps
    last = pivots.min(where=pivots > least, initial=1)  # exact dependence shows as a gap below it
    return pivots > (jnp.clip(eps**0.25 * last, 4 * eps, least) if sharp else least)


def _masked_qr(matrix: Array, kept: Array) -> tuple[Array, Array]:
    """QR of the kept columns, padded to full rank so that it has a derivative."""
    q, r = qr(jnp.vstack([matrix * kept, jnp.diag(~kept)]))
    return q[: len(matrix)] * kept, r


def whiten(design: Array) -> tuple[Array, Array, Array]:
    """design·W, W, and which of those columns are orthonormal and not zero.

    A product is accurate row by row, where Householder's Q is accurate only as a whole.
    """
    fixed = lax.stop_gradient(design)
    factors = factorise(triangle(fixed))
    return matmul(design, whitener := factors.whitener), whitener, factors.kept


class Squares(NamedTuple):
    coef: Array
    fell_back: Array  # to the basic solution, as the shortest would not fit in floating point
    whitener: Array  # WWᵀ is the covariance of whatever the data determine, at unit noise
    rank: Array
    dependent: Array  # columns that take part in a linear dependence


def least_squares(
    matrix: Array, target: Array, least_norm: bool = True, factors: Factors | None = None
) -> Squares:
    """Minimise ‖matrix·w − target‖. Of equal solutions give the shortest, or else the basic one."""
    norms, chosen, kept, q, r = factors = factors or factorise(matrix)
    basic, whitener, rank = factors.solve(target), factors.whitener, kept.sum()
    tolerance = rank_tolerance(matrix.dtype)

    def deficient() -> tuple[Array, Array, Array]:
        # Each unit column as a sum of the kept ones: the solutions are those of recipes·w = basic.
        recipes = solve_upper(r, matmul(q.T, matrix / norms)) * kept[:, None]
        itself = (chosen[:, None] == jnp.arange(len(norms))) & kept[:, None]
        dropped = ~itself.any(0)
        noise = tolerance * norm(whitener * norms[:, None], 1)[chosen]
        involved = jnp.any((jnp.abs(recipes) > noise[:, None]) & dropped, 1)
        dependent = dropped | jnp.any(itself & involved[:, None], 0)
        if not least_norm:
            return basic, dependent, jnp.array(True)
        # Rounding in a recipe would let a huge column stand in for an unrelated tiny one.
        rounding = ~dropped | (jnp.abs(recipes) < 10 * tolerance)
        recipes -= lax.stop_gradient(jnp.where(rounding, recipes - itself, 0))
        coef = _shortest(recipes * norms, (basic * norms)[chosen], kept)
        allowed = tolerance**0.6 * norm(target) + tolerance / 10 * norm(basic * norms)
        sound = norm(matmul(matrix, coef - basic)) <= allowed
        return jnp.where(sound, coef, basic), dependent, sound

    full = basic, jnp.zeros(len(norms), bool), jnp.array(True)
    coef, dependent, sound = rarely(rank < len(norms), deficient, lambda: full)
    return Squares(coef, ~sound, whitener, rank, dependent)


def _shortest(rows: Array, target: Array, kept: Array) -> Array:
    """The least w with rows·w = target. Sorting and pivoting make QR immune to their scales."""
    scale = lengths(rows.T)
    order = jnp.argsort(-norm(lax.stop_gradient(rows / scale[:, None])))
    tall = (rows.T / scale)[order]
    pivots = pivoted_qr(tall)[-1]
    q, r = _masked_qr(tall[:, pivots], kept[pivots])

    def solve(b: Array) -> Array:
        return matmul(q, solve_lower(r, (b / scale)[pivots]))[jnp.argsort(order)]

    first = solve(target)
    return first + solve(target - matmul(rows, first))
