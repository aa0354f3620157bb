"""The nearest-neighbour regressor: the baseline that assumes no model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.linalg import matmul
from jaxfit.linear.data import (
    Outcome,
    Values,
    as_array,
    blank,
    checked,
    floating,
    prepare,
    result_class,
    succeeded,
)
from jaxfit.status import Status


@result_class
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

    Example:
        >>> fit = jf.linear.nearest_neighbours([[0], [1], [9]], [2, 4, 50], [[0.4]], k=2)
        >>> fit.prediction.tolist()
        [3.0]
    """
    (A, y, weights), queries = checked(A, y, weights), as_array(queries, "queries", 2)
    if queries.shape[1] != A.shape[1]:
        raise ValueError(f"queries must have shape (m, {A.shape[1]}), not {queries.shape}")
    if not isinstance(k, int | np.integer) or not 1 <= k <= len(A):
        raise ValueError(f"k must be an integer from 1 to {len(A)}, not {k!r}")
    return _nearest(A, y, weights, queries, int(k), bool(standardise))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _nearest(
    A: Array, y: Array, weights: Array | None, queries: Array, k: int, standardise: bool
) -> Neighbours:
    dtype = floating(A, y, queries)
    A, y, weights, queries = jax.tree.map(lambda a: a.astype(dtype), (A, y, weights, queries))
    data = prepare(A, y.reshape(len(y), -1).sum(1), weights, standardise, standardise)

    def one(query: Array) -> tuple[Array, Array]:
        offsets = lax.stop_gradient((A - query) / data.scale)
        # Scaling by a power of two avoids overflow, and leaves equal distances equal.
        unit = jnp.ldexp(jnp.ones((), dtype), jnp.frexp(jnp.abs(offsets).max(1))[1] - 1)
        distances = unit * jnp.linalg.norm(offsets / unit[:, None], axis=1)
        indices = lax.top_k(jnp.where(data.weights > 0, -distances, -jnp.inf), k)[1]
        return matmul(data.weights[indices] / data.weights[indices].sum(), y[indices]), indices

    prediction, indices = lax.map(one, queries, batch_size=64)
    valid = data.valid & (data.points >= k) & jnp.isfinite(queries).all(1)
    status = succeeded(valid, Status.BAD_DATA).astype(jnp.int32)
    return Neighbours(status=status.max(), prediction=blank(prediction, status), indices=indices)
