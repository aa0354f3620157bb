import jax
import mpmath
import numpy as np
import pytest

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3
ROBUST = {
    losses.huber: lambda r, s: r * r / 2 if abs(r) <= s else s * (abs(r) - s / 2),
    losses.soft_l1: lambda r, s: s * s * (mpmath.sqrt(1 + (r / s) ** 2) - 1),
    losses.cauchy: lambda r, s: s * s / 2 * mpmath.log(1 + (r / s) ** 2),
    losses.bisquare: lambda r, s: s * s / 6 * (1 - max(0, 1 - (r / s) ** 2) ** 3),
}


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
