"""`fit` and `fit_batch`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfit.fitting.model import Model, as_written
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.problem import pose
from jaxfit.fitting.results.result import FitResult
from jaxfit.fitting.run import solved, vouched
from jaxfit.fitting.strategy.steps import SearchMode
from jaxfit.solvers import LevenbergMarquardt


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
    return vouched(solved(posed, search, max_steps, devices), posed)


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
    sum of the rows' losses. `FitResult` says what its statistics mean.

    A memory map or an HDF5 data set is read a slice at a time, and data on a GPU stay there.
    With `dtype=float32`, a row that it cannot solve to 0.02 standard errors is redone in float64.
    `devices` is `"cpu"`, `"gpu"`, or some of `jax.devices()`, among which the rows are divided.

    Examples:
        >>> x, rates = np.linspace(0, 4, 20), np.array([[0.5, 1.0], [1.5, 2.0]])
        >>> maps = jf.fit_batch("a*exp(-k*x)", x, 3 * np.exp(-rates[..., None] * x))
        >>> maps.params["k"].round(6).tolist()
        [[0.5, 1.0], [1.5, 2.0]]
    """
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
    return vouched(solved(posed, search, max_steps, devices, shared, dtype), posed)
