"""Checked rows of data in memory, on which a search screens and runs its candidates."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.drivers.compile import compiled
from jaxfit.drivers.devices import on_all_cores
from jaxfit.drivers.tiles import map_tiled
from jaxfit.fitting.batch import Rows, padded, power_of_two
from jaxfit.fitting.kernel import weighted_by
from jaxfit.fitting.model import Curve, broadcasts
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.linalg import matmul
from jaxfit.tracing.program import Program

_LEAST_INDEPENDENT = 1e-10  # the part of a column that the earlier ones must leave


class Table(Rows):
    """`data` is `(inputs, y, roots)`. Each array has one row for each fit, or one for all.

    If the table is a sample of one large fit, `whole` holds all of that.
    """

    def __init__(
        self, curve: Curve, parameters: Parameters, data: Any, whole: "Table | None" = None
    ) -> None:
        super().__init__(curve, parameters, data[1][0].size)
        (self.inputs, self.y, self.roots), self.whole = data, whole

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
        program = _evaluator(self.curve.program, capacity)
        return self._chunked(program, rows, capacity, lambda part: padded(values[part], capacity))

    def screen(
        self,
        rows: np.ndarray,
        linear: tuple[int, ...],
        candidates: np.ndarray | Callable[[slice], np.ndarray],
        count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the least sum of squares among `count` candidates, and that candidate.

        The `linear` parameters are solved for. `candidates` gives those of a slice of `rows`, or
        is one array for all, which are then matched with the data in a matrix product.
        """
        lanes = power_of_two((1 << 14) / (count * self.length)) if callable(candidates) else 256
        capacity, bounds = lanes * (32 if callable(candidates) else 2), self.parameters.bounds
        if bounds is not None and not np.isfinite(bounds[..., linear]).any():
            bounds = None

        def arguments(part: slice) -> Any:
            limits = bounds
            if bounds is not None and len(bounds) > 1:
                limits = padded(bounds[rows[part]], capacity)
            each = padded(candidates(part), capacity) if callable(candidates) else candidates[None]
            return each, limits

        program = _screener(self.curve.program, linear, capacity, lanes)
        best = self._chunked(program, rows, capacity, arguments)
        return best[:, 0], best[:, 1:]

    def _chunked(
        self, program: Any, rows: np.ndarray, capacity: int, arguments: Callable[[slice], Any]
    ) -> np.ndarray:
        def run(part: slice) -> np.ndarray:
            data, count = self.read(rows[part], capacity)[0], len(rows[part])
            answer = program(self.curve.scalars, self.curve.captured, count, arguments(part), data)
            return np.asarray(answer)[:count]

        parts = (slice(i, i + capacity) for i in range(0, len(rows), capacity))
        return np.concatenate(on_all_cores(run, parts))


def _over_rows(program: Program, work: Callable[..., Array], capacity: int, lanes: int) -> Any:
    """Compile `work(model, y, arguments)` for each row, with the model and y weighted."""

    def run(scalars: Array, captured: Any, count: Array, *arrays: Any) -> Array:
        def one(row: Array) -> Array:
            arguments, (inputs, y, roots) = jax.tree.map(
                lambda a: a[0] if len(a) == 1 else a[row], arrays
            )

            def model(values: list[Array]) -> Array:
                (output,) = program(scalars, [*values, *inputs, *captured], forward=True)
                return weighted_by(roots, y.shape, output.astype(y.dtype))

            return work(model, weighted_by(roots, y.shape, y), arguments)

        return map_tiled(one, capacity, count, lanes)

    return compiled(run, "bulk")


@functools.lru_cache(maxsize=64)
def _evaluator(program: Program, capacity: int) -> Callable[..., Array]:
    def residuals(model: Callable[..., Array], y: Array, values: Array) -> Array:
        return model(list(values)) - y

    return _over_rows(program, residuals, capacity, min(capacity, 32))


@functools.lru_cache(maxsize=64)
def _screener(program: Program, linear: tuple[int, ...], capacity: int, lanes: int) -> Any:
    def best(model: Callable[..., Array], y: Array, arguments: Any) -> Array:
        (candidates, bounds), places = arguments, np.array(linear, int)
        basis, recipes = jax.vmap(functools.partial(_orthogonal_basis, model, linear), 0, 1)(
            candidates
        )
        overlap = matmul(basis, y)
        cost = jnp.sum(basis[-1] ** 2, -1) - 2 * overlap[-1] - jnp.sum(overlap[:-1] ** 2, 0)

        def amplitudes(which: Any) -> Array:
            return jnp.sum(overlap[:-1, which, None] * recipes[:-1, which], 0) + recipes[-1, which]

        if bounds is not None:  # add the cost of the worst bound, were it the only one
            wanted = amplitudes(slice(None))
            excess = wanted - jnp.clip(wanted, *bounds[:, places])
            variance = jnp.sum(recipes[:-1] ** 2, 0)
            cost += jnp.max(jnp.where(variance > 0, excess**2 / variance, 0), -1)
        cost = jnp.where(jnp.isfinite(cost), cost, jnp.inf)
        winner = jnp.argmin(cost)
        values = candidates[winner].at[places].set(amplitudes(winner))
        return jnp.append(cost[winner] + jnp.sum(y * y), values)

    return _over_rows(program, best, capacity, lanes)


def _orthogonal_basis(
    model: Callable[..., Array], linear: tuple[int, ...], candidate: Array
) -> tuple[Array, Array]:
    """Gram–Schmidt on the linear parameters' columns, and last on the part that has none.

    Also returns each vector's recipe: how much of each column it holds.
    """
    values = [0 * value if i in linear else value for i, value in enumerate(candidate)]

    def column(i: int) -> Array:
        def along(value: Array) -> Array:
            return model([*values[:i], value, *values[i + 1 :]])

        return jax.jvp(along, (values[i],), (jnp.ones_like(values[i]),))[1]

    vectors = lax.optimization_barrier(jnp.stack([*map(column, linear), model(values)]))
    least = _LEAST_INDEPENDENT**2 * jnp.sum(vectors**2, 1)
    order = jnp.arange(len(vectors))

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        products = jnp.sum(carry[0] * carry[0][k], 1)
        scale = jnp.where(products[k] > least[k], lax.rsqrt(products[k]), 0)
        share = jnp.where(order == k, scale, jnp.where(order > k, -products * scale**2, 0))
        return jax.tree.map(lambda a: a * (order != k)[:, None] + share[:, None] * a[k], carry)

    recipes = jnp.eye(len(vectors), len(linear), dtype=vectors.dtype)
    return lax.fori_loop(0, len(linear), eliminate, (vectors, recipes))
