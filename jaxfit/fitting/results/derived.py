"""Functions of a result's parameters, with their standard errors."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.tracing.program import trace
from jaxfit.backend.tracing.reuse import recall
from jaxfit.backend.tracing.snapshot import snapshot
from jaxfit.fitting.model import Curve, Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.results.across import error_across_rows
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.intervals import require_errors, require_success
from jaxfit.fitting.results.propagation import errors_from


class Derived(NamedTuple):
    """A function of the parameters, at the estimates."""

    value: Any
    stderr: Any


def derived(result: Fitted, quantity: str | Callable[..., Any], *, across: bool = False) -> Derived:
    """The value and standard error √(gᵀCg) of a function of the parameters, with gradient g.

    `quantity` is an expression, or a `jax.numpy` function whose arguments name parameters. It may
    also read what a library model derives, such as a peak's `height`, `area` and `fwhm`.
    The error is NaN if it depends on a parameter that ended on a bound.

    A batch has a value for each row, unless the quantity picks rows, as `"a[0]/a[1]"` does, or is
    taken `across` them. A function then gets each parameter as an array of the batch's shape.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> np.round(result.derived("-b/a"), 3)
        array([-0.541,  0.067])
    """
    require_success(result)
    require_errors(result, "derived errors")
    function = _Quantity(result, quantity)
    if across or function.picks_rows:
        return _across_rows(result, function)
    scalars = [jax.ShapeDtypeStruct((), float)] * len(function.parameters)
    try:
        traced = recall(snapshot(quantity), function.key, lambda: trace(function, *scalars))
    except IndexError:  # a function has picked a row
        return _across_rows(result, function)
    curve = Curve.of(traced, [])
    places = [*map(result.names.index, function.parameters)]
    values, slopes = curve.linearise(result._all_values[:, places], [])
    with np.errstate(invalid="ignore"):  # a fixed parameter may have an infinite slope
        chain = result._slopes[..., places, None]
        slopes = np.where(chain == 0, 0, chain * slopes[:, None]).sum(2)
    values, errors = errors_from(result, values, slopes)
    held = np.isnan(result._estimates.unit_stderr) & result._movable
    errors[(held[..., None] & (slopes != 0)).any(1)] = np.nan
    return Derived(result._shaped(values, curve.shape), result._shaped(errors, curve.shape))


def _across_rows(result: Fitted, function: _Quantity) -> Derived:
    if not result._batch or result._whole_dof:
        raise ValueError("a quantity across rows needs the whole result of fit_batch")
    places = [*map(result.names.index, function.parameters)]

    def evaluate(table: Array) -> tuple[Array, Array]:
        value = function.over_rows(table, result._batch)
        return value, value

    slopes, value = map(np.array, jax.jacrev(evaluate, has_aux=True)(result._all_values[:, places]))
    every = np.zeros((value.size, *result._all_values.shape))
    every[..., places] = slopes.reshape(value.size, -1, len(places))
    errors = error_across_rows(result, every).reshape(value.shape)
    return Derived(value[()], np.where(np.isnan(value), np.nan, errors)[()])


def formulas(result: Fitted) -> dict[str, str]:
    """What the model derives, by name. A parameter of the same name comes first."""
    model = result._traced.model
    every = model.derived if isinstance(model, Model) else {}  # a pickle may have lost the model
    return {name: text for name, text in every.items() if name not in result.names}


class _Quantity:
    """A quantity as a function of just the `parameters` that it needs."""

    def __init__(self, result: Fitted, quantity: str | Callable[..., Any]) -> None:
        known = formulas(result)
        every = *result.names, *known
        self.picks_rows = isinstance(quantity, str) and "[" in quantity
        if isinstance(quantity, str):
            expression = Expression(quantity, indices=True)
            self.names, self.evaluate = expression.names, expression.evaluate
        elif callable(quantity):
            arguments = inspect.signature(quantity).parameters.values()
            self.names = tuple(a.name for a in arguments if a.default is a.empty or a.name in every)
            self.evaluate = lambda named: quantity(**named)
        else:
            raise TypeError(f"quantity must be an expression or a function, not {quantity!r}")
        if unknown := [name for name in self.names if name not in every]:
            raise ValueError(
                f"quantity reads {unknown[0]!r}, but the parameters are {', '.join(every)}"
            )
        self.formulas = {name: Expression(known[name]) for name in self.names if name in known}
        read = {*self.names, *(name for f in self.formulas.values() for name in f.names)}
        self.parameters = tuple(name for name in result.names if name in read) or result.names[:1]
        self.key = self.names, self.parameters, *(f.text for f in self.formulas.values())

    def __call__(self, *values: Array) -> Array:
        return self._from(self._named(values))

    def over_rows(self, table: Array, batch: tuple[int, ...]) -> Array:
        """The quantity of all rows at once, from a table of shape (rows, parameters)."""
        return self._from({k: a.reshape(batch) for k, a in jax.vmap(self._named)(table).items()})

    def _named(self, values: Any) -> dict[str, Array]:
        named = dict(zip(self.parameters, values, strict=True))
        return named | {name: formula.evaluate(named) for name, formula in self.formulas.items()}

    def _from(self, named: dict[str, Array]) -> Array:
        value = jnp.asarray(self.evaluate({name: named[name] for name in self.names}))
        if jnp.iscomplexobj(value):
            raise TypeError("quantity must be real: take its real and imaginary parts in turn")
        return value
