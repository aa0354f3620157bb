"""`loss=` against statsmodels and direct minimisation."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import jaxfit as jf

LINE, DECAY = "a + b*x", "a*exp(-k*x) + c"
X = np.linspace(0, 6, 60)
DESIGN = sm.add_constant(X)
ROBUST = ["huber", "soft_l1", "cauchy", "bisquare"]


def spoiled(clean, seed, size=3.0):
    rng = np.random.default_rng(seed)
    return clean + rng.normal(0, 0.05, clean.shape) + size * (rng.random(clean.shape) < 0.1)


def values(mapping):
    return np.array(list(mapping.values()))


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
@pytest.mark.parametrize("seed", range(5))
def test_robust_lines_match_statsmodels(loss, seed):
    y = spoiled(1 + 2 * X, seed)
    norm = sm.robust.norms.HuberT() if loss == "huber" else sm.robust.norms.TukeyBiweight()
    peer = sm.RLM(y, DESIGN, norm).fit(conv="coefs", tol=1e-12, maxiter=500)
    result = jf.fit(LINE, X, y, loss=loss)
    assert np.all(abs(values(result.params) - peer.params) < 1e-3 * peer.bse)
    np.testing.assert_allclose(values(result.stderr), peer.bse, rtol=1e-3)
    assert result.rss == pytest.approx(np.sum((result.predict(X) - y) ** 2))
    assert np.isnan(result.aic) and "not taken as a likelihood" in str(result)


@pytest.mark.parametrize(("loss", "cutoff"), [("soft_l1", 1.287), ("cauchy", 2.385)])
def test_sigma_sets_the_scale(loss, cutoff):
    y = spoiled(1 + 2 * X, 0)
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    peer = optimize.least_squares(
        lambda p: DESIGN @ p - y, [1, 2], loss=loss, f_scale=cutoff * 0.05, **tight
    )
    np.testing.assert_allclose(
        values(jf.fit(LINE, X, y, sigma=0.05, loss=loss).params), peer.x, rtol=1e-7
    )


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
def test_units_and_the_size_of_outliers_do_not_matter(loss):
    clean = 1 + 2 * X
    expected = values(jf.fit(LINE, X, spoiled(clean, 1, 30), loss=loss).params)
    for unit, size in (1e-12, 30), (1e12, 30), (1, 1e9), (1, 1e37):
        found = jf.fit(LINE, X, unit * spoiled(clean, 1, size), loss=loss)
        np.testing.assert_allclose(values(found.params) / unit, expected, rtol=1e-5)
    exact = jf.fit(LINE, X, clean + 5 * (np.arange(60) % 9 == 0), loss=loss)
    np.testing.assert_allclose(values(exact.params), [1, 2], rtol=1e-9)


def test_a_robust_batch_with_gaps_and_bounds_matches_single_fits():
    y = spoiled(np.tile(2.5 * np.exp(-0.9 * X) + 0.5, (300, 1)), 2)
    y[::2, ::7], y[5] = np.nan, np.nan
    options = {"p0": {"k": 1}, "loss": "huber", "nan_policy": "omit", "bounds": {"c": (None, 0.51)}}
    with pytest.warns(jf.FitWarning, match="1 of 300"):
        batch = jf.fit_batch(DECAY, X, y, **options)
    assert 0 < batch.at_bound["c"].sum() < 299
    for i in range(0, 300, 31):
        single = jf.fit(DECAY, X, y[i], **options)
        np.testing.assert_allclose(values(batch.params)[:, i], values(single.params), rtol=1e-6)
        np.testing.assert_allclose(values(batch.stderr)[:, i], values(single.stderr), rtol=1e-4)


@pytest.mark.parametrize("points", [60, 70_000])
def test_poisson_matches_a_generalised_linear_model(points):
    x = np.linspace(0, 6, points)
    y = np.random.default_rng(0).poisson(np.exp(3 - 0.8 * x))
    peer = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit(tol=1e-13)
    result = jf.fit("exp(a + b*x)", x, y, [1, 1], loss="poisson")
    np.testing.assert_allclose(values(result.params), peer.params, rtol=1e-7)
    np.testing.assert_allclose(values(result.stderr), peer.bse, rtol=1e-5)
    found = result.log_likelihood, result.aic, result.rss
    assert found == pytest.approx((peer.llf, peer.aic, peer.deviance))


def test_a_large_robust_fit():
    x = np.linspace(0, 6, 70_000)
    y = spoiled(1 + 2 * x, 3)
    peer = sm.RLM(y, sm.add_constant(x)).fit(conv="coefs", tol=1e-12)
    result = jf.fit(LINE, x, y, loss="huber")
    assert np.all(abs(values(result.params) - peer.params) < 0.01 * peer.bse)
    np.testing.assert_allclose(values(result.stderr), peer.bse, rtol=1e-3)


def test_sparse_counts_in_a_batch_reach_the_maximum_likelihood():
    y = np.random.default_rng(0).poisson(8 * np.exp(-0.9 * X) + 0.05, (500, 60))
    batch = jf.fit_batch(DECAY, X, y, loss="poisson", bounds={"a": (0, None), "c": (0, None)})
    assert batch.at_bound["c"].any()
    for i in range(0, 500, 50):

        def nll(p, i=i):
            return -stats.poisson.logpmf(y[i], p[0] * np.exp(-p[1] * X) + p[2]).sum()

        peer = optimize.minimize(nll, [8, 0.9, 0.05], bounds=[(1e-9, None)] * 3)
        assert -batch.log_likelihood[i] == pytest.approx(nll(values(batch.params)[:, i]))
        assert -batch.log_likelihood[i] <= peer.fun + 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": X - 1}, "y has negative.*index 0"),
        ({"sigma": 1}, "leave out sigma"),
        ({"model": "a*0 - exp(b*x)"}, "not positive"),
    ],
)
def test_bad_poisson_input(change, message):
    with pytest.raises(ValueError, match=message):
        jf.fit(**{"model": LINE, "x": X, "y": X, "loss": "poisson", **change})


@pytest.mark.parametrize(("loss", "line"), [("l1", (-0.06, 0.26)), ("linf", (0.95, 0.271429))])
def test_lines_of_least_mean_and_greatest_error(loss, line):
    x, y = np.arange(1, 11), np.array([0.2, 0.5, 0.3, 3.5, 1.0, 1.5, 1.8, 2.0, 2.3, 2.2])
    result, order = jf.fit(LINE, x, y, loss=loss), 1 if loss == "l1" else np.inf
    found, known = result.predict(x) - y, line[0] + line[1] * x - y
    assert np.linalg.norm(found, order) == pytest.approx(np.linalg.norm(known, order), rel=1e-5)
    assert result.rss == pytest.approx(found @ found)
    assert np.isnan(result.stderr["a"]) and not result.at_bound["a"]
    assert "No standard errors" in str(result)


def test_a_bounded_minimax_batch_with_gaps_against_scipy():
    y = 2.5 * np.exp(-0.9 * X) + np.random.default_rng(0).uniform(0.4, 0.6, (6, 60))
    y[:, 7] = np.nan
    batch = jf.fit_batch(
        DECAY, X, y, {"k": 0.5}, loss="linf", nan_policy="omit", bounds={"k": (0, 0.9)}
    )
    assert 0 < batch.at_bound["k"].sum() < 6
    for row, found in zip(y, np.nanmax(abs(batch.predict(X) - y), 1), strict=True):

        def room(p, row=row):
            r = np.delete(p[0] * np.exp(-p[1] * X) + p[2] - row, 7)
            return np.concatenate([p[3] - r, p[3] + r])

        options = {"bounds": [(0, 9), (0, 0.9), (0, 9), (0, 9)], "tol": 1e-13}
        limit = {"type": "ineq", "fun": room}
        peer = optimize.minimize(lambda p: p[3], [2.5, 0.8, 0.5, 1], constraints=limit, **options)
        assert found == pytest.approx(peer.fun, rel=1e-8)


PEAK, GRID = "a*exp(-(x - m)^2/(2*s^2)) + c", np.linspace(-10, 10, 40)


def counted_peaks(height, background, seed):
    rate = height * np.exp(-((GRID - 0.3) ** 2) / 2) + background
    return np.random.default_rng(seed).poisson(rate, (300, 40))


@pytest.mark.thorough
def test_a_signal_is_not_silently_taken_for_outliers():
    y, start = counted_peaks(100, 0, 2)[:20], [90, 0, 1.3, 0.25]
    with pytest.warns(jf.FitWarning, match="SIGNAL_REJECTED"):
        fading = jf.fit_batch(PEAK, GRID, y, start, loss="bisquare")
    assert not np.any(abs(fading.params["a"] - 100) > 5 * fading.stderr["a"])


@pytest.mark.thorough
def test_a_weak_background_converges_or_reaches_its_bound():
    y, bounds = counted_peaks(20, 0.05, 1), {"c": (0, None)}
    batch = jf.fit_batch(PEAK, GRID, y, [16, 0, 1.3, 0.25], loss="poisson", bounds=bounds)
    assert np.all(batch.at_bound["c"] | (batch.params["c"] > 1e-4))


def test_a_robust_fit_with_sigma_far_from_its_start():
    y = 2 * X + np.random.default_rng(0).normal(size=60)
    near, far = (jf.fit(LINE, X, y + offset, sigma=1, loss="huber") for offset in (0, 5.2e9))
    assert far.params["b"] == pytest.approx(near.params["b"], abs=1e-4)
    assert far.stderr["b"] == pytest.approx(jf.fit(LINE, X, y, sigma=1).stderr["b"] / 0.95**0.5)


@pytest.mark.thorough
def test_the_scale_settles_on_few_points():
    y = 1 + 2 * X[::5] + np.random.default_rng(0).normal(0, 0.05, (2000, 12))
    assert jf.fit_batch(LINE, X[::5], y, loss="bisquare").success.all()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_a_robust_round_does_not_start_where_the_model_has_no_value():
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 14)
    y = rng.normal(2 * np.sqrt(x + 0.003), np.where(rng.random((200, 14)) < 0.12, 3, 0.1))
    result = jf.fit_batch("a*sqrt(x - m)", x, y, [1, -1], loss="bisquare", search=False)
    assert jf.Status.NOT_FINITE not in result.status
