"""What global searches share: a box, a key, a population under `vmap`, and a local finish."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import is_traced, only_when, static
from jaxfit.solvers.nelder_mead import NelderMead
from jaxfit.solvers.newton import Newton
from jaxfit.solvers.objective import Minimiser, Objective, integer, slack
from jaxfit.status import Status


@dataclass(frozen=True, kw_only=True)
class Global(Minimiser):
    """A search of a finite box. Success means a local minimum: no method can promise more.

    Attributes:
        population: How many members. None suits it to the number of parameters.
        fallback: Takes over if the polish stalls, as it does on a kink.
    """

    population: int | None = static(None)
    fallback: Minimiser | None = NelderMead()  # noqa: RUF009

    def check(self, bounds: Any, key: Any) -> None:
        name = type(self).__name__
        known = [b for b in jax.tree.leaves(bounds) if not is_traced(b)]
        if bounds is None or any(np.isinf(np.asarray(b)).any() for b in known):
            raise ValueError(f"{name} searches a box: pass finite bounds=(lower, upper)")
        if key is None:
            raise ValueError(f"{name} draws random numbers: pass key=jax.random.key(0)")
        if self.population is not None and self.population < 4:
            raise ValueError(f"population must be at least 4, not {self.population}")

    def scatter(self, problem: Objective, x: Array, default: int) -> Array:
        """x, then points drawn evenly from the box."""
        lower, upper = box(problem)
        shares = draw(problem, integer(-2), (self.population or default) - 1, x.size, like=x)
        return problem.clip(jnp.vstack([x, lower + shares * (upper - lower)]))


class PopulationState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    members: Array  # (population, p)
    values: Array
    spread: Array  # median less least of the first values: the objective's own unit
    idle: Array  # steps since the best value fell by tolerance·spread
    extra: Any  # the method's own


@dataclass(frozen=True, kw_only=True)
class Population(Global):
    """Each step proposes one trial for each member, and keeps some of them.

    Attributes:
        tolerance: Stop when the mean value is within tolerance·spread of the least, where
            the spread is the median less the least of the first values.
        patience: Or when the least value has not fallen by that much for so many steps.
        max_steps: The most generations.
        polish: Runs from the best member, and decides the status.
    """

    tolerance: float = 1e-8
    patience: int = 200
    max_steps: int = 10_000
    polish: Minimiser | None = Newton(max_steps=200)  # noqa: RUF009

    @abstractmethod
    def first_extra(self, members: Array) -> Any: ...

    @abstractmethod
    def propose(self, problem: Objective, state: PopulationState) -> tuple[Array, Any]:
        """The trials, and the new `extra`."""

    def keep(self, state: PopulationState, values: Array, extra: Any) -> tuple[Array, Any]:
        """Which trials replace their members, and the `extra` to go on with."""
        return values <= state.values, extra

    def settled(self, state: PopulationState) -> Array:
        gap = jnp.mean(state.values - state.value)
        return (gap < self.tolerance * state.spread) | (state.idle >= self.patience)

    def init(self, problem: Objective, x: Array) -> PopulationState:
        members = self.scatter(problem, x, max(40, 15 * x.size))
        values, extent = jnp.full_like(members[:, 0], np.inf), jnp.abs(members).max(0)
        status = jnp.where(jnp.isfinite(extent).all(), integer(Status.RUNNING), Status.BAD_DATA)
        return PopulationState(
            *(members[0], values[0], integer(-1), status.astype(np.int32), extent),
            *(members, values, values[0], integer(0), self.first_extra(members)),
        )

    def step(self, problem: Objective, state: PopulationState) -> PopulationState:
        first = state.steps < 0
        trials, extra = self.propose(problem, state)
        trials = jnp.where(first, state.members, problem.clip(trials))
        values = jax.vmap(problem.cost)(trials)
        kept, extra = self.keep(state, values, extra)
        values = jnp.where(kept | first, values, state.values)
        members = jnp.where(kept[:, None], trials, state.members)
        best = jnp.where(first, 0, values.argmin())  # a history begins at the start
        improved = values[best] <= state.value
        spread = only_when(first, _spread, state.spread, values)
        progress = state.value - values[best] > self.tolerance * spread + slack(values[best])
        state = state._replace(
            x=jnp.where(improved, members[best], state.x),
            value=jnp.where(improved, values[best], state.value),
            steps=state.steps + 1,
            members=members,
            values=values,
            spread=spread,
            idle=jnp.where(progress, 0, state.idle + 1),
            extra=extra,
        )
        ends = self.settled(state) & ~first, Status.CONVERGED
        return state._replace(status=self.status(state.steps, state.x, values.min(), ends))


def _spread(values: Array) -> Array:
    middle = (jnp.isfinite(values).sum() - 1) // 2
    ordered = jnp.sort(values)
    return ordered[middle] - ordered[0]


def box(problem: Objective) -> tuple[Array, Array]:
    assert problem.bounds is not None
    return problem.bounds


def draw(problem: Objective, steps: Array, *shape: int, like: Array) -> Array:
    """Uniform numbers in [0, 1) for one step. One call is far cheaper than several."""
    key = jax.random.fold_in(problem.key, steps + 2)
    return jax.random.uniform(key, shape, np.float32).astype(like.dtype)
