"""`minimize` and `least_squares`: pytrees and closures outside, a flat vector inside."""

from collections.abc import Callable
from typing import Any

from jaxfit.solve.compiled import Solution
from jaxfit.solve.planning import solve
from jaxfit.solvers import LevenbergMarquardt, Optax
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.objective import Minimiser

__all__ = ["Solution", "least_squares", "minimize"]


def minimize(
    objective: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    solver: Minimiser | Any = None,
    bounds: Any = None,
    history: bool = False,
    key: Any = None,
    has_aux: bool = False,
    callback: Callable[[int, Any, Any], Any] | None = None,
) -> Solution:
    """Minimise objective(x, *args) subject to lower ≤ x ≤ upper, under `jit` and `vmap` too.

    `x` and `value` have derivatives with respect to `args`, `bounds` and whatever `objective`
    closes over. They are NaN if the solve failed or ended on a kink, or for `x` if the
    Hessian is singular, unless `jnp.where` masks that solve out.

    Args:
        objective: Returns a real scalar. NaN marks a point to keep away from.
        x0: The start: any pytree. One outside the bounds is moved onto them. A `Solution` is
            resumed, with the solver's memory, for up to `max_steps` more steps.
        args: Further arguments of `objective`.
        solver: `LBFGS` by default, or `Proximal` if the objective has an ℓ1 term in x.
            An optax optimiser stands for `Optax(optimiser)`.
        bounds: `(lower, upper)`, each shaped like `x0`, or a scalar or None for any part of it.
            Or SciPy's forms: a `Bounds`, or one `(low, high)` for each entry of a vector.
        history: Record the path.
        key: A JAX random key, for global solvers and mini-batches.
        has_aux: The function returns a pair, whose second part at the answer is `solution.aux`.
        callback: `callback(step, x, value)` runs after each step, and stops the solve if true.

    Examples:
        >>> def lowest(c):
        ...     return jf.minimize(lambda x: jnp.exp(x) - c * x, 0.0).x  # log c
        >>> [round(float(v), 9) for v in jax.value_and_grad(lowest)(2.0)]
        [0.693147181, 0.5]
    """
    if hasattr(solver, "update"):
        solver = Optax(solver)
    if not isinstance(solver, Minimiser | None):
        raise TypeError(
            f"solver must be an instance such as LBFGS() or optax.adam(1e-2), not {solver!r}; "
            "the least-squares solvers belong to least_squares"
        )
    return solve(solver, objective, x0, args, bounds, history, has_aux, callback, key=key)


def least_squares(
    residual: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    solver: Descent | None = None,
    bounds: Any = None,
    history: bool = False,
    has_aux: bool = False,
    callback: Callable[[int, Any, Any], Any] | None = None,
    jacobian: Any = "auto",
) -> Solution:
    """Minimise ½‖residual(x, *args)‖² subject to lower ≤ x ≤ upper, under `jit` and `vmap` too.

    Derivatives of `x` and `value`, `has_aux`, `callback` and resuming are as for `minimize`.

    Args:
        residual: Returns an array, or any pytree of arrays.
        x0: The start: any pytree. One outside the bounds is moved onto them.
        args: Further arguments of `residual`.
        solver: The careful `LevenbergMarquardt` by default.
        bounds: `(lower, upper)`, each shaped like `x0`, or a scalar or None for any part of it.
            Or SciPy's forms: a `Bounds`, or one `(low, high)` for each entry of a vector.
        history: Record the path.
        jacobian: How to hold it: `"dense"`, `"sparse"`, `"wide"` or `"matrix-free"`, or the
            pattern of its entries, as a boolean or sparse matrix. By default it is chosen.

    Examples:
        >>> t, y = jnp.arange(4.0), jnp.array([2.0, 1.0, 0.5, 0.25])
        >>> solution = jf.least_squares(lambda p: p["a"] * p["r"] ** t - y, {"a": 1.0, "r": 1.0})
        >>> bool(solution.success), round(float(solution.x["r"]), 9)
        (True, 0.5)
    """
    solver = LevenbergMarquardt() if solver is None else solver
    if not isinstance(solver, Descent):
        raise TypeError(
            f"solver must be LevenbergMarquardt(), GaussNewton() or TrustRegion(), not {solver!r}"
        )
    return solve(solver, residual, x0, args, bounds, history, has_aux, callback, jacobian=jacobian)
