"""Starts, bounds, fixed values and ties, from the forms that users give to arrays."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.backend.tracing.program import trace
from jaxfit.backend.tracing.reuse import recall
from jaxfit.fitting.chunks import take
from jaxfit.fitting.columns import column
from jaxfit.fitting.model import Curve, Layout, Model, Shape, broadcasts
from jaxfit.fitting.ties import Substitution, Ties

_NO_BOUNDS = np.array([[[-np.inf], [np.inf]]])


class ParameterMap(NamedTuple):
    """How the free parameters, which a solver moves, give all the others.

    The independent parameters are the free and the fixed ones. The tied ones follow from them. The
    first axis of each array broadcasts over the fits, and the last runs over `names`.
    """

    names: tuple[str, ...]  # of the independent parameters
    free: tuple[int, ...]  # their positions in `names`
    start: np.ndarray  # (fits, names), with the fixed values
    bounds: np.ndarray | None = None  # (fits, 2, names): the lower, then the upper
    invalid: np.ndarray | None = None  # (fits,): whose own start or bounds are bad
    missing: tuple[int, ...] = ()  # positions whose start is only a placeholder
    ties: Ties | None = None
    priors: dict[str, np.ndarray] | None = None  # (fits, 2): a value and its standard error

    @property
    def all_names(self) -> tuple[str, ...]:
        """The names that a result reports: the tied ones too."""
        return self.ties.names if self.ties else self.names

    def rows(self, rows: Any) -> Self:
        """The map of some of the fits."""
        arrays = {"start": self.start, "bounds": self.bounds, "invalid": self.invalid}
        priors = self.priors and {name: take(a, rows) for name, a in self.priors.items()}
        taken: Any = {k: take(a, rows) for k, a in arrays.items() if a is not None}
        return self._replace(**taken, priors=priors)

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """A row of `start` for each of `rows`. It must not be written to."""
        start = take(self.start, rows)
        return start if len(start) == len(rows) else np.broadcast_to(start, (len(rows), start.size))

    def limits(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds, with a row for each of `rows`. Neither may be written to."""
        bounds = _NO_BOUNDS if self.bounds is None else take(self.bounds, rows)
        if bounds.shape != (shape := (len(rows), 2, len(self.names))):
            bounds = np.broadcast_to(bounds, shape)
        return bounds[:, 0], bounds[:, 1]

    def with_free(self, values: np.ndarray, free: np.ndarray) -> np.ndarray:
        """A copy of the independent `values`, with these for the free parameters."""
        if len(self.free) == len(self.names):
            return np.array(free, float, order="C")
        new = np.empty((len(free), len(self.names)))
        new[:], new[:, self.free] = values, free
        return new

    def expand(self, values: np.ndarray) -> np.ndarray:
        """All the parameters, for each row of independent `values`."""
        return self.expansion().evaluate(values, []) if self.ties else values

    def expansion(self) -> Curve:
        """`expand` as a curve, whose slopes carry errors to the tied parameters."""
        scalars = [jax.ShapeDtypeStruct((), float)] * (size := len(self.all_names))
        every = recall((), (size, "all"), lambda: Curve.of(trace(jnp.stack, scalars), []))
        return self.substituted(every, size, [])

    def substituted(
        self, curve: Curve, size: int, shapes: Sequence[Shape], dtype: Any = float
    ) -> Curve:
        """A `curve` of the first `size` of `all_names`, as one of the independent parameters."""
        if not self.ties:
            return curve
        return curve.wrapped(Substitution(self.ties, size), len(self.names), shapes, dtype)


def declared_names(*arguments: Any) -> set[str]:
    """The names that the arguments `p0`, `bounds`, `fixed` and `tied` give to parameters."""
    return {name for argument in arguments if hasattr(argument, "keys") for name in argument.keys()}  # noqa: SIM118


