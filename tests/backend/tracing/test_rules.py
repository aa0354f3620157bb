import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees
from jax import lax
from scipy import optimize

import jaxfit as jf
from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.backend.tracing.program import trace
from jaxfit.backend.tracing.rules import FORWARD_RULES


@pytest.mark.parametrize("reach", [1e-9, 1, 100, 1e6, 1e12])
def test_sine_and_cosine(reach):
    angle = np.random.default_rng(0).uniform(-reach, reach, 100_000)
    limit = 3e-16 if reach <= 1e6 else np.spacing(reach)
    for primitive, exact in (lax.sin_p, np.sin), (lax.cos_p, np.cos):
        found = jax.jit(FORWARD_RULES[primitive])(angle)
        np.testing.assert_allclose(found, exact(angle), rtol=3e-16, atol=limit * min(reach, 1))
        assert np.isnan(FORWARD_RULES[primitive](jnp.array([np.inf, np.nan]))).all()


def test_two_derivatives_agree_with_those_of_jax():
    def function(p):
        return jnp.sin(p[0] / p[1]) * jnp.sqrt(p[1]) + jnp.cos(p[0]) / 3 + p[0] ** p[1]

    def replaced(p):
        return traced.program(jnp.asarray(traced.scalars), [p], forward=True)[0]

    points = np.random.default_rng(0).uniform(0.1, 5, (50, 2))
    traced = trace(function, points[0])
    found, expected = (
        jax.jit(jax.vmap(jax.jacfwd(jax.jacfwd(f))))(points) for f in (replaced, function)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b, c, x: a * jnp.exp(-b * x) + c, {0, 2}),
        (lambda a, b, c, x: a * b * x + x / c, {0}),
        (lambda a, b, c, x: jnp.cumsum(jnp.where(x > a, b, c)), {1, 2}),
    ],
)
def test_which_parameters_are_linear(function, expected):
    assert affine_inputs(trace(function, 1.0, 1.0, 1.0, np.ones(3)).program, (0, 1, 2)) == expected


@pytest.mark.parametrize(
    ("mode", "points", "taps"), [("full", 70, 9), ("same", 33, 32), ("valid", 700, 600)]
)
def test_a_convolution_keeps_the_digits_of_a_faint_tail(mode, points, taps):
    signal, kernel = np.exp(-np.arange(points) / 2), np.random.default_rng(0).random(taps)
    traced = trace(lambda a, b: jnp.convolve(a, b, mode), signal, kernel)
    replaced = jax.jit(lambda *both: traced.program(traced.scalars, both, forward=True)[0])
    assert "convolution" not in replaced.lower(signal, kernel).as_text()
    np.testing.assert_allclose(replaced(signal, kernel), np.convolve(signal, kernel, mode), 1e-13)
    for spoilt in signal, kernel:
        spoilt[3] = np.nan
        np.testing.assert_allclose(replaced(signal, kernel), np.convolve(signal, kernel, mode))
        spoilt[3] = 1


@pytest.mark.mode("compile")
def test_a_small_convolved_fit_agrees_with_scipy_once_it_is_compiled():
    def model(x, a, k):
        return np.convolve(a * np.exp(-k * x), np.hanning(9), "same")

    x = np.linspace(0, 5, 100)
    y = np.random.default_rng(0).normal(model(x, 2, 1), 0.05)
    values, covariance = optimize.curve_fit(model, x, y, [1, 2])
    assert_agrees(jf.fit(model, x, y, [1, 2]), values, np.sqrt(covariance.diagonal()))


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("full", (40, 40)), ("same", (33, 8)), ("valid", (50, 20)), ("full", (300, 9))],
)
def test_either_side_of_a_convolution_may_hold_the_parameter(mode, sizes, swapped):
    first, second = (np.random.default_rng(size).random(size) for size in sizes)

    def model(gain, a, b):
        return jnp.convolve(a, gain * b, mode) if swapped else jnp.convolve(gain * a, b, mode)

    traced = trace(model, 2.0, first, second)
    replaced = jax.jit(lambda *inputs: traced.program(traced.scalars, inputs, forward=True)[0])
    for spoilt in np.zeros(4), first, second:
        spoilt[3] = np.nan
        expected = 2 * np.convolve(first, second, mode)
        np.testing.assert_allclose(replaced(2.0, first, second), expected, 1e-13)
        spoilt[3] = 1


@pytest.mark.parametrize(
    "cut", [lambda a: a[:30], lambda a: a[5:41:2], lambda a: a[:9] + a[50:], lambda a: a[::-1][:9]]
)
def test_a_convolution_is_computed_as_far_as_it_is_read(cut):
    first, second = np.random.default_rng(0).random((2, 30))
    traced = trace(lambda gain, a, b: cut(jnp.convolve(a, gain * b)), 2.0, first, second)
    replaced = jax.jit(lambda *inputs: traced.program(traced.scalars, inputs, forward=True)[0])
    np.testing.assert_allclose(replaced(2.0, first, second), cut(2 * np.convolve(first, second)))


def test_a_gap_in_a_convolved_signal_spoils_only_its_own_outputs():
    def filtered(x, gain, lag):
        return gain * np.convolve(x, np.exp(-np.arange(5) / lag))[: len(x)]

    x = np.sin(np.arange(200) / 7) + 1
    x[100] = np.nan
    y = filtered(x, 2, 3)
    fit = jf.fit(filtered, x, y, [1, 1], nan_policy="omit")
    np.testing.assert_allclose(fit.predict(x), y)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, r: 1.0 * (x**2.0 <= r * r),
        lambda x, r: jnp.floor(2.0**x / r) + (jnp.cbrt(x**3) + r).astype(int),
        lambda x, r: jnp.sqrt(r**1.5 - jnp.minimum(x, r) ** 1.5),
    ],
)
def test_a_power_keeps_its_last_bit_where_that_decides_the_model(model):
    x = np.arange(1.0, 30)
    traced = trace(model, x, np.float64(1))
    replaced = jax.jit(lambda x, r: traced.program(np.array(traced.scalars), [x, r], True)[0])
    for r in x:
        np.testing.assert_allclose(replaced(x, r), model(*map(jnp.asarray, (x, r))), 1e-14)
