"""Least squares, its subsets and its quadratic penalties."""

import itertools
import re

import jax
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import read_lines
from sklearn.linear_model import Ridge

from jaxfit import basis, linear

NIST_DIGITS = {"Filip": 7, "Wampler4": 7, "Wampler5": 5.5, "Wampler1": 8.5, "Wampler3": 8.5}
NIST_DIGITS |= dict.fromkeys(["Longley", "NoInt1", "NoInt2", "Norris", "Pontius", "Wampler2"], 10)


def problem(count=30, size=5, seed=0):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size)) + rng.normal(size=(count, 1)) + 1
    return A, A @ rng.normal(size=size) + rng.normal(size=count), rng.uniform(0.2, 3, count)


def exact_ridge(A, y, lam):
    with mpmath.workdps(200):
        A = mpmath.matrix(A)
        normal = A.T * A + mpmath.mpf(lam) * mpmath.eye(A.cols)
        return np.array(mpmath.lu_solve(normal, A.T * mpmath.matrix(y)), float).ravel()


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist(name):
    lines = read_lines(f"nist-linear/{name}.dat")
    rows = [line.split()[1:] for line in lines[:60] if re.match(r"\s+B\d+\s", line)]
    coef, stderr = np.array(rows, float).T
    y, *x = np.loadtxt([line for line in lines[60:] if line.strip()]).T
    if name == "Longley":
        A = basis.polynomial(np.transpose(x), 1)
    else:
        A = x[0][:, None] if name.startswith("NoInt") else basis.polynomial(x[0], len(coef) - 1)
    fit = linear.lstsq(A, y)
    assert fit.rank == len(coef)
    assert_allclose(fit.coef, coef, rtol=10 ** -NIST_DIGITS[name])
    assert_allclose(fit.stderr, stderr, rtol=1e-6, atol=1e-8 * (not stderr.any()))


def test_statistics_match_statsmodels():
    A, y, weights = problem()
    peer = sm.WLS(y, sm.add_constant(A), weights).fit()
    fit = linear.lstsq(A, y, weights=weights, intercept=True)
    assert_allclose(np.r_[fit.intercept, fit.coef], peer.params)
    assert_allclose(np.r_[fit.intercept_stderr, fit.stderr], peer.bse)
    assert_allclose(fit.covariance, peer.cov_params()[1:, 1:])
    assert_allclose([fit.log_likelihood, fit.aic], [peer.llf, peer.aic + 2])
    assert_allclose([fit.bic, fit.noise_precision], [peer.bic + np.log(30), 30 / peer.ssr])
    assert_allclose(fit.predict(A), peer.fittedvalues)


@pytest.mark.parametrize("shape", [(30, 5), (4, 9)])
def test_dependent_columns(shape):
    A, y, _ = problem(*shape)
    A[:, 1], A[:, 3] = 0, 3 * A[:, 2]
    fit, basic = linear.lstsq(A, y), linear.lstsq(A, y, solution="basic")
    assert_allclose(fit.coef, np.linalg.pinv(A) @ y, atol=1e-13)
    assert fit.rank == np.count_nonzero(basic.coef) == np.linalg.matrix_rank(A)
    assert_allclose(basic.predict(A), fit.predict(A))
    assert np.isinf(fit.stderr).tolist() == ([0, 1, 1, 1, 0] if len(A) > 4 else [1] * 9)
    assert_allclose(linear.lstsq(0 * A, y).coef, 0)


@pytest.mark.parametrize("shape", [(30, 5), (4, 9)])
def test_the_shortest_solution_at_extreme_scales(shape):
    for seed in range(8):
        A, y, _ = problem(*shape, seed)
        A *= 10.0 ** np.random.default_rng(seed).integers(-12, 12, shape[1])
        A[:, 3] = 4 * A[:, 2]
        assert_allclose(linear.lstsq(A, y).coef, exact_ridge(A, y, 1e-80), rtol=1e-8)


def test_too_many_monomials_still_fit():
    x = np.linspace(0, 4, 100)
    y = x**2 + np.random.default_rng(0).normal(0, 0.1, (100, 100))
    A = basis.polynomial(x, 29)
    fit = linear.lstsq(A, y.T)
    assert fit.success and fit.rank < 30 and fit.basic.any()
    assert np.sqrt(np.mean((fit.predict(A).T - x**2) ** 2)) < 0.06


def test_rcond_is_the_pseudo_inverse():
    A, y, _ = problem()
    A[:, 0] *= 1e-7
    fit = linear.lstsq(A, y, rcond=1e-4)
    assert fit.rank == 4
    assert_allclose(fit.coef, np.linalg.pinv(A, rcond=1e-4) @ y)


@pytest.mark.parametrize(
    ("spread", "unit"), [(1, 1), (1e-2, 1), (1e-7, 1), (1, 1e170), (1, 1e-170)]
)
def test_large_problems_choose_a_sound_factorisation(spread, unit):
    A, y, _ = problem(3000, 20)
    A[:, 1] = A[:, 0] + spread * A[:, 1]
    peer, fit = sm.OLS(y, A).fit(method="qr"), linear.lstsq(A * unit, y * unit)
    assert_allclose(fit.coef, peer.params, rtol=1e-12 / spread)
    assert_allclose(fit.stderr, np.linalg.norm(np.linalg.pinv(A), axis=1) * peer.scale**0.5, 1e-7)


def test_polyfit():
    x, y, weights = np.arange(30.0), *problem()[1:]
    peer = np.polynomial.Polynomial.fit(x, y, 6, w=weights**0.5)
    assert_allclose(linear.polyfit(x, y, 6, weights=weights).coef, peer.convert().coef)
    assert_allclose(linear.polyfit(x + 1.7e9, y, 6, weights=weights).predict(x + 1.7e9), peer(x))


