"""A fitted ARIMA model and its forecasts."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxfit.criteria import Criteria
from jaxfit.linear.data import Outcome, result_class, static
from jaxfit.timeseries.kalman import MISSING, Belief, System, advance


class End(NamedTuple):
    """Where the filter stopped, for the series less origin + mean·tᵈ/d!."""

    system: System
    belief: Belief
    origin: Array
    time: Array


@result_class
class Arima(Outcome, Criteria):
    """w(t) = intercept + Σarᵢ·w(t − i) + ε(t) + Σmaⱼ·ε(t − j), where w is y differenced d times.

    Every field has the leading axes of `y`. The standard errors come from the Hessian of the
    log-likelihood, and are infinite where that does not determine the coefficients.

    Attributes:
        mean: E[w]: the level if d = 0, and the drift for each step if d = 1.
        intercept: mean·(1 − Σar). Both are zero without a constant.
        sigma: The maximum-likelihood standard deviation of ε; `sigma2` is its square.
        residuals: The errors of predicting each y from earlier ones, shaped like `y`.
            They are NaN at missing values and at the first d observations.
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
    residuals: Array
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
        return _forecast(self, whole(h, "h", 1))[0]

    def forecast_stderr(self, h: int) -> Array:
        """The standard deviations of their errors, taking the fitted model as true."""
        return _forecast(self, whole(h, "h", 1))[1]

    def forecast_interval(self, h: int, level: float = 0.95) -> tuple[Array, Array]:
        """`(low, high)`, between which each value falls with probability `level`."""
        if not isinstance(level, jax.core.Tracer) and not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        mean, stderr = _forecast(self, whole(h, "h", 1))
        reach = stderr * ndtri(jnp.asarray((1 + level) / 2, stderr.dtype))
        return mean - reach, mean + reach


@functools.partial(jax.jit, static_argnums=1)
def _forecast(fit: Arima, h: int) -> tuple[Array, Array]:
    def one(end: End, mean: Array, sigma: Array) -> tuple[Array, Array]:
        def step(belief: Belief, _: None) -> tuple[Belief, Any]:
            return advance(end.system, belief, jnp.zeros_like(mean), jnp.asarray(MISSING))

        errors, variances = lax.scan(step, end.belief, length=h)[1]
        path = end.origin + mean * ramp(end.time + jnp.arange(h), fit.d) - errors[:, 0]
        return path.astype(sigma.dtype), sigma * jnp.sqrt(variances).astype(sigma.dtype)

    for _ in fit.status.shape:
        one = jax.vmap(one)
    return one(fit.end, fit.mean.astype(fit.end.time.dtype), fit.sigma)


def ramp(times: Array, d: int) -> Array:
    """tᵈ/d!, whose dth difference is one."""
    return times**d / math.factorial(d)


def whole(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
