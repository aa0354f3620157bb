"""Design matrices, against NumPy, SciPy and scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, special, stats
from sklearn.preprocessing import PolynomialFeatures

from jaxfit import basis

X = np.random.default_rng(0).uniform(-2, 3, (9, 3))


@pytest.mark.parametrize("degree", [0, 1, 4])
def test_polynomials(degree):
    assert_allclose(basis.polynomial(X[:, 0], degree), np.vander(X[:, 0], degree + 1, True))
    peer = PolynomialFeatures(degree).fit(X)
    assert_allclose(basis.polynomial(X, degree), peer.transform(X))
    assert_allclose(basis.exponents(3, degree), peer.powers_)


def test_chebyshev():
    found = basis.chebyshev(X[:, :2], 5, domain=([-2, -4], [3, 4]))
    t, powers = (X[:, :2] - [0.5, 0]) / [2.5, 4], basis.exponents(2, 5)
    assert_allclose(found, special.eval_chebyt(powers, t[:, None]).prod(-1), atol=1e-13)


def test_local_bases():
    x, centres, widths = X[:, :1], np.array([-1.0, 2.0]), np.array([0.5, 2.0])
    bell = stats.norm.pdf(x, centres, widths) * widths * np.sqrt(2 * np.pi)
    assert_allclose(basis.gaussian(x, centres, widths, constant=True), np.c_[np.ones(9), bell])
    assert_allclose(basis.sigmoidal(x, centres, 1e-4), special.expit((x - centres) / 1e-4))
    assert_allclose(basis.gaussian(X, X[:1], 2)[:, 0], np.exp(-np.sum((X - X[0]) ** 2, 1) / 8))


def test_fourier_is_orthogonal_far_from_zero():
    design = basis.fourier(2.0**40 + np.arange(16), 3, period=16)
    assert_allclose(design.T @ design, np.diag([16] + [8] * 6), atol=1e-13)
    assert_allclose(design[1, 3:5], [0.5**0.5] * 2)


def test_lags_filter():
    taps = np.array([1.0, -2.0, 0.5])
    filtered = signal.lfilter(taps, 1, X[:, 0])
    assert_allclose(basis.lagged(X[:, 0], 2) @ taps, filtered)
    assert_allclose(basis.lagged(X[:, 0], 2, trim=True) @ taps, filtered[2:])
    assert_allclose(basis.lagged(X, 1)[4], np.r_[X[4], X[3]])


def test_transformations_and_dtypes():
    assert_allclose(jax.jacobian(lambda x: basis.polynomial(x[None], 2)[0])(0.0), [0, 1, 0])
    assert np.isnan(jax.jit(lambda width: basis.gaussian([1.0], [0.0], width))(0.0))
    single = X.astype(np.float32)
    for make in (
        lambda x: basis.chebyshev(x, 2, (0, 1)),
        lambda x: basis.gaussian(x, [0.0, 1.0, 2.0], 1.0),
        lambda x: basis.fourier(x, 1),
        lambda x: basis.lagged(x, 2),
    ):
        batch = jax.jit(jax.vmap(make))(single)
        assert (batch.shape, batch.dtype) == ((9, 3, 3), np.float32)
    assert basis.polynomial([10**6], 4)[0, 4] == pytest.approx(1e24)


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: basis.polynomial(X[None], 2), r"\(1, 9, 3\)"),
        (lambda: basis.polynomial(X, 1.5), "degree"),
        (lambda: basis.gaussian(X, [0, 1], 1), "centres"),
        (lambda: basis.gaussian(X[:, 0], [0, 1], [1, 2, 3]), "width"),
        (lambda: basis.gaussian(X[:, 0], [0, 1], [1, 0]), "width must not be zero"),
        (lambda: basis.fourier(X[:, 0], 1, 0), "period"),
        (lambda: basis.fourier(X, 1), r"\(9, 3\)"),
        (lambda: basis.lagged(X, 9, trim=True), "no rows"),
    ],
)
def test_errors(call, word):
    with pytest.raises(ValueError, match=word):
        call()
