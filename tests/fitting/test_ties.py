"""Tied fits against the same model with the tie written out."""

import pickle

import numpy as np
import pytest
from scipy import optimize, stats

import jaxfit as jf

X = np.linspace(0, 10, 120)
DOUBLET = jf.models.gaussian("a_") + jf.models.gaussian("b_") + jf.models.constant()
TIES = {"b_centre": "a_centre + 1.18", "b_amplitude": "a_amplitude/2", "b_sigma": "a_sigma"}
FREE = "a_amplitude", "a_centre", "a_sigma", "offset"
START = dict(zip(FREE, (3, 4.1, 0.5, 0.1), strict=True))


def written_out(x, a_amplitude, a_centre, a_sigma, offset):
    first, second = (np.exp(-0.5 * ((x - a_centre - d) / a_sigma) ** 2) for d in (0, 1.18))
    return a_amplitude * (first + second / 2) + offset


def spectra(*shape, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.1, (*shape, X.size))
    return written_out(X, 4, 4, 0.4, 0.5) + noise


@pytest.mark.parametrize("start", [START, None])
def test_estimates_and_errors_are_scipys(start):
    result = jf.fit(DOUBLET, X, y := spectra(), start, tied=TIES)
    values, covariance = optimize.curve_fit(written_out, X, y, [*START.values()], xtol=1e-14)
    slopes = np.zeros((7, 4))
    slopes[[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 0, 1, 2, 3]] = 1, 1, 1, 0.5, 1, 1, 1
    assert result.names == DOUBLET.parameters and result.dof == X.size - 4
    assert [*result.params.values()] == pytest.approx(slopes @ values + 1.18 * np.eye(7)[4])
    np.testing.assert_allclose(result.covariance, slopes @ covariance @ slopes.T, 1e-3, 1e-9)
    assert result.aic == pytest.approx(jf.fit(written_out, X, y, START).aic)
    np.testing.assert_allclose(sum(result.components(X).values()), written_out(X, *values), 1e-6)
    assert "= a_centre + 1.18" in str(result) and result.tied == TIES
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).band(X), result.band(X))


@pytest.mark.parametrize("method", ["wald", "profile", "bootstrap"])
def test_intervals_of_a_batch_with_no_start(method):
    tied = jf.fit_batch(DOUBLET, X, y := spectra(3), tied=TIES).confidence_intervals(0.9, method)
    plain = jf.fit_batch(written_out, X, y, START).confidence_intervals(0.9, method)
    for name in FREE:
        np.testing.assert_allclose(tied[name], plain[name], 1e-4)
    np.testing.assert_allclose(tied["b_centre"], np.add(plain["a_centre"], 1.18), 1e-4)
    np.testing.assert_allclose(tied["b_amplitude"], np.divide(plain["a_amplitude"], 2), 1e-4)


def test_the_profile_of_a_tie_of_two_parameters():
    shapes = np.array([np.sin(X), np.cos(X), X / 5])
    y = [0.2, 0.3, 0.5] @ shapes + np.random.default_rng(1).normal(0, 0.1, X.size)
    result = jf.fit("a*sin(x) + b*cos(x) + c*x/5", X, y, tied={"c": "1 - a - b"})
    # The model is linear, so this is Student's interval of the other way to write it.
    other = jf.fit("(1 - b - c)*sin(x) + b*cos(x) + c*x/5", X, y)
    width = stats.t.ppf(0.975, X.size - 2) * other.stderr["c"]
    expected = other.params["c"] + np.array([-width, width])
    assert result.confidence_intervals(method="profile")["c"] == pytest.approx(expected, 1e-5)


def test_a_bound_on_a_new_name_is_an_inequality():
    options = {"tied": {"b": "a + gap"}, "bounds": {"gap": (0, None)}}
    assert jf.fit("a + b*x", X, 1 + 3 * X, **options).params["gap"] == pytest.approx(2)
    held = jf.fit("a + b*x", X, y := 3 + X, **options)
    assert held.at_bound["gap"] and held.params["a"] == held.params["b"]
    assert held.params["a"] == pytest.approx(y @ (1 + X) / np.sum((1 + X) ** 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tied": {"a": "b", "b": "a"}}, "circular"),
        ({"tied": {"a": "b*x"}}, "is a variable"),
        ({"tied": {"a": "2*b"}, "fixed": {"a": 1}}, "neither fixed nor bounded"),
        ({"tied": {"a": "2*b"}, "bounds": {"a": (0, 1)}}, "neither fixed nor bounded"),
        ({"tied": {"c": "b"}}, "tied names 'c'"),
        ({"tied": {"a": 2}}, "belongs in fixed"),
    ],
)
def test_bad_ties_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.fit("a + b*x", X, X, **options)


def test_a_slip_in_a_tie_does_not_become_a_parameter():
    with pytest.raises(ValueError, match="Did you mean 'a_centre'"):
        jf.fit(DOUBLET, X, spectra(), tied={"b_centre": "a_center + 1.18"})
