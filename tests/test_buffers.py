"""Refilling a NumPy array after a call returns must not change that call's answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_cases import thorough

import jaxfit as jf
from jaxfit.fitting.chunks import padded

X = np.linspace(1, 2, 4096)
A = np.c_[X, X**2]
CALLS = {
    "minimize": lambda y: jf.minimize(lambda p: jnp.sum((p - y) ** 2), 0.0),
    "least_squares": lambda y: jf.least_squares(lambda p, y: p - y, 0.0, (y,)),
    "lstsq": lambda y: jf.linear.lstsq(A, y),
    "loss": lambda y: jf.losses.cauchy(y),
    "basis": lambda y: jf.basis.gaussian(y, X[::64], 1.0),
}
MORE = {
    "errors": lambda y: jf.uncertainty.standard_errors(lambda p, y: p - y, 0.0, (y,)),
    "polyfit": lambda y: jf.linear.polyfit(X, y, 2),
    "neighbours": lambda y: jf.linear.nearest_neighbours(A, y, A[:100]),
    "norm": lambda y: jf.losses.lp_norm(y, 3),
    "arima": lambda y: jf.timeseries.arima(y, (1, 0, 0)),
    "identify": lambda y: jf.timeseries.identify(X, y, 2),
    "box": lambda y: jf.ensemble.box(y),
    "pareto": lambda y: jf.selection.pareto_front(y, X),
    "cross_validate": lambda y: jf.selection.cross_validate(jf.linear.lstsq, A, y),
}


@pytest.mark.usefixtures("each_mode")
@pytest.mark.parametrize("name", [*CALLS, *map(thorough, MORE)])
def test_an_answer_survives_the_refilling_of_its_input(name):
    call, values = (CALLS | MORE)[name], np.random.default_rng(0).normal(size=X.size)
    expected = jax.device_get(jax.tree.leaves(call(values)))
    for _ in range(10):
        buffer = padded(values, len(values))  # aligned, so that JAX would not copy it
        answer = call(buffer)
        buffer[:] = 7
        np.testing.assert_equal(jax.device_get(jax.tree.leaves(answer)), expected)
