import numpy as np
import pytest
import statsmodels.api as sm

import jaxfit as jf

X = np.arange(12.0)
Y = 2 * X + 1 + np.random.default_rng(0).normal(0, 2, 12)


@pytest.mark.parametrize("weights", [None, 1 + X])
def test_residuals_r_squared_and_correlation_are_those_of_statsmodels(weights):
    y, kept = np.where(X == 3, np.nan, Y), X != 3
    result = jf.fit("b + a*x + c", X, y, weights=weights, fixed={"c": 0}, nan_policy="omit")
    peer = sm.WLS(Y[kept], sm.add_constant(X[kept]), 1 if weights is None else weights[kept]).fit()
    np.testing.assert_allclose(result.residuals, np.insert(peer.resid, 3, np.nan))
    assert result.r_squared == pytest.approx(peer.rsquared)
    expected = peer.cov_params() / np.outer(peer.bse, peer.bse)
    np.testing.assert_allclose(result.correlation, np.pad(expected, (0, 1), constant_values=np.nan))


def test_complex_data_vary_about_their_complex_mean():
    y = Y + 1j * (50 - Y[::-1])
    result = jf.fit("(a + 1j*b)*x + 1j*c", X, y)
    np.testing.assert_allclose(result.residuals, y - result.predict(X))
    assert result.r_squared == pytest.approx(1 - result.rss / (len(y) * y.var()))


def test_each_row_tells_where_its_start_came_from():
    x, decay = np.linspace(0, 4, 20), "a*exp(-k*x)"
    y = 3 * np.exp(-x) + np.cos(50 * x) / 100
    batch = jf.fit_batch(decay, x, [y, y], {"a": 1, "k": np.array([1, -1e4])})
    assert batch.origin.tolist() == batch.to_frame()["origin"].tolist() == ["given", "rescue"]
    assert "rescued" in repr(batch[1]) and jf.fit(decay, x, y).origin == "search"
