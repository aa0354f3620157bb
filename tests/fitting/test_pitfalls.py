"""Kinds of fit that other tools get wrong."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxfit as jf

CASES = json.loads((Path(__file__).parents[1] / "data" / "pitfalls.json").read_text())
DECAY = "a*exp(-k*x) + c"
PEAK = "a*exp(-(x - m)^2/(2*s^2)) + c"
X = np.linspace(0, 6, 40)
NOISE = np.random.default_rng(0).standard_normal(40)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_case(case):
    x, y = (np.array(case[name], case[f"{name}_dtype"]) for name in "xy")
    expect = case["expect"]

    def fit():
        options = {"sigma": case.get("sigma"), "bounds": case.get("bounds")}
        return jf.fit(case["model"], x, y, case["p0"], **options)

    if "error" in expect:
        with pytest.raises(ValueError, match=expect["error"]):
            fit()
        return
    result = fit()
    for flag in "undetermined", "at_bound":
        assert [n for n, on in getattr(result, flag).items() if on] == expect.get(flag, [])
    for i, name in enumerate(case["params"] if "params" in expect else []):
        assert abs(result.params[name] - expect["params"][i]) < 0.01 * expect["stderr"][i]
        assert result.stderr[name] == pytest.approx(expect["stderr"][i], rel=0.02, abs=0)


@pytest.mark.parametrize("offset", [1e6, 1.75e9, 1.75e12])
@pytest.mark.parametrize("points", [30, 100_000])
def test_a_line_far_from_the_origin(offset, points):
    t = np.arange(points)
    y = 20 + 0.05 * t + np.random.default_rng(1).normal(0, 0.03, points)
    (slope, _), covariance = np.polyfit(t, y, 1, cov=True)
    result = jf.fit("a + b*x", t + int(offset), y)
    assert abs(result.params["b"] - slope) < 0.01 * np.sqrt(covariance[0, 0])
    assert result.stderr["b"] == pytest.approx(np.sqrt(covariance[0, 0]), rel=0.01)


def test_a_narrow_peak_far_from_the_origin():
    detuning = np.linspace(-400, 400, 40).round()
    y = 2 * np.exp(-((detuning - 31) ** 2) / (2 * 90**2)) + 0.3 + 0.02 * NOISE
    near = jf.fit(PEAK, detuning, y, [1, 0, 100, 0])
    far = jf.fit(PEAK, detuning + 5.2e9, y, [1, 5.2e9, 100, 0])
    assert far.params["m"] - 5.2e9 == pytest.approx(near.params["m"], abs=1e-4)
    assert far.stderr == pytest.approx(near.stderr, rel=1e-5)
    assert "52000000" in str(far)


@pytest.mark.parametrize("unit", [1e-200, 1e-30, 1e30, 1e200])
def test_data_whose_squares_leave_the_range_of_floats(unit):
    y = 2.5 * np.exp(-0.9 * X) + 1 + 0.02 * NOISE
    plain, scaled = (jf.fit(DECAY, X, y * u, [2 * u, 1, u]) for u in (1, unit))
    for field in "params", "stderr":
        found, expected = (np.array(list(getattr(r, field).values())) for r in (scaled, plain))
        np.testing.assert_allclose(found / [unit, 1, unit], expected, rtol=1e-7)


def test_an_answer_of_exactly_zero():
    result = jf.fit(DECAY, X, 2 * np.exp(-0.5 * X), [1, 1, 1])
    assert result.params == pytest.approx({"a": 2, "k": 0.5, "c": 0}, abs=1e-13)
    assert jf.fit("a + b*x", X, np.zeros(40)).params == pytest.approx({"a": 0, "b": 0}, abs=1e-100)


@pytest.mark.parametrize("level", [0.0, 3.0])
def test_flat_data_do_not_pin_down_a_rate(level):
    result = jf.fit(DECAY, X, np.full(40, level))
    np.testing.assert_allclose(result.predict(X), level, atol=1e-12)
    assert result.stderr["k"] > 0.01


@pytest.mark.parametrize("start", [[0, 0, 0], [0, 1, 0], [5, 0, 5], [5, 10, 0]])
def test_a_start_on_bounds(start):
    y = 2.5 * np.exp(-0.9 * X) + 1 + 0.02 * NOISE
    bounds = {"a": (0, 5), "k": (0, 10), "c": (0, 5)}
    found = jf.fit(DECAY, X, y, start, bounds=bounds)
    assert found.params == pytest.approx(jf.fit(DECAY, X, y, [2, 1, 1]).params, rel=1e-8)


def test_a_start_on_a_bound_where_the_model_is_singular():
    result = jf.fit("a*exp(-x/tau)", X, 2 * np.exp(-X / 3), [1, 0], bounds={"tau": (0, None)})
    assert result.params == pytest.approx({"a": 2, "tau": 3})


def test_an_infinite_slope_is_not_hidden():
    bounds = {"d": (0, None)}
    assert jf.fit("sqrt(d)*x", X, 2 * X, [0], bounds=bounds).params["d"] == pytest.approx(4)
    assert jf.fit("sqrt(d)*x", X, -X, [1], bounds=bounds).at_bound["d"]


@pytest.mark.parametrize("formula", ["a/(1 + (k/x)**n)", "a*exp(-k/x) + n", "a*sqrt(k*x) + n*x*k"])
def test_zero_times_infinity_in_the_chain_rule(formula):
    model = eval(f"lambda x, a, k, n: {formula}", vars(np).copy())
    fixed = {"k": 1.5} if "sqrt" in formula else {}
    with np.errstate(divide="ignore"):
        y = model(X, 2.0, 1.5, 2.5) + 0.01 * NOISE
        free = (lambda x, a, n: model(x, a, 1.5, n)) if fixed else model
        expected = curve_fit(free, X, y, [2] * (3 - len(fixed)), xtol=1e-14, ftol=1e-14)[0]
    single = jf.fit(formula, X, y, [2, 2, 2], fixed=fixed)
    batch = jf.fit_batch(formula, X, [y, y], [2, 2, 2], fixed=fixed)
    for name, value in zip([n for n in single.names if n not in fixed], expected, strict=True):
        np.testing.assert_allclose([single.params[name], *batch.params[name]], value, rtol=1e-6)


def test_small_integers_do_not_wrap():
    x = np.arange(100, 140, dtype=np.uint8)
    result = jf.fit("a*x^2 - x", x, 2 * x.astype(int) ** 2 - x)
    assert result.params["a"] == pytest.approx(2)


def test_a_symmetric_start_does_not_end_on_the_saddle():
    y = 2 * np.exp(-0.3 * X) + 3 * np.exp(-2 * X)
    params = jf.fit("a*exp(-k*x) + b*exp(-q*x)", X, y, [1, 1, 1, 1]).params
    assert sorted([params["k"], params["q"]]) == pytest.approx([0.3, 2])


@pytest.mark.parametrize("centre", [20, 30, 500])
def test_a_peak_started_outside_the_data_is_found(centre):
    y = 2 * np.exp(-((X - 3) ** 2) / 0.5) + 1 + 0.02 * NOISE
    assert jf.fit(PEAK, X, y, [2, centre, 0.5, 1]).params["m"] == pytest.approx(3, abs=0.05)


def test_a_stall_or_a_step_limit_is_an_error():
    y = 2.5 * np.exp(-0.3 * X) + 1 + 0.02 * NOISE
    with pytest.raises(jf.FitError, match="MAX_STEPS") as caught:
        jf.fit(DECAY, X, y, [1, 1, 1], max_steps=2)
    assert not caught.value.result.success
    assert "NOT CONVERGED" in str(caught.value.result)
    with pytest.raises(jf.FitError, match="STALLED"):  # the way down is blocked by NaN
        jf.fit(lambda x, a: jnp.where(a < 2, a * x, jnp.nan), X, 5 * X)


def test_a_curve_pinned_through_one_point():
    y, sigma = 2 * X + 1 + NOISE, np.where(X[-1] == X, 1e-12, 1)
    slope = (X - X[-1]) @ (y - y[-1]) / np.sum((X - X[-1]) ** 2)
    assert jf.fit("a + b*x", X, y, sigma=sigma).params["b"] == pytest.approx(slope, rel=1e-4)
