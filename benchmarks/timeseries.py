"""ARMA(2, 1) by exact likelihood, with standard errors."""

import warnings

import jax
import numpy as np
from statsforecast.models import ARIMA as ForecastARIMA
from statsmodels.tsa.arima.model import ARIMA

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus

ORDER, LENGTH, SERIES = (2, 0, 1), 1000, 1000
PEER_SERIES = 10  # a loop's time is linear in its length


def with_statsforecast(y):
    return ForecastARIMA(order=ORDER).fit(y).model_["loglik"]


def with_statsmodels(y):
    return ARIMA(y, order=ORDER).fit().llf


def compare(name, y):
    rows = np.atleast_2d(y)
    ours, looped = timed(lambda: jf.timeseries.arima(y, ORDER), 3), rows[:PEER_SERIES]
    if not np.all(ours.value.success):
        raise AssertionError("a fit failed")
    each, cells = ours.warm / len(rows), []
    for fit in with_statsforecast, with_statsmodels:
        with warnings.catch_warnings(action="ignore"):
            peer = timed(lambda fit=fit: [fit(series) for series in looped], 3)
        # A peer may stop short of the maximum, but we may not.
        found = np.ravel(ours.value.log_likelihood)[:PEER_SERIES]
        require_same(np.minimum(found, peer.value), peer.value, 1, 1e-3)
        cells.append(versus(peer.warm / len(looped), each))
    row(name, duration(each), *cells, duration(ours.cold))


def main():
    table(
        f"ARMA(2, 1) with a mean on {LENGTH:,} samples, time per series",
        *("series", "jaxfit", "statsforecast", "statsmodels", "cold"),
    )
    model = {"ar": [0.6, -0.3], "ma": [0.4], "mean": 10}
    y = np.asarray(jf.timeseries.simulate(jax.random.key(0), LENGTH, **model, batch=SERIES))
    compare("1", y[0])
    compare(f"{SERIES:,}", y)
