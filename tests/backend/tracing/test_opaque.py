"""A model that JAX cannot trace behaves the same once the program that calls it is compiled."""

import itertools
import threading
import types

import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import tiering
from jaxfit.backend.tracing import opaque

# On so many points XLA nearly always calls from a thread of its own.
X = np.linspace(0.1, 5, 20_000)
Y = 2 * np.exp(-0.7 * X) + np.random.default_rng(0).normal(0, 0.02, X.size)


@pytest.fixture(autouse=True)
def compiled():
    with tiering.mode("compile"):
        yield


def test_an_interrupt_stays_an_interrupt():
    calls = itertools.count()

    def model(x, a, k):
        k = float(k)
        if next(calls) == 15:
            raise KeyboardInterrupt
        return a * np.exp(-k * x)

    with pytest.raises(KeyboardInterrupt):
        jf.fit(model, X, Y, [1, 1])


@pytest.mark.parametrize("loss", ["l2", pytest.param("huber", marks=pytest.mark.thorough)])
def test_a_model_may_be_bound_to_its_thread(loss):
    local = threading.local()
    local.scale = 1

    def model(x, a, k):
        return local.scale * a * np.exp(-float(k) * x)

    for _ in range(3):
        result = jf.fit(model, X, Y, [1, 1], loss=loss)
        assert result.success and result.params == pytest.approx({"a": 2, "k": 0.7}, rel=0.01)


def test_a_slow_model_is_called_where_an_interrupt_can_reach_it(monkeypatch):
    seconds, threads = itertools.count(), set()
    monkeypatch.setattr(opaque, "time", types.SimpleNamespace(perf_counter=lambda: next(seconds)))

    def model(x, a, k):
        threads.add(threading.current_thread())
        return a * np.exp(-float(k) * x)

    assert jf.fit(model, X, Y, [1, 1]).success
    assert threads == {threading.current_thread()}
