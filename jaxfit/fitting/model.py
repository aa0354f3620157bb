"""The forms that a model takes, and how each becomes a traced program."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.fitting.expression import Expression
from jaxfit.tracing.pointwise import pointwise
from jaxfit.tracing.program import Program, trace, without_jit
from jaxfit.tracing.snapshot import UNKNOWN, Recent, snapshot

# How x was given: None for one array, the length of a tuple, or a mapping's keys.
Layout = None | int | tuple[str, ...]
Shape = tuple[int, ...]


_ONE_NUMBER = "Each parameter is one number: for a vector of them, write f(x, *p)"


class Curve(NamedTuple):
    """A model traced for one shape of x: `program(scalars, [*parameters, *x, *captured])`."""

    program: Program
    pointwise: bool
    scalars: np.ndarray
    captured: list[np.ndarray]
    shape: Shape  # of the output


class _Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, float]
    keywords: int  # how many of the names are keyword-only
    star: str | None


_signatures: weakref.WeakKeyDictionary[Any, _Signature] = weakref.WeakKeyDictionary()
_curves: Recent[Curve] = Recent(256)


class Model:
    """A formula or a function f(x, a, b, ...), ready to be fitted many times.

    `fit` checks a plain function for changes on every call. Wrapping one in a `Model`
    promises that it is pure, so that it need be traced only once for each shape of x.

    Example:
        >>> decay = jf.Model("a*exp(-k*x)")
        >>> decay.parameters
        ('a', 'k')
        >>> float(decay(0.0, a=2.0, k=1.0))
        2.0
    """

    def __init__(self, source: "str | Callable[..., Any] | Model") -> None:
        self._source: Any = source._source if isinstance(source, Model) else without_jit(source)
        self._pure = True
        self._expression = Expression(self._source) if isinstance(self._source, str) else None
        if self._expression is None:
            self._signature = _signature(self._source)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The parameters' names, in order, when the variable is `x`."""
        return self._expression_names(("x",)) if self._expression else self._signature.names

    def __call__(self, x: Any, /, *values: Any, **named: Any) -> Any:
        """Evaluate at `x`, with the parameters given in order or by name."""
        if self._expression is None:
            return self._source(x, *values, **named)
        variables = x if isinstance(x, Mapping) else {"x": x}
        names = self._expression_names(tuple(variables))
        if len(values) + len(named) != len(names) or set(named) != set(names[len(values) :]):
            raise TypeError(f"the model needs one value for each of {', '.join(names)}")
        given = {**variables, **dict(zip(names, values, strict=False)), **named}
        return self._expression.evaluate(
            {n: jnp.asarray(given[n]) * 1.0 for n in self._expression.names}
        )

    def __str__(self) -> str:
        if self._expression:
            return " ".join(self._source.split())
        name = getattr(self._source, "__name__", type(self._source).__name__)
        star = [f"*{self._signature.star}"] if self._signature.star else []
        return f"{name}({', '.join(['x', *self.parameters, *star])})"

    def __repr__(self) -> str:
        return f"Model({self._source!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return (Model if self._pure else as_model), (self._source,)

    @property
    def defaults(self) -> dict[str, float]:
        """Starting values that the function's signature gives."""
        return {} if self._expression else self._signature.defaults

    def reads(self, key: str) -> bool:
        """Whether the model can depend on this entry of a mapping x."""
        return self._expression is None or key in self._expression.names

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        """The parameters' names for this form of x. `p0` gives the length of a `*p`."""
        if self._expression is None:
            names, star = self._signature.names, self._signature.star
            if star and (p0 is None or isinstance(p0, Mapping)):
                raise ValueError(
                    f"the model takes *{star}, so p0 must be a sequence, to count them"
                )
            return (
                names + tuple(f"{star}{i}" for i in range(len(p0) - len(names))) if star else names
            )
        if isinstance(layout, int):
            raise TypeError("an expression needs named variables: pass x as {'u': u, 'v': v}")
        names = self._expression_names(("x",) if layout is None else layout)
        if names == self._expression.names and names != (self._source.strip(),):
            raise ValueError(
                f"the expression has no variable: none of {', '.join(names)} is "
                + ("x" if layout is None else "a key of x")
                + ". Call the variable x, or name it by passing x as a mapping such as {'t': t}"
            )
        return names

    def curve(
        self, names: tuple[str, ...], layout: Layout, shapes: tuple[Shape, ...], dtype: np.dtype
    ) -> Curve:
        """Trace the model, or recall a trace that is known to be current."""
        state = (self._source,) if self._expression else snapshot(self._source)
        make = functools.partial(self._trace, names, layout, shapes, dtype)
        if UNKNOWN not in state:
            return _curves.get((state, names, layout, shapes, dtype), make)
        return (
            _curves.get((self, state, layout, names, shapes, dtype), make) if self._pure else make()
        )

    def _expression_names(self, variables: Sequence[Hashable]) -> tuple[str, ...]:
        assert self._expression
        return tuple([name for name in self._expression.names if name not in variables])

    def _trace(
        self, names: tuple[str, ...], layout: Layout, shapes: tuple[Shape, ...], dtype: np.dtype
    ) -> Curve:
        def flat(*inputs: Any) -> Any:
            values, arrays = inputs[: len(names)], inputs[len(names) :]
            x: Any = arrays[0] if layout is None else arrays
            if isinstance(layout, tuple):
                x = dict(zip(layout, arrays, strict=True))
            if self._expression:
                variables = {"x": x} if layout is None else x
                return self._expression.evaluate(
                    {**variables, **dict(zip(names, values, strict=True))}
                )
            split = len(names) - self._signature.keywords
            output = self._source(
                x, *values[:split], **dict(zip(names[split:], values[split:], strict=True))
            )
            if isinstance(output, list | tuple) and len(set(map(np.shape, output))) == 1:
                return jnp.asarray(output)
            if output is None or isinstance(output, list | tuple | dict):
                what = "None" if output is None else "several arrays"
                raise TypeError(f"the model returned {what}: it must return one array")
            return output

        try:
            traced = trace(
                flat, *[_placeholder(shape, dtype) for shape in ((),) * len(names) + shapes]
            )
        except IndexError as error:
            raise TypeError(f"the model failed on an index ({error}). {_ONE_NUMBER}") from error
        (output,) = traced.outputs
        if output.dtype.kind == "c":
            raise TypeError("the model is complex: fit its real and imaginary parts, stacked")
        captured = [np.array(array) for array in traced.arrays]
        simple = pointwise(traced.program)
        if not all(
            broadcasts(shape, output.shape) for shape in [*shapes, *map(np.shape, captured)]
        ):
            simple = None
        if any(array.dtype.kind == "c" for array in captured):
            simple = None
        return Curve(simple or traced.program, bool(simple), traced.scalars, captured, output.shape)


