"""SciPy's `curve_fit`, as an adapter over `fit`."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit.backend.tracing.program import without_jit
from jaxfit.fitting.api import fit
from jaxfit.fitting.columns import Column, column, raise_fault
from jaxfit.fitting.data.dataset import Dataset, ignore_fault
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.model import Model, as_model
from jaxfit.fitting.model.forms import arranged
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.results.propagation import whiten
from jaxfit.fitting.results.sample import Sample

# Every fit ends at a stationary point, found with exact derivatives on scaled columns.
_ALREADY_MET = "ftol", "xtol", "gtol", "col_deriv"
_UNBOUNDED = -np.inf, np.inf
_SAME_AS_OURS: dict[str, Any] = {"loss": "linear", "x_scale": "jac", "verbose": 0}


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`fit`, with the signature and conventions of `scipy.optimize.curve_fit`.

    Minimises rᵀC⁻¹r, with r = f(xdata, *p) − ydata, and C = diag(σ²) or a 2-D `sigma`. Returns
    `popt` (p,) and `pcov` (p, p) = (JᵀC⁻¹J)⁻¹, times χ²/dof unless `absolute_sigma`. With
    `full_output`, then come a dict of `nfev` and `fvec`, a message and 1.

    A missing `p0` is searched for. Derivatives are exact, so `jac` is not called, and each
    `method` and tolerance gives the same answer. `maxfev` limits the steps of one attempt.

    Raises:
        RuntimeError: A `FitError`, if the fit does not converge.
        ValueError, TypeError: For bad input, or an option that cannot be honoured.

    Examples:
        >>> x = np.linspace(0, 4, 20)
        >>> decay = lambda x, a, k: a * np.exp(-k * x)
        >>> popt, pcov = jf.curve_fit(decay, x, decay(x, 3, 0.5), p0=[1, 1])
        >>> popt.round(6).tolist(), pcov.shape
        ([3.0, 0.5], (2, 2))
    """
    options = _options(method, nan_policy, kwargs)
    function, p0 = without_jit(f), None if p0 is None else np.ravel(p0).tolist()
    model = as_model(function)
    if p0 is not None and len(p0) != len(model.parameters):  # the rest keep their defaults
        model = as_model(lambda x, *p: function(x, *p))
    x, y, sigma = _usable(model, xdata, ydata, sigma, nan_policy == "omit")
    p0 = p0 or [None] * len(model.names(tuple(x) if isinstance(x, dict) else None, None))

    if sigma.shape == (y.size, y.size) and y.ndim == 1:
        inverse, zeros = _whitening(sigma), np.zeros(y.size)
        model = as_model(lambda x, *p: inverse @ (function(x, *p) + zeros))
        y, sigma = inverse @ y, np.ones(())
    if not (sigma := abs(sigma)).min(initial=1) > 0:
        source = Column("sigma", sigma)
        raise_fault(source, ~(sigma > 0), "zero or NaN entries", "correct them")
    if absolute_sigma:  # an infinite sigma leaves its point out
        options["sigma"] = np.ma.masked_invalid(sigma) if np.isinf(sigma).any() else sigma
    elif sigma.ndim:
        options["weights"] = (sigma.min() / sigma) ** 2

    names = model.names(variables(model, x)[0], p0)
    limits = {**dict.fromkeys(model.bounds), **_by_name(bounds, names)}  # SciPy knows no others
    result = fit(model, x, y, p0, bounds=limits or None, **options)
    popt, pcov = np.array(list(result.params.values())), result.covariance
    if limits and any(result.at_bound.values()):  # SciPy's covariance takes no notice of bounds
        pcov = _unbounded_covariance(Sample(result), absolute_sigma)
    if not np.isfinite(pcov).all():
        from scipy.optimize import OptimizeWarning

        pcov = np.where(np.isnan(pcov), np.inf, pcov)
        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, OptimizeWarning, stacklevel=2)
    if full_output:
        return (
            popt,
            pcov,
            {"nfev": result.steps, "fvec": _residuals(model, x, y, sigma, popt)},
            result.status.advice,
            1,
        )
    return popt, pcov


