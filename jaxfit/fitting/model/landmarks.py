"""The parts of a rate's formula that show where it may have a pulse.

A solver sees a rate only where it evaluates it, so it can step over a pulse and find no error. But
in exp(-((x - c)/w)^2) the argument heads for zero long before the pulse rises.
"""

import ast
from collections.abc import Callable, Iterator

import jax.numpy as jnp

from jaxfit.backend.integration import Landmark
from jaxfit.fitting.model.equations import Evaluate

_PERIODIC = {"sin", "cos", "tan"}
# These take a pure number, and are smooth over any change of one in it.
_SMOOTH = {"exp", "exp2", "expm1", "expit", "sinh", "cosh", "tanh", "erf", "erfc", "sinc"}


def landmarks(
    node: ast.AST, build: Callable[[ast.expr], Evaluate], spell: Callable[[ast.expr], str]
) -> Iterator[tuple[Evaluate, Landmark]]:
    """The quantities near whose zeros the operation at `node` may change abruptly."""

    def difference(a: ast.expr, b: ast.expr) -> Evaluate:
        return build(ast.BinOp(a, ast.Sub(), b))

    def of_power(base: ast.expr, exponent: ast.expr) -> Iterator[tuple[Evaluate, Landmark]]:
        b, n = build(base), build(exponent)
        yield b, Landmark.SHARP
        yield (lambda values: n(values) * jnp.log(abs(b(values)))), Landmark.SMOOTH

    match node:
        case ast.BinOp(_, ast.Div(), denominator):
            yield build(denominator), Landmark.SHARP
        case ast.BinOp(base, ast.Pow(), exponent):
            yield from of_power(base, exponent)
        case ast.Call(callee, arguments):
            match name := spell(callee):
                case "power":
                    yield from of_power(*arguments)
                case "maximum" | "minimum":
                    yield difference(*arguments), Landmark.SHARP
                case "spline":
                    for knot in arguments[1::2]:
                        yield difference(arguments[0], knot), Landmark.SHARP
                case _ if name in _PERIODIC:
                    yield build(arguments[0]), Landmark.PERIODIC
                case _ if name in _SMOOTH:
                    yield build(arguments[0]), Landmark.SMOOTH
                case "ode":
                    raise ValueError("a rate cannot hold another differential equation")
                case _:
                    yield from ((build(argument), Landmark.SHARP) for argument in arguments)
