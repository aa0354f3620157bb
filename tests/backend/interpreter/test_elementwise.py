"""Each operation on elements against XLA: on every pair of edges, and as arrays and scalars."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from both_ways import assert_agree, drawn, edges, interpreted
from jax import lax

from jaxfit.backend.interpreter.elementwise import ELEMENTWISE

FLOATS, INTEGERS = (np.float64, np.float32), (np.int64, np.int32, np.int8, np.uint32, np.uint8)
ORDERED = "eq ne lt le gt ge max min"
SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"
EXACT = {
    "f": ("neg abs sign floor ceil is_finite", f"{ORDERED} rem"),
    "i": ("neg abs sign bitwise_not square", f"{ORDERED} {SHIFTS} add sub mul div rem"),
    "u": ("sign bitwise_not", f"{ORDERED} {SHIFTS} add sub mul div rem bitwise_and bitwise_xor"),
    "b": ("bitwise_not", f"{ORDERED} bitwise_and bitwise_or bitwise_xor"),
}
SMOOTH = """square sqrt rsqrt cbrt exp expm1 log log1p sin cos tan sinh cosh tanh asin acos atan
asinh acosh atanh logistic erf erfc erf_inv bessel_i0e bessel_i1e""".split()

NEWEST = "one_minus_square", "fmuladd", "polynomial"


def check(functions, arity, dtype, values=None, **tolerance):
    rng = np.random.default_rng(0)
    values = np.append(edges(dtype), drawn(rng, 12, dtype)) if values is None else values
    operands = [grid.ravel() for grid in np.meshgrid(*[values] * arity)]

    def together(*operands):
        return [function(*operands) for function in functions]

    def one_by_one(*operands):
        return lax.map(lambda scalars: together(*scalars), operands)

    assert_agree(lambda *a: (together(*a), one_by_one(*a)), operands, **tolerance)


def named(names):
    return [getattr(lax, name) for name in names.split()]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool])
def test_exact_operations(dtype):
    for arity, names in enumerate(EXACT[np.dtype(dtype).kind], 1):
        check(named(names), arity, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_smooth_functions(dtype):
    check(named(" ".join(SMOOTH)), 1, dtype, ulps=64)
    check([lax.exp2, jnp.log2], 1, dtype, ulps=512)
    # Versions of JAX differ on the side of digamma's pole on which minus zero lies.
    gammas = lax.lgamma, lambda x: lax.digamma(jnp.where(x == 0, 0, x))
    check(gammas, 1, dtype, ulps=512, floor=1)
    check(named("add sub mul div atan2 nextafter"), 2, dtype, ulps=4)
    # Both take the power 0.5 as a root when they can see it, which matters only at -inf.
    check([lambda a, b: lax.pow(jnp.where(b == 0.5, abs(a), a), b)], 2, dtype, ulps=4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="these operations are new")
@pytest.mark.parametrize("dtype", FLOATS)
def test_polynomials(dtype):
    def polynomials(x, c):
        return [lax.polynomial(x, terms) for terms in ([c], [dtype(2), c], [c, x, dtype(3)] * 4)]

    values = np.append(abs(drawn(np.random.default_rng(0), 9, dtype)), dtype([0, np.inf, np.nan]))
    check([polynomials], 2, dtype, values, ulps=16)
    check([lax.fmuladd], 3, dtype, values, ulps=4)
    check([lax.one_minus_square], 1, dtype, ulps=4)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32])
def test_whole_powers_clamps_and_selections(dtype):
    powers = [0, 1, 2, 3, 8, 11] + [-1, -2, -9] * (dtype != np.int32)
    check([functools.partial(lax.integer_pow, y=y) for y in powers], 1, dtype, ulps=16)

    def selections(a, b, c):
        return jnp.where(a < b, b, c), lax.select_n((a < b).astype(int) + (a < c), a, b, c)

    check([lax.clamp, selections], 3, dtype, edges(dtype)[::2])


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_the_total_order(dtype):
    nearly_half = np.nextafter(dtype(0.5), 0)
    check([lax.round, jnp.round], 1, dtype, np.append(edges(dtype), nearly_half))
    check([lambda a, b: lax.pow(a, jnp.clip(b, -3, 3).astype(int))], 2, dtype, ulps=4)
    values = edges(dtype)
    for side in "left", "right":
        assert_agree(functools.partial(jnp.searchsorted, side=side), (np.sort(values), values))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool])
def test_conversions_saturate_and_wrap(dtype):
    targets = *FLOATS, *INTEGERS, np.uint64, bool, np.complex128
    check([functools.partial(lax.convert_element_type, new_dtype=t) for t in targets], 1, dtype)


def test_complex_numbers():
    values = drawn(np.random.default_rng(0), 12, complex)
    unary = named("neg abs real imag conj sqrt exp log log1p sin cos tanh square")
    check(
        [*unary, lambda z: lax.complex(z.imag, z.real), lambda z: z**3], 1, complex, values, ulps=64
    )
    check(named("add sub mul div pow eq ne"), 2, complex, values, ulps=256)


def test_operands_of_different_shapes_broadcast():
    def function(row, column, scalar, flag):
        wide = jnp.broadcast_to(scalar, (3, 4))
        chosen = jnp.where(flag, row, column)
        return row * column, wide + row, jnp.where(row > 0, wide, 1.0), chosen, jnp.exp(wide).T

    rng = np.random.default_rng(0)
    cases = [(drawn(rng, 4), drawn(rng, (3, 1)), 0.5, flag) for flag in (False, True)]
    assert_agree(function, *cases, ulps=4)


def test_derivatives_and_every_listed_name_are_real():
    slope = jax.grad(lambda x: x * jnp.sin(x))
    np.testing.assert_allclose(interpreted(slope, 2.0)[0], np.sin(2) + 2 * np.cos(2))
    internal = {"add_any", "lt_to", "le_to", "faddeeva"}
    unknown = {name for name in ELEMENTWISE if not hasattr(lax, f"{name}_p")}
    assert unknown <= internal | ({*NEWEST} if jax.__version_info__ < (0, 12) else set())
