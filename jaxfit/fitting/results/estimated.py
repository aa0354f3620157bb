"""The numbers of a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxfit.criteria import Criteria, fingerprint
from jaxfit.fitting.assembly import whole_noise
from jaxfit.fitting.checks import LIMITS
from jaxfit.fitting.chunks import by_column
from jaxfit.fitting.data.dataset import Dataset
from jaxfit.fitting.data.record import FitData, Record
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import TracedModel
from jaxfit.fitting.strategy.findings import Findings
from jaxfit.status import Status

_OVERWHELMING = 5  # a score for structure


@np.errstate(invalid="ignore")
def _scale(out: np.ndarray, unit_stderr: np.ndarray, noise: np.ndarray) -> None:
    np.multiply(unit_stderr, noise, out)
    out[unit_stderr == 0] = 0


class Errors(NamedTuple):
    """Of all the parameters, with a row for each fit."""

    stderr: np.ndarray  # infinite if undetermined, NaN on a bound, zero if fixed
    correlation: np.ndarray


class Whole(NamedTuple):
    """The joint fit of which a result is one data set."""

    joint: Any
    names: dict[str, str]  # what that calls each parameter


@dataclass(repr=False, eq=False)
class Estimated(Criteria):
    """The fields of a `FitResult` that need no call of its model."""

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
        are_all_free = len(self._parameters.free) == len(self.names)
        return self._by_name(self._estimates.x if are_all_free else self._all_values)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors by name: infinite if undetermined, NaN on a bound, zero if fixed."""
        if not (self._batch or self._errors_are_absolute):  # Python's numbers are far quicker
            noise, units = self._estimates.noise.item(), self._unit_stderr[0].tolist()
            return {n: unit and unit * noise for n, unit in zip(self.names, units, strict=True)}
        return self._by_name(self._stderr, is_new=not self._errors_are_absolute)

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
        return by_column(
            _scale, np.empty(unit.shape, float, "F"), unit, self._estimates.noise[:, None]
        )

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

    @cached_property
    def _strongest(self) -> int:
        """The fit with the most signal, in which a change of the model would show best."""
        found = self._estimates
        return int(np.where(found.converged, found.rounding, -1).argmax()) if self._batch else 0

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

    def _by_name(self, values: np.ndarray, is_new: bool = False) -> dict[str, Any]:
        """The columns, which are copied unless nothing else holds them."""
        if not self._batch:
            return dict(zip(self.names, values[0].tolist(), strict=True))
        if not is_new:
            values = by_column(np.copyto, np.empty(values.shape, values.dtype, "F"), values)
        each = values.T.reshape(len(self.names), *self._batch)
        return dict(zip(self.names, each, strict=True))

    def _shaped(self, value: Any, shape: tuple[int, ...] = ()) -> Any:
        """An array in the batch's shape, or a number for one fit or one pooled value."""
        if not np.ndim(value):
            return value
        return value.reshape(self._batch + shape) if self._batch + shape else value.item()

    def _count(self, value: Any) -> Any:
        return self._shaped(np.where(np.isnan(value), 0, value).astype(int)[()])
