"""Data of many lengths share compiled programs, and the padding changes no answer."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxfit as jf

LENGTHS = 70, 90, 111, 200  # the first is compiled as it is, and the second for all the others


def decay(x, a, k):
    return a * np.exp(-k * x)


def curves(points):
    rng, x = np.random.default_rng(points), np.linspace(0, 4, points)
    return x, decay(x, 2, 1) + rng.normal(0, 0.05, (3, points)), rng.uniform(1, 2, points) / 20


def one_fit(points):
    x, (y, *_), sigma = curves(points)
    best, covariance = optimize.curve_fit(decay, x, y, [1, 1], sigma, True)
    fit = jf.fit(decay, x, y, [1, 1], sigma=sigma)
    assert_allclose(fit.covariance, covariance, rtol=1e-4)
    assert_allclose(fit.predict(x), decay(x, *best), rtol=1e-5)
    lower, upper = fit.band(x)
    assert_allclose(upper[0] - lower[0], 2 * 1.959964 * covariance[0, 0] ** 0.5, rtol=1e-4)


def masked_batch(points):
    x, y, sigma = curves(points)
    y[1, ::3] = np.nan
    fits = jf.fit_batch(decay, x, y, [1, 1], sigma=sigma, nan_policy="omit")
    for i, (row, kept) in enumerate(zip(y, np.isfinite(y), strict=True)):
        best, covariance = optimize.curve_fit(decay, x[kept], row[kept], [1, 1], sigma[kept], True)
        assert_allclose([fits.params["a"][i], fits.params["k"][i]], best, rtol=1e-5)
        assert_allclose(fits.covariance[i], covariance, rtol=1e-4)
        assert fits.points[i] == kept.sum()


def regressions(points):
    x, (y, *_), _ = curves(points)
    A = np.c_[x, x**2]
    design = np.c_[A, np.ones(points)]
    coef, (rss,), *_ = np.linalg.lstsq(design, y)
    fit = jf.linear.lstsq(A, y, intercept=True)
    assert_allclose(fit.coef, coef[:2])
    assert_allclose(
        fit.stderr**2, rss / (points - 3) * np.diag(np.linalg.inv(design.T @ design))[:2]
    )
    assert_allclose(fit.predict(A), design @ coef)
    hat = A @ np.linalg.solve(A.T @ A + np.eye(2), A.T)
    left_out = jf.linear.ridge_path(A, y, [1.0]).loo_residuals
    assert_allclose(left_out, [(y - hat @ y) / (1 - np.diag(hat))])


@pytest.mark.thorough
@pytest.mark.parametrize("work", [one_fit, masked_batch, regressions])
def test_a_loop_over_lengths_soon_compiles_no_more(work, compilations):
    counts = []
    for points in LENGTHS:
        work(points)
        counts.append(len(compilations))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize(
    "model",
    [lambda x, a: a * x / len(x), lambda x, a: a * x / x.size, lambda x, a: a * x / np.size(x)],
)
def test_a_model_that_reads_the_length_sees_the_true_one(model):
    for points in 5, 9:
        x = np.arange(1.0, points + 1)
        fit = jf.fit(model, x, x, [1])
        assert_allclose(fit.params["a"], points)
        assert_allclose(fit.predict(x), x)


def test_a_slice_that_is_empty_at_the_first_length():
    def gated(x, a):
        return (a * jnp.asarray(x)).at[50:].set(0.0)

    for points in 40, 80:
        x = np.arange(1.0, points + 1)
        assert_allclose(jf.fit(gated, x, 3 * x * (x <= 50), [1]).params["a"], 3)
