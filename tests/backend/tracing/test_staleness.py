"""Compiled code is reused whenever that is safe, and only then."""

import math
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfit as jf
from jaxfit.backend.tracing.snapshot import NEEDS_CHECK, UNKNOWN, snapshot

X = np.linspace(1, 2, 20)
GAIN = 1.0


def helper(x):
    return GAIN * x


def slope(model):
    return jf.fit(model, X, 6 * X, [1]).params["a"]


def test_a_changed_global(monkeypatch):
    models = [
        lambda x, a: a * GAIN * x,
        lambda x, a: a * helper(x),
        jf.Model(lambda x, a: a * helper(x)),
    ]
    for gain in 1.0, 2.0, 3:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert [slope(model) for model in models] == pytest.approx([6 / gain] * 3)


def test_changed_arrays_attributes_items_and_cells():
    array, holder, table, cell = np.ones(20), types.SimpleNamespace(gain=1.0), {"gain": 1.0}, 1.0
    settings = types.ModuleType("mathutils")
    settings.scaled = lambda x: holder.gain * x

    def with_rule(x, a):
        scaled = jax.custom_jvp(lambda a: a * table["gain"])
        scaled.defjvps(lambda tangent, value, a: tangent * table["gain"])
        return scaled(a) * x

    models = [
        lambda x, a: a * array * x,
        lambda x, a, array=array: a * array[0] * x,
        lambda x, a: a * holder.gain * x,
        lambda x, a: a * settings.gain * x,
        lambda x, a: a * table["gain"] * x,
        lambda x, a: a * cell * x,
        lambda x, a: jax.jit(lambda x: x * array)(a * x),
        lambda x, a: lax.map(lambda x: a * x * cell, x),
        lambda x, a: lax.cond(a > 0, lambda: a * x * array, lambda: x),
        lambda x, a: a * settings.scaled(x),
        jax.jit(lambda x, a: a * cell * x),
        with_rule,
    ]
    for gain in 1.0, 2.0:
        array[:] = holder.gain = settings.gain = table["gain"] = cell = gain
        assert [slope(model) for model in models] == pytest.approx([6 / gain] * len(models))


def test_changed_lists_methods_and_properties():
    class Settings:
        gain, nested = 1.0, types.SimpleNamespace(gains=[{"now": 1.0}])
        current = property(lambda self: self.mean)

        def scaled(self, x):
            return self.mean * x

    settings, gains, loop = Settings(), [1.0], []
    loop += [loop, gains]
    models = [
        lambda x, a: a * gains[-1] * x,
        lambda x, a: a * Settings.gain * x,
        lambda x, a: a * Settings.nested.gains[0]["now"] * x,
        lambda x, a: a * settings.current * x,
        lambda x, a: a * settings.scaled(x),
        lambda x, a: a * Settings.scaled(settings, x),
        lambda x, a: a * loop[0][0][0][0][0][1][-1] * x,
    ]
    for gain in 1.0, 2.0:
        gains.append(gain)
        Settings.gain = Settings.nested.gains[0]["now"] = settings.mean = gain
        assert [slope(model) for model in models] == pytest.approx([6 / gain] * len(models))
    assert [UNKNOWN in snapshot(model) for model in models] == [False] * 3 + [True] * 4


def test_a_rule_that_changes_behind_an_unchanged_value():
    def errors(factor):
        identity = jax.custom_jvp(lambda a: a)
        identity.defjvps(lambda tangent, value, a: tangent * factor)
        return jf.fit(lambda x, a: identity(a) * x, X, 6 * X, [6], sigma=1).stderr["a"]

    assert errors(1.0) == pytest.approx(2 * errors(2.0))


def test_fresh_lambdas_new_constants_and_new_lengths_compile_nothing(compilations):
    def fit_all(gain, points):
        x, table = np.linspace(1, 2, points), {"gain": gain}
        jf.fit(lambda x, a: a * table["gain"] * x, x, x)
        jf.fit(f"a*x + {gain}", x, x, sigma=gain)
        jf.fit(lambda x, a: jnp.logaddexp(a, gain) * jnp.cumsum(x), X, 9 * X.cumsum(), [1])
        jf.least_squares(lambda a: lax.map(lambda x: a * x, X) - gain, 1.0)

    fit_all(1.5, 20)
    before = len(compilations)
    fit_all(2.5, 33)
    assert len(compilations) == before


