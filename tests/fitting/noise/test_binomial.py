import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import jaxfit as jf
from jaxfit.noise import Binomial

X = np.linspace(-3, 3, 12)
TRIALS = np.tile([20, 35, 8], 4)
MODEL, TRUTH = "expit(a + b*x)", {"a": -0.4, "b": 1.3}
CHANCE = special.expit(-0.4 + 1.3 * X)


def counts(*shape):
    return np.random.default_rng(0).binomial(TRIALS, CHANCE, (*shape, X.size))


@pytest.mark.parametrize("start", [[0, 1], None])
def test_agrees_with_a_generalised_linear_model(start):
    result = jf.fit(MODEL, X, y := counts(), start, noise=Binomial(TRIALS))
    peer = sm.GLM(np.c_[y, TRIALS - y], sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13)
    assert [*result.params.values()] == pytest.approx(peer.params)
    np.testing.assert_allclose(result.covariance, peer.cov_params(), 1e-5)
    found = result.rss, result.log_likelihood, result.aic
    assert found == pytest.approx((peer.deviance, peer.llf, peer.aic))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).predict(X), peer.mu, 1e-6)


def test_a_profile_ends_at_the_likelihood_ratio():
    result = jf.fit(MODEL, X, y := counts(), noise=Binomial(TRIALS))
    for b in result.confidence_intervals(method="profile")["b"]:
        least = optimize.minimize_scalar(
            lambda a, b=b: -stats.binom.logpmf(y, TRIALS, special.expit(a + b * X)).sum()
        )
        assert 2 * (least.fun + result.log_likelihood) == pytest.approx(
            stats.chi2.ppf(0.95, 1), 1e-3
        )


@pytest.mark.parametrize("method", ["wald", "profile", "bootstrap"])
def test_intervals_of_a_batch_cover(method):
    result = jf.fit_batch(MODEL, X, counts(500), noise=Binomial(TRIALS))
    for name, (low, high) in result.confidence_intervals(method=method, count=200).items():
        assert 0.92 <= np.mean((low <= TRUTH[name]) & (TRUTH[name] <= high)) <= 0.98


def test_single_trials_and_a_floor_on_the_probability():
    x, rng = np.linspace(-4, 4, 600), np.random.default_rng(1)
    y = rng.binomial(1, 0.5 + 0.48 * special.expit(2 * x))
    result = jf.fit("0.5 + top*expit(k*(x - m))", x, y, noise=Binomial(1), bounds={"top": (0, 0.5)})

    def cost(p):
        return -stats.bernoulli.logpmf(y, 0.5 + p[0] * special.expit(p[1] * (x - p[2]))).sum()

    peer = optimize.minimize(cost, [0.48, 2, 0], method="Nelder-Mead", tol=1e-9)
    assert result.log_likelihood == pytest.approx(-peer.fun)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (CHANCE, {}, "not proportions"),
        (TRIALS + 1, {}, "more successes than trials"),
        (-TRIALS, {}, "negative"),
        (counts(), {"sigma": 1}, "leave out sigma"),
        (counts(), {"loss": "huber"}, "give only one"),
    ],
)
def test_bad_counts_are_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        jf.fit(MODEL, X, y, [0, 1], noise=Binomial(TRIALS), **options)


def test_a_probability_that_is_held_at_one_is_named():
    dose, dead = [1, 2, 4, 8], [5, 12, 20, 20]
    with pytest.raises(jf.FitError, match="has reached 1"):
        jf.fit("a*x/(1 + b*x)", dose, dead, [0.1, 0.1], noise=jf.noise.Binomial(20), search=False)
