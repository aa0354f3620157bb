"""`fit`: its statistics against independent answers, its input forms, and its errors."""

import functools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import jaxfit as jf
from jaxfit.cli.demo import CONCENTRATION, RATE

DECAY = "a*exp(-k*x) + c"
X = np.linspace(0, 6, 40)
SIGMA = np.linspace(0.02, 0.06, 40)
Y = 2.5 * np.exp(-0.9 * X) + 0.5 + SIGMA * np.random.default_rng(0).standard_normal(40)


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def numpy_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def assert_same(found, expected, rel=1e-8):
    assert found.params == pytest.approx(expected.params, rel=rel)
    assert found.stderr == pytest.approx(expected.stderr, rel=1e-6)
    assert found.dof == expected.dof
    assert found.log_likelihood == pytest.approx(expected.log_likelihood)


def test_puromycin_with_no_start():
    result = jf.fit("vmax*x/(km + x)", CONCENTRATION, RATE)
    assert result.params == pytest.approx({"vmax": 212.684, "km": 0.064121}, rel=1e-5)
    assert result.stderr == pytest.approx({"vmax": 6.947, "km": 0.008281}, rel=1e-4)
    assert result.aic == pytest.approx(95.271, abs=1e-3)
    assert (result.success, result.status, result.dof) == (True, jf.Status.CONVERGED, 10)
    assert all(text in str(result) for text in ("vmax", "212.684", "6.947", "AIC 95.271"))


def test_sigma_is_absolute_and_weights_are_relative():
    tight = {"sigma": SIGMA, "xtol": 1e-14, "ftol": 1e-14}
    for absolute, result in [
        (True, jf.fit(DECAY, X, Y, sigma=SIGMA)),
        (False, jf.fit(DECAY, X, Y, weights=7 / SIGMA**2)),
    ]:
        p, covariance = optimize.curve_fit(numpy_decay, X, Y, absolute_sigma=absolute, **tight)
        np.testing.assert_allclose(list(result.params.values()), p, rtol=1e-7)
        np.testing.assert_allclose(result.covariance, covariance, rtol=1e-5)


def test_likelihood_and_criteria():
    known = jf.fit(DECAY, X, Y, sigma=SIGMA)
    assert known.log_likelihood == pytest.approx(
        stats.norm.logpdf(Y, known.predict(X), SIGMA).sum()
    )
    assert known.aic == pytest.approx(6 - 2 * known.log_likelihood)
    line, peer = (
        jf.fit("a + b*x", X, Y, weights=1 / SIGMA),
        sm.WLS(Y, sm.add_constant(X), 1 / SIGMA).fit(),
    )
    assert line.log_likelihood == pytest.approx(peer.llf)
    assert line.rss == pytest.approx(peer.ssr)
    # statsmodels does not count the noise variance.
    assert (line.aic, line.bic) == pytest.approx((peer.aic + 2, peer.bic + np.log(40)))


@pytest.mark.x64
def test_every_form_of_model_and_x_agrees():
    class Callable:
        def __call__(self, x, a, k, c):
            return decay(x, a, k, c)

    def with_options(x, a, k=X[7], c=0.0, *, form="plain"):
        return decay(x, a, k, c)

    expected = jf.fit(DECAY, X, Y)
    for model, x in [
        (decay, list(X)),
        (jf.Model(decay), jnp.asarray(X)),
        (jf.Model(DECAY), tuple(X)),
        (Callable(), X),
        (with_options, X),
        (functools.partial(lambda x, a, k, c, unit: decay(x * unit, a, k, c), unit=1.0), X),
        (lambda x, a, *, k, c: decay(x[0] + x[1], a, k, c), (X / 2, X / 2)),
        (lambda x, a, k, c: decay(x[0] + x[1], a, k, c), np.stack([X / 2, X / 2])),
        (lambda x, a, k, c: decay(x["t"], a, k, c), {"t": X}),
        ("a*exp(-k*t) + c", {"t": X, "unused": ["text"] * 40}),
    ]:
        result = jf.fit(model, x, Y, {"k": 1})
        assert_same(result, expected)
        np.testing.assert_allclose(result.predict(x), numpy_decay(X, **expected.params))
    assert jf.fit(lambda x, *p: decay(x, *p), X, Y, [1, 1, 1]).names == ("p0", "p1", "p2")


