import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxfit.selection import kl_divergence, kl_from_samples, pareto_front, region_errors

GRID = np.linspace(-6, 6, 1201)
P = stats.norm.pdf(GRID)
EXACT = 1.0625 + np.log(0.8)


def test_the_front_is_what_nothing_dominates():
    for seed in range(50):
        error, size = np.random.default_rng(seed).integers(0, 6, (2, 12)).astype(float)
        error[seed % 12], size[seed % 5] = np.nan, np.nan
        as_good = (error <= error[:, None]) & (size <= size[:, None])
        beaten = (as_good & ~as_good.T).any(1)
        assert_array_equal(pareto_front(error, size), ~beaten & ~np.isnan(error + size))


def test_errors_inside_and_outside_the_training_range():
    x = np.linspace(0, 8, 20)
    predictions = x**2 + np.random.default_rng(0).normal(size=(3, 20))
    errors = region_errors(predictions, x**2, x, x[[9, 2, 5]])
    inside = (x >= x[2]) & (x <= x[9])
    for ours, part in zip(errors, (inside, ~inside), strict=True):
        misfit = np.linalg.norm((predictions - x**2)[:, part], axis=1)
        assert_allclose(ours, misfit / np.linalg.norm(x[part] ** 2))
    assert np.isnan(region_errors(predictions, x**2, x, x[[0, 1, -1]]).extrapolation).all()


def test_divergences_of_densities():
    others = stats.norm(1, 0.8), stats.norm(0, 10), stats.uniform(-0.5, 5)
    q = np.array([other.pdf(GRID) for other in others])
    assert_allclose(kl_divergence(P, q, GRID), [EXACT, np.log(10) - 0.495, np.inf], 1e-6)
    assert_allclose(kl_divergence(3 * P, 2 * q, GRID, normalise=True)[0], EXACT, 1e-6)
    with pytest.raises(ValueError, match="normalise=True"):
        kl_divergence(P, 2 * q, GRID)
    assert np.isnan(jax.jit(kl_divergence)(P, -q, GRID)).all()


def test_divergences_of_samples():
    rng = np.random.default_rng(0)
    p, q, flat = rng.normal(size=10_000), rng.normal(1, 0.8, 10_000), rng.uniform(-0.5, 4.5, 10_000)
    assert abs(kl_from_samples(p, q) - EXACT) < 0.1 and kl_from_samples(p, flat) == np.inf
    edges = np.linspace(-1, 2, 22)
    counts = [np.histogram(a, [-np.inf, *edges, np.inf])[0] for a in (p, q, flat)]
    assert_allclose(kl_from_samples(p, q, edges), stats.entropy(*counts[:2]))
    floored = stats.entropy(counts[0], np.maximum(counts[2], 0.5))
    assert_allclose(kl_from_samples(p, flat, edges, floor=0.5), floored)
    with pytest.raises(ValueError, match="must be finite"):
        kl_from_samples(np.where(p > 3, np.nan, p), q, edges)
    # Mostly zeros: every edge is zero, and the rest must not share their bin.
    rare, rarer = (1.0 * (np.arange(10_000) < count) for count in (400, 100))
    assert_allclose(kl_from_samples(rare, rarer), stats.entropy([96, 4], [99, 1]))
