"""What every method promises: transformations, dtypes, failures and errors."""

import re

import jax
import numpy as np
import pytest
from linear_cases import thorough
from numpy.testing import assert_allclose

from jaxfit import Status, linear
from jaxfit.linear import factor, lapack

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


def each(*sampled):
    """Every method under `make test-all`, and these by default."""
    return pytest.mark.parametrize("name", [n if n in sampled else thorough(n) for n in METHODS])


@each("lstsq")
def test_float32_batches_in_which_bad_rows_fail_alone(name):
    method, y = METHODS[name], Y[:, 0]
    designs, weights = np.stack([A] * 4), np.stack([WEIGHTS * (np.arange(16) > 0)] * 4)
    designs[0, 0, 0], designs[1, 1, 1], designs[2, 2, 2], weights[3, 5] = np.nan, np.nan, np.inf, -1
    batch = jax.vmap(lambda A, weights: method(A, y.astype(np.float32), 0.3, weights=weights))
    fits = batch(designs.astype(np.float32), weights)
    assert fits.status.tolist() == [Status.CONVERGED] + [Status.BAD_DATA] * 3
    assert fits.coef.dtype == np.float32 and np.isnan(fits.coef[1:]).all()
    assert_allclose(fits.coef[0], method(A[1:], y[1:], 0.3, weights=WEIGHTS[1:]).coef, atol=1e-4)


@each("ridge")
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


@each("ridge_path")
def test_several_outputs(name):
    if name == "logistic":
        with pytest.raises(ValueError, match="y must"):
            METHODS[name](A, Y, 0.3)
        return
    fit, last = (METHODS[name](A[1:], y, 0.3, weights=WEIGHTS[1:]) for y in (Y[1:], Y[1:, 1]))
    assert fit.success
    assert_allclose(fit.coef[..., 1], last.coef)
    assert_allclose(fit.predict(A)[..., 1], last.predict(A))


def batched_lapack_calls(function, *arguments):
    """The routines that are given a stack of matrices on a CPU."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    return re.findall(r"@lapack_d(\w+?)_ffi.*: \(tensor<(?:\d+x){3,}f64>", text)


@pytest.mark.parametrize("name", ["lstsq", "l1", thorough("ridge"), thorough("logistic")])
def test_a_batch_cannot_deadlock_lapack(name):
    designs = np.ones((9, 3000, 20))
    assert batched_lapack_calls(jax.numpy.linalg.qr, designs)
    slopes = jax.vmap(jax.grad(lambda A: METHODS[name](A, A[:, 0], 0.3).coef.sum()))
    assert not batched_lapack_calls(slopes, designs)


@each("huber")
def test_no_array_grows_as_the_square_of_the_rows(name):
    """XLA would drop such an array if it went unused, but the interpreter makes it."""
    text = str(jax.make_jaxpr(lambda A: METHODS[name](A, A[:, 0], 0.3).coef)(np.ones((7777, 3))))
    assert "[7777,3]" in text and not re.search(r"\[77\d\d,77\d\d\]", text)


def test_several_outputs_share_one_factorisation(monkeypatch):
    factorised = []

    def counted(matrix):
        jax.debug.callback(factorised.append, matrix)
        return lapack.pivoted_qr(matrix)

    monkeypatch.setattr(factor, "pivoted_qr", counted)
    fit = linear.lstsq(A, np.tile(Y, 5))
    jax.effects_barrier()
    assert_allclose(fit.coef[:, :2], np.linalg.lstsq(A, Y)[0])
    assert len(factorised) == 1 and fit.aicc.shape == fit.fingerprint.shape == (10,)


def test_a_bad_penalty_fails_alone():
    path = linear.ridge_path(A, Y[:, 0], [0.1, -1, np.nan])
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
        (lambda: linear.lasso(A, Y, 1, standardize=True), "standardize"),
        (lambda: linear.ridge(A, Y, 1, sample_weight=Y[:, 0]), "is none of weights"),
        (lambda: linear.lp(A, Y, 0.5), "p must"),
        (lambda: linear.tradeoff(A, Y, 1, np.eye(2)), "F must"),
    ],
)
def test_errors(call, word):
    with pytest.raises((ValueError, TypeError), match=word):
        call()
