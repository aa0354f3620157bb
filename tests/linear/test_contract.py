"""What every method promises: transformations, dtypes, failures and errors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxfit import Status, linear

RNG = np.random.default_rng(1)
A, WEIGHTS = RNG.normal(size=(16, 3)), RNG.uniform(0.5, 2, 16)
Y = A @ [[1, 2], [0.1, -1], [-2, 0]] + RNG.normal(size=(16, 2))
METHODS = {
    "lstsq": lambda A, y, lam, **options: linear.lstsq(A, y, **options),
    "ridge": linear.ridge,
    "ridge_path": lambda A, y, lam, **options: linear.ridge_path(A, y, [lam, 2], **options),
    "lasso": linear.lasso,
    "l1": lambda A, y, lam, **options: linear.lp(A, y, 1, **options),
    "l3": lambda A, y, lam, **options: linear.lp(A, y, 3, **options),
    "huber": lambda A, y, lam, **options: linear.robust(A, y, "huber", tuning=3 * lam, **options),
    "recursive": lambda A, y, lam, **options: linear.recursive(A, y, 1 - lam, **options),
    "logistic": lambda A, y, lam, **options: linear.logistic(A, y > 0, lam, **options),
}
EACH = pytest.mark.parametrize("name", METHODS)


@EACH
def test_float32_batches_in_which_bad_rows_fail_alone(name):
    method, y = METHODS[name], Y[:, 0]
    designs, weights = np.stack([A] * 4), np.stack([WEIGHTS * (np.arange(16) > 0)] * 4)
    designs[0, 0, 0], designs[1, 1, 1], designs[2, 2, 2], weights[3, 5] = np.nan, np.nan, np.inf, -1
    batch = jax.vmap(lambda A, weights: method(A, y.astype(np.float32), 0.3, weights=weights))
    fits = batch(designs.astype(np.float32), weights)
    assert fits.status.tolist() == [Status.CONVERGED] + [Status.BAD_DATA] * 3
    assert fits.coef.dtype == np.float32 and np.isnan(fits.coef[1:]).all()
    assert_allclose(fits.coef[0], method(A[1:], y[1:], 0.3, weights=WEIGHTS[1:]).coef, atol=1e-4)


@EACH
def test_gradients_match_differences_and_new_numbers_compile_nothing(name, compilations):
    def size(t):
        fit = METHODS[name](A[1:] + t * A[:-1], Y[1:, 0] + t, 0.3 + t, weights=WEIGHTS[1:] + t)
        return fit.coef

    size(0.0)
    before = len(compilations)
    ahead, behind = np.array(size(1e-5)), np.array(size(-1e-5))
    assert len(compilations) == before
    slope = jax.jit(jax.grad(lambda t: size(t).sum()))(0.0)
    assert_allclose(slope, np.sum(ahead - behind) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["ridge_path", "lasso", "l1"])
def test_several_outputs(name):
    fit, last = (METHODS[name](A[1:], y, 0.3, weights=WEIGHTS[1:]) for y in (Y[1:], Y[1:, 1]))
    assert fit.success
    assert_allclose(fit.coef[..., 1], last.coef)
    assert_allclose(fit.predict(A)[..., 1], last.predict(A))


def test_a_bad_penalty_fails_alone():
    path = linear.lasso_path(A, Y[:, 0], [0.1, -1, np.nan])
    assert path.status == Status.BAD_DATA
    assert np.isnan(path.coef).all(1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: linear.lstsq(A[0], Y), r"A must .* \(3,\)"),
        (lambda: linear.lstsq(A, Y[1:]), r"y must .* \(15, 2\)"),
        (lambda: linear.lstsq(A, Y, weights=Y), r"weights must .* \(16, 2\)"),
        (lambda: linear.lstsq(A * 1j, Y), "real"),
        (lambda: linear.lasso(A, Y, [1, 2]), "lam must be a scalar"),
        (lambda: linear.lasso_path(A, Y, 1), "lams"),
        (lambda: linear.lp(A, Y, 0.5), "p must"),
        (lambda: linear.tradeoff(A, Y, 1, np.eye(2)), "F must"),
    ],
)
def test_errors(call, word):
    with pytest.raises((ValueError, TypeError), match=word):
        call()
