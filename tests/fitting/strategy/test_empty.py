"""Empty rows of a batch are given up early, and no row with a signal is taken for one."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxfit as jf

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")

PEAK, START = "a*exp(-(x - m)^2/(2*s^2)) + c", [3, 5, 0.5, 3]
x = np.linspace(0, 10, 72)


def peak(x, a, m, s, c):
    return a * np.exp(-((x - m) ** 2) / (2 * s**2)) + c


def test_empty_rows_fail_by_name_and_soon_and_leave_the_others_alone():
    y = np.random.default_rng(0).normal(peak(x, *START), 0.1, (120, x.size))
    y[20:] += 3 - peak(x, *START)
    with pytest.warns(jf.FitWarning, match="noise about a constant"):
        result = jf.fit_batch(PEAK, x, y, START)
    assert set(result.status[20:]) == {jf.Status.CONVERGED, jf.Status.NO_SIGNAL}
    assert result.steps[20:].max() <= 150
    expected = [curve_fit(peak, x, row, START)[0] for row in y[:20]]
    np.testing.assert_allclose(np.transpose([*result.params.values()])[:20], expected, 1e-5)


@pytest.mark.parametrize(
    "kind", ["even", *(pytest.param(k, marks=pytest.mark.thorough) for k in ["uneven", "spikes"])]
)
def test_a_narrow_peak_far_from_its_start_is_not_taken_for_noise(kind):
    rng, options = np.random.default_rng(1), {}
    centres = rng.uniform(1, 9, (60, 1))
    y = rng.normal(peak(x, 1.5, centres, 0.2, 3), 0.1)
    if kind == "uneven":
        options["sigma"] = np.where(np.arange(x.size) % 5, 0.1, 30)
        y = rng.normal(peak(x, 1.5, centres, 0.2, 3), options["sigma"])
    if kind == "spikes":
        options["loss"], y = "huber", rng.normal(peak(x, 1.5, centres, 0.4, 3), 0.1)
        y[:, 3::20] += 100
    result = jf.fit_batch(PEAK, x, y, [1, 20, 0.3, 3], **options)
    np.testing.assert_allclose(result.params["m"], centres[:, 0], atol=0.15)


def test_flat_rows_that_the_model_describes_are_rescued():
    y = np.random.default_rng(2).normal(5, 0.1, (30, x.size))
    result = jf.fit_batch("a*exp(-k*x)", x, y, [1, 500])
    tight = {"p0": [5, 0.01], "ftol": 1e-14, "xtol": 1e-14, "method": "trf", "jac": "3-point"}
    expected = [curve_fit(lambda x, a, k: a * np.exp(-k * x), x, r, **tight)[0] for r in y]
    np.testing.assert_allclose(np.transpose([*result.params.values()]), expected, atol=1e-6)


def test_a_linear_model_is_fitted_to_noise_however_ill_conditioned():
    years, y = x + 2000, np.random.default_rng(3).normal(size=(20, x.size))
    result = jf.fit_batch("a + b*x + c*x^2 + d*x^3", years, y)
    expected = [np.polynomial.Polynomial.fit(years, row, 3)(years) for row in y]
    np.testing.assert_allclose(result.predict(years), expected, atol=1e-4)


@pytest.mark.thorough
def test_a_few_counts_in_one_bin_of_a_dark_row_are_no_signal():
    rng = np.random.default_rng(4)
    y = rng.poisson(np.where(np.arange(300)[:, None] < 50, peak(x, 8, 2, 0.4, 0.3), 0.3))
    result = jf.fit_batch(PEAK, x, y, START, loss="poisson")
    np.testing.assert_allclose(result.params["m"][:50], 2, atol=0.4)
    assert np.isin(result.status[50:], [0, jf.Status.NO_SIGNAL]).mean() > 0.99
    assert np.median(result.steps[50:]) < 150


def assert_no_row_is_worse_than_the_truth(result, y, truth):
    assert result.success.all()
    assert (result.rss < np.sum((y - truth) ** 2, 1) + 15).all()


@pytest.mark.thorough
def test_several_peaks_among_few_points_are_not_taken_for_noise():
    rng, t = np.random.default_rng(5), np.linspace(0, 10, 20)
    truth = sum(peak(t, 50, rng.uniform(m, m + 1.5, (150, 1)), 0.45, 0) for m in (1, 4.3, 7.5))
    model = " + ".join(f"a{i}*exp(-(x - m{i})^2/(2*s^2))" for i in range(3))
    y = rng.normal(truth)
    assert_no_row_is_worse_than_the_truth(jf.fit_batch(model, t, y), y, truth)


@pytest.mark.thorough
def test_a_chirp_is_not_taken_for_noise():
    rng = np.random.default_rng(6)
    w, b, p = rng.uniform([4, 0.1, 0], [8, 0.5, 6], (150, 3)).T[..., None]
    y = rng.normal(truth := 5 * np.sin(w * x + b * x**2 + p))
    result = jf.fit_batch("a*sin(w*x + b*x^2 + p) + c", x, y, sigma=1)
    assert_no_row_is_worse_than_the_truth(result, y, truth)


def test_a_row_that_scatters_more_than_its_sigma_is_not_empty():
    y = np.random.default_rng(7).normal(3, 1, (20, x.size))
    assert jf.Status.NO_SIGNAL in jf.fit_batch(PEAK, x, y, START, sigma=1).status
    assert jf.Status.NO_SIGNAL not in jf.fit_batch(PEAK, x, y, START, sigma=0.1).status
