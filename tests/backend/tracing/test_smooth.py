import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit.backend.tracing.smooth import is_smooth

X = np.arange(5.0)


@pytest.mark.parametrize(
    ("function", "smooth"),
    [
        (lambda p: p[0] * jnp.exp(-p[1] * X), True),
        (lambda p: jnp.where(jnp.abs(X - 2) > 1, p[0], p[1] ** 2), True),
        (lambda p: jnp.where(p[1] < X, p[0] * (X - p[1]), 0), False),
        (lambda p: jnp.clip(X, *p), False),
        (lambda p: jnp.hypot(*p), False),
        (lambda p: jnp.interp(p, X, X**2), False),
    ],
)
def test_only_what_depends_on_the_parameters_can_have_a_kink(function, smooth):
    assert is_smooth(function, np.ones(2)) == smooth
