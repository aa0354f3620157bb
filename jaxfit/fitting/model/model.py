"""A model as users hold it, and how it becomes a traced program."""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.backend.tracing.dispatch import Untraceable
from jaxfit.backend.tracing.opaque import Opaque, Point
from jaxfit.backend.tracing.program import trace, without_jit
from jaxfit.backend.tracing.refusals import users_line
from jaxfit.backend.tracing.reuse import recall
from jaxfit.backend.tracing.snapshot import NEEDS_CHECK, SIZED, UNKNOWN
from jaxfit.fitting.model.curve import Curve, Shape
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import (
    Combination,
    Form,
    Formula,
    Function,
    Layout,
    arranged,
    formulas_in,
    leaves,
    real_parts,
    with_functions,
)
from jaxfit.fitting.model.plain import PlainCall

_ONE_NUMBER = "Each parameter is one number: for a vector of them, write f(x, *p)"


class _Refusal(NamedTuple):
    state: Any  # as much of the function's as can be seen
    reason: str


# To call a function is never wrong, so a refusal stands even if a change could have gone unseen.
_refused: weakref.WeakKeyDictionary[Any, _Refusal] = weakref.WeakKeyDictionary()


class Model:
    """A formula or a function f(x, a, b, ...), ready to be fitted many times.

    `fit` checks a plain function for changes on every call. Wrapping one in a `Model`
    promises that it is pure, so that it need be traced only once for each shape of x.
    Models add and multiply, with each other and with formulas, functions and numbers.

    Args:
        prefix: Put before each parameter's name, so that a model can be used twice in a sum.
        name: What `FitResult.components` calls it.
        variables: Those of a formula, if not just x. A tuple x gives them in this order.

    Examples:
        >>> decay = jf.Model("a*exp(-k*x)")
        >>> float(decay(0.0, a=2.0, k=1.0))
        2.0
        >>> (decay + jf.Model(decay, prefix="slow_") + "c").parameters
        ('a', 'k', 'slow_a', 'slow_k', 'c')
    """

    _is_unfaithful = False

    def __init__(
        self,
        source: str | Callable[..., Any] | Model | Form,
        *,
        prefix: str = "",
        name: str = "",
        variables: Sequence[str] = (),
    ) -> None:
        form: Form
        if isinstance(source, str):
            variables = [variables] if isinstance(variables, str) else variables
            form = Formula(Expression(source), tuple(variables))
        elif variables:
            raise TypeError("variables are for a formula given as text")
        elif isinstance(source, Model):
            form = source._form
        else:
            form = source if isinstance(source, Form) else Function(without_jit(source), True)
        if not isinstance(prefix, str) or not f"{prefix}a".isidentifier():
            raise ValueError(f'prefix must be the start of a name, such as "left_", not {prefix!r}')
        form = dataclasses.replace(form, name=name) if name else form
        self._form: Form = form.prefixed(prefix) if prefix else form

    @property
    def parameters(self) -> tuple[str, ...]:
        """The parameters' names, in order, when the variable is `x`."""
        return self._form.parameters(None)

    @property
    def components(self) -> dict[str, Model]:
        """The models that were added to make this one, by name. Empty if none were."""
        terms = self._form.terms() if isinstance(self._form, Combination) else {}
        return {name: Model(form) for name, form in terms.items()}

    def __call__(self, x: Any, /, *values: Any, **named: Any) -> Any:
        """Evaluate at `x`, with the parameters given in order or by name."""
        form = self._form
        if isinstance(form, Function):
            named = {name.removeprefix(form.prefix): value for name, value in named.items()}
            return form.function(x, *values, **named)
        names = form.parameters(tuple(x) if isinstance(x, Mapping) else None)
        given = {**form.defaults, **dict(zip(names, values, strict=False)), **named}
        twice = len(values) > len(names) or named.keys() & names[: len(values)]
        if twice or set(given) != set(names):
            raise TypeError(f"the model needs one value for each of {', '.join(names)}")
        return form.evaluate(x, given)

    def __add__(self, other: Any) -> Model:
        return _combined("+", self, other)

    def __radd__(self, other: Any) -> Model:
        starts_sum = isinstance(other, int) and not other
        return self if starts_sum else _combined("+", other, self)

    def __mul__(self, other: Any) -> Model:
        return _combined("*", self, other)

    def __rmul__(self, other: Any) -> Model:
        return _combined("*", other, self)

    def __str__(self) -> str:
        return str(self._form)

    def __repr__(self) -> str:
        return f"Model({str(self)!r})"

    @property
    def defaults(self) -> dict[str, float]:
        """Starting values that the function's signature gives."""
        return self._form.defaults

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Those that hold unless a fit gives its own for that name."""
        return self._form.bounds

    @property
    def derived(self) -> dict[str, str]:
        """Formulas for what a fit reports beside the parameters, such as a peak's `fwhm`."""
        return dict(self._form.derived)

    @property
    def expressions(self) -> list[Expression]:
        """The formulas in it."""
        return [formula.expression for formula in formulas_in(self._form)]

    @property
    def has_functions(self) -> bool:
        """Whether any part is a Python function, which unlike a formula can change."""
        return any(isinstance(leaf, Function) for leaf in leaves(self._form))

    def reads(self, key: str, parameters: Collection[str] = ()) -> bool:
        """Whether the model can depend on this entry of a mapping x, given some `parameters`."""
        return self._form.reads(key, parameters)

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        """The parameters' names for this form of x. `p0` gives the length of a `*p`."""
        return self._form.names(layout, p0)

    def curve(
        self, names: tuple[str, ...], layout: Layout, shapes: tuple[Shape, ...], dtype: Any = float
    ) -> Curve:
        """Trace the model, or recall a trace that is known to be current.

        Raises:
            Untraceable: If it needs `opaque_curve`. The message says why.
        """
        if self._is_unfaithful:
            raise Untraceable("the model gives other values when it is traced")
        state, key = self._form.state(), (names, layout, shapes, dtype)
        found = recall(state, key, lambda: self._resized(state, *key) or self._trace(state, *key))
        if isinstance(found, str):
            raise Untraceable(found)
        return found

    def within(self, form: Form) -> Model:
        """A model of a `form` that is built around this one's, and is traced only if this is."""
        model = copy.copy(self)
        model._form = form
        return model

    def as_traced(self, curve: Curve) -> Model:
        """The model as it was when it gave `curve`, as far as its functions could be copied."""
        return Model(with_functions(self._form, iter(curve.functions))) if curve.functions else self

    def opaque_curve(
        self, names: tuple[str, ...], layout: Layout, points: Iterable[Point], bounds: np.ndarray
    ) -> Curve:
        """The model as a function to be called. Its shape is from the first point with a value.

        It is given x as floats, unless it needs the integers or booleans of `points`, as an index
        does. If it raises at all of `points`, the first error is raised.
        """
        functions, errors = self._frozen_functions(), []
        for values, arrays in points:
            point, own = Point(values, [a.astype(float) for a in arrays]), [a.dtype for a in arrays]
            whole = tuple([dtype if dtype.kind in "biu" else np.dtype(float) for dtype in own])
            for dtypes in [(), whole] if any(dtype.kind != "f" for dtype in whole) else [()]:
                try:
                    opaque = Opaque(
                        call := PlainCall(self._form, names, layout, dtypes), point, bounds
                    )
                except Exception as error:
                    latest = error
                    continue
                program, scalars, _, _ = opaque.traced()
                curve = Curve(program, False, scalars, [], opaque.shape, functions, opaque=opaque)
                return curve._replace(complex=opaque.shape[:1] == (2,) and call.is_complex(point))
            errors.append(latest)
        if isinstance(errors[0], IndexError) and "scalar variable" in str(errors[0]):
            raise TypeError(f"the model indexes a parameter. {_ONE_NUMBER}") from errors[0]
        raise errors[0]

    def require_faithful(
        self, curve: Curve, names: tuple[str, ...], layout: Layout, point: Point
    ) -> None:
        """Raise `Unfaithful` if `curve` differs from a plain call. One unchanged passes once."""

        def check() -> bool:
            return PlainCall(self._form, names, layout).agrees_with(curve, point)

        # A plain call compiles any loops, so then the same code passes once.
        state = curve.codes if curve.program.has_loops else self._form.state()
        if not recall(state, (curve.program, curve.shape, "checked"), check):
            raise Unfaithful(f"{self} gives other values for plain arrays than when it is traced")

    def _frozen_functions(self) -> tuple[Function, ...]:
        return tuple(leaf.frozen() for leaf in leaves(self._form) if isinstance(leaf, Function))

    def _resized(self, state: Any, names: Any, layout: Layout, shapes: Any, dtype: Any) -> Any:
        """A pointwise model that reads no size has one trace for all lengths."""
        if SIZED in state or UNKNOWN in state:
            return None
        sizes = [size for shape in shapes for size in shape]
        pattern = tuple(tuple(n if n < 2 else -1 - sizes.index(n) for n in s) for s in shapes)
        curve, traced_sizes = recall(
            state,
            (names, layout, pattern, dtype, "any size"),
            lambda: (self._trace(state, names, layout, shapes, dtype), sizes),
        )
        if traced_sizes == sizes or isinstance(curve, str):
            return curve
        new = dict(zip(traced_sizes, sizes, strict=True))
        if curve.any_length and new.keys() >= set(curve.shape):
            return curve._replace(shape=tuple(new[size] for size in curve.shape))
        return None

    def _trace(
        self, state: Any, names: tuple[str, ...], layout: Layout, shapes: Any, dtype: Any
    ) -> Curve | str:
        """The trace, or why there is none."""

        def flat(*inputs: Any) -> Any:
            values, arrays = inputs[: len(names)], inputs[len(names) :]
            x = arranged(layout, arrays)
            exact = jax.default_matmul_precision("highest") if dtype == np.float32 else None
            with exact or contextlib.nullcontext():  # or a product inside a loop would be TF32
                output = form.evaluate(x, dict(zip(names, values, strict=True)))
            kinds.add(jnp.iscomplexobj(output))
            return real_parts(output)

        form, kinds = self._form, set[bool]()
        function = form.function if isinstance(form, Function) else None
        known = _refused.get(function) if type(function) is FunctionType else None
        if known and known.state == (state, layout):
            return known.reason
        # What a function keeps of its arguments must not reach the user's own state.
        if NEEDS_CHECK in state:
            form = with_functions(form, iter(self._frozen_functions()))
        try:
            traced = trace(
                flat,
                *[_placeholder(shape, dtype) for shape in ((),) * len(names) + shapes],
                parameters=len(names),
            )
        except Exception as error:  # if the model is at fault, a plain call will raise it again
            if not self.has_functions:
                raise
            reason = f"JAX cannot trace {users_line(error)}"
            if type(function) is FunctionType and isinstance(error, Untraceable):
                _refused[function] = _Refusal((state, layout), reason)
            return reason
        modes = traced.program.modes
        if self.has_functions and modes and modes.forward is None and modes.reverse is None:
            return "JAX can trace the model but cannot differentiate it"
        curve = Curve.of(traced, shapes)._replace(complex=True in kinds)
        return curve._replace(functions=self._frozen_functions(), needs_check=NEEDS_CHECK in state)


class Unfaithful(TypeError):
    """A trace is not the function that the user wrote."""


def as_written[F: Callable[..., Any]](fit: F) -> F:
    """`fit(model, ...)`, which starts again without a trace if that was not the model."""

    @functools.wraps(fit)
    def call(model: Any, *args: Any, **options: Any) -> Any:
        try:
            return fit(model, *args, **options)
        except Unfaithful:
            model = copy.copy(as_model(model))
        model._is_unfaithful = True
        return fit(model, *args, **options)

    return cast(F, call)


def as_model(model: Any) -> Model:
    """Any accepted form as a `Model`. A plain function makes no promise of purity."""
    if isinstance(model, Model):
        return model
    return _parsed(model) if isinstance(model, str) else Model(Function(without_jit(model), False))


def _combined(sign: str, *operands: Any) -> Model:
    def form(operand: Any) -> Form:
        number = isinstance(operand, int | float | np.number) and np.isfinite(operand)
        return as_model(str(operand) if number else operand)._form

    return Model(Combination.of(sign, *map(form, operands)))


_parsed = functools.lru_cache(maxsize=256)(Model)
_placeholder = functools.lru_cache(maxsize=64)(jax.ShapeDtypeStruct)
