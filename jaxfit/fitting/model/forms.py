"""The forms that a model takes: a formula, a function, or a sum or product of others."""

import dataclasses
import functools
import inspect
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.arrays import is_traced
from jaxfit.backend.tracing.frozen import frozen
from jaxfit.backend.tracing.snapshot import SIZED, UNKNOWN, snapshot
from jaxfit.fitting.model.expression import Expression, prefixed

# How x was given: None for one array, the length of a tuple, or a mapping's keys.
Layout = None | int | tuple[str, ...]


class Columns(dict[str, Any]):
    """Named variables, which can also be read as `frame.t`."""

    def __init__(self, items: Any) -> None:
        super().__init__(items)
        self.fetched: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.fetched.add(name)
        return super().__getitem__(name)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"x has no {name!r}: the model is given only {[*self]}")
        return self[name]


jax.tree_util.register_pytree_node(Columns, lambda x: ([dict(x)], None), lambda _, x: Columns(*x))


def arranged(layout: Layout, arrays: Sequence[Any], mapping: type = Columns) -> Any:
    """The variables in the form in which x was given."""
    if isinstance(layout, tuple):
        return mapping(zip(layout, arrays, strict=True))
    return arrays[0] if layout is None else tuple(arrays)


@dataclass(eq=False)
class Formula:
    """Unless `variables` are declared, they are x, or the keys of a mapping."""

    expression: Expression
    variables: tuple[str, ...] = ()
    name: str = ""
    bounds: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    derived: tuple[tuple[str, str], ...] = ()  # the name and formula of what a fit also reports
    caption: str = ""  # what a report shows, if the expression is written only to compute well
    states: tuple[tuple[str, str, str], ...] = ()  # of an ODE: each name, rate and initial value
    outputs: tuple[str, ...] = ()  # of an ODE: what each row observes
    takes_doses: bool = False  # then a negative x is a mistake, though the formula may have a value

    def __str__(self) -> str:
        return " ".join(self.expression.text.split())

    @property
    def defaults(self) -> dict[str, float]:
        return {}

    def prefixed(self, prefix: str) -> Formula:
        names = self.parameters(None)
        renamed = functools.partial(prefixed, prefix=prefix, names=names)
        return dataclasses.replace(
            self,
            expression=self.expression.prefixed(prefix, names),
            name=self.name and prefix + self.name,
            bounds={prefix + name: pair for name, pair in self.bounds.items()},
            derived=tuple((prefix + name, renamed(text)) for name, text in self.derived),
            caption=renamed(self.caption),
            states=tuple(
                (name, renamed(rate), renamed(start)) for name, rate, start in self.states
            ),
        )

    def reads(self, key: str, parameters: Collection[str] = ()) -> bool:
        if self.variables:
            return key in self.variables
        return key in self.expression.names and key not in parameters

    def parameters(self, layout: Layout) -> tuple[str, ...]:
        variables = self.variables or (layout if isinstance(layout, tuple) else ("x",))
        return tuple([name for name in self.expression.names if name not in variables])

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        names, wanted = self.parameters(layout), self.variables
        if wanted:
            keyed = isinstance(layout, tuple)
            if not (set(wanted) <= set(layout) if keyed else len(wanted) == (layout or 1)):  # type: ignore[arg-type]
                raise ValueError(
                    f"{self.name or self} takes {' and '.join(wanted)}: pass x as a mapping with "
                    + ("those keys, or a tuple in that order" if wanted[1:] else "that key")
                )
        elif self.expression.names not in ((), (self.expression.text.strip(),)):  # no constant
            if isinstance(layout, int):
                raise TypeError("an expression needs named variables: pass x as {'u': u, 'v': v}")
            if names == self.expression.names:
                raise ValueError(
                    f"the expression has no variable: none of {', '.join(names)} is "
                    + ("x" if layout is None else "a key of x")
                    + ". Call the variable x, or name it by passing x as a mapping such as {'t': t}"
                )
        return names

    def state(self) -> tuple[Any, ...]:
        return self.expression.text, self.variables

    def evaluate(self, x: Any, values: Mapping[str, Any]) -> Any:
        if not isinstance(x, Mapping):
            keys = self.variables or ("x",)
            x = dict(zip(keys, x if keys[1:] else [x], strict=True))
        given = {**x, **values}
        return self.expression.evaluate({n: _real(given[n]) for n in self.expression.names})


