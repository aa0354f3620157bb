"""From a posed fit to its result, and to the error or warning if it failed."""

from collections.abc import Sequence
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
from jaxfit.fitting.model import broadcasts
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Posed, Problem
from jaxfit.fitting.results.fitted import FitWarning
from jaxfit.fitting.results.report import failure_counts
from jaxfit.fitting.results.result import FitError, FitResult
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.fitting.strategy.globally import fit_globally
from jaxfit.fitting.strategy.shared import shared_names
from jaxfit.fitting.strategy.steps import SearchMode, estimate, unknown_starts
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.status import Status, warn

_BATCH_TOLERANCE = 1e-8  # standard errors


def solved(
    posed: Posed,
    search: SearchMode,
    max_steps: int = LevenbergMarquardt.max_steps,
    devices: Any = None,
    shared: str | Sequence[str] = (),
    dtype: Any = np.float64,
) -> FitResult:
    """The result of one fit or of a batch, whether or not it succeeded."""
    problem = posed.problem()
    _require_settings(max_steps, search)
    options = SolveOptions(problem.data.noise, max_steps=max_steps, check=True)
    with using(devices, posed.data.y.values):
        if not posed.data.batch:
            return _solved_alone(posed, problem, options, search)
        options = options._replace(tolerance=_BATCH_TOLERANCE)
        return _solved_batch(posed, problem, options, search, shared_names(shared, problem), dtype)


def vouched(result: FitResult, posed: Posed) -> FitResult:
    """`result`, unless it is a lone failure. Those of a batch are counted in a warning."""
    if failures := np.count_nonzero(result._estimates.status):
        if not result._batch:
            _raise_failure(result, posed.problem())
        count = f"{failures} of {result.status.size} fits failed, and their results are NaN"
        warn("\n  ".join([count, *failure_counts(result.status)]), FitWarning)
    return result


def _solved_alone(
    posed: Posed, problem: Problem, options: SolveOptions, search: SearchMode
) -> FitResult:
    points, free, findings = problem.data.points(), len(problem.parameters.free), Findings()
    _require_starts(problem, search)
    executor = executor_for_one(problem, points)
    if (count := executor.likelihood_terms()[0]) < free:
        raise ValueError(
            f"y has {count} usable points, fewer than the {free} free parameters: "
            "add data, or fix some parameters"
        )
    found = estimate(executor, options, search, findings)
    result = FitResult(posed.traced, problem.parameters, found, Record(posed.data), findings)
    if problem.curve.needs_check:
        _require_faithful(result, points.inputs)
    return result


def _solved_batch(
    posed: Posed,
    problem: Problem,
    options: SolveOptions,
    search: SearchMode,
    shared: tuple[str, ...],
    dtype: Any,
) -> FitResult:
    (traced, parameters, data), noise, rank = posed, options.noise, 0
    if shared and (noise.is_tuned or not noise.independent):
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

    def solve_rows(rows: Problem) -> Estimates:
        if dtype == np.float64 or traced.untraced or problem.data is not data:
            return estimate(BatchExecutor(rows), options, search, findings)
        curve = parameters.substituted(traced.trace(dtype), len(traced.names), traced.shapes, dtype)
        return estimate(Float32Executor(rows, curve), options, search, findings)

    if shared:
        found, rank = fit_globally(problem.rows(slice(None)), shared, options)
    else:
        found = solve_slices(problem, solve_rows)
    found.discard_failures()
    result = FitResult(traced, parameters, found, record, findings, shared, rank)
    if found.converged.any() and (problem.curve.needs_check or not record.in_memory):
        witness = data.rows(slice(result._strongest, result._strongest + 1))
        result._witness = witness = witness.map(lambda c: c._replace(values=np.array(c.values)))
        if problem.curve.needs_check:
            _require_faithful(result, [source.filled()[0] for source in witness.x])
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


def _raise_failure(result: FitResult, problem: Problem) -> NoReturn:
    if result.status == Status.NOT_FINITE:
        _raise_for_bad_start(result, problem, problem.data.points())
    # The errors of a point that is not stationary mean nothing.
    errors = result._estimates.unit_stderr
    errors[np.isfinite(errors) | (result.status != Status.PLATEAU)] = np.nan
    error = FitError(result)
    if result.status == Status.STALLED and (edge := _edge_reached(result, problem)) is not None:
        error.add_note(
            f"The curve has reached {edge:g}, which {result.loss} noise does not let it cross: "
            "bound or fix the parameters that take it there."
        )
    raise error


def _edge_reached(result: FitResult, problem: Problem) -> float | None:
    """An end of the noise model's support at which the curve lies, at some point."""
    curve = problem.curve.evaluate(result._values, problem.data.inputs())
    near = 1e-6 * np.fmax.reduce(abs(curve), None)
    return next(
        (end for end in problem.data.noise.support if (abs(curve - end) < near).any()), None
    )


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
