"""A minimisation problem over a flat vector, and the measures that its solvers share.

No test here or in a solver compares a value, a gradient or a step with a constant: each is
measured against its own rounding error or its own history, so units do not matter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.status import Status


@dataclass(frozen=True)
class Objective:
    """Minimise function(x) subject to lower ≤ x ≤ upper.

    Attributes:
        function: Maps x of shape (p,) to a scalar.
        unravel: Maps x to the user's pytree.
        bounds: `(lower, upper)`, each of shape (p,), or None.
        key: For solvers that draw random numbers.
        on_rows: The function on some rows of the data, for a solver with a `batch_size`.
        rows: How many rows the data have.
        extent: The largest |xᵢ| that an earlier solver met: the unit of an xᵢ near zero.
        l1: Weights c of shape (p,), if `function` is smooth but for Σcᵢ|xᵢ|.
        project: Maps x to the nearest point of the set that it must stay in.
        dear: The function reads so much data that a Hessian costs more than the search does.
        halved: x is the (u, v) of `in_halves`.
    """

    function: Callable[[Array], Array]
    unravel: Callable[[Array], Any]
    bounds: tuple[Array, Array] | None = None
    key: Any = None
    on_rows: Any = None
    rows: int = 0
    extent: Array | float = 0.0
    l1: Array | None = None
    project: Callable[[Array], Array] | None = None
    dear: bool = False
    halved: bool = False

    def cost(self, x: Array) -> Array:
        """The function, with NaN as +∞ so that it loses every comparison."""
        value = self.function(x)
        return jnp.where(jnp.isnan(value), np.inf, value)

    def slope(self, x: Array) -> tuple[Array, Array, Array]:
        """The value, which parameters no bound holds, and the gradient for those."""
        value, gradient = jax.value_and_grad(self.function)(x)
        free = self.free(x, gradient)
        return value, free, jnp.where(free, gradient, 0)

    def free(self, x: Array, gradient: Array, margin: Array | None = None) -> Array:
        """The parameters that no bound holds, with a slope of more than any `margin`."""
        free, least = jnp.ones(x.shape, bool), 0 if margin is None else margin
        if self.halved:  # freeing both halves of one entry would only make H singular
            free = (x != 0) | (jnp.roll(x, x.size // 2) == 0)
            if margin is not None:
                least = jnp.where(gradient > jnp.roll(gradient, x.size // 2), 0, margin)
        if self.bounds is None:
            return free
        lower, upper = self.bounds
        held = (x <= lower) & (gradient > least) | (x >= upper) & (gradient < -least)
        return free & ~held & (lower < upper)

    def in_halves(
        self, x: Array, units: Array
    ) -> tuple[Objective, Array, Callable[[Array], Array]]:
        """The problem in z = (u, v), with x/units = u − v and u, v ≥ 0 wherever `l1` is positive.

        There |x|/units is u + v, which is smooth. Also returns the z of `x`, and the map back.
        """
        assert self.l1 is not None
        weights, split = self.l1, self.l1 > 0

        def halves(x: Array) -> Array:
            x = x / units
            below = jnp.where(split, jnp.maximum(-x, 0), 0)
            return jnp.stack([jnp.where(split, jnp.maximum(x, 0), x), below])

        def join(z: Array) -> Array:
            return (z[: x.size] - z[x.size :]) * units

        def function(z: Array) -> Array:
            x, sizes = join(z), z.reshape(2, -1).sum(0) * units
            return self.function(x) + jnp.sum(weights * (sizes - x * jnp.sign(x)))

        sides = self.bounds or (jnp.full_like(x, -np.inf), jnp.full_like(x, np.inf))
        low, high = map(halves, sides)
        bounds = jnp.append(low[0], high[1]), jnp.append(high[0], low[1])
        problem = Objective(
            function, lambda z: self.unravel(join(z)), bounds, self.key, halved=True
        )
        return problem, halves(x).ravel(), join

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else jnp.clip(x, *self.bounds)

    def move(self, x: Array, direction: Array, length: Array) -> Array:
        """x + length·direction, landing exactly on any bound that it reaches."""
        if self.bounds is None:
            return x + length * direction
        wall, room = self._walls(x, direction)
        return jnp.where(length >= room, wall, self.clip(x + length * direction))

    def room(self, x: Array, direction: Array) -> Array:
        """The length at which a moving parameter first meets a bound."""
        if self.bounds is None:
            return jnp.array(np.inf, x.dtype)
        room = self._walls(x, direction)[1]
        return jnp.min(jnp.where(room > 0, room, np.inf))

    def _walls(self, x: Array, direction: Array) -> tuple[Array, Array]:
        assert self.bounds is not None
        wall = jnp.where(direction < 0, *self.bounds)
        return wall, jnp.where(direction == 0, np.inf, (wall - x) / direction)


class Minimiser(ABC):
    """A solver for `minimize`. Its state also has an `extent`, to hand to its polish."""

    if TYPE_CHECKING:

        @property
        def max_steps(self) -> int: ...

    def check(self, bounds: Any, key: Any) -> None:  # noqa: B027
        """Raise if this solver cannot work with these arguments of `minimize`."""

    @abstractmethod
    def init(self, problem: Objective, x: Array) -> Any: ...

    @abstractmethod
    def step(self, problem: Objective, state: Any) -> Any: ...

    def status(self, steps: Array, x: Array, value: Array, *ends: tuple[Array, Status]) -> Array:
        """The first of `ends` that holds, unless the search ran away or never began."""
        huge = jnp.finfo(x.dtype).max ** 0.45
        reasons = (
            ((steps > 0) & ((value == -np.inf) | jnp.any(jnp.abs(x) > huge)), Status.UNBOUNDED),
            (~jnp.isfinite(value), Status.NOT_FINITE),
            *ends,
            (steps >= self.max_steps, Status.MAX_STEPS),
        )
        status = integer(Status.RUNNING)
        for holds, reason in reversed(reasons):
            status = jnp.where(holds, np.int32(reason), status)
        return status


def integer(value: int) -> Array:
    return jnp.asarray(np.int32(value))


def epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)


def slack(value: Array) -> Array:
    """The least change of the objective that is more than rounding."""
    return 8 * epsilon(value) * jnp.abs(value)


def unit(extent: Array) -> Array:
    """A length for each parameter, even one that has only ever been zero."""
    return jnp.where(extent > 0, extent, 1)


def negligible(step: Array, x: Array, extent: Array, tolerance: float) -> Array:
    """Whether |stepᵢ| ≤ tolerance·|xᵢ|, or is lost in the rounding of the extent, for all i."""
    return jnp.all(jnp.abs(step) <= tolerance * jnp.abs(x) + 16 * epsilon(x) * extent)
