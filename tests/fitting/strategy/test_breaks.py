"""Models that jump, against a regression for every gap between points."""

import numpy as np
import pytest
from scipy import optimize

import jaxfit as jf

X, STEP = np.linspace(0, 10, 101), "a + b*(x > c)"


def noise(sd, *shape, seed=0):
    return np.random.default_rng(seed).normal(0, sd, shape or X.shape)


def least_rss(x, y, columns):
    ordered = np.unique(x)
    designs = (np.transpose(columns(c)) * 1.0 for c in (ordered[1:] + ordered[:-1]) / 2)
    return min(np.sum((a @ np.linalg.lstsq(a, y)[0] - y) ** 2) for a in designs)


@pytest.mark.parametrize("start", [None, [1, 3, 8]])
@pytest.mark.parametrize(
    "model", [STEP, "a + b*heaviside(x - c, 0.5)", "where(2*x <= 2*c, a, b)", "a + b*sign(x - c)"]
)
def test_a_step_in_any_form(model, start):
    x = np.random.default_rng(1).uniform(0, 10, 60).repeat(2)
    y, start = 1 + 2 * (x > 4.55) + noise(0.5, 120), start and dict(zip("abc", start, strict=True))
    result = jf.fit(model, x, y, start)
    assert result.rss == pytest.approx(least_rss(x, y, lambda c: [x > c, x <= c]))
    assert result.dof == 117 and 0 < result.stderr["c"] < 0.5


@pytest.mark.parametrize("start", [None, [1, 4, 0.5, 5], [1, 1, 1, 1.5]])
def test_a_jump_and_then_a_slope(start):
    def jump(x, a, b, c, m):
        return np.where(x < m, a, b + c * (x - m))

    y = jump(X, 1, 4, 0.5, 4.05) + noise(0.1)
    result = jf.fit(jump, X, y, start)
    assert result.rss == pytest.approx(least_rss(X, y, lambda m: [m > X, m < X, X * (m < X)]))
    assert result.confidence_intervals(method="profile")["m"] == pytest.approx((4, 4.1))


@pytest.mark.thorough
def test_a_box_and_a_long_record():
    y = 1 + 2 * ((X > 2.05) & (X < 6.55)) + noise(0.3)
    result = jf.fit("a + b*(x > u)*(x < v)", X, y, {"u": 3, "v": 8})
    assert [result.params[name] for name in "uv"] == pytest.approx([2.05, 6.55])
    x = np.arange(20_000.0)
    y = (x > 12_345) + noise(1, x.size)
    total = np.cumsum(y - y.mean())[:-1]
    best = np.argmax(total**2 / (x[1:] * x[:0:-1])) + 0.5
    assert jf.fit(STEP, x, y).params["c"] == pytest.approx(best)


def test_a_start_on_the_lesser_of_two_steps_stays_there():
    y = 1.0 * (X > 1.05) + 1.2 * (X > 8.05) + noise(0.05)
    assert jf.fit(STEP, X, y, [0, 1, 1.3]).params["c"] == pytest.approx(1.05)
    assert jf.fit(STEP, X, y).params["c"] == pytest.approx(8.05)


def test_a_break_that_also_shapes_the_curve_is_stationary():
    def onset(x, a, m):
        return np.where(x < m, 0, a * np.exp(-x / m))

    y = onset(X, 9, 3.02) + noise(0.005)
    peer = optimize.curve_fit(onset, X, y, [9, 3.05])[0]
    assert [*jf.fit(onset, X, y, [5, 5]).params.values()] == pytest.approx(peer, 1e-5)


def test_a_comparison_between_formulas_that_meet_is_no_break():
    y = 1 + np.maximum(X - 4.03, 0) ** 2 + noise(0.1)
    found, plain = (
        jf.fit(model, X, y, [1, 4, 1] if "where" in model else [1, 1, 4])
        for model in ("a + where(x < m, 0, b*(x - m)^2)", "a + b*maximum(x - m, 0)^2")
    )
    assert found.stderr == pytest.approx(plain.stderr, 1e-5)


