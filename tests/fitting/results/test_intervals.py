import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import jaxfit as jf
from jaxfit.fitting.results.sample import Sample

# Cells treated with puromycin: Treloar (1974), as given by Bates and Watts (1988).
X = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.10], 2)
RATE = np.array([76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])
ENZYME, NEAR = "vmax*x/(km + x)", {"vmax": 212.0, "km": 0.064}
LINE, DECAY = "a*x + b", "a*exp(-k*x)"
T = np.linspace(0, 5.5, 12)
# A fit with bounds needs only one compiled program for its profile and its bootstrap.
POSITIVE, WIDE = {"km": (0, None)}, {"a": (-1e6, 1e6)}
METHODS = ["wald", "profile", "bootstrap"]
thorough = pytest.mark.thorough


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 12))


def ends(result, *args, **options):
    """Shape (parameters, 2, ...)."""
    return np.array(list(result.confidence_intervals(*args, **options).values()))


def assert_near(found, wanted, share):
    """Within a share of each interval's width."""
    assert np.all(abs(found - wanted) <= share * np.diff(wanted, axis=1)), (found, wanted)


def design(x):
    return np.c_[x, np.ones_like(x)]


@pytest.fixture(scope="module")
def puromycin():
    return jf.fit(ENZYME, X, RATE, NEAR, bounds=POSITIVE)


@pytest.mark.parametrize("level", [0.5, 0.99])
def test_a_weighted_line_agrees_with_statsmodels(level):
    weights, y, new = 1 + T, 2 * T + noise(), T + 3
    theirs = sm.WLS(y, design(T), weights).fit()
    result = jf.fit(LINE, T, y, [1, 1], weights=weights)
    np.testing.assert_allclose(ends(result, level), theirs.conf_int(1 - level))
    predicted = theirs.get_prediction(design(new), weights=1 + new)
    np.testing.assert_allclose(result.band(new, level), predicted.conf_int(False, 1 - level).T)
    wide = result.band(new, level, "prediction", weights=1 + new)
    np.testing.assert_allclose(wide, predicted.conf_int(True, 1 - level).T)
    contrast = theirs.t_test([3, -1])
    for quantity in "3*a - b", lambda b, a, factor=3: factor * a - b:
        np.testing.assert_allclose(
            result.derived(quantity), np.ravel([*contrast.effect, *contrast.sd[0]])
        )


def test_known_noise_gives_normal_quantiles():
    result = jf.fit(LINE, T, 2 * T + noise(), [1, 1], sigma=3.0)
    covariance, z = 9 * np.linalg.inv(design(T).T @ design(T)), stats.norm.ppf(0.975)
    np.testing.assert_allclose(np.diff(ends(result))[:, 0], 2 * z * np.sqrt(np.diag(covariance)))
    variance = np.sum(design(T) @ covariance * design(T), 1)
    for given, sigma in (None, 3), (T, T):
        low, high = result.band(T, kind="prediction", sigma=given)
        np.testing.assert_allclose(high - low, 2 * z * np.sqrt(variance + sigma**2))


def test_bands_survive_cancellation_and_redundancy():
    y = 2 * T + noise()
    wanted = jf.fit(LINE, T, y, [1, 1]).band(T)
    in_unix_time = jf.fit(LINE, T + 1.7e9, y, [1, 1])
    np.testing.assert_allclose(in_unix_time.band(T + 1.7e9), wanted, atol=1e-4)
    redundant = jf.fit(LINE, 0 * T + 2, y, [1, 1])
    assert ends(redundant).tolist() == [[-np.inf, np.inf]] * 2
    np.testing.assert_allclose(redundant.derived("2*a + b"), [y.mean(), stats.sem(y)])
    low, high = redundant.band(np.where(T < 1, 2, T))
    assert np.array_equal(np.isfinite(high - low), (T < 1) | (T == 2))


def test_puromycin_profile():
    found = jf.fit(ENZYME, X, RATE, NEAR).confidence_intervals(method="profile")
    np.testing.assert_allclose(found["vmax"], (197.302, 229.289), atol=5e-4)
    np.testing.assert_allclose(found["km"], (0.046920, 0.086157), atol=5e-7)


