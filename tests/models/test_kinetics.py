import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special

import jaxfit as jf
from jaxfit.models import ode

RATES, INITIAL = {"A": "-k1*A", "B": "k1*A - k2*B"}, {"A": "a0", "B": 0}
CHAIN, X, TRUTH = ode(RATES, INITIAL), np.linspace(0, 10, 30), np.array([1, 0.3, 2])
EXACT = jf.Model(
    lambda x, k1, k2, a0: np.stack(
        [a0 * np.exp(-k1 * x), a0 * k1 / (k2 - k1) * (np.exp(-k1 * x) - np.exp(-k2 * x))]
    )
)
Y = EXACT(X, *TRUTH) + np.random.default_rng(0).normal(0, 0.02, (40, 2, X.size))


def assert_same(ours, theirs):
    for name, error in theirs.stderr.items():
        assert np.all(abs(ours.params[name] - theirs.params[name]) < 2e-3 * error)
        np.testing.assert_allclose(ours.stderr[name], error, rtol=1e-4)


def test_a_chain_of_reactions_is_its_closed_form():
    x = np.random.default_rng(0).permutation(np.linspace(0, 12, 100).round(1).repeat(2))
    result, exact = (jf.fit(model, X, Y[0], [0.7, 0.5, 1.5]) for model in (CHAIN, EXACT))
    assert_same(result, exact)
    np.testing.assert_allclose(result.band(x), exact.band(x), atol=1e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).predict(X), result.predict(X))
    assert np.isnan(CHAIN([-1, 1], *TRUTH)).tolist() == [[True, False]] * 2


@pytest.mark.thorough
def test_a_batch_with_a_bound_and_every_interval(each_mode):
    results = [
        jf.fit_batch(m, X, Y, [0.7, 0.5, 1.5], bounds={"k2": (0, 1)}) for m in (CHAIN, EXACT)
    ]
    assert_same(*results)
    results = [jf.fit(m, X, Y[0], [0.7, 0.5, 1.5], bounds={"k2": (0, 1)}) for m in (CHAIN, EXACT)]
    for method in "wald", "profile", "bootstrap":
        ours, theirs = (r.confidence_intervals(method=method, count=100)["k2"] for r in results)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.thorough
def test_no_start_in_any_units():
    scales = np.array([1e-4, 1e-4, 1e-9])
    expected = jf.fit_batch(EXACT, X * 1e4, Y[:3] * 1e-9, TRUTH * scales)
    assert_same(jf.fit_batch(CHAIN, X * 1e4, Y[:3] * 1e-9), expected)


@pytest.mark.thorough
def test_robertsons_stiff_reactions():
    def solved(x, k1, k3):
        def rates(t, y):
            slow, fast = k1 * y[0] - k3 * y[1] * y[2], 3e7 * y[1] ** 2
            return [-slow, slow - fast, fast]

        y = integrate.solve_ivp(rates, (0, x[-1]), [1, 0, 0], "LSODA", x, rtol=1e-11, atol=1e-16).y
        return np.append(y[0], 3e4 * y[1])

    rates = {"A": "-k1*A + k3*B*C", "B": "k1*A - k3*B*C - 3e7*B^2", "C": "3e7*B^2"}
    model, x = ode(rates, {"A": 1, "B": 0, "C": 0}, ["A", "3e4*B"]), np.geomspace(1e-3, 1e4, 25)
    y = solved(x, 0.04, 1e4) + np.random.default_rng(0).normal(0, 0.01, 50)
    result = jf.fit(model, x, y.reshape(2, -1), [0.1, 5e3])
    values, covariance = optimize.curve_fit(solved, x, y, [0.04, 1e4], epsfcn=1e-10)
    errors = np.sqrt(np.diag(covariance))
    assert np.all(abs([*result.params.values()] - values) < 0.02 * errors)
    np.testing.assert_allclose([*result.stderr.values()], errors, rtol=0.01)


@pytest.mark.thorough
def test_a_trial_that_blows_up_is_rejected():
    model, x = ode({"y": "k*y^2"}, {"y": 1}), np.linspace(0, 0.95, 20)
    assert np.isnan(model(x, 2.0)).all()
    assert jf.fit(model, x, 1 / (1 - x), [0.1], search=False).params["k"] == pytest.approx(1)


