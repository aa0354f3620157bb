"""The compiled formulas give NumPy's and SciPy's values over the whole range of floats."""

import jax
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxfit.backend.tracing.elementary import REPLACEMENTS

rng = np.random.default_rng(0)
EDGES = np.array([0, 0.5, 1, 1 - 2e-16, 1 + 3e-16, 2, 3, 710, 1e300, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])
SIZES = np.concatenate([10 ** rng.uniform(-290, 300, 2000), 10 ** rng.uniform(-3, 3, 4000)])
VALUES = np.concatenate([EDGES, SIZES, -SIZES])
UNARY = "acos acosh asin asinh cbrt cosh erf sinh".split()


def own(name):
    return REPLACEMENTS[getattr(lax, f"{name}_p")]


@pytest.mark.parametrize("name", [*UNARY, "rsqrt", "tan"])
def test_values(name):
    x = VALUES[~(abs(VALUES) > 1e5)] if name == "tan" else VALUES
    with np.errstate(all="ignore"):
        expected = 1 / np.sqrt(x) if name == "rsqrt" else getattr(np, name, special.erf)(x)
    np.testing.assert_allclose(jax.jit(own(name))(x), expected, 1e-15)


def test_digamma():
    x = VALUES[(abs(VALUES) > 1e-200) & (VALUES > -1e3) & np.isfinite(VALUES)]
    x = x[(x > 0) | (abs(x - x.round()) > 0.01)]
    np.testing.assert_allclose(jax.jit(own("digamma"))(x), special.digamma(x), 1e-13, 5e-15)
    assert np.isnan(jax.jit(own("digamma"))(np.array([0.0, -3.0]))).all()


@pytest.mark.parametrize("name", ["atan2", "pow"])
def test_every_pair_of_edges(name):
    a, b = (side.ravel() for side in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    np.testing.assert_allclose(jax.jit(own(name))(a, b), expected, 1e-13, 1e-307)


def test_an_angle():
    y, x = rng.permutation(VALUES), VALUES
    np.testing.assert_allclose(jax.jit(own("atan2"))(y, x), np.atan2(y, x), 5e-16, 1e-307)


def test_a_power_errs_no_more_than_its_base_could_by_rounding():
    base = SIZES
    exponent = rng.uniform(-1, 1, base.size) * np.minimum(20, 600 / abs(np.log(base)))
    error = abs(jax.jit(own("pow"))(base, exponent) / base**exponent - 1)
    assert (error < 4e-16 * (2 + abs(exponent))).all()
    near_one = jax.jit(own("pow"))(np.array([1 + 1e-10]), 1e10)
    np.testing.assert_allclose(near_one, (1 + 1e-10) ** 1e10, 1e-15)


@pytest.mark.parametrize("name", [*UNARY, *"atan2 digamma lgamma rsqrt tan".split()])
def test_two_derivatives_agree_with_those_of_jax(name):
    def derivatives(function):
        slope = jax.grad((lambda x: function(x, 0.3 - x)) if name == "atan2" else function)
        x = np.linspace(0.1, 0.9, 5) + (name == "acosh")
        return jax.jit(jax.vmap(jax.value_and_grad(slope)))(x)

    np.testing.assert_allclose(derivatives(own(name)), derivatives(getattr(lax, name)), 1e-12)
