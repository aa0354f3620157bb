import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxfit as jf
from jaxfit.selection import nested_test

RNG = np.random.default_rng(0)
X = np.linspace(0, 2, 15)
A, Y = np.vander(X, 4, increasing=True), 1 + X + 0.3 * X**2 + RNG.normal(0, 0.1, (2, 15))
LINE, CUBIC = "a + b*x", "a + b*x + c*x^2 + d*x^3"


def test_estimated_noise_gives_the_f_test_of_statsmodels():
    peers = [sm.WLS(y, A, 1 + X).fit().compare_f_test(sm.WLS(y, A[:, :2], 1 + X).fit()) for y in Y]
    one = nested_test(*(jf.fit(model, X, Y[0], weights=1 + X) for model in (LINE, CUBIC)))
    assert (one.statistic, one.p_value, one.dof) == pytest.approx(peers[0]) and one.kind == "F"
    many = nested_test(*(jf.fit_batch(model, X, Y, weights=1 + X) for model in (LINE, CUBIC)))
    np.testing.assert_allclose(many[:2], np.transpose(peers)[:2])
    linear = nested_test(*(jf.linear.lstsq(A[:, :k], Y[0], weights=1 + X) for k in (2, 4)))
    assert linear[:2] == pytest.approx(peers[0][:2])


def test_counts_give_the_likelihood_ratio():
    y = RNG.poisson(20 * np.exp(X / 2))
    drop = np.subtract(*(sm.GLM(y, A[:, :k], sm.families.Poisson()).fit().deviance for k in (2, 4)))
    test = nested_test(*(jf.fit(f"exp({model})", X, y, loss="poisson") for model in (LINE, CUBIC)))
    assert test[:2] == pytest.approx((drop, stats.chi2.sf(drop, 2)), rel=1e-6)


@pytest.mark.parametrize(
    ("larger", "message"),
    [
        ({"model": "a*x"}, "swap them"),
        ({"y": Y[1]}, "different values of y"),
        ({"sigma": 0.1}, "different noise"),
        ({"weights": 1 + X}, "different noise"),
        ({"model": "a*x^5 + b*x^6 + c*x^7"}, "fits worse"),
    ],
)
def test_fits_that_are_not_nested_are_refused(larger, message):
    with pytest.raises(ValueError, match=message):
        nested_test(jf.fit(LINE, X, Y[0]), jf.fit(**{"model": CUBIC, "x": X, "y": Y[0]} | larger))
