"""SciPy's `curve_fit`, as an adapter over `fit`."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxfit.backend.tracing.program import without_jit
from jaxfit.fitting import data
from jaxfit.fitting.curves import flat_values
from jaxfit.fitting.front import fit
from jaxfit.fitting.model import Model, as_model
from jaxfit.uncertainty import covariance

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

    if sigma.shape == (y.size, y.size) and y.size > 1:
        whiten, zeros = _whitening(sigma), np.zeros(y.size)
        model = as_model(lambda x, *p: whiten @ (function(x, *p) + zeros))
        y, sigma = whiten @ y, np.ones(())
    if not (sigma := abs(sigma)).min(initial=1) > 0:
        source = data.Column("sigma", sigma)
        data.raise_fault(source, ~(sigma > 0), "zero or NaN entries", "correct them")
    if absolute_sigma:  # an infinite sigma leaves its point out
        options["sigma"] = np.ma.masked_invalid(sigma) if np.isinf(sigma).any() else sigma
    elif sigma.ndim:
        options["weights"] = (sigma.min() / sigma) ** 2

    layout, variables = data.variables(model, x)
    names = model.names(layout, p0)
    limits = {**dict.fromkeys(model.bounds), **_by_name(bounds, names)}  # SciPy knows no others
    result = fit(model, x, y, p0, bounds=limits or None, **options)
    popt, pcov = np.array(list(result.params.values())), result.covariance
    fvec = _residuals(model, x, y, sigma, popt)
    traced = result.rss**0.5 / (1 if absolute_sigma else sigma.min())
    gap = abs(np.linalg.norm(fvec) - traced)
    if not (gap <= 1e-4 * traced or gap <= 1e-4 * (traced + np.linalg.norm(y / sigma))):
        raise TypeError(
            "f gives other values for plain arrays than when it is traced: take out any "
            "try/except, isinstance, random numbers or change to an array in place"
        )
    if limits and any(result.at_bound.values()):  # SciPy's covariance takes no notice of bounds
        arrays = [source.values for source in variables]
        curve = model.curve(names, layout, tuple(map(np.shape, arrays)), np.dtype(float))

        def residual(p: jax.Array) -> jax.Array:
            values = flat_values(*curve[:2], y.shape, curve.scalars, p, [*arrays, *curve.captured])
            return (values.reshape(y.shape) - y) / sigma

        pcov = np.array(covariance(residual, popt, absolute=absolute_sigma))
    if not np.isfinite(pcov).all():
        from scipy.optimize import OptimizeWarning

        pcov = np.where(np.isnan(pcov), np.inf, pcov)
        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, OptimizeWarning, stacklevel=2)
    if full_output:
        return popt, pcov, {"nfev": result.steps, "fvec": fvec}, result.status.advice, 1
    return popt, pcov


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
    y = data.column("ydata", ydata)
    if isinstance(xdata, tuple | list):
        _, stacked, hidden = data.column("xdata", xdata)
        xdata = stacked if hidden is None else np.ma.array(stacked, mask=hidden)
    layout, variables = data.variables(model, xdata)
    spread = (
        np.ones(()) if sigma is None else data.filled(data.column("sigma", sigma)).astype(float)
    )
    spread, shape = spread.reshape(()) if spread.size == 1 else spread, y.values.shape
    if spread.shape not in ((), shape, shape * 2):
        raise ValueError(f"sigma has shape {spread.shape}, but ydata has shape {shape}")
    if not omit and all(c.mask is None for c in (y, *variables)) and np.isfinite(y.values).all():
        return _arranged(layout, [c.values for c in variables]), y.values, spread
    aligned = [c for c in (y, *variables) if c.values.shape[-len(shape) :] == shape]
    kept: Any = np.ones(shape, bool)
    for _, values, mask in aligned:
        gaps = (omit & np.isnan(values)) | (False if mask is None else mask)
        kept &= ~gaps.reshape(-1, *shape).any(0) if kept.size else True
    if (bad := kept & ~np.isfinite(y.values)).any():
        data.raise_fault(y, bad, "NaN or infinite entries", 'nan_policy="omit" leaves out NaNs')
    if kept.all():
        x, y_kept = [data.filled(c) for c in variables], y.values
    else:
        lined_up = {c.name for c in aligned}
        x = [c.values[..., kept] if c.name in lined_up else data.filled(c) for c in variables]
        y_kept = y.values[kept]
        if spread.ndim:
            spread = spread[kept] if spread.shape == shape else spread[np.ix_(kept, kept)]
    return _arranged(layout, x), y_kept, spread


def _arranged(layout: Any, x: list[np.ndarray]) -> Any:
    return dict(zip(layout, x, strict=True)) if isinstance(layout, tuple) else x[0]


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
