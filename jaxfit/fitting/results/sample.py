"""A result's model and data as rows of numbers, and further fits of them as a batch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.assembly import assembled
from jaxfit.fitting.chunks import PerFit, at_rows, take, with_fit_axis
from jaxfit.fitting.columns import Column
from jaxfit.fitting.data.dataset import Dataset, ignore_fault
from jaxfit.fitting.data.outputs import Outputs
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.noise import IN_ORDER, LEAST_SQUARES
from jaxfit.fitting.noise.stacked import Stacked
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.search.anatomy import Anatomy
from jaxfit.fitting.strategy.absence import absent_parameters
from jaxfit.fitting.strategy.breaks import Scan, scan
from jaxfit.fitting.strategy.local import Local
from jaxfit.fitting.strategy.sampling import fit_from
from jaxfit.fitting.strategy.switches import breaks_of, directions, find_breaks_by_calls
from jaxfit.fitting.ties import Ties

# A function of the parameters is held by a residual in units of this part of its error. It then
# misses its value by about the square of that, and the normal equations keep ten digits.
_STIFFNESS = 1e-3


class Sample:
    """A result's data, read again.

    Attributes:
        curve, x: The model, and the variables as its `evaluate` takes them.
        y, fitted: The response and the curve, of shape (fits, points), and zero where not used.
        sd: The relative noise of each point: σ, or 1/√w, or one.
        used: Which points were fitted.
        additive: Whether the size of the noise is the same whatever the curve.

    The points are as they were solved: a complex y has its real parts and then its imaginary ones,
    and any priors come last. `as_given` undoes that.
    """

    def __init__(self, result: Fitted) -> None:
        self.result, self.noise, data = result, result._noise, result._record.dataset()
        curve, _ = result._curve_for(data.layout, data.x)
        self.outputs = data.outputs or Outputs(data.y.values.shape[len(data.batch) :], False)
        curve, data = assembled(curve, data._replace(omit_nan=True), result._parameters)
        self.x, shape = (data.rows() if data.batch else data).inputs(), data.y.values.shape
        self.curve = curve._replace(shape=shape[len(data.batch) :])
        self.weighted = bool(data.weighting)
        _, y, sqrt_weights = data._replace(omit_nan=True).points(ignore_fault)
        rows = math.prod(data.batch), math.prod(self.curve.shape)
        sqrt_weights = np.broadcast_to(1.0 if sqrt_weights is None else sqrt_weights, shape)
        self.used = (sqrt_weights := sqrt_weights.reshape(rows)) > 0
        self.sd = 1 / np.where(self.used, sqrt_weights, 1)
        fitted = self.curve.evaluate(result._values, self.x)
        self.y, self.fitted = np.where(self.used, [y.reshape(rows), fitted], 0)
        self.additive = not np.ndim(self.noise.variance(self.fitted[:1]))

    def as_given(self, rows: np.ndarray) -> np.ndarray:
        """An array of shape (fits, points), in the form of y after an axis of fits."""
        return self.outputs.restored(rows[:, : rows.shape[1] - self.noise.unmeasured])

    @functools.cached_property
    def tuning(self) -> np.ndarray | None:
        """What the noise model found for each fit, if it has anything to find."""
        result, noise = self.result, self.noise
        if result._findings.tuning is None and isinstance(noise, Stacked) and noise.is_tuned:
            rows = np.flatnonzero(result._estimates.converged)
            tuning = np.full((len(self.y), noise.tuning_size), np.nan)
            if rows.size:
                executor = self._own_data(rows)
                local = Local(executor, executor.problem.parameters, SolveOptions(noise))
                values, rank = result._values[rows], result._estimates.rank[rows]
                tuning[rows] = noise.tuning_at(local, np.arange(len(rows)), values, rank)
            result._findings.tuning = tuning
        return result._findings.tuning

    @functools.cached_property
    def norms(self) -> np.ndarray:
        """The least norm of each fit at `tuning`, which is only near that of its last round."""
        result, norms = self.result, self.result._estimates.norm.copy()
        if self.tuning is not None and (rows := np.flatnonzero(np.isfinite(norms))).size:
            options = SolveOptions(self.noise, max_steps=0, tuning=self.tuning[rows])
            norms[rows] = (
                self._own_data(rows).run(options, np.arange(len(rows)), result._values[rows]).norm
            )
        return norms

    @functools.cached_property
    def breaks(self) -> list[int]:
        """The independent parameters at which the curve jumps."""
        first = np.array([self.result._strongest])
        problem, values = self._own_data(first).problem, self.result._values[first]
        find_breaks_by_calls(problem, values[0])
        return breaks_of(problem, values)

    @functools.cached_property
    def absent(self) -> np.ndarray:
        """For each fit, the independent parameters of the parts that were left out."""
        result = self.result
        if not np.isinf(result._estimates.unit_stderr).any():
            return np.zeros(result._values.shape, bool)
        anatomy = Anatomy.of(self._own_data(np.array([result._strongest])).problem)
        return absent_parameters(anatomy, result._estimates)

    @property
    def pinned(self) -> np.ndarray:
        """For each fit, the independent parameters that no slope can move."""
        return self.absent | np.isin(np.arange(self.absent.shape[1]), self.breaks)

    def scans(self, owners: np.ndarray) -> list[Scan]:
        """The fits of `owners` with their breaks in each gap between points."""
        options, executor = _near(self.noise, 1e-3, self.absent[owners]), self._own_data(owners)
        rows, values = np.arange(len(owners)), self.result._values[owners]
        moves = directions(executor.problem, rows, values)
        return [scan(executor, options, rows, values, direction) for direction in moves]

    def break_errors(self) -> np.ndarray:
        """What each parameter's error owes to the breaks: shape (fits, breaks, all parameters)."""
        stderr, correlation = self.result._errors
        places = np.take(self.result._places, self.breaks).astype(int)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(correlation[:, places] * stderr[:, None], posinf=0, neginf=0)

    def jacobian(self, rows: np.ndarray) -> np.ndarray:
        """The derivatives of the curve over `sd`: shape (fits, free parameters, points)."""
        result = self.result
        slopes = self.curve.linearise(result._values[rows], at_rows(self.x, rows))[1]
        slopes = slopes[:, result._parameters.free] / self.sd[rows, None]
        present = ~self.absent[rows][:, result._parameters.free, None]
        return np.where(self.used[rows, None] & present & np.isfinite(slopes), slopes, 0)

    def redraw(
        self, owners: np.ndarray, x: Any, y: np.ndarray, picks: np.ndarray | None, tolerance: float
    ) -> Estimates:
        """A fit of each row of `x` and `y` in place of its owner's, among the sample's rows.

        `picks` says which point each new measurement is of.
        """
        sd = take(self.sd, owners)
        if picks is not None:
            x, sd = [*x, PerFit(picks)], np.take_along_axis(sd, picks, 1)
        wrapper = _picked if picks is not None else _flat if len(self.curve.shape) != 1 else None
        executor = self._executor(wrapper, x, y, sd, take(self.used, owners), owners)
        options = _near(self.noise, tolerance, self.absent[owners])
        return fit_from(executor, options, np.arange(len(owners)), self.result._values[owners])

    def hold(
        self,
        owners: np.ndarray,
        held: np.ndarray,
        starts: np.ndarray,
        unit_errors: np.ndarray,
        tolerance: float,
        quick: bool,
    ) -> tuple[Estimates, np.ndarray]:
        """A fit for each of `owners` in which the parameter `held` keeps its value in `starts`.

        Returns the estimates and the values reached. Those, like `starts`, are of all parameters.
        `unit_errors` are those of the held ones, for unit noise. A `quick` fit gets one attempt.
        """
        result, noise, rows = self.result, self.noise, np.arange(len(owners))
        parameters, chosen = result._parameters, np.eye(len(result.names))[held]
        x, y, sd, used = (
            at_rows(self.x, owners),
            *(take(a, owners) for a in (self.y, self.sd, self.used)),
        )
        wrapper: Any = _flat if len(self.curve.shape) != 1 else None
        tuning = None if self.tuning is None else self.tuning[owners]
        if (dependent := ~np.isin(held, result._places)).any():  # no bound can hold these
            noise = Stacked.of(noise).with_unmeasured(1)
            if tuning is not None:  # which would otherwise weigh the new point too
                unit_errors = unit_errors * [*noise.each(0, tuning)][-1][-1]
            last = starts[rows, held], np.where(dependent, _STIFFNESS * unit_errors, 1), dependent
            y, sd, used = (
                np.c_[np.broadcast_to(a, (len(rows), a.shape[1])), b]
                for a, b in zip((y, sd, used), last, strict=True)
            )
            assert parameters.ties is not None
            x, wrapper = [*x, PerFit(chosen)], _WithParameter(parameters.ties)
        values = starts[:, result._places]
        options = _near(noise, tolerance, (chosen[:, result._places] > 0) | self.pinned[owners])
        options = options._replace(tuning=tuning)
        executor = self._executor(wrapper, x, y, sd, used, owners)
        if quick:
            found = executor.run(options._replace(max_steps=30), rows, values)
        else:
            found = Local(executor, executor.problem.parameters, options).fit(rows, values)
        return found, parameters.expand(parameters.with_free(values, found.x))

    def _own_data(self, owners: np.ndarray, y: np.ndarray | None = None) -> BatchExecutor:
        """A batch of the fits of `owners`, with any other responses `y` in place of theirs."""
        y = take(self.y, owners) if y is None else y
        sd, used = (take(a, owners) for a in (self.sd, self.used))
        wrapper = _flat if len(self.curve.shape) != 1 else None
        return self._executor(wrapper, at_rows(self.x, owners), y, sd, used, owners)

    def _executor(
        self, wrapper: Any, x: list[Any], y: Any, sd: Any, used: Any, owners: np.ndarray
    ) -> BatchExecutor:
        """A batch of these arrays, whose first axes broadcast over `owners`."""
        parameters, curve = self.result._parameters.rows(owners)._replace(invalid=None), self.curve
        inputs = [
            Column(f"x{i}", with_fit_axis(a), None, type(a) is not PerFit) for i, a in enumerate(x)
        ]
        if wrapper:
            curve = curve.wrapped(
                wrapper, len(parameters.names), [c.values.shape[1:] for c in inputs]
            )
        shape = len(owners), y.shape[1]
        mask = None if used.all() else np.broadcast_to(~used, shape)
        needs_sd = self.weighted or isinstance(wrapper, _WithParameter)
        sigma = Column("sigma", sd, None, len(sd) < len(owners)) if needs_sd else None
        # These are responses already, so no noise model has anything to check or convert.
        measured = Column("y", np.broadcast_to(y, shape), mask)
        noise = LEAST_SQUARES if self.noise.pointwise else IN_ORDER
        data = Dataset(inputs, measured, sigma, noise, batch=shape[:1])
        return BatchExecutor(Problem(curve, data, parameters))


