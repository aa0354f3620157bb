"""What is being fitted, put together from the arguments of `fit` or `fit_batch`."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.fitting.columns import as_rows, check_digits, column
from jaxfit.fitting.data.dataset import Dataset, weighting_column
from jaxfit.fitting.data.dimensions import Dimensions
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.model import Curve, Layout, Model, Shape, Untraceable, as_model, broadcasts
from jaxfit.fitting.noise import choose_noise
from jaxfit.fitting.opaque import opaque_curve
from jaxfit.fitting.parameters import ParameterMap, declared_names, parameter_map


class Problem(NamedTuple):
    """One fit or a batch, as strategies and executors take it.

    Whatever changes the function that is fitted, as a tie does, is traced into `curve`, and
    whatever changes the loss is in the data's noise model. So neither needs code in a route.
    """

    curve: Curve  # a function of the independent parameters and the variables
    data: Dataset
    parameters: ParameterMap

    @property
    def fit_count(self) -> int:
        return math.prod(self.data.batch)

    def rows(self, rows: slice) -> Self:
        """Some fits of a batch, with their data read and on one axis."""
        data = self.data.rows(rows)
        for source in data.x:
            check_digits(source)
        return self._replace(data=data, parameters=self.parameters.rows(rows))

    def take(self, rows: np.ndarray) -> Self:
        """Some fits of a problem from `rows`."""
        return self._replace(data=self.data.take(rows), parameters=self.parameters.rows(rows))


class TracedModel(NamedTuple):
    """The user's model, and its trace for the x of one fit."""

    model: Model
    names: tuple[str, ...]  # its parameters, with any that are tied
    layout: Layout  # how the variables were given
    shapes: tuple[Shape, ...]  # of the variables
    curve: Curve | None  # None in a result that was unpickled
    dimensions: Dimensions | None = None  # those of y, if they have names
    untraced: str = ""  # why the curve calls the model in place of a trace, if it does

    def trace(self, dtype: Any = float) -> Curve:
        """The model as it is now."""
        return self.model.curve(self.names, self.layout, self.shapes, dtype)


def pose(
    model: Any,
    x: Any,
    y: Any,
    p0: Any,
    *,
    sigma: Any,
    weights: Any,
    bounds: Any,
    fixed: Any,
    tied: Any,
    loss: str,
    noise: Any,
    nan_policy: str,
    batched: bool = False,
    lazy: bool = False,
) -> tuple[Problem, TracedModel]:
    """Check the arguments, and trace the model. If `lazy`, large data stay in their file."""
    model, noise = as_model(model), choose_noise(loss, noise, sigma is not None)
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit", not {nan_policy!r}')
    if dimensions := None if type(y) is np.ndarray else Dimensions.of(x, y, batched):
        per_point, per_fit = dimensions.per_point, dimensions.per_fit
        x, y = per_point("x", x), per_point("y", y)
        sigma, weights = per_point("sigma", sigma), per_point("weights", weights)
        noise = noise.with_weighting(per_point)
        p0, bounds, fixed = per_fit("p0", p0), per_fit("bounds", bounds), per_fit("fixed", fixed)
    declared = () if type(x) is np.ndarray else declared_names(p0, bounds, fixed, tied)
    layout, inputs = variables(model, x, declared, lazy)
    measured = column("y", y, lazy)
    shape = measured.values.shape
    if batched and len(shape) < 2:
        raise ValueError(
            f"y has shape {shape}, but a batch needs (..., points): use fit for one curve"
        )
    batch, names = shape[:-1] if batched else (), model.names(layout, p0)
    parameters = parameter_map(
        model, names, layout, p0=p0, bounds=bounds, fixed=fixed, tied=tied, batch=batch
    )
    if batched:
        shapes = tuple(as_rows(source, batch, slice(0)).values.shape[1:] for source in inputs)
    else:
        shapes = tuple([source.values.shape for source in inputs])
    try:
        curve, untraced = model.curve(names, layout, shapes), ""
    except Untraceable as refusal:
        untraced = str(refusal)
    if untraced:  # outside the handler, so that an error of the model's own stands alone
        curve = opaque_curve(model, names, layout, inputs, batch, parameters)
    if curve.shape != shape[len(batch) :]:
        _require_constant(curve, inputs, shapes, shape[len(batch) :], batched)
    weighting = weighting_column(noise, sigma, weights, shape, lazy)
    data = Dataset(inputs, measured, weighting, noise, nan_policy == "omit", layout, batch)
    problem = Problem(parameters.substituted(curve, len(names), shapes), data, parameters)
    return problem, TracedModel(model, names, layout, shapes, curve, dimensions, untraced)


def _require_constant(curve: Curve, inputs: Any, shapes: Any, wanted: Shape, batched: bool) -> None:
    """Refuse any other output that would only broadcast against y."""
    if curve.shape in ((), (1,)) and all(broadcasts(shape, wanted) for shape in shapes):
        return
    given = ", ".join(f"{c.name} of shape {s}" for c, s in zip(inputs, shapes, strict=True))
    remedy = "make the lengths agree, " + (
        "or move the points of a stack to its last axis with np.moveaxis(y, 0, -1)"
        if batched
        else "flatten a column with .ravel(), or for many curves use fit_batch"
    )
    raise ValueError(
        f"the model returns shape {curve.shape} for {given}, but y has shape {wanted} for "
        f"one fit: {remedy}"
    )
