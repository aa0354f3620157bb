"""Quadratic penalties, against scikit-learn and 200 digits."""

import jax
import numpy as np
import pytest
from linear_cases import exact_ridge, problem, thorough
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from jaxfit import linear
from jaxfit.linear import singular


@pytest.mark.parametrize("shape", [(12, 5), thorough((8, 20))])
def test_ridge_and_its_leave_one_out_errors(shape):
    (A, y, weights), lams = problem(*shape), [3.0, 1e-3]
    path = linear.ridge_path(A, y, lams, weights=weights, intercept=True)
    for k, lam in enumerate(lams):
        peer = Ridge(lam).fit(A, y, weights)
        fit = linear.ridge(A, y, lam, weights=weights, intercept=True)
        assert_allclose([fit.coef, path.coef[k]], [peer.coef_] * 2)
        assert_allclose([fit.intercept, path.intercept[k]], peer.intercept_)
        rest = ~np.eye(len(y), dtype=bool)
        left = y - [Ridge(lam).fit(A[r], y[r], weights[r]).predict(A[~r])[0] for r in rest]
        assert_allclose(path.loo_residuals[k], left, rtol=1e-6)
        assert_allclose(path.loo[k], np.average(left**2, weights=weights), rtol=1e-6)


@pytest.mark.thorough
def test_tradeoff():
    (A, y, _), F, g = problem(), np.diff(np.eye(5), axis=0), np.arange(4.0)
    curve = linear.tradeoff(A, y, [0.0, 2.0, 1e20], F, g)
    assert_allclose(curve.coef[1], np.linalg.solve(A.T @ A + 2 * F.T @ F, A.T @ y + 2 * F.T @ g))
    assert_allclose(curve.rss[0], np.linalg.lstsq(A, y)[1][0])
    ramp, ones = np.r_[0, g.cumsum()], A.sum(1)
    assert_allclose(curve.coef[2], ramp + ones @ (y - A @ ramp) / (ones @ ones))
    mass = linear.tradeoff([np.arange(9.5, 0, -1)], [1], 1e-14)
    assert_allclose(mass.penalty, 1 / 332.5)


@pytest.mark.parametrize("top", [thorough(4), 100])
def test_ridge_on_raw_monomials(top):
    x = np.linspace(0, top, 100)
    A, y = np.vander(x, 20, True), np.sin(3 * x / top) + 0.1 * problem(100)[2]
    lams = [1e-4, 1e-2, 1e3, 1e60]
    # No method can be asked for more digits than survive rounding the columns.
    jitters = 1 + 1e-15 * np.random.default_rng(0).normal(size=(2, *A.shape))
    for lam, row in zip(lams, linear.ridge_path(A, y, lams).coef, strict=True):
        exact = exact_ridge(A, y, lam)
        blur = max(np.linalg.norm(exact_ridge(A * jitter, y, lam) - exact) for jitter in jitters)
        for coef in np.array([linear.ridge(A, y, lam).coef, row]):
            assert np.linalg.norm(coef - exact) <= 100 * blur + 1e-12 * np.linalg.norm(exact)
            assert np.linalg.norm(A @ (coef - exact)) <= 0.02 * np.linalg.norm(A @ exact - y)
    A[:, 3:] = A[:, :1]
    shortest = np.linalg.pinv(A, rcond=1e-12) @ y
    assert_allclose(linear.ridge(A, y, 0.0).coef, shortest)
    assert_allclose(linear.ridge_path(A, y, [0.0] * 4).coef[0], shortest)


@pytest.mark.parametrize("shape", [(60, 30), (12, 20)])
@pytest.mark.thorough
def test_the_path_keeps_columns_in_tiny_units(shape):
    A, y, _ = problem(*shape)
    A *= 10.0 ** np.random.default_rng(0).uniform(-15, 15, shape[1])
    exact = exact_ridge(A, y, 0.01)
    found = linear.ridge_path(A, y, [0.01]).coef[0]
    assert np.linalg.norm(found - exact) < 1e-10 * np.linalg.norm(exact)


@pytest.mark.parametrize("shape", [(100, 20), (8, 12), thorough((8, 120))])
def test_a_light_ridge_on_dependent_columns_is_the_shortest_solution(shape):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        A, y = 1e6 * rng.normal(size=shape), rng.normal(size=shape[0])
        A[:, 1] = A[:, 0]
        A[1] = A[0]
        shortest = np.linalg.pinv(A, rcond=1e-12) @ y
        for lam in 1e-3, 1e-8, 1e-14, 1e-18, 1e-30, 0.0:
            error = np.linalg.norm(linear.ridge(A, y, lam).coef - shortest)
            assert error < 1e-11 * np.linalg.norm(shortest)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(8, 12), (8, 120)])
def test_the_derivative_of_a_change_that_raises_the_rank(shape):
    (A, y, _), change = problem(*shape), problem(*shape, seed=1)[0]
    A[1] = A[0]

    def textbook(t):
        B = A + t * change
        return B.T @ jax.numpy.linalg.solve(B @ B.T + np.eye(8), y)

    slope = jax.jit(jax.jacrev(lambda t: linear.ridge(A + t * change, y, 1.0).coef))(0.0)
    assert_allclose(slope, jax.jit(jax.jacfwd(textbook))(0.0), atol=1e-10)


@pytest.mark.thorough
def test_a_tall_ridge_and_its_slope_in_the_penalty():
    A, y, _ = problem(3000, 40)
    inverse = np.linalg.inv(A.T @ A + 5 * np.eye(40))
    found = jax.jit(lambda lam: jax.jvp(lambda v: linear.ridge(A, y, v).coef, (lam,), (1.0,)))(5.0)
    assert_allclose(found, [inverse @ A.T @ y, -inverse @ inverse @ A.T @ y], rtol=1e-9)


def test_the_svd_for_accelerators_keeps_small_singular_values(monkeypatch):
    monkeypatch.setattr(singular, "on_cpu", lambda: False)
    rng = np.random.default_rng(0)
    plain, change = rng.normal(size=(2, 9, 5))
    units = np.logspace(0, -40, 5)
    u, values, vt = jax.jit(lambda a: singular.svd(a))(plain * units)
    assert_allclose(u * values @ vt / units, plain, atol=1e-13)
    assert_allclose([u.T @ u, vt @ vt.T], [np.eye(5)] * 2, atol=1e-14)

    def inverse(a):
        u, values, vt = singular.svd(a)
        return vt.T / values @ u.T

    slope = jax.jit(lambda a: jax.jvp(inverse, (a,), (change,))[1])(plain)
    ahead, behind = (np.linalg.pinv(plain + step * change) for step in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-8)