class _Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, float]
    keywords: int  # how many of the names are keyword-only
    star: str | None


@dataclass(eq=False)
class Function:
    """f(x, a, b, ...), which may be promised to be `pure`."""

    function: Callable[..., Any]
    pure: bool
    prefix: str = ""
    name: str = ""
    original: Callable[..., Any] | None = None  # the user's own, if `function` is a frozen copy
    identity: Any = None  # shared by the copies that have one frozen function
    variables = derived = ()
    takes_doses = False

    def __post_init__(self) -> None:
        self.signature = _signature(self.function)
        self.name = self.name or getattr(self.function, "__name__", type(self.function).__name__)
        self._names = tuple([self.prefix + name for name in self.signature.names])

    def __str__(self) -> str:
        star = [f"*{self.prefix}{self.signature.star}"] if self.signature.star else []
        return f"{self.name}({', '.join(['x', *self._names, *star])})"

    @property
    def defaults(self) -> dict[str, float]:
        return {self.prefix + name: value for name, value in self.signature.defaults.items()}

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return {}

    def prefixed(self, prefix: str) -> Self:
        return dataclasses.replace(self, prefix=prefix + self.prefix, name=prefix + self.name)

    def frozen(self) -> Self:
        """A copy that later changes to whatever the function reads do not reach."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), function=frozen(self.function), identity=object())
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Pickle finds a function by its name, which a frozen copy does not answer to."""
        function = self.function if self.original is None else self.original
        return {**vars(self), "function": function, "original": None, "identity": None}

    def reads(self, key: str, parameters: Collection[str] = ()) -> bool:
        return True

    def parameters(self, layout: Layout) -> tuple[str, ...]:
        return self._names

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        names, star = self._names, self.signature.star
        if not star:
            return names
        if p0 is None or isinstance(p0, Mapping):
            raise ValueError(f"the model takes *{star}, so p0 must be a sequence, to count them")
        return names + tuple(f"{self.prefix}{star}{i}" for i in range(len(p0) - len(names)))

    def state(self) -> tuple[Any, ...]:
        state = snapshot(self.function)
        if self.pure and UNKNOWN in state:
            return self.identity or self, SIZED, *(part for part in state if part is not UNKNOWN)
        return state

    def evaluate(self, x: Any, values: Mapping[str, Any]) -> Any:
        own, _, keywords, star = self.signature
        given = [values[name] for name in (values if star else self._names)]
        split = len(own) - keywords
        named = dict(zip(own[split:], given[split : len(own)], strict=True))
        output = self.function(x, *given[:split], *given[len(own) :], **named)
        if isinstance(output, list | tuple) and len(set(map(np.shape, output))) == 1:
            traced = any(hasattr(item, "__jax_array__") for item in output) or is_traced(output)
            return (jnp if traced else np).asarray(output)
        if output is None or isinstance(output, list | tuple | dict):
            what = "None" if output is None else "several arrays"
            raise TypeError(f"the model returned {what}: it must return one array")
        return output


