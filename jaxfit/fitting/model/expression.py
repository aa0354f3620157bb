"""Formulas such as "a*exp(-k*x) + c", read against a list of operations and never executed."""

import ast
import difflib
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfit.backend.tracing.faddeeva import voigt
from jaxfit.fitting.model import shapes
from jaxfit.fitting.model.equations import Equations, Evaluate
from jaxfit.fitting.model.landmarks import landmarks

LONGEST = 10_000
DEEPEST = 200

_UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh acos acosh asin asinh atan atanh cbrt
    cos cosh exp exp2 expm1 imag log log10 log1p log2 real sign sin sinc sinh sqrt square tan
    tanh"""
_BINARY = "arctan2 atan2 heaviside hypot maximum minimum power"
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    **{name: (getattr(jnp, name), 1) for name in _UNARY.split()},
    **{name: (getattr(jnp, name), 2) for name in _BINARY.split()},
    "ln": (jnp.log, 1),
    "erf": (lax.erf, 1),
    "erfc": (lax.erfc, 1),
    "gammaln": (lax.lgamma, 1),
    "expit": (lax.logistic, 1),
    "voigt": (voigt, 3),
    "emg": (shapes.emg, 3),
    "spline": (shapes.spline, None),
    "height_of": (shapes.height_of, 2),
    "fwhm_of": (shapes.fwhm_of, 2),
    "where": (jnp.where, 3),
}
# These are functions only where they are called, and otherwise names like any other.
_UNRESERVED = "emg fwhm_of height_of imag real spline voigt".split()
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: jnp.add,
    ast.Sub: jnp.subtract,
    ast.Mult: jnp.multiply,
    ast.Div: jnp.divide,
    ast.Pow: jnp.power,
    ast.UAdd: jnp.positive,
    ast.USub: jnp.negative,
    ast.Eq: jnp.equal,
    ast.Lt: jnp.less,
    ast.LtE: jnp.less_equal,
    ast.Gt: jnp.greater,
    ast.GtE: jnp.greater_equal,
}
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


class Expression:
    """A parsed formula. With `indices`, a name may be followed by whole numbers, as in a[0].

    Attributes:
        text: As it was given.
        names: Its variables and parameters, in order of first appearance.
        evaluate: Computes it from a mapping of those names to arrays.
        raises_e: Whether it has a power of `e` that was probably meant as the exponential.
    """

    def __init__(self, text: str, indices: bool = False) -> None:
        if len(text) > LONGEST:
            raise ValueError(
                f"the expression has {len(text):,} characters; the limit is {LONGEST:,}"
            )
        # Python sees numbered stand-ins, so that `lambda` and `µ` are names like any other.
        self.text, self._words = text, list(dict.fromkeys(_NAME.findall(text)))
        numbers = {word: f"_{i}" for i, word in enumerate(self._words)}
        source = _NAME.sub(lambda match: numbers[match[0]], " ".join(text.split()))
        try:
            if "#" in source:
                raise SyntaxError("comments are not allowed")
            tree = ast.parse(source.replace("^", "**"), mode="eval")
        except (SyntaxError, ValueError) as error:
            reason = str(error.args[0]).partition(". ")[0]
            raise ValueError(
                f"cannot read the expression {text[:200]!r}: {reason}. "
                "Give the right-hand side only, and write products out, as in 2*x"
            ) from None
        except RecursionError, MemoryError:
            raise _too_deep() from None
        self._read, self._indices = set[str](), indices
        self.evaluate = self._build(tree.body, 0)
        self.names = tuple(word for word in self._words if word in self._read and word != "pi")
        self.raises_e = any(map(self._raises_e, ast.walk(tree)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text,)

    def prefixed(self, prefix: str, names: Collection[str]) -> Expression:
        """The same formula with `prefix` before each of `names`."""
        return Expression(prefixed(self.text, prefix, names))

    def _build(self, node: ast.expr, depth: int) -> Evaluate:
        if depth > DEEPEST:
            raise _too_deep()

        def apply(function: Callable[..., Any], *nodes: ast.expr) -> Evaluate:
            parts = [self._build(part, depth + 1) for part in nodes]
            return lambda values: function(*[part(values) for part in parts])

        match node:
            case ast.Constant(value=int() | float() as value):
                number = float(str(value))  # a huge integer becomes infinite, as 1e999 does
                return lambda values: number
            case ast.Constant(value=complex() as imaginary):
                return lambda values: imaginary
            case ast.Name():
                name = self._spell(node)
                self._read.add(name)
                if name in FUNCTIONS and name not in _UNRESERVED:
                    raise ValueError(
                        f"{name} is a function: write {name}(...), or choose another name"
                    )
                return (lambda values: math.pi) if name == "pi" else (lambda values: values[name])
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int() as power)) if power <= 64:
                return apply(lambda value: lax.integer_pow(value * 1.0, power), base)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return self._build(ast.Constant(-value), depth)
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], operand)
            case ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
                # 0 or 1, not booleans, whose sum would be their logical or.
                compare = _OPERATORS[type(operator)]
                return apply(lambda a, b: jnp.where(compare(a, b), 1.0, 0.0), left, right)
            case ast.Subscript(ast.Name() as array, index) if self._indices and re.fullmatch(
                r"\(?-?\d+(, -?\d+)*\)?", ast.unparse(index)
            ):
                return apply(functools.partial(_entry, ast.literal_eval(index)), array)
            case ast.Call(callee, [x, ast.Dict() as rates, ast.Dict() as initial, *seen], []) if (
                seen and self._spell(callee) == "ode"
            ):
                return self._ode(x, rates, initial, seen, depth + 1)
            case ast.Call(ast.Name() as callee, arguments, []):
                function = _function(self._spell(callee), len(arguments))
                if function not in (shapes.height_of, shapes.fwhm_of):
                    return apply(function, *arguments)
                # These measure their first argument as a curve in x.
                shape, width = (self._build(part, depth + 1) for part in arguments)
                return lambda values: function(shape, values, width(values))
        raise ValueError(
            f"{self._spell(node)[:200]!r} is not allowed in an expression, which takes numbers, "
            "names, + - * / ^, single comparisons, and functions without a prefix, such as exp(x)"
        )

    def _ode(
        self, x: ast.expr, rates: ast.Dict, initial: ast.Dict, seen: list[ast.expr], depth: int
    ) -> Evaluate:
        """The states are names within this call only."""

        def by_state(node: Any) -> dict[str, Evaluate]:
            pairs = zip(node.keys, node.values, strict=True)
            return {self._spell(key or node): self._build(value, depth) for key, value in pairs}

        times, outside, self._read = self._build(x, depth), self._read, set()
        starts, early = by_state(initial), {*self._read}
        if starts.keys() != (slopes := by_state(rates)).keys():
            raise ValueError(f"initial needs a value for {', '.join(slopes)}, and for no other")
        if wrong := early & {*slopes, "x"}:
            raise ValueError(f"an initial value reads {min(wrong)}: it may read only parameters")
        parameters, text = sorted(self._read - {*slopes, "x", "pi"}), self._spell(rates)
        jumps = [time for node in ast.walk(rates) if (time := self._jump(node)) is not None]
        reads = [self._spell(node) for node in ast.walk(rates) if isinstance(node, ast.Name)]
        forced, text = reads.count("x") > len(jumps), text + self._spell(initial)
        build = functools.partial(self._build, depth=depth)
        marks = [mark for node in ast.walk(rates) for mark in landmarks(node, build, self._spell)]
        equations = Equations(text, slopes, starts, parameters, jumps, forced, marks)
        observed = [self._build(node, depth) for node in seen]
        self._read = outside | self._read - {*slopes}

        def evaluate(values: Mapping[str, Any]) -> Any:
            values = equations.solved(times(values), values)
            rows = jnp.broadcast_arrays(*[part(values) for part in observed])
            return jnp.stack(rows) if rows[1:] else rows[0]

        return evaluate

    def _jump(self, node: ast.AST) -> float | None:
        """The time at which this part of a rate jumps. One that moves would have no derivative."""
        match node:
            case ast.Compare(name, _, [ast.Constant(int() | float() as time)]) | ast.Compare(
                ast.Constant(int() | float() as time), _, [name]
            ) if self._spell(name) == "x":
                return time
            case ast.Compare() | ast.Call() if isinstance(node, ast.Compare) or self._spell(
                node.func
            ) in ("heaviside", "sign"):
                raise ValueError(
                    f"a rate may jump only at a given time, as in k*(x < 2), and not by "
                    f"{self._spell(node)}: write a smooth switch, such as expit((x - lag)/0.01)"
                )
        return None

    def _raises_e(self, node: ast.AST) -> bool:
        match node:
            case ast.BinOp(base, ast.Pow(), power) | ast.Call(ast.Name(), [base, power]):
                is_power = isinstance(node, ast.BinOp) or self._spell(node).startswith("power(")
                varies = any(isinstance(part, ast.Name) for part in ast.walk(power))
                return is_power and varies and self._spell(base) == "e"
        return False

    def _spell(self, node: ast.expr) -> str:
        return re.sub(r"(?<![\w.])_(\d+)", lambda m: self._words[int(m[1])], ast.unparse(node))


def prefixed(text: str, prefix: str, names: Collection[str]) -> str:
    """`text`, with `prefix` before each of `names`."""
    return _NAME.sub(lambda word: prefix * (word[0] in names) + word[0], text)


def _function(name: str, count: int) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        close = difflib.get_close_matches(name.lower(), FUNCTIONS, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(
            f"unknown function {name!r} in the expression. {hint}For a product write {name}*(...). "
            f"The functions are {', '.join(sorted(FUNCTIONS))}"
        )
    function, wanted = FUNCTIONS[name]
    if wanted and count != wanted:
        raise ValueError(f"{name} takes {wanted} argument{'s' * (wanted > 1)}, not {count}")
    return function


def _entry(index: Any, array: Any) -> Any:
    np.broadcast_to(0, array.shape)[index]  # JAX would take the nearest entry to one out of range
    return array[index]


def _too_deep() -> ValueError:
    return ValueError(f"the expression is nested too deeply; the limit on depth is {DEEPEST}")
