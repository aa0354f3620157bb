"""The same programs through SciPy's `curve_fit` and ours."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import jaxfit as jf


def decay(x, a, k, c=0.5):
    return a * np.exp(-k * x) + c


def edge(x, *p):
    return np.polyval(p[:2], x[0]) + p[2] * special.erf(x[1] - p[3])


RNG = np.random.default_rng(0)
X = np.linspace(0, 6, 40)
SIGMA = RNG.uniform(0.02, 0.06, 40)
Y = decay(X, 2.5, 0.9) + RNG.normal(0, SIGMA)
COVARIANCE = np.outer(SIGMA, SIGMA) * 0.6 ** abs(X[:, None] - X)
GAPS = {"xdata": np.where(X[5] == X, np.nan, X), "ydata": np.where(X[9] == X, np.nan, Y)}
TWO = X, RNG.uniform(-3, 3, 40)
CALL = {"f": decay, "xdata": X, "ydata": Y, "ftol": 1e-14, "xtol": 1e-14}


def test_the_signature_is_scipys():
    ours, theirs = (inspect.signature(f).parameters for f in (jf.curve_fit, optimize.curve_fit))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"p0": None},
        {"p0": [2, 1]},
        {"xdata": list(X), "ydata": pd.Series(Y), "maxfev": 5000, "method": "lm"},
        {"sigma": SIGMA},
        {"sigma": -SIGMA, "absolute_sigma": True},
        {"sigma": 0.1, "absolute_sigma": True},
        {"absolute_sigma": True},
        {"sigma": COVARIANCE},
        {"sigma": COVARIANCE, "absolute_sigma": True},
        {"sigma": SIGMA, "nan_policy": "omit", **GAPS},
        pytest.param(
            {"sigma": COVARIANCE, "nan_policy": "omit", **GAPS}, marks=pytest.mark.thorough
        ),
        {"bounds": (0, [5, 2, np.inf]), "method": "trf"},
        {"bounds": optimize.Bounds([0, 0, 0.6], 9), "sigma": SIGMA},
        {"f": edge, "xdata": TWO, "ydata": edge(TWO, 1, 2, 3, 0.5) + Y / 9, "p0": np.ones(4)},
    ],
    ids=lambda change: "-".join(change),
)
def test_the_answers_are_scipys(change):
    call = {**CALL, "p0": [2, 1, 0.7], **change}
    for ours, theirs in zip(jf.curve_fit(**call), optimize.curve_fit(**call), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_full_output():
    call = {**CALL, "p0": [2, 1, 0.7], "sigma": SIGMA, "full_output": True}
    *_, information, message, flag = jf.curve_fit(**call)
    np.testing.assert_allclose(
        information["fvec"], optimize.curve_fit(**call)[2]["fvec"], atol=1e-6
    )
    assert information["nfev"] > 0 and message and flag == 1


def test_masks_and_infinite_sigmas_leave_points_out():
    far, start = X > 5, [2, 1, 0.7]
    expected = optimize.curve_fit(decay, X[~far], Y[~far], start, SIGMA[~far], True)
    for y, sigma in (
        (np.ma.array(Y + far, mask=far), SIGMA),
        (Y + far, np.where(far, np.inf, SIGMA)),
    ):
        np.testing.assert_allclose(
            jf.curve_fit(decay, X, y, start, sigma, True)[1], expected[1], 1e-4
        )


def test_no_spare_points_warn_as_in_scipy():
    with pytest.warns(optimize.OptimizeWarning, match="could not be estimated"):
        popt, pcov = jf.curve_fit(decay, X[:30:10], decay(X[:30:10], 2, 1), [2, 1, 0.7])
    assert popt == pytest.approx([2, 1, 0.5]) and np.isinf(pcov).all()


def test_failure_is_a_runtime_error():
    for curve_fit in optimize.curve_fit, jf.curve_fit:
        with pytest.raises(RuntimeError):
            curve_fit(decay, X, Y, [20, 9, 3], maxfev=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": "huber"}, "cannot honour loss='huber'"),
        ({"epsfcn": 0.1}, "cannot honour epsfcn"),
        ({"x_scale": np.ones(3)}, "cannot honour x_scale"),
        ({"args": (1,)}, "cannot honour args"),
        ({"method": "simplex"}, "method must be"),
        ({"nan_policy": "propagate"}, "nan_policy must be"),
        (GAPS, r"ydata has NaN or infinite entries \(first at index 9\)"),
        ({"xdata": GAPS["xdata"]}, r"x has NaN entries \(first at index 5\)"),
        ({"xdata": [], "ydata": []}, "0 usable points"),
        ({"sigma": SIGMA[:5]}, "sigma has shape"),
        ({"sigma": X}, "sigma has zero"),
        ({"sigma": -COVARIANCE}, "positive definite"),
        ({"bounds": ([0, 0], 1)}, "one for each of a, k, c"),
        ({"f": edge}, "p0 must be a sequence"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.curve_fit(**{**CALL, **change})
