"""With JAX's 64-bit mode off, NumPy's data are fitted in float64 and JAX's keep their dtype."""

import functools
import inspect
import math
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import precision

SECONDS = 1.7e9 + np.arange(30.0)  # one number in float32
Y = 3 + 0.5 * np.arange(30.0) + np.cos(np.arange(30.0)) / 100
SLOPE = np.polyfit(np.arange(30.0), Y, 1)[0]
A = np.vander(np.linspace(0, 1, 30), 3)


def line(p, t=SECONDS):
    return p[0] + p[1] * (t - 1.7e9) - Y


def sum_of_squares(p):
    return jnp.sum(line(p) ** 2)


def bias_and_variance(xp):
    sets = jf.ensemble.Ensemble(jax.random.key(0), jnp.sin, xp.arange(5.0), 0.1, count=4)
    return sets.bias_variance(lambda x, y: jf.linear.polyfit(x, y, 1), xp.arange(3.0))


CALLS = {
    "least_squares": lambda xp: jf.least_squares(line, xp.ones(2)),
    "minimize": lambda xp: jf.minimize(lambda p: jnp.sum((p - 0.1) ** 2), xp.ones(2)),
    "errors": lambda xp: jf.uncertainty.standard_errors(lambda p: p - Y, xp.ones(1)),
    "lstsq": lambda xp: jf.linear.lstsq(xp.asarray(A), Y),
    "predict": lambda xp: jf.linear.ridge(xp.asarray(A), Y, 0.1).predict(A),
    "stream": lambda xp: (
        jf.linear.recursive_update(jf.linear.recursive_init(1), xp.ones(1), 0.1).coef
    ),
    "loss": lambda xp: jf.losses.huber(xp.asarray(Y), 0.3),
    "penalised": lambda xp: jf.losses.penalised(jnp.sum, (0.1, jf.losses.penalty))(xp.asarray(Y)),
    "grid": lambda xp: jf.losses.interpolated([np.arange(30.0)], Y)(xp.ones(1) / 3),
    "basis": lambda xp: jf.basis.fourier(xp.asarray(Y), 2),
    "model": lambda xp: jf.models.gaussian()(xp.asarray(Y), 1.0, 5.0, 3.0),
    "ensemble": bias_and_variance,
    "forecast": lambda xp: jf.timeseries.arima(xp.asarray(np.cos(Y**2)), (1, 0, 0)).forecast(2),
    "folds": lambda xp: jf.selection.cross_validate(
        jf.linear.lstsq, xp.asarray(A), Y, folds=jf.selection.kfold(30, 3, shuffle=False)
    ),
}
SLOW = {"ensemble", "forecast", "folds", "minimize"}
NAMES = [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW)) for name in CALLS]


@pytest.mark.parametrize("name", NAMES)
def test_numpy_gives_the_answer_of_float64_as_numpy(name):
    found = jax.tree.leaves(CALLS[name](np))
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        expected = jax.device_get(jax.tree.leaves(CALLS[name](np)))
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, np.ndarray | np.generic) and ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-14)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
def test_jax_arrays_and_traced_calls_stay_in_float32(name):
    eager = CALLS[name](jnp)
    traced = jax.eval_shape(lambda: CALLS[name](jnp))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(eager))
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves((eager, traced)))


def test_a_transformation_of_python_numbers_is_in_float32():
    slope = jax.grad(lambda c: jf.least_squares(lambda x: x - 2 * c, 0.0).x)(1.0)
    assert slope.dtype == np.float32 and slope == pytest.approx(2)


def test_a_fit_and_its_result_are_in_float64(each_mode):
    def opaque(t, a, b):
        return np.array([a + b * math.fsum([each, -1.7e9]) for each in t])

    for model in "a + b*(x - 1.7e9)", opaque:
        result = pickle.loads(pickle.dumps(jf.fit("a + b*(x - 1.7e9)", SECONDS, Y)))
        result = result if isinstance(model, str) else jf.fit(model, SECONDS, Y, [1, 1])
        assert result.params["b"] == pytest.approx(SLOPE, rel=1e-8)
        assert np.diff(result.predict(SECONDS)) == pytest.approx(SLOPE, rel=1e-8)
        assert result.derived("2*b").value == pytest.approx(2 * SLOPE, rel=1e-8)
    assert not jax.config.jax_enable_x64


def test_an_array_that_a_float32_program_holds_is_not_rounded():
    t = SECONDS.copy()
    users = jax.jit(lambda p: line(p, t) + jnp.asarray(t))
    users(jnp.ones(2))
    for read in np.asarray, jnp.asarray:
        found = jf.least_squares(lambda p: p[0] + (p[1] * read(t) - p[1] * 1.7e9) - Y, [1, 0.5])  # noqa: B023
        assert found.x[1] == pytest.approx(SLOPE, rel=1e-6)


def test_an_array_that_a_fit_has_captured_is_still_float32_to_the_user():
    gain = np.linspace(1, 2, 30)
    helper = jax.jit(lambda x: gain * x)
    jf.minimize(lambda a: jnp.sum((helper(a) - Y) ** 2), 1.0, solver=jf.solvers.Newton())
    assert jax.jit(lambda a: jnp.exp(gain) * a)(1.0).dtype == np.float32


def test_a_warning_names_the_users_line():
    with pytest.warns(jf.FitWarning) as caught:
        jf.fit_batch("a*x", [1, 2], [[1, 2], [np.inf, 1]], [1])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("module", ["", *(name for name in jf._LAZY_MODULES if name != "models")])
def test_everything_public_has_a_scope_and_pickles(module):
    module = getattr(jf, module, jf)
    for name, value in vars(module).items():
        if name[0] != "_" and name in getattr(module, "__all__", ()) and inspect.isfunction(value):
            assert value in precision._scoped and pickle.loads(pickle.dumps(value)) is value
    for name, member in inspect.getmembers_static(jf.FitResult):
        if name[0] != "_" and isinstance(member, functools.cached_property):
            assert member.func in precision._scoped


def test_a_float32_call_warns_of_the_data_that_it_would_blur():
    with pytest.warns(RuntimeWarning, match="float32") as caught:
        jf.least_squares(line, jnp.ones(2), (SECONDS,))
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="float32"):
        jax.eval_shape(lambda w: jf.losses.gaussian_nll(Y * 1e-40, w), 1.0)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda w: jf.losses.gaussian_nll(Y, w, sigma=np.ones(30)), 1.0)


@pytest.mark.thorough
def test_under_strict_promotion():
    def first(y):
        solved = jf.least_squares(lambda w: w - y, jnp.zeros(2)).x
        return (solved + jf.linear.lstsq(jnp.diag(y), y * y).coef)[0]

    settings = {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():  # which reaches other threads, as a scope does not
            jax.config.update(name, value)
        slopes = jax.vmap(jax.grad(first))(jnp.ones((3, 2)))
        rows = np.outer(np.arange(1, 5000), np.arange(4.0))
        fits = jf.fit_batch("a*x", np.arange(4.0), rows, [1])
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    np.testing.assert_allclose(slopes, [[2, 0]] * 3, atol=1e-5)
    np.testing.assert_allclose(fits.params["a"], rows[:, 1])


@pytest.mark.mode("compile")
def test_a_callback_in_a_compiled_model_works_in_float64():
    def model(x, a):
        return a * jax.pure_callback(np.sin, x, x, vmap_method="broadcast_all")

    x = np.linspace(1, 2, 40)
    assert jf.fit(model, x, np.pi * np.sin(x), [1]).params["a"] == pytest.approx(np.pi, 1e-13)