def km_profile(km, y):
    shape = X / (km + X)
    return y @ y - (shape @ y) ** 2 / (shape @ shape)


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=thorough) for i in range(1, 8))])
def test_profiles_reach_the_f_threshold_at_any_scale(seed):
    scale = 10.0 ** np.random.default_rng(seed).uniform(-12, 12)
    y = 212 * X / (0.064 + X) + 30 * noise(seed=seed)
    result = jf.fit(ENZYME, X, scale * y, [212 * scale, 0.064])
    threshold = result.rss / scale**2 * (1 + stats.f.ppf(0.9, 1, 10) / 10)
    for km in ends(result, 0.9, "profile")[1]:
        assert km_profile(km, y) == pytest.approx(threshold, rel=1e-4)


def test_an_open_side_is_infinite():
    y = 100 * X / (8 + X) + 0.7 * noise()
    result = jf.fit(ENZYME, X, y, [100, 8])
    threshold = result.rss * (1 + stats.f.ppf(0.95, 1, 10) / 10)
    assert km_profile(1e9, y) < threshold
    low = optimize.brentq(lambda km: km_profile(km, y) - threshold, 0.01, result.params["km"])
    found = result.confidence_intervals(method="profile")
    assert found["km"] == pytest.approx((low, np.inf), rel=1e-3) and found["vmax"][1] == np.inf


def test_bounds_cut_intervals(puromycin):
    inside = jf.fit(ENZYME, X, RATE, NEAR, bounds={"km": (0, 0.07)})
    for method in METHODS[:2]:
        assert ends(inside, method=method)[1] == pytest.approx(
            [ends(puromycin, method=method)[1, 0], 0.07], rel=1e-4
        )
    shape = X / (0.07 + X)
    top = ends(inside, method="profile")[0, 1]
    threshold = inside.rss * (1 + stats.f.ppf(0.95, 1, 10) / 10)
    assert np.sum((top * shape - RATE) ** 2) == pytest.approx(threshold, rel=1e-4)

    held = jf.fit(ENZYME, X, RATE, [200, 0.05], bounds={"km": (0, 0.06)})
    assert np.isnan(ends(held)[1]).all() and np.isnan(held.derived("vmax/km").stderr)
    assert held.derived("vmax").stderr == pytest.approx(held.stderr["vmax"])
    low, high = ends(held, method="profile")[1]
    threshold = held.rss * (1 + stats.f.ppf(0.95, 1, 11) / 11)
    assert high == 0.06 and km_profile(low, RATE) == pytest.approx(threshold, rel=1e-4)
    drawn = ends(held, method="bootstrap", resample="residuals")  # even noise, as profiles assume
    assert drawn[1] == pytest.approx([low, 0.06], rel=0.1)


def test_a_lower_minimum_is_reported(puromycin):
    short = puromycin._estimates[[0]]  # as if the fit had stopped short
    short.x, short.norm = (220, 0.064), np.linalg.norm(220 * X / (0.064 + X) - RATE)
    with pytest.raises(ValueError, match=r"lower minimum.*p0=\{'vmax': 21[0-5]"):
        ends(dataclasses.replace(puromycin, _estimates=short), method="profile")


@thorough
def test_a_lower_minimum_of_a_wave_is_reported():
    x = np.linspace(0, 6, 12)
    y = np.sin(2 * x) + 0.3 * noise()
    with pytest.raises(ValueError, match="lower minimum"):
        ends(jf.fit("a*sin(w*x)", x, y, [0.2, 3.3], sigma=3, search=False), method="profile")
    maps = jf.fit_batch("a*sin(w*x)", x, [y, y], [1, [2, 3.3]], sigma=[[0.3], [3]], search=False)
    with pytest.warns(jf.FitWarning, match=r"1 fits are NaN.*at \[1\]"):
        found = ends(maps, method="profile")
    assert np.isfinite(found[..., 0]).all() and np.isnan(found[..., 1]).all()