def test_an_image_on_an_open_grid():
    u, v = np.ogrid[-2:2:9j, -3:3:11j]
    image = 3 * np.exp(-((u - 0.3) ** 2 + v**2) / 2)
    result = jf.fit("a*exp(-((u - m)^2 + v^2)/w)", {"u": u, "v": v}, image, sigma=np.ones(11))
    assert result.params == pytest.approx({"a": 3, "m": 0.3, "w": 2})
    assert result.points == 99
    np.testing.assert_allclose(result.predict({"u": u, "v": v[0]}), image)


def test_a_constant_model():
    result = jf.fit("c", X, Y)
    assert (result.params["c"], result.stderr["c"]) == pytest.approx((Y.mean(), stats.sem(Y)))
    assert jf.fit(lambda x, c: c, X, Y).predict(X).shape == X.shape


def test_a_parameter_on_a_bound_is_held_there():
    bounded, held = (
        jf.fit(DECAY, X, Y, {"k": 1}, bounds={"c": (0.6, None)}),
        jf.fit(DECAY, X, Y, {"k": 1}, fixed={"c": 0.6}),
    )
    assert bounded.params == pytest.approx(held.params)
    assert bounded.at_bound == {"a": False, "k": False, "c": True}
    assert np.isnan(bounded.stderr["c"]) and held.stderr["c"] == 0
    np.testing.assert_allclose(bounded.covariance[:2, :2], held.covariance[:2, :2], rtol=1e-6)
    p, covariance = optimize.curve_fit(lambda x, a, k: numpy_decay(x, a, k, 0.6), X, Y, ftol=1e-14)
    np.testing.assert_allclose(list(held.params.values()), [*p, 0.6], rtol=1e-6)
    np.testing.assert_allclose(held.covariance, np.pad(covariance, (0, 1)), rtol=1e-4)
    assert "at bound" in str(bounded) and "fixed" in str(held)


def test_redundant_parameters_leave_the_others_their_errors():
    redundant, plain = jf.fit("a*b*exp(-k*x) + c", X, Y), jf.fit(DECAY, X, Y)
    assert redundant.undetermined == {"a": True, "b": True, "k": False, "c": False}
    assert redundant.stderr["a"] == np.inf
    assert redundant.stderr["k"] == pytest.approx(plain.stderr["k"])
    assert (redundant.dof, redundant.aic) == pytest.approx((plain.dof, plain.aic))
    assert "undetermined" in str(redundant)
    assert jf.fit("a*x + b*z", {"x": X, "z": 0 * X}, Y).undetermined == {"a": False, "b": True}


def test_no_spare_points_means_no_error_estimate():
    result = jf.fit("a + b*x", [0, 1], [1, 3])
    assert result.params == pytest.approx({"a": 1, "b": 2})
    assert result.stderr["a"] == np.inf and "give sigma" in str(result)


def test_masks_nans_and_zero_weights_all_drop_points():
    drop = np.arange(40) % 7 == 0
    expected = jf.fit(DECAY, X[~drop], Y[~drop])
    gaps, junk = np.where(drop, np.nan, 0), np.where(drop, 1e300, 0)
    for x, y, options in [
        (X, Y + gaps, {"nan_policy": "omit"}),
        (X + gaps, Y, {"nan_policy": "omit"}),
        (X, Y, {"nan_policy": "omit", "weights": 1 + gaps}),
        (X, np.ma.array(Y + gaps, mask=drop), {}),
        (np.ma.array(X - junk, mask=drop), Y, {}),
        (X + gaps, Y + junk, {"weights": ~drop}),
    ]:
        assert_same(jf.fit(DECAY, x, y, **options), expected)


def test_a_gap_in_a_stack_of_variables_marks_its_point_unused():
    x = np.stack([X / 2, np.where(np.arange(40) == 3, np.nan, X / 2)])
    result = jf.fit(
        lambda x, a, k, c: decay(x[0] + x[1], a, k, c), x, Y, [1, 1, 1], nan_policy="omit"
    )
    assert np.flatnonzero(~result.data.used).tolist() == [3] and result.points == 39


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_rows_change_nothing(seed):
    order = np.random.default_rng(seed).permutation(40)
    assert_same(
        jf.fit(DECAY, X[order], Y[order], sigma=SIGMA[order]), jf.fit(DECAY, X, Y, sigma=SIGMA)
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_boxes_against_scipy(seed):
    rng = np.random.default_rng(seed)
    low = np.array([2.5, 0.9, 0.5]) * rng.uniform(0.5, 1.3, 3)
    high = low * rng.uniform(1.05, 2, 3)
    start = rng.uniform(low, high)
    result = jf.fit(
        DECAY, X, Y, start, bounds=dict(zip("akc", zip(low, high, strict=True), strict=True))
    )
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)
    peer = optimize.least_squares(
        lambda p: numpy_decay(X, *p) - Y, start, bounds=(low, high), **tight
    )
    np.testing.assert_allclose(list(result.params.values()), peer.x, rtol=1e-6)


