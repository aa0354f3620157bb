"""Padding, sampling and streaming change no answer."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxfit as jf

DECAY, START = "a*exp(-k*x) + c", {"k": 1.0}


def data(points):
    x = np.linspace(0, 6, points)
    return x, 2.5 * np.exp(-0.9 * x) + 0.5 + np.random.default_rng(points).normal(0, 0.05, points)


def assert_matches_scipy(result, function, x, y, **options):
    start = np.array(list(result.params.values())) * 1.001
    p, covariance = curve_fit(function, x, y, start, xtol=1e-14, ftol=1e-14, **options)
    errors = np.sqrt(np.diag(covariance))
    assert np.all(abs(list(result.params.values()) - p) < 1e-3 * errors)
    np.testing.assert_allclose(list(result.stderr.values()), errors, rtol=1e-4)
    assert result.dof == len(y) - len(p)


def numpy_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


@pytest.mark.parametrize("points", [64, 65, 1000, 5000, 65_537, 300_001])
def test_each_range_of_sizes(points):
    x, y = data(points)
    assert_matches_scipy(jf.fit(DECAY, x, y, START), numpy_decay, x, y)


def test_a_stream_with_sigma_gaps_and_bounds():
    x, y = data(100_000)
    sigma, y = 0.03 + x / 100, y.astype(np.float32)
    y[::9] = np.nan
    result = jf.fit(DECAY, x, y, START, sigma=sigma, nan_policy="omit", bounds={"k": (0, 5)})
    kept = ~np.isnan(y)
    assert_matches_scipy(
        result, numpy_decay, x[kept], y[kept], sigma=sigma[kept], absolute_sigma=True
    )


def test_a_feature_that_the_sample_misses():
    x, y = data(100_000)
    rare = np.arange(x.size) == 77_777
    result = jf.fit(DECAY + " + d*rare", {"x": x, "rare": rare}, y + 5 * rare, START)
    assert_matches_scipy(
        result, lambda x, a, k, c, d: numpy_decay(x, a, k, c) + d * rare, x, y + 5 * rare
    )


def test_a_captured_array_is_cut_into_blocks_with_x():
    x, y = data(100_000)
    background = np.sin(40 * x)
    result = jf.fit(lambda x, a, k, c: a * jnp.exp(-k * x) + c + background, x, y + background)
    assert_matches_scipy(result, numpy_decay, x, y)


@pytest.mark.parametrize("points", [50, 100_000])
@pytest.mark.parametrize(
    "feature",
    [
        lambda xp, x: xp.cumsum(x) / len(x) + x[-1] - x.mean(),
        lambda xp, x: xp.convolve(x, xp.ones(5), "same") + x[::-1] * xp.linspace(0, 1, len(x)),
        lambda xp, x: x * len(x),
    ],
)
def test_a_model_that_needs_the_whole_array(feature, points):
    x, y = data(points)
    result = jf.fit(lambda x, a, b: a * feature(jnp, x) + b, x, y)
    np.testing.assert_allclose(
        list(result.params.values()), np.polyfit(feature(np, x), y, 1), rtol=1e-7
    )


def test_a_peak_too_narrow_for_the_sample():
    x, y = data(300_000)
    y = y - 2.5 * np.exp(-0.9 * x) + 3 * np.exp(-(((x - 2) / 1e-4) ** 2))
    result = jf.fit("a*exp(-((x - m)/s)^2) + c", x, y, [2, 2.00003, 1.5e-4, 0.4])
    assert result.params == pytest.approx({"a": 3, "m": 2, "s": 1e-4, "c": 0.5}, rel=0.05)
