"""Tall problems that NumPy reduces, against independent answers and against JAX's own route."""

import tracemalloc

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from linear_cases import problem, thorough
from numpy.testing import assert_allclose

from jaxfit import Status, linear
from jaxfit.criteria import fingerprint
from jaxfit.linear import condense

A, Y, WEIGHTS = problem(9001, 16)
WEIGHTS[::7] = 0
SPOILT = np.where(WEIGHTS[:, None] == 0, np.nan, A)
METHODS = {
    "ridge": lambda A, y, **options: linear.ridge(A, y, 300.0, **options),
    "lasso_path": lambda A, y, **options: linear.lasso_path(A, y, [1, 0.01], **options),
    "elastic_net": lambda A, y, **options: linear.elastic_net(A, y, 0.3, **options),
    "sqrt_lasso": lambda A, y, **options: linear.sqrt_lasso(A, y, 9.0, **options),
    "bridge": lambda A, y, **options: linear.bridge(A, y, 0.3, 1.5, **options),
    "tradeoff": lambda A, y, standardise, **options: linear.tradeoff(A, y, 300.0, **options),
    "nested": lambda A, y, standardise, **options: linear.nested(A, y, **options),
    "best_subset": lambda A, y, standardise, **options: linear.best_subset(A, y, 2, **options),
    "threshold": lambda A, y, standardise, **options: linear.threshold(A, y, 0.5, **options),
}


def test_weighted_rows_far_from_zero_in_several_threads(monkeypatch):
    monkeypatch.setattr(condense, "_WORK_OF_A_THREAD", 1 << 20)
    far, y, used = SPOILT + 1e9, Y + 1e9, WEIGHTS > 0
    assert condense.condense(far, y, WEIGHTS, True, False, 0)
    peer = sm.WLS(y[used] - 1e9, sm.add_constant(far[used] - 1e9), WEIGHTS[used]).fit()
    fit = linear.lstsq(far, y, weights=WEIGHTS, intercept=True)
    assert_allclose(fit.coef, peer.params[1:], rtol=1e-11)
    assert_allclose(fit.intercept, peer.params[0] + 1e9 * (1 - peer.params[1:].sum()), rtol=1e-11)
    assert_allclose(fit.covariance, peer.cov_params()[1:, 1:], rtol=1e-10)
    assert_allclose(fit.log_likelihood, peer.llf, rtol=1e-12)
    assert fit.points == used.sum() and fit.fingerprint == fingerprint(y, used)


@pytest.mark.parametrize("name", [n if n == "ridge" else thorough(n) for n in METHODS])
@pytest.mark.parametrize(("intercept", "standardise"), [(True, True), thorough(False, True)])
def test_the_answers_are_those_of_jax(name, intercept, standardise, monkeypatch):
    options = {"weights": WEIGHTS, "intercept": intercept, "standardise": standardise}
    ours = METHODS[name](SPOILT, Y, **options)
    monkeypatch.setattr(condense, "_LEAST_WORK", np.inf)
    general = METHODS[name](SPOILT, Y, **options)
    assert ours.success
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-10, atol=1e-11), ours, general)


def test_a_ridge_on_dependent_integer_columns():
    groups = np.eye(16, dtype=bool)[np.arange(len(Y)) % 16]
    centred = groups - groups.mean(0)
    assert condense.condense(groups, Y, None, True, False, 2)
    expected = np.linalg.solve(centred.T @ centred + 2 * np.eye(16), (Y - Y.mean()) @ centred)
    assert_allclose(linear.ridge(groups, Y, 2, intercept=True).coef, expected, rtol=1e-10)


@pytest.mark.thorough
def test_bad_and_degenerate_data_take_the_general_route():
    for design, y, weights in (SPOILT, Y, None), (A, Y * np.inf, None), (A, Y, WEIGHTS - 0.1):
        assert linear.lstsq(design, y, weights=weights).status == Status.BAD_DATA
    assert linear.ridge(A, Y, -1).status == linear.ridge(A, Y, np.nan).status == Status.BAD_DATA
    assert linear.lstsq(np.c_[A, np.full(len(A), 0.1)], Y, intercept=True).rank == 17
    assert not linear.lstsq(A, 0 * Y).coef.any()
    assert linear.lstsq(A, A[:, 0]).rss < 1e-24


def test_the_matrix_is_not_copied():
    design = np.random.default_rng(0).normal(size=(200_000, 10))
    condense.condense(A, Y, None, True, False, 0)  # which imports SciPy
    tracemalloc.start()
    try:
        assert condense.condense(design[:, 1:], design[:, 0], None, True, False, 0)
        assert tracemalloc.get_traced_memory()[1] < design.nbytes / 2
    finally:
        tracemalloc.stop()
