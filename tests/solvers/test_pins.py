"""A tiny sigma pins a point. The answer is that of the constrained problem."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import jaxfit as jf

X = np.linspace(0.1, 4, 30)
Y = 2 * np.exp(-0.7 * X) + 0.02 * np.random.default_rng(0).normal(size=30)
RATIOS = [1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-14]


def constrained(pins):
    """k and its error, with the linear parameters eliminated through the pins."""

    def residual(k):
        design = np.column_stack([np.exp(-k * X), np.ones(30)])[:, : len(pins)]
        return (design @ np.linalg.solve(design[pins], Y[pins]) - Y) / 0.02

    found = least_squares(residual, [1.0], "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15)
    return found.x[0], 1 / np.linalg.norm(found.jac), 2 * found.cost


def sigma(pins, ratio):
    return 0.02 * np.where(np.isin(np.arange(30), pins), ratio, 1)


@pytest.mark.parametrize(("model", "pins"), [("a*exp(-k*x)", [0]), ("a*exp(-k*x) + c", [3, 20])])
def test_a_fit_through_pinned_points(model, pins):
    k, stderr, rss = constrained(pins)
    for ratio in RATIOS:
        result = jf.fit(model, X, Y, np.ones(len(pins) + 1), sigma=sigma(pins, ratio))
        assert abs(result.params["k"] - k) < 1e-4 * stderr
        assert result.stderr["k"] == pytest.approx(stderr, rel=1e-3)
        assert result.rss == pytest.approx(rss, rel=1e-4)
        assert result.steps < (250 if ratio == 1e-4 else 150)


@pytest.mark.thorough
def test_a_batch_and_the_core_honour_pins_too():
    k, stderr, _ = constrained([17])
    sigmas = np.array([sigma([17], ratio) for ratio in RATIOS])
    batch = jf.fit_batch("a*exp(-k*x)", X, np.tile(Y, (6, 1)), [1, 1], sigma=sigmas)
    np.testing.assert_allclose(batch.params["k"], k, atol=1e-4 * stderr)
    for each in sigmas:
        found = jf.least_squares(
            lambda p, s: (p[0] * jnp.exp(-p[1] * X) - Y) / s, np.ones(2), (each,)
        )
        assert found.success and abs(found.x[1] - k) < 1e-4 * stderr


def test_pins_that_disagree_keep_their_whole_weight():
    x, y = np.append(X, X[0]), np.append(Y, Y[0] + 0.01)
    result = jf.fit("a*exp(-k*x)", x, y, [1, 1], sigma=np.append(sigma([0], 1e-7), 4e-9))
    assert result.predict(X[0]) == pytest.approx(Y[0] + 0.002, rel=1e-9)
    assert result.rss == pytest.approx(0.01**2 / (2e-9**2 + 4e-9**2), rel=1e-6)


@pytest.mark.thorough
def test_a_pin_among_more_points_than_are_fitted_in_one_piece():
    x = np.linspace(0.1, 4, 70_000)
    y, pin = 2 * np.exp(-0.7 * x) + 0.02 * np.random.default_rng(1).normal(size=x.size), 30_000
    expected = jf.fit("a*exp(-k*x)", x - x[pin], y, {"k": 1}, fixed={"a": y[pin]}, sigma=0.02)
    for ratio in 1e-8, 1e-11, 1e-14:
        sigma = np.where(x == x[pin], 0.02 * ratio, 0.02)
        found = jf.fit("a*exp(-k*x)", x, y, [1, 1], sigma=sigma)
        assert abs(found.params["k"] - expected.params["k"]) < 1e-3 * expected.stderr["k"]
