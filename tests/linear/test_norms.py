"""ℓp, least-norm and robust fits, against SciPy's linear programs and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from linear_cases import problem, thorough
from numpy.testing import assert_allclose
from scipy.optimize import least_squares, linprog

from jaxfit import Status, linear


def awkward(count, size, seeds=30):
    """Plain, tied, repeated, dependent and exactly fitted problems in turn."""
    for seed in range(seeds):
        rng, kind = np.random.default_rng(seed), seed % 6
        A, y = rng.normal(size=(count, size)) + 1, rng.standard_t(2, count)
        if kind in (1, 2, 5):
            A, y = rng.integers(-1, 2, A.shape) * 1.0, rng.integers(-2, 3, count) * 1.0
        if kind == 2:
            A[:, 1], A[:, 2], A[1], y[1] = A[:, 0], 0, A[0], y[0]
        if kind >= 3:
            y = A[:, :3] @ [1, -2, 1] + (kind != 3) * (rng.random(count) < 0.2) * y
        yield A, y


def least_residual(A, y, p):
    slack = np.eye(len(y)) if p == 1 else np.ones((len(y), 1))
    cost = np.r_[np.zeros(A.shape[1]), np.ones(slack.shape[1])]
    return linprog(
        cost, np.block([[A, -slack], [-A, -slack]]), np.r_[y, -y], bounds=(None, None)
    ).fun


@pytest.mark.parametrize(("p", "shape"), [(1, (150, 8)), (np.inf, (150, 8)), thorough(1, (6, 9))])
def test_both_ends_match_linprog_in_any_units(p, shape):
    units = 10.0 ** np.linspace(-40, 40, shape[1])
    for A, y in awkward(*shape):
        least, fit = least_residual(A, y, p), linear.lp(A, y, p)
        scaled = linear.lp(A * units, y * 1e-30, p).coef * units * 1e30
        found = [np.linalg.norm(y - A @ coef, p) for coef in (fit.coef, scaled)]
        assert_allclose([*found, fit.value], least, rtol=1e-10, atol=1e-11)


@pytest.mark.thorough
def test_an_outlier_and_an_offset_cost_no_digits():
    x, y = np.arange(1.0, 11), np.array([0.2, 0.5, 0.3, 1e15, 1.0, 1.5, 1.8, 2.0, 2.3, 2.2])
    fit = linear.lp(x[:, None] + 1.7e9, y, 1, intercept=True)
    assert_allclose(fit.coef, [0.26], rtol=1e-12)
    y[3] = 3.5
    fit = linear.lp(x[:, None], y, np.inf, intercept=True)
    assert_allclose([fit.coef[0], fit.intercept], [19 / 70, 0.95])


@pytest.mark.parametrize("p", [1.5, *map(thorough, (1.001, 3, 1e4))])
def test_other_norms_meet_a_dual_bound(p):
    for A, y in awkward(40, 4, 12):
        fit = linear.lp(A, y, p)
        r = y - A @ np.array(fit.coef)
        largest = np.abs(r).max()
        assert fit.success
        if largest < 1e-13:
            continue
        # Hölder's inequality bounds the norm by any z with Aᵀz = 0.
        z, tiny = np.sign(r) * np.abs(r / largest) ** (p - 1), np.abs(r) < 1e-7
        if p < 1.1:  # rounding hides these slopes, so choose the smallest that balance
            z[tiny] = flattest(A[tiny].T, -A[~tiny].T @ z[~tiny])
        z -= A @ np.linalg.lstsq(A, z)[0]
        bound = z @ y / np.linalg.norm(z, p / (p - 1))
        assert_allclose(fit.value, bound, rtol=1e-7)


def flattest(rows, target):
    """The z of least ℓ∞ norm that comes nearest to rows·z = target."""
    target, eye = rows @ np.linalg.lstsq(rows, target)[0], np.eye(rows.shape[1])
    within = np.c_[np.r_[eye, -eye], -np.ones(2 * len(eye))]
    cost, equal = np.r_[0 * eye[0], 1], np.c_[rows, 0 * target]
    return linprog(cost, within, 0 * within[:, 0], equal, target, (None, None)).x[:-1]


def test_least_norms():
    for A, y in awkward(20, 100, 12):
        fit = linear.min_norm(A, y, 1)
        assert_allclose(
            np.abs(fit.coef).sum(), linprog(np.ones(200), A_eq=np.c_[A, -A], b_eq=y).fun, 1e-10
        )
        assert_allclose(A @ fit.coef, y, atol=1e-12)
        assert np.count_nonzero(fit.coef) <= 20 and fit.gap < 1e-10
        assert_allclose(linear.min_norm(A, y, 2).coef, np.linalg.pinv(A) @ y, atol=1e-13)
    rows = 10.0 ** np.linspace(-20, 20, 20)
    for p in 1, 2:
        plain = linear.min_norm(A, y, p).coef
        scaled = linear.min_norm(A * rows[:, None], y * rows, p).coef
        assert_allclose(*np.linalg.norm([plain, scaled], p, axis=1))
    A[0], y[0] = A[1], y[1] + 1e-6
    assert linear.min_norm(A, y, 1).status == linear.min_norm(A, y, 2).status == Status.INFEASIBLE


@pytest.mark.parametrize(
    ("loss", "peer"),
    [("huber", sm.robust.norms.HuberT), ("bisquare", sm.robust.norms.TukeyBiweight)],
)
def test_robust_fits(loss, peer):
    for A, y in list(awkward(60, 4))[::6]:
        expected = sm.RLM(y, A, peer()).fit(conv="coefs", tol=1e-13, maxiter=500)
        fit = linear.robust(A, y, loss)
        assert_allclose(np.r_[fit.coef, fit.scale], np.r_[expected.params, expected.scale], 1e-7)
        assert_allclose(fit.weights, expected.weights, atol=1e-7)
    assert all(linear.robust(A, y, loss).success for A, y in awkward(60, 4))
    for outlier in 0, 1e12:
        y = A @ [1, 2, 3, 4] + outlier * (np.arange(60) < 5)
        assert_allclose(linear.robust(A, y, loss).coef, [1, 2, 3, 4], rtol=1e-11)


@pytest.mark.parametrize("loss", ["cauchy", thorough("soft_l1")])
def test_the_smooth_robust_losses(loss):
    rng = np.random.default_rng(0)
    A, y = rng.normal(size=(60, 4)), rng.standard_t(2, 60)
    options = {"loss": loss, "f_scale": 2, "gtol": 1e-14, "ftol": None}
    expected = least_squares(lambda w: A @ w - y, np.zeros(4), lambda _: A, **options)
    assert_allclose(linear.robust(A, y, loss, scale=1, tuning=2).coef, expected.x, atol=1e-7)


@pytest.mark.thorough
def test_robust_on_many_rows_matches_statsmodels():
    A, y, _ = problem(3000, 20)
    y[::11] += 50
    peer = sm.RLM(y, A, sm.robust.norms.TukeyBiweight()).fit(conv="coefs", tol=1e-13, maxiter=200)
    fit = linear.robust(A, y)
    assert_allclose(np.r_[fit.coef, fit.scale], np.r_[peer.params, peer.scale], rtol=1e-8)
