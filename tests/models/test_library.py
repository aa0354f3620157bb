import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxfit as jf
from jaxfit import models

X = np.linspace(0, 6, 40)
# Each curve from its textbook formula, with its parameters in order.
CURVES = {
    "constant": ({"offset": 2}, 2),
    "polynomial": ({"c0": 2, "c1": 3}, 2 + 3 * X),
    "exponential": ({"amplitude": 2, "rate": 0.7}, 2 * np.exp(-0.7 * X)),
    "stretched_exponential": (
        {"amplitude": 2, "tau": 3, "beta": 0.6},
        2 * np.exp(-((X / 3) ** 0.6)),
    ),
    "power_law": ({"amplitude": 2, "exponent": 0.4}, 2 * X**0.4),
    "gaussian": ({"amplitude": 2, "centre": 3, "sigma": 0.5}, 2 * np.exp(-2 * (X - 3) ** 2)),
    "lorentzian": ({"amplitude": 2, "centre": 3, "hwhm": 0.5}, 0.5 / (0.25 + (X - 3) ** 2)),
    "pseudo_voigt": (
        {"amplitude": 2, "centre": 3, "fwhm": 2, "fraction": 0.3},
        0.6 / (1 + (X - 3) ** 2) + 1.4 * 0.5 ** ((X - 3) ** 2),
    ),
    "gaussian_2d": (
        {"amplitude": 2, "centre_x": 3, "sigma_x": 0.5, "centre_y": 1, "sigma_y": 2},
        2 * np.exp(-2 * (X - 3) ** 2 - (np.cos(3 * X) - 1) ** 2 / 8),
    ),
    "sine": ({"amplitude": 2, "frequency": 0.5, "phase": 1}, 2 * np.sin(np.pi * X + 1)),
    "damped_sine": (
        {"amplitude": 2, "frequency": 0.5, "phase": 1, "rate": 0.2},
        2 * np.sin(np.pi * X + 1) * np.exp(-0.2 * X),
    ),
    "logistic": ({"amplitude": 2, "rate": 4, "centre": 3}, 2 / (1 + np.exp(12 - 4 * X))),
    "hill": ({"amplitude": 2, "n": 0.7, "k": 3}, 2 * X**0.7 / (3**0.7 + X**0.7)),
    "michaelis_menten": ({"vmax": 2, "km": 3}, 2 * X / (3 + X)),
    "voigt": (
        {"area": 2, "centre": 3, "sigma": 0.4, "gamma": 0.3},
        2 * special.voigt_profile(X - 3, 0.4, 0.3),
    ),
    "pearson7": (
        {"amplitude": 2, "centre": 3, "fwhm": 2, "exponent": 2},
        2 / (1 + (2**0.5 - 1) * (X - 3) ** 2) ** 2,
    ),
    "skewed_gaussian": (
        {"area": 2, "centre": 3.5, "sigma": 0.9, "skew": -3},
        2 * stats.skewnorm.pdf(X, -3, 3.5, 0.9),
    ),
    "skewed_voigt": (
        {"area": 2, "centre": 2.5, "sigma": 0.6, "gamma": 0.3, "skew": 2},
        4 * special.voigt_profile(X - 2.5, 0.6, 0.3) * stats.norm.cdf(2 * X, 5, 0.6),
    ),
    "exponential_gaussian": (
        {"area": 2, "centre": 2, "sigma": 0.3, "tau": 0.9},
        2 * stats.exponnorm.pdf(X, 3, 2, 0.3),
    ),
    "doniach": (
        {"amplitude": 2, "centre": 3, "hwhm": 0.5, "asymmetry": 0.2},
        2 * (np.exp(0.1j * np.pi) * (1 - 2j * (X - 3)) ** -0.8).real / np.cos(np.pi / 18) ** 1.8,
    ),
    "fano": (
        {"amplitude": 2, "centre": 3, "width": 1, "q": -1.5},
        2 * (2 * X - 7.5) ** 2 / (1 + (2 * X - 6) ** 2),
    ),
    "step": ({"amplitude": 2, "centre": 3, "width": 0.5}, 1 + special.erf(2 * X - 6)),
    "gompertz": ({"amplitude": 2, "rate": 2, "centre": 2}, 2 * stats.gumbel_r.cdf(X, 2, 0.5)),
    "weibull": (
        {"amplitude": 2, "scale": 2, "shape": 1.7},
        2 * stats.weibull_min.cdf(X, 1.7, 0, 2),
    ),
    "dose_response": (
        {"bottom": 1, "top": 3, "ec50": 2, "hill": -1.5},
        1 + 2 / (1 + (X / 2) ** 1.5),
    ),
}


