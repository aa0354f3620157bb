"""What a driver may assume of a solver, and a solver of its problem."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, dataclass_transform

import jax
from jax import Array

T = TypeVar("T")


def static(default: T) -> T:
    """A setting that changes the compiled program. All other fields are pytree leaves."""
    return field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def solver_class(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree, so a new tolerance compiles nothing."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, kw_only=True)(cls))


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