def parameter_map(
    model: Model,
    names: tuple[str, ...],
    layout: Layout,
    *,
    p0: Any,
    bounds: Any,
    fixed: Any,
    tied: Any,
    batch: Shape,
    priors: Any = None,
) -> ParameterMap:
    """Check the arguments of a fit of a model whose parameters are `names`."""
    if bounds is fixed is tied is priors is None and (usual := _usual(model, names, p0)):
        return usual
    ties = None
    if tied := _by_name("tied", tied, names, '{"b": "2*a"}'):
        variables = layout if isinstance(layout, tuple) else ("x",)
        ties = Ties.of(
            tied, names, variables, declared := declared_names(p0, bounds, fixed, priors)
        )
        if slips := {*ties.names[len(names) :]}.intersection(model.derived) - declared:
            raise ValueError(
                f"a tie reads {min(slips)}, which the model only derives from {', '.join(names)}: "
                'tie those, or choose a peak by="area" or by="height"'
            )
    every = ties.names if ties else names
    given = _by_name("p0", p0, every, "") if hasattr(p0, "keys") else _in_order(names, p0, ties)
    if "e" in every and "e" not in declared_names(p0, bounds, fixed, tied):
        formulas = [*model.expressions, *(ties.expressions.values() if ties else ())]
        if any(formula.raises_e for formula in formulas):
            raise ValueError(
                "e would be fitted as a parameter: write exp(...) for e^(...), or if it is one, "
                'name it in p0, as in {"e": 1}'
            )
    fixed = _by_name("fixed", fixed, every, '{"c": 0.0}')
    bounds = _by_name("bounds", bounds, every, '{"k": (0, None)}')
    if priors := _by_name("priors", priors, every, '{"k": (0.9, 0.05)}'):
        priors = {name: _prior(name, pair, fixed, batch) for name, pair in priors.items()}
        given = {**_starts_from(priors, {**model.bounds, **bounds}, batch), **given}
    if not ties:
        found = _arranged(model, names, given, bounds, fixed, batch)
        return found._replace(priors=priors) if priors else found
    for name in tied:
        if name in fixed or bounds.get(name) is not None:
            raise ValueError(
                f"{name} is tied, so it can be neither fixed nor bounded. For an inequality, put "
                'a new name in the tie and bound that, as in {"b": "a + gap"}'
            )
    found = _arranged(model, ties.independent, given, bounds, fixed, batch)
    return found._replace(ties=ties, priors=priors or None)


def _usual(model: Model, names: tuple[str, ...], p0: Any) -> ParameterMap | None:
    """The map of the commonest call, which gives just a finite start for each parameter."""
    if type(p0) is dict and len(p0) == len(names):
        p0 = [*map(p0.get, names)]
    if type(p0) not in (list, tuple) or not 0 < len(p0) == len(names):
        return None
    if "e" in names or model._form.bounds:
        return None
    for value in p0:
        if not (isinstance(value, (float, int)) and math.isfinite(value)):
            return None
    return ParameterMap(names, (*range(len(names)),), np.array([p0], float))


def _prior(name: str, pair: Any, fixed: Mapping[str, Any], batch: Shape) -> np.ndarray:
    if name in fixed:
        raise ValueError(f"{name} is fixed, so it can have no prior: choose one")
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise TypeError(f"the prior of {name} must be (value, standard error), not {pair!r}")
    rows = _rows([_number("priors", name, number, batch) for number in pair], batch)
    if len(rows) == 1 and not (np.isfinite(rows).all() and rows[0, 1] > 0):
        raise ValueError(f"the prior of {name} needs a finite value and a positive error: {pair!r}")
    return rows


def _starts_from(priors: Mapping[str, np.ndarray], bounds: Any, batch: Shape) -> dict[str, Any]:
    """Each prior's value, within any bounds."""
    starts = {}
    for name, rows in priors.items():
        value = rows[0, 0] if len(rows) == 1 else rows[:, 0].reshape(batch)
        limits = (-np.inf, np.inf) if bounds.get(name) is None else _pair(name, bounds[name], batch)
        starts[name] = inside(value, *limits)
    return starts


