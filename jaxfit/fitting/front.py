"""`fit` and `fit_batch`."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxfit.backend.devices import using
from jaxfit.fitting import data
from jaxfit.fitting.batch import Batch, Float32Batch
from jaxfit.fitting.data import Column
from jaxfit.fitting.estimate import LOSSES
from jaxfit.fitting.kernel import STATUS, STEPS, Pass, Vectors
from jaxfit.fitting.model import Curve, Model, Shape, as_model, broadcasts
from jaxfit.fitting.parameters import parameters
from jaxfit.fitting.record import Record
from jaxfit.fitting.report import failure_counts
from jaxfit.fitting.result import FitError, FitResult, FitWarning
from jaxfit.fitting.shared import GlobalFit, shared_names
from jaxfit.fitting.single import OneCurve, solve_one
from jaxfit.fitting.slices import Solved, as_rows, rows_per_slice, solve_slices
from jaxfit.fitting.starts import solve_batch
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status

_FLOAT64 = np.dtype(np.float64)
_TOLERANCE, _BATCH_TOLERANCE = LevenbergMarquardt.tolerance, 1e-8


def fit(
    model: str | Callable[..., Any] | Model,
    x: Any,
    y: Any,
    p0: Mapping[str, Any] | Sequence[Any] | np.ndarray | None = None,
    *,
    sigma: Any = None,
    weights: Any = None,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    loss: str = "l2",
    nan_policy: str = "raise",
    max_steps: int = LevenbergMarquardt.max_steps,
    devices: Any = None,
) -> FitResult:
    """Fit a model to data: minimise Σ wᵢ(model(x)ᵢ − yᵢ)².

    Args:
        model: A function `f(x, a, b, ...)` in NumPy or `jax.numpy`, an expression, or a `Model`.
        x: An array, or a tuple or mapping of arrays.
        y: The measurements, in the shape that the model returns.
        p0: Starting values, by name or in order. A missing one is the function's default, or
            is searched for.
        sigma: True standard deviations of `y`: w = 1/σ², and the covariance is not rescaled.
        weights: Relative inverse variances w. A point with zero weight is left out.
        bounds: `(lower, upper)` by name, with None for an open side.
        fixed: Values by name for the parameters that are not to be fitted.
        loss: `"l2"`, `"l1"` or `"linf"`; `"poisson"` for counts; or, against outliers,
            `"huber"`, `"soft_l1"`, `"cauchy"` or `"bisquare"`, whose scale is `sigma` or is
            estimated from the data.
        nan_policy: `"raise"`, or `"omit"` to leave out points with a NaN. Masks are honoured.
        max_steps: The most trial steps in one attempt.
        devices: As in `fit_batch`. The points of a large fit are divided among them.

    Raises:
        ValueError, TypeError: For bad input, naming the argument.
        FitError: If the fit does not converge.

    Examples:
        >>> x = np.linspace(0, 4, 20)
        >>> result = jf.fit("a*exp(-k*x)", x, 3 * np.exp(-0.5 * x), bounds={"k": (0, None)})
        >>> round(result.params["k"], 9)
        0.5
    """
    model, careful = as_model(model), _careful_pass(loss, max_steps, _TOLERANCE, sigma)
    layout, variables = data.variables(model, x)
    measured = data.column("y", y)
    shape, shapes = measured.values.shape, tuple([source.values.shape for source in variables])
    names = model.names(layout, p0)
    unknowns = parameters(names, model, p0, bounds, fixed)
    curve = _curve(model, names, layout, variables, shapes, shape)

    screened = variables
    if not curve.pointwise:
        screened = [part for source in variables for part in _per_point(source, shape)]
    observed = data.observations(measured, screened, sigma, weights, loss, nan_policy)
    roots = observed.root_weights(data.raise_fault)
    flat = roots if roots is None or len(shape) == 1 else np.broadcast_to(roots, shape).ravel()
    points, constant = observed.likelihood_terms(measured.values.reshape(-1), flat)
    if points < len(unknowns.free):
        raise ValueError(
            f"y has {points} usable points, fewer than the {len(unknowns.free)} free parameters: "
            "add data, or fix some parameters"
        )

    inputs = [*map(data.filled, variables), *curve.captured]
    with using(devices):
        summary = solve_one(OneCurve(curve, inputs, measured.values, roots), unknowns, careful)
    record = Record(layout, variables, observed)
    result = FitResult(model, loss, unknowns, summary, points, constant, sigma is not None, record)
    if summary[STATUS]:
        _raise_failure(result, x, variables, roots, shape)
    return result


def fit_batch(
    model: str | Callable[..., Any] | Model,
    x: Any,
    y: Any,
    p0: Mapping[str, Any] | Sequence[Any] | np.ndarray | None = None,
    *,
    sigma: Any = None,
    weights: Any = None,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    loss: str = "l2",
    nan_policy: str = "raise",
    max_steps: int = LevenbergMarquardt.max_steps,
    shared: str | Sequence[str] = (),
    dtype: Any = np.float64,
    devices: Any = None,
) -> FitResult:
    """`fit` for every row of `y`, of shape (..., n), at once and on all cores.

    `x`, `sigma` and `weights` have shape (n,) if shared and (..., n) if not. Each value in
    `p0`, `bounds` and `fixed` is a scalar or has shape (...). A bad or unconverged row
    fails alone: `success` is false, its estimates are NaN, and one `FitWarning` gives the count.

    The parameters named in `shared` take one value for all rows. This global fit minimises the
    sum of the rows' losses, `"l2"` or `"poisson"`. `FitResult` says what its statistics mean.

    A memory map or an HDF5 data set is read a slice at a time, and data on a GPU stay there.
    With `dtype=float32`, a row that it cannot solve to 0.02 standard errors is redone in float64.
    `devices` is `"cpu"`, `"gpu"`, or some of `jax.devices()`, among which the rows are divided.

    Examples:
        >>> x, rates = np.linspace(0, 4, 20), np.array([[0.5, 1.0], [1.5, 2.0]])
        >>> maps = jf.fit_batch("a*exp(-k*x)", x, 3 * np.exp(-rates[..., None] * x))
        >>> maps.params["k"].round(6).tolist()
        [[0.5, 1.0], [1.5, 2.0]]
    """
    model, careful = as_model(model), _careful_pass(loss, max_steps, _BATCH_TOLERANCE, sigma)
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {dtype}")
    lazy = not len(shared)  # a global fit reads every row in every step
    layout, variables = data.variables(model, x, lazy)
    measured = data.column("y", y, lazy)
    shape = measured.values.shape
    if len(shape) < 2:
        raise ValueError(
            f"y has shape {shape}, but a batch needs (..., points): use fit for one curve"
        )
    batch, length = shape[:-1], shape[-1]
    names = model.names(layout, p0)
    unknowns = parameters(names, model, p0, bounds, fixed, batch)
    shared = shared_names(shared, unknowns, loss)
    if length < (own := len(unknowns.free) - len(shared)):
        raise ValueError(
            f"y has {length} points on its last axis, fewer than the {own} free "
            "parameters: add data, or fix some parameters"
        )
    observed = data.observations(measured, variables, sigma, weights, loss, nan_policy, lazy)
    record, spread = Record(layout, variables, observed), observed.spread
    if spread and not spread.values.shape:
        spread = spread._replace(values=spread.values[None])
    shapes = tuple(as_rows(source, batch, slice(0)).values.shape[1:] for source in variables)
    curve = _curve(model, names, layout, variables, shapes, (length,), batch=True)

    def batch_of(rows: slice) -> Batch:
        y, *x = (as_rows(source, batch, rows) for source in (measured, *variables))
        for source in x:
            data.check_digits(source)
        part = observed._replace(y=y, x=x, spread=spread and as_rows(spread, batch, rows))
        if dtype == _FLOAT64:
            return Batch(curve, unknowns.rows(rows), part)
        return Float32Batch(
            curve, unknowns.rows(rows), part, model.curve(names, layout, shapes, dtype)
        )

    def solve(rows: slice) -> Solved:
        fits = batch_of(rows)
        return solve_batch(fits, careful), fits.points, fits.constants

    with using(devices):
        if shared:
            joint = GlobalFit(batch_of(slice(None)), shared, careful)
            summary, rank = joint.solve()
            points, constants = joint.fits.points, joint.fits.constants
        else:
            rank, size = 0, rows_per_slice(curve, unknowns, loss, length)
            summary, points, constants = solve_slices(solve, math.prod(batch), size)
    failed = summary[:, STATUS] != Status.CONVERGED
    summary[failed, STEPS + 1 :] = np.nan
    summary = summary.reshape(*batch, summary.shape[1])
    points, constants = points.reshape(batch), constants.reshape(batch)
    result = FitResult(
        model, loss, unknowns, summary, points, constants, sigma is not None, record, shared, rank
    )
    if failed.any():
        count = f"{failed.sum()} of {failed.size} fits failed, and their results are NaN"
        lines = [count, *failure_counts(result.status)]
        warnings.warn("\n  ".join(lines), FitWarning, stacklevel=2)
    return result


def _careful_pass(loss: str, max_steps: int, tolerance: float, sigma: Any) -> Pass:
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            "fitting needs float64, but JAX's 64-bit mode is off: unset JAX_ENABLE_X64, or call "
            'jax.config.update("jax_enable_x64", True)'
        )
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
    if not isinstance(max_steps, int | np.integer) or max_steps < 1:
        raise ValueError(f"max_steps must be a positive integer, not {max_steps!r}")
    return Pass(loss, True, True, max_steps, tolerance, sigma_given=sigma is not None)


def _curve(
    model: Model,
    names: tuple[str, ...],
    layout: Any,
    variables: list[Column],
    shapes: tuple[Shape, ...],
    wanted: Shape,
    batch: bool = False,
) -> Curve:
    """Trace the model, and refuse an output that would only broadcast against y."""
    curve = model.curve(names, layout, shapes, _FLOAT64)
    constant = curve.shape in ((), (1,)) and all(broadcasts(shape, wanted) for shape in shapes)
    if curve.shape != wanted and not constant:
        given = ", ".join(
            f"{c.name} of shape {shape}" for c, shape in zip(variables, shapes, strict=True)
        )
        remedy = "make the lengths agree, " + (
            "or move the points of a stack to its last axis with np.moveaxis(y, 0, -1)"
            if batch
            else "flatten a column with .ravel(), or for many curves use fit_batch"
        )
        raise ValueError(
            f"the model returns shape {curve.shape} for {given}, but y has shape {wanted} for "
            f"one fit: {remedy}"
        )
    return curve


def _per_point(source: Column, shape: Shape) -> list[Column]:
    """The parts of x that line up with y: all of it, or each row of a stack of variables."""
    name, values, mask = source
    if broadcasts(values.shape, shape):
        return [source]
    if values.shape[1:] == shape:
        return [
            Column(f"{name}[{i}]", row, None if mask is None else mask[i])
            for i, row in enumerate(values)
        ]
    if (bad := ~np.isfinite(data.filled(source))).any():
        data.raise_fault(
            source, bad, "NaN, infinite or masked entries", "remove them before fitting"
        )
    return []


def _raise_failure(
    result: FitResult, x: Any, variables: list[Column], roots: Any, shape: Shape
) -> NoReturn:
    if result.status == Status.NOT_FINITE:
        predicted = result.predict(x)
        bad, fault = ~np.isfinite(predicted), "not finite"
        if result.loss == "poisson" and not bad.any():
            bad, fault = predicted <= 0, "not positive, as a Poisson rate must be,"
        bad = np.broadcast_to(bad & (roots is None or roots > 0), shape)
        if bad.any():
            places = [
                f"{name} = {np.broadcast_to(values, shape)[bad][0]:g}"
                for name, values, _ in variables
                if broadcasts(values.shape, shape)
            ]
            if gaps := [c for c in variables if np.isnan(data.filled(c)).any()]:
                gap = data.first_index(np.isnan(data.filled(gaps[0])), " at index {}")
                places.append(f"{gaps[0].name} is missing{gap}, which a model of all of x reads")
            start = [f"{name} = {value:g}" for name, value in result.params.items()]
            raise ValueError(
                f"the model is {fault} at p0{data.first_index(bad, ', at data index {}')} "
                f"({', '.join(places + start)}): change the start, or leave out that point"
            )
    # The errors of a point that is not stationary mean nothing.
    errors = Vectors.of(result._summary, len(result._parameters.free)).unit_stderr
    errors[np.isfinite(errors) | (result.status != Status.PLATEAU)] = np.nan
    raise FitError(result)
