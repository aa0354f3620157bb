"""What is being fitted, put together from the arguments of `fit` or `fit_batch`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.fitting.assembly import assembled
from jaxfit.fitting.columns import Column, as_rows, check_digits, column
from jaxfit.fitting.data.auxiliary import with_auxiliary
from jaxfit.fitting.data.dataset import Dataset, weighting_column
from jaxfit.fitting.data.dimensions import Dimensions
from jaxfit.fitting.data.labels import Labels
from jaxfit.fitting.data.outputs import Outputs, without_gaps
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.model import Curve, Layout, Model, Shape, Untraceable, as_model, broadcasts
from jaxfit.fitting.model.forms import Combination, formulas_in
from jaxfit.fitting.noise import choose_noise
from jaxfit.fitting.opaque import opaque_curve
from jaxfit.fitting.parameters import ParameterMap, declared_names, parameter_map


class ShapeError(ValueError):
    """The model's output does not have the shape of y."""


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
    labels: Labels = Labels()
    frame: Combination | None = None  # without its parts, a form that the fit put around the user's

    def trace(self, dtype: Any = float) -> Curve:
        """The model as it is now."""
        return self.model.curve(self.names, self.layout, self.shapes, dtype)


class Posed(NamedTuple):
    """A fit as the user gave it, which is what a result keeps."""

    traced: TracedModel
    parameters: ParameterMap
    data: Dataset

    def problem(self) -> Problem:
        traced, parameters, data = self
        assert traced.curve is not None
        curve = parameters.substituted(traced.curve, len(traced.names), traced.shapes)
        return Problem(*assembled(curve, data, parameters), parameters)


def pose(
    model: Any,
    x: Any,
    y: Any,
    p0: Any,
    *,
    sigma: Any = None,
    weights: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    tied: Any = None,
    loss: str = "l2",
    noise: Any = None,
    nan_policy: str = "raise",
    priors: Any = None,
    sigma_x: Any = None,
    batched: bool = False,
    lazy: bool = False,
) -> Posed:
    """Check the arguments, and trace the model. If `lazy`, large data stay in their file."""
    model, noise = as_model(model), choose_noise(loss, noise, sigma is not None)
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit", not {nan_policy!r}')
    given = x, y
    if dimensions := None if type(y) is np.ndarray else Dimensions.of(x, y, batched):
        per_point, per_fit = dimensions.per_point, dimensions.per_fit
        x, y, sigma_x = per_point("x", x), per_point("y", y), per_point("sigma_x", sigma_x)
        sigma, weights = per_point("sigma", sigma), per_point("weights", weights)
        noise = noise.with_weighting(per_point)
        p0, bounds, fixed = per_fit("p0", p0), per_fit("bounds", bounds), per_fit("fixed", fixed)
        priors = per_fit("priors", priors)
    declared = () if type(x) is np.ndarray else declared_names(p0, bounds, fixed, tied, priors)
    lazy = lazy and priors is None
    layout, inputs = variables(model, x, declared, lazy)
    measured = column("y", y, lazy, complex=True)
    shape, names = measured.values.shape, model._form.names(layout, p0)
    if batched and len(shape) < 2:
        raise ValueError(
            f"y has shape {shape}, but a batch needs (..., points): use fit for one curve"
        )

    def mapped(batch: Shape) -> ParameterMap:
        return parameter_map(
            model,
            names,
            layout,
            p0=p0,
            bounds=bounds,
            fixed=fixed,
            tied=tied,
            priors=priors,
            batch=batch,
        )

    traced, parameters, batch = trace_model(model, names, layout, inputs, mapped, shape, batched)
    curve, own = traced.curve, shape[len(batch) :]
    assert curve is not None
    if curve.complex != (measured.values.dtype.kind == "c"):
        kinds = ("the model", "y") if curve.complex else ("y", "the model")
        raise TypeError(
            "{} is complex, but {} is real: make both complex, or neither".format(*kinds)
        )
    if curve.shape[curve.complex :] != own:
        _require_constant(curve, inputs, traced.shapes, own, batched)
    weighting = weighting_column(noise, sigma, weights, shape, lazy, curve.complex)
    data = Dataset(inputs, measured, weighting, noise, nan_policy == "omit", layout, batch)
    if model._form.takes_doses:
        _require_doses(data)
    if curve.complex or (batched and len(own) > 1):
        data = _flattened(data, Outputs(own, curve.complex))
    if sigma_x is not None or not noise.pointwise:
        data = with_auxiliary(data, curve, sigma_x)
    if type(y) is not np.ndarray or type(x) is not np.ndarray:
        labels = Labels.of(*given, layout, dimensions, batch)
        _require_order(model, labels.outputs)
        traced = traced._replace(dimensions=dimensions, labels=labels)
    return Posed(traced, parameters, data)


