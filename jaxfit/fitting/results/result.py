"""What a fit returns or raises."""

import os
from collections.abc import Sequence
from typing import Any

from jaxfit.fitting.noise import Noise
from jaxfit.fitting.results import (
    export,
    goodness,
    identification,
    indexing,
    intervals,
    inversion,
    pickling,
    report,
    sandwich,
    tables,
)
from jaxfit.fitting.results.derived import derived
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample
from jaxfit.fitting.results.surface import Surface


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
    residuals = property(goodness.residuals)
    r_squared = property(goodness.r_squared)
    correlation = property(goodness.correlation)
    origin = property(goodness.origin)
    invert = inversion.invert
    table = tables.table
    to_xarray = export.to_xarray
    to_dict = export.to_dict
    to_frame = export.to_frame
    __getitem__ = indexing.select
    __len__ = indexing.length
    __repr__ = report.as_text
    _repr_html_ = report.as_html
    __reduce__ = pickling.reduced

    def __bool__(self) -> bool:
        return True  # and not whether it has a length

    @property
    def noise_parameters(self) -> dict[str, Any]:
        """What was estimated of the noise model, such as `rho` or `power`, by name."""
        if not self._noise.is_tuned:
            return {}
        known = self._findings.tuning
        tuning: Any = Sample(self).tuning if known is None else known
        found = self._noise.estimates(tuning)
        return {name: self._shaped(values) for name, values in found.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result and its data to a file that `jaxfit.load` opens. It holds no code.

        The file is written whole or not at all. Data that a batch read from a file or a device
        stay there, and a function is kept only by its name.
        """
        from jaxfit.fitting.results import saving  # a plain fit need not wait for its imports

        saving.save(self, path)

    def plot(self, *args: Any, **options: Any) -> Any:
        """The fit and its residuals, or a batch's maps or `rows`. See `jaxfit.plots.result`."""
        from jaxfit import plots  # matplotlib is slow to import

        return plots.result(self, *args, **options)

    def _sample(self) -> Sample:
        """The data and the fitted curve, as plots draw them."""
        return Sample(self)

    _unidentified = identification.unidentified
    _surface = property(Surface)
    _events = property(goodness.events)


def load(
    path: str | os.PathLike[str], model: Any = None, *, noise: Noise | Sequence[Noise] = ()
) -> FitResult:
    """Open a file from `FitResult.save`. No code is run, so it may come from anyone.

    Args:
        model: Needed only if it has a Python function, and only for the curve, not the numbers.
            For a joint fit it is a list, with the model of each data set.
        noise: The same for a noise model of your own.

    Raises:
        ValueError: If the file is damaged or of a newer format, or these are not what was fitted.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).save(f"{folder}/line.jaxfit")
        ...     jf.load(f"{folder}/line.jaxfit").predict([10]).round(2)
        array([20.66])
    """
    from jaxfit.fitting.results import saving

    return saving.loaded(FitResult, path, model, noise)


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