@pytest.mark.parametrize("method", METHODS[1:])
def test_failed_refits_only_widen(puromycin, monkeypatch, method):
    wanted, name = ends(puromycin, method=method), {"profile": "hold"}.get(method, "redraw")
    honest = getattr(Sample, name)

    def failing(*args, **options):
        answer = honest(*args, **options)
        found = answer[0] if name == "hold" else answer
        found.status[found.x[:, 1] > 0.08] = jf.Status.STALLED
        return answer

    monkeypatch.setattr(Sample, name, failing)
    with pytest.warns(jf.FitWarning, match="failed"):
        found = ends(puromycin, method=method)
    assert found[1, 1] == np.inf
    assert np.all((found - wanted) * [-1, 1] > -1e-4 * wanted)


@pytest.mark.parametrize("resample", ["residuals", "parametric"])
def test_the_bootstrap_of_a_line_is_students_interval(resample):
    y = np.ma.array(2 * T + noise() / np.sqrt(1 + T), mask=T == 1)
    y.data[2], y[5] = 1e9, np.nan
    x = np.where(T == 4, np.nan, T)
    result = jf.fit(LINE, x, y, [1, 1], weights=(1 + T) * (T > 0), bounds=WIDE, nan_policy="omit")
    assert result.dof == 6
    assert_near(ends(result, method="bootstrap", resample=resample, count=8000), ends(result), 0.03)
    assert_near(ends(result, method="profile"), ends(result), 1e-5)


def test_pairs_see_uneven_noise():
    x = np.linspace(-1, 1, 400)
    y = x + x**2 * np.random.default_rng(0).normal(size=400)
    result = jf.fit(LINE, np.r_[x, np.nan], np.r_[y, 1e9], [1, 1], nan_policy="omit")
    sandwich = sm.OLS(y, design(x)).fit(cov_type="HC1").conf_int()
    assert_near(ends(result, method="bootstrap", resample="pairs"), sandwich, 0.05)
    assert np.diff(sandwich[0]) > 1.3 * np.diff(ends(result)[0])


def test_seeds_repeat_and_nothing_compiles_again(puromycin, compilations):
    def everything(result, seed):
        result.band(X), result.derived(lambda km: jnp.log(2) / km), ends(result, method="profile")
        return ends(result, method="bootstrap", seed=seed)

    jf.fit(ENZYME, X, RATE, NEAR, bounds=POSITIVE)  # the fixture's fit may have been interpreted
    first, before = everything(puromycin, 1), len(compilations)
    assert np.array_equal(first, everything(puromycin, 1))
    assert not np.array_equal(first, everything(puromycin, 2))
    everything(jf.fit(ENZYME, X, RATE + noise(), NEAR, bounds=POSITIVE), 1)
    assert len(compilations) == before


def test_exact_fits():
    for method in METHODS:
        noiseless = jf.fit(ENZYME, X, X / (1 + X), [2, 2], bounds=POSITIVE)
        np.testing.assert_allclose(ends(noiseless, method=method), 1)
        two = jf.fit(LINE, T, T**2, [1, 1], weights=T < 1)
        assert ends(two, method=method).tolist() == [[-np.inf, np.inf]] * 2
    assert np.isinf(two.band(T)).all()


def test_a_batch_matches_its_rows():
    x = X * np.arange(1, 7).reshape(2, 3, 1)
    y, sigma = 212 * x / (0.064 + x) + 5 * noise(2, 3), np.linspace(4, 6, 6).reshape(2, 3, 1)
    y[0, 1, 4] = np.nan
    with pytest.warns(jf.FitWarning):
        maps = jf.fit_batch(ENZYME, x, y, NEAR, sigma=sigma, bounds=POSITIVE)
    one = jf.fit(ENZYME, x[1, 2], y[1, 2], NEAR, sigma=6, bounds=POSITIVE)
    for method in METHODS:
        found = ends(maps, method=method)
        assert np.array_equal(np.isnan(found), np.broadcast_to(~maps.success, (2, 2, 2, 3)))
        assert_near(
            found[..., 1, 2],
            ends(one, method="profile" if method != "wald" else method),
            0.06 if method == "bootstrap" else 1e-5,
        )
    for ask in lambda r: r.band(X, kind="prediction"), lambda r: r.derived("vmax/km"):
        found = np.array(ask(maps))
        np.testing.assert_allclose(found[:, 1, 2], ask(one), rtol=1e-5)
        assert np.isnan(found[:, 0, 1]).all()


