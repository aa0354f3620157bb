"""Tests, from function values alone, of the point where a search without derivatives has ended."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import select
from jaxfit.linalg import matmul, norm
from jaxfit.solvers.objective import Objective, epsilon, slack, unit

_DIAGONALS = 8
_CUTS = 40  # times p², which shrinks each axis by about e⁻²⁰


def edge_and_plateau(problem: Objective, x: Array, value: Array, extent: Array) -> Array:
    """Two flags: x is beside a NaN or in a pole; x is on flat ground."""
    lengths = np.outer([epsilon(x) ** 0.6, 1e-2, 1], [1, -1]).astype(x.dtype)
    moves = lengths[..., None] * unit(extent)
    rises = _rises(problem, x, value, moves, x.size)
    near, middle, far = jnp.unstack(rises, axis=1)
    # Beside a pole even the shortest move gives much of the rise, as it does not at a minimum.
    edge = jnp.any(near == np.inf) | (near.max() > middle.max() / 4 + slack(value))
    possible = (problem.clip(x + moves[1]) == x + moves[1]).T
    level = possible & (jnp.maximum(far, middle) <= slack(value))
    # A parameter with no effect anywhere is harmless, unless they are all like that.
    one_sided = level.any(1) & (far > slack(value)).any(1)
    return jnp.stack([edge, one_sided.any() | level.any() & jnp.all(rises <= slack(value))])


def coupled(problem: Objective, x: Array, value: Array, extent: Array, heading: Array) -> Array:
    """Whether moving parameters together might help, along `heading` or a diagonal.

    The rise along a diagonal, less the rises along its axes, shrinks as h² if the function
    is smooth or its kinks are parallel to the axes, and as h at any other kink.
    """
    parities = np.bitwise_count(np.arange(_DIAGONALS)[:, None] & np.arange(x.size) + 1)
    diagonals = (-1.0) ** parities * np.random.default_rng(0).uniform(0.5, 1, parities.shape)
    heading /= unit(extent)
    lines = jnp.vstack([diagonals.astype(x.dtype), heading / unit(jnp.abs(heading).max())])
    moves = jnp.vstack([lines, -lines]) * epsilon(x) ** 0.2 * unit(extent)
    rises = _rises(problem, x, value, jnp.stack([moves, moves / 16]), x.size + 1)
    together, apart = rises[-1], rises[:-1].sum(0)
    coarse, fine = jnp.abs(together - apart)
    noise = x.size * slack(value)
    kinked = fine > jnp.maximum(coarse / 64, apart[1] * epsilon(x) ** 0.25) + noise
    return kinked.any() | jnp.any(together < -(apart * epsilon(x) ** 0.4 + noise))


def lowest_nearby(problem: Objective, x: Array, value: Array, extent: Array) -> tuple[Array, Array]:
    """The best point and value that the ellipsoid method sees, from a small ball around x.

    It halves the ellipsoid across a differenced gradient, and encloses the lower half again. On
    a convex function that never loses the minimum, however narrow the way to it.
    """
    size, short = max(x.size, 2), epsilon(x) ** 0.3

    def cut(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        centre, axes, best, least = carry
        points = problem.clip(centre + short * jnp.vstack([jnp.zeros_like(x), axes]))
        values = jax.vmap(problem.cost)(points)
        best, least = select(values[0] < least, (points[0], values[0]), (best, least))
        outside, slopes = jnp.sign(centre - points[0]), values[1:] - values[0]
        away = jnp.where(outside.any(), outside, (centre - best) / unit(extent) ** 2)
        slopes = jnp.where(outside.any() | ~jnp.isfinite(slopes).all(), matmul(axes, away), slopes)
        normal = slopes / unit(norm(slopes))
        across, growth = matmul(normal, axes), size / (size * size - 1) ** 0.5
        flattened = growth * axes + (size / (size + 1) - growth) * jnp.outer(normal, across)
        return centre - across / (size + 1), jnp.where(normal.any(), flattened, axes), best, least

    radii = unit(extent) / 20
    if problem.bounds is not None:
        radii = jnp.minimum(radii, problem.bounds[1] - problem.bounds[0])
    return lax.fori_loop(0, _CUTS * size**2, cut, (x, jnp.diag(radii), x, value))[2:]


def _rises(problem: Objective, x: Array, value: Array, moves: Array, count: int) -> Array:
    """Row i takes only entry i of each move; a row beyond the last entry takes them all."""

    def along(i: Array) -> Array:
        points = problem.clip(x + moves * ((jnp.arange(x.size) == i) | (i == x.size)))
        return jax.vmap(jax.vmap(problem.cost))(points) - value

    return lax.map(along, jnp.arange(count))
