"""Models written with NumPy compute what NumPy computes, or are refused at their own line."""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy import asarray, where
from scipy import special, stats

import jaxfit as jf
from jaxfit.backend.tracing import dispatch
from jaxfit.backend.tracing.pointwise import pointwise
from jaxfit.backend.tracing.program import trace
from jaxfit.backend.tracing.snapshot import UNKNOWN, snapshot

X = np.linspace(0.1, 3, 20)
SERIES = pd.Series(X**2)


def accumulated(x, a, b):
    def add_line(total):
        total += b * x

    y, z, kept = np.zeros_like(x), np.zeros(len(x)), a
    for rate in 1, 2:
        y += a * np.exp(-rate * x)
        z += np.sin(rate * b * x)
    add_line(y)
    a *= 2
    trimmed = np.convolve(y, [0.25, 0.75])[:-1]
    trimmed += kept
    return trimmed + z * a


def mixture(x, a, b):
    with np.errstate(all="ignore"):
        parts = np.stack([np.sqrt(x * a), np.log1p(x) ** b, np.ones_like(x)])
    return np.array([a, b, 2.0]) @ parts + np.dot([a, b], parts[[0, 1]]) + parts.sum(axis=0)


def converted(x, a, b):
    x, moved = np.asarray(x), np.array(x, dtype=float)
    moved -= b
    return np.sum([a * x, moved], axis=0) * np.clip(asarray([a, b], float)[1], a_min=0, a_max=None)


def guarded(x, a, b):
    try:
        return a * np.exp(-b * x)
    except Exception:
        return np.zeros(len(x))


MODELS = [
    converted,
    lambda x, a, b: np.where(x < b, np.polyval([a, b, 1], x), special.erf(a * x) * np.exp(-b)),
    lambda x, a, b: special.voigt_profile(x, a, b) + special.voigt_profile(x, 0, b),
    lambda x, a, b: np.divide(a, np.floor(x) * b, out=np.ones(20), where=x > 1),
    accumulated,
    mixture,
    lambda x, a, b: np.piecewise(x, [x < 1], [lambda t: a * np.exp(t), b]),
    lambda x, a, b: np.interp(x * a, X, X**2) + np.cumsum(np.clip(x, a, None)) / np.mean(b * x),
    lambda x, a, b: SERIES * np.tanh(a * x) + np.polynomial.polynomial.polyval(x, (a, b)),
    lambda x, a, b: np.fft.irfft(np.fft.rfft(np.exp(-a * x)) * b) / np.linalg.norm(x - b),
    lambda x, a, b: np.select([x < 1, x > 2], [a, b * x], 0.5) + np.add.outer(x, [a, b]).T[1],
]


