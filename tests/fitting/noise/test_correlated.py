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


@pytest.mark.parametrize("count", [34, 101])
def test_a_larger_covariance_is_inverted_by_halves(count):
    x, y, matrix = series(count, 0.99)
    result = jf.fit("a + b*x", x, y, [0, 0], noise=Covariance(matrix))
    peer = sm.GLS(y, sm.add_constant(x), matrix).fit()
    assert [*result.params.values()] == pytest.approx(peer.params)
    np.testing.assert_allclose(result.covariance, peer.normalized_cov_params, 1e-6)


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


@pytest.mark.parametrize("lost", [slice(1, None, 2), slice(0, None, 3), slice(50, 150)])
def test_drift_carries_on_across_lost_points(lost):
    x, y, _ = series(400, 0.8)
    y[lost] = np.nan
    result, kept = jf.fit("a + b*x", x, y, noise=AR1(), nan_policy="omit"), ~np.isnan(y)
    rho = result.noise_parameters["rho"]
    assert rho == pytest.approx(0.8, abs=0.08)
    matrix = rho ** abs(np.subtract.outer(*[np.flatnonzero(kept)] * 2))
    peer = sm.GLS(y[kept], sm.add_constant(x[kept]), matrix).fit()
    assert_agrees(result, peer.params, peer.bse)
    assert result.log_likelihood == pytest.approx(peer.llf, abs=1e-3)


@pytest.mark.thorough
def test_a_batch_drifts_across_its_own_gaps(each_mode):
    x, y, _ = series(40)
    weights = np.random.default_rng(0).random((3, 40)) > 0.3
    batch = jf.fit_batch("a + b*x", x, [y] * 3, [1, 1], noise=AR1(), weights=weights)
    alone = jf.fit("a + b*x", x, np.ma.array(y, mask=~weights[2]), [1, 1], noise=AR1())
    assert batch[2].confidence_intervals()["a"] == pytest.approx(
        alone.confidence_intervals()["a"], rel=1e-3
    )


def test_a_covariance_is_cut_to_the_points_in_use():
    x, y, matrix = series(30)
    y = np.ma.array(y, mask=np.arange(30) % 4 == 1)
    result, kept = jf.fit("a + b*x", x, y, noise=Covariance(matrix)), ~y.mask
    cut = jf.fit("a + b*x", x[kept], y.data[kept], noise=Covariance(matrix[kept][:, kept]))
    assert result.stderr == pytest.approx(cut.stderr) and result.aic == pytest.approx(cut.aic)
    with pytest.raises(ValueError, match="same points"):
        jf.fit_batch("a + b*x", x, np.ma.stack([y, y[::-1]]), noise=Covariance(matrix))
