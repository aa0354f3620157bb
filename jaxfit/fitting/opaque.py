"""The points at which a fit first calls a model that JAX cannot trace."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfit.backend.tracing.opaque import Point
from jaxfit.fitting.columns import Column, as_rows
from jaxfit.fitting.model import Curve, Layout, Model, Shape
from jaxfit.fitting.parameters import ParameterMap, inside

_FIRST_ROWS = 8
# A missing start is only a placeholder, so where the model raises there, these multiples are tried.
_PLACEHOLDERS = 1, 0.5, 2, 0.1, 10, 1e-3, 1e3, -1


def opaque_curve(
    model: Model,
    names: tuple[str, ...],
    layout: Layout,
    x: Sequence[Column],
    batch: Shape,
    parameters: ParameterMap,
) -> Curve:
    """`model` as a curve that calls it, first at the start of `parameters`.

    The model's own error is raised if it fails at the start of each of the first few fits.
    """
    bounds = np.array([[-np.inf], [np.inf]]).repeat(len(names), 1)
    for i, name in enumerate(parameters.names):
        if name in names and i not in parameters.free:
            bounds[:, names.index(name)] = 0
        elif name in names and parameters.bounds is not None:
            lower, upper = parameters.bounds[:, :, i].T
            bounds[:, names.index(name)] = np.fmin.reduce(lower), np.fmax.reduce(upper)
    return model.opaque_curve(
        names, layout, _first_points(x, batch, parameters, len(names)), bounds
    )


def _first_points(
    x: Sequence[Column], batch: Shape, parameters: ParameterMap, size: int
) -> Iterator[Point]:
    missing = list(parameters.missing)
    for factor in _PLACEHOLDERS if missing else [1]:
        for row in range(min(_FIRST_ROWS, max(1, int(np.prod(batch))))):
            rows = np.array([row])
            start = parameters.starts(rows).copy()
            # The powers are unequal, since a model may need one parameter to exceed another.
            moved = start * factor * abs(factor) ** np.linspace(0, 0.5, start.size)
            start[:, missing] = inside(moved, *parameters.limits(rows))[:, missing]
            arrays = [_of_fit(source, batch, row) for source in x]
            yield Point(parameters.expand(start)[0, :size], arrays)


def _of_fit(source: Column, batch: Shape, row: int) -> np.ndarray:
    if not batch:
        return source.filled()
    rows = np.asarray(as_rows(source, batch, slice(row, row + 1)).filled())
    return rows[0] if len(rows) else np.ones(rows.shape[1:])  # an empty batch has no x
