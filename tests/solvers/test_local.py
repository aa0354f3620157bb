"""Local solvers on easy, awkward and hopeless problems. One compilation serves a whole table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import jaxfit as jf
from jaxfit import Status, solvers

LOCAL = ["LBFGS", "Newton", "SteepestDescent", "CoordinateDescent", "NelderMead"]


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def beale(x):
    return sum((c - x[0] + x[0] * x[1] ** k) ** 2 for k, c in enumerate([1.5, 2.25, 2.625], 1))


# The function, the start, and |x| at the minimum.
SMOOTH = {
    "rosenbrock": (rosenbrock, [-1.2, 1], [1, 1]),
    "beale": (beale, [1, 1], [3, 0.5]),
    "minimum at zero": (lambda x: x[0] ** 2 + 3 * x[1] ** 2, [3, 2], [0, 0]),
    "start at the minimum": (lambda x: x @ x, [0, 0], [0, 0]),
    "no curvature": (lambda x: jnp.sum(x**4), [1, -2], [0, 0]),
    "cancellation": (lambda x: x @ x - 2 * x[0] - 0.6 * x[1] + 1.09, [0, 0], [1, 0.3]),
    "gigahertz": (lambda x: jnp.hypot(1, x[0] - 5e9) + x[1] ** 2, [5e9 + 3, 1], [5e9, 0]),
    "nan beyond zero": (lambda x: jnp.sum(x - jnp.log(x)), [30, 1e-3], [1, 1]),
    "saddle start": (lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, [0, 0], [1, 0]),
}
KINKED = {
    "along the axes": (lambda x: jnp.sum(abs(x - 1)), [3, -2.1], [1, 1]),
    "diagonal": (lambda x: 10 * abs(x[0] - x[1]) + (x.sum() - 2) ** 2, [3, -2.1], [1, 1]),
}
HOPELESS = {
    "slope": (lambda x: x[0] + x[1] ** 2, [1, 1]),
    "saddle": (lambda x: x[0] ** 2 - x[1] ** 2, [1, 0]),
    "inflection": (lambda x: x[0] ** 3 + x[1] ** 2, [0, 0]),
    "asymptote": (lambda x: jnp.exp(-x[0]) + x[1] ** 2, [1, 1]),
    "endless valley": (lambda x: (x[0] - x[1]) ** 2 - x[0], [1, 1]),
    "pole": (lambda x: jnp.log(x @ x), [1, 2]),
    "plateau": (lambda x: -jnp.exp(-x @ x), [100, 100]),
    "wall of nan": (lambda x: jnp.where(x[0] < 1, jnp.nan, x @ x), [3, 1]),
}
CASES = SMOOTH | KINKED | HOPELESS


@functools.cache
def runner(name):
    def objective(x, index, scale, offset, units):
        return scale * jax.lax.switch(index, [c[0] for c in CASES.values()], x / units) + offset

    solver = getattr(solvers, name)()
    compiled = jax.jit(
        lambda x0, *args: jf.minimize(objective, x0, args, solver=solver),
        compiler_options={"xla_backend_optimization_level": 0},
    )

    def run(case, scale=1.0, offset=0.0, units=(1.0, 1.0)):
        start, index = np.multiply(CASES[case][1], units), list(CASES).index(case)
        solution = jax.device_get(compiled(start, index, scale, offset, np.array(units)))
        return Status(int(solution.status)), abs(solution.x / units)

    return run


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("case", SMOOTH)
def test_smooth_minima_in_any_units(name, case):
    for change in {}, {"scale": 1e12}, {"scale": 1e-12}, {"units": (1e-6, 1e6)}:
        status, x = runner(name)(case, **change)
        assert status == Status.CONVERGED, change
        np.testing.assert_allclose(x, SMOOTH[case][2], 1e-15, 2e-6, err_msg=str(change))


@pytest.mark.parametrize("name", LOCAL[:3])
@pytest.mark.parametrize("case", SMOOTH)
def test_gradients_see_through_a_large_offset(name, case):
    status, x = runner(name)(case, offset=1e9)
    assert status == Status.CONVERGED
    np.testing.assert_allclose(x, SMOOTH[case][2], 1e-15, 2e-6)


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("case", HOPELESS)
def test_no_minimum_is_no_success(name, case):
    for change in {}, {"scale": 1e-12}, {"units": (1e-6, 1e6)}:
        assert runner(name)(case, **change)[0] != Status.CONVERGED, change


@pytest.mark.parametrize("name", LOCAL)
def test_kinks_end_right_or_fail(name):
    able = {"NelderMead": KINKED, "CoordinateDescent": ["along the axes"]}.get(name, [])
    for case in KINKED:
        status, x = runner(name)(case)
        assert status == Status.CONVERGED or case not in able
        assert status != Status.CONVERGED or np.allclose(x, 1, 1e-7)


def test_statuses_name_the_cause():
    assert runner("LBFGS")("slope")[0] == Status.UNBOUNDED
    assert runner("LBFGS")("plateau")[0] == Status.PLATEAU
    assert runner("LBFGS")("diagonal")[0] == Status.STALLED


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOCAL)
def test_random_box_constrained_quadratics_match_scipy(name):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(40, 12, 4)) * rng.lognormal(size=(40, 1, 4)) + rng.normal(size=(40, 12, 1))
    b, bounds, solver = rng.normal(size=(40, 12)) * 3, (-0.3, 0.5), getattr(solvers, name)()

    def solve(A, b):
        objective = lambda x: jnp.sum((A @ x - b) ** 2)  # noqa: E731
        return jf.minimize(objective, np.zeros(4), solver=solver, bounds=bounds)

    solution = jax.vmap(solve)(A, b)
    expected = [optimize.lsq_linear(*pair, bounds, "bvls").x for pair in zip(A, b, strict=True)]
    assert solution.success.all()
    np.testing.assert_allclose(solution.x, expected, atol=2e-6)


@pytest.mark.thorough
def test_coordinate_descent_never_vouches_for_a_stuck_l1_fit():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(100, 12, 3)) + rng.normal(size=(100, 12, 1)), rng.normal(size=(100, 12))

    def solve(A, b):
        solver = solvers.CoordinateDescent()
        return jf.minimize(lambda x: abs(A @ x - b).sum(), np.zeros(3), solver=solver)

    solution = jax.device_get(jax.vmap(solve)(A, b))
    duals = [
        optimize.linprog(c, A_eq=a.T, b_eq=[0] * 3, bounds=(-1, 1))
        for a, c in zip(A, b, strict=True)
    ]
    stuck = solution.value > [-dual.fun + 1e-6 for dual in duals]
    assert stuck.any() and not (stuck & solution.success).any()


def test_nelder_mead_reaches_the_corner_of_a_minimax_fit():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(20, 20, 5)), rng.normal(size=(20, 20))

    def solve(A, b):
        solver = solvers.NelderMead()
        return jf.minimize(lambda x: abs(A @ x - b).max(), np.zeros(5), solver=solver)

    solution, ones = jax.device_get(jax.vmap(solve)(A, b)), np.ones((20, 1))
    exact = [
        optimize.linprog(
            np.eye(6)[5], np.block([[a, -ones], [-a, -ones]]), np.r_[c, -c], bounds=(None, None)
        ).fun
        for a, c in zip(A, b, strict=True)
    ]
    assert solution.success.all()
    np.testing.assert_allclose(solution.value, exact, rtol=1e-8)


@pytest.mark.parametrize(("size", "dtype", "error"), [(100, "f4", 1e-4), (300, "f8", 1e-8)])
def test_rosenbrock_in_many_dimensions(size, dtype, error):
    solution = jf.minimize(rosenbrock, np.zeros(size, dtype))
    assert solution.success
    np.testing.assert_allclose(solution.x, 1, error)


def test_steepest_descent_takes_the_exact_first_minimum():
    def objective(x, steepness, ripple):
        return x[0] ** 2 + steepness * x[1] ** 2 + ripple * jnp.cos(6 * x[0])

    def descend(*args):
        solver = solvers.SteepestDescent(max_steps=100)
        return jf.minimize(objective, np.array([3.0, 2.0]), args, solver=solver, history=True)

    circle = descend(1.0, 0.0)
    assert circle.success and circle.steps == 1 and abs(circle.x).max() < 1e-15
    path = np.array(descend(3.0, 0.0).history.x[:20])
    x, y = path[:-1].T
    length = (x**2 + 9 * y**2) / (2 * x**2 + 54 * y**2)
    np.testing.assert_allclose(np.diff(path, axis=0), -length[:, None] * path[:-1] * [2, 6], 1e-10)
    path = np.array(descend(1.0, 2.0).history.x[:6])
    assert 2 < path[1, 0] < 3  # the nearest trough, though later ones are deeper
    moves = np.diff(path, axis=0)
    moves /= np.linalg.norm(moves, axis=1, keepdims=True)
    assert abs(np.sum(moves[1:] * moves[:-1], 1)).max() < 1e-8


def test_optax_takes_the_steps_of_a_plain_loop():
    optimiser = optax.multi_transform(
        {"u": optax.adam(0.1), "v": optax.sgd(0.01)}, {"a": "u", "b": "v"}
    )
    objective = lambda p: (p["a"] - 2) ** 2 + jnp.cosh(p["b"] - p["a"])  # noqa: E731
    p = {"a": jnp.zeros(()), "b": jnp.ones(())}
    solution = jf.minimize(objective, p, solver=solvers.Optax(optimiser, max_steps=5, polish=None))
    state = optimiser.init(p)
    for _ in range(5):
        change, state = optimiser.update(jax.grad(objective)(p), state)
        p = optax.apply_updates(p, change)
    np.testing.assert_allclose(jax.tree.leaves(solution.x), jax.tree.leaves(p), 1e-12)


def test_mini_batches_cover_the_data_and_report_the_full_objective():
    y = np.random.default_rng(0).normal(3, size=64)
    # With these rates, x after a pass is the mean of the batch means.
    solver = solvers.Optax(
        optax.sgd(lambda k: 0.5 / (k + 1.0)), batch_size=8, max_steps=1, polish=None
    )
    objective = lambda x, y: jnp.mean((x - y) ** 2)  # noqa: E731
    solution = jf.minimize(objective, 0.0, (y,), solver=solver, key=jax.random.key(0))
    np.testing.assert_allclose([solution.x, solution.value], [y.mean(), y.var()], 1e-6)
