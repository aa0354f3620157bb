"""Least squares on some of the columns, against statsmodels and brute force."""

import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from linear_cases import problem
from numpy.testing import assert_allclose

from jaxfit import linear


def test_nested_fits():
    A, y, _ = problem()
    A[:, 2] = A[:, 0] - A[:, 1]
    fits = linear.nested(A, y, intercept=True)
    for k, used in enumerate([[0], [0, 1], [0, 1], [0, 1, 3], [0, 1, 3, 4]]):
        peer = sm.OLS(y, sm.add_constant(A[:, used])).fit()
        assert np.flatnonzero(fits.coef[k]).tolist() == used
        assert_allclose(np.r_[fits.intercept[k], fits.coef[k, used]], peer.params)
        assert_allclose([fits.rss[k], fits.aic[k]], [peer.ssr, peer.aic + 2])


@pytest.mark.thorough
def test_best_subset():
    for seed in range(4):
        A, y, _ = problem(12, 11, seed)
        A[:, 0], A[:, 1] = A[:, 2], 0
        subsets = map(list, itertools.combinations(range(11), 3))
        least = min(np.sum((A[:, s] @ np.linalg.lstsq(A[:, s], y)[0] - y) ** 2) for s in subsets)
        fit = linear.best_subset(A, y, 3)
        assert np.count_nonzero(fit.coef) == 3
        assert_allclose(np.sum((fit.predict(A) - y) ** 2), least)
    with pytest.raises(ValueError, match="5,000,000"):
        linear.best_subset(np.ones((3, 60)), np.ones(3), 10)


def test_threshold():
    A, y, _ = problem()
    y = A @ [2, 0, 0.3, -1, 0] + 0.01 * y
    peer = sm.OLS(y, sm.add_constant(A[:, [0, 3]])).fit()
    fit = linear.threshold(A, y, 0.5, coef=[1, 1, 0, 1, 0], repeat=True, intercept=True)
    assert np.flatnonzero(fit.coef).tolist() == [0, 3]
    assert_allclose(np.r_[fit.intercept, fit.coef[::3]], peer.params)
    assert_allclose(np.r_[fit.intercept_stderr, fit.stderr[::3]], peer.bse)


def test_nested_fits_see_a_dependence_that_cancels():
    A, y, _ = problem()
    A[:, :2] += 1e5 * A[:, 4:]
    A[:, 2] = A[:, 1] - A[:, 0]
    assert linear.nested(A, y, intercept=True).rank.tolist() == [2, 3, 3, 4, 5]
