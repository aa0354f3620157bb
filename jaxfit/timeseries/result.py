"""A fitted ARIMA model and its forecasts."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaincc, ndtri

from jaxfit.arrays import is_traced, pytree_class, static, whole
from jaxfit.backend.compile import jit
from jaxfit.criteria import Criteria
from jaxfit.linear.data import Outcome
from jaxfit.status import Status
from jaxfit.timeseries.kalman import MISSING, Belief, System, advance


class End(NamedTuple):
    """Where the filter stopped, for the series less origin + mean·tᵈ/d!."""

    system: System
    belief: Belief
    origin: Array
    time: Array


@pytree_class
class Arima(Outcome, Criteria):
    """w(t) = intercept + Σarᵢ·w(t − i) + ε(t) + Σmaⱼ·ε(t − j), where w is y differenced d times.

    Every field has the leading axes of `y`. The standard errors come from the Hessian of the
    log-likelihood, and are infinite where that does not determine the coefficients.

    Attributes:
        ar: Shape (p,). It has an `ar_stderr`, as `ma`, `mean` and `intercept` have theirs.
        ma: Shape (q,).
        mean: E[w]: the level if d = 0, and the drift for each step if d = 1.
        intercept: mean·(1 − Σar). Both are zero without a constant.
        sigma: The maximum-likelihood standard deviation of ε; `sigma2` is its square.
        residuals: The errors of predicting each y from earlier ones, shaped like `y`.
            They are NaN at missing values and at the first d observations.
        residual_stderr: Theirs, which exceeds `sigma` at the start and after a gap.
        points: The observations, less d.
        estimated: p + q + 1 for the variance, and one more with a constant.
    """

    ar: Array
    ma: Array
    mean: Array
    intercept: Array
    sigma: Array
    ar_stderr: Array
    ma_stderr: Array
    mean_stderr: Array
    intercept_stderr: Array
    residuals: Array = dataclasses.field(repr=False)
    residual_stderr: Array = dataclasses.field(repr=False)
    log_likelihood: Array
    points: Array
    estimated: Array
    fingerprint: Array
    end: End = dataclasses.field(repr=False)
    d: int = static(0)

    @property
    def sigma2(self) -> Array:
        return self.sigma**2

    def forecast(self, h: int) -> Array:
        """The expected next `h` values of y, shape (..., h)."""
        return self._ahead(h)[0]

    def forecast_stderr(self, h: int) -> Array:
        """The standard deviations of their errors, taking the fitted model as true."""
        return self._ahead(h)[1]

    def forecast_interval(self, h: int, level: float = 0.95) -> tuple[Array, Array]:
        """`(low, high)`, between which each value falls with probability `level`."""
        if not is_traced(level) and not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        return _interval(*self._ahead(h), level)

    def ljung_box(self, lags: int = 10) -> Array:
        """The p-value for uncorrelated residuals. A small one asks for more terms.

        Q = n(n + 2)Σrₖ²/nₖ, where rₖ is the autocorrelation of `residuals / residual_stderr`
        over its nₖ pairs, is χ² with `lags` − p − q degrees of freedom. NaN if there are none.
        """
        return _ljung_box(self, whole(lags, "lags", 1))

    def __str__(self) -> str:
        if self.status.ndim or is_traced(self.status):
            return repr(self)
        if not self.success:
            return f"NOT CONVERGED: {Status(int(self.status)).advice}"
        fit = jax.device_get(self)
        rows = [("mean", fit.mean, fit.mean_stderr)]
        for name, values, errors in ("ar", fit.ar, fit.ar_stderr), ("ma", fit.ma, fit.ma_stderr):
            rows += [(f"{name}{i + 1}", values[i], errors[i]) for i in range(len(values))]
        return "\n".join(
            [
                f"ARIMA with d = {self.d}, on {fit.points:,} points",
                *(f"  {name:5}{value:12.6g} ± {error:.3g}" for name, value, error in rows if error),
                f"sigma {fit.sigma:.6g}   AIC {fit.aic:.3f}   BIC {fit.bic:.3f}",
            ]
        )

    def _ahead(self, h: int) -> tuple[Array, Array]:
        return _forecast(self.end, self.mean, self.sigma, self.d, whole(h, "h", 1))


@jit(3, 4)
def _forecast(end: End, mean: Array, sigma: Array, d: int, h: int) -> tuple[Array, Array]:
    if mean.ndim:
        return jax.vmap(lambda *one: _forecast(*one, d, h))(end, mean, sigma)

    def step(belief: Belief, _: None) -> tuple[Belief, Any]:
        return advance(end.system, belief, jnp.zeros_like(end.time), jnp.asarray(MISSING))

    errors, variances = lax.scan(step, end.belief, length=h)[1]
    path = end.origin + mean * ramp(end.time + jnp.arange(h), d) - errors[:, 0]
    return path.astype(sigma.dtype), sigma * jnp.sqrt(variances).astype(sigma.dtype)


@jit()
def _interval(mean: Array, stderr: Array, level: Array) -> tuple[Array, Array]:
    reach = stderr * ndtri(jnp.asarray((1 + level) / 2, stderr.dtype))
    return mean - reach, mean + reach


@jit(1)
def _ljung_box(fit: Arima, lags: int) -> Array:
    terms = jnp.count_nonzero(fit.ar, -1) + jnp.count_nonzero(fit.ma, -1)
    z = fit.residuals / fit.residual_stderr
    seen = ~jnp.isnan(z)
    n, z = seen.sum(-1), jnp.where(seen, z - jnp.nanmean(z, -1, keepdims=True), 0)

    def term(lag: Array) -> Array:
        pairs = seen & jnp.roll(seen, lag, -1) & (jnp.arange(z.shape[-1]) >= lag)
        correlation = jnp.sum(pairs * z * jnp.roll(z, lag, -1), -1) / jnp.sum(z * z, -1)
        return correlation**2 / pairs.sum(-1)

    statistic = n * (n + 2.0) * lax.map(term, jnp.arange(1, lags + 1)).sum(0)
    return gammaincc(jnp.where(lags > terms, lags - terms, jnp.nan) / 2, statistic / 2)


def ramp(times: Array, d: int) -> Array:
    """tᵈ/d!, whose dth difference is one."""
    return times**d / math.factorial(d)
