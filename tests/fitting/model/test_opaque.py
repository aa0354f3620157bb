"""A model that JAX cannot trace gives what its traced twin gives, by every route."""

import math
import pickle
import warnings

import numpy as np
import pytest
from reference import NIST_MODELS, digits, nist, opaque_function, sampled
from scipy import integrate, optimize, stats

import jaxfit as jf

X = np.linspace(0.1, 6, 40)
TWIN, TRUTH, START = "a*exp(-k*x) + c", (2, 0.7, 0.3), [1, 1, 0.1]


def decay(x, a, k, c):
    return np.array([a * math.exp(-k * t) + c for t in x])


def by_odeint(x, a, k, c):
    return integrate.odeint(lambda y, _: -k * y, a, [0, *x])[1:, 0] + c


Y = decay(X, *TRUTH) + np.random.default_rng(0).normal(0, 0.02, 40)


def numbers(result):
    return [*result.params.values(), *result.stderr.values()]


ROUTES = {
    "plain": lambda f: numbers(jf.fit(f, X, Y, START)),
    "bounds": lambda f: numbers(jf.fit(f, X, Y, [1, 1, 0.6], bounds={"c": (0.5, 1)})),
    "fixed": lambda f: numbers(jf.fit(f, X, Y, {"a": 1, "k": 1}, fixed={"c": 0})),
    "tied": lambda f: numbers(jf.fit(f, X, Y, {"a": 1, "k": 1}, tied={"c": "a/7"})),
    "huber": lambda f: numbers(jf.fit(f, X, Y, START, loss="huber")),
    "poisson": lambda f: numbers(jf.fit(f, X, np.round(50 * Y), START, loss="poisson")),
    "l1": lambda f: numbers(jf.fit(f, X, Y, START, loss="l1")),
    "batch": lambda f: numbers(jf.fit_batch(f, X, [Y, 2 * Y, Y + 1], START)),
    "shared": lambda f: numbers(jf.fit_batch(f, X, [Y, 2 * Y, Y + 1], START, shared="k")),
    "band": lambda f: jf.fit(f, X, Y, START).band(np.array([1.0, 7])),
    "pickle": lambda f: pickle.loads(pickle.dumps(jf.fit(f, X, Y, START))).predict(X[:3] + 7),
    "profile": lambda f: jf.fit(f, X, Y, START).confidence_intervals(method="profile")["k"],
    "bootstrap": lambda f: jf.fit(f, X, Y, START).confidence_intervals(method="bootstrap")["k"],
}


@pytest.mark.parametrize("route", sampled(ROUTES, ROUTES.keys() - {"bootstrap", "l1"}))
def test_each_route_agrees_with_the_traced_twin(route):
    np.testing.assert_allclose(ROUTES[route](decay), ROUTES[route](TWIN), rtol=1e-6)


def test_the_report_names_the_line():
    report = str(jf.fit(decay, X, Y, START))
    assert "Derivatives are numerical" in report and "math.exp(-k * t)" in report


@pytest.mark.parametrize(
    "model",
    [
        by_odeint,
        lambda x, a, k, c: a / k * stats.expon.pdf(x, scale=1 / k) + c,
        lambda x, a, k, c: decay(x, a, k, c).astype(np.float32),
        lambda x, a, k, c: decay(x, a, k, c).round(5),
    ],
)
def test_a_function_with_noise_of_its_own(model):
    expected, found = (jf.fit(f, X, Y, START) for f in (TWIN, model))
    errors = np.tile([*expected.stderr.values()], 2)
    assert np.all(abs(np.subtract(numbers(found), numbers(expected))) < 0.005 * errors)
    exact = jf.fit(model, X, decay(X, *TRUTH), START)
    assert [*exact.params.values()] == pytest.approx(TRUTH, rel=1e-4)
    assert not any(exact.checks.values())


def test_a_solvers_error_is_not_taken_for_structure_but_a_faint_misfit_is():
    def reaction(x, a, formed, lost):
        def slope(y, _):
            return [-formed * y[0], formed * y[0] - lost * y[1]]

        return integrate.odeint(slope, [a, 0], [0, *x])[1:, 1]

    exact = 2 * 1.2 / 0.9 * (np.exp(-0.3 * X) - np.exp(-1.2 * X))
    for misfit in 0, 1e-4:
        result = jf.fit(reaction, X, exact + misfit * np.cos(3 * X), [1, 2, 0.5], search=False)
        assert result.checks["structure"] == bool(misfit)