@thorough
def test_a_global_fit_agrees_with_one_regression():
    y = 2 * T + np.array([[0], [5]]) + noise(2)
    result = jf.fit_batch(LINE, T, y, [1, 1], shared=("a",))
    with pytest.raises(ValueError, match="shared parameters"):
        ends(result, method="bootstrap")
    theirs = sm.OLS(y.ravel(), np.c_[np.tile(T, 2), np.eye(2).repeat(12, 0)]).fit()
    wanted = theirs.conf_int()[np.array([[0, 0], [1, 2]])].mT
    np.testing.assert_allclose(ends(result), wanted, rtol=1e-5)
    for kind in "confidence", "prediction":
        wanted = theirs.get_prediction().conf_int(kind == "prediction").T.reshape(2, 2, 12)
        np.testing.assert_allclose(result.band(T, kind=kind), wanted, rtol=1e-5)
    np.testing.assert_allclose(
        result.derived("a + b").stderr[1], theirs.t_test([1, 0, 1]).sd.item()
    )


def two_outputs(x, a, b, c):
    return jnp.stack([a * jnp.cumsum(x["u"]) + c, b * x["v"] + a])


@pytest.mark.parametrize("resample", [pytest.param("pairs", marks=thorough), "residuals"])
def test_whole_array_models_with_fixed_parameters(resample):
    rng = np.random.default_rng(0)
    x = {"u": rng.normal(size=60), "v": rng.normal(size=60)}
    y = np.array(two_outputs(x, 1, 2, 3)) + rng.normal(size=(2, 60))
    result = jf.fit(two_outputs, x, y, {"a": 1, "b": 1}, fixed={"c": 3}, bounds=WIDE)
    matrix = np.c_[np.r_[np.cumsum(x["u"]), np.ones(60)], np.r_[np.zeros(60), x["v"]]]
    theirs = sm.OLS((y - [[3], [0]]).ravel(), matrix).fit()
    wanted = np.vstack([theirs.conf_int(), [3, 3]])
    assert_near(ends(result), wanted, 1e-6)
    assert_near(ends(result, method="profile"), wanted, 1e-5)
    assert_near(ends(result, method="bootstrap", resample=resample), wanted, 0.15)
    band = theirs.get_prediction().conf_int().T.reshape(2, 2, 60) + np.array([[3], [0]])
    np.testing.assert_allclose(result.band(x), band)


@thorough
@pytest.mark.parametrize("stacked", [False, True])
def test_images_and_stacked_variables(stacked):
    u, v = np.meshgrid(T, T, sparse=True)
    y = u + 2 * v + noise(12)
    if stacked:
        x, y = np.reshape(np.meshgrid(T, T), (2, -1)), y.ravel()
        x[1, 7] = np.nan
    result = jf.fit(
        lambda x, a, b: a * x[0] + b * x[1], x if stacked else (u, v), y, [1, 1], nan_policy="omit"
    )
    assert_near(ends(result, method="profile"), ends(result), 1e-5)
    assert_near(ends(result, method="bootstrap"), ends(result), 0.06)


@thorough
def test_a_mean_count():
    counts = np.random.default_rng(0).poisson(2, 12)
    result = jf.fit(lambda x, rate: rate, T, counts, [1], loss="poisson")
    for rate in ends(result, method="profile")[0]:
        drop = result.log_likelihood - stats.poisson.logpmf(counts, rate).sum()
        assert 2 * drop == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-4)
    wanted = stats.nbinom.interval(0.95, counts.sum(), 12 / 13)
    assert np.array(result.band(T, kind="prediction"))[:, 0].tolist() == list(wanted)
    empty = jf.fit(lambda x, rate: rate, T, 0 * T, [1], loss="poisson", bounds={"rate": (0, None)})
    assert ends(empty, method="profile")[0] == pytest.approx([0, 3.8415 / 24], rel=1e-3)
    assert ends(empty, method="bootstrap")[0].tolist() == [0, np.inf]


