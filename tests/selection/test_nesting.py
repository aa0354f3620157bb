from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxfit as jf
from jaxfit.selection import nested_test

THOROUGH = pytest.mark.thorough
RNG = np.random.default_rng(0)
X = np.linspace(0, 2, 15)
A, Y = np.vander(X, 4, increasing=True), 1 + X + 0.3 * X**2 + RNG.normal(0, 0.1, (2, 15))
LINE, CUBIC = "a + b*x", "a + b*x + c*x^2 + d*x^3"


def test_estimated_noise_gives_the_f_test_of_statsmodels():
    peers = [sm.WLS(y, A, 1 + X).fit().compare_f_test(sm.WLS(y, A[:, :2], 1 + X).fit()) for y in Y]
    one = nested_test(*(jf.fit(model, X, Y[0], weights=1 + X) for model in (LINE, CUBIC)))
    assert (one.statistic, one.p_value, one.dof) == pytest.approx(peers[0]) and one.kind == "F"
    many = nested_test(*(jf.fit_batch(model, X, Y, weights=1 + X) for model in (LINE, CUBIC)))
    np.testing.assert_allclose(many[:2], np.transpose(peers)[:2])
    linear = nested_test(*(jf.linear.lstsq(A[:, :k], Y[0], weights=1 + X) for k in (2, 4)))
    assert linear[:2] == pytest.approx(peers[0][:2])


def test_counts_give_the_likelihood_ratio():
    y = RNG.poisson(20 * np.exp(X / 2))
    drop = np.subtract(*(sm.GLM(y, A[:, :k], sm.families.Poisson()).fit().deviance for k in (2, 4)))
    test = nested_test(*(jf.fit(f"exp({model})", X, y, loss="poisson") for model in (LINE, CUBIC)))
    assert test[:2] == pytest.approx((drop, stats.chi2.sf(drop, 2)), rel=1e-6)


@pytest.mark.parametrize(
    ("larger", "message"),
    [
        ({"model": "a*x"}, "swap them"),
        ({"y": Y[1]}, "different values of y"),
        ({"sigma": 0.1}, "different noise"),
        ({"weights": 1 + X}, "different noise"),
        ({"model": "a*x^5 + b*x^6 + c*x^7"}, "fits worse"),
    ],
)
def test_fits_that_are_not_nested_are_refused(larger, message):
    with pytest.raises(ValueError, match=message):
        nested_test(jf.fit(LINE, X, Y[0]), jf.fit(**{"model": CUBIC, "x": X, "y": Y[0]} | larger))


T = np.linspace(0.1, 10, 80)
DECAY, PEAK = "a*exp(-x/tau)", "b*exp(-((x - centre)/width)^2)"
START = {"a": 5, "tau": 4}
PLACE = {"centre": 7, "width": 0.5}


def decays(*count, seed=0):
    return 5 * np.exp(-T / 4) + np.random.default_rng(seed).normal(0, 0.1, (*count, len(T)))


@pytest.mark.parametrize(
    ("model", "start", "fixed", "names"),
    [
        (f"{DECAY} + {PEAK}", {"b": 0.1} | PLACE, None, "centre, width"),
        pytest.param(
            f"{DECAY} + {PEAK}", {"b": 0.1, "width": 1}, {"centre": 7}, "width", marks=THOROUGH
        ),
        pytest.param(f"{DECAY}*(1 + d*sin(w*x))", {"d": 0.01, "w": 3}, None, "w", marks=THOROUGH),
        pytest.param(
            f"{DECAY} + where(x < k, 0, d)", {"d": 0.1, "k": 5}, None, "k", marks=THOROUGH
        ),
    ],
)
def test_a_part_that_can_follow_the_noise_is_refused(model, start, fixed, names):
    for y in decays(), decays() + np.exp(-(((T - 7) / 0.5) ** 2)):
        fits = jf.fit(DECAY, T, y, START), jf.fit(model, T, y, START | start, fixed=fixed)
        with pytest.raises(ValueError, match=f"do not determine {names} in"):
            nested_test(*fits)


def test_a_part_whose_height_and_place_end_on_their_bounds_is_refused():
    y = decays() - np.exp(-(((T - 7) / 1.5) ** 2))
    options = {"fixed": {"width": 0.5}, "bounds": {"b": (0, None), "centre": (7, 7.5)}}
    larger = jf.fit(f"{DECAY} + {PEAK}", T, y, START | {"b": 0, "centre": 7}, **options)
    assert larger.at_bound["b"] and larger.at_bound["centre"]
    with pytest.raises(ValueError, match="do not determine centre in"):
        nested_test(jf.fit(DECAY, T, y, START), larger)


