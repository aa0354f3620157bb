"""Parameters that are formulas in other parameters."""

import difflib
import graphlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxfit.fitting.model.expression import Expression


@dataclass(frozen=True)
class Ties:
    """Maps the independent parameters to all of them.

    Attributes:
        formulas: `(name, text)` for each tied parameter, after any that its text reads.
        names: The model's parameters, and then the new ones that the formulas bring in.
        independent: Those of `names` that are not tied.
    """

    formulas: tuple[tuple[str, str], ...]
    names: tuple[str, ...]
    independent: tuple[str, ...]
    expressions: dict[str, Expression] = field(compare=False)

    @classmethod
    def of(
        cls,
        tied: Mapping[str, Any],
        names: tuple[str, ...],
        variables: Collection[str] = (),
        declared: Collection[str] = (),
    ) -> Self:
        """Check the ties of a model's parameters `names`. A `declared` new name is no slip."""
        expressions = {name: _parsed(name, text) for name, text in tied.items()}
        read = dict.fromkeys(word for formula in expressions.values() for word in formula.names)
        untied, new = [n for n in names if n not in tied], [n for n in read if n not in names]
        for word in new:
            if word in variables:
                raise ValueError(f"a tie reads {word}, which is a variable: it may read parameters")
            unlike = [name for name in untied if word not in name and name not in word]
            if word not in declared and (close := difflib.get_close_matches(word, unlike, 1, 0.85)):
                raise ValueError(
                    f"a tie reads {word!r}. Did you mean {close[0]!r}? If it is a new parameter, "
                    "give it a start or bounds"
                )
        graph = {name: formula.names for name, formula in expressions.items()}
        try:
            order = [n for n in graphlib.TopologicalSorter(graph).static_order() if n in tied]
        except graphlib.CycleError as error:
            raise ValueError(f"the ties are circular: {' → '.join(error.args[1])}") from None
        formulas = tuple((name, expressions[name].text) for name in order)
        return cls(formulas, (*names, *new), (*untied, *new), expressions)

    def expand(self, values: Sequence[Any]) -> list[Any]:
        """The values of all `names`, from those of the `independent` ones."""
        known = dict(zip(self.independent, values, strict=True))
        for name, _ in self.formulas:
            known[name] = jnp.asarray(self.expressions[name].evaluate(known), values[0].dtype)
        return [known[name] for name in self.names]


@dataclass(frozen=True)
class Substitution:
    """For `Curve.wrapped`: gives a curve of the first `size` names the values that they take."""

    ties: Ties
    size: int

    def __call__(self, model: Callable[..., Array], values: Sequence[Any], x: Any) -> Array:
        return model(self.ties.expand(values)[: self.size], x)


def _parsed(name: str, text: Any) -> Expression:
    if not isinstance(text, str):
        raise TypeError(f'the tie of {name} must be text such as "2*a": a number belongs in fixed')
    return Expression(text)
