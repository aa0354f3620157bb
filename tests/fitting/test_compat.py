"""The same programs through SciPy's `curve_fit` and ours."""

import inspect
import math
import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from scipy.optimize.tests import test_minpack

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
        {"epsfcn": 1e-14, "factor": 10, "diag": [1, 2, 3]},
        {"method": "trf", "x_scale": [1, 2, 3], "diff_step": 1e-8, "f_scale": 9},
        {"f": lambda x, a, k, c: decay(x, a, k, c) - Y, "ydata": 0},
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
    expected = optimize.curve_fit(**call)[2]
    np.testing.assert_allclose(information["fvec"], expected["fvec"], atol=1e-6)
    np.testing.assert_array_equal(information["ipvt"], expected["ipvt"])
    factors = [abs(np.tril(each["fjac"])) for each in (information, expected)]
    np.testing.assert_allclose(*factors, rtol=1e-5)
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


def test_a_bound_where_the_slope_vanishes_is_no_trap():
    def bend(x, a, b, c):
        return a * np.sqrt((x - 3) ** 2 + c**2) + b

    found = jf.curve_fit(bend, X, bend(X, 2, 1, 1.5), [1, 1, 0], bounds=(0, 9))[0]
    np.testing.assert_allclose(found, [2, 1, 1.5])


def test_no_spare_points_warn_as_in_scipy():
    with pytest.warns(optimize.OptimizeWarning, match="could not be estimated"):
        popt, pcov = jf.curve_fit(decay, X[:30:10], decay(X[:30:10], 2, 1), [2, 1, 0.7])
    assert popt == pytest.approx([2, 1, 0.5]) and np.isinf(pcov).all()


def test_failure_is_a_runtime_error():
    for curve_fit in optimize.curve_fit, jf.curve_fit:
        with pytest.raises(RuntimeError, match=r"Optimal parameters not found: .* reached maxfev"):
            curve_fit(decay, X, Y, [20, 9, 3], maxfev=1)


def _fair(z):
    root = np.sqrt(z) + 1e-300
    return np.array([2 * (root - np.log1p(root)), 1 / (1 + root), -0.5 / root / (1 + root) ** 2])


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan", _fair])
@pytest.mark.parametrize(
    "change", [{"f_scale": 0.1}, {"f_scale": 1.5, "sigma": SIGMA, "absolute_sigma": True}]
)
def test_a_robust_loss_is_scipys(loss, change):
    call = {**CALL, "ydata": Y + (np.arange(40) % 9 == 4), "p0": [2.5, 0.9, 0.5], "method": "trf"}
    call |= {"loss": loss, "gtol": 1e-14, "jac": "3-point", "full_output": True, **change}
    ours, theirs = jf.curve_fit(**call), optimize.curve_fit(**call)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4)
    np.testing.assert_allclose(ours[2]["fvec"], theirs[2]["fvec"], atol=1e-4)


SERIES = pd.Series(X, index=np.arange(40)[::-1])


@pytest.mark.parametrize(
    ("xdata", "variable"),
    [
        (None, lambda x: X),
        (SERIES, lambda x: x),
        (SERIES, lambda x: x.values),
        (SERIES, lambda x: x * 2 / x.std()),
        (SERIES, lambda x: x + x[0] / 9),
        (pd.DataFrame({"t": X, "unit": "s"}), lambda x: x["t"].to_numpy()),
        ({"t": X, "unit": "s"}, lambda x: x["t"] * {"s": 1}[x["unit"]]),
        (types.SimpleNamespace(t=X), lambda x: x.t),
        (pd.to_timedelta(SERIES, "s"), lambda x: x.dt.total_seconds()),
    ],
)
def test_the_model_is_given_its_own_xdata(xdata, variable):
    def model(x, a, k, c):
        return decay(variable(x), a, k, c)

    call = {**CALL, "f": model, "xdata": xdata, "p0": [2, 1, 0.7], "bounds": (0, 9)}
    for ours, theirs in zip(jf.curve_fit(**call), optimize.curve_fit(**call), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_series_may_have_gaps_or_meet_a_model_in_jax():
    expected = jf.curve_fit(decay, **GAPS, p0=[2, 1], nan_policy="omit")[0]
    for model in lambda x, a, k: decay(x.values, a, k), lambda x, a, k: a * jnp.exp(-k * x) + 0.5:
        found = jf.curve_fit(model, *map(pd.Series, GAPS.values()), [2, 1], nan_policy="omit")[0]
        np.testing.assert_allclose(found, expected)


def test_with_no_start_scipys_answer_is_kept_unless_there_is_a_better():
    def wave(t, a, phase):
        return a * np.cos(2 * np.pi * t + phase)

    def peak(x, a, centre, width):
        return a * np.exp(-(((x - centre) / width) ** 2))

    for truth in (2, 0.8), (-2, 0.8), (2, -2):
        y = wave(X, *truth) + Y / 99
        expected = optimize.curve_fit(wave, X, y)[0]
        np.testing.assert_allclose(jf.curve_fit(wave, X, y)[0], expected, rtol=1e-5)
    found = jf.curve_fit(peak, X + 500, peak(X, 3, 4, 0.5))[0]
    np.testing.assert_allclose(found, [3, 504, 0.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"callback": print}, "cannot honour callback"),
        ({"loss": "tukey"}, "`loss` must be one of"),
        ({"loss": "huber", "f_scale": 0}, "f_scale must be positive"),
        (GAPS, r"must not contain infs or NaNs: x has NaN entries \(first at index 5\)"),
        ({"ydata": GAPS["ydata"]}, r"ydata has NaN entries \(first at index 9\)"),
        ({"sigma": SIGMA[:5]}, "`sigma` has incorrect shape"),
        ({"sigma": X}, "sigma has zero"),
        ({"sigma": -COVARIANCE}, "positive definite"),
        ({"bounds": ([0, 0], 1)}, "one for each of a, k, c"),
        ({"bounds": (1, 0)}, "Each lower bound must be"),
        ({"f": edge}, "p0 must be a sequence"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.curve_fit(**{**CALL, **change})


_DIFFERENCES = {
    "test_bounds": 'method="lm" honours bounds, where SciPy refuses them',
    "test_gh4555b": "its reference is where SciPy stops, a millionth short of the minimum",
    "test_pcov": "only the parameters that are undetermined have an infinite variance",
}


@pytest.mark.thorough
class TestScipysOwnSuite(test_minpack.TestCurveFit):
    @pytest.fixture(autouse=True)
    def with_our_function(self, request, monkeypatch):
        for module in test_minpack, optimize:
            monkeypatch.setattr(module, "curve_fit", jf.curve_fit)
        if reason := _DIFFERENCES.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def test_a_robust_loss_on_a_model_that_cannot_be_traced():
    def decay(x, a, k):
        return a * np.array([math.exp(-k * t) for t in x])

    x = np.linspace(0, 4, 30)
    y, options = 2 * np.exp(-x) + 0.02 * np.sin(9 * x), {"loss": "cauchy", "f_scale": 0.01}
    expected = optimize.curve_fit(decay, x, y, [2, 1], method="trf", ftol=1e-14, **options)[0]
    np.testing.assert_allclose(jf.curve_fit(decay, x, y, [2, 1], **options)[0], expected, 1e-4)
