import numpy as np
import pytest
import statsmodels.api as sm
from agreement import assert_agrees
from scipy import stats

import jaxfit as jf
from jaxfit.noise import AR1, Covariance


def series(count, rho=0.6):
    rng = np.random.default_rng(0)
    x, steps = rng.uniform(0, 5, count), np.arange(count)
    matrix = 0.04 * rho ** abs(steps[:, None] - steps)
    return x, rng.multivariate_normal(1 + 2 * x, matrix, method="cholesky"), matrix


def test_a_covariance_gives_generalised_least_squares(each_mode):
    x, y, matrix = series(30)
    result = jf.fit("a + b*x", x, y, noise=Covariance(matrix))
    peer = sm.GLS(y, sm.add_constant(x), matrix).fit()
    assert [*result.params.values()] == pytest.approx(peer.params)
    np.testing.assert_allclose(result.covariance, peer.normalized_cov_params, 1e-6)
    exact = stats.multivariate_normal.logpdf(y, peer.fittedvalues, matrix)
    assert result.log_likelihood == pytest.approx(exact)


def test_drift_agrees_with_an_autoregressive_regression():
    x, y, _ = series(1000)
    result = jf.fit("a + b*x", x, y, noise=AR1())
    peer = sm.GLSAR(y, sm.add_constant(x), 1).iterative_fit(20)
    assert result.noise_parameters["rho"] == pytest.approx(peer.model.rho[0], abs=0.006)
    np.testing.assert_allclose([*result.stderr.values()], peer.bse, 0.02)


def test_drift_is_generalised_least_squares_at_its_correlation():
    x, y, _ = series(60)
    result = jf.fit("a + b*x", x, y, noise=AR1())
    peer = sm.GLS(y, sm.add_constant(x), series(60, result.noise_parameters["rho"])[2]).fit()
    assert_agrees(result, peer.params, peer.bse)
    assert result.log_likelihood == pytest.approx(peer.llf, abs=1e-3)


@pytest.mark.parametrize(
    "matrix, options, message",
    [
        ([[1, 2, 0], [2, 1, 0], [0, 0, 1]], {}, "not positive definite"),
        (np.ones((3, 3)), {}, "not positive definite"),
        ([[1, 0.5, 0], [0, 1, 0], [0, 0, 1]], {}, "not symmetric"),
        (np.eye(4), {}, "shape"),
        (np.ones(3), {}, "square"),
        (np.eye(3), {"sigma": 1}, "leave out sigma"),
    ],
)
def test_a_bad_matrix_is_named(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        jf.fit("a*x", [1, 2, 3], [1, 2, 4], noise=Covariance(matrix), **options)
