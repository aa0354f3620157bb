"""Results that the released commit pickled, against what they gave there."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxfit as jf

FOLDER = Path(__file__).parent / "released"
MAKE = runpy.run_path(str(FOLDER / "make.py"))
STORED, THEN = pickle.loads((FOLDER / "c0c5749.pickle").read_bytes())
X = MAKE["X"]


def assert_same(now, then):
    if isinstance(then, dict):
        for name, value in then.items():
            assert_same(now[name], value)
    elif np.asarray(then).dtype.kind == "f":
        np.testing.assert_allclose(now, then, 1e-5)
        assert np.array_equal(np.ma.getmask(now), np.ma.getmask(then))
    else:
        assert np.array_equal(now, then)


@pytest.mark.parametrize("name", THEN)
def test_a_fit_opens_whole_and_can_be_pickled_again(name, monkeypatch):
    monkeypatch.setattr("__main__.saturation", MAKE["saturation"], raising=False)
    result = pickle.loads(STORED[name])
    assert_same(MAKE["readings"](result), THEN[name])
    again = pickle.loads(pickle.dumps(result))
    assert_same(again.to_dict(), result.to_dict())
    assert str(again) == str(result) and "onverged" in str(result)


def test_a_lambda_can_be_given_again():
    result = pickle.loads(STORED["lambda"])
    result.model = jf.Model(lambda x, a, k, c: a * np.exp(-k * x) + c)
    np.testing.assert_allclose(result.predict(X), THEN["searched"]["predict"])


def test_other_results_open():
    failure, solution, line, parabola, arima = (
        pickle.loads(STORED[name])
        for name in ("failure", "solution", "regression", "polynomial", "arima")
    )
    assert failure.result.status == jf.Status.MAX_STEPS and "MAX_STEPS" in str(failure)
    assert solution.success and solution.x == pytest.approx(2)
    np.testing.assert_allclose([line.predict(np.c_[X, X**2]), parabola.predict(X)], [3 * X] * 2)
    again = jf.timeseries.arima(np.random.default_rng(0).normal(size=40), (1, 0, 0))
    np.testing.assert_allclose(arima.forecast(3), again.forecast(3), 1e-5)
