"""Logistic, softmax and nearest-neighbour regression, against statsmodels and scikit-learn."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from jaxfit import Status, linear

RNG = np.random.default_rng(0)
A, WEIGHTS = RNG.normal(size=(90, 3)), RNG.uniform(0.5, 2, 90)
ONES = np.ones(90)
LABELS = np.argmax(A + RNG.gumbel(size=A.shape), 1)


def test_maximum_likelihood_in_any_units():
    units = np.array([1e-20, 1, 1e20])
    peer = sm.Logit(LABELS == 0, sm.add_constant(A)).fit(disp=0, tol=1e-13)
    fit = linear.logistic(A * units, 1 * (LABELS == 0), weights=ONES, intercept=True)
    assert_allclose(np.r_[fit.intercept, fit.coef * units], peer.params)
    assert_allclose(fit.log_likelihood, peer.llf)
    peer = sm.MNLogit(LABELS, sm.add_constant(A)).fit(disp=0, tol=1e-13)
    fit = linear.softmax(A * units, LABELS, weights=ONES, intercept=True)
    assert_allclose(fit.probabilities(A * units), peer.predict())
    assert_allclose(fit.log_likelihood, peer.llf)


@pytest.mark.parametrize(
    ("method", "labels"), [(linear.logistic, 1 * (A[:, 0] > 0)), (linear.softmax, LABELS)]
)
def test_penalties_and_weights(method, labels):
    peer = LogisticRegression(solver="newton-cg", tol=1e-12).fit(A, labels, 2 * WEIGHTS)
    fit = method(A, labels, 0.5, weights=WEIGHTS, intercept=True)
    assert_allclose(fit.coef, peer.coef_.T.squeeze(), rtol=1e-7)
    assert_allclose(fit.intercept, peer.intercept_.squeeze(), rtol=1e-7)


def test_separation_agrees_with_a_linear_program():
    verdicts = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = rng.integers(-1, 2, (14, 3)) * 1.0 if seed % 2 else rng.normal(size=(14, 3))
        y = X[:, 0] + rng.normal(size=14) > 0
        leads = np.c_[X, np.ones(14)] * (2 * y - 1)[:, None]
        verdicts.append(linprog(-leads.sum(0), -leads, np.zeros(14), bounds=(-1, 1)).fun < -1e-9)
        rows = np.arange(90) % 14
        fit = linear.logistic(X[rows], 1 * y[rows], weights=ONES, intercept=True)
        assert fit.separable == verdicts[-1] == np.isnan(fit.coef).all() != fit.success
    assert 10 < sum(verdicts) < 50


def test_one_class_apart_or_absent_or_invalid():
    options = {"weights": ONES, "intercept": True}
    assert linear.softmax(A, np.where(A[:, 0] > 1, 2, LABELS % 2), **options).separable
    assert linear.softmax(A, 2 * (LABELS % 2), 1.0, classes=3, **options).separable
    assert linear.logistic(A, LABELS, **options).status == Status.BAD_DATA
    with pytest.raises(ValueError, match="from 0 to K"):
        linear.softmax(A, LABELS + 1)


def test_classes_that_barely_overlap_on_duplicate_columns():
    x, y = np.resize([-1, 1e-6, -1e-6, 1], 90), np.resize([0, 0, 1, 1], 90)
    fit = linear.logistic(np.c_[x, x, x], y, weights=ONES * (np.arange(90) < 4), intercept=True)
    assert_allclose(fit.coef.sum(), np.log(2e6), rtol=1e-5)


@pytest.mark.thorough
def test_a_few_crossed_labels_among_many_are_not_separable_in_float32():
    X = np.random.default_rng(0).normal(size=(20000, 3)).astype(np.float32)
    y = X[:, 0] > 0
    y[np.argsort(abs(X[:, 0]))[100:130]] ^= True
    peer = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-12, fit_intercept=False)
    assert_allclose(linear.logistic(X, y).coef[0], peer.fit(X.astype(float), y).coef_[0, 0], 1e-2)


def test_nearest_neighbours():
    y, queries, units = A[:, :2] ** 2, A[:7] + 0.3, np.array([1e-9, 1, 1e9])
    expected = KNeighborsRegressor(4).fit(A / A.std(0), y).predict(queries / A.std(0))
    fit = linear.nearest_neighbours(A * units, y, queries * units, 4, standardise=True)
    assert_allclose(fit.prediction, expected)
    queries[0, 0] = np.nan
    fit = linear.nearest_neighbours(A * units, y, queries * units, 4, standardise=True)
    assert not fit.success and np.isnan(fit.prediction).any(1).tolist() == [1] + [0] * 6


def test_equally_near_rows_are_taken_in_order():
    grid = np.indices((15, 15)).reshape(2, -1).T
    fit = linear.nearest_neighbours(grid, grid[:, 0], [[0, 0]], 225)
    assert_allclose(fit.indices[0], np.argsort(np.sum(grid**2, 1), kind="stable"))


@pytest.mark.parametrize("layout", ["spread", "tied", "one far row"])
def test_screening_many_rows_loses_no_neighbour(layout):
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(701, 3)), rng.normal(size=(70, 3))
    if layout == "tied":
        rows, queries = rows.round(), queries.round()
    rows[0] *= 1e9 if layout == "one far row" else 1
    nearest = np.argsort(np.sum((queries[:, None] - rows) ** 2, 2), kind="stable")[:, :5]
    assert_allclose(linear.nearest_neighbours(rows, rows[:, 0], queries).indices, nearest)