def limits(result: Fitted) -> np.ndarray:
    """The range of every parameter, in the shape (fits, 2, parameters). A constant has no width."""
    parameters, values = result._parameters, result._all_values
    ranges = np.where((result._unit_stderr == 0)[:, None], values[:, None], [[-np.inf], [np.inf]])
    places = np.take(result._places, parameters.free)
    ranges[..., places] = np.stack(parameters.limits(np.arange(len(values))), 1)[
        ..., parameters.free
    ]
    return ranges


def _near(noise: Any, tolerance: float, held: np.ndarray) -> SolveOptions:
    """These fits start close to their answers, so they need little damping."""
    return SolveOptions(noise, tolerance=tolerance, damping=1e-6, held=held if held.any() else None)


def _flat(model: Callable[..., Array], values: Any, x: Any) -> Array:
    return model(values, x).ravel()


def _picked(model: Callable[..., Array], values: Any, x: Any) -> Array:
    *x, picks = x
    return model(values, x).ravel()[picks.astype(np.int32)]


@dataclass(frozen=True)
class _WithParameter:
    """The curve, followed by whichever parameter the last variable marks."""

    ties: Ties

    def __call__(self, model: Callable[..., Array], values: Any, x: Any) -> Array:
        *x, marks = x
        chosen = jnp.where(marks > 0, jnp.stack(self.ties.expand(values)), 0).sum()
        return jnp.append(model(values, x).ravel(), chosen)
