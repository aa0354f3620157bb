import numpy as np
import pytest
from agreement import assert_agrees
from iminuit import Minuit
from scipy import stats

import jaxfit as jf

PEAK = "exp(-(x - mu)**2/(2*s**2))/(abs(s)*sqrt(2*pi))"
SLOPE = "exp(-x/tau)/(tau*(1 - exp(-10/tau)))"


def events(seed=0, peak=150, rest=450):
    rng = np.random.default_rng(seed)
    return np.r_[rng.normal(5, 0.3, peak), stats.truncexpon.rvs(2.5, 0, 4, rest, random_state=rng)]


def counted(x, ns, mu, s, nb, tau):
    return ns * stats.norm.pdf(x, mu, s) + nb * np.exp(-x / tau) / (tau * -np.expm1(-10 / tau))


def minuit(cost, start):
    peer = Minuit(cost, start)
    peer.errordef, peer.tol, peer.strategy = 0.5, 1e-4, 2
    return peer.migrad().hesse().minos()


@pytest.mark.parametrize("extended", [False, True])
def test_agrees_with_hesse_and_minos_from_no_start(extended):
    x = events()
    if extended:
        result = jf.fit_density(f"ns*{PEAK} + nb*{SLOPE}", x, range=(0, 10), extended=True)
        peer = minuit(lambda p: p[0] + p[3] - np.log(counted(x, *p)).sum(), [150, 5, 0.3, 450, 4])
    else:
        result = jf.fit_density(f"f*{PEAK} + (1 - f)*{SLOPE}", x, range=(0, 10))
        peer = minuit(lambda p: -np.log(counted(x, *p[:3], 1 - p[0], p[3])).sum(), [0.2, 5, 0.3, 4])
    assert_agrees(result, peer.values, peer.errors)
    assert (result.log_likelihood, result.points) == pytest.approx((-peer.fval, 600), abs=1e-3)
    ends = result.confidence_intervals(stats.chi2.cdf(1, 1), "profile")
    for name, minos in zip(result.names, peer.merrors.values(), strict=True):
        np.testing.assert_allclose(
            np.subtract(ends[name], result.params[name]), (minos.lower, minos.upper), 0.01
        )
    assert not any(result.checks.values())


@pytest.mark.parametrize("limits", [(-np.inf, np.inf), (0, np.inf), (-1e4, 1e4)])
def test_a_normal_density_need_not_be_normalised(limits):
    x = np.random.default_rng(0).normal(300, 20, 200)
    result = jf.fit_density("exp(-(x - mu)**2/(2*s**2))", x, range=limits)
    assert_agrees(result, [x.mean(), x.std()], x.std() / np.sqrt([200, 400]))
    np.testing.assert_allclose(result.predict(x), stats.norm.pdf(x, x.mean(), x.std()), 1e-3)


def test_a_pole_at_the_end_of_the_range(each_mode):
    x = np.random.default_rng(0).power(0.6, 100)
    result, best = jf.fit_density("x**(a - 1)", x, [1], range=(0, 1)), -1 / np.log(x).mean()
    assert_agrees(result, [best], [best / 10])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_sharp_line_in_a_wide_range_is_found(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[line := rng.normal(661, 0.1, 40), rng.uniform(0, 1000, 900)]
    result = jf.fit_density(f"n*{PEAK} + b", x, range=(0, 1000), extended=True)
    assert result.params["mu"] == pytest.approx(line.mean(), abs=0.01)


def test_rounded_events_pass_the_checks():
    x = np.random.default_rng(0).normal(0, 1, 20_000).round(1)
    assert not any(jf.fit_density(PEAK, x, [0, 1], range=(-6, 6)).checks.values())


@pytest.mark.thorough
def test_a_profile_finds_no_false_minimum_between_the_nodes():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(125, 1.8, 150), 100 + rng.exponential(30, 2500)]
    x, shape = x[x < 160], jf.models.gaussian(by="area") + "level*exp(-(x - 100)/scale)"
    result = jf.fit_density(shape, x, range=(100, 160), extended=True)

    def cost(p):
        density = p[0] * stats.norm.pdf(x, p[1], p[2]) + p[3] * np.exp(-(x - 100) / p[4])
        return p[0] - p[3] * p[4] * np.expm1(-60 / p[4]) - np.log(density).sum()

    minos = minuit(cost, list(result.params.values())).minos("x2", cl=0.95).merrors["x2"]
    ends = result.confidence_intervals(method="profile")["sigma"]
    np.testing.assert_allclose(
        np.subtract(ends, result.params["sigma"]), (minos.lower, minos.upper), 0.01
    )


