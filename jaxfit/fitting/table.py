"""Checked rows of data in memory, on which a search screens and runs its candidates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import Work, cached, compiled
from jaxfit.backend.devices import on_all_cores
from jaxfit.backend.tracing.program import Program
from jaxfit.drivers.tiles import map_tiled
from jaxfit.fitting.batch import Rows, at_row, padded, power_of_two
from jaxfit.fitting.kernel import weighted_by
from jaxfit.fitting.model import Curve, broadcasts
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.linalg import matmul

_LEAST_INDEPENDENT = 1e-10  # the part of a column that the earlier ones must leave


class Linear(NamedTuple):
    """The parameters in which a model is affine, and whether any term is free of them."""

    places: tuple[int, ...]
    offset: bool


class Table(Rows):
    """`data` is `(inputs, y, roots)`. Each array has one row for each fit, or one for all.

    If the table is a sample of one large fit, `whole` holds all of that.
    """

    def __init__(
        self, curve: Curve, parameters: Parameters, data: Any, whole: "Table | None" = None
    ) -> None:
        super().__init__(curve, parameters, data[1][0].size)
        (self.inputs, self.y, self.roots), self.whole = data, whole
        self.work = "brief" if len(self.y) == 1 else "bulk"

    def per_point(self, array: np.ndarray) -> Any:
        """Shape (rows, length), with NaN at the points left out; None unless it lines up with y."""
        if array[0].size == 1 < self.length or not broadcasts(array.shape[1:], self.y.shape[1:]):
            return None
        values = self._flat(array)
        return (
            values if self.roots is None else np.where(self._flat(self.roots) > 0, values, np.nan)
        )

    def magnitude(self, rows: np.ndarray) -> np.ndarray:
        """The norm of each row's weighted y."""
        return self._magnitudes[rows]

    def in_order(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Values at each point, sorted by x, with those left out last."""
        return np.take_along_axis(values, take(self._order, rows), 1)

    def remove_spikes(self) -> None:
        """Replace the points that lie far from the median of their neighbours by that median."""
        from scipy.ndimage import median_filter

        y = self.in_order(self.per_point(self.y), np.arange(len(self.y)))
        used = np.isfinite(y)
        y = np.take_along_axis(y, np.maximum.accumulate(used * np.arange(self.length), 1), 1)
        smooth = median_filter(y, (1, 7), mode="mirror")
        jumps = np.sort(np.where(used, abs(np.diff(y, prepend=y[:, :1])), np.inf))
        typical = np.take_along_axis(jumps, used.sum(1, keepdims=True) // 3, 1)
        cleaned = np.empty_like(y)
        np.put_along_axis(
            cleaned, self._order, np.where(abs(y - smooth) > 8 * typical, smooth, y), 1
        )
        self.y = cleaned.reshape(self.y.shape)

    def _flat(self, array: np.ndarray) -> np.ndarray:
        array = array.reshape(len(array), *[1] * (self.y.ndim - array.ndim), *array.shape[1:])
        return np.broadcast_to(array, (len(array), *self.y.shape[1:])).reshape(len(array), -1)

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        y = self.per_point(self.y) * (1 if self.roots is None else self._flat(self.roots))
        return np.sqrt(np.nansum(y * y, 1))

    @functools.cached_property
    def _order(self) -> np.ndarray:
        keys = [x for x in map(self.per_point, self.inputs) if x is not None]
        if len(keys) != 1:  # several variables are likeliest a grid, which is in order already
            keys = [np.isnan(self.per_point(self.y))]
        return np.argsort(keys[0], kind="stable")

    def read(self, rows: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
        data = jax.tree.map(
            lambda a: a if len(a) == 1 else padded(a[rows], capacity),
            (self.inputs, self.y, self.roots),
        )
        return data, np.ones(len(rows), bool)

    def residuals(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The weighted residuals of each row, at its `values` of all the parameters."""
        capacity = power_of_two((1 << 16) / self.length)
        program = _evaluator(self.curve.program, self.work, capacity)
        return self._chunked(program, rows, capacity, values)

    def screen(self, rows: np.ndarray, linear: Linear, candidates: np.ndarray) -> np.ndarray:
        """For each row, the least sum of squares among its candidates, and then that candidate.

        The `linear` parameters are solved for. `candidates` has shape (rows, count, parameters).
        Without the first axis they serve all rows, and are matched with them in a matrix product.
        """
        shared, bounds = candidates.ndim == 2, self.parameters.bounds
        lanes = 256 if shared else power_of_two((1 << 14) / (candidates.shape[1] * self.length))
        if bounds is not None and not np.isfinite(bounds[..., linear.places]).any():
            bounds = None
        capacity = lanes * (4 if shared else 32)
        program = _screener(self.curve.program, self.work, linear, capacity, lanes)
        if shared:
            return self._chunked(program, rows, capacity, None, (candidates, bounds))
        if bounds is not None:
            bounds = np.broadcast_to(take(bounds, rows), (len(rows), *bounds.shape[1:]))
        return self._chunked(program, rows, capacity, (candidates, bounds))

    def _chunked(
        self, program: Any, rows: np.ndarray, capacity: int, arguments: Any, common: Any = None
    ) -> np.ndarray:
        """`arguments` are arrays with a row for each of `rows`, and `common` ones serve all."""

        def run(part: slice) -> np.ndarray:
            data, count = self.read(rows[part], capacity)[0], len(rows[part])
            each = jax.tree.map(lambda a: padded(a[part], capacity), arguments)
            answer = program(self.curve.scalars, self.curve.captured, count, common, each, data)
            return np.asarray(answer)[:count]

        parts = (slice(i, i + capacity) for i in range(0, len(rows), capacity))
        return np.concatenate(on_all_cores(run, parts))


def _over_rows(
    program: Program, task: Callable[..., Array], work: Work, capacity: int, lanes: int
) -> Any:
    """Compile `task(model, y, common, arguments)` for each row, with the model and y weighted."""

    def run(scalars: Array, captured: Any, count: Array, common: Any, *arrays: Any) -> Array:
        def one(row: Array) -> Array:
            arguments, (inputs, y, roots) = at_row(arrays, row)

            def model(values: list[Array]) -> Array:
                (output,) = program(scalars, [*values, *inputs, *captured], forward=True)
                return weighted_by(roots, y.shape, output.astype(y.dtype))

            return task(model, weighted_by(roots, y.shape, y), common, arguments)

        return map_tiled(one, capacity, count, lanes)

    return compiled(run, work)


@cached
def _evaluator(program: Program, work: Work, capacity: int) -> Callable[..., Array]:
    def residuals(model: Callable[..., Array], y: Array, _: None, values: Array) -> Array:
        return model(list(values)) - y

    return _over_rows(program, residuals, work, capacity, min(capacity, 32))


@cached
def _screener(program: Program, work: Work, linear: Linear, capacity: int, lanes: int) -> Any:
    def best(model: Callable[..., Array], y: Array, shared: Any, own: Any) -> Array:
        (candidates, bounds), places = shared or own, np.array(linear.places, int)
        vectors, scales, recipes = jax.vmap(lambda c: _orthogonal(model, linear, c))(candidates)
        overlaps = [matmul(v, y) if shared else jnp.sum(v * y, 1) for v in vectors]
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

    return _over_rows(program, best, work, capacity, lanes)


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
