"""Least squares whose minimum is on a kink."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_cases import thorough
from scipy import optimize, stats

import jaxfit as jf

X, BROKEN = np.linspace(0, 10, 30), "a + b*x + c*maximum(x - d, 0)"
ROWS = 1 + 0.7 * X - 1.5 * np.maximum(X - 5, 0) + np.random.default_rng(0).normal(0, 0.3, (200, 30))


def least_rss(y, bend):
    return np.linalg.lstsq(np.c_[X**0, X, np.maximum(X - bend, 0)], y)[1][0]


def is_minimum(y, bend, rss):
    """Whether no bend nearby does better, by linear least squares at each."""
    nearby = [least_rss(y, bend + move) for move in (-1e-4, 0, 1e-4)]
    return np.isclose(rss, nearby[1], 1e-8, 0) and nearby[1] <= min(nearby) * (1 + 1e-9)


def bent_on_a_point():
    sides = [[least_rss(y, X[15] + move) for move in (-1e-4, 0, 1e-4)] for y in ROWS]
    return ROWS[np.argmin(sides, 1) == 1][0]


def test_a_batch_of_broken_lines():
    result = jf.fit_batch(BROKEN, X, ROWS, [1, 1, -1, 4])
    assert result.success.all() and all(
        map(is_minimum, ROWS, result.params["d"], result.rss, strict=False)
    )
    on_point = abs(result.params["d"][:, None] - X).min(1) < 1e-7
    errors = result.stderr["d"]
    assert on_point.sum() >= 5
    assert np.median(errors[on_point]) == pytest.approx(np.median(errors[~on_point]), rel=0.2)


def test_the_profile_of_a_bend_on_a_point():
    y = bent_on_a_point()
    result = jf.fit(BROKEN, X, y, [1, 1, -1, 4])
    assert result.params["d"] == pytest.approx(X[15], abs=1e-7)
    limit = result.rss * (1 + stats.t.ppf(0.975, 26) ** 2 / 26)
    ends = [optimize.brentq(lambda d: least_rss(y, d) - limit, X[15], far) for far in (3, 7)]
    np.testing.assert_allclose(result.confidence_intervals(method="profile")["d"], ends, atol=1e-3)


def test_a_bend_that_the_rows_share():
    y = bent_on_a_point() * np.arange(1.0, 4)[:, None]
    result = jf.fit_batch(BROKEN, X, y, [1, 1, -1, 4], shared="d")
    np.testing.assert_allclose(result.params["d"], X[15], atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "solver",
    [
        jf.solvers.LevenbergMarquardt(),
        thorough(jf.solvers.TrustRegion()),
        thorough(jf.solvers.GaussNewton()),
    ],
)
def test_a_kink_across_the_axes(solver):
    def residual(p):
        return jnp.array([1 + jnp.abs(p[0] - 2 * p[1]), p[0] - 2.1, p[1] - 0.8])

    starts = np.random.default_rng(0).normal(0, 3, (20, 2))
    ends = jax.vmap(lambda start: jf.least_squares(residual, start, solver=solver))(starts)
    assert ends.success.all()
    np.testing.assert_allclose(ends.x, [[2, 1]] * 20, atol=1e-6)


@pytest.mark.thorough
def test_kinks_that_meet_on_a_bound():
    def residual(p):
        return jnp.append(1 + jnp.abs(p[:2] - p[2]), p - np.array([1.1, 0.8, 1]))

    starts = np.random.default_rng(0).uniform(-3, 0.5, (20, 3))
    ends = jax.vmap(lambda start: jf.least_squares(residual, start, bounds=(-9, 0.9)))(starts)
    assert ends.success.all()
    np.testing.assert_allclose(ends.x, 0.9, atol=1e-6)


def test_the_edge_of_a_jump_is_no_kink():
    end = jf.least_squares(lambda p: jnp.where(p < 1, 3 - p, 5 + p), 0.0)
    assert end.status == jf.Status.STALLED


@pytest.mark.thorough
def test_a_minimum_on_a_kink_has_no_derivative():
    def best(target):
        return jf.least_squares(lambda p: jnp.array([1 + jnp.abs(p), p - target]), 3.0).x

    values, slopes = jax.vmap(jax.value_and_grad(best))(np.array([0.5, 2]))
    np.testing.assert_allclose([values, slopes], [[0, 0.5], [np.nan, 0.5]], atol=1e-8)
