from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxfit as jf
from jaxfit.criteria import Criteria
from jaxfit.selection import compare

X = np.linspace(0, 4, 30)
Y = 1 + X + np.random.default_rng(0).normal(0, 0.2, 30)
A = np.vander(X, 3, increasing=True)


@dataclass
class Result(Criteria):
    log_likelihood: Any
    estimated: Any = 2
    success: Any = True
    points: Any = 30
    fingerprint: Any = 7


@pytest.mark.thorough
def test_a_nested_path_is_a_table_of_its_orders():
    path = jf.linear.nested(A, Y)
    theirs = [sm.OLS(Y, A[:, :k]).fit() for k in (1, 2, 3)]
    # statsmodels does not count the noise variance.
    bic = np.array([fit.bic + np.log(30) for fit in theirs])
    table = compare(path, "bic")
    assert_allclose(table.values, bic)
    evidence = np.exp((bic.min() - bic) / 2)
    assert_allclose(table.weights, evidence / evidence.sum())
    assert table.best == 2


@pytest.mark.thorough
def test_linear_and_nonlinear_results_share_the_convention():
    theirs = [sm.OLS(Y, A[:, :k]).fit() for k in (1, 2, 3)]
    line = jf.fit("a*x + b", X, Y)
    mixed = compare({"line": line, "parabola": jf.linear.lstsq(A, Y)}, "aicc")
    assert_allclose(mixed.values, [theirs[1].aic + 2 + 24 / 26, theirs[2].aic + 2 + 40 / 25])
    with pytest.raises(ValueError, match="0 and 1 were fitted to different values of y"):
        compare([line, jf.linear.lstsq(A, np.log(Y))])


def test_the_table_is_sorted_and_shows_a_failure_that_it_never_chooses():
    lost = Result(99.0, success=False, fingerprint=0)
    table = compare({"lost": lost, "second": Result(-11.0), "first": Result(-9.0, 3)})
    assert table.best == "first" and table.failed.tolist() == [1, 0, 0]
    assert str(table).splitlines() == [
        "model   k  log-likelihood    AIC  difference  weight",
        "first   3           -9.00  24.00        0.00   0.731",
        "second  2          -11.00  26.00        2.00   0.269",
        "lost               FAILED",
    ]
    assert compare([lost]).best is None


def test_infinite_criteria():
    assert compare([Result(0.0), Result(np.inf)]).weights.tolist() == [0, 1]
    assert compare([Result(0.0, 29), Result(1.0, 30)], "aicc").best is None


def test_a_batch_is_compared_row_by_row():
    marks, ended = np.arange(4), np.array([True, True, False, False])
    first = Result(np.array([1.0, 0, 9, 9]), success=ended, fingerprint=marks)
    second = Result(np.array([0.0, 1, 0, 0]), success=marks < 3, fingerprint=marks)
    table = compare({"a": first, "b": second})
    assert table.best.tolist() == ["a", "b", "b", None]
    assert table.chosen.tolist() == [1, 2] and table.failed.tolist() == [2, 1]
    assert str(table).splitlines()[2].split() == ["b", "2", "50.0%", "1"]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([Result(0.0), Result(0.0, points=29)], "different numbers of points"),
        ([Result(0.0), Result(np.nan)], "1 has no likelihood"),
        ({"ridge": jf.linear.Regression(status=0, coef=X, intercept=0)}, "'ridge' has no likel"),
        ([Result(0.0), Result(np.zeros(2))], "one batch shape"),
        ([], "one or more"),
    ],
)
def test_what_cannot_be_compared_is_refused(results, message):
    with pytest.raises(ValueError, match=message):
        compare(results)


@pytest.mark.thorough
def test_time_series_compare_with_each_other_and_with_regressions():
    y = np.random.default_rng(1).normal(size=100).cumsum()
    white, memory = (jf.timeseries.arima(y, (p, 0, 0)) for p in (0, 1))
    table = compare([white, jf.linear.polyfit(np.arange(100), y, 0), memory], "bic")
    assert_allclose(table.values[0], table.values[1], 1e-8)
    assert table.best == 2
    with pytest.raises(ValueError, match="fitted to different"):
        compare([memory, jf.timeseries.arima(y, (1, 1, 0))])
