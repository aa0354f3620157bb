"""SciPy's `curve_fit`, as an adapter over `fit`.

Its errors have SciPy's types and begin with SciPy's phrases, since programs match on those.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax import Array

from jaxfit.backend.tracing.program import without_jit
from jaxfit.fitting.api import fit
from jaxfit.fitting.columns import Column, column, raise_fault
from jaxfit.fitting.data.dataset import Dataset
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.model import Model, as_model
from jaxfit.fitting.model.forms import arranged
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.noise.fixed_scale import FixedScale
from jaxfit.fitting.parameters import inside
from jaxfit.fitting.results.propagation import whiten
from jaxfit.fitting.results.result import FitError, FitResult
from jaxfit.fitting.results.sample import Sample
from jaxfit.status import Status, warn

# These tune the way to a minimum. Every fit here ends at one, and chooses its own scales and steps.
_HINTS = frozenset(
    """col_deriv diag diff_step epsfcn factor ftol gtol jac_sparsity tr_options tr_solver verbose
    workers x_scale xtol""".split()
)
_UNBOUNDED = -np.inf, np.inf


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

    Minimises rᵀC⁻¹r, with r = f(xdata, *p) − ydata, and C = diag(σ²) or a 2-D `sigma`. With a
    `loss` ρ and an `f_scale` s, it minimises Σs²ρ(r²/s²) over the weighted r. Returns `popt` (p,)
    and `pcov` (p, p) = (JᵀC⁻¹J)⁻¹, times χ²/dof unless `absolute_sigma`. With `full_output`, then
    come SciPy's `infodict`, a message and 1.

    With no `p0`, the answer is the one reached from ones, unless a search finds a better one.
    `jac` is not called, and each `method`, tolerance and other hint gives the same answer.
    `maxfev` limits the steps of one attempt.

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
    options, f_scale = _options(method, nan_policy, kwargs)
    function, p0 = without_jit(f), None if p0 is None else np.ravel(p0).tolist()
    model = as_model(function)
    if p0 is not None and len(p0) != len(model.parameters):  # the rest keep their defaults
        model = as_model(lambda x, *p: function(x, *p))
    keyed = isinstance(xdata, Mapping) or hasattr(xdata, "columns")
    names = model.names(tuple(xdata) if keyed else None, p0)
    if not names:
        raise ValueError("Unable to determine number of fit parameters. The model takes only x")
    limits = _by_name(bounds, names)
    start = _start(model, names, p0, limits)
    model, x, y, sigma = _data(model, xdata, ydata, sigma, start, nan_policy)
    if y.size < len(start) and not limits:
        raise TypeError(
            f"The number of func parameters={len(start)} must not exceed the number of data "
            f"points={y.size}"
        )

    if robust := options.get("noise"):
        options["weights"] = (sigma * f_scale) ** -2
    elif absolute_sigma:  # an infinite sigma leaves its point out
        options["sigma"] = np.ma.masked_invalid(sigma) if np.isinf(sigma).any() else sigma
    elif sigma.ndim:
        options["weights"] = (sigma.min() / sigma) ** 2
    # SciPy knows no other bounds than these, so a stock model's own are lifted.
    ranges = dict.fromkeys(model.bounds)
    if limits:  # `_data` may have wrapped the model, and so renamed its parameters
        now = model.names(tuple(x) if isinstance(x, dict) else None, start)
        ranges |= {new: limits[old] for old, new in zip(names, now, strict=True) if old in limits}
    attempt: Callable[..., FitResult] = functools.partial(
        fit, model, x, y, bounds=ranges or None, **options
    )
    try:
        result = attempt(start) if p0 else _without_start(attempt, start)
    except FitError as error:
        raise _NotFound(error.result) from None

    popt, pcov = np.array(list(result.params.values())), result.covariance
    if robust or (limits and any(result.at_bound.values())):
        pcov = _plain_covariance(Sample(result), robust, f_scale, absolute_sigma)
    if not np.isfinite(pcov).all():
        from scipy.optimize import OptimizeWarning

        pcov = np.where(np.isnan(pcov), np.inf, pcov)
        message = "Covariance of the parameters could not be estimated"
        warn(message, OptimizeWarning)
    if full_output:
        return popt, pcov, _information(Sample(result), sigma), result.status.advice, 1
    return popt, pcov


class _NotFound(FitError):
    def __str__(self) -> str:
        cause = "Number of calls to function has reached maxfev, so "
        cause *= self.result.status == Status.MAX_STEPS
        return f"Optimal parameters not found: {cause}{super().__str__()}"


def _options(
    method: str | None, nan_policy: str | None, given: dict[str, Any]
) -> tuple[dict[str, Any], float]:
    """Those of `fit` that stand for SciPy's, and `f_scale`."""
    if method not in (None, "lm", "trf", "dogbox"):
        raise ValueError(f"`method` must be 'trf', 'dogbox' or 'lm', not {method!r}")
    if nan_policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy must be one of {{None, 'raise', 'omit'}}, not {nan_policy!r}")
    options: dict[str, Any] = {}
    for name, value in given.items():
        if name in ("maxfev", "max_nfev"):
            options |= {"max_steps": int(value)} if value else {}
        elif name == "loss":
            options |= {} if value == "linear" else {"noise": FixedScale(rho=value)}
        elif name == "args":
            raise ValueError("'args' is not a supported keyword argument. Use functools.partial")
        elif name not in _HINTS and name != "f_scale" and value is not None:
            raise TypeError(f"curve_fit cannot honour {name}={value!r}: leave it out")
    f_scale = abs(given.get("f_scale", 1.0)) if "noise" in options else 1.0
    if not 0 < f_scale < np.inf:
        raise ValueError(f"f_scale must be positive and finite, not {f_scale}")
    return options, f_scale