@dataclass(eq=False)
class Combination:
    """The sum or the product of `parts`, which have no parameter in common."""

    sign: str  # "+" or "*"
    parts: tuple[Form, ...]
    name: str = ""

    @classmethod
    def of(cls, sign: str, *operands: Form) -> Self:
        parts: list[Form] = []
        for form in operands:
            if isinstance(form, Function) and form.signature.star:
                raise TypeError(f"{form} cannot be combined: give each parameter its own name")
            alike = isinstance(form, Combination) and form.sign == sign and not form.name
            parts += form.parts if alike else [form]  # type: ignore[union-attr]
        whole = cls(sign, tuple(parts))
        # Which names of a formula without x are variables is not known until it is fitted.
        layout = ("x", *whole.variables)
        known = [part for part in parts if any(map(part.reads, layout)) or str(part).isidentifier()]
        _distinct(part.parameters(layout) for part in known)
        return whole

    def __str__(self) -> str:
        return " + ".join(map(str, self.parts)) if self.sign == "+" else self._product(str)

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.variables)

    @property
    def defaults(self) -> dict[str, float]:
        return {name: value for part in self.parts for name, value in part.defaults.items()}

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return {name: pair for part in self.parts for name, pair in part.bounds.items()}

    @property
    def takes_doses(self) -> bool:
        return any(part.takes_doses for part in self.parts)

    @property
    def derived(self) -> tuple[tuple[str, str], ...]:
        """A factor's height and width are not those of a product."""
        return tuple(item for part in self.parts for item in part.derived if self.sign == "+")

    def prefixed(self, prefix: str) -> Combination:
        parts = tuple(part.prefixed(prefix) for part in self.parts)
        return Combination(self.sign, parts, self.name and prefix + self.name)

    def reads(self, key: str, parameters: Collection[str] = ()) -> bool:
        return any(part.reads(key, parameters) for part in self.parts)

    def parameters(self, layout: Layout) -> tuple[str, ...]:
        layout = layout or ("x", *self.variables)
        return tuple(name for part in self.parts for name in part.parameters(layout))

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        return _distinct(part.names(layout, p0) for part in self.parts)

    def state(self) -> tuple[Any, ...]:
        states = [(*part.state(), part.parameters(None)) for part in self.parts]
        return self.sign, tuple(map(len, states)), *(item for state in states for item in state)

    def evaluate(self, x: Any, values: Mapping[str, Any]) -> Any:
        curves = [part.evaluate(x, values) for part in self.parts]
        return functools.reduce(operator.add if self.sign == "+" else operator.mul, curves)

    def terms(self) -> dict[str, Form]:
        """The parts of a sum by name. Those that are called alike are numbered from the second."""
        terms: dict[str, Form] = {}
        seen: Counter[str] = Counter()
        for part in self.parts if self.sign == "+" else ():
            seen[label := _label(part)] += 1
            terms[label if seen[label] == 1 else f"{label} ({seen[label]})"] = part
        return terms

    def _product(self, spell: Callable[[Form], str]) -> str:
        return "*".join(t if t.isidentifier() else f"({t})" for t in map(spell, self.parts))


Form = Formula | Function | Combination


def real_parts(output: Any) -> Any:
    """A traced output, with the real and imaginary parts of a complex one on a new first axis."""
    if not jnp.iscomplexobj(output):
        return output
    return jnp.stack([jnp.real(output := jnp.asarray(output)), jnp.imag(output)])


def leaves(form: Form) -> list[Formula | Function]:
    """The formulas and functions that make up `form`, in order."""
    if isinstance(form, Combination):
        return [leaf for part in form.parts for leaf in leaves(part)]
    return [form]


def formulas_in(form: Form) -> list[Formula]:
    return [leaf for leaf in leaves(form) if isinstance(leaf, Formula)]


def captioned(form: Form) -> str:
    """`form` as a textbook would write it."""
    text = str(form)
    for formula in formulas_in(form):
        text = text.replace(str(formula), formula.caption or str(formula))
    return text


def with_functions(form: Form, functions: Iterator[Function]) -> Form:
    """`form`, with the callables of `functions` in place of its own."""
    if isinstance(form, Combination):
        parts = tuple(with_functions(part, functions) for part in form.parts)
        return dataclasses.replace(form, parts=parts)
    if isinstance(form, Formula):
        return form
    other = next(functions)
    original = form.function if form.original is None else form.original
    return dataclasses.replace(
        form, function=other.function, original=original, identity=other.identity
    )


def _label(form: Form) -> str:
    if form.name or not isinstance(form, Combination):
        return form.name or str(form)
    return " + ".join(form.terms()) if form.sign == "+" else form._product(_label)


def _distinct(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    counts = Counter(name for group in groups for name in group)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"more than one part of the model has {', '.join(repeated)}: give each a prefix, as "
            'in jf.models.gaussian(prefix="left_") or jf.Model(f, prefix="left_"). To share a '
            'value, then tie them, as in tied={"right_sigma": "left_sigma"}'
        )
    return tuple(counts)


def _real(value: Any) -> Any:
    array = jnp.asarray(value)
    return array if array.dtype.kind == "f" else array * 1.0


_signatures: weakref.WeakKeyDictionary[Any, _Signature] = weakref.WeakKeyDictionary()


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
