"""ARMA(2, 1) by exact likelihood, with standard errors."""

import jax
import numpy as np
from statsforecast.models import ARIMA as ForecastARIMA
from statsmodels.tsa.arima.model import ARIMA

import jaxfit as jf
from benchmarks.harness import compare, require_same

ORDER, LENGTH, SERIES = (2, 0, 1), 1000, 1000
PEER_SERIES = 5  # a loop's time is linear in its length


def with_statsforecast(y):
    return ForecastARIMA(order=ORDER).fit(y).model_["loglik"]


def with_statsmodels(y):
    return ARIMA(y, order=ORDER).fit().llf


def check(ours, theirs):
    """A peer may stop short of the maximum, but we may not."""
    if not np.all(ours.success):
        raise AssertionError("a fit failed")
    found = np.ravel(ours.log_likelihood)[:PEER_SERIES]
    require_same(np.minimum(found, theirs), theirs, 1, 1e-3)


def arma(y):
    count, looped = y.size // LENGTH, np.atleast_2d(y)[:PEER_SERIES]
    peers = {
        "statsforecast": (lambda: [*map(with_statsforecast, looped)], len(looped)),
        "statsmodels": (lambda: [*map(with_statsmodels, looped)], len(looped)),
    }
    work = f"`arima` (2, 0, 1), {count:,} series of {LENGTH:,}"
    compare(work, lambda: jf.timeseries.arima(y, ORDER), peers, check, count)


def main():
    model = {"ar": [0.6, -0.3], "ma": [0.4], "mean": 10}
    y = np.asarray(jf.timeseries.simulate(jax.random.key(0), LENGTH, **model, batch=SERIES))
    arma(y[0])
    arma(y)