def _by_name(bounds: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if bounds is _UNBOUNDED:
        return {}
    try:
        low, high = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        low, high = (np.broadcast_to(np.asarray(side, float), len(names)) for side in (low, high))
    except TypeError, ValueError:
        raise ValueError(
            f"bounds must be (lower, upper), each a number or one for each of {', '.join(names)}"
        ) from None
    if (low > high).any():
        raise ValueError("Each lower bound must be strictly less than each upper bound.")
    pairs = zip(names, zip(low, high, strict=True), strict=True)
    return {name: pair for name, pair in pairs if pair != _UNBOUNDED}


def _start(model: Model, names: tuple[str, ...], p0: Any, limits: dict[str, Any]) -> list[float]:
    """`p0`, or else SciPy's start where the function has no default."""
    if p0:
        for name, value in zip(names, p0, strict=True) if limits else ():
            low, high = limits.get(name, _UNBOUNDED)
            if value is not None and (value < low or value > high):
                raise ValueError(
                    f"Initial guess is outside of provided bounds: {name} = {value:g} is not "
                    f"within ({low:g}, {high:g})"
                )
        return p0
    start = []
    for name in names:
        low, high = limits.get(name, _UNBOUNDED)
        ends = [end for end in (low + 1, high - 1) if np.isfinite(end)]
        usual = (low + high) / 2 if len(ends) == 2 else ends[0] if ends else 1.0
        start.append(float(inside(model.defaults.get(name, usual), low, high)))
    return start


def _without_start(attempt: Callable[..., FitResult], ones: list[float]) -> FitResult:
    """Of equally good answers, such as a wave's two signs, a program expects SciPy's."""
    with contextlib.suppress(ArithmeticError, FitError, ValueError):
        return attempt(ones, search=True)
    return attempt([None] * len(ones))


class _Data(NamedTuple):
    """What `fit` is given: no point is left out, and the noise of each is independent."""

    model: Model
    x: Any
    y: np.ndarray
    sigma: np.ndarray


def _data(
    model: Model, xdata: Any, ydata: Any, sigma: Any, start: list[float], nan_policy: str | None
) -> _Data:
    """The points that are masked or omitted are taken out, since f must never see them."""
    y, given = column("ydata", ydata), xdata
    if not y.values.size:
        raise ValueError("`ydata` must not be empty!")
    if isinstance(xdata, tuple | list):
        _, stacked, hidden, _ = column("xdata", xdata)
        xdata = given = stacked if hidden is None else np.ma.array(stacked, mask=hidden)
    try:
        layout, inputs = variables(model, xdata)
    except TypeError:
        if not model.has_functions:
            raise
        layout, inputs, needs_given = None, [Column("x", np.zeros(()))], True
    else:
        needs_given = not isinstance(given, np.ndarray | Array) and model.has_functions
        needs_given = needs_given and _differs(model, given, _arrays(layout, inputs), start)
    if y.values.size == 1:  # it stands for every point
        output = _call(model, given if needs_given else _arrays(layout, inputs), start)
        y = y._replace(values=np.broadcast_to(y.values.ravel()[0], output.shape or 1))

    def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> NoReturn:
        asked = nan_policy == "raise" and "NaN" in what
        phrase = "The input contains nan values" if asked else "array must not contain infs or NaNs"
        raise_fault(source._replace(name=f"{phrase}: {source.name}"), bad, what, remedy)

    shape, omit = y.values.shape, nan_policy == "omit"
    stacks = [_as_stack(source, shape) for source in inputs]
    weights = Dataset(stacks, y, None, LEAST_SQUARES, omit).sqrt_weights(on_fault)
    x, values, sigma = [c.filled() for c in inputs], y.values, _sigma(sigma, shape)
    kept: Any = ...
    if weights is not None and not weights.all():
        kept = np.broadcast_to(weights > 0, shape)
        x = [a[..., kept] if a.shape[-len(shape) :] == shape else a for a in x]
        values = values[kept]
        if sigma.ndim:
            sigma = sigma[kept] if sigma.shape == shape else sigma[np.ix_(kept, kept)]
    if needs_given:
        inner = model
        model = as_model(lambda _, *p: inner(given, *p) if kept is ... else inner(given, *p)[kept])
    return _whitened(_Data(model, arranged(layout, x, dict), values, sigma))


def _as_stack(source: Column, shape: tuple[int, ...]) -> Column:
    """However many axes come before those of y, a gap along them belongs to one point."""
    if source.values.shape[-len(shape) :] != shape or source.values.ndim < len(shape) + 2:
        return source
    mask = None if source.mask is None else source.mask.reshape(-1, *shape)
    return Column(source.name, source.values.reshape(-1, *shape), mask)


def _arrays(layout: Any, inputs: list[Column]) -> Any:
    return arranged(layout, [source.filled().astype(float) for source in inputs])


def _call(model: Model, x: Any, start: list[float]) -> np.ndarray:
    """The model at the start, with a one for each zero, since that could hide a term."""
    with np.errstate(all="ignore"):
        return np.asarray(model(x, *np.array([value or 1 for value in start], float)), float)


def _differs(model: Model, given: Any, arrays: Any, start: list[float]) -> bool:
    """Whether the model needs x as it was given, as for a Series' `values` or its own `std`."""
    expected = None
    try:
        expected = _call(model, copy.copy(given), start)
        found = _call(model, arrays, start)
    except Exception:  # if it cannot take what was given, as in JAX, it may yet take arrays
        return expected is not None
    return not np.array_equal(found, expected, equal_nan=True)


def _sigma(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    sigma = np.ones(()) if given is None else column("sigma", given).filled().astype(float)
    if sigma.size == 1 and sigma.shape != shape * 2:
        return sigma.reshape(())
    if sigma.shape not in (shape, shape * 2):
        raise ValueError(f"`sigma` has incorrect shape: it is {sigma.shape}, and ydata is {shape}")
    return sigma


def _whitened(data: _Data) -> _Data:
    """With a covariance LLᵀ for `sigma`, the model and y are multiplied by L⁻¹."""
    model, x, y, sigma = data
    if y.ndim == 1 and sigma.ndim == 2:
        from scipy.linalg import cholesky, solve_triangular

        try:
            inverse = solve_triangular(cholesky(sigma, lower=True), np.eye(y.size), lower=True)
        except ValueError:
            raise ValueError("`sigma` must be positive definite.") from None
        zeros = np.zeros(y.size)
        whitened = as_model(lambda x, *p: inverse @ (model(x, *p) + zeros))
        return _Data(whitened, x, inverse @ y, np.ones(()))
    if not (sigma := abs(sigma)).min(initial=1) > 0:
        raise_fault(Column("sigma", sigma), ~(sigma > 0), "zero or NaN entries", "correct them")
    return data._replace(sigma=sigma)


def _plain_covariance(
    sample: Sample, robust: FixedScale | None, f_scale: float, absolute: bool
) -> np.ndarray:
    """SciPy's takes no notice of bounds, and weighs each point by the curvature of the loss."""
    jacobian, result = sample.jacobian(np.zeros(1, int)), sample.result
    if robust:
        curvature = robust.terms(((sample.fitted - sample.y) / sample.sd)[0])[2]
        jacobian = jacobian * np.sqrt(np.maximum(curvature, np.finfo(float).eps))
    _, (recipe,), (axes,), (seen,) = whiten(jacobian)
    spare = result.points - seen.sum()
    scale = f_scale**-2 if absolute else result.rss / spare if spare else np.inf
    parts = abs(axes) / abs(axes).max(0)
    loose = (~seen & (parts > 1e-9)).any(0)
    with np.errstate(invalid="ignore"):
        return np.where(loose | loose[:, None], np.inf, scale * (recipe.T @ recipe))


def _information(sample: Sample, sigma: np.ndarray) -> dict[str, Any]:
    """The weighted residuals, and their Jacobian's pivoted QR factors as MINPACK stores them."""
    from scipy.linalg import qr

    residuals = (sample.fitted - sample.y)[0] / sigma.ravel()
    jacobian = sample.jacobian(np.zeros(1, int))[0] * sample.sd / sigma.ravel()
    q, r, order = qr(jacobian.T, mode="economic", pivoting=True)
    return {
        "nfev": sample.result.steps,
        "fvec": residuals.reshape(sample.curve.shape),
        "fjac": np.pad(r.T, [(0, 0), (0, residuals.size - len(r))]),
        "ipvt": order,
        "qtf": q.T @ residuals,
    }
