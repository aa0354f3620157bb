import pickle

import numpy as np
import pytest
from scipy import integrate, interpolate, optimize, special, stats

import jaxfit as jf
from jaxfit import models
from jaxfit.fitting.model.expression import Expression

X = np.linspace(0, 10, 120)
NOISE = np.random.default_rng(0).normal(0, 0.01, X.size)
WIDTHS = {
    "gaussian": [-0.7],
    "lorentzian": [0.7],
    "pseudo_voigt": [0.7, 0.3],
    "voigt": [0.7, 0.2],
    "pearson7": [0.7, 1.8],
}
LOPSIDED = [
    ("skewed_gaussian", [0.7, -6]),
    ("skewed_voigt", [0.7, 0.0, 3]),
    ("exponential_gaussian", [0.1, -2]),
    ("doniach", [0.7, 0.6]),
]
PEAKS = [(n, {"by": by}, w) for n, w in WIDTHS.items() for by in ("height", "area")]
PEAKS += [(name, {}, widths) for name, widths in LOPSIDED]


def measured(curve):
    """The height and the FWHM of a peak near 3."""
    grid = np.linspace(0, 6, 601)
    near = grid[np.argmax(curve(grid))]
    top = optimize.minimize_scalar(lambda x: -curve(x), (near - 0.01, near, near + 0.01), tol=1e-9)
    left, right = (
        optimize.brentq(lambda x: curve(x) + top.fun / 2, top.x, end) for end in (-99, 99)
    )
    return {"height": -top.fun, "fwhm": right - left}


@pytest.mark.x64
@pytest.mark.thorough
@pytest.mark.parametrize(("name", "options", "widths"), PEAKS)
def test_height_area_and_fwhm_are_those_of_the_curve(name, options, widths):
    model = models.LIBRARY[name]("p_", **options)
    values = dict(zip(model.parameters, [2.0, 3.0, *map(float, widths)], strict=True))

    def curve(x):
        return np.asarray(model(x, **values))

    expected = measured(curve)
    if name != "doniach":
        expected["area"] = sum(
            integrate.quad(curve, *ends)[0] for ends in [(-np.inf, 3), (3, np.inf)]
        )
    found = values | {key: Expression(text).evaluate(values) for key, text in model.derived.items()}
    assert {key: float(found[f"p_{key}"]) for key in expected} == pytest.approx(expected, rel=1e-7)


def test_the_errors_of_a_voigts_height_and_fwhm_follow_from_the_covariance():
    def quantities(p):
        return np.array(
            [*measured(lambda x: p[0] * special.voigt_profile(x - p[1], *p[2:])).values()]
        )

    result = jf.fit(
        models.voigt("a_"), X, 2 * special.voigt_profile(X - 3, 0.4, 0.3) + NOISE, [2, 3, 0.5, 0.2]
    )
    p = np.array([*result.params.values()])
    slopes = np.array([quantities(p + h) - quantities(p - h) for h in 1e-4 * np.eye(4)]) / 2e-4
    errors = np.sqrt(np.diag(slopes.T @ result.covariance @ slopes))
    found = [result.derived("a_height"), result.derived(lambda a_fwhm: a_fwhm)]
    np.testing.assert_allclose(found, np.c_[quantities(p), errors], rtol=1e-6)
    (line,) = [
        line for line in repr(pickle.loads(pickle.dumps(result))).splitlines() if "a_fwhm" in line
    ]
    assert line.split() == ["a_fwhm", f"{found[1].value:.6g}", f"{found[1].stderr:.4g}", "derived"]


