"""Logistic, softmax and nearest-neighbour regression, against statsmodels and scikit-learn."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from linear_cases import thorough
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from jaxfit import Status, linear
from jaxfit.linear import neighbours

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
    peer = LogisticRegression(alpha=1e-12, solver="newton-cg", tol=1e-12, fit_intercept=False)
    assert_allclose(linear.logistic(X, y).coef[0], peer.fit(X.astype(float), y).coef_[0, 0], 1e-2)


def many_rows(classes):
    """Enough for L-BFGS to go first, on skewed and rare columns that it needs a Hessian for."""
    rng = np.random.default_rng(classes)
    X = np.c_[rng.lognormal(size=(4000, 5)), rng.random((4000, 12)) < 0.05]
    logits = X @ rng.normal(0, 0.3, (17, classes))
    return X, np.argmax(logits + rng.gumbel(size=logits.shape), 1)


@pytest.mark.parametrize("classes", [3, thorough(2), thorough(6)])
def test_many_rows_reach_the_maximum_to_rounding(classes):
    X, y = many_rows(classes)
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-13)
    fit = linear.softmax(X, y, intercept=True)
    assert_allclose(fit.coef[:, 1:] - fit.coef[:, :1], peer.params[1:], atol=1e-10)
    assert_allclose(fit.log_likelihood, peer.llf, rtol=1e-13)


@pytest.mark.thorough
def test_many_rows_in_a_batch_with_failures_and_derivatives():
    X, y = many_rows(2)
    apart = np.where(X[:, -1], 1, y)  # one rare column then predicts its rows without error

    def fit(y, lam):
        return linear.logistic(X, y, lam, intercept=True)

    fits = jax.vmap(fit)(np.stack([y, apart, apart, 2 * y]), np.array([0, 0, 1e-6, 0]))
    assert fits.status.tolist() == [0, Status.UNBOUNDED, 0, Status.BAD_DATA]
    assert_allclose(fits.coef[0], fit(y, 0).coef, rtol=1e-9)
    change = (fit(y, 1 + 1e-5).coef - fit(y, 1 - 1e-5).coef) / 2e-5
    assert_allclose(jax.jit(jax.jacrev(lambda lam: fit(y, lam).coef))(1.0), change, atol=1e-7)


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


def test_many_queries_are_shared_among_threads(monkeypatch):
    monkeypatch.setattr(neighbours, "core_count", lambda: 3)
    monkeypatch.setattr(neighbours, "_LEAST_WORK", 1)
    queries = np.random.default_rng(1).normal(size=(400, 3))
    expected = KNeighborsRegressor().fit(A, A**2).predict(queries)
    queries[-1] = expected[-1] = np.nan
    fit = linear.nearest_neighbours(A, A**2, queries)
    assert fit.status == Status.BAD_DATA and fit.indices.shape == (400, 5)
    assert_allclose(fit.prediction, expected)