@pytest.mark.parametrize("loss", ["huber", "poisson"])
def test_other_losses(loss):
    y = np.random.default_rng(2).poisson(np.where(X > 4.55, 40, 5)).astype(float)
    y[[3, 90]] += 200 * (loss == "huber")
    assert jf.fit(STEP, X, y, [5, 30, 7], loss=loss).params["c"] == pytest.approx(4.55)


@pytest.mark.thorough
@pytest.mark.parametrize("sd", [0.2, 1])
def test_intervals_for_the_break_cover(sd):
    truth = np.random.default_rng(3).uniform(3, 7, 400)
    result = jf.fit_batch(STEP, X, 1 + 2 * (truth[:, None] < X) + noise(sd, 400, 101), [1, 2, 5])
    for method in "wald", "profile":
        ends = result.confidence_intervals(method=method)
        for name, value in ("c", truth), ("b", 2):
            assert np.mean((ends[name][0] <= value) & (value <= ends[name][1])) > 0.92
        assert np.median(ends["c"][1] - ends["c"][0]) < sd


def test_the_bootstrap_moves_the_break():
    result = jf.fit(STEP, X, 1 + 2 * (X > 4.55) + noise(1))
    low, high = result.confidence_intervals(method="bootstrap", count=200)["c"]
    assert 4 < low <= result.params["c"] <= high < 5.2 and high - low > 0.09


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["a + b*(abs(x - c) < w)", "a + b*(x > c - w)*(x < c + w)"])
def test_each_edge_of_a_pulse_moves_alone(model):
    y = 1 + 2 * ((X > 3.25) & (X < 6.05)) + noise(0.3, 8, 101)
    result = jf.fit_batch(model, X, y, {"c": 4.9, "w": 1.2})
    inside = (X > 3.25) & (X < 6.05)
    expected = np.linalg.lstsq(np.c_[inside, ~inside], y.T)[1]
    assert np.all(result.rss <= expected * (1 + 1e-9))


@pytest.mark.parametrize("step", ["(x/c > 1)", "(log(x + 1) > log(c + 1))"])
def test_a_break_that_does_not_enter_linearly(step):
    result = jf.fit(f"a + b*{step}", X, 1 + 2 * (X > 4.55) + noise(0.1), [1, 2, 6])
    assert 4.5 < result.params["c"] < 4.6


def test_a_small_jump_on_a_ramp_after_a_bad_row_and_an_empty_batch():
    model, y = "a + s*x + b*(x > c)", 10 * X + 0.5 * (X > 4.55) + noise(0.05)
    assert jf.fit_batch(model, X, np.zeros((0, 101))).success.size == 0
    with pytest.warns(jf.FitWarning):
        result = jf.fit_batch(model, [X * np.nan, X], [y, y], [0, 10, 0.5, 4])
    assert result.params["c"][1] == pytest.approx(4.55)


def test_points_left_out_widen_the_gap():
    y = np.ma.array(1 + 2 * (X > 4.55) + noise(0.1), mask=(X > 3.05) & (X < 5.45))
    assert jf.fit(STEP, X, y).params["c"] == pytest.approx(4.25)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["wald", "profile", "bootstrap"])
def test_a_parameter_that_trades_against_the_break_covers(method):
    onset = np.random.default_rng(4).uniform(2, 4, 60)
    y = (onset[:, None] < X) * 5 * np.exp(onset[:, None] - X) + noise(0.02, 60, 101)
    result = jf.fit_batch("(x > t0)*a*exp(-(x - t0)/tau)", X, y, {"t0": 3, "a": 5, "tau": 1})
    ends = result.confidence_intervals(method=method, count=80)
    for name, value in ("t0", onset), ("a", 5), ("tau", 1):
        assert np.mean((ends[name][0] <= value) & (value <= ends[name][1])) > 0.88
