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
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxfit.backend.tracing.zeros import with_still_zeros
from jaxfit.linalg import Triangle, diagonal, matmul, norm, rank_tolerance


def differentiable(
    solve: Callable[[Any, Any], Any], pose: Callable[[Any], Any], squares: bool
) -> Callable[[Any, Any], Any]:
    """Give `solve(theta, settings)` derivatives in `theta`, of any order and in either mode.

    Args:
        solve: Returns a named tuple with a flat `x`, `value` and `success`.
        pose: Maps `theta` to the function of x and its bounds, or None.
        squares: The function returns residuals, and f is half of their sum of squares.
    """
    wrapped = jax.custom_jvp(solve)

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        solution = wrapped(*primals)
        rebuild, moving, dots = moving_part(primals[0], tangents[0])
        x_dot, value_dot, smooth = _tangents(
            lambda moving: pose(rebuild(moving)), moving, dots, solution.x, squares
        )
        failure = jnp.where(solution.success & smooth, 1, jnp.nan).astype(x_dot.dtype)
        zeros = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), solution)
        return solution, zeros._replace(x=x_dot * failure, value=value_dot * failure)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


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


def _tangents(
    pose: Callable[[Any], Any], theta: Any, theta_dot: Any, x: Array, squares: bool
) -> tuple[Array, Array, Array | bool]:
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
    z_dot = -_solve_definite(hessian, along_theta(jax.grad(objective)), held)
    x_dot = jax.jvp(point, (origin, theta), (z_dot, theta_dot))[1]
    smooth = squares or ~_on_kink(frozen, *lax.stop_gradient((x, hessian)), held, bounds)
    # At a minimum the motion of x leaves the value alone, so it needs no solve.
    return x_dot, along_theta(objective), smooth


def _on_kink(
    objective: Callable[[Array], Array], x: Array, hessian: Array, held: Array, bounds: Any
) -> Array:
    """Whether x keeps a slope that no Newton step removes, so that g = 0 does not define it."""
    value, gradient = jax.value_and_grad(objective)(x)
    step = -_solve_definite(hessian, gradient, held)
    trial = jnp.where(jnp.isfinite(step), x + step, x)
    trial = trial if bounds is None else jnp.clip(trial, *bounds)
    trial_value, trial_gradient = jax.value_and_grad(objective)(trial)
    promise, tolerance = -jnp.sum(gradient * step), jnp.finfo(x.dtype).eps ** 0.5
    left = jnp.sum(trial_gradient * _solve_definite(hessian, trial_gradient, held))
    scale = jnp.sqrt(jnp.where(held, 0, diagonal(hessian)))
    matters = (promise > tolerance * abs(value)) & (
        norm(scale * step) > tolerance * norm(scale * x)
    )
    straight = jnp.any(~held & (scale == 0) & (gradient != 0))
    return straight | matters & (trial_value > value) & (left > promise / 16)


def _solve_definite(matrix: Array, vector: Array, held: Array) -> Array:
    """Solve for all but the held parameters, on a unit diagonal. NaN if that is singular."""
    matrix = jnp.where(held | held[:, None], 0, matrix)
    scale = lax.stop_gradient(lax.rsqrt(jnp.where(held, 1, diagonal(matrix))))
    factor = jnp.linalg.cholesky(matrix * scale * scale[:, None] + jnp.diag(held))
    regular = jnp.min(diagonal(factor)) ** 2 > rank_tolerance(matrix.dtype)
    solved = cho_solve((factor, True), jnp.where(held, 0, vector) * scale) * scale
    return solved * jnp.where(regular, 1, jnp.nan).astype(matrix.dtype)


def _whitener(residual: Callable[[Array], Array], x: Array, held: Array) -> Array:
    """R⁻¹, for J = QR on the parameters that are free and have an effect."""
    columns = jnp.where(held[:, None], 0, jax.jacfwd(residual)(x).T)
    norms = norm(columns, 1)
    idle, norms = norms == 0, jnp.where(norms == 0, 1, norms)
    triangle = Triangle.compress(jnp.hstack([columns / norms[:, None], jnp.diag(idle)]))
    # Where J is singular the residuals' own curvature may still fix x, so leave that to H.
    regular = jnp.min(jnp.abs(diagonal(triangle))) > rank_tolerance(x.dtype)
    identity = jnp.eye(x.size, dtype=x.dtype)
    return jnp.where(regular, solve_triangular(triangle, identity), identity) / norms[:, None]
