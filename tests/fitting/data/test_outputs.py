import cmath

import lmfit
import numpy as np
import pytest
from agreement import assert_agrees

import jaxfit as jf

W, T = np.logspace(0, 5, 40), np.linspace(0, 8, 25)


def impedance(x, r0, r, tau):
    return r0 + r / (1 + 1j * x * tau)


def resonator(x, f0, q, depth, phase):
    return 1 - depth * np.exp(1j * phase) / (1 + 2j * q * (x / f0 - 1))


def species(x, a, k):
    return np.array([a * np.exp(-k * x), a - a * np.exp(-k * x)])


def noisy(curve, size, *batch):
    real, imaginary = np.random.default_rng(0).normal(0, size, (2, *batch, *curve.shape))
    return curve + real + (1j * imaginary if np.iscomplexobj(curve) else 0)


@pytest.mark.parametrize(
    "model, x, truth, noise",
    [
        (impedance, W, {"r0": 10, "r": 200, "tau": 3e-3}, 1),
        (
            resonator,
            np.linspace(4.999e9, 5.001e9, 201),
            {"f0": 5.0002e9, "q": 2e4, "depth": 0.7, "phase": 0.3},
            0.02,
        ),
        (species, T, {"a": 2, "k": 0.6}, 0.03),
    ],
)
def test_agrees_with_lmfit_from_no_start(model, x, truth, noise):
    y = noisy(model(x, **truth), noise)
    result = jf.fit(model, x, y)
    peer = lmfit.Model(model).fit(y, x=x, **truth, fit_kws={"epsfcn": 1e-16}).params.values()
    assert_agrees(result, [p.value for p in peer], [p.stderr for p in peer])
    np.testing.assert_allclose(result.predict(x), model(x, **result.params), 1e-9)
    np.testing.assert_array_equal(result.data.y, y)


@pytest.mark.parametrize(
    "model, x, truth", [(impedance, W, (10, 200, 3e-3)), (species, T, (2, 0.6))]
)
def test_a_batch_is_its_fits(model, x, truth):
    y = noisy(model(x, *truth), 0.1, 2, 3)
    y[1, 2, ..., 4] = np.nan
    batch = jf.fit_batch(model, x, y, nan_policy="omit")
    alone = jf.fit(model, x, y[1, 2], nan_policy="omit")
    assert batch[1, 2].params == pytest.approx(alone.params, 1e-6)
    assert batch.dof[1, 2] == alone.dof == batch.dof[0, 0] - 2
    np.testing.assert_allclose(batch.band(x)[1][1, 2], alone.band(x)[1], 1e-5, 1e-8)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
def test_a_quality_factor_is_found_in_a_narrow_band(seed):
    x, rng = np.linspace(4.999e9, 5.001e9, 401), np.random.default_rng(seed)
    curve = 0.8 * np.exp(0.7j) * resonator(x, rng.uniform(4.9995e9, 5.0005e9), 3e4, 0.6, 0)
    model = "a*exp(1j*phi)*(1 - (Q/Qc)/(1 + 2j*Q*(x/f0 - 1)))"
    assert jf.fit(model, x, noisy(curve, 0.01)).params["Q"] == pytest.approx(3e4, 0.05)


def test_a_complex_sigma_weighs_each_part():
    y = noisy(impedance(W, 10, 200, 3e-3), 1)
    result = jf.fit(impedance, W, y, sigma=1 + 4j)
    left = y - result.predict(W)
    assert result.rss == pytest.approx(np.sum(left.real**2 + left.imag**2 / 16))


def test_a_complex_function_need_not_be_traceable():
    y = noisy(impedance(W, 10, 200, 3e-3), 1)
    found = jf.fit(lambda x, a, b, c: impedance(x, a, cmath.sqrt(b), c), W, y, [5, 3e4, 1e-3])
    assert found.params["b"] == pytest.approx(jf.fit(impedance, W, y).params["r"] ** 2, 1e-6)