def coordinates(name, x):
    return (x, np.cos(3 * x)) if name == "gaussian_2d" else x


def background(x, level, *, tilt):
    return level + tilt * x


@pytest.mark.parametrize("name", models.LIBRARY)
@pytest.mark.x64
def test_each_curve_is_its_formula_and_is_finite_everywhere(name):
    values, expected = CURVES[name]
    model = models.LIBRARY[name](prefix="p_")
    assert model.parameters == tuple(f"p_{key}" for key in values)
    x = coordinates(name, np.append(X, [1e-60, 1e6, 1e60]))

    def curve(p):
        return model(x, *p) + np.zeros(43)

    p = np.array(list(values.values()), float)
    found, *slopes = jax.jit(lambda p: (curve(p), jax.jacfwd(curve)(p), jax.jacrev(curve)(p)))(p)
    np.testing.assert_allclose(found[:40], expected, rtol=1e-12, atol=1e-14)
    assert np.isfinite(found).all() and np.isfinite(slopes).all()


@pytest.mark.thorough
@pytest.mark.parametrize("name", models.LIBRARY)
def test_each_curve_is_recovered(name):
    values, y = CURVES[name]
    start = [1.05 * value for value in values.values()]
    result = jf.fit(models.LIBRARY[name](), coordinates(name, X), y + 0 * X, start)
    assert result.params == pytest.approx(values, rel=1e-7)


def test_a_falling_hill_curve_starts_at_its_amplitude():
    np.testing.assert_allclose(models.hill()([0, 3, 1e30], 2, -40, 3), [2, 1, 0])


def test_the_components_of_a_fit_are_its_parts():
    model = models.gaussian("a_") + models.exponential() * "1 + b*x" + background
    truth = 2 * np.exp(-2 * (X - 3) ** 2), 3 * np.exp(-2 * X) * (1 + X), 0.5 + 0.1 * X
    start = {"a_amplitude": 1, "a_centre": 3.1, "a_sigma": 0.6, "amplitude": 2, "level": 0}
    result = jf.fit(model, X, sum(truth), start | {"tilt": 0}, fixed={"rate": 2, "b": 1})
    parts = result.components(X)
    assert list(parts) == ["a_gaussian", "exponential*(1 + b*x)", "background"]
    np.testing.assert_allclose(list(parts.values()), truth, atol=1e-8)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).predict(X), sum(truth))


def test_the_components_of_a_batch_have_its_shape():
    heights, x = np.array([[1.0, 2.0, 3.0]]), coordinates("gaussian_2d", X)
    values, spot = CURVES["gaussian_2d"]
    shape = {name: value for name, value in values.items() if name != "amplitude"}
    y = heights[..., None] * spot + 5
    result = jf.fit_batch(models.gaussian_2d() + models.constant(), x, y, fixed=shape)
    parts = result.components(x)
    np.testing.assert_allclose(parts["constant"], np.full((1, 3, 40), 5.0))
    np.testing.assert_allclose(parts["gaussian_2d"], y - 5, atol=1e-9)


def test_sums_and_products_keep_their_grouping():
    line, decay = jf.Model("a + b*x"), jf.Model(lambda x, k=2.0: jnp.exp(-k * x), prefix="d_")
    model = 2 * (line + "c*x^2") * decay + 1
    expected = 2 * (1 + 2 * X + 3 * X**2) * np.exp(-2 * X) + 1
    np.testing.assert_allclose(model(X, 1, 2, c=3), expected)
    assert model.defaults == {"d_k": 2.0}
    assert not (line * decay).components and not line.components
    written = (line + "c") * models.sine() + models.polynomial(2)
    values = np.arange(1.0, 10)
    np.testing.assert_allclose(jf.Model(str(written))(X, *values), written(X, *values))


def test_parts_are_named_apart():
    peaks = sum(jf.Model(lambda x, a: a * x, prefix=f"p{i}_") for i in range(2))
    assert list(peaks.components) == ["p0_<lambda>", "p1_<lambda>"]
    model = jf.Model(peaks, name="peaks") + (lambda x, b: b) + (lambda x, c: c)
    assert list(model.components) == ["peaks", "<lambda>", "<lambda> (2)"]
    assert jf.Model(model, prefix="q_").parameters == ("q_p0_a", "q_p1_a", "q_b", "q_c")


