"""Small work stays on the host, wherever JAX's default device is. A GPU makes these bite."""

import jax
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import tiering

MODEL, X = "a*exp(-k*x)", np.linspace(0, 4, 64)


def rows(count):
    return np.random.default_rng(0).normal(2 * np.exp(-X), 0.02, (count, X.size))


@pytest.fixture
def places(monkeypatch):
    """Where each program has run: "interpreter", or the platform of its compiled code."""
    seen, call = set(), tiering.Tiered.__call__

    def watched(program, *args, **named):
        before, answer = tiering.interpreted_calls(), call(program, *args, **named)
        if tiering.interpreted_calls() > before:
            seen.add("interpreter")
        elif not isinstance(first := jax.tree.leaves(answer)[0], jax.core.Tracer):
            seen.update(device.platform for device in first.devices())
        return answer

    monkeypatch.setattr(tiering.Tiered, "__call__", watched)
    return seen


@pytest.mark.mode("auto")
def test_new_and_small_work_is_interpreted(places):
    jf.fit(MODEL, X, rows(1)[0]).band(X)
    jf.fit_batch(MODEL, X, rows(1000), [1, 1])
    line = jf.linear.polyfit(X, rows(1)[0], 1)
    assert places == {"interpreter"} and line.coef.devices() == {jax.devices()[0]}


@pytest.mark.mode("compile")
def test_hot_and_small_fits_are_compiled_for_the_cpu(places):
    jf.fit(MODEL, X, rows(1)[0], [1, 1]), jf.fit_batch(MODEL, X, rows(1000), [1, 1])
    assert places == {"cpu"}


@pytest.mark.mode("auto")
def test_a_large_batch_goes_to_the_default_device(places):
    assert jf.fit_batch(MODEL, X, rows(100_000), [1, 1]).success.all()
    assert jax.default_backend() in places


@pytest.mark.mode("auto")
def test_an_accelerator_that_is_named_gets_even_small_work(places):
    if jax.default_backend() == "cpu":
        pytest.skip("needs an accelerator")
    jf.fit(MODEL, X, rows(1)[0], [1, 1], devices=jax.devices()[0])
    assert places == {jax.default_backend()}
