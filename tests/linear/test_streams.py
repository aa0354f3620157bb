"""Recursive least squares against the batch answer, and LMS against its definition."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from jaxfit import Status, linear

RNG = np.random.default_rng(0)
A, Y, WEIGHTS = RNG.normal(size=(70, 4)), RNG.normal(size=(70, 2)), RNG.uniform(0.5, 2, 70)
ROOT = np.sqrt(0.5 ** np.arange(70)[::-1, None])


def batch(count, forgetting, A=A):
    root = np.sqrt(WEIGHTS[:count] * forgetting ** np.arange(count)[::-1])[:, None]
    return np.linalg.lstsq(A[:count] * root, Y[:count] * root)[0]


@pytest.mark.parametrize("forgetting", [1.0, 0.9])
@pytest.mark.parametrize("design", [A, A[:, [0, 1, 1, 2]]])
def test_every_step_equals_the_batch(forgetting, design):
    fit = linear.recursive(design, Y, forgetting, weights=WEIGHTS, history=True)
    state = linear.recursive_init(4, outputs=2)
    for k in range(70):
        state = linear.recursive_update(state, design[k], Y[k], forgetting, weight=WEIGHTS[k])
        assert_allclose([state.coef, fit.history[k]], [batch(k + 1, forgetting, design)] * 2)
    assert state.success and np.array_equal(fit.coef, fit.history[-1])


def test_thousands_of_zero_rows():
    def padded(a, after):
        return np.concatenate([a, np.zeros((20000, *a.shape[1:])), after])

    before, after = np.linalg.lstsq(A * ROOT, Y * ROOT)[0].T
    fit = linear.recursive(padded(A, A), padded(Y[:, 0], Y[:, 1]), 0.5, history=True)
    assert_allclose(fit.history[20069], before, rtol=1e-9)
    assert_allclose(fit.coef, after)
    # One new row is fitted exactly, and moves the estimate as little as the old rows allow.
    gain = np.linalg.solve((A * ROOT).T @ (A * ROOT), A[0])
    assert_allclose(fit.history[20070], before + gain * (Y[0, 1] - A[0] @ before) / (A[0] @ gain))


@pytest.mark.parametrize("mix", [[0, 1, 0, 0], [0, 3, 0, 0], [0, 0.3, 0, 0.7], [0, 0, 1, 0]])
@pytest.mark.parametrize("later", [[1, 0, 0, 0], [1, 0.3, -2, 0.7]])
def test_directions_that_fall_silent_keep_their_estimates(mix, later):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(20140, 4))
    design[50:] = design[50:, :1] * later
    design[:, 2] = design @ mix
    clean = design @ [1, 2, 3, 4]
    fit = linear.recursive(design, clean + 1e-3 * rng.normal(size=20140), 0.9, history=True)
    assert np.abs(fit.history[50:] - np.linalg.lstsq(design, clean)[0]).max() < 0.02


@pytest.mark.thorough
@pytest.mark.parametrize("design", [A[:, [0, 1, 1, 2]], np.c_[A[:, :3], A[:, 0] + A[:, 1]]])
def test_zero_rows_with_dependent_columns(design):
    rows, y = np.pad(design, ((0, 3000), (0, 0))), np.pad(Y[:, 0], (0, 3000))
    state = jax.lax.scan(
        lambda state, sample: (linear.recursive_update(state, *sample, 0.5), None),
        linear.recursive_init(4),
        (rows, y),
    )[0]
    before = np.linalg.lstsq(design * ROOT, Y * ROOT)[0][:, 0]
    assert_allclose([state.coef, linear.recursive(rows, y, 0.5).coef], [before] * 2)


@pytest.mark.thorough
def test_units_conditioning_and_a_prior():
    design, units = np.vander(np.linspace(1, 1.01, 70), 4), 10.0 ** np.linspace(-150, 150, 4)
    found = linear.recursive(design * units, Y[:, 0]).coef * units
    assert_allclose(found, np.linalg.lstsq(design, Y[:, 0])[0], rtol=1e-6)
    ridge = np.linalg.solve(A.T @ A + 3 * np.eye(4), A.T @ Y[:, 0])
    assert_allclose(linear.recursive(A, Y[:, 0], lam=3.0).coef, ridge)


@pytest.mark.parametrize("lam", [0.0, 3.0])
@pytest.mark.thorough
def test_an_intercept_is_not_penalised(lam):
    y, faded = Y[:, 0] + 5, WEIGHTS * 0.99 ** np.arange(70)[::-1]
    fit = linear.recursive(A, y, 0.99, weights=WEIGHTS, intercept=True, lam=lam, history=True)
    peer = Ridge(lam * 0.99**70).fit(A, y, faded)
    assert_allclose(fit.predict(A), peer.predict(A))
    assert_allclose(fit.history[-1], peer.coef_)


@pytest.mark.thorough
def test_states_in_a_batch_fail_alone():
    update = jax.vmap(linear.recursive_update, (None, None, 0))
    states = update(linear.recursive_init(1), np.array([2.0]), np.array([4.0, np.nan]))
    assert_allclose(states.coef, [[2], [np.nan]])
    assert states.status.tolist() == [Status.CONVERGED, Status.BAD_DATA]
    with pytest.raises(ValueError, match=r"\(3,\)"):
        linear.recursive_update(linear.recursive_init(2), np.ones(3), 1.0)


def test_lms():
    coef = np.zeros(4)
    for a, y in zip(A, Y[:, 0], strict=True):
        coef += 0.05 * (y - a @ coef) * a
    assert_allclose(linear.lms(A, Y[:, 0], 0.05, history=True).history[-1], coef)
    assert_allclose(linear.lms(A, Y[:, 0], optimiser=optax.sgd(0.05)).coef, coef)
    assert_allclose(linear.lms(A * 1e9, A @ coef, epochs=50).coef * 1e9, coef)
    assert linear.lms(A, Y[:, 0], 2.0).status == Status.DIVERGED
