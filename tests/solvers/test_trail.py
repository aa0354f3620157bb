"""Ends where the Jacobian is singular: minima succeed, and parameters that ran away do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_cases import thorough
from scipy import optimize

import jaxfit as jf

T = np.arange(1, 11) / 10


def from_each(residual, starts):
    return jax.vmap(lambda start: jf.least_squares(residual, start))(np.array(starts, float))


def test_box_3d_succeeds_only_at_its_root():
    def residual(p):
        return jnp.exp(-T * p[0]) - jnp.exp(-T * p[1]) - p[2] * (np.exp(-T) - np.exp(-10 * T))

    ends = from_each(residual, np.outer(np.geomspace(1, 100, 41), [0, 10, 20]))
    assert ends.success[0] and not ends.success[20]
    np.testing.assert_array_equal(ends.status, np.where(ends.value < 1e-20, 0, jf.Status.RUNAWAY))


@pytest.mark.parametrize(
    "residual",
    [
        lambda p: jnp.array([1e4 * p[0] * p[1] - 1, jnp.exp(-p[0]) + jnp.exp(-p[1]) - 1.0001]),
        thorough(lambda p: jnp.array([jnp.tanh(p[1] / 100) - 2, p[0] - 1])),
        thorough(lambda p: jnp.array([jnp.exp(-p[1]), p[0]])),
        thorough(lambda p: jnp.array([1 + 1 / p[1], p[0] - 1])),
    ],
)
def test_a_minimum_at_infinity(residual):
    assert jf.least_squares(residual, np.array([0, 100.0])).status == jf.Status.RUNAWAY


def test_saturation_runs_away_exactly_when_the_data_curve_upwards():
    rows = T + np.random.default_rng(0).normal(0, 0.02, (100, 10))
    ends = jax.vmap(lambda y: jf.least_squares(lambda p: p[0] * T / (p[1] + T) - y, np.ones(2)))(
        rows
    )
    upwards = np.linalg.lstsq(np.c_[T, T**2], rows.T)[0][1] > 0
    np.testing.assert_array_equal(ends.status, np.where(upwards, jf.Status.RUNAWAY, 0))


def test_large_or_undetermined_answers_are_no_runaways():
    design = np.c_[np.vander(T + 100, 4), T + 100]
    rows = np.random.default_rng(0).normal(size=(100, 10)) * np.geomspace(1e-6, 1e12, 100)[:, None]
    ends = jax.vmap(lambda y: jf.least_squares(lambda p: design @ p - y, np.zeros(5)))(rows)
    assert ends.success.all()


def test_a_minimum_where_a_column_vanishes():
    ends = from_each(lambda p: (p - np.array([0, 5])) ** 2 + 1, [[1, 1], [-3, 9], [0.1, 4]])
    assert ends.success.all()
    np.testing.assert_allclose(ends.x, [[0, 5]] * 3, atol=1e-6)


def test_the_trigonometric_problem_ends_at_a_local_minimum():
    def residual(x):
        return 10 - jnp.cos(x).sum() + np.arange(1, 11) * (1 - jnp.cos(x)) - jnp.sin(x)

    end = jf.least_squares(residual, np.ones(10))
    peer = optimize.least_squares(jax.jit(residual), end.x + 1e-4, gtol=1e-14, ftol=1e-14)
    assert end.success and np.isclose(end.value, peer.cost, 1e-8, 0)
