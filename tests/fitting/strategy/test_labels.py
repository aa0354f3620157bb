"""Among equivalent answers: the one nearest the start, and the same one in every row."""

import everyday
import numpy as np
import pytest
from scipy.special import wofz

import jaxfit as jf

X = np.linspace(0, 10, 201)
ORAL, HOURS, _ = everyday.MODELS["oral dose"]
TRIPLET = " + ".join(map(everyday.PEAK.format, "123")) + " + c"


def noise(sd, *shape, seed=0):
    return np.random.default_rng(seed).normal(0, sd, shape)


@pytest.mark.thorough
def test_an_absent_peak_is_undetermined_and_leaves_the_others_alone():
    pair, truth = everyday.MODELS["two peaks"][0], [3, 3, 0.4, 2, 4.5, 0.4, 1]
    y = np.asarray(jf.Model(pair)(X, **dict(zip(jf.Model(pair).parameters, truth, strict=True))))
    y = y + noise(0.05, 30, 201)
    result = jf.fit_batch(TRIPLET, X, y, [2, 3.1, 0.5, 2, 4.4, 0.5, 1, 6, 0.5, 1])
    expected = jf.fit_batch(pair, X, y, truth)
    absent = result.undetermined["m3"]
    assert result.success.all() and absent.any()
    for name, value in expected.params.items():
        assert np.all(abs(result.params[name] - value) < 6 * expected.stderr[name])
        np.testing.assert_allclose(result.stderr[name][absent], expected.stderr[name][absent], 1e-4)

    row = y[absent][0]
    one = jf.fit(TRIPLET, X, row, [2, 3.1, 0.5, 2, 4.4, 0.5, 1, 600, 0.5, 1])
    assert [name for name, flag in one.undetermined.items() if flag] == ["a3", "m3", "s3"]
    for method in "profile", "bootstrap":
        found, wanted = (
            r.confidence_intervals(method=method, count=200)["m2"]
            for r in (one, jf.fit(pair, X, row, truth))
        )
        assert found == pytest.approx(wanted, 1e-4)


def test_a_plate_has_one_sign_of_hills_n():
    dose, potency = 1e-5 / 3.0 ** np.arange(10), np.geomspace(1e-8, 3e-7, 48)[:, None]
    rows = 100 / (1 + dose / potency) + noise(2, 48, 10)
    assert np.all(jf.fit_batch(jf.models.hill() + "c", dose, rows).params["n"] > 0)


@pytest.mark.parametrize("model", [ORAL, ORAL.replace("d*ka/", "100/v*ka/")])
def test_absorption_and_elimination_do_not_swap(model):
    ka, ke = np.random.default_rng(1).uniform([1, 0.1], [3, 0.3], (30, 2)).T[..., None]
    y = 10 * ka / (ka - ke) * (np.exp(-ke * HOURS) - np.exp(-ka * HOURS)) + noise(0.1, 30, 13)
    result = jf.fit_batch(model, HOURS, y)
    assert len({*(result.params["ka"] > result.params["ke"])}) == 1
    assert "can be exchanged" in str(result) and "ka with ke" in str(result)
    started = jf.fit_batch(model, HOURS, y, {"ka": 50, "ke": 1e-3})
    assert np.all(started.params["ka"] > started.params["ke"])


def test_rows_agree_under_a_symmetry_that_no_convention_knows():
    k = np.random.default_rng(2).uniform(3, 5, (40, 1))
    y = 2 * np.exp(-X / (k + 1 / k)) + noise(0.01, 40, 201)
    found = jf.fit_batch("a*exp(-x/(k + 1/k))", X, y).params["k"]
    assert len({*(found > 1)}) == 1
    np.testing.assert_allclose(np.maximum(found, 1 / found), k[:, 0], 0.03)


def test_voigts_have_positive_areas_and_widths():
    def voigt(x, area, centre, sigma, gamma):
        return area * wofz((x - centre + 1j * gamma) / (sigma * 2**0.5)).real / sigma

    centres = np.linspace(3, 7, 24)[:, None]
    result = jf.fit_batch(voigt, X, voigt(X, 2, centres, 0.3, 0.2) + noise(0.02, 24, 201))
    assert all(np.all(result.params[name] > 0) for name in ("area", "sigma", "gamma"))


def test_a_width_keeps_the_sign_of_its_start():
    y = 2 * np.exp(-((X - 5) ** 2) / 0.1) + noise(0.02, 200, 201)
    widths = np.geomspace(0.3, 30, 200)
    assert np.all(
        jf.fit_batch(everyday.MODELS["peak"][0], X, y, [1, 5.2, widths, 0]).params["s"] > 0
    )


@pytest.mark.parametrize("search", ["auto", False])
def test_an_angle_stays_near_its_start(search):
    def spot(xy, a, sx, sy, angle):
        (u, v), c, s = xy, np.cos(angle), np.sin(angle)
        return a * np.exp(-(((u * c - v * s) / sx) ** 2 + ((u * s + v * c) / sy) ** 2) / 2)

    xy = tuple(np.indices((16, 16)).reshape(2, -1) - 7.5)
    y = spot(xy, 1, 2, 4, 0.6) + noise(0.01, 12, 256)
    result = jf.fit_batch(spot, xy, y, [1, 3, 3, 0.3], search=search)
    assert np.all(abs(result.params["angle"] - 0.3) < np.pi)
    np.testing.assert_allclose(result.rss, jf.fit_batch(spot, xy, y, [1, 2, 4, 0.6]).rss, 1e-8)


def test_an_absent_peak_does_not_take_over_its_neighbour():
    y, start = (
        3 * np.exp(-(((X - 3) / 0.4) ** 2) / 2) + noise(0.1, 40, 201),
        [3, 3, 0.4, 1, 4, 0.4, 0],
    )
    result = jf.fit_batch(everyday.MODELS["two peaks"][0], X, y, start)
    np.testing.assert_allclose(result.params["a1"], 3, atol=0.3)
    one = jf.fit(everyday.MODELS["two peaks"][0], X, y[result.undetermined["a2"]][0], start)
    drawn, wald = (
        one.confidence_intervals(method=m, count=200)["c"] for m in ("bootstrap", "wald")
    )
    assert np.ptp(drawn) == pytest.approx(np.ptp(wald), 0.3)
    assert np.isinf(one.derived("a2").stderr) and np.ptp(one.band(X), 0).max() < 0.3


def test_top_and_bottom_do_not_swap_to_evade_a_bound():
    dose = np.logspace(-2, 2, 10)
    y = np.random.default_rng(0).normal(-6 + 106 / (1 + dose), 1, (3, 10))
    found = jf.fit_batch(jf.models.dose_response(), dose, y, bounds={"bottom": (0, None)}).params
    assert np.all((found["bottom"] == 0) & (found["top"] > 90) & (found["hill"] < 0))
