"""The search for a model that JAX cannot trace."""

import itertools
import math
import sys
import types

import families
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend.tracing import opaque

X = np.linspace(0.1, 6, 40)
Y = 2 * np.exp(-0.7 * X) + np.random.default_rng(0).normal(0, 0.02, 40)
EXPECTED = {"a": 2, "k": 0.7}


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the model moves, so that no test depends on the machine's speed."""
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(opaque, "time", clock)
    return clock


@pytest.mark.parametrize("family", ["peak", "decay", "sigmoid", "damped sine"])
def test_curves_in_random_units_need_no_start(family, clock):
    formula = families.FAMILIES[family]
    names = ", ".join(jf.Model(formula).parameters)
    model = eval(f"lambda x, {names}: 0*float(c) + {formula.replace('^', '**')}", dict(vars(np)))
    x, y, least = families.curve(family, seed=0, points=60)
    result = jf.fit(model, x, y)
    assert "numerical" in str(result) and result.rss <= least * (1 + 1e-4)


def test_a_batch_with_bounds_and_a_tie(clock):
    def model(x, a, k, c):
        assert k >= 0.1
        return a * np.exp(-float(k) * x) + c

    result = jf.fit_batch(model, X, [Y, -30 * Y], bounds={"k": (0.1, 9)}, tied={"c": "a/1e6"})
    np.testing.assert_allclose([*result.params.values()][:2], [[2, -60], [0.7, 0.7]], rtol=0.02)