@pytest.mark.parametrize("count", [12, 40])
def test_many_parameters(count):
    x = np.linspace(-1, 1, 200)
    design = np.cos(np.arange(count) * np.arccos(x)[:, None])
    y = np.sin(5 * x) + np.random.default_rng(0).normal(0, 0.1, 200)
    result, peer = (
        jf.fit(lambda x, *p: x @ jnp.stack(p), design, y, np.zeros(count)),
        sm.OLS(y, design).fit(),
    )
    np.testing.assert_allclose(list(result.params.values()), peer.params, atol=1e-9)
    np.testing.assert_allclose(list(result.stderr.values()), peer.bse, rtol=1e-7)


def test_results_and_errors_can_be_pickled():
    result = pickle.loads(pickle.dumps(jf.fit(decay, X, Y, {"k": 1})))
    np.testing.assert_allclose(result.predict(X), numpy_decay(X, **result.params))
    with pytest.raises(jf.FitError) as caught:
        jf.fit(DECAY, X, Y, [1, 1, 1], max_steps=1)
    assert pickle.loads(pickle.dumps(caught.value)).result.params == caught.value.result.params


def spoil(values, index, value):
    return np.where(np.arange(len(values)) == index, value, values)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": spoil(Y, 3, np.nan)}, ValueError, r"y has NaN.*index 3.*omit"),
        ({"x": spoil(X, 5, np.inf), "nan_policy": "omit"}, ValueError, r"x has infinite.*index 5"),
        ({"y": Y[:, None]}, ValueError, r"shape \(40,\).*\(40, 1\)"),
        ({"y": Y[:-1]}, ValueError, "shape"),
        ({"y": [Y, Y]}, ValueError, "fit_batch"),
        ({"x": X[:2], "y": Y[:2]}, ValueError, "2 usable points, fewer than the 3"),
        ({"x": [], "y": []}, ValueError, "0 usable points"),
        ({"y": Y + 1j}, TypeError, "y is complex, but the model is real"),
        ({"y": ["a"] * 40}, TypeError, "y must hold real"),
        ({"x": np.arange(40).astype("datetime64[s]")}, TypeError, "timedelta64"),
        ({"x": np.arange(40) + 2**62}, ValueError, "x varies too little"),
        ({"x": (X, X)}, TypeError, "named variables"),
        ({"sigma": spoil(SIGMA, 2, -1)}, ValueError, r"sigma has negative.*index 2"),
        ({"sigma": SIGMA[:, None]}, ValueError, "sigma has shape"),
        ({"sigma": 1, "weights": 1}, ValueError, "not both"),
        ({"weights": -1}, ValueError, "weights has negative"),
        ({"p0": [1, 1]}, ValueError, "p0 has 2 entries"),
        ({"p0": {"kk": 1}}, ValueError, "Did you mean 'k'"),
        ({"p0": {"k": np.nan}}, ValueError, "p0 for k is nan"),
        ({"p0": {"k": [1, 2]}}, ValueError, "must be a scalar"),
        ({"p0": {"k": -1}, "bounds": {"k": (0, 1)}}, ValueError, "outside its bounds"),
        ({"bounds": {"k": (1, 0)}}, ValueError, "lower ≤ upper"),
        ({"bounds": {"k": 0}}, TypeError, r"\(lower, upper\)"),
        ({"bounds": (0, 1)}, TypeError, "mapping by name"),
        ({"fixed": dict.fromkeys("akc", 1)}, ValueError, "no free parameters"),
        ({"nan_policy": "drop"}, ValueError, "nan_policy"),
        ({"loss": "l3"}, ValueError, "loss"),
        ({"model": "a*t + b"}, ValueError, "no variable"),
        ({"model": "exp(-t)"}, ValueError, "no variable"),
        ({"model": lambda x, p: p[0] * x}, TypeError, r"f\(x, \*p\)"),
        ({"model": 3}, TypeError, "model must be"),
        ({"model": lambda x, a: None}, TypeError, "returned None"),
        ({"model": "a*log(x - 1)"}, ValueError, r"not finite at p0, at data index 0 \(x = 0"),
    ],
)
def test_bad_input_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        jf.fit(**{"model": DECAY, "x": X, "y": Y, **change})
