"""Functions with a loop or a derivative rule: every mode works, and compiled code is reused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import ode

import jaxfit as jf
from jaxfit.backend.tracing.program import trace

T = np.linspace(0, 3, 8)


def forward_only(k):
    """exp(k), as a series."""

    def add(state):
        n, term, total = state
        return n + 1, term * k / n, total + term

    return lax.while_loop(lambda state: state[0] < 40, add, (1.0, 1.0, 0.0))[2]


@jax.custom_vjp
def reverse_only(k):
    return jnp.exp(k)


reverse_only.defvjp(lambda k: (reverse_only(k), k), lambda k, weight: (weight * reverse_only(k),))


@pytest.mark.parametrize("exp", [forward_only, reverse_only])
def test_each_mode_to_second_order(exp):
    traced = trace(lambda k, t: (t * exp(2 * k), jnp.argmax(t)), 0.3, T)

    def function(k):
        return traced.program(traced.scalars, [k, T, *traced.arrays])[0].sum()

    orders = jax.grad(function), jax.jacfwd(function), jax.hessian(function)
    found = jax.jit(lambda k: [derivative(k) for derivative in orders])(0.3)
    np.testing.assert_allclose(found, T.sum() * np.exp(0.6) * np.array([2, 2, 4]))


@pytest.mark.parametrize("exp", [forward_only, reverse_only])
def test_a_minimum_and_its_derivative(exp):
    def lowest(c):
        return jf.minimize(lambda k: exp(k) - c * k, 0.0).x

    np.testing.assert_allclose(jax.value_and_grad(lowest)(2.0), [np.log(2), 0.5])
    assert jf.least_squares(lambda k: T * exp(k) - 2 * T, 0.0).x == pytest.approx(np.log(2))


@pytest.mark.thorough
def test_residuals_from_an_ode_solver_with_only_an_adjoint():
    def residuals(k):
        return (
            ode.odeint(lambda y, _, k: -k * y, 1.0, T, k) - np.exp(-0.7 * T) + 0.01 * np.cos(9 * T)
        )

    exact = jf.least_squares(lambda k: residuals(0.7) + jnp.exp(-k * T) - np.exp(-0.7 * T), 1.0)
    solution = jf.least_squares(residuals, 1.0)
    assert solution.success and solution.x == pytest.approx(float(exact.x), rel=1e-6)


def with_jvp(k, rate):
    function = jax.custom_jvp(lambda k: k)
    function.defjvps(lambda tangent, value, k: rate * tangent)
    return function(k)


def with_vjp(k, rate):
    function = jax.custom_vjp(lambda k: k)
    function.defvjp(lambda k: (k, None), lambda _, weight: (rate * weight,))
    return function(k)


def with_root(k, rate):
    return lax.custom_root(lambda z: z - k, k, lambda f, z: z, lambda g, y: rate * y / g(1.0))


@pytest.mark.parametrize("function", [with_jvp, with_vjp, with_root])
def test_rules_are_equal_only_if_their_derivatives_are(function):
    first, same, other = (trace(lambda k: function(k, r), 1.0) for r in (2.0, 2.0, 3.0))  # noqa: B023
    assert first.program == same.program
    for traced, rate in (first, 2), (other, 3):
        slope = jax.grad(lambda k: traced.program(traced.scalars, [k])[0])(1.0)  # noqa: B023
        assert slope == rate
    assert first.program != other.program or not np.array_equal(first.scalars, other.scalars)


def test_a_shared_program_reads_the_rule_of_the_latest_trace():
    def traced_with(rates):
        function = jax.custom_vjp(lambda k: k)
        function.defvjp(lambda k: (k, None), lambda _, weight: (rates[0] * weight,))
        return trace(function, 1.0).program

    old = [5.0]
    first = traced_with(old)
    old[0] = 7.0
    assert traced_with([5.0]) == first
    assert jax.grad(lambda k: first(np.zeros(0), [k])[0])(1.0) == 5


def nested_solve(k):
    return jf.least_squares(lambda z: z**3 - k, 1.0).x


def with_diffrax(k):
    diffrax = pytest.importorskip("diffrax")
    term, adjoint = diffrax.ODETerm(lambda t, y, _: -k * y), diffrax.ForwardMode()
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.1, 1.0, adjoint=adjoint).ys


@pytest.mark.parametrize("function", [nested_solve, with_diffrax, jax.nn.relu])
def test_a_repeated_trace_gives_the_same_program(function):
    assert trace(function, 1.0).program == trace(function, 1.0).program
