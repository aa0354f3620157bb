"""What each parameter of a model does, by dimensional analysis of its program.

The logarithm of every value's size is a linear form in those of the parameters, the
variables and y. Terms that are added have like sizes, and the argument of an exponential
or a sine is of order one. Solving these equations gives k ~ 1/x in exp(−k·x).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxfit.backend.tracing.primitives import (
    COMPARISONS,
    LINEAR_MAPS,
    PERIODIC,
    POWERS,
    PRODUCTS,
    SUMS,
    TRANSCENDENTAL,
)
from jaxfit.backend.tracing.program import Program, Slot

_MOST_TERMS = 64


class Role(NamedTuple):
    """A parameter's size is about `factor`·Π size^`powers`, over the variables and then y."""

    powers: np.ndarray | None  # None if the equations leave it open
    factor: float
    shifts: bool  # it is added to or compared with a function of the variables
    periodic: bool  # it is inside a sine, or an imaginary exponent

    @property
    def variable(self) -> int | None:
        """The one variable whose size, or its reciprocal, this parameter has."""
        if self.powers is None or self.powers[-1] or abs(self.powers).sum() != 1:
            return None
        return int(abs(self.powers).argmax()) if abs(self.powers).max() == 1 else None

    @property
    def is_phase(self) -> bool:
        return self.periodic and self.shifts and self.powers is not None and not self.powers.any()

    @property
    def is_location(self) -> bool:
        return self.shifts and self.variable is not None and self.power == 1

    @property
    def is_frequency(self) -> bool:
        """Or a period."""
        return self.periodic and self.variable is not None and not self.is_location

    @property
    def power(self) -> float:
        return 0 if self.powers is None else self.powers.sum()


class _Value(NamedTuple):
    size: np.ndarray | None  # None for zero, which is like anything
    terms: frozenset[frozenset[int]]  # the inputs that each of its additive terms reads
    imaginary: bool = False  # whether it is i times a real number
    zero: bool = False  # whether it comes from the real part of such a number

    @property
    def inputs(self) -> frozenset[int]:
        return frozenset().union(*self.terms)


def roles(
    program: Program, scalars: np.ndarray, parameters: int, variables: int
) -> tuple[list[Role], list[frozenset[int]]]:
    """The role of each parameter, and the parameters in each additive term of the output."""
    known = parameters + variables
    axes = np.eye(known + 2)  # then y, and the logarithm of a constant
    one, equations = 0 * axes[0], _Equations(parameters)
    results: dict[int, _Value] = {}
    shifting: set[int] = set()
    periodic: set[int] = set()
    limits = []  # a number that only clips a value or offsets a parameter may be far from its size

    def read(slot: Slot) -> _Value:
        if slot.kind == "result":
            return results[slot.at]
        if slot.kind == "input":
            return _Value(axes[slot.at] if slot.at < known else one, _term([slot.at]))
        value = scalars[slot.at] if slot.kind == "scalar" else slot.at
        size = axes[-1] * math.log(abs(value)) if 0 < abs(value) < math.inf else None
        return _Value(size, _term([]), value.imag != 0 == value.real)

    def varies(value: _Value) -> bool:
        return max(value.inputs, default=0) >= parameters

    def rank(value: _Value) -> tuple[bool, bool]:
        return varies(value), bool(value.inputs)

    for primitive, params, slots, names in program.instructions:
        name, values = primitive.name, [read(slot) for slot in slots]
        terms = _term(i for value in values for i in value.inputs)
        size, imaginary = values[0].size if values else one, False
        if name in SUMS or name in COMPARISONS:
            parts = sorted(values[name == "select_n" :], key=rank, reverse=True)
            sizes = [part.size for part in parts if part.size is not None]
            for other in sizes[1:]:
                if (name in ("max", "min") or not varies(parts[0])) and not other[:-1].any():
                    limits.append((sizes[0], other))
                else:
                    equations.add(sizes[0], other)
            if varies(parts[0]):  # in x − c + i·g, c is a place and g is a width
                along = [part for part in parts if part.imaginary == parts[0].imaginary]
                shifting.update(*(part.inputs for part in along if not varies(part)))
                ratio = parts[0].inputs if name == "sub" and not parts[1].inputs else ()
                if len(ratio) == 2:  # as in x/c − 1
                    shifting.add(min(ratio))
            size = sizes[0] if sizes else None
            if name in ("add", "sub"):
                terms = values[0].terms | values[1].terms
            elif name not in ("max", "min", "rem", *SUMS):
                size = one
        elif name in PRODUCTS or name == "div":
            left, right = values
            imaginary = left.imaginary != right.imaginary
            if size is not None and right.size is not None:
                size = size - right.size if name == "div" else size + right.size
            factors = _term(right.inputs) if name == "div" else right.terms
            if len(left.terms) * len(factors) <= _MOST_TERMS:
                terms = frozenset(a | b for a in left.terms for b in factors)
        elif name == "name" and params["name"] == "states":  # those of a differential equation
            size = axes[-2]
        elif name == "faddeeva":  # a density, whose widths have the units of its argument
            for width in values[1:]:
                equations.add(size, width.size)
            size = None if size is None else -size
        elif name in TRANSCENDENTAL:
            equations.add(size, one)
            turns = name in PERIODIC or (name == "exp" and values[0].imaginary)
            periodic.update(values[0].inputs if turns else ())
            size = one
        elif name == "pow":  # an unknown exponent is taken as one
            equations.add(values[1].size, one)
            if size is not None and slots[1].kind in ("literal", "scalar"):
                exponent = slots[1].at if slots[1].kind == "literal" else scalars[slots[1].at]
                size = size * exponent.real
        elif size is not None:
            size = size * (params["y"] if name == "integer_pow" else POWERS.get(name, 1))
            terms = values[0].terms if name in LINEAR_MAPS else terms
        # A trace multiplies a complex number by a real one part by part.
        zero = (
            any(v.zero for v in values) if name == "mul" else name == "real" and values[0].imaginary
        )
        imaginary |= name == "complex" and values[0].zero
        results.update(dict.fromkeys(names, _Value(size, terms, imaginary, zero)))

    output = read(program.outputs[0])
    for pair in (output.size, axes[-2]), *limits:
        equations.add(*pair)
    found = [Role(*equations.solution(i), i in shifting, i in periodic) for i in range(parameters)]
    return found, [frozenset(i for i in term if i < parameters) for term in output.terms]


def _term(inputs: Iterable[int]) -> frozenset[frozenset[int]]:
    return frozenset([frozenset(inputs)])


class _Equations:
    """Gauss–Jordan elimination, which ignores an equation that says nothing new of the unknowns."""

    def __init__(self, unknowns: int) -> None:
        self.unknowns = unknowns
        self.rows: dict[int, np.ndarray] = {}

    def add(self, left: np.ndarray | None, right: np.ndarray | None) -> None:
        if left is None or right is None:
            return
        row = left - right
        for pivot, other in self.rows.items():
            row = row - row[pivot] * other
        pivot = int(abs(row[: self.unknowns]).argmax())
        if abs(row[pivot]) > 1e-9:
            row = row / row[pivot]
            self.rows = {i: other - other[pivot] * row for i, other in self.rows.items()}
            self.rows[pivot] = row

    def solution(self, unknown: int) -> tuple[np.ndarray | None, float]:
        row = self.rows.get(unknown)
        if row is None or np.count_nonzero(row[: self.unknowns].round(9)) > 1:
            return None, 1.0
        return -row[self.unknowns : -1].round(9), math.exp(np.clip(-row[-1], -300, 300))