def test_a_slow_model_gets_as_long_as_ten_fits_and_shows_its_progress(clock, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setitem(sys.modules["jaxfit.drivers.progress"]._BAR, "delay", 0)

    def model(x, a, k):
        y = a * np.exp(-float(k) * x)
        clock.now += 1
        return y

    assert jf.fit(model, X, Y).params == pytest.approx(EXPECTED, rel=0.02)
    assert clock.now < 600 and "Searching for a start" in capsys.readouterr().err


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage is tracing")
def test_an_endless_call_is_cut_short(clock):
    cut = itertools.count()

    def step():
        clock.now += 1e-3

    def model(x, a, k):
        step()
        if not 0 < k < 5:
            next(cut)
            while True:
                step()
        return a * np.array([math.exp(-k * t) for t in x])

    assert jf.fit(model, X, Y).params == pytest.approx(EXPECTED, rel=0.02)
    assert next(cut) > 0 and sys.gettrace() is None


TONES = {
    "rate": (lambda x, a, w, p, c: a * np.sin(float(w) * x + p) + c, 3, lambda rate: rate),
    "frequency": (
        lambda x, a, w, p, c: a * np.sin(math.tau * float(w) * x + p) + c,
        0.5,
        lambda rate: rate / math.tau,
    ),
    "period": (
        lambda x, a, w, p, c: a * np.sin(math.tau * x / float(w) + p) + c,
        2,
        lambda rate: math.tau / rate,
    ),
}


@pytest.mark.parametrize(
    "form",
    ["rate", *(pytest.param(f, marks=pytest.mark.thorough) for f in ("frequency", "period"))],
)
def test_tones_are_found_from_a_wrong_start_and_are_no_aliases(form, clock):
    model, start, named = TONES[form]
    rng, x = np.random.default_rng(1), np.linspace(0, 10, 72)
    sizes, rates, phases = rng.uniform([2, 2, 0], [6, 20, 6], (20, 3)).T[..., None]
    y = sizes * np.sin(rates * x + phases) + rng.normal(size=(20, 72))
    result = jf.fit_batch(model, x, y, [1, start, 0, 0])
    np.testing.assert_allclose(abs(result.params["w"]), named(rates[:, 0]), rtol=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model", "rates", "even"),
    [
        (lambda x, a, w, p: a * np.sin(float(w) * x + p), (2, 20), True),
        (lambda x, a, w, p: a * np.sin(float(w) * x + p), (25, 60), False),
        (lambda x, a, w, p: a * np.sin(float(w) * x + p) ** 2, (2, 10), True),
        (lambda x, a, w, p: a * np.exp(1j * (float(w) * x + p)), (-20, -2), True),
    ],
    ids=["positive", "beyond the mean Nyquist frequency", "squared", "complex"],
)
def test_a_tone_without_a_start_is_the_one_that_people_write(model, rates, even, seed, clock):
    rng = np.random.default_rng(seed)
    x = np.linspace(0, 10, 72) if even else np.sort(rng.uniform(0, 10, 72))
    y = model(x, 2, rate := rng.uniform(*rates), 1) + rng.normal(0, 0.1, 72)
    assert jf.fit(model, x, y).params["w"] == pytest.approx(rate, abs=0.05)


UNITS = {  # a wave, and the parameter that gives it each angular rate
    "degrees": (lambda x, w, p: np.sin(np.radians(w * x + p)), np.degrees),
    "kilohertz": (lambda x, w, p: np.sin(2e3 * np.pi * w * x + p), lambda r: r / (2e3 * np.pi)),
    "milliseconds": (lambda x, w, p: np.sin(2e3 * np.pi * x / w + p), lambda r: 2e3 * np.pi / r),
    "stiffness": (lambda x, w, p: np.sin(np.sqrt(abs(w) / 0.3) * x + p), lambda r: 0.3 * r**2),
    "damped": (lambda x, w, p: np.exp(-x / 5) * np.sin(123 * w * x + p), lambda r: r / 123),
    "square": (lambda x, w, p: np.tanh(4 * np.sin(w * x / 77 + p)), lambda r: 77 * r),
}


@pytest.mark.parametrize(
    ("unit", "points"),
    [
        pytest.param(*case, marks=[] if case == ("kilohertz", 72) else pytest.mark.thorough)
        for case in itertools.product(UNITS, (30, 72, 300))
    ],
)
def test_a_rate_in_any_unit_is_no_alias(unit, points, clock):
    (wave, named), rng = UNITS[unit], np.random.default_rng(points)
    x = np.linspace(0, 10, points)
    rate = rng.uniform(0.2, 0.9) * np.pi / x[1]
    y = 3 * wave(x, named(rate), 1) + rng.normal(0, 0.2, points)
    result = jf.fit(lambda x, a, w, p: a * wave(x, float(w), p), x, y)
    assert abs(result.params["w"]) == pytest.approx(named(rate), rel=0.05)


def kilohertz(x, a, f, p):
    return a * np.sin(2e3 * np.pi * float(f) * x + p)


@pytest.mark.parametrize(
    ("first", "bounds"),
    [
        (0, None),
        *[
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [(-5, None), (333.33, None), (0, {"f": (5e-4, 1e3)})]
        ],
    ],
)
def test_a_tone_on_a_steep_trend_is_no_alias(first, bounds, clock):
    def model(x, a, f, p, m, c):
        return kilohertz(x, a, f, p) + m * x + c

    x = first + np.linspace(0, 10, 101)
    y = model(x, 0.3, 0.0023, 0.3, 5, 1) + np.random.default_rng(0).normal(0, 0.02, 101)
    assert jf.fit(model, x, y, bounds=bounds).params["f"] == pytest.approx(0.0023, rel=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["tuple", "rows", "columns"])
@pytest.mark.parametrize("first", [0, -7])
def test_a_plane_wave_is_no_alias(layout, first, clock):
    def model(x, a, k, m, p):
        u, v = x.T if layout == "columns" else x
        return a * np.cos(360 * (float(k) * u + m * v) + p)

    grid = first + np.mgrid[:16, :14].reshape(2, -1)
    x = {"tuple": tuple(grid), "rows": grid, "columns": grid.T}[layout]
    y = model(x, 2, 0.006, 0.002, 0.3) + np.random.default_rng(0).normal(0, 0.05, 224)
    found = jf.fit(model, x, y).params
    assert np.abs([found["k"], found["m"]]) == pytest.approx([0.006, 0.002], rel=0.01)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_flat_rows_at_the_head_of_a_batch_leave_no_aliases(clock):
    x, rates = np.linspace(0, 10, 101), np.array([1, 1, 3, 1.5, 2.5, 3.5]) / 1000
    y = np.random.default_rng(0).normal([kilohertz(x, 2, f, 0.4) for f in rates], 0.05)
    y[:2] = 0
    assert jf.fit_batch(kilohertz, x, y).params["f"][2:] == pytest.approx(rates[2:], rel=0.01)
