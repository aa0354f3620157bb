import jax
import mpmath
import numpy as np
import pytest
from scipy import special

import jaxfit as jf
from jaxfit.backend.tracing.faddeeva import voigt, voigt_profile, wofz


def test_w_over_the_upper_half_plane():
    rng = np.random.default_rng(0)
    z = 10 ** rng.uniform(-3, 3, 300) * np.exp(1j * np.pi * rng.random(300) ** 3)
    with mpmath.workdps(40):
        exact = [complex(mpmath.exp(-(a**2)) * mpmath.erfc(-1j * a)) for a in map(mpmath.mpc, z)]
    np.testing.assert_allclose(wofz(z), exact, rtol=3e-15)


def test_w_below_the_axis_and_at_infinity():
    z = np.append(np.random.default_rng(0).normal(0, 3, (2, 297)).T @ [1, 1j], [0, np.inf, np.nan])
    np.testing.assert_allclose(wofz(z), special.wofz(z), rtol=2e-13)


def test_the_profile_is_scipys_with_either_width_zero_or_negative():
    x, sigma = np.linspace(-9, 9, 25), np.array([1, 0, 0, 2, 1e-200, -3, 2])[:, None]
    gamma = np.array([1, 2, -2, 0, 1, 1, -1])[:, None]
    expected = special.voigt_profile(x, sigma, gamma)
    np.testing.assert_allclose(voigt_profile(x, sigma, gamma), expected, rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(voigt(x, -1, -1), expected[0], rtol=1e-13)


def test_derivatives_keep_their_digits_near_the_lorentzian_limit():
    def exact(x, sigma, gamma):
        z = (x + 1j * gamma) / (sigma * mpmath.sqrt(2))
        w = mpmath.exp(-(z**2)) * mpmath.erfc(-1j * z)
        return w.real / (sigma * mpmath.sqrt(2 * mpmath.pi))

    points = np.array([[0.7, sigma, 0.9] for sigma in (3, 0.3, 0.017, 0.015, 1e-4, 1e-7)])
    slopes = jax.jit(jax.vmap(jax.grad(lambda p: voigt(*p))))(points)
    with mpmath.workdps(60):
        expected = [
            [float(mpmath.diff(exact, tuple(p), n)) for n in np.eye(3, dtype=int).tolist()]
            for p in points
        ]
        curvature = float(mpmath.diff(exact, (0.7, 0.3, 0.9), (1, 1, 0)))
    np.testing.assert_allclose(slopes, expected, rtol=3e-9)
    second = jax.jit(jax.jacfwd(jax.jacfwd(lambda p: voigt(*p))))(points[1])
    assert second[0, 1] == pytest.approx(curvature, rel=1e-11)


def test_a_numpy_model_with_wofz_is_traced_point_by_point():
    def line(x, area, centre, sigma, gamma):
        return area * special.wofz((x - centre + 1j * gamma) / (sigma * 2**0.5)).real / sigma

    x = np.linspace(4e-7, 5e-7, 80)
    result = jf.fit(line, x, line(x, 3, 4.4e-7, 4e-9, 2e-9))
    np.testing.assert_allclose([*result.params.values()], [3, 4.4e-7, 4e-9, 2e-9], rtol=1e-8)
    assert result._traced.curve.pointwise
