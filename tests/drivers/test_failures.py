"""A failed member of a `vmap` adds nothing to a derivative if masked, and NaN if not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_cases import thorough
from numpy.testing import assert_allclose

import jaxfit as jf
from jaxfit import linear

RNG = np.random.default_rng(0)
A, T = RNG.normal(size=(12, 2)), np.linspace(0, 3, 12)
GOOD = 2 * np.exp(-T) + RNG.normal(0, 0.1, 12)
ROWS = np.stack([GOOD, GOOD * np.nan])


def minimum(s, y):
    return jf.minimize(lambda p: jnp.sum(jnp.exp(p) - s * y * p), 0.0).x


def decay(s, y):
    def residual(p):
        return p[0] * jnp.exp(-p[1] * s * T) - y

    solution = jf.least_squares(residual, np.ones(2))
    return jnp.append(solution.x, jf.uncertainty.standard_errors(residual, solution))


def likelihood(s, y):
    def nll(p):
        return jf.losses.gaussian_nll(y, p[0] * s, jnp.exp(p[1]))

    return jf.uncertainty.covariance(nll, jf.minimize(nll, np.ones(2)))


def stream(s, y):
    def update(state, sample):
        return linear.recursive_update(state, *sample, 0.9 * s), None

    return jax.lax.scan(update, linear.recursive_init(2, lam=0.1), (A * s, y))[0].coef


def design(s):
    return A + s * T[:, None]


def labels(y, edges):
    return jnp.where(jnp.isnan(y), y, jnp.digitize(y, jnp.array(edges)))


METHODS = {
    "minimize": minimum,
    "least_squares": decay,
    "likelihood": likelihood,
    "lstsq": lambda s, y: linear.lstsq(design(s), y, intercept=True).predict(design(s)),
    "bic": lambda s, y: linear.nested(design(s), y).bic,
    "rcond": lambda s, y: linear.lstsq(design(s), y, rcond=1e-9).stderr,
    "ridge": lambda s, y: linear.ridge(A, y, s).coef,
    "ridge_path": lambda s, y: linear.ridge_path(A, y, jnp.array([s, 2])).loo,
    "tradeoff": lambda s, y: linear.tradeoff(design(s), y, s).rss,
    "lasso": lambda s, y: linear.lasso(design(s), y, s / 100).coef,
    "elastic_net": lambda s, y: linear.elastic_net(A, y, s / 100).coef,
    "sqrt_lasso": lambda s, y: linear.sqrt_lasso(A, y, s / 100).coef,
    "bridge": lambda s, y: linear.bridge(A, y, s / 100, 1.5).coef,
    "min_norm": lambda s, y: linear.min_norm(design(s).T, y[:2], 1).coef,
    "l1": lambda s, y: linear.lp(design(s), y, 1).coef,
    "l3": lambda s, y: linear.lp(design(s), y, 3).coef,
    "robust": lambda s, y: linear.robust(design(s), y, "huber").coef,
    "best_subset": lambda s, y: linear.best_subset(design(s), y, 1).coef,
    "threshold": lambda s, y: linear.threshold(design(s), y, 0.01).coef,
    "polyfit": lambda s, y: linear.polyfit(s * T + y, y, 2).predict(s * T),
    "logistic": lambda s, y: linear.logistic(A, labels(y, [0.5]), s).probabilities(design(s)),
    "softmax": lambda s, y: linear.softmax(A, labels(y, [0.3, 1]), s, classes=3).coef[0, :1],
    "recursive": lambda s, y: linear.recursive(A, y, 0.9 * s).coef,
    "stream": stream,
    "lms": lambda s, y: linear.lms(A, y, s / 10).coef,
    "neighbours": lambda s, y: linear.nearest_neighbours(A, y, A, weights=s + T).prediction,
}


def each(*sampled):
    return pytest.mark.parametrize("name", [n if n in sampled else thorough(n) for n in METHODS])


def masked_sum(name):
    def total(s, used):
        values = jax.vmap(METHODS[name], (None, 0))(s, ROWS).reshape(2, -1)
        return jnp.where(used[:, None], values, 0).sum()

    return total


def check(derivative, expected):
    derivative = jax.jit(derivative)
    assert_allclose(derivative(1.0, np.array([True, False])), expected, 1e-4, 1e-8, equal_nan=False)
    assert np.isnan(derivative(1.0, np.array([True, True])))


@pytest.mark.thorough
@each("least_squares", "lstsq")
def test_first_derivatives_in_both_modes(name):
    alone = jax.jit(lambda s: METHODS[name](s, GOOD).sum())
    expected = (alone(1 + 1e-4) - alone(1 - 1e-4)) / 2e-4
    check(jax.grad(masked_sum(name)), expected)
    check(jax.jacfwd(masked_sum(name)), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("outer", [jax.jacrev, thorough(jax.jacfwd)])
@pytest.mark.parametrize("name", ["minimize", *map(thorough, ["least_squares", "ridge", "lasso"])])
def test_second_derivatives(name, outer):
    slope = jax.jit(jax.grad(lambda s: METHODS[name](s, GOOD).sum()))
    expected = (slope(1 + 1e-4) - slope(1 - 1e-4)) / 2e-4
    check(outer(jax.grad(masked_sum(name))), expected)


@pytest.mark.thorough
def test_a_failure_spoils_only_its_own_block_of_a_jacobian():
    solve = jax.vmap(lambda c: jf.minimize(lambda p: jnp.exp(p) - c * p, 0.0).x)
    for mode in jax.jacfwd, jax.jacrev:
        assert_allclose(jax.jit(mode(solve))(np.array([2.0, -1.0])), [[0.5, 0], [0, np.nan]])


def test_a_blank_output_or_penalty_leaves_the_gradient_of_the_others():
    def outputs(s):
        return linear.ridge_path(design(s), ROWS.T, [0.5, -1]).predict(design(s))[0, :, 0].sum()

    def alone(s):
        X = design(s)
        return jnp.sum(X @ jnp.linalg.solve(X.T @ X + 0.5 * np.eye(2), X.T @ GOOD))

    assert_allclose(jax.jit(jax.grad(outputs))(1.0), jax.grad(alone)(1.0))
