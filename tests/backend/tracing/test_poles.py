"""Only a pole at zero makes the origin matter."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend.tracing.poles import poles
from jaxfit.backend.tracing.program import trace

T = np.arange(1.0, 5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda p: p[0] * jnp.exp(-((T - p[1]) ** 2) / (2 * p[2] ** 2)), [0, 0, 1]),
        (lambda p: jnp.log(p[0] * T) + (T / p[1]) ** p[2], [1, 1, 0]),
        (lambda p: p[0] / (p[1] + T) + p[2] ** -2, [0, 0, 1]),
        (lambda p: jnp.linalg.norm(p - T[1:]), [0, 0, 0]),
        (lambda p: (lambda a, b, c: a * jnp.sqrt(b) + c)(*p), [0, 1, 0]),
    ],
)
def test_which_parameters_have_one(function, expected):
    assert poles(trace(function, np.ones(3)).program, ((3,),)).tolist() == expected


@pytest.mark.parametrize("name", ["LevenbergMarquardt", "GaussNewton", "TrustRegion"])
def test_the_path_does_not_depend_on_the_origin(name):
    rng = np.random.default_rng(0)
    beacons, start = rng.uniform(-5, 5, (10, 2)), np.array([1.2, -1.2])
    ranges = np.linalg.norm([-3.6, 3.2] - beacons, axis=1) + rng.uniform(-0.5, 0.5, 10)

    def residual(x, beacons):
        return jnp.linalg.norm(x - beacons, axis=1) - ranges

    options = {"solver": getattr(jf.solvers, name)(max_steps=30), "history": True}
    near, far = (jf.least_squares(residual, start + o, (beacons + o,), **options) for o in (0, 20))
    assert near.success and near.steps == far.steps
    np.testing.assert_allclose(near.history.x, far.history.x - 20, atol=1e-3)
    if name == "GaussNewton":
        x = start
        for found in near.history.x[1:4]:
            lengths = np.linalg.norm(x - beacons, axis=1)
            x = x - np.linalg.lstsq((x - beacons) / lengths[:, None], lengths - ranges)[0]
            np.testing.assert_allclose(found, x, rtol=1e-10)