def trace_model(
    model: Model,
    names: tuple[str, ...],
    layout: Layout,
    x: Sequence[Column],
    mapped: Callable[[Shape], ParameterMap],
    shape: Shape,
    batched: bool,
) -> tuple[TracedModel, ParameterMap, Shape]:
    """The trace, the parameters, and the batch: the axes of y's `shape` that the model lacks."""
    shapes = tuple([c.values.shape[-1:] if batched else c.values.shape for c in x])
    try:
        curve, untraced = model.curve(names, layout, shapes), ""
    except Untraceable as refusal:
        untraced = str(refusal)
    if untraced:  # outside the handler, so that an error of the model's own stands alone
        try:
            batch = shape[:-1] if batched else ()
            parameters = _checked(mapped, batch, x)
        except ValueError:  # only a call will show whether the next axis is of outputs
            if len(shape) < 3 or not batched:
                raise
            parameters = _checked(mapped, batch := shape[:-2], x)
        curve = opaque_curve(model, names, layout, x, batch, parameters)
    own = curve.shape[curve.complex :]
    several = 1 < len(own) < len(shape) and shape[-len(own) :] == own
    batch = shape[: -len(own) if several else -1] if batched else ()
    traced = TracedModel(model, names, layout, shapes, curve, None, untraced)
    return traced, _checked(mapped, batch, x), batch


def _checked(mapped: Callable[[Shape], ParameterMap], batch: Shape, x: Any) -> ParameterMap:
    for source in x if batch else ():
        as_rows(source, batch, slice(0))
    return mapped(batch)


def _flattened(data: Dataset, outputs: Outputs) -> Dataset:
    if outputs.complex and data.noise.reweights and data.noise.is_likelihood:
        raise ValueError(f"a complex y cannot have {data.noise.name} noise")
    data = data.map(lambda c: column(c.name, c.values, complex=True)._replace(mask=c.mask))
    y, weighting = (c and outputs.flattened(c, data.batch) for c in (data.y, data.weighting))
    assert y is not None
    if (gaps := outputs.gaps_in(data.x, data.batch, data.omit_nan)) is not None:
        y = y._replace(mask=gaps if y.mask is None else gaps | y.mask)
        data = data._replace(x=[*map(without_gaps, data.x)])
    return data._replace(y=y, weighting=weighting, outputs=outputs)


def _require_doses(data: Dataset) -> None:
    """Logarithms of doses would be fitted closely, with parameters that mean nothing."""
    doses = data.x[data.layout.index("x") if isinstance(data.layout, tuple) else 0].values
    if not (isinstance(doses, np.ndarray) and (negative := doses < 0).any()):
        return
    if (negative & data.used()).any(-1).all():
        raise ValueError(
            "x has negative values, but the model takes the doses themselves: "
            "if these are their logarithms, give 10^x"
        )


def _require_order(model: Model, rows: tuple[str, ...]) -> None:
    """Refuse a y whose `rows` are labelled as the model's outputs, but in another order."""
    for outputs in (formula.outputs for formula in formulas_in(model._form)):
        if len(rows) == len(outputs) and any(
            row != output and row in outputs for row, output in zip(rows, outputs, strict=True)
        ):
            raise ValueError(
                f"y has the rows {', '.join(rows)}, but the model gives {', '.join(outputs)}: "
                "put them in one order, as observe can"
            )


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
    if not batched and curve.shape[curve.complex :] == wanted[::-1]:
        remedy = "transpose y, so that it has a row for each output"
    raise ShapeError(
        f"the model returns shape {curve.shape[curve.complex :]} for {given}, but y has shape "
        f"{wanted} for one fit: {remedy}"
    )
