"""Loops, branches, nested calls and callbacks, and the savings of the translation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from both_ways import assert_agree, drawn, interpreted
from jax import lax

from jaxfit.backend.interpreter.control import Exhausted, Meter
from jaxfit.backend.interpreter.rules import Unsupported
from jaxfit.backend.interpreter.translate import Block


def test_loops_and_branches_alone_and_in_lanes():
    def function(x, count):
        halved = lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + x), (count, x))
        chosen = lax.switch(count.astype(int) - 1, [jnp.sin, jnp.negative, jnp.sort], x)
        return halved, chosen, lax.fori_loop(0, count.astype(int), lambda i, a: a * x + i, x)

    rng = np.random.default_rng(0)
    counts, rows = np.array([0.0, 2.0, 3.0, 9.0]), drawn(rng, (4, 3))
    assert_agree(function, *zip(rows, counts, strict=True), ulps=64)
    assert_agree(jax.vmap(function), (rows, counts), ulps=64)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_scans_and_their_derivatives(length):
    def function(rate, xs):
        def step(carry, x):
            return (carry[1], rate * carry[0] + x.sum()), (x, carry[0] * x, 1, rate)

        scans = [lax.scan(step, (1.0, rate), xs, reverse=reverse) for reverse in (False, True)]
        counted = lax.fori_loop(0, length, lambda i, a: a * rate + i, jnp.ones(2))
        return scans[1][0][1], (
            scans,
            counted,
            lax.scan(lambda c, _: (c * rate, c), 1.0, length=length),
        )

    xs = drawn(np.random.default_rng(0), (length, 2))
    assert_agree(jax.value_and_grad(function, (0, 1), has_aux=True), (0.7, xs), ulps=64)


def test_nested_calls_of_every_kind():
    backward = jax.custom_vjp(lambda x: x + 1)
    backward.defvjp(lambda x: (x + 1, None), lambda _, g: (g,))

    def function(x):
        mapped = jax.custom_batching.sequential_vmap(lambda x: x * np.arange(3))
        here = lax.platform_dependent(x, cuda=jnp.zeros_like, cpu=jnp.negative, default=jnp.abs)
        hinted = lax.optimization_barrier(lax.stop_gradient(jnp.array(jax.device_put(x))))
        return jax.checkpoint(jnp.square)(x), jax.nn.relu(x), backward(x), mapped(x), here, hinted

    assert_agree(function, (np.array([-1.0, 2.0, 3.0]),))


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [((3,), ())] * 2),
        ("expand_dims", [((2, 3), (1,))]),
        ("broadcast_all", [((2, 3), (2,))]),
    ],
)
def test_a_callback_is_a_plain_call_on_its_own_copies(method, shapes):
    seen, rows = [], np.arange(6.0).reshape(2, 3)

    def plain(x, factor):
        assert type(x) is np.ndarray
        seen.append((x.shape, factor.shape))
        x *= factor[..., None]
        return x

    def function(x, factor):
        return jax.pure_callback(plain, x, x, factor, vmap_method=method) + x

    np.testing.assert_array_equal(
        interpreted(jax.vmap(function, (0, None)), rows, 2.0)[0], 3 * rows
    )
    assert seen == shapes


def test_a_callback_raises_its_own_errors_and_must_keep_its_promise():
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        interpreted(lambda x: jax.pure_callback(math.sqrt, x, x), np.array(-1.0))
    with pytest.raises(RuntimeError, match="shapes and dtypes"):
        interpreted(lambda x: jax.pure_callback(np.sum, x, x), np.ones(2))


@pytest.mark.parametrize(
    "lacking", [lambda x: lax.igamma(x, x), lambda x: x.astype(jnp.bfloat16) + 1]
)
def test_what_is_lacking_is_refused_unless_it_never_runs(lacking):
    def function(flag, x):
        return lax.cond(flag, lambda: abs(lacking(x)).astype(float), lambda: x)

    assert_agree(function, (False, np.ones(4)))
    with pytest.raises(Unsupported):
        interpreted(function, True, np.ones(4))


def test_an_operation_with_an_unknown_parameter_is_refused():
    jaxpr = jax.make_jaxpr(lax.sin)(1.0)
    jaxpr.eqns[0] = jaxpr.eqns[0].replace(params={"degrees": True})
    with pytest.raises(Unsupported, match="degrees"):
        Block(jaxpr).run(Meter(math.inf), np.float64(1))


def test_repeated_constant_and_unused_work_costs_nothing():
    def wasteful(x):
        jnp.cos(x)
        return jnp.exp(x) + jnp.exp(x) * jnp.sum(jnp.ones(3) * jnp.full((9, 3), 2.0))

    def lean(x):
        return (grown := jnp.exp(x)) + grown * 54

    jaxprs = [jax.make_jaxpr(function)(np.ones(5)) for function in (wasteful, lean)]
    assert Block(jaxprs[0]).cost == Block(jaxprs[1]).cost
    assert_agree(wasteful, (np.ones(5),), ulps=4)


@pytest.mark.parametrize(
    "endless",
    [
        lambda x: lax.while_loop(lambda x: x > 0, lambda x: x + 1, x),
        lambda x: lax.fori_loop(0, 10**12, lambda _, x: x + 1, x),
        lambda x: (x + jnp.arange(1e12)).sum(),
    ],
)
def test_the_meter_stops_a_long_loop_and_a_huge_array(endless):
    jaxpr = jax.make_jaxpr(endless)(1.0)
    with pytest.raises(Exhausted):
        Block(jaxpr).run(Meter(1e6), np.float64(1))


def test_a_square_factor_of_a_tall_matrix_is_charged_for():
    def traced(mode, shape):
        return jax.make_jaxpr(lambda a: jnp.linalg.qr(a, mode))(np.ones(shape))

    thin, square = traced("reduced", (3000, 3)), traced("complete", (3000, 3))
    wide = traced("complete", (3, 3000))
    assert Block(square).cost > 100 * Block(thin).cost and Block(wide).cost < 2 * Block(thin).cost
