"""Each experiment runs once, and its JSON must bear out the textbook."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from experiments import runner


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.thorough)])
def found(request, tmp_path):
    """The figures of merit of the experiment that the test is named after."""
    name = request.function.__name__.removeprefix("test_")
    fewer = {"datasets": 200} if name == "aic_and_bic" else {}
    finding = runner.perform(name, tmp_path, request.param, **fewer)
    with Image.open(tmp_path / f"{name}.png") as image:
        assert len(image.getcolors()) > 20
    numbers = json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8"))
    assert numbers["finding"] == finding and "nan" not in finding.split()
    return numbers


def test_every_experiment_has_a_test():
    assert all(f"test_{name}" in globals() for name in runner.NAMES)


def test_regression_to_the_mean(found):
    assert_allclose(found["fixed_point"], 0.8567 / (1 - 0.516), atol=0.01)
    assert_allclose(found["with noise"], 0.06 / np.sqrt(1 - 0.516**2), 0.06)
    assert_allclose(found["without noise"][8], found["without noise"][0] * 0.516**8)


def test_choice_of_norm(found):
    assert_allclose(found["outlier"]["ℓ∞"]["line"], [0.271429, 0.95], atol=1e-6)
    assert_allclose(found["outlier"]["ℓ2"]["line"], [0.209091, 0.38], atol=1e-6)
    assert_allclose(found["clean"]["ℓ2"]["line"], [0.26, -0.18])
    y = np.array([0.2, 0.5, 0.3, 3.5, 1.0, 1.5, 1.8, 2.0, 2.3, 2.2])
    least = abs(0.26 * np.arange(1, 11) - 0.06 - y).sum()
    assert_allclose(found["outlier"]["ℓ1"]["norm"], least)
    for fit in *found["clean"].values(), *found["outlier"].values():
        assert_allclose(fit["search"], fit["norm"], 1e-6)
    shifts = found["shifts"]
    assert shifts["ℓ∞"] > 2 * shifts["ℓ2"] > 4 * shifts["ℓ1"]


def test_steepest_descent(found):
    ellipses, circles = found["x² + 3y²"], found["x² + y²"]
    x, y = np.transpose(ellipses["path"][:-1])
    assert_allclose(ellipses["step_sizes"], (x**2 + 9 * y**2) / (2 * x**2 + 54 * y**2))
    assert len(x) > 20 and np.abs(ellipses["cosines"]).max() < 1e-10
    assert circles["steps"] == 1
    assert_allclose(circles["step_sizes"], [0.5])


@pytest.mark.thorough
def test_two_wells(found):
    shallow, deep = [0.999, 3, 3], [0.400, -3, -3]
    expected = {
        f"{method} descent, {source}": [shallow, deep, deep]
        for method in ("steepest", "alternating")
        for source in ("formula", "samples")
    }
    for name in "differential evolution", "particle swarm", "simulated annealing":
        expected[name] = [deep]
    for name, wells in expected.items():
        for end, (value, *place) in zip(found[name], wells, strict=True):
            assert end["success"], name
            assert_allclose(end["value"], value, atol=5e-4, err_msg=name)
            assert_allclose(end["x"], place, atol=0.02, err_msg=name)


def test_ring_of_minima(found):
    free, held, starts = found["ring"], found["ring and penalty"], np.array(found["starts"])
    assert all(free["success"] + held["success"])
    assert_allclose(np.hypot(*np.transpose(free["ends"])), 1, 1e-6)
    # By symmetry, nothing turns a path from the ray on which it starts.
    assert_allclose(free["ends"], starts / np.hypot(*starts.T)[:, None], atol=1e-3)
    # On the diagonal, the slope is 4r(r² − 1) + 0.2(r − 1.5√2).
    radius = np.roots([4, 0, -3.8, -0.3 * np.sqrt(2)]).real.max()
    assert_allclose(held["ends"], radius / np.sqrt(2), 1e-6)


def test_sparse_systems(found):
    wide2, wide1, *rest = found["non_zeros"].values()
    assert wide2 == 100 and wide1 <= 20
    assert rest[0] == 100 > rest[1] > rest[2] > 0 and rest[3] == 1200 > rest[4] > rest[5] > 0
    assert_allclose([found["ℓ0"], found["ℓ1"]], [found["planted"]] * 2, atol=1e-10)


def test_six_regressions(found):
    errors, sizes = found["median_error"].values(), found["largest_coefficient"]
    assert len(errors) == 6 and max(errors) < min(0.04, 4 * min(errors))
    assert found["median_error"]["elastic net"] > 1.5 * sorted(errors)[-2]
    assert "the worst, elastic net" in found["finding"]
    assert sizes["pivoted QR"] > 100 * sizes["pseudo-inverse"] > 300 * sizes["lasso"]
    assert np.argmin(found["median_error_by_terms"]) == 2 and not any(found["failed"].values())


def test_pareto_front(found):
    assert found["front"] == [1, 2, 3]
    # Least squares with k terms on n points leaves an RMS error of about σ·√(k/n).
    rms = np.sqrt(np.mean(np.linspace(0, 8, 200)[:100] ** 4))
    expected = 0.1 * np.sqrt(np.arange(3, 31) / 100) / rms
    assert_allclose(found["interpolation"][2:], expected, 0.25)
    assert found["extrapolation"][2] < 0.01 and found["extrapolation"][29] > 1e10
    assert max(found["random_split"][2:20]) < 0.05


def test_cross_validation(found):
    assert len(found["models"]) == 18 and found["chosen"].startswith("lasso")
    for name, model in found["models"].items():
        if name.startswith("lasso"):
            assert 2 in model["powers"] and len(model["powers"]) <= 2
            assert model["after"] < min(model["before"], 0.01)
        else:
            assert set(model["powers"]) - {2} and model["before"] > 1e6
    assert 0.1 < found["test_error"] < 0.3
    draws, folds = (
        [found["models"][f"pseudo-inverse, {k} {way}"]["inside"] for k in (2, 10, 100)]
        for way in ("fresh draws", "folds of one draw")
    )
    assert draws[0] > draws[1] > draws[2] and min(folds) > 4 * draws[2]


def test_kl_divergence(found):
    exact, binned = found["from_densities"], found["from_samples_by_floor"]
    assert_allclose(exact["shifted"], 1.0625 + np.log(0.8), 1e-6)
    assert exact["shifted"] < exact["two humps"] < 10
    assert_allclose(binned["shifted"]["1.0"], exact["shifted"], 0.1)
    assert exact["uniform"] == binned["uniform"]["0.0"] == "inf"
    # The floor sets the answer: 27% of the truth lies in bins that the model never reaches.
    assert_allclose(binned["uniform"]["0.01"] - binned["uniform"]["1.0"], 0.274 * np.log(100), 0.06)


@pytest.mark.thorough
def test_aic_and_bic(found):
    assert found["parameters"] == [3, 4, 5]
    first, picks = found["first_series"], found["picks"]
    assert_allclose(np.subtract(first["BIC"], first["AIC"]), (np.log(100) - 2) * np.r_[3, 4, 5])
    # A needless term wins if χ²₁ exceeds its price: 2 in 16% of series, and ln 100 in 3%.
    assert_allclose([picks["AIC"][2], picks["BIC"][2]], [0.157, 0.032], atol=0.07)
    assert picks["BIC"][1] > picks["AIC"][1] > 0.75
    assert_allclose(found["MA(2)"]["ma"], [0.8, 0.5], atol=0.3)
    level, drifting = (
        np.ptp(found[name]["interval"], axis=0) for name in ("MA(2)", "ARIMA(1, 1, 1)")
    )
    assert_allclose(level[2:], level[2])
    assert (np.diff(drifting) > 0).all()


def test_basis_functions(found):
    assert len(found["overlap"]) == 4 and max(found["overlap"].values()) < 1e-8
    assert_allclose(list(found["noise_precision"].values()), 1 / 0.2**2, 0.35)
    assert found["lms_distance"]["last"] < 0.02 * found["lms_distance"]["first"]
    zeros = found["zeros"]
    assert zeros["0.5"] >= zeros["1"] > 0 == zeros["2"] == zeros["4"]


def test_bias_and_variance(found):
    bias2, variance = np.array(found["bias2"]), np.array(found["variance"])
    assert (np.diff(variance) < 0).all() and bias2[-1] > 10 * bias2[0]
    assert abs(found["best_log_lam"] - 0.5) <= 0.5
    assert_allclose(found["test_error"], bias2 + variance + 0.3**2, atol=0.015)


def test_growing_regressors(found):
    assert np.round(found["rms"], 3).tolist() == [0.135, 0.076, 0.025, 0.005]


def test_system_identification(found):
    assert len(found["training"]) == 51 and (np.diff(found["training"]) <= 0).all()
    assert 10 <= found["best_order"] == np.argmin(found["validation"]) <= 15
    assert found["validation"][50] > 1.3 * min(found["validation"])


def test_recursive_least_squares(found):
    assert found["difference"] < 1e-12
    assert found["tracking_error"]["0.9"] < found["tracking_error"]["1.0"] / 3


def test_tradeoff_curve(found):
    assert_allclose(found["effort_at_zero_error"], 3.0075e-3, 1e-5)
    mu, gain = np.array(found["mu"]), np.sum((np.arange(10) + 0.5) ** 2)
    assert_allclose(found["miss"], (mu / (gain + mu)) ** 2)
    assert_allclose(found["effort"], gain / (gain + mu) ** 2)


def test_gauss_newton_ranging(found):
    positions = list(found["position"].values())
    assert_allclose(positions, [positions[0]] * 4, atol=1e-6)
    *squares, descent = found["steps"].values()
    assert found["error"] < 1 and 3 <= min(squares) <= max(squares) <= 7 < descent / 2


def test_function_approximation(found):
    monomials, units, neighbours = found["rms_error"].values()
    assert found["success"] and found["steps"] > 10
    assert units < 0.1 < min(monomials, neighbours) and max(monomials, neighbours) < 0.35


def test_maximum_likelihood(found):
    assert_allclose(found["constant"]["parameters"][:2], found["least squares"], 1e-8)
    assert_allclose(found["varying"]["parameters"], [1, 2, np.log(0.2), 2], atol=0.4)
    assert found["varying"]["log_likelihood"] > found["constant"]["log_likelihood"] + 30
    # No rule beats Φ(1.3) = 90% on two unit clouds that are 2.6 apart.
    assert_allclose(found["2 classes"]["accuracy"], 0.903, atol=0.05)
    assert 0.75 < found["3 classes"]["accuracy"] < found["2 classes"]["accuracy"]
