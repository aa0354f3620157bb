"""Every route gives the same answer interpreted as compiled, with the settings that users have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import compile as compiling
from jaxfit.backend import tiering

MODEL, START = "a*exp(-k*x) + c", [2, 1, 0.3]
X = np.linspace(0, 6, 40)


def data(points=40, fits=()):
    x = np.linspace(0, 6, points)
    noise = np.random.default_rng(0).normal(0, 0.03, (*fits, points))
    return x, 2.5 * np.exp(-0.9 * x) + 0.5 + noise


def estimates(result):
    assert np.all(result.success)
    return [*result.params.values(), *result.stderr.values()]


def one(points=40, model=MODEL, start=START, **options):
    return lambda: estimates(jf.fit(model, *data(points), start, **options))


def batch(start=START, **options):
    return lambda: estimates(jf.fit_batch(MODEL, *data(fits=[9]), start, **options))


def intervals(method, **options):
    return lambda: jf.fit(MODEL, *data(), START).confidence_intervals(method=method, **options)


def ensemble():
    sets = jf.ensemble.Ensemble(np.zeros(2, np.uint32), jnp.sin, X, 0.3, 20)
    return sets.bias_variance(lambda x, y: jf.linear.polyfit(x, y, 2), X).variance


def valley(p):
    return jnp.array([10 * (p[1] - p[0] ** 2), 1 - p[0]])


ROUTES = {
    "one kernel": one(),
    "plain, with bounds": one(1000, bounds={"k": (0, 0.8)}, start=[2, 0.5, 0.3]),
    "bulk": one(5000),
    "stream": one(70_000),
    "not pointwise": one(model=lambda x, a, k, c: c + a * np.cumsum(np.exp(-k * x)[::-1])[::-1]),
    "careful": one(model="a*exp(-k*x) + c + 1e-6*d*x*x + 1e-6*c*x", start=[2, 1, 0.3, 0]),
    "robust": one(loss="cauchy"),
    "poisson": lambda: estimates(
        jf.fit(MODEL, X, np.round(20 * data()[1]), [40, 1, 6], loss="poisson")
    ),
    "linear programme": lambda: jf.fit(MODEL, *data(), START, loss="l1").params,
    "search": one(start=None),
    "batch": batch(),
    "batch with a search": batch(start=None),
    "global fit": batch(shared="k"),
    "band": lambda: jf.fit(MODEL, *data(), START).band(X),
    "profile": intervals("profile"),
    "bootstrap": intervals("bootstrap", count=50),
    "least_squares": lambda: jf.least_squares(valley, np.array([-1.2, 1])).x,
    "minimize": lambda: jf.minimize(lambda p: jnp.sum(valley(p) ** 2), np.array([-1.2, 1])).x,
    "regression": lambda: jf.linear.polyfit(*data(), 3).coef,
    "ensemble": ensemble,
    "arima": lambda: jf.timeseries.arima(np.diff(data(60)[1]), (1, 0, 0)).ar,
}


def in_both_modes(call, compilations):
    with tiering.mode("interpret"):
        before = len(compilations)
        interpreted = call()
        count = len(compilations) - before
    return np.hstack(jax.tree.leaves(interpreted)), np.hstack(jax.tree.leaves(call())), count


@pytest.mark.parametrize("name", ROUTES)
def test_a_route_agrees_with_itself(name, compilations):
    interpreted, compiled, count = in_both_modes(ROUTES[name], compilations)
    np.testing.assert_allclose(interpreted, compiled, rtol=1e-7)
    assert count == 0


def test_float32_agrees_within_its_own_tolerance(compilations):
    interpreted, compiled, count = in_both_modes(batch(dtype=np.float32), compilations)
    np.testing.assert_allclose(interpreted, compiled, rtol=1e-4)
    assert count == 0


def test_an_untested_jax_gets_a_plain_jit(monkeypatch, every_compilation):
    calls = ROUTES["one kernel"], ROUTES["batch"]
    with tiering.mode("interpret"):
        expected = [call() for call in calls]
    options, jit = [], jax.jit
    monkeypatch.setattr(jax, "jit", lambda *a, **named: options.extend(named) or jit(*a, **named))
    monkeypatch.setattr(compiling, "_FIRST_UNTESTED", (0, 0))
    compiling.forget()
    try:
        for call, answer in zip(calls, expected, strict=True):
            before = len(every_compilation)
            np.testing.assert_allclose(call(), answer, rtol=1e-7)
            assert len(every_compilation) > before
    finally:
        compiling.forget()
    assert "compiler_options" not in options
