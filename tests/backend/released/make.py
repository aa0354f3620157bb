"""Wrote `c0c5749.pickle`, when run on that commit: results of the core, and what each then gave."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf

X = np.linspace(0.1, 4, 12)
A, Y = np.c_[X, X**2], np.cos(X**2) + X / 3


def results():
    solver = jf.solvers.LevenbergMarquardt(max_steps=9)
    solution = jf.least_squares(lambda p: p["a"] ** 2 - 2, {"a": 1.0}, solver=solver, history=True)
    yield "solution", solution
    yield "history", solution.history
    yield "lstsq", jf.linear.lstsq(A, Y)
    yield "polynomial", jf.linear.polyfit(X, Y, 2)
    yield "lasso", jf.linear.lasso(A, Y, 0.1)
    yield "ridge path", jf.linear.ridge_path(A, Y, [0.1, 1.0])
    yield "logistic", jf.linear.logistic(A, Y > 1, lam=0.1)
    yield "stream", jf.linear.recursive_update(jf.linear.recursive_init(2), A[1], Y[1])
    yield "arima", jf.timeseries.arima(Y, (1, 0, 0))
    yield "order", jf.timeseries.select_order(np.cos(np.arange(30.0) ** 2), [(1, 0, 0)])
    yield "folds", jf.selection.cross_validate(jf.linear.lstsq, A, Y, folds=3)
    yield "regions", jf.selection.region_errors(X, Y, X, X[:6])
    sets = jf.ensemble.Ensemble(jax.random.key(0), abs, jnp.asarray(X), 0.1, count=3)
    yield "fits", sets.fit(lambda x, y: {"mean": y.mean(), "line": jf.linear.polyfit(x, y, 1)})
    yield "bias", jf.ensemble.bias_variance(A.T, Y)
    yield "box", jf.ensemble.box(A)
    yield "ensemble", sets


def readings(name, result):
    """The arrays of a result, and what its methods give."""
    if name == "ensemble":
        return [result.x, *result.data()]
    asks = {
        "lstsq": lambda: (result.predict(A), result.aic),
        "polynomial": lambda: result.predict(X),
        "stream": lambda: jf.linear.recursive_update(result, A[2], Y[2]).coef,
        "arima": lambda: result.forecast(3),
    }
    return jax.tree.leaves((result, asks.get(name, tuple)()))


if __name__ == "__main__":
    made = dict(results())
    then = {name: jax.device_get(readings(name, result)) for name, result in made.items()}
    # A user's own array comes first, and each class but the first has been looked up before.
    stored = pickle.dumps((jnp.asarray(Y), made, jnp.asarray(X)))
    Path(sys.argv[1]).write_bytes(pickle.dumps((stored, then)))
