"""Compiled programs that score a search's candidates, with the linear parameters solved for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.tracing.program import Program
from jaxfit.fitting.chunks import for_each_row
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.execute.rows import Tiling
from jaxfit.fitting.noise.base import weighted
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.linalg import matmul

_LEAST_INDEPENDENT = 1e-10  # the part of a column that the earlier ones must leave


class Linear(NamedTuple):
    """The parameters in which a model is affine, and whether any term is free of them."""

    places: tuple[int, ...]
    offset: bool
    plain: int = 0  # how many of the first have the same column for every candidate

    @classmethod
    def of(cls, anatomy: Anatomy) -> Linear:
        linear, terms = set(anatomy.linear), anatomy.terms
        shaped = linear.intersection(set().union(*(term for term in terms if term - linear)))
        places = (*sorted(linear - shaped), *sorted(shaped))
        return cls(places, any(map(linear.isdisjoint, terms)), len(linear - shaped))


def weighted_model(program: Program, scalars: Array, points: Points) -> tuple[Any, Array]:
    """One row's model, as a function of the independent parameters, and its y, both weighted."""
    inputs, y, sqrt_weights = points

    def model(values: list[Array]) -> Array:
        (output,) = program(scalars, [*values, *inputs], forward=True)
        return weighted(sqrt_weights, y.shape, output.astype(y.dtype))

    return model, weighted(sqrt_weights, y.shape, y)


def _over_rows(program: Program, task: Callable[..., Array], tiling: Tiling) -> Any:
    """Compile `task(model, y, *extras)` for each row."""

    def one(arguments: Any) -> Array:
        scalars, points, extras = arguments
        return task(*weighted_model(program, scalars, points), *extras)

    return compiled(for_each_row(one, tiling.capacity, tiling.lanes), tiling.work)


@cached
def evaluator(program: Program, tiling: Tiling) -> Callable[..., Array]:
    """Gives the residuals of each row at its own values."""
    return _over_rows(program, lambda model, y, values: model(list(values)) - y, tiling)


@cached
def screener(program: Program, tiling: Tiling, linear: Linear, shared: bool) -> Any:
    """Gives each row's least sum of squares, and then the candidate that has it."""

    def best(model: Callable[..., Array], y: Array, candidates: Array, bounds: Any) -> Array:
        places = np.array(linear.places, int)
        vectors, scales, recipes = jax.vmap(lambda c: _orthogonal(model, linear, c))(candidates)
        overlaps = [jnp.full(len(v), jnp.sum(v[0] * y)) for v in vectors[: linear.plain]]
        overlaps += [
            matmul(y, v.T) if shared else jnp.sum(v * y, 1) for v in vectors[linear.plain :]
        ]
        cost = jnp.sum(vectors[-1] ** 2, 1) - 2 * overlaps[-1] if linear.offset else 0
        parts = list(zip(overlaps, scales, recipes, strict=False))
        cost -= sum(overlap**2 * scale for overlap, scale, _ in parts)

        def amplitudes(which: Any) -> Any:
            fitted = sum(o[which, None] * s[which, None] * r[which] for o, s, r in parts)
            return fitted + recipes[-1][which] if linear.offset else fitted

        if bounds is not None:  # add the cost of the worst bound, were it the only one
            wanted = amplitudes(slice(None))
            excess = wanted - jnp.clip(wanted, *bounds.reshape(2, -1)[:, places])
            variance = sum(scale[:, None] * recipe**2 for _, scale, recipe in parts)
            cost += jnp.max(jnp.where(variance > 0, excess**2 / variance, 0), -1)
        cost = lax.optimization_barrier(jnp.where(jnp.isfinite(cost), cost, jnp.inf))
        least, order = cost.min(), jnp.arange(len(cost), dtype=np.int32)
        winner = jnp.where(cost == least, order, order[-1]).min()  # faster than argmin
        values = candidates[winner].at[places].set(amplitudes(winner))
        return jnp.append(least + jnp.sum(y * y), values)

    return _over_rows(program, best, tiling)


def _orthogonal(model: Callable[..., Array], linear: Linear, candidate: Array) -> Any:
    """Gram–Schmidt on the linear parameters' columns, and last on any part that has none.

    Returns the vectors, each column's 1/length², and how much of each column a vector holds.
    """
    values = [0 * value if i in linear.places else value for i, value in enumerate(candidate)]

    def column(i: int) -> Array:
        def along(value: Array) -> Array:
            return model([*values[:i], value, *values[i + 1 :]])

        return jax.jvp(along, (values[i],), (jnp.ones_like(values[i]),))[1]

    vectors = [*map(column, linear.places), *([model(values)] if linear.offset else [])]
    vectors, scales = lax.optimization_barrier(vectors), []
    recipes = list(np.eye(len(vectors), len(linear.places)))
    removed: list[Any] = [0] * len(vectors)
    for k in range(len(linear.places)):
        square = jnp.sum(vectors[k] ** 2)
        scales.append(jnp.where(square > _LEAST_INDEPENDENT**2 * removed[k], 1 / square, 0))
        for j in range(k + 1, len(vectors)):
            share = lax.optimization_barrier(jnp.sum(vectors[k] * vectors[j]) * scales[k])
            vectors[j] = lax.optimization_barrier(vectors[j] - share * vectors[k])
            recipes[j], removed[j] = recipes[j] - share * recipes[k], removed[j] + share**2 * square
    return vectors, scales, recipes
