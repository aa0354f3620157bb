"""Features of a long record that no sample of its points shows."""

import numpy as np
import pytest

import jaxfit as jf

X, PEAK = np.linspace(0, 1000, 100_000), "a*exp(-((x - m)/s)^2/2) + c"


def record(seed, width):
    """A peak of 13 standard errors."""
    rng = np.random.default_rng(seed)
    shape = np.exp(-(((X - (centre := rng.uniform(100, 900))) / width) ** 2) / 2)
    return centre, 13 * shape / np.linalg.norm(shape) + rng.normal(size=X.size)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [0.03, 1, 30])
def test_a_faint_peak_of_any_width(width):
    for seed in range(4):
        centre, y = record(seed, width)
        assert jf.fit(PEAK, X, y).params["m"] == pytest.approx(centre, abs=width)


def test_from_a_wrong_start_in_any_order_and_in_a_batch():
    (centre, y), order = record(5, 1), np.random.default_rng(0).permutation(X.size)
    for picks in slice(None), order:
        found = jf.fit(PEAK, X[picks], y[picks], [1, centre + 50, 1, 0]).params["m"]
        assert found == pytest.approx(centre, abs=1)
    centres, rows = zip(*(record(seed, 1) for seed in (6, 7)), strict=True)
    assert jf.fit_batch(PEAK, X, rows).params["m"] == pytest.approx(centres, abs=1)


@pytest.mark.parametrize("rate", [0.05, 97.3])
def test_a_faint_tone(rate):
    y = 0.06 * np.sin(rate * X + 1) + np.random.default_rng(8).normal(size=X.size)
    assert jf.fit("a*sin(w*x + p) + c", X, y).params["w"] == pytest.approx(rate, abs=2e-3)
