import numpy as np
import pytest
from agreement import assert_agrees
from scipy import optimize

import jaxfit as jf

X, MODEL = np.linspace(0, 2, 20), "a*exp(-k*x) + c"
Y = np.random.default_rng(0).normal(3 * np.exp(-0.8 * X) + 1, 0.05)


def stacked(level):
    def residuals(p):
        return np.r_[(p[0] * np.exp(-p[1] * X) + p[2] - Y) / level, (p[1] - 0.9) / 0.05]

    peer = optimize.least_squares(residuals, [3, 1, 1], ftol=1e-14)
    return peer, np.sqrt(np.linalg.inv(peer.jac.T @ peer.jac).diagonal())


def test_a_prior_is_one_more_point(each_mode):
    result, (peer, errors) = (
        jf.fit(MODEL, X, Y, sigma=0.05, priors={"k": (0.9, 0.05)}),
        stacked(0.05),
    )
    assert_agrees(result, peer.x, errors)
    assert (result.rss, result.dof) == pytest.approx((2 * peer.cost, 18))


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_an_estimated_noise_level_does_not_rescale_the_prior(unit):
    result = jf.fit(f"{unit}*({MODEL})", X, unit * Y, priors={"k": (0.9, 0.05)})
    peer, errors = stacked(np.sqrt(np.sum((result.residuals / unit) ** 2) / 17))
    assert_agrees(result, peer.x, errors)


def test_a_prior_fixes_what_the_data_cannot():
    result = jf.fit("a*b*x", X, 2 * X, sigma=1e-6, priors={"b": (4, 0.2)})
    assert_agrees(result, [0.5, 4], [0.025, 0.2])


def test_a_tied_parameter_may_have_one():
    result = jf.fit(MODEL, X, Y, sigma=0.05, tied={"k": "1/tau"}, priors={"k": (0.9, 0.05)})
    peer, errors = stacked(0.05)
    assert_agrees(result, peer.x, errors, "akc")


def test_each_fit_of_a_batch_has_its_own():
    with pytest.warns(jf.FitWarning, match="1 of 3"):
        batch = jf.fit_batch(MODEL, X, [Y] * 3, priors={"k": ([0.7, 0.9, 1], [0.05, 0.05, -1])})
    assert batch[1].params == pytest.approx(
        jf.fit(MODEL, X, Y, priors={"k": (0.9, 0.05)}).params, 1e-5
    )
    assert batch.success.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"priors": {"q": (1, 1)}}, "priors names 'q'"),
        ({"priors": {"k": (1, 0)}}, "positive error"),
        ({"priors": {"k": 1}}, "value, standard error"),
        ({"priors": {"k": (1, 1)}, "fixed": {"k": 1}}, "k is fixed"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.fit(MODEL, X, Y, **options)


def test_a_batch_may_mix_shared_priors_with_its_own():
    batch = jf.fit_batch(MODEL, X, [Y] * 2, priors={"k": ([0.7, 0.9], 0.05), "c": (1, 0.1)})
    alone = jf.fit(MODEL, X, Y, priors={"k": (0.9, 0.05), "c": (1, 0.1)})
    assert batch[1].params == pytest.approx(alone.params, 1e-5)