def test_a_function_in_a_sum_is_read_afresh():
    scale = np.ones(1)
    model = models.constant() + (lambda x, a: a * scale[0] * x)
    for scale[0] in 1.0, 4.0:
        assert jf.fit(model, X, 8 * X + 1).params["a"] == pytest.approx(8 / scale[0])


def test_a_common_variable_is_no_clash():
    model = jf.Model("a*t") + "b*t^2"
    assert model.names(("t",), None) == ("a", "b")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.gaussian() + models.lorentzian(), "amplitude, centre: give each a prefix"),
        (lambda: jf.Model(background) * background, "level, tilt: give each a prefix"),
        (lambda: models.constant() + models.constant(), "offset: give each a prefix"),
        (lambda: jf.fit(jf.Model("a*t") + "a*t^2", {"t": X}, X), "has a: give each a prefix"),
        (lambda: jf.fit(models.gaussian_2d(), X, X), "takes x and y"),
        (lambda: jf.fit(models.sine() + "a*t", {"t": X}, X), "sine takes x"),
        (lambda: models.gaussian("1"), "prefix must be"),
        (lambda: models.gaussian("a+"), "prefix must be"),
        (lambda: models.polynomial(-1), "degree must be"),
        (lambda: models.polynomial(10**9), "degree must be"),
        (lambda: models.sine() + (lambda x, *p: x), "cannot be combined"),
        (lambda: models.sine() + None, "not NoneType"),
        (lambda: models.sine()(X, 1, 2, 3, phase=3), "one value for each"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_pseudo_voigt_stays_a_mixture_unless_told_otherwise():
    model = models.pseudo_voigt("p_") + models.constant()
    y, start = model(X, 2, 3, 2, 1.3, 0), [2, 3, 2, 0.5, 0]
    assert jf.fit(model, X, y, start).params["p_fraction"] == 1
    free = jf.fit(model, X, y, start, bounds={"p_fraction": None})
    assert free.params["p_fraction"] == pytest.approx(1.3)
    assert jf.fit(model, X, y, start, fixed={"p_fraction": 1.3}).rss < 1e-20
    assert jf.curve_fit(model, X, y, start)[0][3] == pytest.approx(1.3)


@pytest.mark.parametrize(
    "model",
    [
        *(getattr(models, name)("p_") for name in ("hill", "logistic", "gompertz", "weibull")),
        models.stretched_exponential() + models.constant(),
        models.dose_response("p_"),
        models.dose_response(asymmetric=True),
    ],
)
def test_a_report_shows_the_curve_without_its_guards(model, tmp_path):
    values = dict(zip(model.parameters, [2, 1.3, 2.4, 0.8, 1.7], strict=False))
    y = np.asarray(model(X[1:], **values))
    free = model.parameters[0]
    result = jf.fit(model, X[1:], y, fixed={n: v for n, v in values.items() if n != free})
    result.save(tmp_path / "fit")
    shown = str(jf.load(tmp_path / "fit")).splitlines()[0].removeprefix("Model: ")
    assert not {"where", "expit", "minimum"} & {*re.findall(r"\w+", shown)}
    np.testing.assert_allclose(jf.Model(shown)(X[1:], **values), y, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", [models.dose_response("p_"), models.hill() + "c"])
@pytest.mark.parametrize("logs", [np.linspace(-9, -5, 9), np.linspace(-2, 2, 9)])
def test_logarithms_of_doses_are_refused(model, logs):
    y = 1 + 100 / (1 + 10 ** (logs.mean() - logs))
    with pytest.raises(ValueError, match="logarithms"):
        jf.fit(model, logs, y)
    with pytest.raises(ValueError, match="logarithms"):
        jf.fit_batch(model, {"x": logs}, [y, y])


def test_a_negative_dose_that_is_left_out_or_in_one_row_spoils_no_other_fit():
    y, spoilt = 100 * X / (2 + X), np.r_[-1, X[1:]]
    result = jf.fit(models.hill(), spoilt, y, [90, 1, 1], weights=spoilt > 0)
    assert result.params["k"] == pytest.approx(2)
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch(models.hill(), [spoilt, X], [y, y], [90, 1, 1], search=False)
    assert batch.success.tolist() == [False, True]
