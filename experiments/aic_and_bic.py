"""Choosing the order of an autoregression, and forecasting (Brunton and Kutz 4.7).

The series are y(t) = −4 + 0.2y(t − 1) + 0.5y(t − 2) + noise of the given `variance`. There are
`datasets` of them, with `points` values each.
"""

import jax
import numpy as np

import jaxfit as jf
from jaxfit import timeseries

ORDERS = [(1, 0, 0), (2, 0, 0), (3, 0, 0)]
OTHERS = {
    "MA(2)": ((0, 0, 2), {"ma": [0.8, 0.5]}),
    "ARIMA(1, 1, 1)": ((1, 1, 1), {"ar": [0.6], "ma": [0.4], "d": 1}),
}


def run(figure, rng, *, datasets=1000, points=100, variance=2.0):
    key = jax.random.key(rng.integers(2**31))
    y = timeseries.simulate(
        key, points, ar=[0.2, 0.5], intercept=-4, sigma2=variance, batch=datasets
    )
    fits = jax.device_get(timeseries.select_order(y, ORDERS).fits)
    scores = {"AIC": np.asarray(fits.aic), "BIC": np.asarray(fits.bic)}  # (datasets, orders)
    picks = {name: np.eye(3)[np.nanargmin(score, 1)].mean(0) for name, score in scores.items()}

    figure.set_size_inches(8, 5.4)
    (first, often), bottom = figure.subplots(2, 2)
    for name, marker, shift in ("AIC", "o", -0.2), ("BIC", "s", 0.2):
        first.plot([1, 2, 3], scores[name][0], marker=marker, label=name)
        often.bar(np.arange(1, 4) + shift, picks[name], 0.4, label=name)
    first.set(xlabel="order", ylabel="criterion", xticks=[1, 2, 3], title="One series")
    often.set(xlabel="order", ylabel="share chosen", xticks=[1, 2, 3], title=f"{datasets:,} series")
    first.legend()
    often.legend()

    others = {}
    for ax, (name, (order, model)) in zip(bottom, OTHERS.items(), strict=True):
        series = timeseries.simulate(jax.random.key(rng.integers(2**31)), points, **model)
        fit = timeseries.arima(series, order)
        mean, interval = fit.forecast(20), fit.forecast_interval(20)
        others[name] = {"ar": fit.ar, "ma": fit.ma, "forecast": mean, "interval": interval}
        jf.plots.forecast(series, mean, ax, interval=interval).set_title(f"{name}, with 95% limits")
        ax.margins(y=0.3)
        ax.legend(loc="upper center", ncols=3)

    finding = (
        f"Over {datasets:,} series, AIC picks the true order 2 in {picks['AIC'][1]:.0%} and BIC in "
        f"{picks['BIC'][1]:.0%}. They overfit in {picks['AIC'][2]:.0%} and {picks['BIC'][2]:.0%}."
    )
    numbers = {"picks": picks, "first_series": {name: score[0] for name, score in scores.items()}}
    return finding, {**numbers, "parameters": np.asarray(fits.estimated)[0], **others}


if __name__ == "__main__":
    from runner import main

    main(__file__)