def test_a_kink():
    x = np.random.default_rng(0).laplace(1, 0.5, 401)
    result = jf.fit_density("exp(-abs(x - mu)/b)", x, [0.5, 1], range=(-9, 11))
    assert result.params["mu"] == pytest.approx(np.median(x), abs=0.002)
    assert result.stderr["mu"] == pytest.approx(0.5 / 20, 0.3)


def test_a_density_need_not_be_traceable():
    traced = jf.fit_density(f"ns*{PEAK} + nb*{SLOPE}", x := events(), range=(0, 10), extended=True)
    called = jf.fit_density(counted, x, [100, 5.2, 0.4, 500, 3], range=(0, 10), extended=True)
    assert_agrees(called, [*traced.params.values()], [*traced.stderr.values()])


def test_a_missing_peak_fails_the_check_and_the_criterion():
    without = jf.fit_density(SLOPE, x := events(), range=(0, 10))
    assert without.checks["structure"]
    whole = jf.fit_density(f"f*{PEAK} + (1 - f)*{SLOPE}", x, range=(0, 10))
    assert (
        whole.fingerprint
        == without.fingerprint
        != jf.fit_density(SLOPE, events(1), range=(0, 10)).fingerprint
    )
    assert whole.aic < without.aic - 100


def test_components_add_up_to_a_density(tmp_path):
    model = jf.Model(f"r*{PEAK}", name="peak") + jf.Model("exp(-x/tau)", name="rest")
    jf.fit_density(model, events(), range=(0, 10)).save(tmp_path / "fit")
    result, grid = jf.load(tmp_path / "fit"), np.linspace(0, 10, 2001)
    areas = [np.trapezoid(curve, grid) for curve in result.components(grid).values()]
    assert areas == pytest.approx([0.25, 0.75], abs=0.04)
    assert sum(areas) == pytest.approx(1, 1e-5)


def test_a_ragged_batch_is_its_fits():
    rows = [np.random.default_rng(n).exponential(2, n) for n in (30, 5, 0, 70)]
    with pytest.warns(jf.FitWarning, match="1 of 4"):
        batch = jf.fit_density("exp(-x/tau)", rows, range=(0, np.inf))
    means = np.array([row.mean() if row.size else np.nan for row in rows])
    np.testing.assert_allclose(batch.params["tau"], means, 1e-5)
    np.testing.assert_allclose(batch.stderr["tau"], means / np.sqrt([30, 5, 1, 70]), 5e-3)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"range": (0, 2)}, "outside the range"),
        ({"range": (9, 0)}, "low < high"),
        ({"events": [1, np.nan, 2]}, "NaN"),
        ({"events": []}, "some events"),
        ({"density": "where(x < edge, 1, 0.1)", "p0": [2.5]}, "jumps"),
        ({"density": "abs(x - 1.7)**-1.2*exp(-x/tau)"}, "cannot be integrated"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    given = {"density": "exp(-x/tau)", "events": np.linspace(0.1, 3, 20), "range": (0, 9)}
    with pytest.raises(ValueError, match=message):
        jf.fit_density(**given | change)


def in_numpy(x, amplitude, centre, sigma):
    return amplitude * np.exp(-0.5 * ((x - centre) / sigma) ** 2)


@pytest.mark.parametrize("density", [jf.models.gaussian(), in_numpy])
def test_a_factor_of_the_whole_density_is_held(density):
    events = np.random.default_rng(0).normal(5280, 20, 500)
    result = jf.fit_density(density, events, range=(5100, 5500))
    assert result.fixed == ("amplitude",)
    assert result.params["sigma"] == pytest.approx(events.std())


def test_a_heavy_tail_is_not_cut_off():
    events = 1 + np.random.default_rng(0).pareto(0.3, 2000)
    result = jf.fit_density("x**-g", events, {"g": 1.5}, range=(1, np.inf))
    index = 1 / np.log(events).mean()
    assert abs(result.params["g"] - 1 - index) < 0.02 * result.stderr["g"]
    assert result.stderr["g"] == pytest.approx(index / 2000**0.5, rel=0.01)


def test_redundant_amplitudes_leave_the_other_errors_as_they_are():
    rng, model = np.random.default_rng(0), jf.models.gaussian(by="area") + jf.models.constant()
    events, p0 = np.r_[rng.normal(5, 0.3, 200), rng.uniform(0, 10, 800)], [2, 5, 0.3, 1]
    loose = jf.fit_density(model, events, p0, range=(0, 10))
    held = jf.fit_density(model, events, p0, range=(0, 10), fixed={"offset": 1})
    assert loose.undetermined["area"]
    assert loose.stderr["sigma"] == pytest.approx(held.stderr["sigma"], rel=1e-3)
