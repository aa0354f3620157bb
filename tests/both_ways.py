"""Running a function on the interpreter and on XLA, to compare the two."""

import math

import jax
import numpy as np

from jaxfit.backend.interpreter.control import Meter
from jaxfit.backend.interpreter.translate import Block, to_host
from jaxfit.backend.tiering import plain_jaxpr


def interpreted(function, *arguments):
    """The flat results. This raises where the interpreter lacks something: it never compiles."""
    jaxpr = plain_jaxpr(jax.jit(lambda *a: function(*a)).trace(*arguments))
    operands = [*map(to_host, jax.tree.leaves(arguments), jaxpr.invars, strict=False)]
    for operand in operands:
        if isinstance(operand, np.ndarray):
            operand.flags.writeable = False
    with np.errstate(all="ignore"):
        return Block(jaxpr).run(Meter(math.inf), *operands)


def assert_agree(function, *cases, ulps=0, floor=0):
    """Each case is a tuple of arguments. Floats may differ by `ulps` of |result| + `floor`."""
    compiled = jax.jit(function)
    for case in cases:
        expected = jax.tree.leaves(compiled(*case))
        for ours, theirs in zip(interpreted(function, *case), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if not ulps or ours.dtype.kind not in "fc":
                np.testing.assert_array_equal(ours, theirs, err_msg=repr(case))
                continue
            limits = np.finfo(ours.dtype)
            tolerance = ulps * limits.eps  # XLA flushes what is below `tiny` to zero
            least = limits.tiny + tolerance * floor
            np.testing.assert_allclose(ours, theirs, tolerance, least, err_msg=repr(case))


def edges(dtype):
    """The values at which implementations tend to part."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 1e-10, 300, 2**31, 2**63, 1e25, np.inf]
        return np.array([np.nan, *sizes, *np.negative(sizes)], dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, -1, -2, -7, limits.bits - 1, limits.bits]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


def drawn(rng, shape, dtype=float, odd=0.0):
    """Random values, of which a share `odd` are edges."""
    values = np.asarray(3 * rng.normal(size=shape))
    if np.dtype(dtype).kind == "c":
        return (values + 3j * rng.normal(size=shape)).astype(dtype)
    values = values if np.dtype(dtype).kind == "f" else values.astype(int)
    return np.where(rng.random(shape) < odd, rng.choice(edges(dtype), shape), values.astype(dtype))
