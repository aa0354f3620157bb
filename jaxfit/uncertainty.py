"""Standard errors from residuals or from a likelihood, which allow for rank and bounds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import is_traced, leniently
from jaxfit.backend.compile import blocking_jit, cached, is_eager
from jaxfit.backend.precision import like_inputs, scope
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.tracing.zeros import with_still_zeros
from jaxfit.drivers.failures import maskable, moving_part
from jaxfit.drivers.implicit import iterated_inverse
from jaxfit.krylov import MOST_DENSE, column_norms
from jaxfit.linalg import Solved, Triangle, diagonal, in_turn, matmul, norm, rank_tolerance
from jaxfit.solve.arguments import start_and_bounds
from jaxfit.solve.compiled import Inputs, Solution, flat_bounds, on_flat, split
from jaxfit.solve.jacobians import Choice, operator_at
from jaxfit.solve.planning import form_of
from jaxfit.solvers.operators import Operator, reciprocal
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status

_FURTHEST_FROM_MINIMUM = 0.3  # standard errors


class Errors(NamedTuple):
    """(JᵀJ)⁻¹ as errors and correlations, which stay in range where their products may not."""

    stderr: Array  # (p,), for unit noise: infinite if undetermined, NaN if held
    correlation: Array  # (p, p): NaN beside an error that is not finite


def errors(norms: Array, solved: Solved, on_bound: Array) -> Errors:
    """The errors from the column norms and the undamped solve at a solution."""
    known = ~solved.dependent & (diagonal(solved.inverse) > 0)
    return _from_inverse(norms, solved.inverse, known, on_bound)


def _from_inverse(norms: Array, inverse: Array, known: Array, on_bound: Array) -> Errors:
    # What is unknown is left out of the arithmetic, where it would spoil the others' derivatives.
    unit_stderr = jnp.sqrt(jnp.where(known, diagonal(inverse), 1))
    stderr = unit_stderr / jnp.where(known, norms, 1)
    reciprocal = 1 / unit_stderr
    correlation = jnp.where(
        known & known[:, None], inverse * reciprocal * reciprocal[:, None], jnp.nan
    )
    return Errors(jnp.where(known, stderr, jnp.where(on_bound, jnp.nan, jnp.inf)), correlation)


def covariance(
    residual: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    bounds: Any = None,
    absolute: bool = False,
    of: Callable[[Any], Any] | None = None,
) -> Array:
    """The covariance of a least-squares or maximum-likelihood estimate, under `jit` and `vmap` too.

    For residuals it is s²(JᵀJ)⁻¹, with s² = ‖r‖²/(n − rank). A scalar objective must be a negative
    log-likelihood, and gives the inverse of its Hessian, or NaN if `x` is not at a minimum.

    Args:
        residual: The function given to `least_squares` or `minimize`, like `args` and `bounds`.
        x: Its `Solution`, or a point. A failed solution gives NaN, and one with an `aux` has
            that output of the function left out.
        absolute: The residuals are divided by their true standard deviations, so s² = 1.
        of: A function of x, such as `lambda x: x["poses"][-1]`, whose values take the place of
            the parameters. A large problem then needs no dense matrix.

    Returns:
        Shape (p, p), in the order of `jax.flatten_util.ravel_pytree(x)`. The variance of an
        undetermined parameter is infinite, and that of one on a bound is NaN; their
        covariances are NaN. The others' are those with the bound holding.

    Examples:
        >>> residual = lambda mean: mean - jnp.array([1.0, 2.0, 6.0])
        >>> jf.uncertainty.covariance(residual, jf.least_squares(residual, 0.0)).round(6)
        Array([[2.333333]], dtype=float64)
        >>> nll = lambda rate: jf.losses.poisson_nll(9, rate)
        >>> jf.uncertainty.covariance(nll, jf.minimize(nll, 1.0)).round(6)
        Array([[9.]], dtype=float64)
    """
    return _call(residual, x, args, bounds, absolute, of, matrix=True)


def standard_errors(
    residual: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    bounds: Any = None,
    absolute: bool = False,
    of: Callable[[Any], Any] | None = None,
) -> Any:
    """The square roots of the diagonal of `covariance`, with the structure of the parameters.

    Examples:
        >>> residual = lambda p: p["mean"] - jnp.array([1.0, 3.0])
        >>> jf.uncertainty.standard_errors(residual, {"mean": 2.0})["mean"].round(6)
        Array(1., dtype=float64)
    """
    return _call(residual, x, args, bounds, absolute, of, matrix=False)


def _call(
    residual: Callable[..., Any],
    x: Any,
    args: Any,
    bounds: Any,
    absolute: bool,
    of: Any,
    matrix: bool,
) -> Any:
    status, squares = np.int32(Status.CONVERGED), None
    if isinstance(x, Solution):
        if x.parts:
            residual = functools.partial(_without_aux, residual, x.parts)
        x, status, squares = x.x, x.status, x.squares
    x, bounds = start_and_bounds(x, bounds)
    program, inputs = split(residual, x, args)
    claims_sigma = is_traced(absolute) or bool(absolute)
    values = inputs, x, bounds, status, absolute
    if of is None:
        return _compiled(program, matrix, squares, claims_sigma)(*values)

    slopes, unravel = _slopes(of, x)
    if _is_likelihood(_outputs(program, inputs, x), squares, claims_sigma):
        choice = Choice("dense" if slopes.shape[1] <= MOST_DENSE else "hessian")
    else:
        choice = form_of(program, inputs, x, "auto")
    if choice.form == "dense":
        found = _propagated(slopes, _compiled(program, True, squares, claims_sigma)(*values))
    else:
        found = _without_matrix(program, choice.form)(slopes, choice.layout, *values)
        # A pattern that was a wrong guess leaves nothing known.
        if choice.found and is_eager() and np.isnan(np.asarray(found)).all():
            found = _without_matrix(program, "matrix-free")(slopes, None, *values)
    return found if matrix else unravel(jnp.sqrt(diagonal(found)))


def _without_aux(function: Callable[..., Any], parts: int, *args: Any) -> Any:
    """The output that was minimised, whether or not `function` still returns an aux beside it."""
    outputs = function(*args)
    is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
    return outputs[0] if is_pair and len(jax.tree.leaves(outputs[0])) == parts else outputs


def _slopes(of: Callable[[Any], Any], x: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The Jacobian of `of` on flat vectors, and the map from its flat values to their pytree."""
    flat, unravel = ravel_pytree(x)
    slopes = jax.jacrev(lambda flat: ravel_pytree(of(unravel(flat)))[0])(flat)
    return slopes, ravel_pytree(of(unravel(flat)))[1]


