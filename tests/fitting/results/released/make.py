"""Wrote `c0c5749.pickle`, when run on that commit: pickled results, and what each then gave."""

import contextlib
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import jaxfit as jf

X = np.linspace(0.1, 4, 12)
DECAY = "a*exp(-k*x) + c"


def saturation(x, top, half):
    return top * x / (half + x)


def readings(result, x=X):
    """All that a fit of this file gives."""
    found = result.to_dict() | {"data": result.data._asdict(), "fingerprint": result.fingerprint}
    found |= {"aicc": result.aicc, "shared": result.shared, "names": result.names}
    asks = {
        "predict": lambda: result.predict(x),
        "components": lambda: result.components(x),
        "wald": result.confidence_intervals,
        "profile": lambda: result.confidence_intervals(method="profile"),
    }
    for name, ask in asks.items():
        with contextlib.suppress(ValueError):
            found[name] = ask()
    return found


def fits():
    rng = np.random.default_rng(0)
    rows = 20 * np.exp(-X) + 2 + rng.normal(0, 0.2, (2, 2, 12))
    y, spoiled = rows[0, 0], rows.copy()
    spoiled[0, 1, 3] = np.nan
    yield "searched", jf.fit(DECAY, X, y)
    yield "sigma", jf.fit(DECAY, X, y, sigma=0.2, fixed={"c": 2}, bounds={"k": (0, 5)})
    yield "masked", jf.fit(DECAY, {"x": X}, np.ma.array(y, mask=X[2] == X), weights=1 + X)
    yield "library", jf.fit(jf.models.exponential("fast_") + jf.models.constant(), X, y)
    yield "function", jf.fit(saturation, X, X / (1 + X) + y / 1000)
    yield "lambda", jf.fit(lambda x, a, k, c: a * np.exp(-k * x) + c, X, y)
    for loss in "poisson", "huber", "l1":
        yield loss, jf.fit(DECAY, X, y.round(), [20, 1, 2], loss=loss)
    yield "batch", jf.fit_batch(DECAY, X, spoiled, [20, 1, 2])
    yield "global", jf.fit_batch(DECAY, X, rows[1], [20, 1, 2], shared="k")


def others():
    try:
        jf.fit(DECAY, X, np.exp(-X), [9, 3, 1], max_steps=1)
    except jf.FitError as error:
        yield "failure", error
    yield "solution", jf.least_squares(lambda p: p**2 - 4, 1.0)
    yield "regression", jf.linear.lstsq(np.c_[X, X**2], 3 * X)
    yield "polynomial", jf.linear.polyfit(X, 3 * X, 2)
    yield "arima", jf.timeseries.arima(np.random.default_rng(0).normal(size=40), (1, 0, 0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stored = {name: pickle.dumps(result) for name, result in fits()}
    then = {name: readings(pickle.loads(pickled)) for name, pickled in stored.items()}
    stored |= {name: pickle.dumps(result) for name, result in others()}
    Path(sys.argv[1]).write_bytes(pickle.dumps((stored, then)))
