"""How often each check fails, on sound fits and on fits with a known fault."""

import numpy as np
import pytest
import statsmodels.api as sm

import jaxfit as jf

PEAK, TRUTH = "a*exp(-((x - m)/s)^2/2) + c", [5, 5, 0.8, 0.5]
thorough = pytest.mark.thorough


def peak(x, height=5, floor=0.5):
    return height * np.exp(-(((x - 5) / 0.8) ** 2) / 2) + floor


def failed(result):
    return {name: np.mean(flags) for name, flags in result.checks.items()}


@pytest.mark.parametrize("points", [100, *(pytest.param(n, marks=thorough) for n in (20, 1000))])
@pytest.mark.parametrize("kind", ["gaussian", "sparse", "bright", "binomial", "outliers"])
def test_sound_fits_pass(kind, points):
    x, rng, shape = np.linspace(0, 10, points), np.random.default_rng(0), (2000, points)
    sd = 0.1 * np.where(rng.random(shape) < 0.08, 10, 1) if kind == "outliers" else 0.1
    y, start, options = rng.normal(peak(x), sd, shape), TRUTH, {"sigma": 0.1}
    if kind == "outliers":
        options["loss"] = "huber"
    elif kind == "binomial":
        # A curve that reached a probability of one would fail, which is not what this tests.
        y, start = rng.binomial(40, peak(x, 0.6, 0.1), shape), [0.6, 5, 0.8, 0.1]
        options = {"noise": jf.noise.Binomial(40), "bounds": {"c": (0, 1)}}
    elif kind != "gaussian":
        start = [80, 5, 0.8, 0.05 if kind == "sparse" else 30]
        y = rng.poisson(peak(x, 80, start[3]), shape)
        options = {"loss": "poisson", "bounds": {"c": (0, None)}}
    result = jf.fit_batch(PEAK, x, y, start, **options)
    assert max(failed(result).values()) < 0.01 and "failed the check" not in str(result)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("points", [100, 3000, 100_000])
def test_a_wrong_shape_is_structure_in_any_order(points, shuffled):
    x, rng = np.linspace(0, 10, points), np.random.default_rng(1)
    x, noise = rng.permutation(x) if shuffled else x, rng.normal(0, 0.004 * points**0.5, points)
    assert not any(jf.fit(PEAK, x, peak(x) + noise, TRUTH).checks.values())
    result = jf.fit(PEAK, x, 5 / (1 + (x - 5) ** 2) + noise, TRUTH)
    assert result.checks["structure"] and "have structure" in str(result)


def test_each_row_of_a_batch_is_checked_in_its_own_order():
    rng, wrong = np.random.default_rng(2), np.arange(40) % 4 == 0
    x, sigma = rng.uniform(0, 10, (40, 80)), rng.uniform(0.02, 0.04, 80)
    y = rng.normal(np.where(wrong[:, None], 5 / (1 + (x - 5) ** 2), peak(x)), sigma)
    result = jf.fit_batch(PEAK, x, y, TRUTH, sigma=sigma)
    assert np.array_equal(result.checks["structure"], wrong)
    assert np.array_equal(result.checks["scatter"], wrong)
    assert '10 fits failed the check "structure"' in str(result)
    assert result.rss[1] == pytest.approx(jf.fit(PEAK, x[1], y[1], TRUTH, sigma=sigma).rss)


def test_uneven_noise_brings_sandwich_errors():
    x = np.linspace(0, 10, 200)
    rows = np.random.default_rng(3).normal(1 + 2 * x, 0.02 + 0.1 * x, (300, 200))
    batch = jf.fit_batch("a + b*x", x, rows)
    assert failed(batch)["uneven"] > 0.95 and failed(batch)["structure"] < 0.03
    assert "Median sandwich errors" in str(batch)
    result, peer = jf.fit("a + b*x", x, rows[0]), sm.OLS(rows[0], sm.add_constant(x)).fit()
    assert [*result.stderr.values()] == pytest.approx(peer.bse)
    assert [*result.sandwich_stderr().values()] == pytest.approx(peer.HC3_se)
    assert f"Sandwich errors: a ± {peer.HC3_se[0]:.4g}, b ± " in str(result)
    assert not jf.fit("a + b*x", x, rows[0], sigma=0.02 + 0.1 * x).checks["uneven"]


@pytest.mark.parametrize(("factor", "word"), [(2, "more"), (0.5, "less")])
def test_scatter_that_contradicts_sigma_or_poissons_law(factor, word):
    x, rng = np.linspace(0, 10, 100), np.random.default_rng(4)
    y = rng.normal(peak(x), 0.1 * factor**1.5)
    for loss in ("l2", "huber") if factor > 1 else ("l2",):
        assert f"scatter {word} than sigma" in str(jf.fit(PEAK, x, y, TRUTH, sigma=0.1, loss=loss))
    assert not jf.fit(PEAK, x, y, TRUTH).checks["scatter"]
    counts = factor**2 * rng.poisson(peak(x, 200, 50))
    assert f"scatter {word} than counting" in str(jf.fit(PEAK, x, counts, loss="poisson"))


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_exact_data_and_any_units(scale):
    x = np.linspace(0, 10, 100)
    start = [5 * scale, 5.1, 0.7, scale]
    assert not any(jf.fit(PEAK, x, scale * peak(x), start).checks.values())
    assert jf.fit(PEAK, x, scale * 5 / (1 + (x - 5) ** 2), start).checks["structure"]
