"""`least_squares` against SciPy and known minima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import digits, nist
from scipy import optimize

import jaxfit as jf
from jaxfit.solvers import GaussNewton, LevenbergMarquardt, TrustRegion

SOLVERS = [LevenbergMarquardt(), LevenbergMarquardt(careful=False), GaussNewton(), TrustRegion()]
NAMES = ["careful", "fast", "gauss-newton", "trust-region"]


def linear(x, matrix, target):
    return matrix @ x - target


@pytest.mark.parametrize("solver", SOLVERS, ids=NAMES)
def test_random_boxes_under_vmap_against_an_exact_method(solver):
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(100, 12, 5)) + 2 * rng.normal(size=(100, 12, 1))
    targets, lows = 3 * rng.normal(size=(100, 12)), rng.uniform(-1, 0.3, (100, 5))

    def solve(matrix, target, low):
        return jf.least_squares(linear, low, (matrix, target), solver=solver, bounds=(low, low + 1))

    solutions = jax.jit(jax.vmap(solve))(matrices, targets, lows)
    assert solutions.success.all()
    for x, matrix, target, low in zip(solutions.x, matrices, targets, lows, strict=True):
        exact = optimize.lsq_linear(matrix, target, (low, low + 1), method="bvls", tol=1e-14)
        np.testing.assert_allclose(x, exact.x, atol=1e-8)


@pytest.mark.parametrize("solver", SOLVERS, ids=NAMES)
def test_rosenbrock_as_a_pytree_with_history(solver):
    def residual(p):
        return {"valley": 10 * (p["v"][0] - p["u"] ** 2), "slope": 1 - p["u"]}

    solution = jf.least_squares(residual, {"u": -1.2, "v": (1,)}, solver=solver, history=True)
    assert solution.success
    assert (solution.x["u"], solution.x["v"][0]) == pytest.approx((1, 1), abs=1e-12)
    path, values = solution.history.x["u"], solution.history.value
    assert (path[0], values[0]) == pytest.approx((-1.2, 12.1))
    assert np.all(np.diff(values) <= 0) and np.all(path[solution.steps :] == solution.x["u"])


@pytest.mark.parametrize("name", ["BoxBOD", "MGH10", "MGH17"])
def test_the_default_solver_on_hard_starts(name):
    problem = nist(name)
    model = jf.Model(problem.model)
    solution = jf.least_squares(lambda p: model(problem.x, **p) - problem.y, problem.starts[0])
    assert solution.success and digits(solution.x, problem.params) >= 8
    assert 2 * solution.value == pytest.approx(problem.rss, rel=1e-9)


def test_singular_jacobians_and_large_residuals():
    def powell(x):
        a, b, c, d = x
        return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]

    def jennrich(x, i):
        return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])

    def brown(x, t):
        return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2

    # Minima from Moré, Garbow and Hillstrom's test set.
    for residual, start, args, minimum in [
        (powell, [3, -1, 0, 1], (), 0),
        (jennrich, [0.3, 0.4], (np.arange(1.0, 11),), 124.362),
        (brown, [25, 5, -5, -1], (np.arange(1, 21) / 5,), 85822.2),
    ]:
        solution = jf.least_squares(residual, np.array(start), args)
        assert solution.success
        assert 2 * solution.value == pytest.approx(minimum, rel=1e-5, abs=1e-30)


def test_fewer_residuals_than_parameters_and_complex_ones():
    assert jf.least_squares(lambda x: x @ x - 4, np.ones(3)).value < 1e-28
    np.testing.assert_allclose(
        jf.least_squares(lambda x: x[0] + 1j * x[1] - (2 + 3j), np.zeros(2)).x, [2, 3]
    )


def test_the_fast_setting_knows_its_limits():
    t = 1e6 + np.arange(30.0)
    args = np.stack([np.ones(30), t], 1), np.sin(t)
    fast = jf.least_squares(linear, np.ones(2), args, solver=LevenbergMarquardt(careful=False))
    assert not fast.success
    careful = jf.least_squares(linear, np.ones(2), args)
    assert careful.x[1] == pytest.approx(np.polyfit(t - 1e6, args[1], 1)[0], rel=1e-6)


def test_failures_are_statuses():
    assert jf.least_squares(lambda x: x**2 - 1, 0.0).status == jf.Status.PLATEAU
    assert jf.least_squares(jnp.log, -1.0).status == jf.Status.NOT_FINITE
    assert jf.least_squares(lambda x: x + 3 * (x > 0) - 1, -0.3).status == jf.Status.STALLED
    assert jf.least_squares(jnp.log, 2.0, bounds=(3, 1)).status == jf.Status.BAD_DATA


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="bounds do not match"):
        jf.least_squares(jnp.sin, np.ones(2), bounds=(np.zeros(3), None))
    with pytest.raises(TypeError, match="args must be a tuple"):
        jf.least_squares(jnp.subtract, np.ones(2), np.ones(2))


def test_a_huge_term_does_not_excuse_the_others():
    solution = jf.least_squares(lambda p: [1e16 * (p[0] - 1), p[1] ** 2 - 2], np.ones(2))
    assert solution.success and solution.x[1] == pytest.approx(2**0.5)


@pytest.mark.parametrize("start", [np.ones(2), [1.0, 1.0], (1.0, 1.0)])
def test_bounds_in_any_sequence(start):
    bounds = [0, None], np.array([2, np.inf])
    solution = jf.least_squares(lambda p: [p[0] - 3, p[1] + 4], start, bounds=bounds)
    np.testing.assert_allclose(solution.x, [2, -4])


def test_many_parameters_with_bounds_and_a_dependent_column():
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(6, 60, 20)), rng.normal(size=(6, 60))
    matrices[::2, :, 1] = matrices[::2, :, 0]

    def solve(matrix, target):
        return jf.least_squares(linear, np.zeros(20), (matrix, target), bounds=(-0.1, 0.2))

    solutions = jax.jit(jax.vmap(solve))(matrices, targets)
    assert solutions.success.all()
    for x, matrix, target in zip(solutions.x, matrices, targets, strict=True):
        exact = optimize.lsq_linear(matrix, target, (-0.1, 0.2), method="bvls", tol=1e-14)
        np.testing.assert_allclose(matrix @ x, matrix @ exact.x, atol=1e-8)


def test_only_doubtful_members_of_a_vmap_get_the_careful_setting():
    t, rng = np.arange(1, 11) / 10, np.random.default_rng(0)
    bends = np.where(np.arange(600) % 7, -0.3, 0.1)[:, None]
    rows = t + bends * t**2 + rng.normal(0, 0.002, (600, 10))

    def solve(y, **options):
        return jf.least_squares(lambda p: p[0] * t / (p[1] + t) - y, np.ones(2), **options)

    ends = jax.vmap(solve)(rows)
    np.testing.assert_array_equal(ends.status, np.where(bends[:, 0] > 0, jf.Status.RUNAWAY, 0))
    peer = optimize.least_squares(lambda p: p[0] * t / (p[1] + t) - rows[-1], [1, 1], xtol=1e-15)
    np.testing.assert_allclose(ends.x[-1], peer.x, rtol=1e-6)
    assert ends.steps[-1] == solve(rows[-1], solver=LevenbergMarquardt(careful=False)).steps


@pytest.mark.thorough
@pytest.mark.parametrize("centre", [0, 100])
def test_a_fading_parameter_beside_noise_is_not_left_to_the_fast_setting(centre):
    def solve(start):
        return jf.least_squares(lambda p: (jnp.exp(centre - p[0]), p[1] - 1, p[1] + 1), start)

    starts = np.tile([centre + 1.0, 0], (2, 3, 1))
    assert np.all(jax.vmap(jax.vmap(solve))(starts).status == jf.Status.RUNAWAY)


@pytest.mark.thorough
@pytest.mark.parametrize("jacobian", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("residual", "finite"),
    [
        (lambda d: jnp.exp(-d - 2), False),
        (lambda d: jnp.exp(-((d + 2) ** 2)), False),
        (lambda d: d**2, True),
        (lambda d: d**4, True),
    ],
)
def test_a_fading_column_is_judged_alike_at_any_origin(residual, finite, jacobian):
    def beside_noise(p, centre):
        return residual(p[0] - centre), p[1] - 1, p[1] + 1

    for centre in *np.float32([1, -30]), *np.float64([1, -100, 1e7, -1e7]):
        start = np.array([centre - 1, 0], centre.dtype)
        end = jf.least_squares(beside_noise, start, (np.array(centre),), jacobian=jacobian)
        assert end.status == (jf.Status.CONVERGED if finite else jf.Status.RUNAWAY), centre
        assert not finite or abs(end.x[0] - centre) < 0.1


@pytest.mark.thorough
def test_standard_errors_show_what_float32_cannot_place():
    rng = np.random.default_rng(1)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 40)))[0] for rows in (60, 40))
    answer = rng.uniform(0.2, 1, 40)

    def residual(x, A, y):
        return A @ x - y

    for decades in 5, 6, 7, 8, 10:
        A = (left * np.logspace(0, decades, 40) @ right).astype("f4")
        args = A, (A @ answer).astype("f4")
        end = jf.least_squares(residual, np.zeros(40, "f4"), args)
        errors = jf.uncertainty.standard_errors(residual, end, args)
        assert end.success and np.all(np.abs(end.x - answer) < 4 * errors), decades
