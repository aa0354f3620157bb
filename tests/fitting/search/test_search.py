"""Fits with no start, or a bad one, against fits from the truth."""

import families
import jax.numpy as jnp
import numpy as np
import pytest
from reference import NIST_MODELS, nist, sampled

import jaxfit as jf

PEAK, SINE = families.FAMILIES["peak"], "a*sin(w*x + phase) + c"
X = np.linspace(0, 100, 200)
NOISE = np.random.default_rng(0).standard_normal(200)
TRUTH = {"a": 2.0, "m": 71.0, "s": 3.0, "c": 0.5}


def evaluate(model, x, values):
    return np.asarray(
        jf.Model(model)(x, **{n: np.asarray(v)[..., None] for n, v in values.items()})
    )


def assert_same(found, expected):
    for name, value in expected.params.items():
        assert np.all(abs(found.params[name] - value) <= 0.01 * expected.stderr[name]), name


@pytest.mark.parametrize("name", sampled(NIST_MODELS, ["Gauss3", "MGH10", "Nelson"]))
def test_nist_reaches_the_certified_rss(name):
    problem = nist(name)
    found = jf.fit(problem.model, problem.x, problem.y).rss
    assert found == pytest.approx(problem.rss, rel=1e-8, abs=1e-24)


@pytest.mark.parametrize("family", sampled(families.FAMILIES, ["peak", "damped sine"]))
def test_random_curves_in_any_units(family):
    assert sum(families.is_found(family, seed) for seed in range(100, 120)) >= 19


def test_the_search_is_deterministic_and_compiles_once(compilations):
    y = evaluate(PEAK, X, TRUTH) + 0.1 * NOISE
    first, before = jf.fit(PEAK, X, y), len(compilations)
    assert jf.fit(PEAK, X, y).params == first.params and "found by a search" in str(first)
    jf.fit(PEAK, 3 * X[:150], y[:150])
    assert len(compilations) == before


def test_a_linear_model_or_amplitude_needs_no_search():
    assert "search" not in str(jf.fit("a + b*x", X, 1e-9 * X))
    result = jf.fit(PEAK, X, 1e9 * evaluate(PEAK, X, TRUTH), {"m": 69, "s": 4})
    assert "search" not in str(result) and result.params["a"] == pytest.approx(2e9)


def test_starts_and_bounds_choose_among_minima():
    y = evaluate(PEAK, X, TRUTH) + evaluate(PEAK, X, {**TRUTH, "a": 1, "m": 20}) + 0.02 * NOISE
    assert jf.fit(PEAK, X, y).params["m"] == pytest.approx(71, abs=0.1)
    for options in {"p0": [1, 21, 3, 1]}, {"p0": {"m": 21}}, {"bounds": {"m": (None, 50)}}:
        assert jf.fit(PEAK, X, y, **options).params["m"] == pytest.approx(20, abs=0.1)


def test_a_bound_on_an_amplitude_guides_the_search():
    y = evaluate(PEAK, X, TRUTH) + evaluate(PEAK, X, {**TRUTH, "a": -0.5, "m": 20}) + 0.02 * NOISE
    dip = jf.fit(PEAK, X, y, bounds={"a": (None, 0), "s": (0, 8)})
    assert dip.params["m"] == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("start", [[2, 5000, 3, 0], [2, 71, 0, 0]])
def test_a_failed_start_is_rescued_and_the_report_says_so(start):
    y = evaluate(PEAK, X, TRUTH) + 0.1 * NOISE
    result = jf.fit(PEAK, X, y, start)
    assert_same(result, jf.fit(PEAK, X, y, TRUTH))
    assert "rescued" in str(result)


@pytest.mark.parametrize("seed", range(6))
def test_the_conventional_sine(seed):
    rng, x = np.random.default_rng(seed), 3.3 + X
    truth = {"a": 1.0, "w": [0.1, 1, 3, 5, 6, 6.15][seed], "phase": rng.uniform(-2, 2), "c": 4.0}
    y = evaluate(SINE, x, truth) + 0.2 * NOISE
    assert_same(jf.fit(SINE, x, y), jf.fit(SINE, x, y, truth))


def test_a_batch_of_peaks_anywhere():
    rng, x = np.random.default_rng(0), X[::4]
    truth = dict(zip("amsc", rng.uniform([1, 8, 2, -5], [3, 92, 9, 5], (400, 4)).T, strict=True))
    y = evaluate(PEAK, x, truth) + rng.normal(0, 0.1, (400, 50))
    y *= (units := 10 ** rng.uniform(-6, 6, 400))[:, None]
    truth["a"], truth["c"] = truth["a"] * units, truth["c"] * units
    expected = jf.fit_batch(PEAK, x, y, truth)
    assert_same(jf.fit_batch(PEAK, x, y), expected)
    rescued = jf.fit_batch(PEAK, x, y, {**truth, "m": truth["m"] + 1e4 * (np.arange(400) == 7)})
    assert_same(rescued, expected)
    assert "rescued 1 " in str(rescued)


@pytest.mark.thorough
def test_a_batch_with_its_own_x_and_gaps_keeps_its_parts_in_order():
    rng, model = np.random.default_rng(1), families.FAMILIES["two peaks"]
    limits = [1, 10, 2, 1, 60, 2, 0], [3, 40, 5, 3, 90, 5, 1]
    truth = dict(zip(jf.Model(model).parameters, rng.uniform(*limits, (50, 7)).T, strict=True))
    x = rng.uniform(0, 100, (50, 200))
    y = np.ma.array(evaluate(model, x, truth) + 0.05 * NOISE, mask=rng.random(x.shape) < 0.1)
    assert_same(jf.fit_batch(model, x, y), jf.fit_batch(model, x, y, truth))


