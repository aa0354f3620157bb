import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxfit as jf
from jaxfit.uncertainty import covariance, standard_errors

T = np.linspace(0, 3, 20)
Y = 2 * np.exp(-T) + np.random.default_rng(0).normal(0, 0.05, (3, 20))


def residual(p, y):
    return p[0] * jnp.exp(-p[1] * T) - y


def test_covariance_matches_curve_fit_under_jit_and_vmap():
    @jax.jit
    @jax.vmap
    def both(y):
        solution = jf.least_squares(residual, np.ones(2), (y,))
        return [covariance(residual, solution, (y,), absolute=known) for known in (False, True)]

    for known, matrices in enumerate(both(np.vstack([Y, Y[0] * np.nan]))):
        for y, matrix in zip(Y, matrices, strict=False):
            _, expected = optimize.curve_fit(
                lambda t, a, k: a * np.exp(-k * t), T, y, absolute_sigma=known, ftol=1e-14
            )
            np.testing.assert_allclose(matrix, expected, 1e-5)
        assert np.isnan(matrices[-1]).all()


def test_a_bound_holds_its_parameter():
    basis = np.exp(-0.5 * T)
    a = basis @ Y[0] / (basis @ basis)
    errors = standard_errors(residual, np.array([a, 0.5]), (Y[0],), bounds=(None, [9, 0.5]))
    expected = np.sqrt(np.sum((a * basis - Y[0]) ** 2) / 19 / (basis @ basis))
    np.testing.assert_allclose(errors, [expected, np.nan], 1e-12)


@pytest.mark.parametrize("slope", [0.0, 1.0], ids=["unused", "redundant"])
def test_undetermined_parameters_have_infinite_variance(slope):
    def line(p):
        return p[0] + (p[1] + p[2]) * T * slope - Y[0]

    variances = np.diag(covariance(line, np.ones(3), absolute=True))
    design = np.vander(T, 1 + int(slope), increasing=True)
    np.testing.assert_allclose(variances, [np.linalg.inv(design.T @ design)[0, 0], np.inf, np.inf])


def test_the_gradient_of_a_variance_matches_its_formula():
    def variance(t):
        return covariance(lambda p: p * t - Y[0], 1.0, absolute=True)[0, 0]  # 1/Σt²

    np.testing.assert_allclose(jax.jit(jax.grad(variance))(T), -2 * T / (T @ T) ** 2, atol=1e-14)


def test_errors_in_a_loop_compile_once(compilations):
    counts = []
    for y in Y:
        standard_errors(
            lambda p, y: residual(p, y), jf.least_squares(residual, np.ones(2), (y,)), (y,)
        )
        counts.append(len(compilations))
    assert counts[0] == counts[-1]
