"""What a fit returns."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxfit.criteria import Criteria, fingerprint
from jaxfit.fitting import export, intervals
from jaxfit.fitting.curves import curve_at, evaluate
from jaxfit.fitting.kernel import NOISE, NORM, RANK, STATUS, STEPS, Vectors
from jaxfit.fitting.model import Model
from jaxfit.fitting.parameters import Parameters
from jaxfit.fitting.record import FitData, Record
from jaxfit.fitting.refit import table
from jaxfit.fitting.report import report
from jaxfit.status import Status


@dataclass(repr=False, eq=False)
class FitResult(Criteria):
    """The estimates of `fit`, or of `fit_batch` with the batch's leading axes on every field.

    With r the weighted residuals, n points and J = ∂r/∂params, the covariance is
    s²(JᵀJ)⁻¹, where s = 1 if `sigma` was given and s² = rss/dof otherwise.

    A global fit is one fit to all the rows that succeeded. So `points`, `dof`, `rss`, the
    likelihood and the criteria are single numbers, and `covariance` holds each row's block of
    the joint covariance, with one s for all.

    Attributes:
        model: What was fitted.
        loss: The name of the loss.
        names: All parameters, in the order of `covariance`.
        shared: Those that the rows of a global fit have in common.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> round(result.params["a"], 3), round(result.stderr["a"], 3), result.dof
        (1.96, 0.057, 2)
    """

    model: Model
    loss: str
    _parameters: Parameters
    _summary: np.ndarray
    _points: Any
    _constant: Any  # the part of the log-likelihood that no parameter changes
    _sigma_given: bool
    _record: Record
    shared: tuple[str, ...] = ()
    _shared_rank: int = 0

    def __post_init__(self) -> None:
        self.names = self._parameters.names
        self._noise_known = self.loss == "poisson" or (self.loss == "l2" and self._sigma_given)
        self._batch = self._summary.shape[:-1]
        self._vectors = Vectors.of(self._summary, len(self._parameters.free))

    @property
    def fixed(self) -> tuple[str, ...]:
        """The parameters that were not fitted."""
        return tuple(name for i, name in enumerate(self.names) if i not in self._parameters.free)

    @cached_property
    def params(self) -> dict[str, Any]:
        """The estimates by name."""
        return self._by_name(self._with_fixed(self._vectors.x, self._parameters.start))

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors by name: infinite if undetermined, NaN on a bound, zero if fixed."""
        return self._by_name(self._with_fixed(self._stderr, 0.0))

    @cached_property
    def covariance(self) -> np.ndarray:
        """Shape (..., p, p), in the order of `names`. Its diagonal is `stderr` squared."""
        stderr, free = self._stderr, self._parameters.free
        with np.errstate(all="ignore"):
            scaled = self._vectors.correlation * stderr[..., None] * stderr[..., None, :]
            np.einsum("...ii->...i", scaled)[:] = stderr**2
        if len(free) == len(self.names):
            return scaled
        full = np.zeros((*self._batch, len(self.names), len(self.names)))
        full[..., np.array(free)[:, None], free] = scaled
        return full

    @cached_property
    def at_bound(self) -> dict[str, Any]:
        """Whether each parameter ended on a bound."""
        held = np.isnan(self._vectors.unit_stderr) & np.asarray(self.success)[..., None]
        return self._by_name(self._with_fixed(held, False))

    @cached_property
    def undetermined(self) -> dict[str, Any]:
        """Whether the data leave each parameter free to take other values."""
        return self._by_name(self._with_fixed(np.isinf(self._vectors.unit_stderr), False))

    @cached_property
    def status(self) -> Any:
        """A `Status`, or for a batch an array of their integers."""
        codes = self._summary[..., STATUS]
        return codes.astype(np.int8) if self._batch else Status(int(codes))

    @cached_property
    def success(self) -> Any:
        """Whether the estimates are a stationary point."""
        return self.status == Status.CONVERGED

    @property
    def steps(self) -> Any:
        """Trial steps, over all attempts."""
        return self._count(self._summary[..., STEPS])

    @property
    def points(self) -> Any:
        """The number of points that were fitted."""
        return self._count(self._pooled(self._points))

    @property
    def dof(self) -> Any:
        """Points, less the independent parameters that are neither fixed nor on a bound."""
        return self._count(
            self._pooled(self._points - self._summary[..., RANK]) - self._shared_rank
        )

    @property
    def rss(self) -> Any:
        """Σr², the weighted residual sum of squares: χ² with `sigma`, or the Poisson deviance."""
        return self._plain(self._pooled(self.row_rss))

    @property
    def row_rss(self) -> Any:
        """Each row's part of the `rss` of a global fit. For any other fit it is `rss`."""
        with np.errstate(over="ignore"):
            return self._plain(self._summary[..., NORM] ** 2)

    @property
    def log_likelihood(self) -> Any:
        """At the estimates, with its constants. NaN for a loss that is no likelihood."""
        n, constant = self._pooled(self._points), self._pooled(self._constant)
        with np.errstate(all="ignore"):
            log_variance = 2 * np.log(self._pooled(self._summary[..., NORM], np.hypot)) - np.log(n)
            misfit = self.rss if self._noise_known else n * (log_variance + 1)
        return self._plain(
            constant - misfit / 2 if self.loss in ("l2", "poisson") else misfit * np.nan
        )

    @property
    def estimated(self) -> Any:
        """The k of `aic` and `bic`: independent parameters, and the noise level if estimated."""
        held, free = np.isnan(self._vectors.unit_stderr), self._parameters.free
        if (bounds := self._parameters.bounds) is not None:  # equal bounds fix a parameter
            pinned = (bounds[:, 0] == bounds[:, 1])[:, free]
            held = held & ~pinned.reshape(held.shape if len(pinned) > 1 else -1)
        common = np.isin([self.names[i] for i in free], self.shared)
        own = self._pooled(self._summary[..., RANK] + held[..., ~common].sum(-1))
        once = self._shared_rank + self._pooled(held[..., common].sum(-1), np.maximum)
        return self._count(own + once + (not self._noise_known))

    @property
    def data(self) -> FitData:
        """What was fitted: `x`, `y`, `sigma`, `weights`, and which points were `used`."""
        return self._record.data()

    @property
    def fingerprint(self) -> Any:
        """A hash of the fitted values of y, by which results on other data are told apart."""
        data = self.data
        shape, used = (*self._batch, -1), data.used
        if self.shared:
            shape, used = (-1,), used & self.success[..., None]
        return fingerprint(np.ma.getdata(data.y).reshape(shape), used.reshape(shape))

    def predict(self, x: Any) -> np.ndarray:
        """The model at `x`, given as for the fit. A batch's leading axes come first."""
        return self._evaluate(self.model, x)

    def components(self, x: Any) -> dict[str, np.ndarray]:
        """The curve of each model that was added to make this one, by name, as from `predict`."""
        return {name: self._evaluate(part, x) for name, part in self.model.components.items()}

    def _evaluate(self, part: Model, x: Any) -> np.ndarray:
        curve, inputs = curve_at(self, x, part)
        return evaluate(curve, table(self.params), inputs, False).reshape(self._batch + curve.shape)

    confidence_intervals = intervals.confidence_intervals
    band = intervals.band
    derived = intervals.derived
    to_dict = export.to_dict
    to_frame = export.to_frame
    _repr_html_ = export.to_html
    __reduce__ = export.reduced

    def plot(self, *args: Any, **options: Any) -> Any:
        """The fit and its residuals, or a batch's parameter maps. See `jaxfit.plots.result`."""
        from jaxfit import plots

        return plots.result(self, *args, **options)

    def __repr__(self) -> str:
        return report(self)

    @property
    def _stderr(self) -> np.ndarray:
        unit = self._vectors.unit_stderr
        return unit if self._noise_known else unit * self._summary[..., NOISE : NOISE + 1]

    def _pooled(self, each: Any, join: np.ufunc = np.add) -> Any:
        """The rows' values, which for a global fit are joined over those that succeeded."""
        if not self.shared:
            return each
        return join.reduce(each[self.success]) if self.success.any() else np.float64(np.nan)

    def _with_fixed(self, values: np.ndarray, others: Any) -> np.ndarray:
        """Widen the last axis from the free parameters to all."""
        if values.shape[-1] == len(self.names):
            return values
        full = np.empty((math.prod(self._batch), len(self.names)), values.dtype)
        full[:] = others
        full = full.reshape(*self._batch, len(self.names))
        full[..., self._parameters.free] = values
        if self._batch and values.dtype != bool:
            full[~self.success] = np.nan
        return full

    def _by_name(self, values: np.ndarray) -> dict[str, Any]:
        each = np.moveaxis(values, -1, 0).copy() if self._batch else values.tolist()
        return dict(zip(self.names, each, strict=True))

    def _plain(self, value: Any) -> Any:
        return np.asarray(value)[()] if self._batch else np.asarray(value).item()

    def _count(self, value: Any) -> Any:
        return self._plain(np.where(np.isnan(value), 0, value).astype(int))


class FitError(RuntimeError):
    """A fit did not converge. `result` holds its last state, which is no answer."""

    def __init__(self, result: FitResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        status, values = self.result.status, self.result.params.items()
        where = ", ".join(f"{name} = {value:.6g}" for name, value in values)
        idle = ", ".join(name for name, flag in self.result.undetermined.items() if flag)
        return (
            f"the fit did not converge ({status.name}): {status.advice}. "
            f"{idle and f'Undetermined there: {idle}. '}It stopped at {where}"
        )


class FitWarning(RuntimeWarning):
    """Some fits of a batch failed."""