@blocking_jit()
def _propagated(slopes: Array, covariance: Array) -> Array:
    """slopes·covariance·slopesᵀ, with the parameters on bounds held."""
    variances, reads = diagonal(covariance), slopes != 0
    found = matmul(slopes, matmul(jnp.where(jnp.isfinite(covariance), covariance, 0), slopes.T))
    undetermined = jnp.any(reads & jnp.isinf(variances), 1)
    return _blanked(found, undetermined, ~jnp.any(reads & ~jnp.isnan(variances), 1))


def _blanked(covariance: Array, undetermined: Array, unknown: Array) -> Array:
    known = ~undetermined & ~unknown
    variances = jnp.where(undetermined & ~unknown, jnp.inf, jnp.nan)
    blanks = jnp.where(jnp.eye(len(known), dtype=bool), variances, jnp.nan)
    return jnp.where(known & known[:, None], covariance, blanks)


@cached
def _without_matrix(program: Program, form: str) -> Callable[..., Array]:
    """The covariance of some functions of many parameters, from one solve for each function."""

    @blocking_jit()
    def covariance(
        slopes: Array, layout: Any, inputs: Inputs, x: Any, bounds: Any, status: Any, absolute: Any
    ) -> Array:
        flat, unravel = ravel_pytree(x)
        lower, upper = flat_bounds(bounds) or (-jnp.inf, jnp.inf)
        free, squares = (flat > lower) & (flat < upper), form != "hessian"
        function = on_flat(program, inputs, unravel, squares, forward=False)
        slopes = jnp.where(free, slopes, 0)
        if squares:
            model = operator_at(form if form == "sparse" else "matrix-free", layout, function)(flat)
            found, undetermined, sound = _from_operator(model, slopes, free, absolute)
        else:
            found, undetermined, sound = _from_products(function, flat, slopes, free)
        unknown = ~sound | ~slopes.any(1) | (status != Status.CONVERGED)
        return _blanked((found + found.T) / 2, undetermined, unknown)

    return covariance