def as_model(model: Any) -> Model:
    """Any accepted form as a `Model`. A plain function makes no promise of purity."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        return _parsed(model)
    wrapped = Model(model)
    wrapped._pure = False
    return wrapped


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


_parsed = functools.lru_cache(maxsize=256)(Model)
_placeholder = functools.lru_cache(maxsize=64)(jax.ShapeDtypeStruct)


def _signature(function: Any) -> _Signature:
    if not callable(function):
        raise TypeError(
            f"model must be a function, an expression or a Model, not {type(function).__name__}"
        )
    if type(function) is FunctionType and function in _signatures:
        return _signatures[function]
    arguments = list(inspect.signature(function).parameters.values())[1:]
    star = next((a.name for a in arguments if a.kind is a.VAR_POSITIONAL), None)
    names, defaults, keywords = [], {}, 0
    for argument in arguments:
        default = argument.default
        required = default is argument.empty
        numeric = type(default) in (int, float) or (
            getattr(default, "shape", None) == () and default.dtype.kind in "iuf"
        )
        if argument.kind is argument.KEYWORD_ONLY and required:
            keywords += 1
        elif argument.kind > argument.POSITIONAL_OR_KEYWORD:
            continue
        elif numeric:
            defaults[argument.name] = float(default)
        elif not required:
            break  # an option such as `mode="full"` keeps its default, as do those after it
        names.append(argument.name)
    signature = _Signature(tuple(names), defaults, keywords, star)
    if type(function) is FunctionType:
        _signatures[function] = signature
    return signature
