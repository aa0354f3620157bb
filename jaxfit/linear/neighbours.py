"""The nearest-neighbour regressor: the baseline that assumes no model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array, by_name, column_names, floating, only_when, pytree_class
from jaxfit.backend.compile import blocking_jit, is_eager
from jaxfit.backend.devices import core_count, on_all_cores, on_cpu, put
from jaxfit.drivers.failures import maskable
from jaxfit.linalg import matmul
from jaxfit.linear.data import Outcome, blank, checked, prepare, succeeded
from jaxfit.linear.factor import lengths
from jaxfit.status import Status

_TILE = 64  # queries
_GROUP = 16  # rows
_MOST_THREADS = 8  # each makes its own scaled copy of A
_LEAST_SHARE, _LEAST_WORK = 128, 1 << 24  # for a thread: queries, and multiplications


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
    settings = int(k), bool(standardise)
    worthwhile = min(len(queries) // _LEAST_SHARE, A.size * len(queries) // _LEAST_WORK)
    threads = min(core_count(), worthwhile, _MOST_THREADS)
    if threads < 2 or not (type(queries) is np.ndarray and is_eager() and on_cpu()):
        return _nearest(A, y, weights, queries, *settings)
    # XLA runs the loop over tiles on one core. Shares of one length need one program.
    padded = np.pad(queries, ((0, -len(queries) % threads), (0, 0)), "edge")
    data = put((A, y, weights))
    parts = on_all_cores(lambda some: _nearest(*data, some, *settings), np.split(padded, threads))
    joined = jax.tree.map(lambda *a: np.concatenate(np.atleast_1d(*a))[: len(queries)], *parts)
    return put(dataclasses.replace(joined, status=joined.status.max()))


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
    used, every, count = data.weights > 0, jnp.arange(len(A), dtype=np.int32), k + k // 4 + 6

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
    size = lengths(jnp.abs(centred).max(0))
    spare = -len(A) % _GROUP
    points = jnp.pad((centred / size).astype(np.float32), ((0, spare), (0, 0)))
    squares = jnp.where(jnp.pad(used, (0, spare)), jnp.sum(points**2, 1), jnp.inf)
    points = jnp.vstack([2 * points.T, -squares])

    def screened(tile: Array) -> Array:
        """A matrix product picks candidates, which suffice if no other row could be as near."""
        near = ((tile - centre) / scale / size).astype(np.float32)
        extended = jnp.pad(near, ((0, 0), (0, 1)), constant_values=1)
        nearness, rows = _greatest(matmul(extended, points), count)
        nearness, rows = lax.optimization_barrier((nearness, rows))
        found, furthest = jax.vmap(closest)(tile, jnp.sort(rows))
        own, furthest = jnp.sum(near**2, 1), (furthest / size) ** 2
        rounding = 8 * (A.shape[1] + 8) * np.finfo(np.float32).eps * (own + furthest) + 1e-30
        sure = own - nearness[:, -1] - rounding > furthest
        return lax.cond(sure.all(), lambda: found, lambda: lax.map(mended, (tile, found, sure)))

    def mended(guess: tuple[Array, ...]) -> Array:
        query, found, sure = guess
        return only_when(~sure, lambda query: closest(query, every)[0], found, query)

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
