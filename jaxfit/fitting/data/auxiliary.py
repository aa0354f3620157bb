"""The arrays that a noise model reads beside the variables, such as the errors of x."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfit.fitting.columns import Column, column, raise_fault
from jaxfit.fitting.data.dataset import Dataset
from jaxfit.fitting.model import Curve, broadcasts
from jaxfit.fitting.noise.orthogonal import Orthogonal


def with_auxiliary(data: Dataset, curve: Curve, sigma_x: Any) -> Dataset:
    """`data`, with the errors of its variables or the arrays of its noise model."""
    first = len(data.x)
    if sigma_x is None:
        shape = curve.shape if data.outputs else data.y.values.shape[len(data.batch) :]
        noise, arrays = data.noise.placed(shape, data.used() if _has_gaps(data) else None, first)
        return data._replace(noise=noise, auxiliary=[Column("noise", array) for array in arrays])
    if not curve.pointwise or len(curve.shape) != 1:
        raise ValueError(
            "sigma_x needs a model that JAX can trace, with one real output for each point of a "
            "one-dimensional y, which depends only on that point's x, and is no ode"
        )
    errors = _by_variable(data, sigma_x)
    pairs = tuple((variable, first + k) for k, variable in enumerate(errors))
    noise = Orthogonal.in_place_of(data.noise, pairs)
    if not data.weighting:
        raise ValueError("sigma_x needs the errors of y beside it: give sigma, or weights")
    return data._replace(noise=noise, auxiliary=[*errors.values()])


def _has_gaps(data: Dataset) -> bool:
    weights = data.weighting
    return bool(weights and weights.name == "weights" and not np.all(weights.values)) or any(
        c.mask is not None or (data.omit_nan and np.isnan(c.values).any()) for c in data.columns
    )


def _by_variable(data: Dataset, sigma_x: Any) -> dict[int, Column]:
    """`sigma_x` is in the form of x. A variable that it leaves out, or gives as None, is exact."""
    layout, given = data.layout, {0: sigma_x}
    if hasattr(sigma_x, "columns"):  # a data frame
        sigma_x = {name: sigma_x[name] for name in sigma_x.columns}
    if isinstance(layout, tuple) and isinstance(sigma_x, Mapping):
        if unknown := sigma_x.keys() - layout:
            raise ValueError(f"sigma_x names {unknown.pop()!r}, but the variables are {layout}")
        given = {layout.index(key): value for key, value in sigma_x.items()}
    elif isinstance(layout, int) and isinstance(sigma_x, tuple) and len(sigma_x) == layout:
        given = dict(enumerate(sigma_x))
    elif len(data.x) != 1 or isinstance(sigma_x, Mapping):
        raise TypeError("sigma_x must have the form of x: an array, a tuple, or a mapping by name")
    errors = {}
    for i, value in sorted(item for item in given.items() if item[1] is not None):
        source, x = column(f"sigma_{data.x[i].name}", value), data.x[i].values
        length = data.y.values.shape[-1:]
        if x.shape[-1:] != length or not broadcasts(source.values.shape, data.y.values.shape):
            raise ValueError(f"{source.name} and {data.x[i].name} must have a value for each point")
        if (negative := source.filled() < 0).any():
            raise_fault(source, negative, "negative entries", "correct or mask them")
        values = source.values + np.zeros(length)
        mask = None if source.mask is None else np.broadcast_to(source.mask, values.shape)
        errors[i] = Column(source.name, values, mask)
    if not errors:
        raise ValueError("sigma_x gives no variable an error: leave it out")
    return errors
