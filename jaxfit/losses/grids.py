"""A smooth objective from values on a grid."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit.arrays import is_traced
from jaxfit.backend.compile import blocking_jit
from jaxfit.losses.terms import (
    as_real,
    flattened,
    nan_unless,
)


def interpolated(axes: Sequence[ArrayLike], values: ArrayLike) -> Callable[[Array], Array]:
    """The objective x ↦ the cubic spline through `values`, NaN outside the grid.

    `values[i, j, ...]` lies at `(axes[0][i], axes[1][j], ...)`, as `meshgrid` gives with
    `indexing="ij"`. Each axis increases and has at least three points. The spline has two
    continuous derivatives, so every solver works on it, and is exact for a quadratic.

    Examples:
        >>> grid = jnp.arange(5.0)
        >>> objective = jf.losses.interpolated([grid], (grid - 1.7) ** 2)
        >>> jf.minimize(objective, 3.0, bounds=(0, 4)).x.round(9)
        Array(1.7, dtype=float64)
    """
    table = as_real(values)
    knots = [jnp.array(axis, table.dtype) for axis in axes]
    if [k.shape for k in knots] != [(n,) for n in table.shape] or min(table.shape, default=0) < 3:
        raise ValueError(
            f"values of shape {table.shape} need one axis of that length, at least 3, for each "
            f"dimension, not axes of shapes {[k.shape for k in knots]}"
        )
    for at, axis in enumerate(knots):
        if not is_traced(axis) and not np.all(np.diff(np.asarray(axis)) > 0):
            raise ValueError(f"axes[{at}] must increase strictly")
        table = jnp.moveaxis(_with_second_derivatives(axis, jnp.moveaxis(table, at, 0)), 0, at)
    if not is_traced(table):  # JAX would refuse its own float64 arrays if the mode is then off
        knots, table = jax.device_get((knots, table))

    def objective(x: Array) -> Array:
        point = flattened(x, None)
        if point.size != len(knots):
            raise ValueError(f"the grid has {len(knots)} axes, but x has {point.size} entries")
        rows, weights = zip(
            *map(_spline_weights, map(jnp.asarray, knots), point, strict=False), strict=True
        )
        cell = jnp.asarray(table)[jnp.ix_(*rows)]
        for weight in reversed(weights):
            cell = jnp.sum(cell * weight, -1)
        return cell

    return objective


@blocking_jit()
def _with_second_derivatives(knots: Array, table: Array) -> Array:
    """Append the spline's second derivatives along the first axis, constant in the end cells."""
    widths = jnp.diff(knots)
    turns = jnp.diff(jnp.diff(table.reshape(len(knots), -1), axis=0) / widths[:, None], axis=0)
    below = jnp.pad(widths[:-1], 1, constant_values=(0, -1))
    middle = jnp.pad(2 * (widths[:-1] + widths[1:]), 1, constant_values=1)
    above = jnp.pad(widths[1:], 1, constant_values=(-1, 0))
    second = lax.linalg.tridiagonal_solve(
        below, middle, above, jnp.pad(6 * turns, ((1, 1), (0, 0)))
    )
    second = nan_unless(jnp.all(widths > 0), second)
    return jnp.concatenate([table, second.reshape(table.shape)])


def _spline_weights(knots: Array, x: Array) -> tuple[Array, Array]:
    """The rows of the two values and two second derivatives around x, and their weights."""
    count = len(knots)
    cell = jnp.sum(knots[1:-1] <= x)
    width = knots[cell + 1] - knots[cell]
    shares = jnp.stack([knots[cell + 1] - x, x - knots[cell]]) / width
    weights = jnp.concatenate([shares, (shares**3 - shares) * width**2 / 6])
    inside = (knots[0] <= x) & (x <= knots[-1])
    return cell + np.array([0, 1, count, count + 1]), nan_unless(inside, weights)