def _unbounded_covariance(sample: Sample, absolute: bool) -> np.ndarray:
    _, (recipe,), (axes,), (seen,) = whiten(sample.jacobian(np.zeros(1, int)))
    spare = sample.result.points - seen.sum()
    scale = 1 if absolute else sample.result.rss / spare if spare else np.inf
    parts = abs(axes) / abs(axes).max(0)
    loose = (~seen & (parts > 1e-9)).any(0)
    with np.errstate(invalid="ignore"):
        return np.where(loose | loose[:, None], np.inf, scale * (recipe.T @ recipe))


def _residuals(model: Model, x: Any, y: np.ndarray, sigma: np.ndarray, p: np.ndarray) -> Any:
    """As SciPy would find them, on a copy of x."""
    with np.errstate(all="ignore"):
        copy = {k: a.astype(float) for k, a in x.items()} if type(x) is dict else x.astype(float)
        misfit = (np.asarray(model(copy, *p)) - y) / sigma
        return np.where(np.isinf(sigma), 0, misfit) if sigma.ndim else misfit


def _options(method: str | None, nan_policy: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those of `fit` that stand for SciPy's."""
    if method not in (None, "lm", "trf", "dogbox"):
        raise ValueError(f"method must be 'lm', 'trf' or 'dogbox', not {method!r}")
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy must be None, 'raise' or 'omit', not {nan_policy!r}")
    options: dict[str, Any] = {}
    for name, value in given.items():
        if name in ("maxfev", "max_nfev"):
            options = {"max_steps": int(value)} if value else options
        elif name not in _ALREADY_MET and not np.array_equal(value, _SAME_AS_OURS.get(name, ())):
            robust = name in ("loss", "f_scale")
            remedy = (
                "use jf.fit(..., loss=...), which finds the scale" if robust else "leave it out"
            )
            raise TypeError(f"curve_fit cannot honour {name}={value!r}: {remedy}")
    return options


def _usable(model: Model, xdata: Any, ydata: Any, sigma: Any, omit: bool) -> tuple[Any, Any, Any]:
    """x, y and sigma without the points that are masked or omitted, which f must never see."""
    y = column("ydata", ydata)
    if isinstance(xdata, tuple | list):
        _, stacked, hidden, _ = column("xdata", xdata)
        xdata = stacked if hidden is None else np.ma.array(stacked, mask=hidden)
    layout, inputs = variables(model, xdata)
    spread = np.ones(()) if sigma is None else column("sigma", sigma).filled().astype(float)
    spread, shape = (
        spread.reshape(()) if spread.size == 1 and spread.shape != y.values.shape * 2 else spread,
        y.values.shape,
    )
    if spread.shape not in ((), shape, shape * 2):
        raise ValueError(f"sigma has shape {spread.shape}, but ydata has shape {shape}")
    data = Dataset(inputs, y, None, LEAST_SQUARES, omit)
    weights = data.sqrt_weights(ignore_fault)
    kept = np.broadcast_to(weights is None or weights > 0, shape)
    if (bad := kept & ~np.isfinite(y.values)).any():
        raise_fault(y, bad, "NaN or infinite entries", 'nan_policy="omit" leaves out NaNs')
    if kept.all():
        return arranged(layout, [c.filled() for c in inputs], dict), y.values, spread
    x = [
        c.values[..., kept] if c.values.shape[-len(shape) :] == shape else c.filled()
        for c in inputs
    ]
    if spread.ndim:
        spread = spread[kept] if spread.shape == shape else spread[kept][:, kept]
    return arranged(layout, x, dict), y.values[kept], spread


def _whitening(matrix: np.ndarray) -> np.ndarray:
    """L⁻¹, where LLᵀ is the covariance."""
    from scipy.linalg import cholesky, solve_triangular

    try:
        return solve_triangular(cholesky(matrix, lower=True), np.eye(len(matrix)), lower=True)
    except ValueError:
        raise ValueError("a 2-D sigma must be finite and positive definite") from None


def _by_name(bounds: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if bounds is _UNBOUNDED:
        return {}
    try:
        low, high = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        low, high = (np.broadcast_to(np.asarray(side, float), len(names)) for side in (low, high))
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (lower, upper), each a number or one for each of {', '.join(names)}"
        ) from None
    pairs = zip(names, zip(low, high, strict=True), strict=True)
    return {name: pair for name, pair in pairs if pair != _UNBOUNDED}