def test_a_peak_in_a_known_place_is_tested():
    model, start = f"{DECAY} + {PEAK}", START | {"b": 0.1}
    fits = jf.fit(DECAY, T, decays(), START), jf.fit(model, T, decays(), start, fixed=PLACE)
    statistic = (fits[0].rss / fits[1].rss - 1) * 77
    assert nested_test(*fits)[:2] == pytest.approx((statistic, stats.f.sf(statistic, 1, 77)))
    with pytest.raises(ValueError, match="give smaller to `fit` too"):
        nested_test(jf.linear.polyfit(T, decays(), 0), fits[1])


@THOROUGH
@pytest.mark.parametrize(
    ("model", "start", "fixed"),
    [
        ("a*exp(-(x/tau)^n)", {"n": 1}, None),
        (f"{DECAY} + c + d*x", {"c": 0, "d": 0}, None),
        (f"{DECAY} + {PEAK}", {"b": 0}, PLACE),
    ],
)
def test_false_alarms_are_as_rare_as_claimed(model, start, fixed):
    y = decays(4000)
    fits = jf.fit_batch(DECAY, T, y, START), jf.fit_batch(model, T, y, START | start, fixed=fixed)
    assert stats.kstest(nested_test(*fits).p_value, "uniform").pvalue > 0.01
    for i in range(30):
        assert 0 < nested_test(fits[0][i], fits[1][i]).p_value <= 1


@THOROUGH
@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_a_free_peak_raises_no_false_alarm():
    y = decays(40)
    fits = jf.fit_batch(DECAY, T, y, START), jf.fit_batch(f"{DECAY} + {PEAK}", T, y, START)
    rows = np.flatnonzero(fits[1].success)
    naive = stats.f.sf((fits[0].rss / fits[1].rss - 1) * 75 / 3, 3, 75)
    assert len(rows) > 20 and np.mean(naive[rows] < 0.05) > 0.1
    for pair in [fits, *((fits[0][i], fits[1][i]) for i in rows)]:
        with pytest.raises(ValueError, match="do not determine"):
            nested_test(*pair)


@THOROUGH
def test_a_bump_among_events_is_refused_unless_its_place_is_fixed():
    events = np.random.default_rng(0).exponential(4, 2000)
    events, start = events[events < 10], {"tau": 4, "b": 0.01}
    smaller = jf.fit_density("exp(-x/tau)", events, range=(0, 10))
    larger = partial(jf.fit_density, f"exp(-x/tau) + {PEAK}", events, range=(0, 10))
    assert nested_test(smaller, larger(start, fixed=PLACE)).p_value > 0.01
    with pytest.raises(ValueError, match="centre, width in the larger"):
        nested_test(smaller, larger(start | PLACE))


@THOROUGH
def test_global_and_joint_fits():
    y, model, start = decays(4), f"{DECAY} + {PEAK}", START | PLACE | {"b": 0.1}
    smaller = jf.fit_batch(DECAY, T, y, START, shared=["a", "tau"])
    assert nested_test(smaller, jf.fit_batch(DECAY, T, y, START, shared=["tau"])).dof == 3
    with pytest.raises(ValueError, match="do not determine centre, width"):
        nested_test(smaller, jf.fit_batch(model, T, y, start, shared=[*start]))
    first, second = (jf.Dataset(DECAY, T, row) for row in y[:2])
    smaller = jf.fit_joint([first, second], START)
    assert nested_test(smaller, jf.fit_joint([first, second], START, separate=["tau"])).dof == 1
    with pytest.raises(ValueError, match="do not determine centre, width"):
        nested_test(smaller, jf.fit_joint([first, jf.Dataset(model, T, y[1])], start))


@THOROUGH
def test_arma_terms_that_cancel_are_refused():
    y = np.random.default_rng(0).normal(size=200)
    white, ar, both = (jf.timeseries.arima(y, (p, 0, q)) for p, q in [(0, 0), (1, 0), (1, 1)])
    assert nested_test(white, ar).dof == nested_test(ar, both).dof == 1
    with pytest.raises(ValueError, match="one order at a time"):
        nested_test(white, both)
