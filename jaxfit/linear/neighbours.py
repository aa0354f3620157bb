"""The nearest-neighbour regressor: the baseline that assumes no model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array, by_name, column_names, floating, pytree_class
from jaxfit.backend.compile import blocking_jit
from jaxfit.drivers.failures import maskable
from jaxfit.linalg import matmul
from jaxfit.linear.data import Outcome, blank, checked, prepare, succeeded
from jaxfit.linear.factor import lengths
from jaxfit.status import Status

_TILE = 64  # queries
_GROUP = 16  # rows


@pytree_class
class Neighbours(Outcome):
    """One row for each query.

    Attributes:
        prediction: The weighted mean of the neighbours' y.
        indices: Shape (queries, k), nearest first.
    """

    prediction: Array
    indices: Array


def nearest_neighbours(
    A: Values,
    y: Values,
    queries: Values,
    k: int = 5,
    *,
    weights: Values | None = None,
    standardise: bool = False,
) -> Neighbours:
    """Average y over the k rows of A, shape (n, p), nearest to each row of `queries`.

    Distance is Euclidean, in standard deviations if `standardise`. Ties go to the earlier row.
    If both are frames, the columns of `queries` are taken by name.

    Examples:
        >>> fit = jf.linear.nearest_neighbours([[0], [1], [9]], [2, 4, 50], [[0.4]], k=2)
        >>> fit.prediction.tolist()
        [3.0]
    """
    queries = as_array(by_name(queries, column_names(A), "queries"), "queries", 2)
    A, y, weights = checked(A, y, weights)
    if queries.shape[1] != A.shape[1]:
        raise ValueError(f"queries must have shape (m, {A.shape[1]}), not {queries.shape}")
    if not isinstance(k, int | np.integer) or not 1 <= k <= len(A):
        raise ValueError(f"k must be an integer from 1 to {len(A)}, not {k!r}")
    return _nearest(A, y, weights, queries, int(k), bool(standardise))


@blocking_jit(4, 5)
def _nearest(
    A: Array, y: Array, weights: Array | None, queries: Array, k: int, standardise: bool
) -> Neighbours:
    arrays = jax.tree.map(lambda a: a.astype(floating(A, y, queries)), (A, y, weights, queries))
    search = functools.partial(_search, k, standardise)
    return maskable(search, lambda found: jnp.isnan(found.prediction).all())(*arrays)


def _search(
    k: int, standardise: bool, A: Array, y: Array, weights: Array | None, queries: Array
) -> Neighbours:
    dtype = A.dtype
    data = prepare(A, y.reshape(len(y), -1).sum(1), weights, standardise, standardise)

    fixed, targets, scale = lax.stop_gradient((A, queries, data.scale))
    used, every, count = data.weights > 0, jnp.arange(len(A), dtype=np.int32), 2 * k + 8

    def closest(query: Array, rows: Array) -> tuple[Array, Array]:
        """The k nearest of these rising `rows`, and the distance of the last."""
        offsets = (fixed[rows] - query) / scale
        # Scaling by a power of two avoids overflow, and leaves equal distances equal.
        unit = jnp.ldexp(jnp.ones((), dtype), jnp.frexp(jnp.abs(offsets).max(1))[1] - 1)
        distances = unit * jnp.linalg.norm(offsets / unit[:, None], axis=1)
        present = used.at[rows].get(mode="fill", fill_value=False)
        least, places = lax.top_k(jnp.where(present, -distances, -jnp.inf), k)
        return rows[places], -least[-1]

    def exhaustive(tile: Array) -> Array:
        return lax.map(lambda query: closest(query, every)[0], tile)

    centre = fixed[jnp.argmax(used)]
    centred = jnp.where(used[:, None], (fixed - centre) / scale, 0)
    size = lengths(centred.ravel())
    spare = -len(A) % _GROUP
    points = jnp.pad((centred / size).astype(np.float32), ((0, spare), (0, 0)))
    squares = jnp.where(jnp.pad(used, (0, spare)), jnp.sum(points**2, 1), jnp.inf)

    def screened(tile: Array) -> Array:
        """A matrix product picks candidates, which suffice if no other row could be as near."""
        near = ((tile - centre) / scale / size).astype(np.float32)
        nearness, rows = _greatest(matmul(2 * near, points.T) - squares, count)
        nearness, rows = lax.optimization_barrier((nearness, rows))
        found, furthest = jax.vmap(closest)(tile, jnp.sort(rows))
        own, furthest = jnp.sum(near**2, 1), (furthest / size) ** 2
        rounding = 8 * (A.shape[1] + 8) * np.finfo(np.float32).eps * (own + furthest) + 1e-30
        sure = own - nearness[:, -1] - rounding > furthest
        return lax.cond(sure.all(), lambda: found, lambda: exhaustive(tile))

    tiles = jnp.pad(targets, ((0, -len(targets) % min(_TILE, len(targets))), (0, 0)), "edge")
    tiles = tiles.reshape(-1, min(_TILE, len(targets)), A.shape[1])
    indices = lax.map(screened if len(A) > 4 * count else exhaustive, tiles)
    indices = indices.reshape(-1, k)[: len(queries)]
    shares = data.weights[indices] / data.weights[indices].sum(1, keepdims=True)
    prediction = jax.vmap(matmul)(shares, y[indices])
    valid = data.valid & (data.totals.points >= k) & jnp.isfinite(queries).all(1)
    status = succeeded(valid, Status.BAD_DATA).astype(jnp.int32)
    return Neighbours(status=status.max(), prediction=blank(prediction, status), indices=indices)


def _greatest(values: Array, count: int) -> tuple[Array, Array]:
    """`top_k`, which is slow, on only the `count` groups that have the greatest maxima."""
    groups = values.shape[1] // _GROUP
    if groups < 2 * count:
        return lax.top_k(values, count)
    values = lax.optimization_barrier(values)
    maxima = functools.reduce(lax.max, jnp.split(values, _GROUP, 1))
    best = lax.top_k(maxima, count)[1][..., None] + groups * np.arange(_GROUP, dtype=np.int32)
    best = best.reshape(len(values), -1)
    found, places = lax.top_k(jnp.take_along_axis(values, best, 1), count)
    return found, jnp.take_along_axis(best, places, 1)
