"""Drawing series from an ARIMA model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array, floating, is_traced, whole
from jaxfit.backend.compile import blocking_jit
from jaxfit.linalg import matmul
from jaxfit.timeseries.kalman import resized, shift, stationary


def simulate(
    key: Array,
    n: int,
    *,
    ar: Values = (),
    ma: Values = (),
    d: int = 0,
    mean: Values | None = None,
    intercept: Values | None = None,
    sigma2: Values = 1.0,
    batch: int | tuple[int, ...] = (),
) -> Array:
    """Draw w(t) = intercept + Σarᵢ·w(t − i) + ε(t) + Σmaⱼ·ε(t − j), and sum it `d` times.

    The result has shape (*batch, n). w starts in its stationary distribution, so nothing
    need be discarded. Give its `mean` or the `intercept`, which is mean·(1 − Σar).

    Examples:
        >>> jf.timeseries.simulate(jax.random.key(0), 3, ar=[0.5], intercept=1, sigma2=0).tolist()
        [2.0, 2.0, 2.0]
    """
    if mean is not None and intercept is not None:
        raise ValueError("give mean or intercept, not both: intercept = mean·(1 − Σar)")
    ar, ma = as_array(ar, "ar"), as_array(ma, "ma")
    if ar.ndim > 1 or ma.ndim > 1:
        raise ValueError(f"ar and ma must be vectors, but have shapes {ar.shape} and {ma.shape}")
    given = {"mean": mean, "intercept": intercept, "sigma2": sigma2}
    numbers = [as_array(0 if a is None else a, name, 0) for name, a in given.items()]
    sizes = [whole(k, "batch") for k in (batch if isinstance(batch, tuple) else [batch])]
    y = _draw(key, ar.ravel(), ma.ravel(), *numbers, (whole(n, "n", 1), *sizes), whole(d, "d"))
    if not is_traced(y) and not np.isfinite(np.asarray(y)).all():
        raise ValueError(
            "the model must be finite, with sigma2 ≥ 0 and a stationary ar (for a unit root use "
            f"d), but ar = {ar}, ma = {ma} and sigma2 = {sigma2}"
        )
    return y


@blocking_jit(6, 7)
def _draw(
    key: Array,
    ar: Array,
    ma: Array,
    mean: Array,
    intercept: Array,
    sigma2: Array,
    shape: tuple[int, ...],
    d: int,
) -> Array:
    dtype, size = floating(*(a for a in (ar, ma) if a.size)), max(len(ar), len(ma) + 1)
    ar, loading = resized(ar.astype(dtype), size), resized(jnp.append(1, ma.astype(dtype)), size)
    partials, lower = [], ar
    for _ in range(size):  # Levinson's recursion, backwards
        partials.append(lower[-1])
        lower = (lower[:-1] + lower[-1] * lower[-2::-1]) / (1 - lower[-1] ** 2)
    rows = stationary(jnp.arctanh(jnp.stack(partials[::-1])), loading)[1]

    def step(state: Array, noise: Array) -> tuple[Array, Array]:
        return shift(state, -1) + jnp.outer(ar, state[0]) + jnp.outer(loading, noise), state[0]

    noise = jax.random.normal(key, (size + shape[0], *shape[1:]), dtype)
    noise = noise.reshape(len(noise), -1)
    w = lax.scan(step, matmul(rows.T, noise[:size]), noise[size:])[1]
    y = (mean + intercept / (1 - ar.sum()) + jnp.sqrt(sigma2) * w).astype(dtype)
    for _ in range(d):
        y = y.cumsum(0)
    return y.T.reshape(*shape[1:], shape[0])
