"""A lasso on some of many columns, against scikit-learn and against the path on them all."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet

from jaxfit import Status, linear
from jaxfit.linear import working_set


def sparse_problem(seed, count=600, size=160):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size))
    A[:, 1:] += 0.9 * A[:, :-1]
    y = A[:, rng.choice(size, 8)] @ rng.normal(size=8) + rng.normal(size=count)
    return A * rng.uniform(0.5, 2, size), y, rng.uniform(0, 2, count) * (rng.random(count) > 0.1)


@pytest.fixture
def widths(monkeypatch):
    """The number of columns in each exact solve."""
    seen, regress = [], working_set.regress

    def counted(kernel, A, *others, **options):
        seen.append(A.shape[1])
        return regress(kernel, A, *others, **options)

    monkeypatch.setattr(working_set, "regress", counted)
    return seen


@pytest.mark.parametrize("ratio", [1.0, 0.7])
def test_few_columns_give_the_answer_of_scikit_learn(ratio, widths):
    A, y, weights = sparse_problem(0)
    frame = pd.DataFrame(A + 50).add_prefix("c")
    fit = linear.elastic_net(frame, y, 0.2, ratio, weights=weights, intercept=True)
    peer = ElasticNet(0.2, l1_ratio=ratio, tol=1e-14, max_iter=10_000).fit(frame, y, weights)
    assert max(widths) < 160
    assert_allclose(fit.coef, peer.coef_, atol=1e-10)
    assert_allclose(fit.predict(frame.iloc[:, ::-1]), peer.predict(frame), atol=1e-8)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("guessed", [True, False])
def test_the_answer_is_that_of_the_whole_path(seed, guessed, monkeypatch):
    if not guessed:
        monkeypatch.setattr(working_set, "_MOST_GUESSES", 0)
    A, y, weights = sparse_problem(seed, *[(600, 160), (100, 700)][seed // 8])
    options = {
        "intercept": seed & 1,
        "standardise": seed & 2,
        "weights": [None, weights][seed >> 2 & 1],
    }
    A[:, 3], A[:, 5] = 7, 0
    A += 1e7 * options["intercept"]
    lams = [0.01, 0.2, 0.5, 100]
    path = linear.lasso_path(A, y, lams, **options)
    for lam, coef in zip(lams, path.coef, strict=True):
        fit = linear.lasso(A, y, lam, **options)
        assert_allclose(fit.coef, coef, atol=1e-10, equal_nan=False)
        assert fit.gap < 1e-10


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_bad_data_in_a_column_that_is_not_needed(spoilt):
    A, y, _ = sparse_problem(0)
    A[:, 9], y[4] = 0, 0
    A[4, 9] = spoilt
    assert linear.lasso(A, y, 0.2).status == Status.BAD_DATA
