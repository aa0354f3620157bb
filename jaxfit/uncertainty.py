"""Standard errors that know about rank and bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit.backend.compile import blocking_jit, cached
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.tracing.zeros import with_still_zeros
from jaxfit.drivers.implicit import moving_part
from jaxfit.linalg import Solved, Triangle, diagonal
from jaxfit.solve.arguments import start_and_bounds
from jaxfit.solve.compiled import Inputs, Solution, flat_bounds, on_flat, split
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status


class Errors(NamedTuple):
    """(JᵀJ)⁻¹ as errors and correlations, which stay in range where their products may not."""

    stderr: Array  # (p,), for unit noise: infinite if undetermined, NaN if held
    correlation: Array  # (p, p): NaN beside an error that is not finite


def errors(norms: Array, solved: Solved, on_bound: Array) -> Errors:
    """The errors from the column norms and the undamped solve at a solution."""
    spread = jnp.sqrt(diagonal(solved.inverse))
    unknown = jnp.where(on_bound, jnp.nan, jnp.inf)
    known = ~solved.dependent & (spread > 0)
    reciprocal = jnp.where(known, 1 / spread, jnp.nan)
    stderr = jnp.where(known, spread / norms, unknown)
    return Errors(stderr, solved.inverse * reciprocal * reciprocal[:, None])


def covariance(
    residual: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    bounds: tuple[Any, Any] | None = None,
    absolute: bool = False,
) -> Array:
    """s²(JᵀJ)⁻¹ at a least-squares solution, with s² = ‖r‖²/(n − rank), under `jit` and `vmap`.

    Args:
        residual: As given to `least_squares`, like `args` and `bounds`.
        x: Its `Solution`, or a point. A failed solution gives NaN.
        absolute: The residuals are divided by their true standard deviations, so s² = 1.

    Returns:
        Shape (p, p), in the order of `jax.flatten_util.ravel_pytree(x)`. The variance of an
        undetermined parameter is infinite, and that of one on a bound is NaN; their
        covariances are NaN. The others' are those with the bound holding.

    Examples:
        >>> residual = lambda mean: mean - jnp.array([1.0, 2.0, 6.0])
        >>> jf.uncertainty.covariance(residual, jf.least_squares(residual, 0.0)).round(6)
        Array([[2.333333]], dtype=float64)
    """
    return _call(residual, x, args, bounds, absolute, matrix=True)


def standard_errors(
    residual: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    bounds: tuple[Any, Any] | None = None,
    absolute: bool = False,
) -> Any:
    """The square roots of the diagonal of `covariance`, with the structure of the parameters.

    Examples:
        >>> residual = lambda p: p["mean"] - jnp.array([1.0, 3.0])
        >>> jf.uncertainty.standard_errors(residual, {"mean": 2.0})["mean"].round(6)
        Array(1., dtype=float64)
    """
    return _call(residual, x, args, bounds, absolute, matrix=False)


def _call(
    residual: Callable[..., Any], x: Any, args: Any, bounds: Any, absolute: bool, matrix: bool
) -> Any:
    x, status = (x.x, x.status) if isinstance(x, Solution) else (x, np.int32(Status.CONVERGED))
    x, bounds = start_and_bounds(x, bounds)
    program, inputs = split(residual, x, args)
    return _compiled(program, matrix)(inputs, x, bounds, status, absolute)


@cached
def _compiled(program: Program, matrix: bool) -> Callable[..., Any]:
    @blocking_jit()
    def uncertainty(inputs: Inputs, x: Any, bounds: Any, status: Array, absolute: Array) -> Any:
        (flat, unravel), limits = ravel_pytree(x), flat_bounds(bounds)
        lower, upper = limits or (-jnp.inf, jnp.inf)
        columns = _columns(program, unravel, flat, inputs, limits)
        on_bound, success = (flat <= lower) | (flat >= upper), status == Status.CONVERGED
        stderr, correlation = _scaled_errors(columns, on_bound, success, absolute)
        if not matrix:
            return unravel(stderr)
        return jnp.where(jnp.eye(len(flat), dtype=bool), 1, correlation) * stderr * stderr[:, None]

    return uncertainty


def _columns(program: Program, unravel: Callable[[Array], Any], *values: Any) -> Array:
    """[J r] at `(flat, inputs, limits)`, with derivatives."""

    def columns_at(flat: Array, inputs: Any, limits: Any) -> Any:
        function = on_flat(program, inputs, unravel, squares=True, forward=True)
        return Residuals(function, jax.eval_shape(function, flat).size, bounds=limits).columns(flat)

    # What mends 0·∞ in a Jacobian has no reverse mode, so derivatives go round it.
    def rule(values: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        rebuild, moving, dots = moving_part(values, tangents)

        def plain(x: Array, moving: Any) -> Array:
            return on_flat(program, rebuild(moving)[1], unravel, squares=True, forward=False)(x)

        def columns(moving: Any) -> Array:
            x = rebuild(moving)[0]
            return jnp.vstack([jax.jacfwd(function)(x, moving).T, function(x, moving)])

        function = with_still_zeros(plain, values[0], moving)
        return mended(*values), jax.jvp(columns, (moving,), (dots,))[1]

    mended = jax.custom_jvp(columns_at)
    mended.defjvp(rule, symbolic_zeros=True)
    return mended(*values)


def _scaled_errors(columns: Array, on_bound: Array, success: Array, absolute: Array) -> Errors:
    model = Triangle.scale(Triangle.compress(columns))
    solved = model.reveal(~on_bound & (model.norms[:-1] > 0))
    stderr, correlation = errors(model.norms[:-1], solved, on_bound)
    spare = columns.shape[1] - solved.rank
    noise = jnp.where(absolute, 1, jnp.where(spare > 0, model.norms[-1] / jnp.sqrt(spare), jnp.nan))
    stderr = jnp.where(jnp.isinf(stderr), stderr, noise * stderr)
    return Errors(
        jnp.where(success & jnp.isfinite(model.norms).all(), stderr, jnp.nan), correlation
    )
