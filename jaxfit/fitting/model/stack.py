"""The models of a joint fit, side by side."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxfit.fitting.model.curve import Shape
from jaxfit.fitting.model.forms import Combination, Form, Layout, arranged


class Member(NamedTuple):
    """How one model takes part in a joint fit."""

    name: str  # of its data set
    names: tuple[str, ...]  # of its parameters, as it knows them
    joint_names: tuple[str, ...]  # the same, as the joint fit knows them
    layout: Layout
    variables: int  # how many
    shape: Shape  # of one fit's y
    complex: bool


@dataclass(eq=False)
class Stack(Combination):
    """Its x is a tuple of the variables of all `parts`, and it gives all their points in a row."""

    members: tuple[Member, ...] = ()

    def __str__(self) -> str:
        return "; ".join(f"{member.name}: {part}" for member, part in self._pairs)

    @property
    def defaults(self) -> dict[str, float]:
        return dict(reversed(self._renamed("defaults")))

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """A parameter of several models keeps within the bounds of each."""
        found: dict[str, tuple[float, float]] = {}
        for name, (low, high) in self._renamed("bounds"):
            lowest, highest = found.get(name, (low, high))
            found[name] = max(low, lowest), min(high, highest)
        return found

    def parameters(self, layout: Layout) -> tuple[str, ...]:
        return tuple(dict.fromkeys(n for member in self.members for n in member.joint_names))

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        return self.parameters(layout)

    def state(self) -> tuple[Any, ...]:
        return *super().state(), self.members

    def evaluate(self, x: Any, values: Mapping[str, Any]) -> Any:
        arrays, rows = iter(x), []
        for member, part in self._pairs:
            own = arranged(member.layout, [*itertools.islice(arrays, member.variables)])
            named = {a: values[b] for a, b in zip(member.names, member.joint_names, strict=True)}
            row = jnp.broadcast_to(jnp.asarray(part.evaluate(own, named)), member.shape).ravel()
            rows += [row.real, row.imag] if member.complex else [row]
        return jnp.concatenate(rows)

    @property
    def _pairs(self) -> zip[tuple[Member, Form]]:
        return zip(self.members, self.parts, strict=True)

    def _renamed(self, field: str) -> list[tuple[str, Any]]:
        return [
            (member.joint_names[member.names.index(name)], value)
            for member, part in self._pairs
            for name, value in getattr(part, field).items()
            if name in member.names
        ]