def test_a_model_is_traced_once():
    calls = []
    note = calls.append  # which a frozen copy shares
    model = jf.Model(lambda x, a: note(type(x)) or a * x)
    assert slope(model) == pytest.approx(6)
    assert sum(kind is not np.ndarray for kind in calls) == 1  # plain calls check the trace
    calls.clear()
    assert slope(model) == pytest.approx(6) and not calls


def test_what_the_snapshot_can_vouch_for():
    def imports(x):
        import time

        return time.time()

    assert UNKNOWN not in snapshot(lambda x, a: jnp.exp(-a * helper(x)).sum() * math.sqrt(np.pi))
    for function in imports, lambda x: np.random.rand(), lambda x: jnp.load("f"), lambda x: open(x):  # noqa: SIM115
        assert UNKNOWN in snapshot(function)


def test_ordinary_python_is_recognised_as_unchanged():
    def model(x, a, *rest):
        def term(k: int, scale: np.ndarray = 1) -> np.ndarray:
            return scale * np.exp(-k * rate * x[::-1])

        rate, total = abs(a), None
        for k in range(3):
            total = term(k) if total is None else total + term(k, scale=-1)
        if not rest and len(x) > 300:
            total = total * {"gain": 2}["gain"]
        return total + sum(c * x**i for i, c in enumerate(rest)) + np.sum([-c for c in (a, 1)])

    assert UNKNOWN not in snapshot(model) and snapshot(model) == snapshot(model)


def test_what_reaches_beyond_a_function_is_in_doubt():
    count = 0

    def counts(x):
        nonlocal count
        count += 1

    def stores(x, seen=[0]):  # noqa: B006
        seen[0] = x

    def matches(x):
        match x:
            case float(real=gain):
                return gain

    def defines(x):
        class Inner:
            gain = GAIN

    def shares(x, settings=helper):
        return (lambda: settings.gain)()

    assert all(UNKNOWN in snapshot(f) for f in (counts, stores, matches, defines, shares))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_lazy_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    settings.gain, scope = 2.0, {}
    exec("lazy import numpy as np\nlazy import settings", scope)
    model = eval("lambda x, a: a * settings.gain * np.asarray(x)", scope)
    first = jf.fit(model, X, 6 * X, [1])
    assert "numerical" not in str(first) and UNKNOWN not in snapshot(model)
    settings.gain = 3.0
    assert [first.params["a"], slope(model)] == pytest.approx([3, 2])
    np.testing.assert_allclose(first.predict(X[:5]), 6 * X[:5])


def test_a_recalled_trace_does_not_follow_an_array_that_was_changed_since():
    data = {}

    def solve():
        return jf.least_squares(lambda p: p - data["y"], np.zeros(3)).x

    for _ in range(2):
        data["y"] = np.array([1.0, 2.0, 3.0])
        np.testing.assert_allclose(solve(), [1, 2, 3])
        data["y"] += 10
        np.testing.assert_allclose(solve(), [11, 12, 13])


@pytest.mark.parametrize("base", [float, int, str, np.float64])
def test_a_subclass_of_a_number_may_change(base):
    value = type("Live", (base,), {})(1)
    assert {UNKNOWN, NEEDS_CHECK} <= set(snapshot(lambda x: value * x))


def test_a_ufunc_of_the_users_may_change():
    ufunc = np.frompyfunc(helper, 1, 1)
    assert UNKNOWN in snapshot(lambda x: ufunc(x))


def test_a_closure_variable_may_be_unset():
    def model(x):
        return later * x

    before = snapshot(model)
    later = None
    assert UNKNOWN not in before and before != snapshot(model)


def test_only_a_formula_needs_no_check():
    def in_place(x, a):
        x += a
        return x

    def guarded(x, a):
        try:
            return np.exp(a * x)
        except:  # noqa: E722
            return x

    def formula(x, a):
        z = -helper(x) / a
        return np.where(z >= 0, np.exp(z), jnp.sin(z)) * np.pi

    doubtful = [
        in_place,
        guarded,
        lambda x, a: in_place(x, a),
        lambda x, a: np.multiply(a, x, out=X),
        lambda x, a: a * x[99],
        lambda x, a: x * np.isscalar(a),
        lambda x, a: x * isinstance(a, float),
    ]
    assert all(NEEDS_CHECK in snapshot(function) for function in doubtful)
    assert NEEDS_CHECK not in snapshot(formula)
