"""The numbers of a fit, and its curve."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxfit.criteria import Criteria, fingerprint
from jaxfit.fitting.assembly import assembled, whole_noise
from jaxfit.fitting.checks import LIMITS
from jaxfit.fitting.chunks import take
from jaxfit.fitting.columns import Column, as_rows
from jaxfit.fitting.data.dataset import Dataset, as_input
from jaxfit.fitting.data.outputs import Outputs
from jaxfit.fitting.data.record import FitData, Record
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.model import Curve, Layout, Model, as_model
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.opaque import opaque_curve
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import Problem, TracedModel
from jaxfit.fitting.results.reproduction import leaves_misfit
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.status import Status

_OVERWHELMING = 5  # a score for structure


class FitWarning(RuntimeWarning):
    """Some fits of a batch failed, or an interval is less than was asked for."""


class Errors(NamedTuple):
    """Of all the parameters, with a row for each fit."""

    stderr: np.ndarray  # infinite if undetermined, NaN on a bound, zero if fixed
    correlation: np.ndarray


class Whole(NamedTuple):
    """The joint fit of which a result is one data set."""

    joint: Fitted
    names: dict[str, str]  # what that calls each parameter


@dataclass(frozen=True)
class _Spread:
    """For `Curve.wrapped`: both parts of a complex curve, broadcast to this `shape`."""

    shape: tuple[int, ...]

    def __call__(self, model: Any, values: Any, x: Any) -> Any:
        return jnp.stack([jnp.broadcast_to(part, self.shape) for part in model(values, x)])


@dataclass(repr=False, eq=False)
class Fitted(Criteria):
    """The fields of a `FitResult`, on which its intervals, report and exports are built."""

    _traced: TracedModel
    _parameters: ParameterMap
    _estimates: Estimates  # with one row for each fit, whatever the batch's shape
    _record: Record
    _findings: Findings
    shared: tuple[str, ...] = ()
    _shared_rank: int = 0  # the independent shared parameters, which `rank` leaves out
    _witness: Dataset | None = None  # the row `_strongest`, if the rest may become unreadable
    _whole_dof: int = 0  # of the global fit, if these are only some of its rows
    _whole: Whole | None = None

    def __post_init__(self) -> None:
        self.names, data = self._parameters.all_names, self._record.kept
        self._noise: Noise = whole_noise(data.noise, self._parameters)
        self._batch = data.batch

    @property
    def model(self) -> Model:
        """What was fitted, with any function as it was then."""
        traced = self._traced
        return traced.model if traced.curve is None else traced.model.as_traced(traced.curve)

    @model.setter
    def model(self, model: Any) -> None:
        frame = self._traced.frame
        if frame is not None and type(getattr(model, "_form", None)) is not type(frame):
            models = model if isinstance(model, list | tuple) else [model]
            if len(models) != (count := len(self.datasets) or 1):
                raise ValueError(f"this fit has {count} models: give a list of them, in order")
            model = Model(replace(frame, parts=tuple(as_model(each)._form for each in models)))
        self._traced = self._traced._replace(model=as_model(model), curve=None)

    @property
    def loss(self) -> str:
        """The name of the loss, or of the noise model."""
        return self._noise.name

    @property
    def fixed(self) -> tuple[str, ...]:
        """The parameters that were held at given values."""
        names, free = self._parameters.names, self._parameters.free
        return tuple(name for i, name in enumerate(names) if i not in free)

    @property
    def tied(self) -> dict[str, str]:
        """The formula of each tied parameter."""
        return dict(self._parameters.ties.formulas) if self._parameters.ties else {}

    @property
    def datasets(self) -> tuple[str, ...]:
        """The names of the data sets of a joint fit."""
        return tuple(member.name for member in self._record.kept.members)

    @property
    def priors(self) -> dict[str, tuple[Any, Any]]:
        """The value and standard error of each parameter that was known from elsewhere."""
        priors = (self._parameters.priors or {}).items()
        return {
            n: tuple(a[0].tolist() if len(a) == 1 else map(self._shaped, a.T)) for n, a in priors
        }

    @cached_property
    def params(self) -> dict[str, Any]:
        """The estimates by name."""
        return self._by_name(self._all_values)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors by name: infinite if undetermined, NaN on a bound, zero if fixed."""
        return self._by_name(self._stderr)

    @cached_property
    def covariance(self) -> np.ndarray:
        """Shape (..., p, p), in the order of `names`. Its diagonal is `stderr` squared."""
        stderr, correlation = self._errors
        with np.errstate(all="ignore"):
            scaled = correlation * stderr[..., None] * stderr[..., None, :]
            np.einsum("...ii->...i", scaled)[:] = stderr**2
        if len(self._parameters.free) < len(self.names):
            scaled[(stderr == 0)[..., None] | (stderr == 0)[..., None, :]] = 0
        return scaled.reshape(self._batch + scaled.shape[1:])

    @cached_property
    def at_bound(self) -> dict[str, Any]:
        """Whether each parameter ended on a bound."""
        return self._by_name(np.isnan(self._unit_stderr) & self._estimates.converged[:, None])

    @cached_property
    def undetermined(self) -> dict[str, Any]:
        """Whether the data leave each parameter free to take other values."""
        return self._by_name(np.isinf(self._unit_stderr))

    @cached_property
    def checks(self) -> dict[str, Any]:
        """Whether the residuals contradict each assumption of the fit. The report says more.

        `"structure"` is a pattern that the model does not describe. `"uneven"` is noise whose size
        changes along the curve. `"scatter"` is more or less noise than `sigma` or counts imply.
        """
        found, noise = self._estimates, self._noise
        scores = {
            "structure": found.structure,
            # What the model has missed would pass for uneven noise, and counts state their own.
            "uneven": np.where(
                noise.takes_weights & (found.structure < _OVERWHELMING), found.uneven, 0
            ),
            "scatter": np.where(noise.known_scale, abs(found.scatter), 0),
        }
        return {k: self._shaped(found.converged & (a > LIMITS[k])) for k, a in scores.items()}

    @cached_property
    def status(self) -> Any:
        """A `Status`, or for a batch an array of their integers."""
        codes = self._estimates.status
        return codes.astype(np.int8).reshape(self._batch) if self._batch else Status(int(codes[0]))

    @cached_property
    def success(self) -> Any:
        """Whether the estimates are a stationary point."""
        return self.status == Status.CONVERGED

    @property
    def steps(self) -> Any:
        """Trial steps, over all attempts."""
        return self._count(self._estimates.steps)

    @property
    def points(self) -> Any:
        """The number of points that were fitted."""
        return self._count(self._pooled(self._estimates.points))

    @property
    def dof(self) -> Any:
        """Points, less the independent parameters that are neither fixed nor on a bound."""
        spare = self._pooled(self._estimates.points - self._estimates.rank)
        return self._count(spare - self._shared_rank)

    @property
    def rss(self) -> Any:
        """Σr², the weighted residual sum of squares: χ² with `sigma`, or the deviance of counts."""
        with np.errstate(over="ignore"):
            squares = self._pooled(self._estimates.norm**2)
        return self._shaped(squares if self._noise.misfit_name else squares * np.nan)

    @property
    def row_rss(self) -> Any:
        """Each row's part of the `rss` of a global fit. For any other fit it is `rss`."""
        with np.errstate(over="ignore"):
            return self._shaped(self._estimates.norm**2)

    @property
    def log_likelihood(self) -> Any:
        """At the estimates, with its constants. NaN for a loss that is no likelihood."""
        found, noise = self._estimates, self._noise
        n, norm = self._pooled(found.points), self._pooled(found.norm, np.hypot)
        with np.errstate(all="ignore"):
            misfit = norm**2 if noise.known_scale else n * (2 * np.log(norm) - np.log(n) + 1)
        value = self._pooled(found.constant) - misfit / 2
        return self._shaped(value if noise.is_likelihood else value * np.nan)

    @property
    def estimated(self) -> Any:
        """The k of `aic` and `bic`: independent parameters, and what was estimated of the noise."""
        names, free = self._parameters.names, self._parameters.free
        held = np.isnan(self._estimates.unit_stderr) & self._movable
        common = np.isin([names[i] for i in free], self.shared)
        own = self._pooled(self._estimates.rank + held[:, ~common].sum(1))
        once = self._shared_rank + self._pooled(held[:, common].sum(1), np.maximum)
        return self._count(
            own + once + self._noise.estimated_count + (not self._errors_are_absolute)
        )

    @property
    def data(self) -> FitData:
        """What was fitted: `x`, `y`, `sigma`, `weights`, and which points were `used`."""
        return self._record.arguments()

    @property
    def fingerprint(self) -> Any:
        """A hash of the fitted values of y, by which results on other data are told apart."""
        data = self._record.dataset()
        shape = (*self._batch, -1)
        values, used = data.noise.observations(data.x, data.y.values, data.used())
        if self.shared:
            shape, used = (-1,), used & np.expand_dims(self.success, -1)
        return fingerprint(values.reshape(shape), used.reshape(shape))

    def predict(self, x: Any) -> np.ndarray:
        """The model at `x`, given as for the fit. A batch's leading axes come first."""
        return self._evaluate(x, None)

    def components(self, x: Any) -> dict[str, np.ndarray]:
        """The curve of each model that was added to make this one, by name, as from `predict`."""
        return {name: self._evaluate(x, part) for name, part in self.model.components.items()}

    # The rest serves the other files of this package. Its arrays have one row for each fit.

    @cached_property
    def _values(self) -> np.ndarray:
        """The independent parameters."""
        parameters, x = self._parameters, self._estimates.x
        if len(parameters.free) == len(parameters.names):
            return x
        return self._blanked(parameters.with_free(parameters.start, x))

    @cached_property
    def _all_values(self) -> np.ndarray:
        values = self._parameters.expand(self._values)
        return self._blanked(values) if self._parameters.ties else values

    @property
    def _errors_are_absolute(self) -> bool:
        return self._noise.known_scale and self._noise.is_likelihood

    @property
    def _error_scale(self) -> np.ndarray:
        """What turns the errors for unit noise into standard errors."""
        noise = self._estimates.noise
        return np.ones_like(noise) if self._errors_are_absolute else noise

    @property
    def _noise_level(self) -> np.ndarray:
        """The standard deviation of a weighted residual, outliers apart."""
        noise = self._estimates.noise
        return np.ones_like(noise) if self._noise.known_scale else noise

    @property
    def _movable(self) -> np.ndarray:
        """Which free parameters are not fixed in effect, by equal bounds."""
        low, high = self._parameters.limits(np.arange(len(self._estimates)))
        return (low < high)[:, self._parameters.free]

    @property
    def _places(self) -> list[int]:
        """The position of each independent parameter among `names`."""
        return [*map(self.names.index, self._parameters.names)]

    @property
    def _slopes(self) -> np.ndarray:
        """The derivatives of all parameters by the free ones: shape (fits, free, all)."""
        free, count = list(self._parameters.free), len(self._estimates)
        if self._parameters.ties:
            return self._parameters.expansion().linearise(self._values, [])[1][:, free]
        return np.broadcast_to(np.eye(len(self.names))[free], (count, len(free), len(self.names)))

    @property
    def _unit_stderr(self) -> np.ndarray:
        if len(self._parameters.free) == len(self.names):
            return self._estimates.unit_stderr
        return self._unit_errors.stderr

    @property
    def _stderr(self) -> np.ndarray:
        unit = self._unit_stderr
        if self._errors_are_absolute:
            return unit
        with np.errstate(invalid="ignore"):
            return np.where(unit == 0, unit, unit * self._estimates.noise[:, None])

    @property
    def _errors(self) -> Errors:
        if len(self._parameters.free) == len(self.names):
            return Errors(self._stderr, self._estimates.correlation)
        return Errors(self._stderr, self._unit_errors.correlation)

    @cached_property
    def _unit_errors(self) -> Errors:
        """The errors of the free parameters, carried to all by the derivatives of the map."""
        found, slopes = self._estimates, self._slopes
        unit, reached = found.unit_stderr[..., None], slopes != 0
        with np.errstate(all="ignore"):
            terms = np.where(reached & np.isfinite(unit), slopes * unit, 0)
            largest = abs(terms).max(1, keepdims=True)
            terms /= np.where(largest > 0, largest, 1)
            products = terms.mT @ np.nan_to_num(found.correlation) @ terms
            lengths = np.sqrt(np.einsum("fii->fi", products).clip(0))
            stderr = np.where((reached & np.isinf(unit)).any(1), np.inf, largest[:, 0] * lengths)
            stderr[reached.any(1) & (~reached | np.isnan(unit)).all(1)] = np.nan
            lengths[~np.isfinite(stderr)] = np.nan
            return Errors(self._blanked(stderr), products / lengths[:, None] / lengths[..., None])

    def _evaluate(self, x: Any, part: Model | None) -> np.ndarray:
        curve, inputs = self._curve_at(x, part)
        return self._as_outputs(curve.evaluate(self._values, inputs), curve)

    def _as_outputs(self, rows: np.ndarray, curve: Curve) -> np.ndarray:
        """A value for each fit and each point of `curve`, as the model would give them."""
        rows = Outputs(curve.shape[curve.complex :], curve.complex).restored(rows)
        return rows.reshape(self._batch + rows.shape[1:])

    def _curve_at(self, x: Any, part: Model | None = None) -> tuple[Curve, list[Any]]:
        """The fitted model or a `part` of it, and the variables as its `evaluate` takes them."""
        if self.datasets:
            raise ValueError(f"each data set has its own curve: use result[{self.datasets[0]!r}]")
        (model, names, *_), dimensions = self._traced, self._traced.dimensions
        layout, columns = variables(
            model, dimensions.new_points(x) if dimensions else x, self.names
        )
        if model.names(layout, names) != names:
            raise ValueError("x must have the same variables as in the fit")
        return self._curve_for(layout, columns, part)

    def _curve_for(
        self, layout: Layout, columns: Any, part: Model | None = None
    ) -> tuple[Curve, list[Any]]:
        if self._batch:
            columns = [as_rows(source, self._batch) for source in columns]
        inputs, traced = [as_input(c, bool(self._batch)) for c in columns], self._traced
        shapes = tuple([source.values.shape[bool(self._batch) :] for source in columns])
        curve, fitted_form = traced.curve, (layout, shapes) == (traced.layout, traced.shapes)
        if curve is None or part or traced.untraced or not fitted_form:
            curve = self._curve_of(self._unchanged_model(), layout, columns)
        shape = curve.shape[curve.complex :] or np.broadcast_shapes(*shapes)
        if part is not None:  # even a constant part has a value at each point
            curve = self._curve_of(part, layout, columns)
        curve = self._parameters.substituted(curve, len(traced.names), shapes)
        if curve.complex and curve.shape[1:] != shape:
            curve = curve.wrapped(_Spread(shape), len(self._parameters.names), shapes)
        return curve._replace(shape=(2,) * curve.complex + shape), inputs

    def _curve_of(self, model: Model, layout: Layout, columns: Any) -> Curve:
        """`model` as it is now: traced, or called as in the fit. A batch's `columns` are rows."""
        traced, row = self._traced, [self._strongest]
        if self._batch:
            columns = [Column(c.name, take(c.filled(), row)[0]) for c in columns]
        if not traced.untraced:
            return model.curve(traced.names, layout, tuple([c.values.shape for c in columns]))
        answer = self._parameters._replace(
            start=np.nan_to_num(self._values[row], nan=1), missing=()
        )
        return opaque_curve(model, traced.names, layout, columns, (), answer)

    def _unchanged_model(self) -> Model:
        """The model, unless it has a function that is no longer the one that was fitted."""
        traced = self._traced
        if traced.untraced:  # a frozen copy may differ from the user's own, or fail
            with contextlib.suppress(Exception):
                if self._is_reproduced_by(self.model):
                    return self.model
        model = traced.model if traced.untraced else self.model
        if model.has_functions and not self._is_reproduced_by(model):
            raise ValueError(
                "the model, or something that it reads, has changed since the fit: fit again, or "
                "set result.model to the function as it was"
            )
        return model

    def _is_reproduced_by(self, model: Model) -> bool:
        """Whether `model` has the trace that was fitted, or else leaves the same misfit."""
        traced, found, row = self._traced, self._estimates, self._strongest
        kept = None if traced.untraced else traced.curve
        if (kept and kept.equals(traced._replace(model=model).trace())) or not found.converged[row]:
            return True
        if not (self._witness or self._record.kept.y):
            return True  # a released pickle without its data has nothing to be compared with
        data = self._witness or self._record.dataset()
        data = data.rows(slice(row, row + 1)) if self._batch and not self._witness else data
        shapes = tuple(source.values.shape[bool(self._batch) :] for source in data.x)
        now = self._curve_of(model, data.layout, data.x)
        parameters = self._parameters.rows([row])
        curve = parameters.substituted(now, len(traced.names), shapes)
        problem = Problem(*assembled(curve, data, parameters), parameters)
        same = leaves_misfit(problem, found[[row]], self._values[[row]])
        if same and traced.curve is None:
            self._traced = traced._replace(layout=data.layout, shapes=shapes, curve=now)
        return same

    @cached_property
    def _strongest(self) -> int:
        """The fit with the most signal, in which a change of the model would show best."""
        return int(np.argmax(np.where(self._estimates.converged, self._estimates.rounding, -1)))

    def _pooled(self, each: np.ndarray, join: np.ufunc = np.add) -> Any:
        """The rows' values, which for a global fit are joined over those that succeeded."""
        if not self.shared:
            return each
        success = self._estimates.converged
        return join.reduce(each[success]) if success.any() else np.float64(np.nan)

    def _blanked(self, values: np.ndarray) -> np.ndarray:
        """NaN for the failed fits of a batch. A lone failure keeps its last state."""
        if self._batch:
            values[~self._estimates.converged] = np.nan
        return values

    def _by_name(self, values: np.ndarray) -> dict[str, Any]:
        each = (
            values.T.copy().reshape(len(self.names), *self._batch)
            if self._batch
            else values[0].tolist()
        )
        return dict(zip(self.names, each, strict=True))

    def _shaped(self, value: Any, shape: tuple[int, ...] = ()) -> Any:
        """An array in the batch's shape, or a number for one fit or one pooled value."""
        if not np.ndim(value):
            return value
        return value.reshape(self._batch + shape) if self._batch + shape else value.item()

    def _count(self, value: Any) -> Any:
        return self._shaped(np.where(np.isnan(value), 0, value).astype(int)[()])
