"""From rows of data to fitted models: scaling, the search, and the statistics at its end."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import floating, select
from jaxfit.backend.compile import fused, jit
from jaxfit.backend.devices import core_count, on_all_cores, on_cpu
from jaxfit.criteria import fingerprint
from jaxfit.drivers.tiles import map_tiled
from jaxfit.linear.data import blank, implicit
from jaxfit.status import Status
from jaxfit.timeseries.kalman import MISSING, Belief, Series, begin, levinson, standardised
from jaxfit.timeseries.result import Arima, End, ramp
from jaxfit.timeseries.search import MANY_ROWS, moving_average, search

_CHUNK_ROWS, _CHUNK_LENGTH = 512, 4096
_PADDING = MISSING - 1  # the role of a gap that takes no time


class Form(NamedTuple):
    """What selects the compiled program. Lower orders share it, with coefficients held at zero."""

    p: int
    d: int
    q: int
    constant: bool


class _Units(NamedTuple):
    """y = origin + drift·ramp(t) + scale·(what is filtered), with t from 0 to `span` − 1."""

    origin: Array
    drift: Array
    span: Array
    scale: Array
    points: Array


def estimate(y: Any, orders: np.ndarray, form: Form) -> Arima:
    """Fit each series with each (p, q) in `orders`, whose leading axes follow the batch's.

    Unless traced, the fields are NumPy's, since JAX would compile to trim each new length.
    """
    shape, length, p = y.shape[:-1] + orders.shape[:-1], y.shape[-1], form.p
    y, orders = jax.device_get(y).reshape(-1, length), orders.reshape(-1, 2)
    if not form.p + form.q:  # the solver needs an unknown, if only one that is held
        form = form._replace(p=1)
    free = np.hstack([np.arange(form.p) < orders[:, :1], np.arange(form.q) < orders[:, 1:]])
    rows, which = np.divmod(np.arange(len(y) * len(orders)), len(orders))
    many = len(rows) >= MANY_ROWS
    if eager := isinstance(y, np.ndarray):  # gaps at the end let similar lengths share a program
        extra = -length % max(16 if many else 128, 2 ** length.bit_length() // 8)
        y = np.pad(y.astype(floating(y)), ((0, 0), (0, extra)), constant_values=np.nan)
    capacity = _CHUNK_ROWS if many and length <= _CHUNK_LENGTH else 1
    size = min(capacity, -(-len(rows) // max(2, core_count())))

    def run(first: int) -> Arima:
        count = min(size, len(rows) - first)
        places = first + np.minimum(np.arange(capacity), count - 1)
        used = count if capacity > 1 else None
        fits = _fit(y[rows[places]], free[which[places]], length, used, form)
        return jax.tree.map(lambda a: np.asarray(a)[:count], fits)

    if eager and len(rows) > 1 and on_cpu():
        parts = on_all_cores(run, range(0, len(rows), size))
        fits = jax.tree.map(lambda *a: np.concatenate(a), *parts)
    else:
        fits = jax.device_get(_fit(y[rows], free[which], length, None, form))
    fits = dataclasses.replace(
        fits,
        ar=fits.ar[:, :p],
        ar_stderr=fits.ar_stderr[:, :p],
        residuals=fits.residuals[:, :length],
        residual_stderr=fits.residual_stderr[:, :length],
    )
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), fits)


@jit(4)
def _fit(y: Array, free: Array, length: Array, count: Array | None, form: Form) -> Arima:
    """Fit the first `count` rows, or all of them, which also has a reverse derivative."""

    def each(function: Any, *arrays: Any) -> Any:
        def one(row: Array) -> Any:
            return function(form, *jax.tree.map(lambda a: a[row], arrays))

        if count is None:
            return jax.vmap(functools.partial(function, form))(*arrays)
        return map_tiled(one, len(y), count, 1)

    y = y.astype(floating(y))
    series, units = each(functools.partial(_prepare, length=length), y)
    rows = len(y) if count is None else count
    found = search(*lax.stop_gradient((series, units.points)), free, rows, form.p)
    return each(_finish, y, series, units, free, *found)


def _prepare(form: Form, y: Array, length: Array) -> tuple[Series, _Units]:
    y, d = y.astype(float), form.d  # float32 cannot filter next to a unit root
    seen = ~jnp.isnan(y)
    index = jnp.arange(len(y))
    marks = [jnp.argmax(seen)]
    for _ in range(d - 1):
        marks.append(jnp.argmax(seen & (index > marks[-1])))
    roles = sum((index > mark for mark in marks[:d]), jnp.zeros(len(y), y.dtype))
    # Before the data begin, an integrated series is held at zero, or its variance would grow.
    roles = jnp.where(seen | (index < marks[0]) & (d > 0), roles, MISSING)
    roles = jnp.where(index < length, roles, _PADDING)
    ahead = 1 + jnp.arange(max(form.p + d, form.q + 1), dtype=y.dtype)
    trends = jnp.ones((d, len(ahead)), y.dtype)
    for j in range(d):
        for earlier in marks[:j]:
            trends = trends.at[j].multiply(1 + ahead / (marks[j] - earlier))

    fixed = lax.stop_gradient(y)
    regressor = jnp.where(seen, ramp((index - marks[0]).astype(y.dtype), d), 0)
    origin = fixed[marks[0]] * (d > 0)
    drift = jnp.nan_to_num(jnp.nanmean(jnp.diff(fixed, d))) * form.constant
    rest = jnp.where(seen, y - origin - drift * regressor, 0)
    scale = lax.stop_gradient(jnp.abs(rest).max())
    columns = jnp.stack([rest / scale, regressor][: 1 + form.constant], 1)
    units = _Units(origin, drift, length - marks[0], scale, seen.sum(dtype=y.dtype) - d)
    return Series(columns, roles, trends), units


def _profile(x: Array, series: Series, points: Array, p: int) -> tuple[Array, Any]:
    """−ℓ up to a constant, at the best mean and σ², for AR angles and MA coefficients `x`."""
    system, belief = begin(x[:p], x[p:], series)

    def step(carry: Any, sample: Any) -> tuple[Any, Any]:
        belief, (errors, log) = standardised(system, carry[0], *sample)
        belief = select(sample[1] == _PADDING, carry[0], belief)
        products, prediction = carry[1] + errors[:, None] * errors, carry[0].mean[0]
        return (belief, products, carry[2] + log), (prediction, log)

    products = jnp.zeros((series.columns.shape[1],) * 2, x.dtype)
    (belief, products, logs), predictions = lax.scan(
        step, (belief, products, products[0, 0]), series[:2]
    )
    weight = products[-1, -1]
    mean = products[0, -1] / weight * (len(products) == 2)
    variance = (products[0, 0] - mean * products[0, -1]) / points
    cost = (points * jnp.log(variance) + logs) / 2
    return cost, (mean, variance, weight, system, belief, predictions)


def _finish(
    form: Form, y: Array, series: Series, units: _Units, free: Array, angles: Array, status: Array
) -> Arima:
    p, d, _, constant = form
    origin, drift, span, scale, points = units

    def slope(x: Array) -> Array:
        return jnp.where(free, jax.grad(lambda x: _profile(x, series, points, p)[0])(x), x)

    def expand(x: Array, series: Series, points: Array) -> Any:
        def values(x: Array) -> tuple[Array, Any]:
            cost, rest = _profile(x, series, points, p)
            ar = -levinson(jnp.tanh(x[:p]))[0][1:] if p else x[:0]
            return jnp.hstack([ar, x[p:], rest[0], cost]), (cost, ar, rest)

        def slopes(x: Array) -> tuple[Array, Any]:
            jacobian, rest = jax.jacfwd(values, has_aux=True)(x)
            return jacobian[-1], (jacobian[:-1], rest)

        return jax.jacfwd(slopes, has_aux=True)(x)

    # In the MA coefficients themselves, a maximum on the unit circle is an ordinary one.
    x = implicit(slope, jnp.concatenate([angles[:p], moving_average(angles[p:])]))
    hessian, (jacobian, (cost, ar, rest)) = fused(expand, x, series, points)
    shift, variance, weight, system, belief, (predictions, log_variances) = rest
    level, gain = drift / scale + shift, 1 - ar.sum()

    # The best mean follows the coefficients, and has an independent error of its own.
    jacobian = jnp.vstack([jacobian, gain * jacobian[-1] - level * jacobian[:p].sum(0)])
    own = jnp.hstack([jnp.zeros_like(x), 1, gain**2]) * variance / weight * constant
    variances = _variances(hessian, jacobian, free) + own
    stderr = jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))

    def less_mean(a: Array) -> Array:
        return scale * (a[:, :1] - shift * a[:, -1:])

    sigma, seen = scale * jnp.sqrt(variance), ~jnp.isnan(y)
    estimated = free.sum() + constant + 1
    varies = sigma > 2 ** (d - 1) * jnp.finfo(y.dtype).eps * jnp.nanmax(jnp.abs(y))
    valid = (points > estimated) & (jnp.nanmax(y) > jnp.nanmin(y)) & ~jnp.isinf(y).any() & varies
    status = jnp.where(valid, status, Status.BAD_DATA).astype(jnp.int32)
    residuals = jnp.where(series.roles == d, less_mean(series.columns - predictions)[:, 0], jnp.nan)
    spread = jnp.where(series.roles == d, sigma * jnp.exp(log_variances / 2), jnp.nan)
    fields = {
        "ar": ar,
        "ma": x[p:],
        "mean": scale * level,
        "intercept": scale * level * gain,
        "sigma": sigma,
        "ar_stderr": stderr[:p],
        "ma_stderr": stderr[p:-2],
        "mean_stderr": scale * stderr[-2],
        "intercept_stderr": scale * stderr[-1],
        "residuals": residuals,
        "residual_stderr": spread,
        "log_likelihood": -cost - points * (jnp.log(scale) + (1 + np.log(2 * np.pi).item()) / 2),
    }
    belief = Belief(less_mean(belief.mean), belief.covariance)
    return Arima(
        status=status,
        points=jnp.maximum(points, 0).astype(jnp.int32),
        estimated=estimated.astype(jnp.int32),
        fingerprint=fingerprint(lax.stop_gradient(y), seen) + np.uint32(d),
        end=End(system, belief, origin, span.astype(x.dtype)),
        d=d,
        **{name: blank(a, status).astype(y.dtype) for name, a in fields.items()},
    )


def _variances(hessian: Array, jacobian: Array, free: Array) -> Array:
    """The diagonal of J·H⁻¹·Jᵀ on the free parameters; infinite unless H is positive definite.

    It eliminates by hand, since on one core jaxlib 0.12 cannot run this program's calls of LAPACK.
    """

    def eliminate(rows: Array, k: Array) -> tuple[Array, Array]:
        row = rows[k] / jnp.sqrt(rows[k, k])
        return rows - row[:size, None] * row, row[size:] ** 2

    size, held = len(free), ~free | ~free[:, None]
    hessian = jnp.where(held, jnp.eye(size, dtype=hessian.dtype), hessian)
    jacobian = jnp.where(free, jacobian, 0)
    variances = lax.scan(eliminate, jnp.hstack([hessian, jacobian.T]), jnp.arange(size))[1].sum(0)
    return jnp.where(jnp.isnan(variances), jnp.where(jacobian.any(1), jnp.inf, 0), variances)
