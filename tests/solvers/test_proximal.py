"""Exact zeros and projections, against scikit-learn, SciPy and differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax import projections
from scipy import optimize
from sklearn import linear_model

import jaxfit as jf
from jaxfit.backend.tracing.l1 import l1_path
from jaxfit.backend.tracing.program import trace
from jaxfit.losses import elastic_net, l1, penalised

thorough = pytest.mark.thorough
RNG = np.random.default_rng(0)
A = RNG.normal(size=(50, 20)) + 0.5 * RNG.normal(size=(50, 1))
Y = A[:, :3] @ [2.0, -1.0, 0.5] + 0.1 * RNG.normal(size=50)
PRECISE = {"tol": 1e-14, "max_iter": 100_000}


def loss(w, A=A):
    return jnp.mean((A @ w - Y) ** 2) / 2


def assert_same(found, expected):
    np.testing.assert_array_equal(found == 0, expected == 0)
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.parametrize("ratio", [1.0, pytest.param(0.6, marks=thorough)])
def test_zeros_are_exact(ratio):
    penalty = l1 if ratio == 1 else functools.partial(elastic_net, l1_ratio=ratio)
    for weight in 0.1, 1e-3, 100.0:
        peer = linear_model.ElasticNet(weight, l1_ratio=ratio, fit_intercept=False, **PRECISE)
        found = jf.minimize(penalised(loss, (weight, penalty)), np.ones(20))
        assert found.success
        assert_same(found.x, peer.fit(A, Y).coef_)


@thorough
def test_a_logistic_loss_with_a_free_intercept():
    def objective(p):
        return jf.losses.binary_cross_entropy(A @ p["w"] + p["b"], Y > 1) + 2 * l1(p["w"])

    found = jf.minimize(objective, {"w": np.zeros(20), "b": 0.0})
    slopes = jax.grad(lambda p: objective(p) - 2 * l1(p["w"]))(found.x)
    w, used = found.x["w"], found.x["w"] != 0
    assert found.success and 0 < used.sum() < 10 and abs(slopes["b"]) < 1e-8
    np.testing.assert_allclose(slopes["w"][used], -2 * np.sign(w[used]), rtol=1e-7)
    assert np.all(abs(slopes["w"][~used]) < 2)


@thorough
def test_bounds_and_units():
    units = 10.0 ** np.random.default_rng(1).uniform(-3, 3, 20)
    expected = linear_model.Lasso(0.05, fit_intercept=False, positive=True, **PRECISE).fit(A, Y)
    objective = penalised(lambda w: loss(w / units), (0.05, lambda w: l1(w / units)))
    found = jf.minimize(objective, np.zeros(20), bounds=(0, None))
    assert found.success
    assert_same(found.x / units, expected.coef_)


@thorough
def test_more_weights_than_data():
    wide = np.hstack([A, np.random.default_rng(1).normal(size=(50, 1480))])
    found = jf.minimize(penalised(loss, (0.02, l1)), np.zeros(1500), (wide,))
    assert found.success
    assert_same(
        found.x, linear_model.Lasso(0.02, fit_intercept=False, **PRECISE).fit(wide, Y).coef_
    )


@thorough
def test_derivatives_are_those_of_the_lasso():
    def weights(weight):
        return jf.minimize(penalised(loss, (weight, l1)), jnp.zeros(20)).x

    w = weights(0.1)
    expected, used = np.zeros(20), A[:, w != 0]
    expected[w != 0] = -np.linalg.solve(used.T @ used / 50, np.sign(w[w != 0]))
    assert_same(jax.jit(jax.jacrev(weights))(0.1), expected)


def test_only_a_linear_term_in_single_entries_counts():
    def counts(term):
        return bool(l1_path(trace(lambda w: loss(w) + term(w), np.ones(20)).program, 1))

    assert counts(lambda w: 2 * l1(w[1:] * 3)) and counts(elastic_net)
    assert not counts(lambda w: l1(jnp.diff(w))) and not counts(lambda w: l1(w) ** 2)
    assert not counts(lambda w: l1(w) * w[0]) and not counts(jf.losses.penalty)


def on_simplex(total):
    solver = jf.solvers.Proximal(lambda w: projections.projection_simplex(w, total))
    return jf.minimize(loss, jnp.zeros(20), solver=solver)


def test_the_simplex():
    found = on_simplex(1.5)
    expected = optimize.nnls(np.vstack([A, np.full(20, 1e6)]), np.append(Y, 1.5e6))[0]
    assert found.success
    assert_same(found.x, expected)
    with pytest.raises(ValueError, match="bounds or a projection"):
        jf.minimize(loss, Y[:20], solver=jf.solvers.Proximal(jnp.abs), bounds=(0, 1))


@thorough
def test_derivatives_through_a_projection():
    def in_ball(radius):
        solver = jf.solvers.Proximal(lambda w: projections.projection_l2_ball(w, radius))
        return jf.minimize(loss, jnp.ones(20), solver=solver)

    for solve in on_simplex, in_ball:

        def ends(size, solve=solve):
            return jnp.append((found := solve(size)).x, found.value)

        expected = (ends(1.5 + 1e-5) - ends(1.5 - 1e-5)) / 2e-5
        np.testing.assert_allclose(jax.jacrev(ends)(1.5), expected, atol=1e-5)


@thorough
def test_a_kink_in_the_loss_is_no_success():
    solver = jf.solvers.Proximal(projections.projection_non_negative, max_steps=3000)
    found = jf.minimize(lambda w: jnp.abs(A @ w - Y).sum(), np.ones(20), solver=solver)
    assert not found.success


def test_a_maximum_or_a_saddle_on_a_set_is_left():
    solver = jf.solvers.Proximal(lambda w: w / jnp.maximum(1, jnp.linalg.norm(w)))
    for curvatures in np.array([[-1.0, -2, -3], [4, 1, -3]]):
        end = jf.minimize(lambda w, c: c @ w**2, np.zeros(3), (curvatures,), solver=solver)
        assert end.success and end.value == pytest.approx(-3)
        np.testing.assert_allclose(abs(end.x), [0, 0, 1], atol=1e-9)


def test_a_penalised_loss_keeps_its_aux():
    target = np.array([0.3, 2.0])
    objective = jf.losses.penalised(
        lambda w: (jnp.sum((w - target) ** 2), 2 * w), (1.0, jf.losses.l1)
    )
    end = jf.minimize(objective, np.ones(2), has_aux=True)
    assert end.success and end.aux[0] == 0 and end.aux[1] == pytest.approx(3)


@pytest.mark.parametrize(("dtype", "stiffness"), [(np.float32, 1e8), (np.float64, 1e12)])
def test_a_narrow_valley_on_a_set_is_no_false_success(dtype, stiffness):
    weights, answer = np.array([[stiffness, 1, 1, 1], [0.25, 0.1, 0.6, 0.9]], dtype)
    solver = jf.solvers.Proximal(lambda w: jnp.maximum(w, 0), max_steps=300)
    end = jf.minimize(lambda w: weights @ (w - answer) ** 2, np.full(4, 0.4, dtype), solver=solver)
    assert not end.success or np.abs(end.x - answer).max() < 1e-3


@pytest.mark.thorough
def test_many_features_in_unlike_units():
    rng, units = np.random.default_rng(0), np.logspace(0, 5, 150)
    A = rng.normal(size=(400, 150)) * units
    y = A[:, ::30] @ (3 / units[::30]) + rng.normal(size=400)
    objective = jf.losses.penalised(lambda w: jnp.sum((A @ w - y) ** 2) / 2, (40.0, jf.losses.l1))
    end = jf.minimize(objective, np.zeros(150))
    slope, used = A.T @ (y - A @ end.x) / 40, end.x != 0
    assert end.success and not used.all() and np.all(abs(slope[~used]) <= 1)
    np.testing.assert_allclose(slope[used], np.sign(end.x[used]), rtol=1e-6)


def by_callback(w):
    return jax.pure_callback(lambda w: np.maximum(w, 0), w, w, vmap_method="sequential")


@thorough
@pytest.mark.parametrize(
    ("projection", "solvable"),
    [
        (projections.projection_non_negative, 1e6),
        (projections.projection_simplex, 1e6),
        (by_callback, 1e2),
    ],
)
def test_a_slanting_valley_on_a_set_in_float32(projection, solvable):
    rng, solver = np.random.default_rng(1), jf.solvers.Proximal(projection, max_steps=8000)
    turn, answer = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.uniform(0.2, 1, 40)
    answer, start = (answer / answer.sum()).astype("f4"), np.full(40, 1 / 40, "f4")
    for condition in 1e2, 1e4, 1e5, 1e6, 1e7:
        root = (np.geomspace(1, condition, 40)[:, None] ** 0.5 * turn).astype("f4")
        end = jf.minimize(
            lambda w, root: jnp.sum((root @ (w - answer)) ** 2) + 1, start, (root,), solver=solver
        )
        assert end.success or condition > solvable
        assert not end.success or np.abs(end.x - answer).max() < 1e-3 * answer.max()


@thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_level_valley_on_a_set_succeeds(dtype):
    twice, y = np.hstack([A, A]).astype(dtype), Y.astype(dtype)
    solver = jf.solvers.Proximal(projections.projection_non_negative)
    end = jf.minimize(lambda w: jnp.sum((twice @ w - y) ** 2), np.zeros(40, dtype), solver=solver)
    assert end.success
    np.testing.assert_allclose(end.x[:20] + end.x[20:], optimize.nnls(A, Y)[0], atol=1e-4)


def test_abs_written_by_hand():
    peer = linear_model.Lasso(0.1, fit_intercept=False, **PRECISE).fit(A, Y)
    found = jf.minimize(lambda w: loss(w) + 0.1 * jnp.sum(jnp.abs(w)), np.zeros(20))
    assert found.success
    assert_same(found.x, peer.coef_)


@thorough
def test_other_uses_of_abs():
    target = np.array([0.3, 2.0])
    rewarded = jf.minimize(lambda w: w @ w - jnp.abs(w).sum(), np.zeros(4))
    assert rewarded.success and abs(rewarded.x) == pytest.approx(0.5)
    both = jf.minimize(lambda w: jnp.sum(abs(w) ** 2 - 2 * target * w) + l1(w), np.ones(2))
    assert both.success and both.x[0] == 0 and both.x[1] == pytest.approx(1.5)
