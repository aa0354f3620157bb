import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

T = np.linspace(0, 3, 12)
Y = 2 * np.exp(-T) + np.random.default_rng(0).normal(0, 0.3, 12)  # Gauss–Newton would be off


def differences(function, theta, step=1e-5):
    moves = np.eye(len(theta)) * step
    return np.transpose([function(theta + h) - function(theta - h) for h in moves]) / (2 * step)


@pytest.mark.parametrize("squares", [True, False], ids=["least_squares", "minimize"])
def test_arguments_closures_and_bounds_match_differences_in_both_modes(squares):
    @jax.jit
    def fitted(theta):
        def residual(p, y):
            return p["a"] * jnp.exp(-p["k"] * T * theta[1]) - y

        def objective(p, y):
            return jnp.sum(residual(p, y) ** 2) / 2

        solve, function = (jf.least_squares, residual) if squares else (jf.minimize, objective)
        bounds = None, {"a": None, "k": theta[2]}
        solution = solve(function, {"a": 1.0, "k": 0.1}, (Y + theta[0] * T,), bounds=bounds)
        return jnp.stack([solution.x["a"], solution.x["k"], solution.value])

    both = jax.jit(jax.vmap(lambda t: (jax.jacfwd(fitted)(t), jax.jacrev(fitted)(t))))
    thetas = np.array([[0.0, 1.0, 5.0], [0.0, 1.0, 0.5], [np.nan, 1.0, 5.0]])
    for jacobians in both(thetas):
        for theta, jacobian in zip(thetas[:2], jacobians, strict=False):
            np.testing.assert_allclose(jacobian, differences(fitted, theta), 1e-5, 1e-7)
        np.testing.assert_array_equal(jacobians[1][1], [0, 0, 1])  # k moves with its bound
        assert np.isnan(jacobians[2][:, :2]).all()


def test_a_step_limit_gives_nan_and_units_do_not_matter():
    def root(c, scale, steps):
        solver = jf.solvers.Newton(max_steps=steps)
        units = np.array([1e-9, 1e9])
        objective = lambda x: scale * jnp.sum(jnp.exp(x / units) - c * x / units)  # noqa: E731
        return jnp.sum(jf.minimize(objective, np.zeros(2), solver=solver).x / units)

    slope = jax.jit(jax.grad(root))
    np.testing.assert_allclose([slope(4.0, scale, 100) for scale in (1e-12, 1.0, 1e12)], 0.5, 1e-8)
    assert np.isnan(slope(4.0, 1.0, 1))


def test_second_derivatives_through_a_solver_without_derivatives():
    def solved(c):
        solution = jf.minimize(lambda x: jnp.exp(x) - c * x, 0.0, solver=jf.solvers.NelderMead())
        return jnp.stack([solution.x, solution.value])  # log c and c − c log c

    np.testing.assert_allclose(jax.jit(jax.hessian(solved))(2.0), [-1 / 4, -1 / 2], 1e-6)


def test_a_line_against_unix_time_keeps_its_digits():
    def slope(y):
        return jf.least_squares(lambda p: p[0] + p[1] * (1.7e9 + 4 * T) - y, np.zeros(2)).x[1]

    centred = 4 * (T - T.mean())
    np.testing.assert_allclose(jax.jit(jax.grad(slope))(Y), centred / (centred @ centred), 1e-5)


def test_an_undetermined_minimum_has_a_slope_only_in_its_value():
    def solved(c):
        solver = jf.solvers.Newton()
        return jf.minimize(lambda x: (x.sum() - c) ** 2 + c**2, np.zeros(2), solver=solver)

    slopes = jax.jit(lambda c: jax.jvp(solved, (c,), (1.0,))[1])(3.0)
    assert np.isnan(slopes.x).all() and np.isclose(slopes.value, 6)
    assert np.isclose(jax.jit(jax.grad(lambda c: solved(c).value))(3.0), 6)


def test_a_plain_solve_holds_none_of_the_rule():
    def solved(y):
        return jf.least_squares(lambda x: jnp.exp(x) - y, 0.0).x

    assert "potrf" not in jax.jit(solved).lower(2.0).as_text()
    assert "potrf" in jax.jit(jax.grad(solved)).lower(2.0).as_text()


@pytest.mark.thorough
def test_a_power_of_a_zero_in_the_data_has_a_derivative():
    @jax.jit
    def fitted(theta):
        def residual(p, y):
            return p[0] * jnp.exp(-((T / p[1]) ** p[2])) + jnp.sqrt(theta[1] * T) - y

        args = (2 * np.exp(-np.sqrt(T)) + theta[0] * np.cos(7 * T),)
        solution = jf.least_squares(residual, np.ones(3), args)
        return jnp.append(solution.x, jf.uncertainty.standard_errors(residual, solution, args))

    theta = np.array([0.02, 1e-3])
    expected = differences(fitted, theta, 1e-6)
    np.testing.assert_allclose(jax.jit(jax.jacrev(fitted))(theta), expected, 1e-4, equal_nan=False)


def test_a_power_of_a_zero_that_moves_keeps_its_curvature():
    def lowest(c):
        return jf.minimize(lambda x: (x - c) ** 2.0, 1.0, solver=jf.solvers.Newton()).x

    assert np.isclose(jax.jit(jax.grad(lowest))(1.0), 1)


def test_a_minimum_on_a_kink_has_nan_slopes_and_one_beside_it_has_true_ones():
    def solved(c, curvature):
        objective = lambda x: curvature * (x - c) ** 2 / 2 + jnp.abs(x - 1)  # noqa: E731
        solution = jf.minimize(objective, 0.3, solver=jf.solvers.CoordinateDescent())
        return jnp.stack([solution.x, solution.value]), solution.success

    cases = np.array([[4.0, 1.0], [-1.0, 1.0], [1.5, 1.0], [1.5, 0.0]])
    slopes, success = jax.jit(jax.vmap(jax.jacrev(solved, has_aux=True)))(*cases.T)
    assert success.all() and np.isnan(slopes[2:]).all()
    np.testing.assert_allclose(slopes[:2], [[1, 1], [1, -1]], 1e-6)
