"""Newton's method for a smooth convex function of the margins m = m₀ + design·x.

It reads slopes and never values, so it is accurate to the precision and not to its root.
The margins are updated, never recomputed, so that a tiny one keeps its digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.linalg import matmul, rank_tolerance
from jaxfit.linear.data import succeeded
from jaxfit.linear.factor import lengths, triangle
from jaxfit.linear.lapack import solve_lower, solve_upper
from jaxfit.status import Status

_MOST_STEPS, _MOST_TRIALS = 200, 80
_TALL = 16  # rows for each column, beyond which compressing them first saves time


class Point(NamedTuple):
    x: Array
    margins: Array
    status: Array


class Local(NamedTuple):
    """The function near some margins, up to a positive factor."""

    slopes: Callable[[Array], Array]
    root: Array  # rootᵀroot is the Hessian in x
    slope_error: Array | float  # from rounding the margins, in units of eps


def minimise(design: Array, start: Point, near: Callable[[Array], Local]) -> Point:
    """Step until the gradient is at the level of its rounding error."""
    tolerance, sizes = rank_tolerance(design.dtype), jnp.abs(design)

    def step(carry: tuple[Point, Array]) -> tuple[Point, Array]:
        (x, margins, _), steps = carry
        local = near(margins)
        slopes = local.slopes(margins)
        gradient = matmul(slopes, design)
        terms = matmul(jnp.abs(slopes) + local.slope_error, sizes)
        # Where the curvature is unbounded, the gradient may never get as low as its rounding.
        near_enough = jnp.abs(gradient).max() <= tolerance**0.7 * terms.max()
        done = (jnp.abs(gradient).max() <= tolerance * terms.max()) | near_enough & (steps > 20)
        root = triangle(local.root) if len(local.root) > _TALL * len(x) else local.root
        norms, floor = lengths(root), tolerance * jnp.eye(len(x), dtype=x.dtype)
        factor = triangle(jnp.vstack([root / norms, floor]))
        direction = -solve_upper(factor, solve_lower(factor, gradient / norms)) / norms
        change = matmul(design, direction)
        length = _line_search(lambda t: matmul(local.slopes(margins + t * change), change), done)
        status = jnp.where(steps < _MOST_STEPS, Status.RUNNING, Status.MAX_STEPS)
        status = jnp.where(length > 0, status, succeeded(near_enough, Status.STALLED))
        status = succeeded(done, status).astype(jnp.int32)
        return Point(x + length * direction, margins + length * change, status), steps + 1

    first = start._replace(status=jnp.int32(Status.RUNNING)), jnp.array(0)
    return lax.while_loop(lambda carry: carry[0].status == Status.RUNNING, step, first)[0]


def _line_search(slope: Callable[[Array | float], Array], skip: Array) -> Array:
    """A step that takes most of the slope away, or failing that the longest known to descend."""
    initial = slope(0.0)

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, trials, _ = carry
        reach = jnp.exp2(trials)
        t = jnp.where(low == 0, high / reach, jnp.sqrt(low * high))
        t = jnp.where(high == jnp.inf, reach, t)
        left = slope(t) / initial
        short = left >= -0.01  # false if it overflowed
        return jnp.where(short, t, low), jnp.where(short, high, t), trials + 1, short & (left < 0.2)

    zero = jnp.zeros_like(initial)
    start: tuple[Array, ...] = zero, zero + jnp.inf, zero, skip | ~(initial < 0)
    return lax.while_loop(lambda c: ~c[3] & (c[2] < _MOST_TRIALS), attempt, start)[0]


def power_slopes(margins: Array, p: Array | float, smoothing: Array | float) -> Array:
    """The derivative of (m² + smoothing²)^(p/2)/p."""
    return margins * jnp.hypot(margins, smoothing) ** (p - 2)


def power_curvatures(margins: Array, p: Array | float, smoothing: Array | float) -> Array:
    size = jnp.hypot(margins, smoothing)
    return size ** (p - 2) * ((p - 1) * (margins / size) ** 2 + (smoothing / size) ** 2)


def minimise_powers(
    design: Array, margins: Array, p: float, near: Callable[[Array, Array, Array], Local]
) -> Point:
    """Minimise a sum of p-th powers of margins no larger than one, by way of easier sums.

    Below p = 2 the cusp at zero is sharpened in stages, and above it the power is raised.
    `near` takes the margins, then the power and smoothing of the stage.
    """
    least = rank_tolerance(design.dtype)
    if p < 2:
        smoothings = np.geomspace(0.1, least, round(-np.log10(least)))
        powers = np.full_like(smoothings, p)
    else:
        powers = np.geomspace(p, 2, int(np.log2(p)), endpoint=False)[::-1]
        smoothings = np.full_like(powers, least)

    def stage(point: Point, settings: Array) -> tuple[Point, None]:
        return minimise(design, point, lambda margins: near(margins, *settings)), None

    start = Point(jnp.zeros_like(design[0]), margins, jnp.int32(Status.RUNNING))
    return lax.scan(stage, start, jnp.asarray(np.c_[powers, smoothings], design.dtype))[0]
