"""A result never changes, whatever happens to its model afterwards."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

X, FINE = np.linspace(0, 6, 40), np.linspace(0, 8, 90)
Y = 5 * np.exp(-X) + np.random.default_rng(0).normal(0, 0.01, 40)
TAU = 1.0


def decay(x, a):
    return a * np.exp(-x / TAU)


class Instrument:
    tau = 1.0

    def model(self, x, a):
        return a * jnp.exp(-x / self.tau)


def changeable(kind, monkeypatch):
    """A model, and a call that gives it another lifetime."""
    tau, table, array, instrument = 1.0, {"tau": 1.0}, np.ones(1), Instrument()

    def rebind():
        nonlocal tau
        tau = 3.0

    return {
        "global": (decay, lambda: monkeypatch.setitem(globals(), "TAU", 3.0)),
        "closure": (lambda x, a: a * np.exp(-x / tau), rebind),
        "dict": (lambda x, a: a * np.exp(-x / table["tau"]), lambda: table.update(tau=3.0)),
        "array": (lambda x, a: a * np.exp(-x / array[0]), lambda: array.fill(3)),
        "attribute": (instrument.model, lambda: setattr(instrument, "tau", 3.0)),
    }[kind]


def answers(result):
    ends = [result.confidence_intervals(method=m, count=50)["a"] for m in ("profile", "bootstrap")]
    return result.predict(X), result.predict(FINE), result.band(FINE), *ends


@pytest.mark.parametrize("kind", ["global", "closure", "dict", "array", "attribute"])
@pytest.mark.parametrize("batch", [False, True])
def test_everything_uses_the_model_as_it_was(kind, batch, monkeypatch):
    fit, y = (jf.fit_batch, np.array([Y, 2 * Y])) if batch else (jf.fit, Y)
    model, change = changeable(kind, monkeypatch)
    result = fit(model, X, y, [1])
    change()
    for found, expected in zip(answers(result), answers(fit("a*exp(-x)", X, y)), strict=True):
        np.testing.assert_allclose(found, expected, 1e-5)


def test_a_pickle_whose_function_was_edited_refuses_to_evaluate_it(monkeypatch):
    result = jf.fit(decay, X, Y, [1])
    stored = pickle.dumps(result)
    np.testing.assert_allclose(pickle.loads(stored).predict(FINE), result.predict(FINE))
    monkeypatch.setitem(globals(), "TAU", 1.01)
    loaded = pickle.loads(stored)
    assert loaded.params == result.params and str(loaded) == str(result)
    for ask in loaded.predict, loaded.band, lambda _: loaded.confidence_intervals(0.9, "profile"):
        with pytest.raises(ValueError, match="has changed since the fit"):
            ask(X)
    loaded.model = lambda x, a: a * np.exp(-x)
    np.testing.assert_allclose(loaded.predict(X), result.predict(X))
