"""One contract for every solver. Two compilations each serve all of the tests."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit as jf
from jaxfit import Status, solvers

SQUARES = "LevenbergMarquardt", "GaussNewton", "TrustRegion"
ADAM = optax.adam(0.05)
START = {"a": 0.5, "b": np.array([0.3, 0.7])}
DATA = np.array([[2.0, 0.3, 1.2], [0.7, -0.8, 0.1], [1.5, 9.0, 1.0], [np.nan, 0.0, 0.0]])

pytestmark = pytest.mark.parametrize("name", solvers.__all__)


def make(name, **changes):
    solver = solvers.Optax(ADAM) if name == "Optax" else getattr(solvers, name)()
    if name == "Multistart":
        changes = {"solver": solvers.Newton(**changes), "population": 8}
    if name in ("NelderMead", "SimulatedAnnealing"):  # a history has a row for each possible step
        changes.setdefault("max_steps", 2000)
    if hasattr(solver, "fallback"):  # it is slow to compile, and has tests of its own
        changes["fallback"] = None
    return dataclasses.replace(solver, **changes)


def residual(p, y):
    return jnp.stack([jnp.exp(p["a"]) - y[0], p["b"][0] - y[1], p["b"][1] + p["a"] / 2 - y[2]])


def objective(p, y):
    return jnp.sum(residual(p, y) ** 2) / 2


def answer(y):
    return np.log(y[0]), min(y[1], 2), y[2] - np.log(y[0]) / 2


def solve(solver, start, y, upper=2.0, history=False):
    options = {"solver": solver, "bounds": (-2.0, upper), "history": history}
    if type(solver).__name__ in SQUARES:
        return jf.least_squares(residual, start, (y,), **options)
    return jf.minimize(objective, start, (y,), key=jax.random.key(0), **options)


@functools.cache
def batched(name):
    """`history` needs a known max_steps, so only the tolerance is an argument."""

    def one(tolerance, y, upper):
        return solve(make(name, tolerance=tolerance), START, y, upper, history=True)

    tolerance = getattr(make(name), "solver", make(name)).tolerance
    compiled = jax.jit(
        jax.vmap(one, (None, 0, None)), compiler_options={"xla_backend_optimization_level": 0}
    )
    return lambda y=DATA, upper=2.0, looser=1: jax.device_get(
        compiled(tolerance * looser, y, upper)
    )


def flat(x):
    return np.concatenate([x["a"][..., None], x["b"]], -1)


def test_pytrees_and_bounds_under_jit_and_vmap(name):
    solution = batched(name)()
    assert solution.success[:3].all()
    np.testing.assert_allclose(flat(solution.x)[:3], list(map(answer, DATA[:3])), atol=1e-6)
    np.testing.assert_allclose(solution.value[:3], [0, 0, 24.5], atol=1e-10)


def test_failure_is_a_status(name):
    assert batched(name)().status[3] == Status.NOT_FINITE
    assert (batched(name)(upper=-3.0).status == Status.BAD_DATA).all()


def test_history_runs_from_the_start_to_the_answer(name):
    solution = batched(name)()
    path, values, steps = flat(solution.history.x)[0], solution.history.value[0], solution.steps[0]
    assert len(path) == len(values) == make(name).max_steps + 1
    np.testing.assert_array_equal(path[0], [0.5, 0.3, 0.7])
    assert (path[steps:] == flat(solution.x)[0]).all() and (
        values[steps:] == solution.value[0]
    ).all()
    for row in 0, 1, steps // 2:
        point = {"a": path[row, 0], "b": path[row, 1:]}
        np.testing.assert_allclose(values[row], objective(point, DATA[0]), 1e-9, 1e-15)
    assert name == "Optax" or (np.diff(values) <= 0).all()
    assert (abs(flat(solution.history.x)) <= 2).all()


def test_new_data_and_tolerances_compile_nothing(name, compilations):
    batched(name)()
    before = len(compilations)
    solution = batched(name)(DATA + 0.1, looser=10)
    assert len(compilations) == before
    np.testing.assert_allclose(flat(solution.x)[0], answer(DATA[0] + 0.1), atol=1e-5)


@pytest.mark.thorough
def test_float32_and_the_step_limit_in_eager_calls(name, compilations):
    start, data = jax.tree.map(np.float32, (START, DATA))
    solution = jax.device_get(solve(make(name), start, data[0]))
    assert solution.success and solution.value.dtype == flat(solution.x).dtype == np.float32
    np.testing.assert_allclose(flat(solution.x), answer(DATA[0]), atol=1e-4)
    solve(make(name, max_steps=0), start, data[0])  # a first failure compiles the careful setting
    before = len(compilations)
    solution = jax.device_get(solve(make(name, max_steps=1, tolerance=1e-7), start, data[1]))
    assert (solution.status, solution.steps) == (Status.MAX_STEPS, 1)
    assert len(compilations) == before


def test_jit_can_tell_a_solver_from_every_other(name):
    structures = [jax.tree.structure(make(other)) for other in solvers.__all__]
    assert structures.count(jax.tree.structure(make(name))) == 1