def test_nested_fits():
    A, y, _ = problem()
    A[:, 2] = A[:, 0] - A[:, 1]
    fits = linear.nested(A, y, intercept=True)
    for k, used in enumerate([[0], [0, 1], [0, 1], [0, 1, 3], [0, 1, 3, 4]]):
        peer = sm.OLS(y, sm.add_constant(A[:, used])).fit()
        assert np.flatnonzero(fits.coef[k]).tolist() == used
        assert_allclose(np.r_[fits.intercept[k], fits.coef[k, used]], peer.params)
        assert_allclose([fits.rss[k], fits.aic[k]], [peer.ssr, peer.aic + 2])


def test_best_subset():
    for seed in range(4):
        A, y, _ = problem(12, 11, seed)
        A[:, 0], A[:, 1] = A[:, 2], 0
        subsets = map(list, itertools.combinations(range(11), 3))
        least = min(np.sum((A[:, s] @ np.linalg.lstsq(A[:, s], y)[0] - y) ** 2) for s in subsets)
        fit = linear.best_subset(A, y, 3)
        assert np.count_nonzero(fit.coef) == 3
        assert_allclose(np.sum((fit.predict(A) - y) ** 2), least)
    with pytest.raises(ValueError, match="5,000,000"):
        linear.best_subset(np.ones((3, 60)), np.ones(3), 10)


def test_threshold():
    A, y, _ = problem()
    y = A @ [2, 0, 0.3, -1, 0] + 0.01 * y
    expected = np.zeros(5)
    expected[[0, 3]] = np.linalg.lstsq(A[:, [0, 3]], y)[0]
    assert_allclose(linear.threshold(A, y, 0.5, coef=[1, 1, 0, 1, 0], repeat=True).coef, expected)
    assert_allclose(linear.threshold(A, y, 0.5).coef, expected)


@pytest.mark.parametrize("shape", [(12, 5), (8, 20)])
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


def test_ridge_at_the_extremes():
    x = np.linspace(0, 4, 100)
    A, y, lams = np.vander(x, 20, True), x**2 + problem(100)[2], [0.5, 1e3, 1e60]
    # No method can be asked for more digits than survive rounding the columns.
    jitter = 1 + 2e-16 * np.random.default_rng(0).normal(size=A.shape)
    path = linear.ridge_path(A, y, lams)
    for lam, row in zip(lams, path.coef, strict=True):
        exact = exact_ridge(A, y, lam)
        blur = np.linalg.norm(exact_ridge(A * jitter, y, lam) - exact)
        errors = np.linalg.norm([linear.ridge(A, y, lam).coef - exact, row - exact], axis=1)
        assert np.all(errors <= 100 * blur + 1e-13 * np.linalg.norm(exact))
    A[:, 3:] = A[:, :1]
    assert_allclose(linear.ridge(A, y, 0).coef, np.linalg.pinv(A) @ y)
    assert_allclose(linear.ridge_path(A, y, [0.0] * 3).coef[0], np.linalg.pinv(A) @ y)


def test_tradeoff():
    (A, y, _), F, g = problem(), np.diff(np.eye(5), axis=0), np.arange(4.0)
    curve = linear.tradeoff(A, y, [0.0, 2.0, 1e20], F, g)
    assert_allclose(curve.coef[1], np.linalg.solve(A.T @ A + 2 * F.T @ F, A.T @ y + 2 * F.T @ g))
    assert_allclose(curve.rss[0], np.linalg.lstsq(A, y)[1][0])
    ramp, ones = np.r_[0, g.cumsum()], A.sum(1)
    assert_allclose(curve.coef[2], ramp + ones @ (y - A @ ramp) / (ones @ ones))
    mass = linear.tradeoff([np.arange(9.5, 0, -1)], [1], 1e-14)
    assert_allclose(mass.penalty, 1 / 332.5)


def test_second_derivatives_and_those_of_the_errors():
    A, y, _ = problem()

    def ours(t):
        fit = linear.lstsq(A + t * A[::-1] ** 2, y)
        return fit.coef[0] + fit.stderr[1]

    def textbook(t):
        B = A + t * A[::-1] ** 2
        inverse = jax.numpy.linalg.inv(B.T @ B)
        coef = inverse @ B.T @ y
        return coef[0] + (inverse[1, 1] * ((y - B @ coef) ** 2).sum() / 25) ** 0.5

    assert_allclose(*(jax.jit(jax.hessian(f))(0.1) for f in (ours, textbook)))


@pytest.mark.parametrize("shape", [(30, 6), (8, 12)])
def test_a_light_ridge_on_dependent_columns_is_the_shortest_solution(shape):
    rng = np.random.default_rng(0)
    design, y = 1e6 * rng.normal(size=shape), rng.normal(size=shape[0])
    design[:, 1], design[1] = design[:, 0], design[0, [0, 0, *range(2, shape[1])]]
    shortest = np.linalg.lstsq(design, y)[0]
    for lam in 1e-3, 1e-8, 1e-18:
        assert_allclose(linear.ridge(design, y, lam).coef, shortest, rtol=1e-9)


def test_an_intercept_that_the_columns_can_replace_has_an_infinite_error():
    rng = np.random.default_rng(0)
    design, y = rng.normal(5, 1, (30, 3)), rng.normal(size=30)
    dummies, constant = np.eye(3)[np.arange(30) % 3], np.c_[design[:, :2], np.ones(30)]
    for columns in dummies, constant:
        assert linear.lstsq(columns, y, intercept=True).intercept_stderr == np.inf
    for columns in design, design[:, [0, 0, 1]], design * [1, 1, 0]:
        assert np.isfinite(linear.lstsq(columns, y, intercept=True).intercept_stderr)
