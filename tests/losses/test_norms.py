import jax
import numpy as np
import pytest

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3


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
