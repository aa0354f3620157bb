"""Derivatives through a power of a zero that does not move."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.tracing.program import Instruction, from_jaxpr

_POWERS = lax.pow_p, lax.sqrt_p


def with_still_zeros(function: Callable[..., Array], x: Array, theta: Any) -> Callable[..., Array]:
    """`function(x, theta)`, where a power of a zero that stays zero nearby is a constant.

    In (t/τ)^β at t = 0 the chain rule gives 0·∞. A test of the base's tangent would have no
    reverse mode, so the base is evaluated at a second point. One that moves keeps its slope.
    """
    program, scalars, captured, _ = from_jaxpr(jax.make_jaxpr(function)(x, theta), inline=False)
    if not any(instruction.primitive in _POWERS for instruction in program.instructions):
        return function
    rng = np.random.default_rng(0)

    def nudged(a: Array) -> Array:
        share = jnp.asarray(rng.uniform(1e-4, 1e-3, a.shape), a.dtype)
        return lax.stop_gradient(a + share * jnp.where(a == 0, 1, a))

    nearby_bases: dict[tuple[int, ...], Array] = {}

    def record(instruction: Instruction, operands: list[Array]) -> Any:
        if instruction.primitive in _POWERS:
            nearby_bases[instruction.results] = operands[0]
        return instruction.apply(operands)

    def guard(instruction: Instruction, operands: list[Array]) -> Any:
        answer = instruction.apply(operands)
        if instruction.primitive not in _POWERS:
            return answer
        still = (operands[0] == 0) & (nearby_bases[instruction.results] == 0)
        safe = instruction.apply([jnp.where(still, 1, operands[0]), *operands[1:]])
        return jnp.where(still, lax.stop_gradient(answer), safe)

    def evaluate(values: Any, bind: Any) -> Array:
        return program.run(scalars, [*jax.tree.leaves(values), *captured], bind=bind)[0]

    evaluate(jax.tree.map(nudged, (x, theta)), record)
    return lambda x, theta: evaluate((x, theta), guard)
