"""The lasso and its relatives, against scikit-learn and conditions checked in 80 digits."""

import mpmath
import numpy as np
import pytest
from linear_cases import thorough
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, lars_path

from jaxfit import linear


def problem(count, size, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size)) + 0.7 * rng.normal(size=(count, 1))
    return A, A[:, :4] @ [3, -2, 1.5, 1] + noise * rng.normal(size=count)


def exact_on_support(A, y, lam, coef):
    """The lasso's solution, after proving that it has the signs of `coef`."""
    assert np.isfinite(coef).all()
    support, signs = np.flatnonzero(coef), np.sign(np.asarray(coef))
    with mpmath.workdps(80):
        B, y, limit = mpmath.matrix(A[:, support]), mpmath.matrix(y), mpmath.mpf(lam) * len(A)
        exact = mpmath.lu_solve(B.T * B, B.T * y - limit * mpmath.matrix(signs[support]))
        pull = np.array(mpmath.matrix(A.T) * (y - B * exact) / limit, float)
    full = np.zeros(len(signs))
    full[support] = np.array(exact, float).ravel()
    assert np.array_equal(np.sign(full), signs) and np.abs(pull).max() <= 1
    return full


def assert_stationary(A, y, coef, slopes, tolerance=1e-9):
    coef = np.asarray(coef)
    pull = (y - coef @ A.T) @ A / len(y)
    excess = np.where(coef == 0, np.abs(pull) - slopes, np.abs(pull - np.sign(coef) * slopes))
    assert np.all(excess <= tolerance)


@pytest.mark.parametrize("shape", [thorough((1200, 30)), (40, 100)])
def test_the_path_is_that_of_lars(shape):
    A, y = problem(*shape)
    knots, _, coefs = lars_path(A, y, method="lasso")
    lams = np.random.default_rng(0).permutation(np.geomspace(2, 1e-3, 20)) * knots[0]
    path = linear.lasso_path(A, y, lams)
    expected = np.transpose([np.interp(lams, knots[::-1], row[::-1]) for row in coefs])
    assert_allclose(path.coef, expected, atol=1e-9)
    assert np.all(path.gap < 1e-10)


def test_noiseless_systems_have_the_exact_support():
    for seed in range(6):
        A, y = problem(40, 100, seed, noise=0)
        coef = linear.lasso_path(A, y, np.geomspace(1, 1e-4, 20)).coef[-1]
        assert_allclose(coef, exact_on_support(A, y, 1e-4, coef), rtol=1e-7)


@pytest.mark.parametrize("standardise", [False, thorough(True)])
@pytest.mark.parametrize("lam", [0.1, 1e-2, 1e-4])
def test_monomials_have_the_exact_support(lam, standardise):
    x = np.linspace(0, 4, 100)
    A = np.vander(x, 20, True)
    scale = np.sqrt(np.mean(A**2, 0)) if standardise else 1
    for seed in range(4):
        y = x**2 + np.random.default_rng(seed).normal(0, 0.2, 100)
        coef = linear.lasso(A, y, lam, standardise=standardise).coef * scale
        exact = exact_on_support(A / scale, y, lam, coef)
        # No method can be asked for more digits than survive rounding the columns.
        jitter = 1 + 2e-16 * np.random.default_rng(seed).normal(size=A.shape)
        blurred = exact_on_support(A / scale * jitter, y, lam, coef)
        weights = np.linalg.norm(A / scale, axis=0)
        error, blur = np.linalg.norm((np.array([coef, blurred]) - exact) * weights, axis=1)
        assert error <= 100 * blur + 1e-12 * np.linalg.norm(exact * weights)


def test_monomials_with_a_light_penalty_are_certified():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 4, 50)
        A, y = np.vander(x, 20, True), x**2 + 0.2 * rng.normal(size=50)
        # Rows of zeros give the shape of the test above, and halve the penalty that is needed.
        A, y = np.pad(A, ((0, 50), (0, 0))), np.pad(y, (0, 50))
        coef = linear.lasso(A, y, 5e-7).coef
        assert_allclose(coef, exact_on_support(A, y, 5e-7, coef), rtol=1e-2)