def test_tied_peaks_of_a_batch_share_a_width_and_report_their_areas():
    def both(x, a, b, sigma):
        return a * stats.norm.pdf(x, 3, sigma) + b * stats.norm.pdf(x, 6, sigma)

    model, y = (
        models.gaussian("a_") + models.gaussian("b_"),
        both(X, 2, 1, 0.5) + np.outer([1, -1], NOISE),
    )
    options = {"fixed": {"a_centre": 3, "b_centre": 6}, "tied": {"b_sigma": "a_sigma"}}
    result = jf.fit_batch(model, X, y, [1, 3, 0.4, 1, 6, 0.4], **options)
    values, covariance = optimize.curve_fit(both, X, y[1], [2, 1, 0.5])
    area = np.array(result.derived("b_area"))[:, 1]
    np.testing.assert_allclose(area, [values[1], covariance[1, 1] ** 0.5], rtol=1e-5)
    assert "b_fwhm" in repr(result)
    with pytest.raises(ValueError, match="a tie reads a_area, which the model only derives"):
        jf.fit(model, X, y[0], tied={"b_amplitude": "a_area/2"})


def test_a_product_derives_nothing_and_a_parameter_keeps_its_name():
    assert not (models.gaussian() * "1 + b*x").derived
    result = jf.fit(models.gaussian() + "height", X, np.exp(-((X - 3) ** 2)) + 5, [1, 3, 1, 4])
    assert result.derived("height").value == pytest.approx(5)


def test_a_short_decay_leaves_a_gaussian():
    found = models.exponential_gaussian()(X, 1, 3, 0.5, 1e-9)
    np.testing.assert_allclose(found, stats.norm.pdf(X, 3, 0.5), rtol=1e-7)


def test_a_rotated_spot_is_a_bivariate_normal():
    turn = np.array([[np.cos(0.5), -np.sin(0.5)], [np.sin(0.5), np.cos(0.5)]])
    expected = stats.multivariate_normal([4, 0], turn * [4, 0.25] @ turn.T).pdf(np.c_[X, np.sin(X)])
    values = {"area": 1, "centre_x": 4, "centre_y": 0, "sigma_x": 2, "sigma_y": 0.5, "angle": 0.5}
    found = models.gaussian_2d(by="area", rotated=True)((X, np.sin(X)), **values)
    np.testing.assert_allclose(found, expected)


def test_the_asymmetric_dose_response_is_half_way_at_its_ec50():
    model = models.dose_response(asymmetric=True)
    np.testing.assert_allclose(model([0, 2, 1e30], 1, 3, 2, -1.5, 0.4), [3, 2, 1])
    np.testing.assert_allclose(model(X, 1, 3, 2, 1.5, 1), models.dose_response()(X, 1, 3, 2, 1.5))


@pytest.mark.parametrize("knots", [[-1, 9], [-1, 2, 9], [-1e-3, 0.5, 1, 4, 8.5]])
def test_a_spline_is_natural_and_goes_on_as_a_line(knots):
    values = np.cos(knots)
    exact, inside = interpolate.CubicSpline(knots, values, bc_type="natural"), X.clip(max=knots[-1])
    expected = exact(inside) + exact(inside, 1) * (X - inside)
    np.testing.assert_allclose(models.spline(knots)(X, *values), expected, atol=1e-13)


@pytest.mark.thorough
def test_a_peak_on_a_spline_is_found_with_no_start():
    x, y = 500 + X * 1e-3, stats.norm.pdf(X, 4.2, 0.2) + 3 * np.cos(X / 3) + NOISE
    model = models.gaussian(by="area") + models.spline(np.linspace(500, 500.01, 7))
    for result in jf.fit(model, x, y), jf.fit_batch(model, x, [y, y]):
        assert np.all(abs(result.params["area"] - 1e-3) < 3 * result.stderr["area"])
        assert np.allclose(result.components(x)["spline"], 3 * np.cos(X / 3), atol=0.05)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.voigt(by="width"), 'by must be "height" or "area"'),
        (lambda: models.step(form="atan"), "form must be one of"),
        (lambda: models.spline([0, 2, 2]), "must rise"),
        (lambda: models.spline(5), "knots must be from 2"),
        (lambda: jf.Model("spline(x, a, 1, 2, b)")(X, 1, 2), "rising numbers"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
