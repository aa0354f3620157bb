"""The derivative of a minimum with respect to whatever defines the problem.

At a minimum of f(x, θ) the gradient g is zero in the parameters that no bound holds, and
stays zero as θ moves, so H·dx = −(∂g/∂θ)·dθ. A held parameter moves with its bound.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.backend.tracing.zeros import with_still_zeros
from jaxfit.drivers.failures import (
    moving_part,
    nan_if_failed,
    stop_gradient_if,
    tangent_signal,
    zero_tangent,
    zeroed,
)
from jaxfit.linalg import Triangle, diagonal, matmul, norm, rank_tolerance


def differentiable(
    solve: Callable[[Any, Any], Any], pose: Callable[[Any], Any], squares: bool
) -> Callable[[Any, Any], Any]:
    """Give `solve(theta, settings)` derivatives in `theta`, of any order and in either mode.

    Args:
        solve: Returns a named tuple with a flat `x`, `value`, `success` and `on_kink`.
        pose: Maps `theta` to the function of x and its bounds, or None.
        squares: The function returns residuals, and f is half of their sum of squares.
    """
    wrapped = jax.custom_jvp(solve)

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        solution = wrapped(*primals)
        rebuild, moving, dots = moving_part(primals[0], tangents[0])
        failed, signal = ~solution.success, tangent_signal(moving, dots)
        moving, x = stop_gradient_if(failed, (moving, solution.x))
        x_dot, value_dot, smooth, regular = _tangents(
            lambda moving: pose(rebuild(moving)), moving, zeroed(failed, dots), x, squares
        )
        smooth &= ~solution.on_kink
        return solution, jax.tree.map(zero_tangent, solution)._replace(
            x=nan_if_failed(failed | ~smooth | ~regular, x_dot, signal),
            value=nan_if_failed(failed | ~smooth, value_dot, signal),
        )

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _tangents(
    pose: Callable[[Any], Any], theta: Any, theta_dot: Any, x: Array, squares: bool
) -> tuple[Array, Array, Array, Array]:
    """The tangents of x and of the value, and whether f is smooth and H regular at x."""
    function = with_still_zeros(lambda x, theta: pose(theta)[0](x), x, theta)
    bounds = pose(lax.stop_gradient(theta))[1]
    held = jnp.zeros(x.shape, bool) if bounds is None else (x <= bounds[0]) | (x >= bounds[1])
    # x + basis·z, with J·basis orthonormal, does not square the condition number of J.
    frozen = functools.partial(function, theta=lax.stop_gradient(theta))
    basis = _whitener(frozen, lax.stop_gradient(x), held) if squares else None

    def point(z: Array, theta: Any) -> Array:
        moved, bounds = x + (z if basis is None else matmul(basis, z)), pose(theta)[1]
        if bounds is None:
            return moved
        return jnp.where(held, jnp.where(x <= bounds[0], bounds[0], bounds[1]), moved)

    def objective(z: Array, theta: Any) -> Array:
        value = function(point(z, theta), theta)
        return jnp.sum(value * value) / 2 if squares else value

    def along_theta(function: Callable[[Array, Any], Array]) -> Array:
        return jax.jvp(lambda theta: function(origin, theta), (theta,), (theta_dot,))[1]

    origin = jnp.zeros_like(x)
    hessian = jax.hessian(objective)(origin, theta)
    solve, regular = _inverse(hessian, held)
    z_dot = -solve(along_theta(jax.grad(objective)))
    x_dot = jax.jvp(point, (origin, theta), (z_dot, theta_dot))[1]
    smooth = squares or ~_on_kink(frozen, *lax.stop_gradient((x, hessian)), held, bounds)
    # At a minimum the motion of x leaves the value alone, so it needs no solve.
    return x_dot, along_theta(objective), jnp.asarray(smooth), regular


def _on_kink(
    objective: Callable[[Array], Array], x: Array, hessian: Array, held: Array, bounds: Any
) -> Array:
    """Whether x keeps a slope that no Newton step removes, so that g = 0 does not define it."""
    value, gradient = jax.value_and_grad(objective)(x)
    solve, regular = _inverse(hessian, held)
    step = -solve(gradient)
    trial = jnp.where(regular & jnp.isfinite(step), x + step, x)
    trial = trial if bounds is None else jnp.clip(trial, *bounds)
    trial_value, trial_gradient = jax.value_and_grad(objective)(trial)
    promise, tolerance = -jnp.sum(gradient * step), jnp.finfo(x.dtype).eps ** 0.5
    left = jnp.sum(trial_gradient * solve(trial_gradient))
    scale = jnp.sqrt(jnp.where(held, 0, diagonal(hessian)))
    matters = (promise > tolerance * abs(value)) & (
        norm(scale * step) > tolerance * norm(scale * x)
    )
    straight = jnp.any(~held & (scale == 0) & (gradient != 0))
    return straight | regular & matters & (trial_value > value) & (left > promise / 16)


def _inverse(matrix: Array, held: Array) -> tuple[Callable[[Array], Array], Array]:
    """A solver for all but the held parameters, and whether the matrix is positive definite.

    If it is not, the solver returns finite nonsense, so that a zero cotangent stays zero.
    """
    matrix = jnp.where(held | held[:, None], 0, matrix) + jnp.diag(held)
    size = lax.stop_gradient(diagonal(matrix))
    scale = lax.rsqrt(jnp.where(size > 0, size, 1))
    matrix *= scale * scale[:, None]
    pivots = diagonal(jnp.linalg.cholesky(lax.stop_gradient(matrix)))
    regular = jnp.min(pivots) ** 2 > rank_tolerance(matrix.dtype)
    factor = jnp.linalg.cholesky(jnp.where(regular, matrix, jnp.eye(len(held), dtype=size.dtype)))
    solve = functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    return lambda b: solve(jnp.where(held, 0, b) * scale) * scale, regular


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