@pytest.mark.parametrize("shape", [(6, 30), (25, 12)])
@pytest.mark.thorough
def test_ties_and_dependent_columns(shape):
    lams = np.array([10, 1, 1 / 3, 1 / 6, 0.1, 1e-3, 1e-9, 0])
    for seed in range(100):
        rng = np.random.default_rng(seed)
        A, y = rng.integers(seed % 2 - 1, 2, shape) * 1.0, rng.integers(-1, 2, shape[0]) * 1.0
        A[:, 0], A[:, 1], A[:, 2] = -A[:, 3], 0, (A[:, 4] + A[:, 5]) / 2
        path = linear.lasso_path(A, y, lams)
        assert_stationary(A, y, path.coef, lams[:, None], 1e-12)
        assert np.all((path.coef == 0) | (np.abs(path.coef) > 1e-13))


@pytest.mark.thorough
def test_elastic_net_with_every_option():
    shape = 12, 20
    (A, y), weights = problem(*shape), np.linspace(0, 2, shape[0])
    scale = np.sqrt(np.diag(np.cov(A.T, aweights=weights, ddof=0)))
    units, options = (
        10.0 ** np.linspace(-30, 30, shape[1]),
        {"intercept": True, "standardise": True},
    )
    for ratio in 0.3, 1:
        path = linear.elastic_net_path(A * units, y, [0.05, 0.5], ratio, weights=weights, **options)
        for k, lam in enumerate([0.05, 0.5]):
            peer = ElasticNet(lam, l1_ratio=ratio, tol=1e-14, max_iter=10**6)
            peer.fit(A / scale, y, weights)
            assert_allclose(path.coef[k] * units * scale, peer.coef_, rtol=1e-7)
            assert_allclose(path.intercept[k], peer.intercept_, rtol=1e-7)


@pytest.mark.thorough
def test_square_root_lasso():
    for seed in range(3):
        A, y = problem(60, 10, seed)
        for lam in 0, 0.1, 2, 100:
            fit = linear.sqrt_lasso(A, y, lam)
            assert_stationary(A, y, fit.coef, lam * np.linalg.norm(y - A @ fit.coef) / 60)
            assert fit.gap < 1e-10
    A, y = problem(60, 10, noise=0)  # an exact fit, where the norm has no gradient
    assert_allclose(linear.sqrt_lasso(A, y, 0.1).coef, [3, -2, 1.5, 1] + [0] * 6)


@pytest.mark.parametrize(
    ("q", "shape"), [thorough(0.5, (8, 12)), (1.1, (8, 12)), thorough(4, (30, 8))]
)
def test_powers_are_stationary(q, shape):
    for seed, lam in enumerate([1e-3, 0.1, 0.3, 1.0]):
        A, y = problem(*shape, seed)
        coef = np.array(linear.bridge(A, y, lam, q).coef)
        slopes = np.where(
            coef == 0, 1e300 * (q < 1), lam * q * np.abs(coef + (coef == 0)) ** (q - 1)
        )
        assert_stationary(A, y, coef, slopes, 1e-6)
        assert coef.any()
    assert np.any(coef == 0) == (q < 1)
    if 1 < q < 2:  # so heavy a penalty leaves the residual at y
        pull = y @ A / len(y)
        tiny = np.sign(pull) * np.abs(pull / (1e6 * q)) ** (1 / (q - 1))
        assert_allclose(linear.bridge(A, y, 1e6, q).coef, tiny)


@pytest.mark.parametrize(("p", "coef"), [(1, [0, 2.5]), (2, [1, 2])])
@pytest.mark.thorough
def test_min_norm_with_an_intercept(p, coef):
    x = np.array([0.1, 0.2, 0.3])  # the middle row is the mean, up to rounding
    fit = linear.min_norm(np.c_[x, 2 * x], 7 + 5 * x, p, intercept=True)
    assert_allclose(np.r_[fit.coef, fit.intercept], [*coef, 7])
