import numpy as np
import pytest
import statsmodels.api as sm
from agreement import assert_agrees

import jaxfit as jf
from jaxfit.noise import Proportional

X = np.linspace(0, 4, 50)
MEAN = np.exp(1 + 0.9 * X)


@pytest.mark.parametrize("power", [0.5, 0.8, 1, 1.5])
def test_agrees_with_a_generalised_linear_model(power):
    y = np.random.default_rng(0).normal(MEAN, 0.03 * MEAN**power)
    result = jf.fit("exp(a + b*x)", X, y, noise=Proportional(power))
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Tweedie(var_power=2 * power)).fit(tol=1e-12)
    assert_agrees(result, peer.params, peer.bse)
    assert result.rss == pytest.approx(peer.deviance, 1e-6)


def test_the_power_is_estimated():
    x = np.tile(X, 40)
    y = np.random.default_rng(0).normal(mean := np.tile(MEAN, 40), 0.05 * mean**0.7)
    result = jf.fit("exp(a + b*x)", x, y, [1, 1], noise=Proportional(None))
    assert result.noise_parameters["power"] == pytest.approx(0.7, abs=0.04)
    assert result.estimated == 4
    assert "power = 0." in repr(result)
    assert result.aic < jf.fit("exp(a + b*x)", x, y, [1, 1], noise=Proportional()).aic


def test_a_prediction_band_grows_with_the_curve():
    y = np.random.default_rng(0).normal(MEAN, 0.05 * MEAN)
    result = jf.fit("exp(a + b*x)", X, y, noise=Proportional())
    low, high = result.band(X, kind="prediction")
    np.testing.assert_allclose((high - low) / MEAN, 4 * 0.05, 0.25)


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="power must be"):
        Proportional(-1)
    with pytest.raises(ValueError, match="not positive"):
        jf.fit("a*x", [1, 2, 3], [1, 0, 3], noise=Proportional())
