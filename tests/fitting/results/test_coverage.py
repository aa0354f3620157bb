"""How often 95% intervals hold the truth, where the textbook formulas fall short."""

import numpy as np
import pytest

import jaxfit as jf

X = np.linspace(0, 6, 40)
DECAY, FLOOR = "a*exp(-k*x) + c", {"c": (0, None)}


def covered(ends, truth):
    return np.mean((ends[0] <= truth) & (truth <= ends[1]), 0)


@pytest.mark.parametrize("background", [0, 0.01, 0.05])
def test_a_band_near_a_bound(background):
    truth = 2.5 * np.exp(-0.9 * X) + background
    y = truth + np.random.default_rng(1).normal(0, 0.1, (3000, 40))
    assert covered(jf.fit_batch(DECAY, X, y, [2, 1, 0.1], bounds=FLOOR).band(X), truth).min() > 0.92


def test_a_band_in_the_rows_that_end_on_the_bound():
    truth = 2.5 * np.exp(-0.9 * X) + 0.005
    y = truth + np.random.default_rng(2).normal(0, 0.1, (3000, 40))
    result = jf.fit_batch(DECAY, X, y, [2, 1, 0.1], bounds=FLOOR)
    assert covered(np.array(result.band(X))[:, result.at_bound["c"]], truth).min() > 0.92


def test_a_band_of_counts_near_a_bound():
    truth = 40 * np.exp(-1.5 * X) + 0.05
    y = np.random.default_rng(3).poisson(truth, (2000, 40))
    result = jf.fit_batch(DECAY, X, y, [30, 1, 0.1], bounds=FLOOR, loss="poisson")
    assert covered(result.band(X), truth).min() > 0.92


@pytest.mark.parametrize("spread", ["proportional", "growing", "even"])
def test_the_default_bootstrap(spread):
    truth, curve = {"a": 2.5, "k": 0.9, "c": 0.5}, 2.5 * np.exp(-0.9 * X) + 0.5
    sd = {"proportional": 0.1 * curve, "growing": 0.01 + 0.03 * X, "even": 0.1}[spread]
    result = jf.fit_batch(DECAY, X, np.random.default_rng(4).normal(curve, sd, (600, 40)), truth)
    for name, ends in result.confidence_intervals(method="bootstrap", count=200).items():
        share = covered(ends, truth[name])
        assert 0.92 < share < 0.99 if spread == "even" else share > 0.88


@pytest.mark.parametrize("share", [0, 0.1])
def test_huber_with_sigma(share):
    truth, rng = {"a": 2.5, "k": 0.9, "c": 0.5}, np.random.default_rng(5)
    sd = np.where(rng.random((3000, 40)) < share, 0.5, 0.05)
    y = rng.normal(2.5 * np.exp(-0.9 * X) + 0.5, sd)
    result = jf.fit_batch(DECAY, X, y, truth, sigma=0.05, loss="huber")
    for name, ends in result.confidence_intervals().items():
        assert 0.92 < covered(ends, truth[name]) < 0.98
