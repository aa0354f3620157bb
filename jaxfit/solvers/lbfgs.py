"""Limited-memory BFGS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import pytree_class, select, static
from jaxfit.linalg import norm
from jaxfit.solvers.backtracking import SearchState, advance, begin
from jaxfit.solvers.curvature import MOST_DENSE_PARAMETERS
from jaxfit.solvers.newton import Newton
from jaxfit.solvers.objective import Minimiser, Objective, epsilon, negligible, unit
from jaxfit.status import Status

_STALLED = 20  # steps without progress
_MOST_UNROLLED = 6


class Memory(NamedTuple):
    """The recent changes s of x and y of the gradient, oldest first."""

    moves: Array
    changes: Array
    weights: Array  # 1/(s·y), or zero for an empty place


@pytree_class
class LBFGS(Minimiser):
    """The default for `minimize`: step by −Bg, with B ≈ H⁻¹ built from recent gradients.

    B knows only the directions that it has travelled, so a short step proves little.
    Newton's method therefore has the last word, and takes over where this one crawls.

    Attributes:
        tolerance: Hand over when every |(Bg)ᵢ| ≤ tolerance·|xᵢ|, or is lost in rounding.
        max_steps: The most trials.
        memory: How many pairs of gradients to keep. With two for each parameter, B is kept whole.
        polish: None compiles sooner, but cannot tell a minimum from a saddle,
            or from a badly scaled valley.

    Examples:
        >>> solver = jf.solvers.LBFGS(memory=5)
        >>> jf.minimize(lambda x: jnp.cosh(x - 2), 0.0, solver=solver).x.round(9)
        Array(2., dtype=float64)
    """

    tolerance: float = 1e-11
    max_steps: int = 10_000
    memory: int = static(10)
    polish: Minimiser | None = Newton()

    def init(self, problem: Objective, x: Array) -> SearchState:
        if self.memory < 1:
            raise ValueError(f"memory must be at least 1, not {self.memory}")
        if 2 * x.size <= self.memory:
            return begin(problem, x, jnp.zeros((x.size, x.size), x.dtype))
        empty = jnp.zeros((self.memory, x.size), x.dtype)
        return begin(problem, x, Memory(empty, empty, empty[:, 0]))

    def step(self, problem: Objective, state: SearchState) -> SearchState:
        value, free, gradient = problem.slope(state.trial)
        move = state.trial - state.x
        change = jnp.where(free & (move != 0), gradient - state.gradient, 0)
        curved = jnp.sum(move * change) > -(epsilon(move) ** 0.5) * jnp.sum(move * state.gradient)
        curved &= jnp.any(move != 0)
        move, change, curved = lax.optimization_barrier((move, change, curved))
        update = learn if isinstance(state.model, Memory) else _learn_whole
        memory, direction = update(state.model, move, change, gradient)
        # With no curvature to learn from, lengthen the stride until some appears.
        stride = jnp.where(jnp.any(move != 0), 4 * norm(move), unit(norm(state.extent)) / 10)
        downhill = -gradient / unit(norm(gradient)) * stride
        direction = jnp.where(free, jnp.where(curved, direction, downhill), 0)
        memory = select(curved, memory, state.model)
        direction = lax.optimization_barrier(direction)
        state = advance(problem, state, value, gradient, memory, direction)

        short = negligible(state.direction, state.x, state.extent, self.tolerance)
        stalled = state.idle >= _STALLED
        if self.polish is not None and move.size <= MOST_DENSE_PARAMETERS:
            stalled |= state.steps >= 200 + 20 * move.size
        ends = (short, Status.CONVERGED), (stalled, Status.STALLED)
        return state._replace(status=self.status(state.steps, state.x, state.value, *ends))


def learn(memory: Memory, move: Array, change: Array, gradient: Array) -> tuple[Memory, Array]:
    """Learn one pair, and return −Bg by the two-loop recursion."""
    curvature = jnp.sum(move * change)
    pair = Memory(move, change, jnp.where(curvature == 0, 0, 1 / curvature))
    memory = jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), memory, pair)

    def remove(vector: Array, pair: Memory) -> tuple[Array, Array]:
        share = pair.weights * jnp.sum(pair.moves * vector)
        return vector - share * pair.changes, share

    def restore(vector: Array, both: tuple[Memory, Array]) -> tuple[Array, None]:
        pair, share = both
        return vector + (share - pair.weights * jnp.sum(pair.changes * vector)) * pair.moves, None

    unroll = len(memory.weights) <= _MOST_UNROLLED
    vector, shares = lax.scan(remove, -gradient, memory, reverse=True, unroll=unroll)
    vector *= curvature / unit(jnp.sum(change * change))
    return memory, lax.scan(restore, vector, (memory, shares), unroll=unroll)[0]


def _learn_whole(
    inverse: Array, move: Array, change: Array, gradient: Array
) -> tuple[Array, Array]:
    """`learn` for B held as a matrix, which is zero before the first pair."""
    curvature = jnp.sum(move * change)
    first = ~inverse.any()
    inverse = jnp.where(first, jnp.eye(move.size, dtype=move.dtype), inverse)
    weight, image = jnp.where(curvature == 0, 0, 1 / curvature), jnp.sum(inverse * change, 1)
    # The update soon shrinks a B that is too large, but is slow to enlarge one that is too small.
    scale = curvature / unit(jnp.sum(change * image))
    scale = lax.optimization_barrier(jnp.where(first, scale, jnp.maximum(scale, 1)))
    inverse, image = scale * inverse, scale * image
    half = weight * ((1 + weight * jnp.sum(change * image)) / 2 * move - image)
    inverse = lax.optimization_barrier(inverse + move * half[:, None] + half * move[:, None])
    return inverse, -jnp.sum(inverse * gradient, 1)
