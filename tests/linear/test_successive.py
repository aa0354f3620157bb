"""ℓ1 and ℓ∞ fits of nonlinear models, against closed forms and SciPy's SLSQP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

from jaxfit import Status
from jaxfit.drivers.loop import run
from jaxfit.linear.successive import SuccessiveLinear
from jaxfit.solvers.residuals import Residuals

NORMS = pytest.mark.parametrize("p", [1, np.inf])
T = np.linspace(0, 4, 30)
OPEN = np.full(3, -np.inf), np.full(3, np.inf)


def decay(x):
    return x[0] * jnp.exp(-x[1] * T) + x[2]


@functools.partial(jax.jit, static_argnums=0)
def fit_decay(p, y, start, bounds, weights, units):
    problem = Residuals(lambda x: weights * (decay(x * units) - y), len(T), bounds=bounds)
    return run(SuccessiveLinear(p=p), problem, start)


def fit(p, y, start=(1.0, 1.0, 0.0), bounds=OPEN, weights=1.0, units=1.0):
    return fit_decay(
        p, y, np.array(start) / units, bounds, weights * np.ones(30), units * np.ones(3)
    )


def noisy(seed):
    return 3 * np.exp(-1.3 * T) + 0.5 + 0.1 * np.random.default_rng(seed).standard_t(2, 30)


def polished(p, y, x, bounds=OPEN, kept=slice(None)):
    """The least value that SLSQP finds from x, on the smooth form with slack variables."""

    def residual(x):
        return (x[0] * np.exp(-x[1] * T) + x[2] - y)[kept]

    slack = np.abs(residual(x)) if p == 1 else np.abs(residual(x)).max(keepdims=True)
    found = minimize(
        lambda v: v[3:].sum(),
        np.r_[x, slack + 0.01],
        method="SLSQP",
        bounds=[*zip(*bounds, strict=True)] + [(0, None)] * len(slack),
        constraints={
            "type": "ineq",
            "fun": lambda v: np.r_[v[3:] - residual(v), v[3:] + residual(v)],
        },
        options={"ftol": 1e-13},
    )
    return np.linalg.norm(residual(found.x), p)


@NORMS
@pytest.mark.parametrize("bounded", [False, True])
def test_no_nearby_point_is_better(p, bounded):
    bounds = (np.array([0, 0, 0.6]), np.array([np.inf, 1.1, 5])) if bounded else OPEN
    for seed in range(6):
        state = fit(p, noisy(seed), bounds=bounds)
        assert state.status == Status.CONVERGED
        assert np.all((state.x >= bounds[0]) & (state.x <= bounds[1]))
        assert state.value <= polished(p, noisy(seed), np.array(state.x), bounds) * (1 + 1e-10)


@NORMS
def test_units_zero_rows_and_exact_fits(p):
    plain = fit(p, noisy(0))
    units = np.array([1e-12, 1e9, 1e30])
    scaled = fit(p, noisy(0), weights=1e-40, units=units)
    np.testing.assert_allclose(scaled.x * units, plain.x, rtol=1e-7)
    kept = np.arange(30) % 3 > 0
    masked = fit(p, noisy(0), weights=kept)
    assert masked.status == scaled.status == Status.CONVERGED
    assert masked.value <= polished(p, noisy(0), np.array(masked.x), kept=kept) * (1 + 1e-10)
    exact = fit(p, 3 * np.exp(-1.3 * T))
    assert exact.status == Status.CONVERGED
    np.testing.assert_allclose(exact.x, [3, 1.3, 0], atol=1e-12)


def test_a_huge_outlier_does_not_move_the_l1_fit():
    y = np.where(np.arange(30) == 11, 1e9, 3 * np.exp(-1.3 * T) + 0.5)
    state = fit(1, y)
    assert state.status == Status.CONVERGED
    np.testing.assert_allclose(state.x, [3, 1.3, 0.5], rtol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("p", "function", "answer"),
    [
        # On the unit circle, where the first residual is zero, the second is least at 45°.
        (1, lambda x: jnp.stack([10 * (x @ x - 1), 3 - x.sum()]), [0.5**0.5] * 2),
        # The two squared distances are equal on a line, and least at its middle.
        (np.inf, lambda x: jnp.stack([jnp.sum((x - 1) ** 2), jnp.sum((x - 3) ** 2)]), [2, 2]),
    ],
)
def test_an_optimum_that_is_not_a_vertex(p, function, answer):
    starts = np.random.default_rng(0).normal(size=(20, 2)) * 3
    solve = jax.vmap(lambda x: run(SuccessiveLinear(p=p), Residuals(function, 2), x))
    states = jax.jit(solve)(starts)
    assert np.all(states.status == Status.CONVERGED)
    np.testing.assert_allclose(states.x, np.tile(answer, (20, 1)), atol=1e-6)


@pytest.mark.thorough
def test_failures_are_reported():
    assert fit(1, noisy(0) * np.nan).status == Status.NOT_FINITE

    def cliff(x):
        return jnp.where(x < 1, 5 - x, jnp.nan)

    assert run(SuccessiveLinear(), Residuals(cliff, 1), jnp.zeros(1)).status == Status.STALLED
