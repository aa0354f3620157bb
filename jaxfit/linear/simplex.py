"""One simplex method for every piecewise-linear objective: ℓ1, ℓ∞, least ℓ1 norm, separability.

With r = target − rows·x, it minimises Σ max(belowᵢrᵢ, aboveᵢrᵢ) + costᵀx. A vertex is a
basis of p rows whose residuals are zero. Every other row has the slope zᵢ of its side, and
rowsᵀz = cost fixes the slopes of the basis: the vertex is optimal when they lie between
`below` and `above`. Otherwise one row leaves, and an exact line search, which may cross
many kinks, finds the row that enters.

Ties would make this cycle, so no residual outside the basis is ever zero: one that
cancels is replaced by a scrambled value the size of its rounding error.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.linalg import in_turn, matmul
from jaxfit.linear.lapack import solve
from jaxfit.status import Status


class Kinks(NamedTuple):
    """Terms max(below·r, above·r) of the residuals r = target − rows·x."""

    rows: Array  # (n, p)
    target: Array  # (n,)
    below: Array  # (n,)
    above: Array  # (n,)

    @classmethod
    def of(
        cls, rows: Array, target: Array | float, below: Array | float, above: Array | float
    ) -> Self:
        return cls(rows, *(jnp.full(len(rows), a, rows.dtype) for a in (target, below, above)))

    @classmethod
    def walls(cls, rows: Array, limit: Array | float, price: Array | float) -> Self:
        """rows·x ≥ limit, which holds exactly if `price` exceeds every multiplier."""
        real = jnp.isfinite(limit)
        return cls.of(rows, jnp.where(real, limit, 0), 0, jnp.where(real, price, 0))

    def join(self, *others: Kinks) -> Self:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, *others)


class Vertex(NamedTuple):
    x: Array  # differentiable, with the basis held fixed
    slopes: Array  # z, one for each row: the solution of the dual problem
    status: Array


class _Walk(NamedTuple):
    basis: Array
    inverse: Array  # of rows[basis]: column k is the edge along which row k leaves
    residual: Array  # zero in the basis and nowhere else
    slopes: Array  # of the basis
    excess: Array  # how far those are out of range, beyond rounding; signed
    pivots: Array


def minimise(kinks: Kinks, cost: Array) -> Vertex:
    """Walk from x = 0 to an optimal vertex. Rows with orthonormal columns need fewest pivots."""
    count, size = kinks.rows.shape
    # The first basis is x = 0, as rows that cost nothing. They stay where x is undetermined.
    kinks = kinks.join(Kinks.of(jnp.eye(size, dtype=cost.dtype), 0, 0, 0))
    walk = _walk(*lax.stop_gradient((kinks, cost)))
    x = solve(kinks.rows[walk.basis], kinks.target[walk.basis])
    slopes = _sides(kinks, walk.residual).at[walk.basis].set(walk.slopes)
    status = jnp.where(jnp.any(walk.excess != 0), Status.MAX_STEPS, Status.CONVERGED)
    status = jnp.where(jnp.isfinite(x.sum() + walk.slopes.sum()), status, Status.NOT_FINITE)
    return Vertex(x, slopes[:count], status)


def least_norm(rows: Array, target: Array, p: float, walls: Kinks | None = None) -> Vertex:
    """Minimise ‖target − rows·x‖ for p = 1 or ∞. The slopes of `walls` follow those of `rows`."""
    count, size = rows.shape
    extra = [] if walls is None else [walls]
    if p == 1:
        return minimise(Kinks.of(rows, target, -1, 1).join(*extra), jnp.zeros(size, rows.dtype))

    def widened(rows: Array, entry: float) -> Array:
        return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=entry)

    # Minimise t subject to |r| ≤ t. The multipliers sum to one, so a price of two is exact.
    both = widened(jnp.vstack([rows, -rows]), count**-0.5)
    kinks = Kinks.walls(both, jnp.concatenate([target, -target]), 2)
    kinks = kinks.join(*(wall._replace(rows=widened(wall.rows, 0)) for wall in extra))
    vertex = minimise(kinks, jnp.zeros(size + 1, rows.dtype).at[-1].set(count**-0.5))
    upper, lower, rest = jnp.split(vertex.slopes, [count, 2 * count])
    return vertex._replace(x=vertex.x[:-1], slopes=jnp.concatenate([upper - lower, rest]))


def _sides(kinks: Kinks, residual: Array) -> Array:
    return jnp.where(residual > 0, kinks.above, jnp.where(residual < 0, kinks.below, 0))


def _walk(kinks: Kinks, cost: Array) -> _Walk:
    rows, target, below, above = kinks
    count, size = rows.shape
    limits = jnp.finfo(rows.dtype)
    scramble = jnp.asarray(np.random.default_rng(0).uniform(0.5, 1, count), rows.dtype)
    magnitudes = jnp.abs(rows)
    lengths = magnitudes.sum(1)
    least = jnp.maximum(limits.tiny**0.5 * jnp.abs(target).max(), limits.tiny / limits.eps**2)
    most_pivots = 1000 + 200 * size

    def priced(walk: _Walk, noise: Array) -> _Walk:
        slopes = matmul(cost - matmul(_sides(kinks, walk.residual), rows), walk.inverse)
        excess = slopes - jnp.clip(slopes, below[walk.basis], above[walk.basis])
        real = jnp.abs(excess) > matmul(noise, jnp.abs(walk.inverse))
        return walk._replace(slopes=slopes, excess=jnp.where(real, excess, 0))

    def pivot(walk: _Walk) -> _Walk:
        basis, inverse, residual = walk[:3]
        k = jnp.argmax(walk.excess**2 / jnp.sum(inverse**2, 0))  # the steepest edge
        side, edge = jnp.sign(walk.excess[k]), inverse[:, k]
        rate = side * matmul(rows, edge)
        meets = jnp.sign(residual) * rate < -8 * limits.eps * lengths * jnp.abs(edge).max()
        distance = jnp.where(meets & (above > below), -residual / rate, jnp.inf)
        rise = (above - below) * jnp.abs(rate)
        # Stopping a little short keeps rounding from carrying the search along a flat stretch.
        step = _weighted_quantile(distance, rise, jnp.abs(walk.excess[k]) * (1 - limits.eps**0.5))
        entering = jnp.argmax(jnp.where(distance == step, jnp.abs(rate), -1))

        sign = jnp.where(distance < step, -1, 1) * jnp.sign(residual)
        floor = jnp.maximum(2 * limits.eps * jnp.abs(residual), least) * scramble
        residual = sign * jnp.maximum(jnp.abs(residual + step * rate), floor)
        residual = residual.at[basis[k]].set(side * jnp.maximum(step, least)).at[entering].set(0)
        overlap = matmul(rows[entering], inverse)
        inverse -= jnp.outer(edge / overlap[k], overlap - (jnp.arange(size) == k))
        basis = basis.at[k].set(entering.astype(basis.dtype))
        return _Walk(basis, inverse, residual, walk.slopes, walk.excess, walk.pivots + 1)

    def run(carry: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        """Recompute what has gathered rounding error in the updates, then pivot for a while."""
        walk = carry[0]
        inverse = in_turn(jnp.linalg.inv, rows[walk.basis])
        x = matmul(inverse, target[walk.basis])
        x += matmul(inverse, target[walk.basis] - matmul(rows[walk.basis], x))
        residual = target - matmul(rows, x)
        x_error = matmul(jnp.abs(inverse), lengths[walk.basis] * jnp.abs(x).max())
        error = 4 * limits.eps * (jnp.abs(target) + matmul(magnitudes, x_error)) + least
        tied = jnp.clip(walk.residual, -error * scramble, error * scramble)
        residual = jnp.where(jnp.abs(residual) > error, residual, tied).at[walk.basis].set(0)
        slope_sizes = matmul(jnp.abs(_sides(kinks, residual)), magnitudes) + jnp.abs(cost)
        slope_sizes += matmul(jnp.abs(walk.slopes), magnitudes[walk.basis])
        noise = jnp.full(size, 4 * limits.eps * slope_sizes.max())
        start = priced(walk._replace(inverse=inverse, residual=residual), noise)
        last = jnp.minimum(start.pivots + max(50, size), most_pivots)
        walk = lax.while_loop(
            lambda walk: jnp.any(walk.excess != 0) & (walk.pivots < last),
            lambda walk: priced(pivot(walk), noise),
            start,
        )
        return walk, walk.pivots > start.pivots

    zeros, basis = jnp.zeros_like(cost), jnp.arange(count - size, count)
    cheap_side = jnp.where(above + below > 0, -jnp.inf, jnp.inf).astype(rows.dtype)
    start = _Walk(basis, jnp.diag(zeros), cheap_side, zeros, zeros, jnp.int32(0))
    return lax.while_loop(lambda carry: carry[1], run, (start, jnp.array(True)))[0]


def _weighted_quantile(values: Array, weights: Array, needed: Array) -> Array:
    """The least finite value with weight `needed` at or below it, or else the greatest.

    Bisection on the logarithm takes about ten passes, far less than XLA's sort.
    """

    def span(low: Array | float, high: Array | float) -> tuple[Array, Array]:
        inside = (values >= low) & (values <= high)
        return jnp.where(inside, values, jnp.inf).min(), jnp.where(inside, values, -jnp.inf).max()

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        middle = jnp.where((middle > low) & (middle < high), middle, low)
        enough = jnp.where(values <= middle, weights, 0).sum() >= needed
        beyond = jnp.maximum(jnp.nextafter(middle, high), limits.tiny)
        return span(jnp.where(enough, low, beyond), jnp.where(enough, middle, high))

    limits = jnp.finfo(values.dtype)
    return lax.while_loop(lambda ends: ends[0] < ends[1], halve, span(0, float(limits.max)))[0]
