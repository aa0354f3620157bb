"""Derivatives through a power of a zero that does not move."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal


def with_still_zeros(function: Callable[..., Array], x: Array, theta: Any) -> Callable[..., Array]:
    """`function(x, theta)`, where a power of a zero that stays zero nearby is a constant.

    In (t/τ)^β at t = 0 the chain rule gives 0·∞. A test of the base's tangent would have no
    reverse mode, so the base is evaluated at a second point. One that moves keeps its slope.
    """
    traced = jax.make_jaxpr(function)(x, theta)
    jaxpr, powers = traced.jaxpr, (lax.pow_p, lax.sqrt_p)
    if not any(equation.primitive in powers for equation in jaxpr.eqns):
        return function
    rng = np.random.default_rng(0)

    def nudged(a: Array) -> Array:
        share = jnp.asarray(rng.uniform(1e-4, 1e-3, a.shape), a.dtype)
        return lax.stop_gradient(a + share * jnp.where(a == 0, 1, a))

    def evaluate(values: Any, nearby: dict[Any, Any] | None = None) -> dict[Any, Any]:
        known = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        known.update(zip(jaxpr.invars, jax.tree.leaves(values), strict=True))
        for equation in jaxpr.eqns:
            primitive, sources = equation.primitive, equation.invars
            bind = functools.partial(primitive.bind, **primitive.get_bind_params(equation.params))
            operands = [v.val if isinstance(v, Literal) else known[v] for v in sources]
            answer = bind(*operands)
            if nearby is not None and primitive in powers and not isinstance(sources[0], Literal):
                still = (operands[0] == 0) & (nearby[sources[0]] == 0)
                safe = bind(jnp.where(still, 1, operands[0]), *operands[1:])
                answer = jnp.where(still, lax.stop_gradient(answer), safe)
            answers = answer if primitive.multiple_results else [answer]
            known.update(zip(equation.outvars, answers, strict=True))
        return known

    nearby = evaluate(jax.tree.map(nudged, (x, theta)))
    return lambda x, theta: evaluate((x, theta), nearby)[jaxpr.outvars[0]]
