"""When a program is interpreted, and when it is compiled."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfit.backend import tiering, turns
from jaxfit.backend.compile import compiled, is_hot, jit, subroutine
from jaxfit.backend.devices import core_count, on_all_cores

pytestmark = pytest.mark.mode("auto")


def counter():
    """A new program, whose cost is in proportion to its argument."""
    return compiled(lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)[None])


def was_interpreted(answer):
    return type(answer) is np.ndarray


def test_the_switch_comes_at_the_same_call_however_slow_the_machine(monkeypatch):
    def history():
        program = counter()
        return [was_interpreted(program(500)) for _ in range(40)]

    first = history()
    assert first[0] and not first[-1] and first == sorted(first, reverse=True)
    for clock in "time", "perf_counter", "monotonic", "process_time":
        monkeypatch.setattr(time, clock, lambda: 0.0)
    assert history() == first


def test_a_program_with_high_level_operations_becomes_hot_too():
    program = compiled(lambda x: jnp.searchsorted(x, x))
    history = [was_interpreted(program(np.arange(3000.0))) for _ in range(200)]
    assert history[0] and not history[-1]


def test_a_long_call_is_given_up_and_compiled():
    program = counter()
    assert program(10**7)[0] == 10**7 and is_hot(program)


def test_work_in_sight_is_compiled_at_once():
    with turns.expecting(1000):
        assert not was_interpreted(counter()(500))


def test_threads_interpret_the_same_items_on_every_run():
    def history(delays):
        program = counter()

        def work(item):
            time.sleep(delays[item])
            return was_interpreted(program(100 if item < 5 else 10_000))

        return on_all_cores(work, range(10))

    for seed in range(3):
        assert history(np.random.default_rng(seed).uniform(0, 0.01, 10)) == [True] * 5 + [False] * 5


@pytest.mark.skipif(core_count() < 2, reason="needs two threads")
def test_threads_that_run_compiled_code_do_not_wait_for_each_other():
    program, slight, together = counter(), counter(), threading.Barrier(2)

    def work(item):
        with turns.any_order():
            slight(1)
        program(10**5)
        return together.wait(30)

    assert sorted(on_all_cores(work, range(2))) == [0, 1]


def test_a_program_with_an_unknown_operation_is_compiled():
    x = np.arange(4.0)
    np.testing.assert_allclose(compiled(jax.lax.igamma)(1.0, x), -np.expm1(-x), atol=1e-14)


def test_a_side_effect_happens_once():
    seen = []
    jax.block_until_ready(compiled(lambda x: jax.debug.callback(seen.append, x) or x)(1.0))
    jax.effects_barrier()
    assert seen == [1.0]


def test_a_slow_python_function_is_never_called_twice_for_one_answer():
    seen = []

    def step(x):
        return jax.pure_callback(lambda x: seen.append(x) or x + 1, x, x)

    def function(x):
        return lax.while_loop(lambda x: x < 10**5, lambda x: x + 1, step(x))

    assert compiled(function)(np.float64(0)) == 10**5 and len(seen) == 1


def test_results_are_what_jit_would_give_and_share_no_memory():
    def function(x, scale, *, flip):
        return {"same": x, "scaled": (x[::-1] if flip else x) * scale, "weak": scale + 1}

    x = np.arange(3, dtype=np.float32)
    ours = jit(names=("flip",))(function)(x, 2.0, flip=True)
    theirs = jax.jit(function, static_argnames="flip")(x.copy(), 2.0, flip=True)
    x[:] = 7
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    np.testing.assert_equal(*jax.device_get((ours, theirs)))


def test_a_transformation_sees_through():
    assert jax.grad(jit()(lambda x: x**3))(2.0) == 12


def test_a_subroutine_is_traced_once_for_all_its_callers(each_mode):
    traces = []
    double = subroutine(lambda x: traces.append(x) or 2 * x)
    x = np.arange(3.0)
    np.testing.assert_array_equal(compiled(lambda x: double(x + 1))(x), [2, 4, 6])
    np.testing.assert_array_equal(compiled(lambda x: double(x * x))(x), [0, 2, 8])
    assert len(traces) == 1


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="one of"), tiering.mode("fast"):
        pass
