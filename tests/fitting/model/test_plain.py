"""What is fitted is the function as it was written, even where its trace is another."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import optimize, special

import jaxfit as jf

X = np.linspace(0.1, 6, 40)
TRUTH, START = (2.0, 0.7), [1.5, 1.0]
NOISE = np.random.default_rng(0).normal(0, 1e-3, 40)
GAIN = 1.0


class Halved(float):
    def __mul__(self, other):
        return float(self) * other / 2

    __rmul__ = __mul__


HALVED, BUFFER, TABLE = Halved(3), np.zeros(40), np.linspace(1, 2, 5)


def aliased(x, a, k):
    base = a * x
    y = base
    y += k
    return y + base * x


def changes_its_x(x, a, k):
    def shift(values):
        values -= k

    shift(x)
    return a * x**2


def changes_a_view(x, a, k):
    y = a * x
    head = y[:9]
    head *= k
    return y


def writes_to_a_buffer(x, a, k):
    np.multiply(a, np.exp(-k * x), out=BUFFER)
    return BUFFER


def catches_the_refusal(x, a, k):
    with contextlib.suppress(TypeError):
        k = min(k, 5) ** 2
    return a * np.exp(-k * x)


def catches_an_index(x, a, k):
    try:
        return a * x[99] + k * x
    except IndexError:
        return a + k * x


def differs_only_in_the_tail(x, a, k):
    return 1e6 + a * np.exp(-k * x) + 0.1 * isinstance(a, float) * (x > 5)


def keeps_its_last_arguments(x, a, k, last={}):  # noqa: B006
    if last.get("k") != k:
        last.update(k=k, decay=np.exp(-k * x))
    return a * last["decay"]


def has_a_rule_that_closes_over_x(x, a, k):
    decay = jax.custom_vjp(lambda k: jnp.exp(-k * x))
    decay.defvjp(lambda k: (y := decay(k), y), lambda y, weight: (-weight @ (x * y),))
    return a * decay(k)


@functools.cache
def _rate(k):
    return k * k


MODELS = [
    aliased,
    changes_its_x,
    changes_a_view,
    writes_to_a_buffer,
    catches_the_refusal,
    catches_an_index,
    differs_only_in_the_tail,
    keeps_its_last_arguments,
    has_a_rule_that_closes_over_x,
    lambda x, a, k: a * special.betainc(k, 2, x / 7),
    lambda x, a, k: a * np.exp(-_rate(k) * x),
    lambda x, a, k: a * np.exp(-k * x) * HALVED,
    lambda x, a, k: a * np.frompyfunc(lambda t: np.exp(-k * t), 1, 1)(x).astype(float),
    lambda x, a, k: a * np.frompyfunc(lambda t: 2 * t, 1, 1)(k * x) ** 2 + k,
    lambda x, a, k: a * np.exp(-k * x) * (1 + np.isscalar(a)),
    lambda x, a, k: a * np.exp(-k * x) * (2 if type(x) is np.ndarray else 1),
    lambda x, a, k: a * np.exp(-k * x) + ((x > 1) + (x > 2)) * (x // 2.5),
    lambda x, a, k: a * np.exp(-k * x) + np.ma.filled(np.ma.log(x - 1), 0),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda f: f"line {f.__code__.co_firstlineno}")
@pytest.mark.x64
def test_the_answer_is_that_of_plain_calls(model):
    y = np.array(model(X.copy(), *TRUTH), float) + NOISE
    expected, covariance = optimize.curve_fit(
        lambda x, *p: np.array(model(x.copy(), *p), float), X, y, TRUTH, method="trf", jac="3-point"
    )
    errors, result = np.sqrt(np.diag(covariance)), jf.fit(model, X, y, START)
    batch = jf.fit_batch(model, X, [y, y], START)
    for found in (
        [*result.params.values()],
        [values[1] for values in batch.params.values()],
        jf.curve_fit(model, X, y, START)[0],
    ):
        assert np.all(abs(found - expected) < 0.01 * errors)
    np.testing.assert_allclose([*result.stderr.values()], errors, rtol=1e-3)
    np.testing.assert_allclose(result.predict(X), np.array(model(X.copy(), *expected), float), 1e-4)
    assert np.isfinite(BUFFER).all() and X[0] == 0.1


@pytest.mark.x64
def test_a_jitted_helper_is_fitted_as_it_runs(monkeypatch):
    helper = jax.jit(lambda x, k: jnp.exp(-k * GAIN * x))

    def model(x, a, k):
        return a * helper(x, k)

    y = 2 * np.exp(-X)
    for gain in 1.0, 2.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        result = jf.fit(model, X, y, START)
        np.testing.assert_allclose([model(X, **result.params), result.predict(X)], [y, y])
    assert "other values when it is traced" in str(result)


def test_an_index_past_the_end_is_the_users_error():
    with pytest.raises(IndexError, match="index 99"):
        jf.fit(lambda x, a: a * x[99] * x, X, X, [1])


def test_no_tracer_is_left_in_the_users_state():
    history = []
    jf.fit(lambda x, a: history.append(a) or a * x, X, X, [2])
    assert history and all(type(a) is float for a in history)


class Species:
    pass


RATES = {(IRON := Species()): 2.0}
_pick = jax.jit(lambda table, k: table[(k > 0).astype(int)])


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, k: a * np.exp(-k * RATES[IRON] * x),
        lambda x, a, k: a * jnp.exp(-k * _pick(TABLE, k) * x),
        lambda x, a, k: a * jnp.exp(-k * x.at[0].set(0)),
        lambda x, a, k: (a * jnp.exp(-k * x)).astype(np.float32) - 1,
        lambda x, a, k: a.astype(float) * np.exp(-k * x)[::-1],
    ],
)
def test_a_trace_that_is_the_model_is_kept(model):
    y = np.array(model(jnp.array(X), *map(np.float64, TRUTH))) + NOISE
    result = jf.fit(model, X, y, START)
    assert "numerical" not in str(result)
    assert [*result.params.values()] == pytest.approx(TRUTH, rel=0.01)


def with_a_scan(x, a, k):
    return lax.scan(lambda y, step: (y := y * jnp.exp(-GAIN * k * step), y), a, x / 20)[1]


def with_a_nested_solve(x, a, k):
    return a * jnp.exp(-x * jf.least_squares(lambda z: z**3 - (GAIN * k) ** 3, 1.0).x)


def with_a_rule(x, a, k):
    decay = jax.custom_vjp(lambda z: jnp.exp(-GAIN * z))
    decay.defvjp(lambda z: (y := decay(z), y), lambda y, weight: (-GAIN * weight * y,))
    return a * decay(k * x)


def with_diffrax(x, a, k):
    import diffrax

    term, save = diffrax.ODETerm(lambda t, y, _: -GAIN * k * y), diffrax.SaveAt(ts=x)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 6.0, 0.1, a, saveat=save).ys


@pytest.mark.thorough
@pytest.mark.x64
@pytest.mark.parametrize("model", [with_a_scan, with_a_nested_solve, with_a_rule, with_diffrax])
def test_a_repeated_fit_compiles_nothing_and_is_not_stale(model, compilations, monkeypatch):
    y = np.array(model(X, *TRUTH))
    first = jf.fit(model, X, y, START)
    before = len(compilations)
    again = jf.fit(model, X, y, START)
    assert len(compilations) == before and again.params == first.params
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert jf.fit(model, X, y, START).params["k"] == pytest.approx(TRUTH[1] / 2)
    assert "numerical" not in str(first)
    np.testing.assert_allclose(first.predict(X[:-1]), y[:-1])
