"""What a fit returns or raises."""

from typing import Any

from jaxfit.fitting.results import export, intervals, pickling, report, sandwich
from jaxfit.fitting.results.derived import derived
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample


class FitResult(Fitted):
    """The estimates of `fit`, or of `fit_batch` with the batch's leading axes on every field.

    With r the weighted residuals, n points and J = ∂r/∂params, the covariance is
    s²(JᵀJ)⁻¹, where s = 1 if `sigma` was given and s² = rss/dof otherwise.

    A global fit is one fit to all the rows that succeeded. So `points`, `dof`, `rss`, the
    likelihood and the criteria are single numbers, and `covariance` holds each row's block of
    the joint covariance, with one s for all.

    Attributes:
        names: All parameters, in the order of `covariance`.
        shared: Those that the rows of a global fit have in common.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> round(result.params["a"], 3), round(result.stderr["a"], 3), result.dof
        (1.96, 0.057, 2)
    """

    confidence_intervals = intervals.confidence_intervals
    band = intervals.band
    derived = derived
    sandwich_stderr = sandwich.sandwich_stderr
    to_dict = export.to_dict
    to_frame = export.to_frame
    __repr__ = report.as_text
    _repr_html_ = report.as_html
    __reduce__ = pickling.reduced

    @property
    def noise_parameters(self) -> dict[str, Any]:
        """What was estimated of the noise model, such as `rho` or `power`, by name."""
        if not self._noise.is_tuned:
            return {}
        known = self._findings.tuning
        tuning: Any = Sample(self).tuning if known is None else known
        found = self._noise.estimates(tuning)
        return {name: self._shaped(values) for name, values in found.items()}

    def plot(self, *args: Any, **options: Any) -> Any:
        """The fit and its residuals, or a batch's parameter maps. See `jaxfit.plots.result`."""
        from jaxfit import plots  # matplotlib is slow to import

        return plots.result(self, *args, **options)

    def _sample(self) -> Sample:
        """The data and the fitted curve, as plots draw them."""
        return Sample(self)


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