def _from_operator(
    model: Operator, slopes: Array, free: Array, absolute: Array
) -> tuple[Array, Array, Array]:
    """The covariance of slopes·x, which of its rows are undetermined, and which can be trusted."""
    idle, eps = model.norms[:-1] == 0, jnp.finfo(slopes.dtype).eps
    units, moving = slopes * reciprocal(model.norms[:-1]), free & ~idle
    ridge = jnp.full(free.shape, model.least_ridge, slopes.dtype)
    solved, shortfall = model.invert_each(moving, ridge, units, eps**0.6)
    # What the ridge took from the variance is all of it for a direction that nothing else fixes.
    found, taken = matmul(solved, units.T), matmul(solved * ridge, solved.T)
    undetermined = (diagonal(taken) > diagonal(found) / 2) | jnp.any(slopes * idle != 0, 1)
    spare = model.residual.size - moving.sum(dtype=slopes.dtype)
    noise = jnp.where(absolute, 1, jnp.where(spare > 0, model.norms[-1] ** 2 / spare, jnp.nan))
    sound = (undetermined | (shortfall == 0)) & model.faithful & jnp.isfinite(model.norms).all()
    return noise * (found + taken), undetermined, sound


def _from_products(
    objective: Callable[[Array], Array], x: Array, slopes: Array, free: Array
) -> tuple[Array, Array, Array]:
    """The same from a negative log-likelihood, whose Hessian must be positive definite."""
    gradient, times = jax.linearize(jax.grad(objective), x)
    solve = iterated_inverse(times, column_norms(times, x.size, x), ~free).solve
    sides = jnp.vstack([slopes, jnp.where(free, gradient, 0)])
    found = matmul(lax.map(solve, sides), sides.T)
    sound = jnp.isfinite(diagonal(found)[:-1]) & (found[-1, -1] < _FURTHEST_FROM_MINIMUM**2)
    return found[:-1, :-1], jnp.zeros_like(sound), sound


def _outputs(program: Program, inputs: Inputs, x: Any) -> list[Any]:
    arrays = [*jax.tree.leaves(x), *inputs.arguments, *inputs.captured]
    return jax.eval_shape(lambda: program(inputs.scalars, arrays, False))


@cached
def _compiled(
    program: Program, matrix: bool, squares: bool | None, claims_sigma: bool
) -> Callable[..., Any]:
    @blocking_jit()
    def uncertainty(inputs: Inputs, x: Any, bounds: Any, status: Array, absolute: Array) -> Any:
        flat, unravel = ravel_pytree(x)
        likelihood = _is_likelihood(_outputs(program, inputs, x), squares, claims_sigma)

        def estimate(
            flat: Array, inputs: Inputs, limits: Any, status: Array, absolute: Array
        ) -> Array:
            lower, upper = limits or (-jnp.inf, jnp.inf)
            on_bound = (flat <= lower) | (flat >= upper)
            if likelihood:
                stderr, correlation = _hessian_errors(program, unravel, flat, inputs, on_bound)
            else:
                columns = _columns(program, unravel, flat, inputs, limits)
                stderr, correlation = _scaled_errors(columns, on_bound, absolute)
            stderr = jnp.where(status == Status.CONVERGED, stderr, jnp.nan)
            return _covariance(stderr, correlation) if matrix else stderr

        values = flat, inputs, flat_bounds(bounds), status, absolute
        found = maskable(estimate, lambda found: ~jnp.isfinite(found).any())(*values)
        return found if matrix else unravel(found)

    return uncertainty


def _is_likelihood(outputs: list[Any], squares: bool | None, claims_sigma: bool) -> bool:
    """Whether a function with these outputs is an objective, and does not return residuals."""
    if squares or len(outputs) != 1 or outputs[0].size != 1 or outputs[0].dtype.kind == "c":
        return False
    if squares is None and claims_sigma:
        if outputs[0].shape == ():
            raise ValueError(
                "a scalar could be one residual or a negative log-likelihood: return an array of "
                "shape (1,) for the first, or leave out absolute=True for the second"
            )
        return False
    return True  # one residual alone could not give the noise level


