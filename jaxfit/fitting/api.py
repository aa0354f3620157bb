"""`fit` and `fit_batch`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxfit.backend.devices import using
from jaxfit.backend.tracing.opaque import Point
from jaxfit.fitting.columns import first_index
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.data.record import Record
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.execute.float32 import Float32Executor
from jaxfit.fitting.execute.slices import solve_slices
from jaxfit.fitting.execute.stream import executor_for_one
from jaxfit.fitting.model import Model, as_written, broadcasts
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Posed, Problem, pose
from jaxfit.fitting.results.fitted import FitWarning
from jaxfit.fitting.results.report import failure_counts
from jaxfit.fitting.results.result import FitError, FitResult
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.fitting.strategy.shared import GlobalFit, shared_names
from jaxfit.fitting.strategy.steps import SearchMode, estimate, unknown_starts
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status, warn

_BATCH_TOLERANCE = 1e-8  # standard errors


@as_written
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
    tied: Mapping[str, str] | None = None,
    priors: Mapping[str, Any] | None = None,
    loss: str = "l2",
    noise: Noise | None = None,
    sigma_x: Any = None,
    search: SearchMode = "auto",
    nan_policy: str = "raise",
    max_steps: int = LevenbergMarquardt.max_steps,
    devices: Any = None,
) -> FitResult:
    """Fit a model to data: minimise Σ wᵢ(model(x)ᵢ − yᵢ)².

    Args:
        model: Any function `f(x, a, b, ...)`, an expression, or a `Model`.
        x: An array, or a tuple or mapping of arrays.
        y: The measurements, in the shape that the model returns. If they are complex, each part
            is a point.
        p0: Starting values, by name or in order. A missing one is the function's default, or
            is searched for.
        sigma: True standard deviations of `y`: w = 1/σ², and the covariance is not rescaled.
        weights: Relative inverse variances w. A point with zero weight is left out.
        bounds: `(lower, upper)` by name, with None for an open side.
        fixed: Values by name for the parameters that are not to be fitted.
        tied: Formulas by name, such as `{"b_centre": "a_centre + 1.18"}`. A new name in one
            becomes a parameter, so a bound on that gives an inequality.
        priors: `(value, standard error)` by name, for what is known from elsewhere. Each is one
            more point, and the start of its parameter if `p0` has none.
        loss: `"l2"`, `"l1"` or `"linf"`; `"poisson"` for counts; or, against outliers,
            `"huber"`, `"soft_l1"`, `"cauchy"` or `"bisquare"`, whose scale is `sigma` or is
            estimated from the data.
        noise: In place of `loss`, a noise model such as `jf.noise.Binomial(trials)`.
        sigma_x: Standard deviations of `x`, in its form, for a fit by orthogonal distance. Beside
            `sigma` they are true ones, and beside `weights` they are relative as 1/√w is.
        search: `"auto"` searches for a start that is missing, and again if the fit fails or its
            residuals leave it in doubt. `False` stays with the given start. `True` always searches.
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
    _require_settings(max_steps, search)
    posed = pose(
        model,
        x,
        y,
        p0,
        sigma=sigma,
        weights=weights,
        bounds=bounds,
        fixed=fixed,
        tied=tied,
        priors=priors,
        loss=loss,
        noise=noise,
        sigma_x=sigma_x,
        nan_policy=nan_policy,
    )
    return fit_posed(posed, search, max_steps, devices)


def fit_posed(posed: Posed, search: SearchMode, max_steps: int, devices: Any = None) -> FitResult:
    """The rest of `fit`, once its arguments have been read."""
    problem, findings = posed.problem(), Findings()
    points, free = problem.data.points(), len(problem.parameters.free)
    _require_starts(problem, search)
    with using(devices, points.y):
        executor = executor_for_one(problem, points)
        if (count := executor.likelihood_terms()[0]) < free:
            raise ValueError(
                f"y has {count} usable points, fewer than the {free} free parameters: "
                "add data, or fix some parameters"
            )
        options = SolveOptions(problem.data.noise, max_steps=max_steps, check=True)
        found = estimate(executor, options, search, findings)
    result = FitResult(posed.traced, problem.parameters, found, Record(posed.data), findings)
    if problem.curve.needs_check:
        _require_faithful(result, points.inputs)
    if found.status[0]:
        _raise_failure(result, problem, points)
    return result


@as_written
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
    tied: Mapping[str, str] | None = None,
    priors: Mapping[str, Any] | None = None,
    loss: str = "l2",
    noise: Noise | None = None,
    sigma_x: Any = None,
    search: SearchMode = "auto",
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
    _require_settings(max_steps, search)
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {dtype}")
    posed = pose(
        model,
        x,
        y,
        p0,
        sigma=sigma,
        weights=weights,
        bounds=bounds,
        fixed=fixed,
        tied=tied,
        priors=priors,
        loss=loss,
        noise=noise,
        sigma_x=sigma_x,
        nan_policy=nan_policy,
        batched=True,
        lazy=not len(shared),  # a global fit reads every row in every step
    )
    return fit_posed_batch(posed, search, max_steps, shared, dtype, devices)


