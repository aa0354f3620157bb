"""The classic test problems: no false success from far starts, and no false failure."""

import jax
import numpy as np
import pytest
from classic_problems import PROBLEMS
from scipy import optimize

import jaxfit as jf

# From 10 or 100 times the usual start, these may descend towards infinity.
MAY_FAIL = {"bard", "beale", "biggs", "box_3d", "gulf", "jennrich_sampson", "powell_badly_scaled"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROBLEMS)
def test_least_squares(name):
    residual, usual, least = PROBLEMS[name]
    usual, jitted = np.array(usual, float), jax.jit(lambda x: residual(x).ravel())
    end = jf.least_squares(residual, usual)
    assert end.success and 2 * end.value <= least * (1 + 1e-5) + 1e-24
    for factor in 10, 100:
        end = jf.least_squares(residual, factor * (usual if usual.any() else usual + 1))
        assert end.success or name in MAY_FAIL
        if end.success:
            peer = optimize.least_squares(jitted, np.array(end.x), gtol=1e-14, ftol=1e-14)
            assert end.value <= peer.cost * (1 + 1e-8) + 1e-24 and abs(end.x).max() < 2e6


def test_an_ill_conditioned_minimum_in_minimize():
    residual, start, least = PROBLEMS["watson_9"]
    end = jf.minimize(lambda x: (residual(x) ** 2).sum(), np.array(start, float))
    assert end.success and end.value == pytest.approx(least, rel=1e-5)
