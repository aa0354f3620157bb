"""The points of some fits, on the host or in compiled code, so that each use is written once.

A *reduction* is `function(table, rows, *arrays, **settings)`, where `table` is a `Rows`. It gives a
few numbers for each row, in the array library of `table.xp`.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.arrays import as_pytree
from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.tracing.program import Program
from jaxfit.fitting.chunks import at_row, take, with_fit_axis
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.model import broadcasts
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.search.screening import weighted_model


@as_pytree
@dataclass
class Deferred:
    """Stands for the residuals at these `values`, which a reduction finds where the data are."""

    values: np.ndarray

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.values[rows])


class Rows(ABC):
    """Fits numbered from zero, each with `length` points.

    Attributes:
        noise: In compiled code, only what `Noise.for_kernel` keeps.
        several_outputs: Whether a row holds one output after another.
    """

    xp: Any = np
    points: Points
    length: int
    noise: Noise
    several_outputs: bool

    @abstractmethod
    def residuals(self, rows: Any, values: Any) -> Any:
        """The weighted residuals of each row, at its `values` of the independent parameters."""

    def signal(self, rows: Any, values: Any) -> Any:
        """The `residuals`, with zero where the model has no value."""
        return self.xp.nan_to_num(self.residuals(rows, values))

    @property
    def inputs(self) -> list[Any]:
        """The variables, each with a first axis that broadcasts over the fits."""
        return [*map(with_fit_axis, self.points.inputs)]

    @property
    def y(self) -> Any:
        return self.points.y.values

    @functools.cached_property
    def x(self) -> list[Any]:
        """Each variable, as from `per_point`."""
        return [*map(self.per_point, self.inputs)]

    def per_point(self, array: Any) -> Any:
        """Shape (rows, length), with NaN at the points left out; None unless it lines up with y."""
        xp, size, spare = self.xp, math.prod(array.shape[1:]), self.noise.unmeasured
        measured = self.length - spare
        if (self.several_outputs or spare) and 1 < size < self.length and measured % size == 0:
            array = xp.tile(array.reshape(len(array), -1), measured // size)
            array = xp.pad(array, [(0, 0), (0, spare)])
        if size == 1 < self.length or not broadcasts(array.shape[1:], self.y.shape[1:]):
            return None
        values, is_weighted = self._flat(array), self.points.sqrt_weights is not None
        return xp.where(self._weights > 0, values, np.nan) if is_weighted else values

    def root_weights(self, rows: Any) -> Any:
        """Shape (rows, length), and zero at the points left out."""
        return self.xp.broadcast_to(take(self._weights, rows), (len(rows), self.length))

    def magnitude(self, rows: Any) -> Any:
        """The norm of each row's weighted y."""
        return self._magnitudes[rows]

    def in_order(self, values: Any, rows: Any) -> Any:
        """Values at each point, sorted by x, with those left out last."""
        if len(order := take(self._order, rows)) == 1:
            return self.xp.take(values, order[0], 1)  # which is several times quicker
        return self.xp.take_along_axis(values, order, 1)

    def centred(self, values: Any, rows: Any) -> Any:
        """Values at each point of `rows`, less their weighted mean, and then weighted."""
        weights = take(self._weights, rows)
        shares = (weights / weights.max(1, keepdims=True)) ** 2
        mean = (shares * values).sum(1, keepdims=True) / shares.sum(1, keepdims=True)
        return weights * (values - mean)

    def curve(self, rows: Any, values: Any) -> Any:
        """The model of each row at its `values`, and zero at the points left out."""
        residuals = self.residuals(rows, values) / take(self._weights, rows)
        return self.xp.nan_to_num(residuals + take(self.per_point(self.y), rows))

    def _flat(self, array: Any) -> Any:
        array = array.reshape(len(array), *[1] * (self.y.ndim - array.ndim), *array.shape[1:])
        return self.xp.broadcast_to(array, (len(array), *self.y.shape[1:])).reshape(len(array), -1)

    @functools.cached_property
    def _weights(self) -> Any:
        """The roots of the weights, flat, and zero for a prior."""
        given = self.points.sqrt_weights
        weights = self._flat(np.ones(1) if given is None else with_fit_axis(given))
        return weights * (np.arange(self.length) < self.length - self.noise.unmeasured)

    @functools.cached_property
    def _magnitudes(self) -> Any:
        y = self.xp.where(self._weights > 0, self._flat(self.y) * self._weights, 0)
        return self.xp.sqrt(self.xp.vecdot(y, y))

    @functools.cached_property
    def _order(self) -> Any:
        keys = [x for x in self.x if x is not None]
        # Several variables are likeliest a grid, which is in order already, as several outputs are.
        if len(keys) != 1 or self.several_outputs:
            keys = [self._weights == 0]
        return self.xp.argsort(keys[0], stable=True)


@dataclass
class _TracedRows(Rows):
    """A chunk of rows inside a compiled reduction."""

    program: Program
    noise: Noise
    several_outputs: bool
    scalars: Any
    captured: list[Any]
    points: Points
    xp = jnp

    def __post_init__(self) -> None:
        self.length = math.prod(self.y.shape[1:])

    def residuals(self, rows: Any, values: Any) -> Any:
        points = self.points._replace(inputs=self.points.inputs + self.captured)

        def one(row: Any, values: Any) -> Any:
            model, y = weighted_model(self.program, self.scalars, at_row(points, row))
            return model(list(values)) - y

        return jax.vmap(one)(rows, values)


@cached
def reducer(function: Callable[..., Any], *form: Any, **settings: Any) -> Callable[..., Any]:
    """A reduction, compiled for the `form` of a table: the first fields of `_TracedRows`."""

    def program(count: Any, data: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
        table = _TracedRows(*(form + data))
        rows = jnp.minimum(jnp.arange(len(table.y)), count - 1)  # never the padding
        arrays = jax.tree.map(lambda array: array[rows], arrays)
        given = [table.signal(rows, a.values) if type(a) is Deferred else a for a in arrays]
        return function(table, rows, *given, **settings)

    return compiled(program, "bulk")
