"""Each model of the library is found with no start, in any units, with conventional signs."""

import numpy as np
import pytest

import jaxfit as jf
from jaxfit import models

X = np.linspace(0, 10, 201)
DOSES = np.repeat([0, *np.geomspace(0.003, 300, 11)], 3)
GRID = tuple(a.ravel() for a in np.meshgrid(np.linspace(0, 10, 17), np.linspace(0, 10, 17)))
PEAK, FLAT = {"centre": 4.2, "sigma": 0.4}, models.constant()
CASES = {
    "gaussian": (models.gaussian(by="area"), {"area": -2, **PEAK}),
    "lorentzian": (models.lorentzian(by="area"), {"area": 2, "centre": 6, "hwhm": 0.3}),
    "pseudo_voigt": (
        models.pseudo_voigt(by="area"),
        {"area": 2, "centre": 6, "fwhm": 0.7, "fraction": 0.4},
    ),
    "voigt": (models.voigt(), {"area": 2, **PEAK, "gamma": 0.2}),
    "voigt by height": (models.voigt(by="height"), {"amplitude": 2, **PEAK, "gamma": 0.2}),
    "pearson7": (models.pearson7(by="area"), {"area": 2, "centre": 6, "fwhm": 1, "exponent": 2}),
    "skewed_gaussian": (models.skewed_gaussian(), {"area": 2, "centre": 6, "sigma": 1, "skew": -4}),
    "skewed_voigt": (models.skewed_voigt(), {"area": 2, **PEAK, "gamma": 0.2, "skew": 2}),
    "tailing": (models.exponential_gaussian(), {"area": 3, **PEAK, "tau": 0.9}),
    "fronting": (models.exponential_gaussian(), {"area": 3, **PEAK, "tau": -0.5}),
    "doniach": (models.doniach(), {"amplitude": 2, "centre": 6, "hwhm": 0.3, "asymmetry": 0.15}),
    "mirrored": (models.doniach(), {"amplitude": 2, "centre": 3, "hwhm": 0.3, "asymmetry": -0.3}),
    "fano": (models.fano(), {"amplitude": 0.5, "centre": 6, "width": 0.5, "q": -1.7}),
    **{
        form: (models.step(form=form), {"amplitude": -2, "centre": 6.01, "width": 0.8})
        for form in ("erf", "logistic", "arctan", "linear")
    },
    "sharp": (models.step(form="sharp"), {"amplitude": 2, "centre": 6.025}),
    "gompertz": (models.gompertz(), {"amplitude": 2, "rate": 1.3, "centre": 4}),
    "weibull": (models.weibull(), {"amplitude": 2, "scale": 4, "shape": 2.5}),
    "rising": (models.dose_response(), {"bottom": 1, "top": 3, "ec50": 0.3, "hill": 0.8}),
    "falling": (models.dose_response(), {"bottom": 1, "top": 3, "ec50": 2, "hill": -1.4}),
    "asymmetric": (
        models.dose_response(asymmetric=True),
        {"bottom": 1, "top": 3, "ec50": 2, "hill": -1.4, "asymmetry": 0.4},
    ),
    "rotated": (
        models.gaussian_2d(rotated=True),
        {
            "amplitude": 2,
            "centre_x": 4,
            "centre_y": 6,
            "sigma_x": 0.8,
            "sigma_y": 1.7,
            "angle": 0.5,
        },
    ),
}
LENGTHS = "area centre sigma gamma hwhm fwhm tau width scale ec50".split()
HEIGHTS = "area amplitude bottom top offset".split()


def check(name, length=1.0, height=1.0, shift=0.0, rows=(), seed=0):
    model, truth = CASES[name]
    x = np.array(DOSES if "ec50" in truth else GRID if name == "rotated" else X)
    if "ec50" not in truth:
        model, truth = model + FLAT, truth | {"offset": 0.5}
    shift *= "centre" in truth or "centre_x" in truth
    truth = {
        key: (value + shift * (kind == "centre"))
        * length ** ((kind in LENGTHS) - (kind == "rate"))
        * height ** (kind in HEIGHTS)
        for key, value in truth.items()
        for kind in key.split("_")[:1]
    }
    x = (x + shift) * length
    x = tuple(x) if x.ndim > 1 else x
    clean = np.asarray(model(x, **truth))
    y = clean + np.random.default_rng(seed).normal(0, 0.01 * height, (*rows, clean.size))
    result = (jf.fit_batch if rows else jf.fit)(model, x, y)
    for key, value in truth.items():
        assert np.all(abs(result.params[key] - value) < 5 * result.stderr[key]), key


@pytest.mark.mode("interpret")
@pytest.mark.parametrize("name", ["voigt", "fronting", "falling"])
def test_a_few(name):
    check(name, 1e-7, 1e5, 300)


@pytest.mark.thorough
@pytest.mark.mode("interpret")
@pytest.mark.parametrize("name", CASES)
def test_all_in_any_units(name):
    for seed, units in enumerate([(1, 1, 0), (1e-9, 1e6, 500), (1e7, 1e-12, -30)]):
        check(name, *units, seed=seed)


@pytest.mark.thorough
@pytest.mark.mode("interpret")
@pytest.mark.parametrize("name", CASES)
def test_all_in_a_batch(name):
    check(name, 1e-3, 1e3, 20, rows=(24,))
