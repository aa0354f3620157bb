"""Any local solver, from many starts at once."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import as_pytree, select
from jaxfit.solvers.lbfgs import LBFGS
from jaxfit.solvers.objective import Minimiser, Objective
from jaxfit.solvers.population import Global
from jaxfit.status import Status


class MultistartState(NamedTuple):
    x: Array
    value: Array
    steps: Array
    status: Array
    extent: Array
    runs: Any  # the local solver's states, stacked


@as_pytree
@dataclass(frozen=True)
class Multistart(Global):
    """Run `solver` from x0 and from random points of the box, and polish the lowest end.

    Examples:
        >>> solver, key = jf.solvers.Multistart(population=8), jax.random.key(0)
        >>> jf.minimize(jnp.cos, -0.5, solver=solver, bounds=(-1, 6), key=key).x.round(6)
        Array(3.141593, dtype=float64)
    """

    solver: Minimiser = LBFGS()  # noqa: RUF009

    @property
    def max_steps(self) -> int:
        return self.solver.max_steps

    @property
    def polish(self) -> Minimiser | None:
        return getattr(self.solver, "polish", None)

    @property
    def batch_size(self) -> int | None:
        return getattr(self.solver, "batch_size", None)

    def check(self, bounds: Any, key: Any) -> None:
        if not isinstance(self.solver, Minimiser):
            raise TypeError(f"Multistart needs a solver for minimize, not {self.solver!r}")
        super().check(bounds, key)
        self.solver.check(bounds, key)

    def init(self, problem: Objective, x: Array) -> MultistartState:
        starts = self.scatter(problem, x, max(256, 16 * x.size))
        state = _summary(jax.vmap(functools.partial(self.solver.init, problem))(starts))
        status = jnp.where(jnp.isfinite(starts).all(), state.status, np.int32(Status.BAD_DATA))
        return state._replace(status=status)

    def step(self, problem: Objective, state: MultistartState) -> MultistartState:
        def advance(run: Any) -> Any:
            return select(run.status == Status.RUNNING, self.solver.step(problem, run), run)

        return _summary(jax.vmap(advance)(state.runs))


def _summary(runs: Any) -> MultistartState:
    steps, running = runs.steps.max(), jnp.any(runs.status == Status.RUNNING)
    best = jnp.argmin(jnp.where(jnp.isnan(runs.value), np.inf, runs.value))
    best = jnp.where(running & (steps <= 0), 0, best)  # a history begins at the start
    status = jnp.where(running, np.int32(Status.RUNNING), runs.status[best])
    return MultistartState(runs.x[best], runs.value[best], steps, status, runs.extent[best], runs)