def _covariance(stderr: Array, correlation: Array) -> Array:
    """Only finite entries are multiplied, so that the others can be masked out of a gradient."""
    known, on_diagonal = jnp.isfinite(stderr), jnp.eye(len(stderr), dtype=bool)
    both, finite = known & known[:, None], jnp.where(known, stderr, 0)
    products = jnp.where(both & ~on_diagonal, correlation, 1) * finite * finite[:, None]
    return jnp.where(both, products, jnp.where(on_diagonal, stderr, jnp.nan))


def _hessian_errors(
    program: Program, unravel: Callable[[Array], Any], x: Array, inputs: Inputs, on_bound: Array
) -> Errors:
    """The errors from the Hessian of a negative log-likelihood, scaled to a unit diagonal."""

    def plain(x: Array, inputs: Inputs) -> Array:
        return on_flat(program, inputs, unravel, squares=False, forward=False)(x)

    def slope(z: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(objective)(z, inputs)
        return gradient, (value, gradient)

    objective, eps = with_still_zeros(plain, x, inputs), jnp.finfo(x.dtype).eps
    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(x)
    hessian = jnp.where(on_bound | on_bound[:, None], 0, hessian) + jnp.diag(on_bound)
    norms = jnp.sqrt(jnp.abs(lax.stop_gradient(diagonal(hessian))))
    norms = jnp.where(norms > 0, norms, 1)
    hessian, gradient = hessian / norms / norms[:, None], jnp.where(on_bound, 0, gradient) / norms

    # Adding the projection on the null space changes no error that the data determine.
    curvatures, directions = in_turn(jnp.linalg.eigh, lax.stop_gradient(hessian))
    null = directions * (curvatures < 8 * rank_tolerance(x.dtype))
    inverse = jnp.linalg.inv(hessian + matmul(null, null.T))
    known = ~on_bound & (norm(null, 1) < eps**0.4)
    at_minimum = jnp.isfinite(value) & (curvatures[0] > -(eps**0.4))
    at_minimum &= matmul(gradient, matmul(inverse, gradient)) < _FURTHEST_FROM_MINIMUM**2
    stderr, correlation = _from_inverse(norms, inverse, known, on_bound)
    return Errors(jnp.where(at_minimum, stderr, jnp.nan), correlation)


def _columns(program: Program, unravel: Callable[[Array], Any], *values: Any) -> Array:
    """[J r] at `(flat, inputs, limits)`, with derivatives."""

    def columns_at(flat: Array, inputs: Any, limits: Any) -> Any:
        function = on_flat(program, inputs, unravel, squares=True, forward=True)
        return Residuals(function, jax.eval_shape(function, flat).size, bounds=limits).columns(flat)

    # The finite differences that replace 0·∞ have no reverse mode, so derivatives avoid them.
    def rule(values: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        rebuild, moving, dots = moving_part(values, tangents)

        def plain(x: Array, moving: Any) -> Array:
            return on_flat(program, rebuild(moving)[1], unravel, squares=True, forward=False)(x)

        def columns(moving: Any) -> Array:
            x = rebuild(moving)[0]
            return jnp.vstack([jax.jacfwd(function)(x, moving).T, function(x, moving)])

        function = with_still_zeros(plain, values[0], moving)
        return wrapped(*values), jax.jvp(columns, (moving,), (dots,))[1]

    wrapped = jax.custom_jvp(columns_at)
    wrapped.defjvp(leniently(rule), symbolic_zeros=True)
    return wrapped(*values)


def _scaled_errors(columns: Array, on_bound: Array, absolute: Array) -> Errors:
    """The errors from [J r], with the noise level from r unless it is `absolute`."""
    model = Triangle.scale(Triangle.compress(columns))
    solved = model.reveal(~on_bound & (model.norms[:-1] > 0))
    stderr, correlation = errors(model.norms[:-1], solved, on_bound)
    spare, known = columns.shape[1] - solved.rank, jnp.isfinite(stderr)
    noise = jnp.where(absolute, 1, jnp.where(spare > 0, model.norms[-1] / jnp.sqrt(spare), jnp.nan))
    stderr = jnp.where(known, noise * jnp.where(known, stderr, 0), stderr)
    return Errors(jnp.where(jnp.isfinite(model.norms).all(), stderr, jnp.nan), correlation)


scope(globals(), like_inputs)
