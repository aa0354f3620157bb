import jax
import numpy as np
import pytest
from scipy import linalg
from statsmodels.tsa.arima_process import arma_acovf

import jaxfit as jf
from jaxfit.timeseries import identify, simulate

KEY = jax.random.key(0)


@pytest.mark.parametrize("ar", [[0.2, 0.5], [1.8, -0.99]])
def test_a_simulation_is_stationary_from_its_first_value(ar):
    y = np.asarray(simulate(KEY, 4, ar=ar, ma=[0.4, -0.3], intercept=-4, sigma2=2, batch=40_000))
    lags = arma_acovf(np.append(1, np.negative(ar)), [1, 0.4, -0.3], 4, 2)
    np.testing.assert_allclose(y.mean(0), -4 / (1 - sum(ar)), atol=0.02 * lags[0] ** 0.5)
    np.testing.assert_allclose(np.cov(y.T), linalg.toeplitz(lags), atol=0.03 * lags[0])


def test_an_integrated_simulation_sums_its_drift():
    assert simulate(KEY, 4, d=2, mean=1, sigma2=0).tolist() == [1, 3, 6, 10]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"ar": [0.5, 0.5]}, "stationary ar"),
        ({"ar": [0.2, 1.5]}, "stationary ar"),
        ({"ar": [0.2, 0.5], "sigma2": -1.0}, "sigma2 ≥ 0"),
        ({"mean": 1, "intercept": 1}, "not both"),
    ],
)
def test_an_impossible_model_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        simulate(KEY, 4, **model)


def record(noise):
    u, e = np.random.default_rng(0).normal(size=(2, 140))
    return u, np.convolve(u, np.linspace(1, 0.5, 11))[:140] + noise * e


def test_training_error_falls_and_validation_finds_the_order():
    u, y = record(0.3)
    y[[3, 100]] = np.nan
    fit = jax.device_get(identify(u, y, 50, at_rest=True))
    assert fit.success and 10 <= fit.order <= 13 and np.all(np.diff(fit.training_error) < 1e-12)
    design, rows = linalg.toeplitz(u, np.zeros(fit.order + 1)), np.delete(np.arange(70), 3)
    coef = np.linalg.lstsq(design[rows], y[rows])[0]
    np.testing.assert_allclose(fit.coef, np.pad(coef, (0, 50 - fit.order)))
    error = np.nanmean((design @ coef - y)[70:] ** 2) ** 0.5
    assert fit.validation_error.min() == pytest.approx(error)
    assert identify(0 * u, y, 50, at_rest=True).status == jf.Status.BAD_DATA


def test_an_unknown_past_does_not_bias_the_response():
    u, y = record(0)
    fit = identify(u[30:], y[30:] + 7, 15, intercept=True)
    assert fit.order == 10 and fit.intercept == pytest.approx(7)
    np.testing.assert_allclose(fit.coef[:11], np.linspace(1, 0.5, 11))
    with pytest.raises(ValueError, match="50 delays need at least 101 samples"):
        identify(u, y, 50)
