"""Global fits of many dim rows, against the truth that they were simulated from."""

import numpy as np
import pytest
from linear_cases import thorough
from scipy import optimize

import jaxfit as jf

T, DECAY, PEAK = np.arange(32) / 4, "a*exp(-x/w) + b", "a*exp(-((x - m)/w)^2/2) + b"
POSITIVE = {"a": (0, None), "b": (0, None)}


def decays(rng, rows, top):
    return rng.uniform(0, top, (rows, 1)) * np.exp(-T / 2) + 0.1


def peaks(rng, rows, height):
    centres = rng.uniform(3.5, 4.5, (rows, 1))
    return height * rng.uniform(0.7, 1.3, (rows, 1)) * np.exp(-(((T - centres) / 0.6) ** 2) / 2) + 1


def counted_decays(rng, rows=500, x=T, unit=1):
    y, start = rng.poisson(decays(rng, rows, 10)), [1, 1.5 * unit, 0.1]
    return jf.fit_batch(DECAY, x * unit, y, start, shared="w", loss="poisson", bounds=POSITIVE)


def noisy_decays(rng):
    y = rng.normal(decays(rng, 500, 0.6), 0.4)
    return jf.fit_batch(DECAY, T, y, [1, 1.5, 0.1], shared="w", bounds=POSITIVE)


def noisy_peaks(rng):
    return jf.fit_batch(PEAK, T, rng.normal(peaks(rng, 500, 3)), [3, 4, 0.7, 1], shared="w")


def counted_peaks(rng):
    y = rng.poisson(peaks(rng, 300, 8))
    return jf.fit_batch(PEAK, T, y, [8, 4, 0.7, 1], shared=("w", "b"), loss="poisson")


def misses(result, truth):
    """How many standard errors the shared width is from the truth."""
    row = np.flatnonzero(result.success)[0]
    return (result.params["w"][row] - truth) / result.stderr["w"][row]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
@pytest.mark.parametrize(
    ("fit", "truth", "draws"),
    [
        (counted_decays, 2, 10),
        (noisy_peaks, 0.6, 10),
        thorough(counted_decays, 2, 100),
        thorough(noisy_decays, 2, 100),
        thorough(noisy_peaks, 0.6, 100),
        thorough(counted_peaks, 0.6, 100),
    ],
)
def test_intervals_cover(fit, truth, draws):
    z = np.array([misses(fit(np.random.default_rng(seed)), truth) for seed in range(draws)])
    assert np.mean(abs(z) < 1.96) >= 0.88 and abs(z.mean()) < 1 and z.std() > 0.5


@pytest.mark.thorough
def test_neither_units_nor_an_x_for_each_row_change_the_correction():
    usual = counted_decays(np.random.default_rng(0))
    other = counted_decays(np.random.default_rng(0), x=np.tile(T, (500, 1)), unit=1e-9)
    for field in "params", "stderr":
        expected = 1e-9 * getattr(usual, field)["w"]
        np.testing.assert_allclose(getattr(other, field)["w"], expected, 1e-3)


def test_the_report_and_the_bands_know_of_the_correction():
    result = counted_decays(np.random.default_rng(0))
    assert "corrected for bias" in str(result) and result.at_bound["b"].any()
    free = ~result.at_bound["a"] & ~result.at_bound["b"]
    errors = result.derived("a*exp(-3/w) + b").stderr
    assert np.all((result.band([3])[1] - result.predict([3]))[free, 0] > 1.959 * errors[free])


@pytest.mark.thorough
def test_gaps_and_bad_rows():
    rng = np.random.default_rng(0)
    y = np.ma.array(rng.poisson(decays(rng, 2000, 10)), mask=rng.random((2000, 32)) < 0.2)
    y[0, 0] = -1
    with pytest.warns(jf.FitWarning):
        result = jf.fit_batch(
            DECAY, T, y, [1, 1.5, 0.1], shared="w", loss="poisson", bounds=POSITIVE
        )
    assert result.status[0] == jf.Status.BAD_DATA and abs(misses(result, 2)) < 3


@pytest.mark.thorough
def test_a_shared_bend_on_a_data_point():
    for rng in map(np.random.default_rng, range(8)):
        y = rng.normal(rng.uniform(0, 0.5, (300, 1)) * np.maximum(T - 4, 0))
        result = jf.fit_batch("b + a*maximum(x - w, 0)", T, y, [0, 1, 3.3], shared="w")
        assert abs(misses(result, 4)) < 3.5


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_the_slope_of_many_short_binomial_curves():
    rng, dose = np.random.default_rng(0), np.linspace(-4, 4, 9)
    y = rng.binomial(2, 1 / (1 + np.exp(rng.uniform(-1, 1, (1000, 1)) - dose)))
    noise = jf.noise.Binomial(2)
    result = jf.fit_batch("expit(w*(x - m))", dose, y, [1, 0], shared="w", noise=noise)
    assert abs(misses(result, 1)) < 3


def test_bright_rows_keep_the_least_squares_answer():
    y = (rng := np.random.default_rng(0)).normal(decays(rng, 300, 50), 0.4)

    def rss(w):
        return np.linalg.lstsq(np.c_[np.exp(-T / w), T**0], y.T)[1].sum()

    result = jf.fit_batch(DECAY, T, y, [1, 1.5, 0.1], shared="w")
    assert abs(misses(result, optimize.minimize_scalar(rss, (1, 2, 3)).x)) < 1e-3


@pytest.mark.thorough
def test_rows_too_dim_to_correct_fail():
    y = (rng := np.random.default_rng(0)).normal(peaks(rng, 200, 1))
    bounds = {"a": (0, None), "m": (3, 5), "w": (0.2, 2)}
    with pytest.warns(jf.FitWarning, match="too dim"):
        assert not jf.fit_batch(PEAK, T, y, [1, 4, 0.7, 1], shared="w", bounds=bounds).success.any()