@pytest.mark.parametrize("inner", [decay, by_odeint])
def test_redundant_parameters_are_undetermined(inner):
    expected = jf.fit("a*exp(-k*x) + 0.3", X, Y, START[:2])
    product = jf.fit(lambda x, a, b, k: inner(x, a * b, k, 0.3), X, Y, [1, 1.5, 1])
    assert product.undetermined == {"a": True, "b": True, "k": False}
    assert product.stderr["k"] == pytest.approx(expected.stderr["k"], rel=1e-4)


def test_an_exception_rejects_a_trial_but_is_raised_at_the_start():
    refused = []
    note = refused.append

    def model(x, a, k, c):
        if k < 0.2:
            note(k)
            raise LookupError("too slow")
        return decay(x, a, k, c)

    found = jf.fit(model, X, Y, [1, 3, 0])
    assert refused and found.params == pytest.approx(jf.fit(TWIN, X, Y, START).params)
    with pytest.raises(LookupError, match="too slow"):
        jf.fit(model, X, Y, [1, 0.1, 0])


def by_group(x, first, second, k):
    t, group, seen = x
    return np.array([first, second])[group] * np.exp(-k * t) * ~seen


def test_a_model_that_needs_integers_or_booleans_is_given_them():
    x = X, np.arange(40) % 2, np.arange(40) % 7 == 0
    y = by_group(x, 2, 3, 0.7) + Y / 99
    expected = optimize.curve_fit(lambda _, *p: by_group(x, *p), X, y, [1, 1, 1])[0]
    result = pickle.loads(pickle.dumps(jf.fit(by_group, x, y, [1, 1, 1])))
    np.testing.assert_allclose([*result.params.values()], expected, rtol=1e-6)
    few = tuple(part[:5] for part in x)
    np.testing.assert_allclose(result.predict(few), by_group(few, *expected), rtol=1e-6)
    batch = jf.fit_batch(by_group, x, [y, y], [1, 1, 1])
    np.testing.assert_allclose(batch.params["k"], expected[2], rtol=1e-6)


def test_only_the_warnings_of_a_searchs_guesses_are_dropped():
    def model(x, a, k, c):
        if abs(k) > 30:
            warnings.warn("a wild rate", stacklevel=1)
        return decay(x, a, k, c)

    with warnings.catch_warnings(record=True, action="always") as seen:
        filters = list(warnings.filters)
        jf.fit(model, X, Y)
        assert not seen
        assert warnings.filters == filters
    with pytest.warns(UserWarning, match="a wild rate"):
        jf.fit(model, X, Y, [1, 31, 0.1])


def test_no_call_lies_outside_the_bounds():
    rates = []
    note = rates.append
    result = jf.fit(
        lambda x, a, k, c: note(float(k)) or decay(x, a, k, c), X, Y, START, bounds={"k": (0.9, 1)}
    )
    assert result.at_bound["k"] and min(rates) == 0.9 and max(rates) == 1


def test_a_fit_takes_few_more_calls_than_minpacks():
    calls = []
    note = calls.append

    def model(x, a, k, c):
        note(float(a))
        return by_odeint(x, a, k, c)

    optimize.curve_fit(model, X, Y, START)
    theirs = len(calls)
    jf.fit(model, X, Y, START)
    assert len(calls) - theirs < 2 * theirs


@pytest.mark.parametrize("name", sampled(NIST_MODELS, ["Hahn1", "Misra1a", "Rat43"]))
def test_nist_to_six_digits(name):
    problem = nist(name)
    function, x = opaque_function(problem), np.array([*problem.x.values()])
    # From its first start MGH10 needs thousands of steps without second derivatives, and says so.
    for start in problem.starts[name == "MGH10" :]:
        values = jf.curve_fit(function, x, problem.y, [*start.values()])[0]
        assert digits(dict(zip(start, values, strict=True)), problem.params) >= 6
