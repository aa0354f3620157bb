"""The derivative of a minimum with respect to whatever defines the problem.

At a minimum of f(x, θ) the gradient g is zero in the parameters that no bound holds, and
stays zero as θ moves, so H·dx = −(∂g/∂θ)·dθ. A held parameter moves with its bound.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import leniently
from jaxfit.backend.tracing.smooth import is_smooth
from jaxfit.backend.tracing.zeros import with_still_zeros
from jaxfit.drivers.failures import (
    moving_part,
    nan_if_failed,
    stop_gradient_if,
    tangent_signal,
    zero_tangent,
    zeroed,
)
from jaxfit.krylov import MOST_DENSE, column_norms, conjugate_gradients, probe
from jaxfit.linalg import Triangle, diagonal, matmul, norm, rank_tolerance


class Posed(NamedTuple):
    """A problem over a flat vector, with the fields of an `Objective`."""

    function: Callable[[Array], Array]
    bounds: Any
    l1: Array | None = None
    project: Callable[[Array], Array] | None = None


def differentiable(
    solve: Callable[[Any, Any], Any], pose: Callable[[Any], Posed], squares: bool
) -> Callable[[Any, Any], Any]:
    """Give `solve(theta, settings)` derivatives in `theta`, of any order and in either mode.

    Args:
        solve: Returns a named tuple with a flat `x`, `value`, `success` and `on_kink`.
        pose: Maps `theta` to the problem.
        squares: The function returns residuals, and f is half of their sum of squares.
    """
    wrapped = jax.custom_jvp(solve)

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        solution = wrapped(*primals)
        rebuild, moving, dots = moving_part(primals[0], tangents[0])
        failed, signal = ~solution.success, tangent_signal(moving, dots)
        moving, x = stop_gradient_if(failed, (moving, solution.x))
        tangents_of = _tangents if pose(primals[0]).project is None else _projected_tangents
        x_dot, value_dot, smooth, regular = tangents_of(
            lambda moving: pose(rebuild(moving)), moving, zeroed(failed, dots), x, squares
        )
        smooth &= ~solution.on_kink
        return solution, jax.tree.map(zero_tangent, solution)._replace(
            x=nan_if_failed(failed | ~smooth | ~regular, x_dot, signal),
            value=nan_if_failed(failed | ~smooth, value_dot, signal),
        )

    wrapped.defjvp(leniently(rule), symbolic_zeros=True)
    return wrapped


def _tangents(
    pose: Callable[[Any], Posed], theta: Any, theta_dot: Any, x: Array, squares: bool
) -> tuple[Array, Array, Array, Array]:
    """The tangents of x and of the value, and whether f is smooth and H regular at x."""
    function = with_still_zeros(lambda x, theta: pose(theta).function(x), x, theta)
    bounds, dense = _bounds(pose(lax.stop_gradient(theta)), x), x.size <= MOST_DENSE
    held = jnp.zeros(x.shape, bool) if bounds is None else (x <= bounds[0]) | (x >= bounds[1])
    # x + basis·z, with J·basis orthonormal, does not square the condition number of J.
    frozen = functools.partial(function, theta=lax.stop_gradient(theta))
    basis = _whitener(frozen, lax.stop_gradient(x), held) if squares and dense else None

    def point(z: Array, theta: Any) -> Array:
        moved, bounds = x + (z if basis is None else matmul(basis, z)), _bounds(pose(theta), x)
        if bounds is None:
            return moved
        return jnp.where(held, jnp.where(x <= bounds[0], bounds[0], bounds[1]), moved)

    def objective(z: Array, theta: Any) -> Array:
        value = function(point(z, theta), theta)
        return jnp.sum(value * value) / 2 if squares else value

    def along_theta(function: Callable[[Array, Any], Array]) -> Array:
        return jax.jvp(lambda theta: function(origin, theta), (theta,), (theta_dot,))[1]

    def inverse(theta: Any) -> Inverse:
        if dense:
            return _inverse(jax.hessian(objective)(origin, theta), held)
        times = jax.linearize(lambda z: jax.grad(objective)(z, theta), origin)[1]
        if not squares:
            sizes = column_norms(lambda v: lax.stop_gradient(times(v)), x.size, x)
            return iterated_inverse(times, sizes, held)
        residual, pull = jax.vjp(frozen, lax.stop_gradient(x))
        sizes = column_norms(lambda v: pull(v)[0], residual.size, x) ** 2
        return iterated_inverse(times, sizes, held)

    origin = jnp.zeros_like(x)
    hessian = inverse(theta)
    z_dot = -hessian.solve(along_theta(jax.grad(objective)))
    x_dot = jax.jvp(point, (origin, theta), (z_dot, theta_dot))[1]
    smooth = squares or is_smooth(frozen, x) or ~_on_kink(frozen, x, hessian, held, bounds)
    # At a minimum the motion of x leaves the value alone, so it needs no solve.
    return x_dot, along_theta(objective), jnp.asarray(smooth), hessian.regular


def _bounds(problem: Posed, x: Array) -> Any:
    """The bounds, which meet at each zero that an ℓ1 term holds."""
    if problem.l1 is None:
        return problem.bounds
    stuck = (x == 0) & (problem.l1 > 0)
    sides = problem.bounds or (-jnp.inf, jnp.inf)
    return tuple(jnp.where(stuck, jnp.zeros_like(x), side) for side in sides)


def _projected_tangents(
    pose: Callable[[Any], Any], theta: Any, theta_dot: Any, x: Array, squares: bool
) -> tuple[Array, Array, Array, Array]:
    """`_tangents` on a set, where x stays equal to the projection of x − t·g for any t > 0."""
    function = with_still_zeros(lambda x, theta: pose(theta).function(x), x, theta)
    slope, direction = jax.grad(function), probe(0, x.size, x.dtype)
    gradient, change = jax.jvp(lambda x: slope(x, theta), (x,), (direction,))
    steepness = norm(change) / norm(direction) + norm(gradient) / jnp.where(x.any(), norm(x), 1)
    length = lax.stop_gradient(jnp.where(steepness > 0, 1 / steepness, 1))

    def defect(x: Array, theta: Any) -> Array:
        return x - pose(theta).project(x - length * slope(x, theta))

    times = jax.linearize(lambda x: defect(x, theta), x)[1]
    push = -jax.jvp(lambda theta: defect(x, theta), (theta,), (theta_dot,))[1]
    transposed = jax.linear_transpose(times, x)
    if x.size <= MOST_DENSE:
        matrix, identity = jax.jacfwd(times)(x), jnp.eye(x.size, dtype=x.dtype)
        pivots = jnp.abs(diagonal(jnp.linalg.qr(lax.stop_gradient(matrix), mode="r")))
        regular = pivots.min() > rank_tolerance(x.dtype)
        x_dot = jnp.linalg.solve(jnp.where(regular, matrix, identity), push)
    else:  # the system is not symmetric, so solve its normal equations
        normal = iterated_inverse(lambda v: transposed(times(v))[0], x * 0 + 1, x != x)
        x_dot, regular = normal.solve(transposed(push)[0]), normal.regular
    value_dot = jax.jvp(function, (x, theta), (x_dot, theta_dot))[1]
    return x_dot, value_dot, regular, regular


class Inverse(NamedTuple):
    """Of the Hessian, on all but the held parameters."""

    solve: Callable[[Array], Array]
    regular: Array  # whether it is positive definite
    diagonal: Array  # or an estimate of that


def _on_kink(
    objective: Callable[[Array], Array], x: Array, hessian: Inverse, held: Array, bounds: Any
) -> Array:
    """Whether x keeps a slope that no Newton step removes, so that g = 0 does not define it."""
    x, (solve, regular, curvatures) = lax.stop_gradient(x), hessian
    value, gradient = jax.value_and_grad(objective)(x)
    step = -lax.stop_gradient(solve(gradient))
    trial = jnp.where(regular & jnp.isfinite(step), x + step, x)
    trial = trial if bounds is None else jnp.clip(trial, *bounds)
    trial_value, trial_gradient = jax.value_and_grad(objective)(trial)
    promise, tolerance = -jnp.sum(gradient * step), jnp.finfo(x.dtype).eps ** 0.5
    left = jnp.sum(trial_gradient * solve(trial_gradient))
    scale = jnp.sqrt(jnp.where(held, 0, curvatures))
    matters = (promise > tolerance * abs(value)) & (
        norm(scale * step) > tolerance * norm(scale * x)
    )
    straight = jnp.any(~held & (scale == 0) & (gradient != 0))
    return straight | regular & matters & (trial_value > value) & (left > promise / 16)


def iterated_inverse(times: Callable[[Array], Array], sizes: Array, held: Array) -> Inverse:
    """By conjugate gradients. It is they that give NaN, where the matrix is singular."""
    sizes, tolerance = lax.stop_gradient(sizes), jnp.finfo(sizes.dtype).eps ** 0.7

    def on_free(v: Array) -> Array:
        return jnp.where(held, v, times(jnp.where(held, 0, v)))

    def iterate(times: Callable[[Array], Array], b: Array) -> Array:
        found = conjugate_gradients(times, b, tolerance, jnp.where(~held & (sizes > 0), sizes, 1))
        return jnp.where(found.settled, found.solution, jnp.nan)

    def solve(b: Array) -> Array:
        return lax.custom_linear_solve(on_free, jnp.where(held, 0, b), iterate, symmetric=True)

    return Inverse(solve, jnp.array(True), sizes)


def _inverse(matrix: Array, held: Array) -> Inverse:
    """A singular matrix gives finite nonsense, so that a zero cotangent stays zero."""
    matrix = jnp.where(held | held[:, None], 0, matrix) + jnp.diag(held)
    size = lax.stop_gradient(diagonal(matrix))
    scale = lax.rsqrt(jnp.where(size > 0, size, 1))
    matrix *= scale * scale[:, None]
    pivots = diagonal(jnp.linalg.cholesky(lax.stop_gradient(matrix)))
    regular = jnp.min(pivots) ** 2 > rank_tolerance(matrix.dtype)
    factor = jnp.linalg.cholesky(jnp.where(regular, matrix, jnp.eye(len(held), dtype=size.dtype)))
    solve = functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    return Inverse(lambda b: solve(jnp.where(held, 0, b) * scale) * scale, regular, size)


def _whitener(residual: Callable[[Array], Array], x: Array, held: Array) -> Array:
    """R⁻¹, for J = QR on the parameters that are free and have an effect."""
    columns = jnp.where(held[:, None], 0, jax.jacfwd(residual)(x).T)
    norms = norm(columns, 1)
    idle, norms = norms == 0, jnp.where(norms == 0, 1, norms)
    triangle = Triangle.compress(jnp.hstack([columns / norms[:, None], jnp.diag(idle)]))
    # Where J is singular the residuals' own curvature may still fix x, so leave that to H.
    regular = jnp.min(jnp.abs(diagonal(triangle))) > rank_tolerance(x.dtype)
    identity = jnp.eye(x.size, dtype=x.dtype)
    inverse = jax.scipy.linalg.solve_triangular(triangle, identity)
    return jnp.where(regular, inverse, identity) / norms[:, None]
