"""Other libraries' pytrees and control flow. `docs/jax.md` has the runnable examples."""

import jax
import numpy as np
import pytest

import jaxfit as jf


def test_an_equinox_module_is_a_start():
    eqx = pytest.importorskip("equinox")
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(30, 1))
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    solution = jf.minimize(lambda model: jf.losses.lp_norm(jax.vmap(model)(x) - y), model)
    expected = np.linalg.lstsq(np.c_[x, np.ones(30)], y)[0]
    assert solution.success
    np.testing.assert_allclose(np.append(solution.x.weight, solution.x.bias), expected[:, 0], 1e-8)


@pytest.mark.thorough
def test_a_rate_is_recovered_through_a_diffrax_ode():
    diffrax = pytest.importorskip("diffrax")
    t = np.linspace(0, 2, 9)

    def residual(rate):
        term, saveat = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.SaveAt(ts=t)
        path = diffrax.diffeqsolve(
            term,
            diffrax.Heun(),
            0,
            2,
            0.01,
            1.0,
            rate,
            saveat=saveat,
            adjoint=diffrax.ForwardMode(),
            max_steps=256,
        )
        return path.ys - np.exp(-0.7 * t)

    solution = jf.least_squares(residual, 0.2)
    assert solution.success and abs(solution.x - 0.7) < 1e-4
