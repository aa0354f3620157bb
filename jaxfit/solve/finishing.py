"""Judging the end of a proximal solve, where Newton's test does not apply as it stands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import select
from jaxfit.backend.compile import traced_once
from jaxfit.drivers.loop import resume
from jaxfit.drivers.polish import End, as_successor, polished
from jaxfit.krylov import balancing_units, conjugate_gradients, probe
from jaxfit.linalg import norm
from jaxfit.solvers.curvature import MOST_DENSE_PARAMETERS
from jaxfit.solvers.newton import hides_a_slope, with_hessian
from jaxfit.solvers.objective import Objective, epsilon, integer, slack, unit
from jaxfit.solvers.protocol import Solver
from jaxfit.status import Status

_MOST_REFINEMENTS = 30


def polished_in_halves(solver: Solver, problem: Objective, state: Any) -> End:
    """`polished` for an objective with ℓ1 terms, which are smooth in the two halves of x."""
    units = jnp.ones_like(state.x)
    if 2 * units.size > MOST_DENSE_PARAMETERS:  # then Newton's method cannot find its own units
        units = balancing_units(with_hessian(problem, state.x, unit(state.extent))[1], units)
    halves, z, join = problem.in_halves(state.x, units)
    end = polished(solver, halves, state._replace(x=z, extent=jnp.tile(state.extent / units, 2)))
    return end._replace(x=join(end.x))


def run_again_nearby(solver: Any, problem: Any, state: Any) -> End:
    """The polish on a set: from near a minimum, a second run comes back or ends level with it."""
    refined, judged = _refined_on_set(problem, state)
    state = state._replace(**refined._asdict())
    x, value, converged = state.x, state.value, state.status == Status.CONVERGED
    share = epsilon(x) ** 0.4
    nudge = share * jnp.where(x != 0, jnp.abs(x), unit(jnp.abs(x).max()))
    start = solver.init(problem, x + nudge * probe(0, x.size, x.dtype))
    start = start._replace(status=jnp.where(converged, start.status, state.status))
    later = resume(solver, problem, start)
    fall, distance = value - later.value, jnp.abs(later.x - x).max() / nudge.max()
    rounding = 4 * slack(value) + jnp.abs(start.value - value) * (4 * epsilon(x) / share) ** 2
    differs = converged & (jnp.abs(fall) > rounding)

    # Without Newton's step, a valley too narrow to move in cannot be told from a level one.
    stuck = converged & ~judged & (distance > 0.3)
    first = End(x, value, jnp.where(stuck, np.int32(Status.ILL_CONDITIONED), state.status))
    # From near a saddle or a maximum, the second run ends far away and lower.
    left = differs & (fall > 0) & (distance > 10)
    return select(left, End(later.x, later.value, as_successor(later.status)), first)


def _refined_on_set(problem: Any, state: Any) -> tuple[End, Array]:
    """Take Newton's steps along the set while they lead lower. Also say whether there were any.

    In a narrow valley a gradient step is lost in the rounding of x, though the slope is not.
    """
    end, eps = End(state.x, state.value, state.status), epsilon(state.x)
    try:
        newton_step = traced_once(functools.partial(_step_on_set, problem, state.length))
        jax.eval_shape(newton_step, state.x, state.value, jnp.array(False))
    except TypeError, ValueError, NotImplementedError:  # the projection has no derivative
        return end, jnp.array(False)

    def refine(carry: tuple[End, Array, Array, Array]) -> tuple[End, Array, Array, Array]:
        (x, value, status), last_promise, count, tries = carry
        # A slope that is only rounding may hold x on an edge, so look at both sides of that too.
        side, arbitrary = jnp.array([0, 1, -1], x.dtype)[tries % 3], tries >= 3
        step, promise = newton_step(x, side, arbitrary)
        lengths = 4.0 ** jnp.array([0, -1, -2, -3, -5, 1, 2, 3], x.dtype)
        points = lax.map(problem.project, x + lengths[:, None] * step)
        values, size = lax.map(problem.cost, points), jnp.abs(x).max()
        lower = values.min() < value - slack(value)
        # A constant term can hide the decrease. Then the step counts, unless the ridge made it.
        curved = promise * state.length > 1.2 * eps * jnp.sum(step * step)
        trusted = curved & (promise < 0.9 * last_promise) & (values[0] <= value + slack(value))
        trusted &= tries == 0
        best = jnp.where(lower, values.argmin(), 0)
        moves = ~arbitrary & (lower | trusted) & (jnp.abs(points[best] - x).max() > 64 * eps * size)
        far = (jnp.abs(step).max() > eps**0.4 * size) & (curved | (promise > 64 * slack(value)))
        status = jnp.where(tries == 0, np.int32(Status.CONVERGED), status)
        singular = arbitrary & (promise * state.length < 4 * eps * jnp.sum(step * step))
        doubt = moves | far & (tries == 0) | singular
        status = jnp.where(doubt, np.int32(Status.ILL_CONDITIONED), status)
        end = select(moves, End(points[best], values[best], status), End(x, value, status))
        promise = jnp.where(tries == 0, promise, last_promise)
        return end, promise, count + moves, jnp.where(moves, 0, tries + 1)

    # The step length gives the greatest curvature, and the mean is between that and 1/p of it.
    typical_curvature = 1 / (state.length * state.x.size**0.5)

    def unfinished(carry: tuple[End, Array, Array, Array]) -> Array:
        (x, value, _), _, count, tries = carry
        # Three more tries then look for a direction in which the Hessian is singular.
        coarse = hides_a_slope(value, (4 * eps * norm(x)) ** 2 * typical_curvature)
        going = (state.status == Status.CONVERGED) & (count <= _MOST_REFINEMENTS)
        return going & (tries < jnp.where(coarse, 6, 3))

    start = end, jnp.full_like(end.value, np.inf), integer(0), integer(0)
    end, promise, *_ = lax.while_loop(unfinished, refine, start)
    return end, ~jnp.isnan(promise)


def _step_on_set(
    problem: Any, length: Array, x: Array, side: Array, arbitrary: Array
) -> tuple[Array, Array]:
    """Newton's step for x = P(x − length·g), and the decrease that it promises, or NaN.

    With M the derivative of P, which is symmetric, the step is Mu, and u minimises a quadratic.
    A `side` of ±1 takes M a rounding error away, and gives a step only if M is different there.
    With `arbitrary`, it ignores the set and takes any slope, so it follows the softest direction.
    """
    (_, gradient), product = with_hessian(problem, x, unit(jnp.abs(x).max()))

    eps, anywhere = epsilon(x), probe(0, x.size, x.dtype)

    def along_set(v: Array, side: Array | int = side) -> Array:
        shift = side * 8 * eps * jnp.abs(x).max() * anywhere
        along = jax.jvp(problem.project, (x - length * gradient + shift,), (v,))[1]
        return jnp.where(arbitrary, v, along)

    def times(u: Array) -> Array:
        step = along_set(u)
        return along_set(u - step + length * product(step)) + eps * u

    wanted = (side == 0) | (jnp.abs(along_set(anywhere) - along_set(anywhere, 0)).max() > 0.01)
    # Each `side` has its own arbitrary slope, since one may happen to miss the softest direction.
    any_slope = eps * jnp.abs(x).max() * probe(side + 2, x.size, x.dtype)
    slope = along_set(jnp.where(arbitrary, any_slope, length * gradient * wanted))
    solved = conjugate_gradients(times, -slope, eps**0.9)
    step = along_set(solved.solution)
    # A projection that searches for its answer can have a derivative that is not its own.
    step = jnp.where(jnp.abs(slope).max() <= eps**0.5 * jnp.abs(x).max(), step, np.nan)
    uncurved = arbitrary & solved.concave.any() & slope.any()
    return step, jnp.where(uncurved, -np.inf, -jnp.sum(slope * step) / length)