@pytest.mark.thorough
def test_steps_keep_one_form_and_a_rescue_follows_the_start():
    rng, model = np.random.default_rng(4), families.FAMILIES["sigmoid"]
    limits = [1, 0.2, 20, -5], [3, 1, 80, 5]
    truth = dict(zip("akmc", rng.uniform(*limits, (40, 4)).T, strict=True))
    truth["a"][::2] *= -1
    y = evaluate(model, X, truth) + rng.normal(0, 0.05, (40, 200))
    assert_same(jf.fit_batch(model, X, y), jf.fit_batch(model, X, y, truth))
    mirror = {**truth, "a": -truth["a"], "k": -truth["k"], "c": truth["c"] + truth["a"]}
    assert_same(jf.fit_batch(model, X, y, mirror | {"m": 1e4}), jf.fit_batch(model, X, y, mirror))


@pytest.mark.thorough
def test_a_rescue_keeps_the_labels_of_the_start():
    model = families.FAMILIES["two peaks"]
    y = evaluate(PEAK, X, TRUTH) + evaluate(PEAK, X, {**TRUTH, "a": 1, "m": 20}) + 0.02 * NOISE
    result = jf.fit(model, X, y, [2, 710, 3, 1, 20, 3, 1])
    assert "rescued" in str(result) and [round(result.params[m]) for m in ("m1", "m2")] == [71, 20]


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_other_losses(loss):
    rng, truth = np.random.default_rng(2), {**TRUTH, "a": 20.0, "c": 0.05}
    y = rng.poisson(evaluate(PEAK, X, truth)).astype(float)
    if loss == "huber":
        y = evaluate(PEAK, X, truth) + NOISE + 150 * (np.arange(200) % 37 == 5)
    assert_same(jf.fit(PEAK, X, y, loss=loss), jf.fit(PEAK, X, y, truth, loss=loss))


@pytest.mark.parametrize("model", sampled([SINE, PEAK], [SINE]))
def test_fine_detail_in_large_data(model):
    x = np.linspace(0, 100, 50_000)
    truth = {**TRUTH, "s": 0.01} if model == PEAK else {"a": 1, "w": 913.0, "phase": 1, "c": 0}
    y = evaluate(model, x, truth) + np.random.default_rng(3).normal(0, 0.2, x.size)
    assert_same(jf.fit(model, x, y), jf.fit(model, x, y, truth))


def test_a_model_that_is_not_pointwise_in_two_variables():
    def spot(xy, a, u, v, width):
        shape = jnp.exp(-((xy[0] - u) ** 2 + (xy[1] - v) ** 2) / width**2)
        return a * shape / shape.sum()

    grid = np.array(np.meshgrid(np.arange(12.0), np.arange(12.0)))
    found = jf.fit(spot, grid, spot(grid, 50.0, 8.2, 2.6, 1.5))
    assert list(found.params.values()) == pytest.approx([50, 8.2, 2.6, 1.5])


def test_lifetimes_keep_their_order_under_a_convolution():
    def blurred(t, a, fast, b, slow):
        return np.convolve(response, a * np.exp(-t / fast) + b * np.exp(-t / slow))[: len(t)]

    t = np.arange(64) / 5
    response = np.exp(-(((t - 1) / 0.2) ** 2))
    y = blurred(t, 1, 0.5, 1, 3) + np.random.default_rng(0).normal(0, 0.005, (20, 64))
    fits = jf.fit_batch(blurred, t, y)
    np.testing.assert_allclose(fits.params["fast"], 0.5, 0.1)
    np.testing.assert_allclose(fits.params["slow"], 3, 0.1)


def test_a_model_that_reads_an_array_of_its_own():
    gain = 1 + X / 50
    found = jf.fit(lambda x, a, k: a * np.exp(-k * x) * gain, X, 2 * np.exp(-X / 20) * gain)
    assert found.params == pytest.approx({"a": 2, "k": 0.05})


@pytest.mark.thorough
def test_a_batch_finds_plane_waves_on_scattered_points():
    """A wrong wave leaves residuals that look like noise, in any order of such points."""
    rng = np.random.default_rng(0)
    (u, v), (k, q, p) = rng.uniform(0, 10, (2, 100)), rng.uniform(0.3, 2.5, (3, 100, 1))
    noise = rng.normal(size=(100, 100))
    y = 4 * np.sin(k * u + q * v + p) + noise
    result = jf.fit_batch("a*sin(k*u + q*v + p) + c", {"u": u, "v": v}, y)
    assert (result.rss < np.sum(noise**2, 1)).all()


@pytest.mark.thorough
def test_a_batch_puts_no_wave_packet_half_a_period_out():
    rng, x = np.random.default_rng(1), np.linspace(0, 10, 72)
    a, m, s, w = rng.uniform([8, 2, 0.4, 6], [15, 8, 1, 18], (300, 4)).T[..., None]
    noise = rng.normal(size=(300, 72))
    y = a * np.exp(-((x - m) ** 2) / (2 * s**2)) * np.cos(w * (x - m)) + noise
    result = jf.fit_batch("a*exp(-(x-m)^2/(2*s^2))*cos(w*(x-m))", x, y)
    assert (result.rss < np.sum(noise**2, 1)).all()
