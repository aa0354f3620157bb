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


def normal(p, y):
    return jf.losses.gaussian_nll(y, p["mean"], p["sigma"])


def test_a_likelihood_has_the_textbook_errors_and_they_cover():
    @jax.jit
    @jax.vmap
    def estimate(y):
        bounds = {"mean": None, "sigma": 0}, None
        solution = jf.minimize(normal, {"mean": 0.0, "sigma": 1e-6}, (y,), bounds=bounds)
        return solution.x, standard_errors(normal, solution, (y,), bounds=bounds)

    rows = np.random.default_rng(0).normal(3e-6, 2e-6, (2000, 100))
    found, errors = estimate(rows)
    for name, truth, information in ("mean", 3e-6, 100), ("sigma", 2e-6, 200):
        np.testing.assert_allclose(errors[name], rows.std(1) / information**0.5, 1e-7)
        assert np.mean(abs(found[name] - truth) < 1.96 * errors[name]) > 0.92


def test_a_hessian_with_held_redundant_and_unused_parameters():
    def nll(p):
        return jnp.sum((p[0] + p[1] * p[2] * T + p[3] * T**2 - Y[0]) ** 2) / 2

    bounds = None, [None, None, None, 0, None]
    solution = jf.minimize(nll, np.array([1, 1, -2, -1, 0.5]), bounds=bounds)
    variance = np.linalg.inv(np.vander(T, 2).T @ np.vander(T, 2))[1, 1]
    matrix = covariance(nll, solution, bounds=bounds)
    np.testing.assert_allclose(np.diag(matrix), [variance, np.inf, np.inf, np.nan, np.inf], 1e-6)
    assert np.isnan(matrix[0, 1:]).all()


def test_a_bare_point_of_a_scalar_must_be_a_minimum():
    errors = jax.vmap(lambda x: standard_errors(lambda x: 50 * jnp.cos(x), x))
    np.testing.assert_allclose(errors(np.array([np.pi, 2.5, 0])), [50**-0.5, np.nan, np.nan])
    with pytest.raises(ValueError, match="one residual or a negative log-likelihood"):
        standard_errors(jnp.cos, np.pi, absolute=True)


def test_a_scalar_residual_stays_a_residual():
    def residual(x):
        return x**2 - 4

    error = standard_errors(residual, jf.least_squares(residual, 1.0), absolute=True)
    assert np.isclose(error, 1 / 4)


def test_an_aux_is_not_taken_for_residuals():
    def residual(mean):
        return (mean - np.array([1.0, 2.0]), mean - 6), 100 * mean

    solution = jf.least_squares(residual, 0.0, has_aux=True)
    for function in residual, lambda mean: residual(mean)[0]:
        error = jf.uncertainty.standard_errors(function, solution)
        assert error == pytest.approx(np.std([1, 2, 6], ddof=1) / 3**0.5)