def _arranged(
    model: Model,
    names: tuple[str, ...],
    given: Mapping[str, Any],
    bounds: Mapping[str, Any],
    fixed: Mapping[str, Any],
    batch: Shape,
) -> ParameterMap:
    """A bad value that all fits share raises, and one of a single fit marks it as invalid."""
    if not (bounds or fixed) and (usual := _usual(model, names, [*map(given.get, names)])):
        return usual
    bounds = {**{n: pair for n, pair in model.bounds.items() if n not in fixed}, **bounds}
    defaults = model.defaults
    free = tuple([i for i, name in enumerate(names) if name not in fixed])
    if not free:
        raise ValueError(
            "the model has no free parameters: "
            + ("all are fixed or tied" if names or given else "it takes only x")
        )
    invalid: Any = False

    def require(good: Any, message: str) -> None:
        nonlocal invalid
        if isinstance(good, np.ndarray):
            invalid = invalid | ~good
        elif not good:
            raise ValueError(
                message.format(name=name, value=value, low=low, high=high, argument=argument)
            )

    starts, lows, highs = [], [], []
    for name in names:
        value, low, high, argument = None, -np.inf, np.inf, "fixed" if name in fixed else "p0"
        if bounds.get(name) is not None:
            low, high = _pair(name, bounds[name], batch)
            usable = (low <= high) & (low < np.inf) & (high > -np.inf)
            require(
                usable,
                "bounds for {name} are ({low}, {high}): need a finite point, and lower ≤ upper",
            )
        if name in fixed or given.get(name) is not None:
            value = _number(argument, name, (fixed if name in fixed else given)[name], batch)
            require(abs(value) < np.inf, "{argument} for {name} is {value}: it must be finite")
            require(
                (low <= value) & (value <= high),
                "{argument} for {name} is {value}, outside its bounds ({low}, {high}): move either",
            )
        else:
            value = defaults.get(name, 1.0)
            value = inside(value, low, high) if name in bounds else value
        starts.append(value)
        lows.append(low)
        highs.append(high)

    limits = _rows(lows + highs, batch).reshape(-1, 2, len(names)) if bounds else None
    marked = None if invalid is False else np.broadcast_to(invalid, batch).ravel()
    missing = tuple([i for i in free if given.get(names[i]) is None and names[i] not in defaults])
    return ParameterMap(names, free, _rows(starts, batch), limits, marked, missing)


def inside(value: Any, low: Any, high: Any) -> Any:
    """`value` if it is strictly within the bounds; otherwise a point that is."""
    with np.errstate(invalid="ignore"):
        middle = np.where(np.isinf(high), low + np.maximum(abs(low), 1), low / 2 + high / 2)
        middle = np.where(np.isinf(low), high - np.maximum(abs(high), 1), middle)
    return np.where((low < value) & (value < high), value, middle)[()]


def _in_order(names: tuple[str, ...], p0: Any, ties: Ties | None) -> Mapping[str, Any]:
    """Starts that follow the model's parameters, with or without the tied ones."""
    if p0 is None:
        return {}
    if not isinstance(p0, list | tuple):
        p0 = np.atleast_1d(p0)
        p0 = p0.tolist() if p0.ndim == 1 else p0
    if ties and len(p0) != len(names) and len(p0) == len(ties.independent):
        names = ties.independent
    if len(p0) != len(names):
        raise ValueError(
            f"p0 has {len(p0)} entries, but the model has {len(names)} parameters "
            f"({', '.join(names)}): give one for each, or a mapping by name. Each entry is one "
            "number, or in a batch one for each fit; for a vector of parameters write f(x, *p)"
        )
    return dict(zip(names, p0, strict=True))


def _by_name(argument: str, values: Any, names: tuple[str, ...], example: str) -> Mapping[str, Any]:
    if values is None:
        return {}
    if not hasattr(values, "keys"):
        raise TypeError(f"{argument} must be a mapping by name, such as {example}")
    values = dict(values)
    for key in values:
        if key not in names:
            close = difflib.get_close_matches(str(key), names, n=1)
            raise ValueError(
                f"{argument} names {key!r}, but the parameters are {', '.join(names)}"
                + (f". Did you mean {close[0]!r}?" if close else "")
            )
    return values


def _pair(name: str, pair: Any, batch: Shape) -> tuple[Any, Any]:
    try:
        low, high = pair
    except TypeError, ValueError:
        raise TypeError(
            f"bounds for {name} must be (lower, upper), with None for no bound"
        ) from None
    return (
        -np.inf if low is None else _number("bounds", name, low, batch),
        np.inf if high is None else _number("bounds", name, high, batch),
    )


def _number(argument: str, name: str, value: Any, batch: Shape) -> Any:
    """A float, or an array with one value per fit."""
    if isinstance(value, float | int):
        return float(value)
    array = column(f"{argument} for {name}", value).filled().astype(float)
    if array.size == 1:
        return array.item()
    if array.ndim != len(batch) or not broadcasts(array.shape, batch):
        wanted = f"a scalar or the batch's shape {batch}" if batch else "a scalar"
        raise ValueError(f"{argument} for {name} has shape {array.shape}: it must be {wanted}")
    return array


def _rows(values: list[Any], batch: Shape) -> np.ndarray:
    if not batch or not any(map(np.ndim, values)):
        return np.array([values])
    return np.stack([np.broadcast_to(value, batch).ravel() for value in values], -1)