@pytest.mark.x64
@pytest.mark.thorough
def test_a_brief_infusion_and_its_slope_in_time():
    model = ode({"A": "R*(x > 2)*(x < 2.01) - k*A"}, {"A": 0}, "A/V", prefix="p_")
    expected = 5 * np.expm1(0.005) * np.exp(-0.5 * (X - 2)) * (X > 2)
    values, slopes = jax.jvp(lambda x: model(x, p_R=10, p_k=0.5, p_V=4), (X,), (0 * X + 1,))
    np.testing.assert_allclose([values, slopes], [expected, -0.5 * expected], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((RATES, {"A": 1}), "initial needs a value for A, B"),
        ((RATES, {"A": 1, "B": "A"}), "an initial value reads A"),
        ((RATES, INITIAL, "C"), "observe has 'C', but the states are A, B"),
        (({"A": "-k*t*A"}, {"A": 1}), "call the time x"),
        (({"x": "-k*x"}, {"x": 1}), "cannot be called 'x'"),
        (({"A": "-k*A*(x > lag)"}, {"A": 1}), "may jump only at a given time"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        ode(*arguments)


PULSES = {  # each has an area of one, and is of about this width at this place
    "normal": "exp(-0.5*((x - c)/w)^2)/(w*sqrt(2*pi))",
    "product": "exp(-(x - c)*(x - c)/(w*w))/(w*sqrt(pi))",
    "hollow": "2*((x - c)/w)^2*exp(-((x - c)/w)^2)/(w*sqrt(pi))",
    "box": "(tanh((x - c)/w + 3) - tanh((x - c)/w - 3))/(12*w)",
    "triangle": "maximum(0, w - abs(x - c))/w^2",
    "algebraic": "sin(pi/8)*4/(pi*w*(1 + ((x - c)/w)^8))",
    "base of two": "2^(-((x - c)/w)^2)*sqrt(log(2)/pi)/w",
    "at the start": "x*exp(-x/w)/w^2 + 0*c",
    "in a state": "exp(-((T - c)/w)^2)/(w*sqrt(pi))",
    "triangle in a state": "maximum(0, w - abs(T - c))/w^2",
}


@pytest.mark.thorough
@pytest.mark.parametrize("shape", PULSES)
def test_a_pulse_is_not_stepped_over(shape):
    model = jf.models.ode({"A": PULSES[shape], "T": "1"}, {"A": 0, "T": 0}, observe="A")
    rng = np.random.default_rng(0)
    for w in np.geomspace(1e-3, 3, 12):
        area = model(np.array([0, 1000.0]), c=rng.uniform(100, 900), w=w)[1]
        assert area == pytest.approx(1, rel=1e-6)


@pytest.mark.thorough
def test_a_train_of_pulses_is_followed():
    model = jf.models.ode({"A": "exp(s*(cos(2*pi*x/P) - 1))"}, initial={"A": 0})
    exact = 20 * 50 * special.i0e(1e7)
    assert model(np.array([0, 1000.0]), s=1e7, P=50.0)[1] == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("dose", [1, 1e-15, 1e20])
@pytest.mark.parametrize("widths", [0, 20, -35, 1e4])
def test_a_brief_dose_is_followed_in_any_unit_wherever_it_is_sampled(dose, widths):
    model = jf.models.ode({"A": f"D*{PULSES['normal']} - k*A"}, initial={"A": 0})
    times = np.array([0, 123.4 + 0.003 * widths, 1000])
    found = model(times, D=dose, c=123.4, w=0.003, k=0.001)[-1]
    assert found / dose == pytest.approx(np.exp(-0.001 * (1000 - 123.4)), rel=1e-6)


@pytest.mark.thorough
def test_a_stiff_system_may_grow_far_beyond_its_start():
    model = jf.models.ode({"A": "r*A", "B": "k*(A - B)"}, initial={"A": 1, "B": 0}, observe="B")
    x = np.linspace(1, 20, 5)
    np.testing.assert_allclose(model(x, r=1.0, k=1e4), np.exp(x) / (1 + 1e-4), 1e-6)


@pytest.mark.thorough
def test_a_report_lists_the_equations():
    model = ode({"A": "-dA*A"}, {"A": "a0"}, "A/2", prefix="p_") + "c"
    report = str(jf.fit(model, X, Y[0, 0], [1, 4, 0]))
    assert report.startswith("Model: A/2 + c\n  d(A)/dx = -p_dA*A, with A(0) = p_a0\nConverged")


def test_a_table_in_another_order_than_the_states_is_refused():
    table = pd.DataFrame({"B": Y[0, 1], "A": Y[0, 0]})
    with pytest.raises(ValueError, match="transpose y"):
        jf.fit(CHAIN, X, table)
    with pytest.raises(ValueError, match="rows B, A, but the model gives A, B"):
        jf.fit(CHAIN, X, table.T)


@pytest.mark.thorough
def test_a_pendulum_with_drag_is_followed_through_many_swings():
    """The steps shrink at each turn, where the drag has a kink."""
    model = ode({"u": "v", "v": "-g*v*abs(v) - sin(u)"}, {"u": 2, "v": 0}, observe="u")

    def rates(_, y):
        return y[1], -0.02 * y[1] * abs(y[1]) - np.sin(y[0])

    peer = integrate.solve_ivp(rates, (0, 500), [2, 0], "DOP853", rtol=1e-11, atol=1e-12)
    assert model(np.array([0, 500.0]), g=0.02)[1] == pytest.approx(peer.y[0, -1], abs=1e-6)


@pytest.mark.thorough
def test_a_flash_at_the_start_of_a_long_record_is_followed():
    model = jf.models.ode({"A": PULSES["normal"]}, initial={"A": 0})
    assert model(np.array([0, 1000.0]), c=1e-13, w=1e-14)[1] == pytest.approx(1, rel=1e-6)
