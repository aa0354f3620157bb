import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3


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


def test_a_huge_constant_sigma_is_not_squared_under_jit():
    value = jax.jit(lambda y: losses.gaussian_nll(y, 0.0, 1e200))(np.array([1e200]))
    np.testing.assert_allclose(value, np.log(1e200) + (1 + np.log(2 * np.pi)) / 2)
