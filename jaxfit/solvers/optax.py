"""An optax optimiser, on all of the data or on mini-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import as_pytree, static
from jaxfit.solvers.newton import Newton
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, integer
from jaxfit.status import Status


class OptaxState(NamedTuple):
    x: Array  # the latest point, which need not be the best
    value: Array
    steps: Array
    status: Array
    extent: Array
    gradient: Array
    steepest: Array  # the largest entry of any gradient so far
    inner: Any


@as_pytree
@dataclass(frozen=True)
class Optax(Minimiser):
    """Run `optimiser`, projecting each update onto the bounds.

    A fixed learning rate on mini-batches never settles: expect `MAX_STEPS`, with a useful `x`.

    Attributes:
        optimiser: An optax transformation. It sees the pytree of `x0`. Each new one compiles.
        tolerance: Stop when the full gradient is this small a part of the largest so far.
        max_steps: The most updates or, with a `batch_size`, the most passes over the data.
        batch_size: Each update sees this many rows of every array in `args`, shuffled by
            `key`. A pass leaves out the rows that do not fill a batch.
        polish: A small gradient may only mean a saddle, so this decides the status.

    Examples:
        >>> import optax
        >>> solver = jf.solvers.Optax(optax.adam(0.1))
        >>> jf.minimize(lambda x: (x - 2) ** 2, 0.0, solver=solver).x.round(6)
        Array(2., dtype=float64)
    """

    optimiser: Any = field(metadata={"static": True})
    tolerance: float = 1e-8
    max_steps: int = 10_000
    batch_size: int | None = static(None)
    polish: Minimiser | None = Newton(max_steps=200)  # noqa: RUF009

    def check(self, bounds: Any, key: Any) -> None:
        if self.batch_size is not None and key is None:
            raise ValueError("mini-batches are shuffled: pass key=jax.random.key(0)")

    def init(self, problem: Objective, x: Array) -> OptaxState:
        x, zero = problem.clip(x), jnp.zeros_like(x)
        inner = optax_init(self.optimiser, problem.unravel(x))
        blank = OptaxState(x, zero[0], integer(-1), integer(0), zero, zero, zero[0], inner)
        return self._arrive(problem, blank._replace(extent=zero + problem.extent), x, inner)

    def step(self, problem: Objective, state: OptaxState) -> OptaxState:
        def update(function: Any, x: Array, inner: Any, value: Array, gradient: Array) -> Any:
            def of_tree(point: Any) -> Array:
                return function(ravel_pytree(point)[0])

            point, slope = problem.unravel(x), problem.unravel(gradient)
            change, inner = optax_update(self.optimiser, inner, of_tree, point, value, slope)
            return problem.clip(x + ravel_pytree(change)[0].astype(x.dtype)), inner

        def on_batch(carry: tuple[Array, Any], rows: Array) -> tuple[Any, None]:
            function = jax.tree_util.Partial(problem.on_rows, rows)
            return update(function, *carry, *jax.value_and_grad(function)(carry[0])), None

        if self.batch_size is None:
            x, inner = update(problem.function, state.x, state.inner, state.value, state.gradient)
        else:
            order = jax.random.permutation(
                jax.random.fold_in(problem.key, state.steps), problem.rows
            )
            batches = order[problem.rows % self.batch_size :].reshape(-1, self.batch_size)
            x, inner = lax.scan(on_batch, (state.x, state.inner), batches)[0]
        return self._arrive(problem, state, x, inner)

    def _arrive(self, problem: Objective, state: OptaxState, x: Array, inner: Any) -> OptaxState:
        value, _, gradient = problem.slope(x)
        steps, steepness = state.steps + 1, jnp.max(jnp.abs(gradient))
        steepest = jnp.maximum(state.steepest, steepness)
        level = steepness <= jnp.maximum(self.tolerance, 256 * epsilon(x)) * steepest
        ends = (~jnp.isfinite(steepness), Status.NOT_FINITE), (level, Status.CONVERGED)
        status, extent = self.status(steps, x, value, *ends), jnp.maximum(state.extent, jnp.abs(x))
        return OptaxState(x, value, steps, status, extent, gradient, steepest, inner)


class OptimiserState(NamedTuple):
    state: Any  # optax's own
    slow: Any  # the slow weights of `optax.lookahead`, or None


def optax_init(optimiser: Any, point: Any) -> OptimiserState:
    """The state of an optax optimiser at its start."""
    import optax

    def looks_ahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    if not hasattr(optimiser, "update"):
        raise TypeError(f"optimiser must be like optax.adam(1e-2), not {optimiser!r}")
    state = optimiser.init(point)
    has_slow_weights = any(map(looks_ahead, jax.tree.leaves(state, is_leaf=looks_ahead)))
    return OptimiserState(state, point if has_slow_weights else None)


def optax_update(
    optimiser: Any,
    inner: OptimiserState,
    function: Callable[[Any], Array],
    point: Any,
    value: Array,
    gradient: Any,
) -> tuple[Any, OptimiserState]:
    """The change to `point`, and the next state. A line search may call `function`."""
    import optax

    weights = point if inner.slow is None else optax.LookaheadParams(point, inner.slow)
    change, state = optax.with_extra_args_support(optimiser).update(
        gradient, inner.state, weights, value=value, grad=gradient, value_fn=function
    )
    if inner.slow is None:
        return change, OptimiserState(state, None)
    return change.fast, OptimiserState(state, optax.apply_updates(inner.slow, change.slow))