def fit_posed_batch(
    posed: Posed,
    search: SearchMode,
    max_steps: int,
    shared: str | Sequence[str] = (),
    dtype: Any = np.float64,
    devices: Any = None,
) -> FitResult:
    """The rest of `fit_batch`, once its arguments have been read."""
    (traced, parameters, data), problem = posed, posed.problem()
    shared, rank, noise = shared_names(shared, problem), 0, problem.data.noise
    if shared and not (noise.independent and not noise.is_tuned):
        what = "priors" if parameters.priors else f"{noise.name} noise"
        raise ValueError(f"shared cannot be used with {what}: give the rows to fit_joint")
    if (length := problem.data.y.values.shape[-1]) < (own := len(parameters.free) - len(shared)):
        raise ValueError(
            f"y has {length} points on its last axis, fewer than the {own} free "
            "parameters: add data, or fix some parameters"
        )
    if shared and search != "auto":
        raise ValueError("a fit with shared parameters decides when to search: leave out search")
    _require_starts(problem, search)
    record, findings = Record(data), Findings()
    options = SolveOptions(noise, max_steps=max_steps, tolerance=_BATCH_TOLERANCE, check=True)

    def solve_rows(rows: Problem) -> Estimates:
        if dtype == np.float64 or traced.untraced or problem.data is not data:
            return estimate(BatchExecutor(rows), options, search, findings)
        curve = parameters.substituted(traced.trace(dtype), len(traced.names), traced.shapes, dtype)
        return estimate(Float32Executor(rows, curve), options, search, findings)

    with using(devices, data.y.values):
        if shared:
            found, rank = GlobalFit(problem.rows(slice(None)), shared, options).solve()
        else:
            found = solve_slices(problem, solve_rows)
    found.discard_failures()
    result = FitResult(traced, parameters, found, record, findings, shared, rank)
    if found.converged.any() and (problem.curve.needs_check or not record.in_memory):
        witness = data.rows(slice(result._strongest, result._strongest + 1))
        result._witness = witness = witness.map(lambda c: c._replace(values=np.array(c.values)))
        if problem.curve.needs_check:
            _require_faithful(result, [source.filled()[0] for source in witness.x])
    if failures := np.count_nonzero(found.status):
        count = f"{failures} of {len(found)} fits failed, and their results are NaN"
        warn("\n  ".join([count, *failure_counts(result.status)]), FitWarning)
    return result


def _require_starts(problem: Problem, search: SearchMode) -> None:
    if search is False and (missing := unknown_starts(problem)):
        names = ", ".join(problem.parameters.names[i] for i in missing)
        raise ValueError(
            f"search=False needs a start for {names}: give it in p0, or allow a search"
        )


def _require_settings(max_steps: int, search: SearchMode) -> None:
    if not (isinstance(search, bool) or search == "auto"):
        raise ValueError(f'search must be "auto", True or False, not {search!r}')
    if not isinstance(max_steps, (int, np.integer)) or max_steps < 1:
        raise ValueError(f"max_steps must be a positive integer, not {max_steps!r}")


def _require_faithful(result: FitResult, x: list[np.ndarray]) -> None:
    """Refuse a fit whose trace differs from a plain call at the answer."""
    model, names, layout, shapes, curve, *_ = result._traced
    x = x[: len(shapes)]  # the noise model's arrays follow the variables
    values = result._all_values[result._strongest, : len(names)]
    assert curve is not None
    model.require_faithful(curve, names, layout, Point(values, [np.asarray(a, float) for a in x]))


def _raise_failure(result: FitResult, problem: Problem, points: Points) -> NoReturn:
    if result.status == Status.NOT_FINITE:
        _raise_for_bad_start(result, problem, points)
    # The errors of a point that is not stationary mean nothing.
    errors = result._estimates.unit_stderr
    errors[np.isfinite(errors) | (result.status != Status.PLATEAU)] = np.nan
    raise FitError(result)


def _raise_for_bad_start(result: FitResult, problem: Problem, points: Points) -> None:
    """Name the first point at which the model cannot be fitted, if there is one."""
    (curve, data, _), shape = problem, points.y.shape
    inputs = [array.astype(float) for array in points.inputs]
    model = curve.evaluate(result._values, inputs).reshape(curve.shape)
    bad, fault = ~np.isfinite(model), "not finite"
    if not bad.any():
        bad, fault = (
            (model <= data.noise.support[0]) | (model >= data.noise.support[1]),
            data.noise.outside,
        )
    bad = np.broadcast_to(bad & (points.sqrt_weights is None or points.sqrt_weights > 0), shape)
    if not bad.any():
        return
    places = [
        f"{source.name} = {np.broadcast_to(source.values, shape)[bad][0]:g}"
        for source in data.x
        if broadcasts(source.values.shape, shape)
    ]
    if gaps := [source for source in data.x if np.isnan(source.filled()).any()]:
        gap = first_index(np.isnan(gaps[0].filled()), " at index {}")
        places.append(f"{gaps[0].name} is missing{gap}, which a model of all of x reads")
    start = [f"{name} = {value:g}" for name, value in result.params.items()]
    raise ValueError(
        f"the model is {fault} at p0{first_index(bad, ', at data index {}')} "
        f"({', '.join(places + start)}): change the start, or leave out that point"
    )
