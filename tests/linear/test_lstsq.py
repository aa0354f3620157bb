"""Least squares, against statsmodels and 200 digits."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from linear_cases import exact_ridge, problem, thorough
from numpy.testing import assert_allclose

from jaxfit import Status, basis, linear
from jaxfit.criteria import fingerprint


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
    assert_allclose(fit.aicc, fit.aic + 2 * 7 * 8 / 22)
    assert fit.fingerprint == fingerprint(y)


@pytest.mark.parametrize("shape", [(30, 5), thorough((4, 9))])
def test_dependent_columns(shape):
    A, y, _ = problem(*shape)
    A[:, 1], A[:, 3] = 0, 3 * A[:, 2]
    fit, basic = linear.lstsq(A, y), linear.lstsq(A, y, solution="basic")
    assert_allclose(fit.coef, np.linalg.pinv(A) @ y, atol=1e-13)
    assert fit.rank == np.count_nonzero(basic.coef) == np.linalg.matrix_rank(A)
    assert_allclose(basic.predict(A), fit.predict(A))
    assert np.isinf(fit.stderr).tolist() == ([0, 1, 1, 1, 0] if len(A) > 4 else [1] * 9)
    assert_allclose(linear.lstsq(0 * A, y).coef, 0)


@pytest.mark.parametrize("shape", [(30, 5), thorough((4, 9))])
def test_the_shortest_solution_at_extreme_scales(shape):
    for seed in range(8):
        A, y, _ = problem(*shape, seed)
        A *= 10.0 ** np.random.default_rng(seed).integers(-12, 12, shape[1])
        A[:, 3] = 4 * A[:, 2]
        assert_allclose(linear.lstsq(A, y).coef, exact_ridge(A, y, 1e-80), rtol=1e-8)


@pytest.mark.thorough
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
@pytest.mark.parametrize("count", [2800, thorough(4000)], ids=["in JAX", "condensed"])
def test_large_problems_choose_a_sound_factorisation(spread, unit, count):
    A, y, _ = problem(count, 19)
    A[:, 1] = A[:, 0] + spread * A[:, 1]
    peer, fit = sm.OLS(y, A).fit(method="qr"), linear.lstsq(A * unit, y * unit)
    assert_allclose(fit.coef, peer.params, rtol=1e-12 / spread)
    assert_allclose(fit.stderr, np.linalg.norm(np.linalg.pinv(A), axis=1) * peer.scale**0.5, 1e-7)


@pytest.mark.thorough
def test_polyfit():
    x, y, weights = np.arange(30.0), *problem()[1:]
    peer = np.polynomial.Polynomial.fit(x, y, 6, w=weights**0.5)
    assert_allclose(linear.polyfit(x, y, 6, weights=weights).coef, peer.convert().coef)
    assert_allclose(linear.polyfit(x + 1.7e9, y, 6, weights=weights).predict(x + 1.7e9), peer(x))


@pytest.mark.thorough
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


def test_an_intercept_that_the_columns_can_replace_has_an_infinite_error():
    design, y, weights = problem()
    dummies, constant = np.eye(5)[np.arange(30) % 5], np.c_[design[:, :4], np.ones(30)]
    for columns in dummies, constant:
        assert linear.lstsq(columns, y, weights=weights, intercept=True).intercept_stderr == np.inf
    for columns in design, design[:, [0, 0, 1, 2, 3]], design * [1, 1, 1, 1, 0]:
        assert linear.lstsq(columns, y, weights=weights, intercept=True).intercept_stderr < np.inf


def test_a_polynomial_that_lost_rank_says_so():
    fit = linear.polyfit([0, 1, 2, 2, 2], [1, 2, 3, 4, 5], 3)
    assert fit.status == Status.RANK_DEFICIENT and fit.series.rank == 3
    assert np.isnan(fit.coef).all() and np.isnan(fit.predict([0.5])).all()


def test_big_endian_arrays_give_the_same_answer():
    A, y = np.vander(np.arange(6.0), 3), np.cos(np.arange(6.0))
    swapped = linear.lstsq(A.astype(">f8"), y.astype(">f8"))
    np.testing.assert_array_equal(swapped.coef, linear.lstsq(A, y).coef)