@thorough
@pytest.mark.parametrize("loss", ["huber", "bisquare", "l1"])
def test_outliers_do_not_widen_a_robust_bootstrap(loss):
    x = np.linspace(0, 1, 200)
    clean = x + np.random.default_rng(0).normal(0, 0.1, 200)
    result = jf.fit(LINE, x, clean + 100 * (np.arange(200) % 25 == 12), [1, 1], loss=loss)
    found = ends(result, method="bootstrap", count=400)
    assert_near(found, sm.OLS(clean, design(x)).fit().conf_int(), 0.6)


def simulate(name):
    """2,000 fits, their true parameters and curve, and new measurements."""
    model, x, truth, curve = {
        "enzyme": (ENZYME, X, NEAR, 212 * X / (0.064 + X)),
        "decay": (DECAY, T, {"a": 200, "k": 0.5}, 200 * np.exp(-0.5 * T)),
        "counts": (DECAY, T, {"a": 200, "k": 0.5}, 200 * np.exp(-0.5 * T)),
    }[name]
    rng, shape = np.random.default_rng(1), (2, 2000, 12)
    y, new = rng.poisson(curve, shape) if name == "counts" else rng.normal(curve, 10, shape)
    options = {"enzyme": {}, "decay": {"sigma": 10}, "counts": {"loss": "poisson"}}[name]
    result = jf.fit_batch(model, x, y, truth, bounds=dict.fromkeys(truth, (0, None)), **options)
    return result, x, list(truth.values()), curve, new


def assert_covers(low, high, truth, most=0.97):
    share = np.mean((low <= truth) & (truth <= high), 0)
    assert np.all((share >= 0.93) & (share <= most)), share


@pytest.mark.parametrize("name", ["enzyme", "decay", "counts"])
def test_coverage_of_wald_intervals_and_bands(name):
    result, x, truth, curve, new = simulate(name)
    assert_covers(*ends(result).transpose(1, 2, 0), truth)
    assert_covers(*result.band(x), curve)
    # Whole numbers cannot hold exactly 95%.
    assert_covers(*result.band(x, kind="prediction"), new, 0.98 if name == "counts" else 0.97)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    "name",
    [pytest.param("enzyme", marks=thorough), pytest.param("decay", marks=thorough), "counts"],
)
def test_coverage_of_refitted_intervals(name, method):
    result, _, truth, _, _ = simulate(name)
    assert_covers(*ends(result, method=method, count=79).transpose(1, 2, 0), truth)


@pytest.mark.parametrize(
    ("changes", "ask", "message"),
    [
        ({}, lambda r: ends(r, 95), "level must"),
        ({}, lambda r: ends(r, "profile"), "level must"),
        ({}, lambda r: ends(r, method="bca"), "method must"),
        ({}, lambda r: ends(r, resample="pairs"), "only to method"),
        ({}, lambda r: ends(r, method="bootstrap", count=20), "from 40 to"),
        ({}, lambda r: ends(r, method="bootstrap", count=10**9), "from 40 to"),
        ({}, lambda r: r.band(X, kind="both"), "kind must"),
        ({}, lambda r: r.band(X, weights=2), "only to a prediction band"),
        ({}, lambda r: r.band(X, kind="prediction", sigma=2), "as weights"),
        ({}, lambda r: r.band(X, kind="prediction", weights=[1, 2]), "must broadcast"),
        ({}, lambda r: r.derived("vmax/k"), "reads 'k'"),
        (
            {},
            lambda r: jf.fit(LINE, T, RATE, [1, 1], sigma=1 + T).band(T, kind="prediction"),
            "give sigma",
        ),
        ({"loss": "l1"}, ends, "need standard errors"),
        ({"loss": "l1"}, lambda r: r.band(X), "need standard errors"),
        ({"loss": "linf"}, lambda r: ends(r, method="bootstrap"), "give sigma"),
        ({"loss": "huber"}, lambda r: ends(r, method="profile"), "no likelihood"),
        ({"loss": "poisson"}, lambda r: ends(r, 0.9, "bootstrap", resample="residuals"), "suit"),
    ],
)
def test_refusals_name_the_cause(puromycin, changes, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(jf.fit(ENZYME, X, RATE, NEAR, **changes) if changes else puromycin)
