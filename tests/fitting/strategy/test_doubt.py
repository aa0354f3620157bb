"""What happens to a start that converges to the wrong place."""

import pickle
import re

import everyday
import numpy as np
import pytest
from reference import sampled

import jaxfit as jf
from jaxfit.fitting.strategy import doubt

X, PEAK = np.linspace(0, 10, 101), everyday.MODELS["peak"][0]
NOISE = np.random.default_rng(0).normal(0, 0.05, (200, 101))
ROUGH = [1.5, 5, 0.4, 0.5]


def peak(height, centre, width=0.4):
    return height * np.exp(-(((X - centre) / width) ** 2) / 2)


@pytest.fixture
def searched(monkeypatch):
    """The number of rows in each search that a doubt causes."""
    counts, find_starts = [], doubt.find_starts

    def counted(executor, rows, *arguments):
        counts.append(len(rows))
        return find_starts(executor, rows, *arguments)

    monkeypatch.setattr(doubt, "find_starts", counted)
    doubt._experience.cache_clear()
    return counts


@pytest.mark.parametrize("name", sampled(everyday.MODELS, ["peak", "sine", "dose–response"]))
def test_everyday_models_from_any_start(name):
    cases = [everyday.case(name, seed) for seed in range(100, 112)]
    assert {everyday.outcome(c, start) for c in cases for start in everyday.STARTS} == {"right"}


@pytest.mark.parametrize("loss", ["l2", "huber", "poisson"])
def test_the_three_modes(loss):
    y, start = peak(1.5, 7.5) + 0.5 + NOISE[0], [1.5, 2, 0.4, 0.5]
    if loss == "poisson":
        y, start = np.random.default_rng(0).poisson(peak(150, 7.5) + 50), [150, 5, 0.4, 50]
    result = jf.fit(PEAK, X, y, ROUGH if loss == "l2" else start, loss=loss)
    assert result.params["m"] == pytest.approx(7.5, abs=0.05) and "a search" in str(result)
    assert not any(result.checks.values())
    if loss == "l2":
        local = jf.fit(PEAK, X, y, ROUGH, search=False)
        assert abs(local.params["m"] - 7.5) > 1 and local.checks["structure"]


@pytest.mark.parametrize("lesser", [1.5, 1])
def test_a_start_on_a_lesser_peak_stays_and_the_report_names_the_other(lesser):
    y, start = peak(3, 2.5) + peak(lesser, 7.5) + NOISE[1], [1, 7.4, 0.5, 0]
    result = jf.fit(PEAK, X, y, start)
    assert result.params["m"] == pytest.approx(7.5, abs=0.1)
    assert "lower minimum lies elsewhere" in str(result) and re.search(
        r"m = 2\.(49|5)", str(result)
    )
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert jf.fit(PEAK, X, y, start, search=True).params["m"] == pytest.approx(2.5, abs=0.1)
    batch = jf.fit_batch(PEAK, X, y - NOISE[1] + NOISE[:20], start)
    assert np.allclose(batch.params["m"], 7.5, atol=0.2) and "for 20 fits" in str(batch)


def test_a_minimum_that_explains_nothing_yields_to_an_imperfect_one():
    result = jf.fit(PEAK, X, 3 / (1 + ((X - 7.5) / 0.3) ** 2) + NOISE[2] / 10, [1, 2, 0.4, 0])
    assert result.params["m"] == pytest.approx(7.5, abs=0.02) and result.checks["structure"]


def test_sound_fits_are_not_searched(searched):
    jf.fit_batch(PEAK, X, peak(1.5, 5.2) + NOISE, ROUGH)
    for noise in NOISE[:50]:
        jf.fit(PEAK, X, peak(1.5, 5.2) + noise, ROUGH)
    assert not searched


def test_a_slightly_wrong_model_is_searched_once_but_a_wrong_row_always(searched):
    rows = 3 / (1 + (X - 5.2) ** 2) + NOISE / 5
    for y in rows[:30]:
        assert jf.fit(PEAK, X, y, ROUGH).checks["structure"]
    assert searched == [1]
    doubt._experience.cache_clear()
    rows[77] = peak(1.5, 7.5) + 0.5 + NOISE[0]
    assert jf.fit_batch(PEAK, X, rows, ROUGH).params["m"][77] == pytest.approx(7.5, abs=0.05)
    assert sum(searched) <= 6


def test_bad_arguments():
    with pytest.raises(ValueError, match="search=False needs a start for a, m, s, c"):
        jf.fit(PEAK, X, X, search=False)
    with pytest.raises(ValueError, match='search must be "auto", True or False'):
        jf.fit_batch(PEAK, X, NOISE, search="yes")
    with pytest.raises(jf.FitError, match="PLATEAU"):
        jf.fit(PEAK, X, peak(1, 5) + NOISE[0], [1, 5000, 1, 0], search=False)


def test_an_earlier_fit_does_not_excuse_a_missed_feature():
    model, x = "a*exp(-k*x)*(1 - d*exp(-(x - m)^2/(2*s^2)))", X
    trend, start = 5 * np.exp(-0.3 * x), [5, 0.3, 0.5, 3, 0.2]
    jf.fit(model, x, trend * (1 - peak(0.5, 3, 0.2)) + 0.02 * np.sin(3 * x) + NOISE[0] / 10, start)
    y = trend * (1 - peak(0.5, 6, 0.2)) + NOISE[1] / 10
    assert jf.fit(model, x, y, start).params["m"] == pytest.approx(6, abs=0.02)


def test_gaps_and_other_variables_do_not_hide_a_doubt():
    y, order = peak(1.5, 7.5) + 0.5 + NOISE[0], np.random.default_rng(0).permutation(101)
    fits = [
        jf.fit(PEAK, X, y, ROUGH, weights=np.arange(101) % 2),
        jf.fit(f"{PEAK} + z", {"x": X[order], "z": 1.0}, y[order], ROUGH),
        jf.fit(f"{PEAK} + d*z", {"x": X[order], "z": NOISE[1]}, y[order], [*ROUGH, 0]),
    ]
    assert [fit.params["m"] for fit in fits] == pytest.approx([7.5] * 3, abs=0.05)


def test_a_fit_that_explains_nothing_is_searched_though_it_leaves_no_structure():
    x = np.linspace(0, 600, 2000)
    y = 0.3 * np.sin(7 * x + 1) + np.random.default_rng(0).normal(size=x.size)
    assert jf.fit("a*sin(w*x + p)", x, y, [1, 2, 0]).params["w"] == pytest.approx(7, abs=0.01)


def test_a_global_fit_in_doubt():
    rows = np.outer([1, 1.5, 2], peak(1, 7.5)) + NOISE[:3]
    result = jf.fit_batch(PEAK, X, rows, [1, 3, 1, 0], shared=["m", "s"])
    assert result.params["m"] == pytest.approx([7.5] * 3, abs=0.05)


@pytest.mark.parametrize("loss", ["bisquare", "cauchy"])
def test_a_robust_search_is_not_caught_by_a_run_of_outliers(loss):
    x = np.linspace(0, 10, 200)
    y = np.random.default_rng(0).normal(2 * np.exp(-((x - 3) ** 2) / 0.5), 0.1)
    y[150:155] += 8
    result = jf.fit("a*exp(-(x - m)**2/(2*s**2)) + c", x, y, loss=loss)
    assert result.params["m"] == pytest.approx(3, abs=0.05)
