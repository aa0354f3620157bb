"""A noise model of a user's own, and the rule that only `noise/` tells one from another."""

import ast
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxfit as jf
from jaxfit.fitting.noise import LOSSES

X = np.linspace(0, 4, 40)
MODEL = "exp(a + b*x)"


class Tweedie(jf.noise.Noise):
    def __init__(self, power):
        self.power = power

    def variance(self, mean):
        return mean**self.power

    def deviance(self, y, mean):
        one, two = 1 - self.power, 2 - self.power
        return 2 * (jnp.power(y, two) / (one * two) - y * mean**one / one + mean**two / two)


def readings(*shape):
    return np.random.default_rng(0).gamma(50, np.exp(2 - X) / 50, (*shape, X.size))


def test_agrees_with_statsmodels_and_follows_a_changed_attribute():
    noise, y = Tweedie(1.5), readings()
    for noise.power in 1.5, 2.5:
        result = jf.fit(MODEL, X, y, noise=noise)
        family = sm.families.Tweedie(var_power=noise.power)
        peer = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-13, scale="dev")
        assert [*result.params.values()] == pytest.approx(peer.params)
        assert [*result.stderr.values()] == pytest.approx(peer.bse, 1e-5)


@pytest.mark.parametrize("method", ["wald", "profile", "bootstrap"])
def test_intervals_of_a_batch_cover(method):
    result = jf.fit_batch(MODEL, X, readings(400), [2, -1], noise=Tweedie(1.99))
    low, high = result.confidence_intervals(method=method, count=200)["b"]
    assert np.mean((low <= -1) & (high >= -1)) >= 0.92


def test_no_other_file_of_fitting_names_a_loss():
    named = {"Binomial", "Gaussian", "LeastAbsolute", "Minimax", "Poisson", "Robust"}
    for path in Path(jf.fitting.__file__).parent.rglob("*.py"):
        for node in () if path.parent.name == "noise" else ast.walk(ast.parse(path.read_bytes())):
            assert getattr(node, "id", None) not in named, path
            if isinstance(node, ast.Compare) and path.name != "compat.py":  # SciPy's own names
                assert not {getattr(n, "value", None) for n in ast.walk(node)} & set(LOSSES), path
