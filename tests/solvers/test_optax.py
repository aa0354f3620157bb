import numpy as np
import optax
import pytest
from linear_cases import problem

import jaxfit as jf


def test_a_bare_optimiser_is_a_solver():
    solution = jf.minimize(lambda p: (p["x"] - 2) ** 2, {"x": 0.0}, solver=optax.adam(0.1))
    assert solution.success and np.isclose(solution.x["x"], 2)


def test_lookahead_follows_its_recipe():
    optimiser = optax.chain(optax.identity(), optax.lookahead(optax.sgd(0.25), 2, 0.5))
    solution = jf.minimize(lambda x: x**2, 1.0, solver=optimiser, history=True)
    # Each step halves x, and every second one then goes halfway back to the slow weight.
    np.testing.assert_allclose(solution.history.x[:5], [1, 0.5, 0.625, 0.3125, 0.390625])
    assert solution.success


@pytest.mark.parametrize(
    "optimiser",
    [optax.polyak_sgd(), optax.lookahead(optax.sgd(0.05), 3, 0.5)],
)
def test_lms_solves_a_consistent_system(optimiser):
    A, coef = problem(size=2)[0], np.array([1.0, -2.0])
    fit = jf.linear.lms(A, A @ coef, optimiser=optimiser, epochs=100)
    np.testing.assert_allclose(fit.coef, coef, 1e-6)


def test_lms_refuses_a_line_search():
    with pytest.raises(ValueError, match="one sample at a time"):
        jf.linear.lms(*problem()[:2], optimiser=optax.lbfgs())
