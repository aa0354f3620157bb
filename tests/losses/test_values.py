import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special, stats

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3
ROBUST = {
    losses.huber: lambda r, s: r * r / 2 if abs(r) <= s else s * (abs(r) - s / 2),
    losses.soft_l1: lambda r, s: s * s * (mpmath.sqrt(1 + (r / s) ** 2) - 1),
    losses.cauchy: lambda r, s: s * s / 2 * mpmath.log(1 + (r / s) ** 2),
    losses.bisquare: lambda r, s: s * s / 6 * (1 - max(0, 1 - (r / s) ** 2) ** 3),
}


@pytest.mark.parametrize("p", [1, 1.5, 2, 7, np.inf])
def test_norms_match_numpy_at_any_scale(p):
    expected = np.linalg.norm(R.ravel(), p)
    both = jax.jit(jax.value_and_grad(losses.lp_norm))  # p is traced
    for scale in 1e-200, 1, 1e200:
        value, gradient = both(R * scale, p)
        np.testing.assert_allclose([value, losses.lp_norm(R * scale, p)], expected * scale, 1e-13)
        np.testing.assert_allclose(np.sum(gradient * R), expected, 1e-13)  # Euler's identity
    np.testing.assert_allclose(losses.lp_norm(R, p, axis=1), np.linalg.norm(R, p, 1), 1e-13)
    np.testing.assert_allclose(losses.lp_error(R, p), expected / R.size ** (1 / p), 1e-13)
    value, gradient = both(0 * R, p)
    assert value == 0 and not gradient.any()
    assert np.isnan(both(R * np.where(R > 3, np.nan, 1), p)[0])
    assert both(R * np.where(R > 3, np.inf, 1), p)[0] == np.inf


@pytest.mark.parametrize("loss", ROBUST)
def test_robust_losses_match_high_precision(loss):
    r = np.array([0, 1e-100, -1e-9, 0.3, -1.69, 1.71, -40, 1e200])
    with mpmath.workdps(600):
        rho, h = lambda r: ROBUST[loss](r, mpmath.mpf(1.7)), mpmath.mpf(10) ** -150
        points = list(map(mpmath.mpf, r))
        values = [float(rho(point)) for point in points]
        slopes = [float((rho(point + h) - rho(point - h)) / (2 * h)) for point in points]
    np.testing.assert_allclose(loss(r, 1.7, axis=()), values, 1e-13)
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(r, 1.7), slopes, 1e-10)
    assert jax.grad(jax.grad(loss))(0.0) == 1
    assert np.isnan(loss(np.nan)) and np.isnan(loss(1.0, -1.0))


def test_penalties():
    w, F, g = R[0], R[1:], R[1:, 0]
    for q in 0.5, 1, 2, 4:
        np.testing.assert_allclose(losses.penalty({"a": w, "b": F}, q), np.sum(abs(R) ** q))
        assert jax.grad(losses.penalty)(0.0, q) == 0
    assert losses.penalty(jnp.array([0, 2, -1]), 0) == 2
    np.testing.assert_allclose(losses.elastic_net(w, 0.8), 0.8 * abs(w).sum() + 0.1 * w @ w)
    objective = losses.penalised(losses.tikhonov, (3.0, losses.penalty))
    np.testing.assert_allclose(objective(w, F, g), np.sum((F @ w - g) ** 2) + 3 * w @ w)


def test_gaussian_and_poisson_likelihoods_match_scipy():
    y, mean, spread = R[0], R[1], abs(R[2])
    for sigma, used in (0.7, 0.7), (spread, spread), (None, np.sqrt(np.mean((y - mean) ** 2))):
        expected = -stats.norm.logpdf(y, mean, used).sum()
        np.testing.assert_allclose(losses.gaussian_nll(y, mean, sigma), expected)
    np.testing.assert_allclose(jax.jit(jax.grad(losses.gaussian_nll, 2))(2e200, 0, 1e200), -3e-200)
    counts, rate = np.array([0, 0, 3, 1000]), np.array([0, 2.0, 0.1, 990])
    value, gradient = jax.value_and_grad(losses.poisson_nll, 1)(counts, rate)
    np.testing.assert_allclose(value, -stats.poisson.logpmf(counts, rate).sum())
    np.testing.assert_allclose(gradient, [1, 1, -29, 1 - 1000 / 990])
    assert np.isnan([losses.poisson_nll(-1, 1.0), losses.gaussian_nll(0.0, 0.0, -1.0)]).all()


@pytest.mark.parametrize("scale", [1, 1e4])
def test_cross_entropies_match_scipy(scale):
    z, labels, chances = R * scale, np.array([0, 4, 2, 2]), special.softmax(R[::-1], 1)
    for given, y in (labels, np.eye(5)[labels]), (chances, chances):
        value, gradient = jax.value_and_grad(losses.cross_entropy)(z, given)
        np.testing.assert_allclose(value, -np.sum(y * special.log_softmax(z, 1)))
        np.testing.assert_allclose(gradient, special.softmax(z, 1) - y, atol=1e-14)
        value, gradient = jax.value_and_grad(losses.binary_cross_entropy)(z, y)
        expected = y * special.log_expit(z) + (1 - y) * special.log_expit(-z)
        np.testing.assert_allclose(value, -expected.sum())
        np.testing.assert_allclose(gradient, special.expit(z) - y, atol=1e-14)


@pytest.mark.parametrize("label", [-1, 5, 1.5, np.nan])
def test_a_label_out_of_range_is_nan_in_value_and_gradient(label):
    for loss, z in (losses.cross_entropy, R), (losses.binary_cross_entropy, R[:, 0]):
        value, gradient = jax.value_and_grad(loss)(z, np.array([0, 1, label, 1]))
        assert np.isnan(value) and np.isnan(gradient[2]).any()


def test_float32_stays_float32():
    r, labels = jnp.asarray(abs(R), jnp.float32), jnp.arange(4)
    values = [loss(r) for loss in (*ROBUST, losses.lp_norm, losses.elastic_net, losses.tikhonov)]
    values += [losses.gaussian_nll(r, 0.0, 2.0), losses.poisson_nll(labels, r[:, 0])]
    values += [losses.cross_entropy(r, labels), losses.binary_cross_entropy(r, r > 1)]
    assert [value.dtype for value in values] == [jnp.float32] * len(values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.lp_norm(R, 0.5), "p must be"),
        (lambda: losses.gaussian_nll(R[0], R[0, :, None], 1.0), "broadcast"),
        (lambda: losses.cross_entropy(R, np.arange(5)), "labels must have shape"),
        (lambda: losses.cross_entropy(R[0], np.ones(5, int)), "binary_cross_entropy"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_huge_constant_sigma_is_not_squared_under_jit():
    value = jax.jit(lambda y: losses.gaussian_nll(y, 0.0, 1e200))(np.array([1e200]))
    np.testing.assert_allclose(value, np.log(1e200) + (1 + np.log(2 * np.pi)) / 2)
