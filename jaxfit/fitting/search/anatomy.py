"""How a model is built from its free parameters, as the search and the labels need to know."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.tracing.roles import Role, roles
from jaxfit.fitting.problem import Problem

Part = tuple[int, ...]


class Exchange(NamedTuple):
    """Parameters that may give the same curve when they trade values."""

    first: Part
    second: Part
    key: tuple[int, int]  # one from each, whose order tells the two labellings apart


@dataclass(frozen=True)
class Anatomy:
    """Parameters are given by their positions among the independent ones.

    Attributes:
        roles: Of every parameter.
        terms: The parameters in each additive term of the model.
        free: Those that are fitted.
        linear: Those of them in which the model is jointly affine.
        opaque: Whether the model is only called, so that nothing is known of its form.
    """

    roles: list[Role]
    terms: list[frozenset[int]]
    free: tuple[int, ...]
    linear: tuple[int, ...]
    opaque: bool = False

    @staticmethod
    def of(problem: Problem, variables: int | None = None) -> Anatomy:
        """A table may have more `variables` than the data: the arrays that the model read."""
        curve, data, parameters = problem
        sizes = len(parameters.names), len(data.x) if variables is None else variables
        own = curve.source or curve  # a prior is in other units than y
        found = _analysed(own.program, own.scalars.tobytes(), parameters.free, *sizes)
        if curve.source:  # a tied parameter with a prior may not be affine in the others
            linear = affine_inputs(curve.program, parameters.free)
            found = _with_linear(found, tuple(i for i in found.linear if i in linear))
        return replace(found, opaque=True) if curve.opaque else found

    def parts_of(self, chosen: Collection[int]) -> list[Part]:
        """Each set of `chosen` nonlinear parameters that act together, with their amplitudes."""
        parts: dict[frozenset[int], frozenset[int]] = {}
        for term in self.terms:
            if shape := term.intersection(chosen).difference(self.linear):
                parts[shape] = parts.get(shape, shape) | term.intersection(chosen)
        whole = (part for shape, part in parts.items() if not any(shape < other for other in parts))
        return sorted(tuple(sorted(part)) for part in whole)

    @functools.cached_property
    def parts(self) -> list[Part]:
        return self.parts_of(self.free)

    @functools.cached_property
    def removable(self) -> list[Part]:
        """The parameters of its own of each part that vanishes with its amplitudes."""
        found = []
        for part in self.parts:
            others = [term for term in self.terms if not term.intersection(self.free) <= {*part}]
            own = {*part}.difference(*others, *(other for other in self.parts if other != part))
            reached = [term for term in self.terms if term & own]
            if own and all(term & own & {*self.linear} for term in reached):
                found.append(tuple(sorted(own)))
        return found

    @functools.cached_property
    def exchanges(self) -> list[Exchange]:
        """Pairs of parts of one form, and then pairs of like parameters within a part."""
        if self.opaque:  # every pair would have to be tried, each with a fit
            return []
        found, roles = [], self.roles
        for first, second in itertools.combinations(self.parts, 2):
            one, other = (tuple(sorted({*a} - {*b})) for a, b in ((first, second), (second, first)))
            keys = [pair for pair in zip(one, other, strict=False) if pair[0] not in self.linear]
            if keys and len(one) == len(other):
                key = max(keys, key=lambda k: (roles[k[0]].is_location, roles[k[0]].is_frequency))
                found.append(Exchange(one, other, key))
        pairs = {pair for part in self.parts for pair in itertools.combinations(part, 2)}
        for i, j in sorted(pairs):
            if {i, j}.isdisjoint(self.linear) and _alike(roles[i], roles[j]):
                found.append(Exchange((i,), (j,), (i, j)))
        return found

    @functools.cached_property
    def turns(self) -> np.ndarray:
        """For each parameter that is an angle, one turn in its unit. For the others, zero."""
        turns = np.zeros(len(self.roles))
        for i in set(self.free).difference(self.linear):
            role = self.roles[i]
            if role.periodic and role.powers is not None and not role.powers.any():
                turns[i] = 2 * np.pi * role.factor
        return turns

    @property
    def periodic(self) -> bool:
        return any(self.roles[i].is_frequency for i in self.free if i not in self.linear)

    @functools.cached_property
    def angles(self) -> list[int]:
        return np.flatnonzero(self.turns).tolist()

    @functools.cached_property
    def signed(self) -> np.ndarray:
        """Which parameters, such as widths and rates, may have a sign that is only a convention."""
        shape = [i in self.free and i not in self.linear for i in range(len(self.roles))]
        return np.array(shape) & (self.turns == 0) & [not r.is_location for r in self.roles]

    @functools.cached_property
    def features(self) -> list[list[int]]:
        """The places among the free ones of each part's amplitudes, and each width or rate."""
        found = [[i for i in part if i in self.linear] for part in self.parts]
        found += [[i] for i in np.flatnonzero(self.signed).tolist() if not self.opaque]
        return [[*map(self.free.index, feature)] for feature in found if feature]

    def moved_far(self, start: Sequence[Any], ends: Sequence[Any]) -> Any:
        """Whether a fit could have changed a sign, an order or a turn on its way.

        `start` has the independent parameters and `ends` the free ones, each a number or a column.
        """
        far: Any = False
        for place, i, other, half_turn in self._limits_of_moves:
            reach = half_turn or abs(start[i] if other is None else (start[i] - start[other]) / 2)
            far = far | (abs(ends[place] - start[i]) > reach)
        return far

    @functools.cached_property
    def _limits_of_moves(self) -> list[_Limit]:
        limits = [(i, None, 0.0) for i in np.flatnonzero(self.signed).tolist()]
        limits += [(i, None, float(self.turns[i] / 2)) for i in self.angles]
        pairs = [(i, j, 0.0) for e in self.exchanges for i, j in (e.key, e.key[::-1])]
        return [_Limit(self.free.index(limit[0]), *limit) for limit in (*limits, *pairs)]


class _Limit(NamedTuple):
    """A move of a `half_turn`, or half way to an `other`, or if neither is given, to zero."""

    place: int  # among the free parameters
    parameter: int
    other: int | None
    half_turn: float


def _alike(one: Role, other: Role) -> bool:
    same_units = np.array_equal(one.powers, other.powers)  # type: ignore[arg-type]
    return same_units and (one.shifts, one.periodic) == (other.shifts, other.periodic)


def _with_linear(found: Anatomy, linear: tuple[int, ...]) -> Anatomy:
    return found if linear == found.linear else replace(found, linear=linear)


@functools.lru_cache(maxsize=256)
def _analysed(
    program: Program, scalars: bytes, free: tuple[int, ...], size: int, variables: int
) -> Anatomy:
    found, terms = roles(program, np.frombuffer(scalars), size, variables)
    return Anatomy(found, terms, free, tuple(sorted(affine_inputs(program, free))))
