"""`has_aux`, `callback`, and resuming."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit as jf
from jaxfit import Status, solvers

thorough = pytest.mark.thorough
START = np.array([-1.2, 1.0])


def residual(x, a=1.0):
    return jnp.array([10 * (x[1] - x[0] ** 2), a - x[0]])


def objective(x, a=1.0):
    return jnp.sum(residual(x, a) ** 2)


def solve(solver, start, **options):
    if isinstance(solver, solvers.LevenbergMarquardt):
        return jf.least_squares(residual, start, solver=solver, **options)
    return jf.minimize(objective, start, solver=solver, key=jax.random.key(0), **options)


def test_aux_is_the_second_output_at_the_answer():
    found = jf.least_squares(lambda x: (residual(x), {"sum": x.sum()}), START, has_aux=True)
    assert found.aux["sum"] == pytest.approx(2)
    with pytest.raises(TypeError, match="must return a pair"):
        jf.least_squares(residual, START, has_aux=True)


@thorough
def test_aux_has_derivatives():
    def aux(a):
        return jf.minimize(lambda x: (objective(x, a), a * x[1]), START, has_aux=True).aux

    assert jax.jit(jax.grad(aux))(2.0) == pytest.approx(12)


@pytest.mark.parametrize("solver", [solvers.LevenbergMarquardt(), solvers.LBFGS(polish=None)])
def test_a_callback_sees_each_step_and_can_stop(solver, each_mode):
    seen, solver = [], dataclasses.replace(solver, max_steps=20)
    options = {"history": True, "callback": lambda *a: seen.append(a) or a[0] == 4}
    found = solve(solver, START, **options)
    steps, points, values = zip(*seen, strict=True)
    assert found.status == Status.STOPPED and found.steps == 4 and steps == (1, 2, 3, 4)
    np.testing.assert_array_equal(points, found.history.x[1:5])
    np.testing.assert_array_equal(values, found.history.value[1:5])
    with pytest.raises(ZeroDivisionError):
        solve(solver, START, **options | {"callback": lambda *_: 1 / 0})


@thorough
def test_a_callback_under_jit_and_vmap():
    seen = []

    def one(a):
        def callback(step, x, value):
            seen.append(step)
            return value < 1e-3

        return jf.least_squares(residual, START, (a,), callback=callback)

    found = jax.jit(jax.vmap(one))(np.array([1.0, -1.0]))
    assert np.all(found.status == Status.STOPPED) and len(seen) == found.steps.sum()


@pytest.mark.parametrize(
    "solver",
    [
        solvers.LevenbergMarquardt(),
        solvers.LBFGS(polish=None),
        pytest.param(solvers.Optax(optax.adam(0.1)), marks=thorough),
        pytest.param(solvers.NelderMead(), marks=thorough),
        pytest.param(solvers.Proximal(), marks=thorough),
        pytest.param(solvers.ParticleSwarm(fallback=None, polish=None), marks=thorough),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_resuming_takes_the_same_path(solver):
    bounds = (-3, 3) if isinstance(solver, solvers.ParticleSwarm) else None
    whole = solve(dataclasses.replace(solver, max_steps=9), START, bounds=bounds)
    part, short = START, dataclasses.replace(solver, max_steps=3)
    for _ in range(3):
        part = pickle.loads(pickle.dumps(solve(short, part, bounds=bounds)))
    assert part.steps == whole.steps == 9
    np.testing.assert_allclose(part.x, whole.x, rtol=1e-9)


def test_the_memory_of_another_problem_or_solver_is_dropped():
    part = solve(solvers.LevenbergMarquardt(max_steps=3), START)
    for old in part, jf.least_squares(residual, part):
        np.testing.assert_allclose(jf.least_squares(residual, old, (2.0,)).x, [2, 4])
    np.testing.assert_allclose(solve(solvers.LBFGS(polish=None), part).x, 1, rtol=1e-6)