@pytest.mark.parametrize("model", MODELS)
def test_values_and_derivatives_are_numpys(model):
    p = np.array([0.7, 1.3])
    traced = trace(model, X, *p)

    def evaluate(p):
        return traced.program(traced.scalars, [X, *p, *traced.arrays])[0]

    value, slopes = jax.jit(lambda p: (evaluate(p), jax.jacfwd(evaluate)(p)))(p)
    differences = [(model(X, *(p + h)) - model(X, *(p - h))) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(value, model(X, *p), rtol=1e-12)
    np.testing.assert_allclose(slopes.T, differences, rtol=1e-6, atol=1e-7)


def test_the_program_is_that_of_jax_numpy_and_stays_pointwise():
    ours = trace(lambda x, a: a * np.exp(-(x**2) / a), X, 1.0).program
    assert ours == trace(lambda x, a: a * jnp.exp(-(x**2) / a), X, 1.0).program
    assert pointwise(trace(MODELS[1], X, 1.0, 1.0).program)
    assert (
        trace(guarded, X, 1.0, 1.0).program
        == trace(lambda x, a, b: a * jnp.exp(-b * x), X, 1.0, 1.0).program
    )
    assert ours == trace(lambda x, a: a * np.exp(-(np.asarray(x, float) ** 2) / a), X, 1.0).program
    assert np is sys.modules["numpy"] and asarray is np.asarray


def test_an_unchanged_numpy_model_is_not_traced_again():
    def model(x, a):
        with np.errstate(all="ignore"):
            return where(x > 0, special.erf(a), np.linalg.norm(np.polyval([a, np.pi], x)))

    assert UNKNOWN not in snapshot(model)
    for impure in lambda: np.loadtxt("f"), lambda: np.load("f"), lambda: np.datetime64("now"):
        assert UNKNOWN in snapshot(impure)


def test_fit_batch_and_predict():
    def decay(x, a, k):
        return a * np.exp(-k * np.asarray(x))

    rates = np.array([[0.5], [2.0]])
    result = jf.fit_batch(decay, X, decay(X, 3, rates), [1, 1])
    np.testing.assert_allclose(result.params["k"], rates[:, 0])
    np.testing.assert_allclose(result.predict(X + 1), decay(X + 1, 3, rates))


def branches(x, a):
    if a > 0:
        return x
    return -x


def assigns(x, a):
    y = a * np.exp(x)
    y[x > 1] = 0


def assigns_natively(x, a):
    y = a * x
    y[0] = 0


def fills(x, a):
    y = np.zeros(20)
    y[0] = a


def changes_a_view(x, a):
    y = a * np.exp(x)
    head = y[:3]
    head += 1


@pytest.mark.parametrize(
    ("model", "line", "remedy"),
    [
        (lambda x, a: np.sin(x) * math.exp(a), "math.exp(a)", "write np.exp"),
        (lambda x, a: x * math.exp(a), "math.exp(a)", "write np.exp"),
        (branches, "if a > 0", "np.where(condition"),
        (lambda x, a: np.exp(x) * max(a, 0), "max(a, 0)", "np.maximum"),
        (assigns, "y[x > 1] = 0", "np.where"),
        (assigns_natively, "y[0] = 0", "np.where"),
        (fills, "y[0] = a", "np.where"),
        (changes_a_view, "head += 1", "y = y + term"),
        (lambda x, a: np.exp(x)[x > a], "[x > a]", "boolean index"),
        (lambda x, a: np.exp(jnp.sin(a * x)), "jnp.sin", "whole function"),
        (lambda x, a: jnp.exp(np.sin(a * x)), "jnp.exp", "whole function"),
        (lambda x, a: a * np.float64(x), "np.float64(x)", "an array already"),
        (lambda x, a: np.asarray(x) * math.exp(a), "math.exp(a)", "write np.exp"),
        (lambda x, a: stats.norm.pdf(x, a), "norm.pdf", "scipy.stats"),
        (lambda x, a: special.struve(a, x), "struve", "no exact counterpart of struve"),
        (lambda x, a: np.exp(a * x, dtype="f4"), "dtype=", "exp in this form"),
    ],
)
def test_what_cannot_be_traced_shows_its_line_and_what_to_write(model, line, remedy):
    with pytest.raises(TypeError, match="test_dispatch") as caught:
        trace(model, X, 1.0)
    _, source, advice = str(caught.value).split("\n")
    assert line in source and remedy in advice


def test_a_sum_hidden_in_a_plain_array_is_refused_and_leaves_that_array_alone():
    buffer = np.ones(20)

    def model(x, a):
        np.add(buffer, a * np.exp(x), out=buffer)
        return buffer * a

    with pytest.raises(TypeError, match="changed in place"):
        trace(model, X, 1.0)
    assert (buffer == 1).all()


def test_the_users_module_is_never_changed():
    seen = set()

    def model(x, a, note=seen.add):
        note(sys.modules[__name__].np)
        return a * np.asarray(x)

    trace(model, X, 1.0)
    assert seen == {np}


def test_a_bug_in_the_model_is_left_as_it_is():
    with pytest.raises(TypeError, match="has no len"):
        jf.fit(lambda x, a: np.exp(x) * len(3), X, X)


@pytest.mark.thorough
@pytest.mark.parametrize("name", dispatch._SPECIAL)
def test_special_functions_match_scipy(name):
    function, rng = getattr(special, name), np.random.default_rng(0)
    arguments = 10 ** rng.uniform(-3, 2, (function.nin, 400)) * rng.choice(
        [1, 1, -1], (function.nin, 400)
    )
    expected = np.array(function(*arguments))
    found = np.array(jax.jit(dispatch.with_proxies(function))(*arguments))
    defined = np.isfinite(expected)
    np.testing.assert_allclose(found[defined], expected[defined], rtol=1e-8, atol=1e-14)
