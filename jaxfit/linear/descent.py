"""L-BFGS for a smooth convex function, which now and then takes its units from the Hessian.

A step costs one gradient, so this is far quicker than `newton` where it works. It promises nothing
where it does not, and its last point is then a start for `newton`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import only_when, select
from jaxfit.linalg import in_turn, matmul, rank_tolerance
from jaxfit.linear.lapack import solve_upper
from jaxfit.solvers.lbfgs import Memory, learn

_MEMORY, _MOST_ROUNDS = 12, 8


class _Point(NamedTuple):
    x: Array
    gradient: Array
    done: Array  # the gradient is at the level of its rounding error


class _Walk(NamedTuple):
    """All but `point` are in the units in which the last Hessian is the identity."""

    point: _Point
    gradient: Array
    move: Array  # the next trial
    memory: Memory
    steps: Array


def descend(
    slope: Callable[[Array], tuple[Array, Array]],
    hessian: Callable[[Array], Array],
    x: Array,
    wanted: Array,
) -> tuple[Array, Array]:
    """The last point on the way down from `x`, and whether it is the minimum.

    Args:
        slope: The gradient, and at most the size of the terms that it sums.
        hessian: It must be about the identity at the start.
        wanted: If false, no step is taken.
    """
    identity, empty = jnp.eye(len(x), dtype=x.dtype), jnp.zeros((_MEMORY, len(x)), x.dtype)
    tolerance, most_steps = rank_tolerance(x.dtype), 15 + len(x) // 6  # about a Hessian's worth

    def visit(x: Array) -> _Point:
        gradient, terms = slope(x)
        return _Point(x, gradient, jnp.abs(gradient).max() <= tolerance * terms)

    def inverse_root(x: Array) -> Array:
        matrix = hessian(x)
        matrix += tolerance * matrix.diagonal().max() * identity
        return solve_upper(in_turn(jnp.linalg.cholesky, matrix, upper=True), identity)

    def going(walk: _Walk) -> Array:
        return ~walk.point.done & (walk.steps < most_steps) & jnp.isfinite(walk.move).all()

    def run(carry: tuple[_Point, Array]) -> tuple[_Point, Array]:
        start, rounds = carry
        units = only_when(rounds > 0, inverse_root, identity, start.x)

        def step(walk: _Walk) -> _Walk:
            point = visit(walk.point.x + matmul(units, walk.move))
            gradient = matmul(point.gradient, units)
            memory, move = learn(walk.memory, walk.move, gradient - walk.gradient, gradient)
            left = jnp.sum(gradient * walk.move) / jnp.sum(walk.gradient * walk.move)
            shorter = walk._replace(move=walk.move * jnp.fmax(1 / (1 - left), 0.1))
            taken = _Walk(point, gradient, move, memory, walk.steps)
            return select(left > -0.5, taken, shorter)._replace(steps=walk.steps + 1)

        gradient, memory = matmul(start.gradient, units), Memory(empty, empty, empty[:, 0])
        end = lax.while_loop(going, step, _Walk(start, gradient, -gradient, memory, 0 * rounds))
        nearer = end.point.done | (jnp.sum(end.gradient**2) < jnp.sum(gradient**2))
        return select(nearer, end.point, start), jnp.where(nearer, rounds + 1, _MOST_ROUNDS)

    first = visit(x), jnp.where(wanted, 0, _MOST_ROUNDS)
    end = lax.while_loop(lambda c: ~c[0].done & (c[1] < _MOST_ROUNDS), run, first)[0]
    return end.x, end.done
