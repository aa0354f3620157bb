"""What a driver may assume of a solver, and a solver of its problem."""

from typing import Any, Protocol

from jax import Array


class State(Protocol):
    """A pytree of arrays with at least these fields."""

    @property
    def x(self) -> Array:
        """The best point so far, as a flat vector."""

    @property
    def value(self) -> Array:
        """The objective at `x`."""

    @property
    def steps(self) -> Array:
        """Trials so far; −1 if evaluating the start is left to the first `step`."""

    @property
    def status(self) -> Array:
        """A `Status`, as an integer."""


class Solver(Protocol):
    """Two pure functions. Drivers own the loop, and never step a finished state.

    A solver may name another as its `polish`, and a third as its `fallback`:
    `drivers.polish` says when they run.
    """

    @property
    def max_steps(self) -> int: ...

    def init(self, problem: Any, x: Array) -> State: ...

    def step(self, problem: Any, state: Any) -> State: ...
