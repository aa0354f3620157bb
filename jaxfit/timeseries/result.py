"""A fitted ARIMA model and its forecasts."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxfit.arrays import is_traced, pytree_class, static, whole
from jaxfit.criteria import Criteria
from jaxfit.linear.data import Outcome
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
        return self._ahead(h)[0]

    def forecast_stderr(self, h: int) -> Array:
        """The standard deviations of their errors, taking the fitted model as true."""
        return self._ahead(h)[1]

    def forecast_interval(self, h: int, level: float = 0.95) -> tuple[Array, Array]:
        """`(low, high)`, between which each value falls with probability `level`."""
        if not is_traced(level) and not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        mean, stderr = self._ahead(h)
        reach = stderr * ndtri(jnp.asarray((1 + level) / 2, stderr.dtype))
        return mean - reach, mean + reach

    def _ahead(self, h: int) -> tuple[Array, Array]:
        return _forecast(self.end, self.mean, self.sigma, self.d, whole(h, "h", 1))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _forecast(end: End, mean: Array, sigma: Array, d: int, h: int) -> tuple[Array, Array]:
    if mean.ndim:
        return jax.vmap(lambda *one: _forecast(*one, d, h))(end, mean, sigma)

    def step(belief: Belief, _: None) -> tuple[Belief, Any]:
        return advance(end.system, belief, jnp.zeros_like(end.time), jnp.asarray(MISSING))

    errors, variances = lax.scan(step, end.belief, length=h)[1]
    path = end.origin + mean * ramp(end.time + jnp.arange(h), d) - errors[:, 0]
    return path.astype(sigma.dtype), sigma * jnp.sqrt(variances).astype(sigma.dtype)


def ramp(times: Array, d: int) -> Array:
    """tᵈ/d!, whose dth difference is one."""
    return times**d / math.factorial(d)
