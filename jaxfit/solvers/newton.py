"""Newton's method, safeguarded. It is also the judge of every other method that has derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import pytree_class, select
from jaxfit.krylov import conjugate_gradients
from jaxfit.linalg import norm
from jaxfit.solvers.backtracking import SearchState, advance, begin
from jaxfit.solvers.curvature import Curvature
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, integer, slack, unit
from jaxfit.status import Status

# Steps without progress before a nearly stationary point is accepted, and any other given up.
_SETTLED, _STALLED = 6, 40
# Steps taken below the rounding of the extent, in case the answer is tiny and not zero.
_STEPS_NEAR_ZERO = 3
_MOST_ESCAPES, _MOST_PRODUCTS = 30, 50


class _Model(NamedTuple):
    curvature: Curvature
    near_zero: Array  # accepted steps in a row
    escapes: Array  # from points that only looked like minima


@pytree_class
class Newton(Minimiser):
    """Step by δ = −|H|⁻¹g, shortened until the objective falls.

    |H| is the Hessian with its eigenvalues made positive, so δ always leads downhill.
    Beyond 256 parameters conjugate gradients take the place of the eigenvalues. Success needs
    H to have no negative curvature, and no lower value along its softest direction.

    Attributes:
        tolerance: Stop when every |δᵢ| ≤ tolerance·|xᵢ| and −g·δ ≤ tolerance²·|f|, or
            when δ is lost in rounding, which is what makes the stop follow the dtype.
        max_steps: The most trials.

    Examples:
        >>> solution = jf.minimize(lambda x: (x - 3) ** 2, 0.0, solver=jf.solvers.Newton())
        >>> round(float(solution.x), 9), int(solution.steps)
        (3.0, 1)
    """

    tolerance: float = 1e-9
    max_steps: int = 1000

    def init(self, problem: Objective, x: Array) -> SearchState:
        return begin(problem, x, _Model(Curvature.blank(x), integer(0), integer(0)))

    def confirms(self, problem: Objective, x: Array) -> Array:
        """Whether a few products with H show that x passes the test, which then need not be made.

        Conjugate gradients solve for the gradient plus an arbitrary vector of its size. They cannot
        settle while that has a part of negative curvature, and any soft part makes the step long.
        """
        eps, extent = epsilon(x), jnp.maximum(jnp.abs(x), problem.extent)
        (value, gradient), product = with_hessian(problem, x, unit(extent))
        free = problem.free(x, gradient)
        gradient = jnp.where(free, gradient, 0)
        anywhere = jnp.sin(jnp.arange(1, x.size + 1, dtype=x.dtype) ** 1.5) * free
        push = anywhere / norm(anywhere) - gradient / unit(norm(gradient))
        found = conjugate_gradients(
            lambda v: jnp.where(free, product(v), 0), push, 1e-4 / x.size**0.5, most=_MOST_PRODUCTS
        )
        step = found.solution * norm(gradient)
        close = jnp.all(jnp.abs(step) <= self.tolerance * jnp.abs(x) + 64 * eps * extent)
        close &= jnp.abs(jnp.sum(step * gradient)) <= self.tolerance**2 * jnp.abs(value)
        close |= jnp.all(jnp.abs(step) <= 64 * eps * extent)
        # At an inflection or the edge of a plateau, the values do not rise as H says.
        length = eps**0.2 / jnp.max(jnp.abs(found.solution) / unit(extent))
        move, rise = length * found.solution, length**2 * jnp.sum(found.solution * push) / 2
        values = lax.map(problem.cost, problem.clip(jnp.stack([x + move, x - move])))
        return found.settled & close & jnp.all(jnp.abs(values - value - rise) < rise / 2)

    def step(self, problem: Objective, state: SearchState) -> SearchState:
        x, old = state.trial, state.model.curvature
        extent = jnp.maximum(state.extent, jnp.abs(x))
        (value, gradient), product = with_hessian(problem, x, unit(extent))
        new = lax.optimization_barrier(Curvature.at(problem, product, x, gradient, unit(extent)))
        gradient = jnp.where(problem.free(x, gradient), gradient, 0)
        floor = 64 * epsilon(x) * extent
        still = jnp.abs(new.step) <= jnp.where(jnp.abs(x) <= floor, floor, 4 * epsilon(x) * abs(x))
        model = _Model(
            new, jnp.where(still.all(), state.model.near_zero + 1, 0), state.model.escapes
        )
        # Cancellation can hide a decrease. A short step that went as predicted made one.
        trusted = jnp.all(jnp.abs(x - state.x) <= 1e-4 * extent) & ~old.indefinite
        trusted &= jnp.all(jnp.abs(new.scale - old.scale) <= 0.1 * old.scale) & (state.length == 1)
        trusted &= 4 * jnp.sum(gradient * new.step) > jnp.sum(state.gradient * old.step)
        state = advance(problem, state, value, gradient, model, new.step, trusted)
        return self._test(problem, state)

    def _test(self, problem: Objective, state: SearchState) -> SearchState:
        x, value, curvature = state.x, state.value, state.model.curvature
        distance, promise = jnp.abs(curvature.step), -jnp.sum(state.gradient * curvature.step)
        close = jnp.all(distance <= self.tolerance * jnp.abs(x))
        close &= promise <= self.tolerance**2 * jnp.abs(value)
        close |= jnp.all(distance == 0) | (state.model.near_zero > _STEPS_NEAR_ZERO)
        near = jnp.all(distance <= jnp.maximum(self.tolerance, 64 * epsilon(x)) * state.extent)
        close |= (state.idle >= _SETTLED) & (near | (promise <= slack(value)))

        close, (lowest, lower, flat) = lax.optimization_barrier((close, _probe(problem, state)))
        stalled = (state.idle >= _STALLED) | (state.model.escapes >= _MOST_ESCAPES)
        # Values can show a way along a very narrow valley, unless a bound lies across the probe.
        narrow = curvature.hidden_gain > epsilon(x) ** 0.6 * jnp.abs(value)
        narrow &= jnp.abs(value) + curvature.hidden_gain > curvature.rounding(x)
        narrow &= problem.bounds is not None
        narrow |= curvature.singular & hides_a_slope(value, curvature.rounding(x))
        # An idle parameter of an exact fit has a curvature of rounding, whose sign means nothing.
        exact = (jnp.abs(value) < curvature.rounding(x)) & (problem.bounds is None)
        status = self.status(
            *(state.steps, x, value),
            (stalled, Status.STALLED),
            (close & ~lower & curvature.indefinite & ~exact, Status.SADDLE),
            (close & ~lower & narrow, Status.ILL_CONDITIONED),
            (close & ~lower & flat, Status.PLATEAU),
            (close & ~lower, Status.CONVERGED),
        )
        escape = state._replace(
            trial=lowest,
            direction=lowest - x,
            length=jnp.ones_like(value),
            gradient=jnp.zeros_like(x),
            model=state.model._replace(escapes=state.model.escapes + 1),
        )
        return select(close & lower, escape, state)._replace(status=status)


def hides_a_slope(value: Array, rounding: Array) -> Array:
    """Whether the `rounding` of the objective is too coarse to show that a valley is level.

    Where the Hessian is singular, only values can show that. An exact fit has nothing to gain.
    """
    size, eps = jnp.abs(value), epsilon(value)
    inexact, coarse = rounding < eps**0.15 * size, rounding > eps**0.55 * size
    return inexact & coarse


def with_hessian(problem: Objective, x: Array, size: Array) -> tuple[Any, Callable[..., Array]]:
    """The value and the gradient at x, and a function that multiplies by the Hessian there."""

    def differenced(v: Array) -> Array:
        length = epsilon(x) ** (1 / 3) / unit(jnp.max(jnp.abs(v) / size))
        gradients = lax.map(jax.grad(problem.function), jnp.stack([x + length * v, x - length * v]))
        return (gradients[0] - gradients[1]) / (2 * length)

    try:
        slope, linear = jax.linearize(jax.value_and_grad(problem.function), x)
    except TypeError, ValueError, NotImplementedError:
        # A callback may give only first derivatives. If it gives none, this raises again.
        return jax.value_and_grad(problem.function)(x), differenced
    # A custom_vjp has no forward mode, but complains only when it is compiled.
    if "custom_lin" in str(jax.make_jaxpr(linear)(x)):
        return slope, differenced
    return slope, lambda v: linear(v)[1]


def _probe(problem: Objective, state: SearchState) -> tuple[Array, Array, Array]:
    """The lowest of a few points on the softest line, whether it beats x, and whether x is flat.

    Derivatives cannot tell x⁴ from x³ or from a plateau, nor lead away from a saddle.
    """
    x, value, curvature = state.x, state.value, state.model.curvature
    line = curvature.softest(unit(state.extent))
    # The longest move only shows whether the objective ever rises.
    lengths = np.outer([1, 0.1, epsilon(x) ** 0.2, epsilon(x) ** 0.4], [1, -1])
    wanted = x + lengths.astype(x.dtype)[..., None] * line
    # In a narrow valley, only values can tell a slope from the gradient's rounding error.
    far = jnp.any(jnp.abs(curvature.bold_step) > epsilon(x) ** 0.5 * unit(state.extent))
    shorter = jnp.minimum(1 / 8, problem.room(x, curvature.bold_step))
    bold = jnp.stack([x + curvature.bold_step, problem.move(x, curvature.bold_step, shorter)])[None]
    points = problem.clip(jnp.vstack([wanted, bold]))
    values = jax.vmap(jax.vmap(problem.cost))(points)
    values = values.at[-1].set(jnp.where(far, values[-1], np.inf))
    rises = (values[:-1] > value + slack(value)).any(0)
    walled = (points[:-1] != wanted).any((0, 2))
    level = jnp.sum((line * curvature.scale) ** 2) <= slack(value) / 64
    # A parameter with no effect anywhere is harmless, unless they are all like that.
    flat = jnp.where(
        jnp.all(curvature.scale <= jnp.finfo(x.dtype).tiny ** 0.45),
        ~jnp.all(rises | walled) & line.any(),
        level & rises.any() & ~jnp.all(rises | walled),
    )
    lowest = points[1:].reshape(-1, x.size)[values[1:].argmin()]
    # A lower value that did not survive being evaluated again was rounding error.
    refuted = (state.rejections >= 2) & ~state.gradient.any() | (state.idle >= _STALLED // 2)
    size, rounding = jnp.abs(value), curvature.rounding(x)
    # A sum of squares also errs by the product of its residuals and their rounding.
    noise = epsilon(x) ** 0.5 * size + rounding + jnp.sqrt(size) * jnp.sqrt(rounding) / 4
    margin = jnp.where(refuted, noise, slack(value))
    return lowest, values[1:].min() < value - margin, flat
