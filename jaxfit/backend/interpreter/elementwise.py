"""Operations on each element. Where NumPy and XLA differ at the edges, these follow XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backend.interpreter.rules import dtype_of, require
from jaxfit.backend.tracing import faddeeva


class Form(NamedTuple):
    """NumPy's form of an operation.

    Attributes:
        code: As in a `Step`.
        kinds: The kinds of dtype that the first operand may have.
        weight: The cost of each element.
        scalar: A faster expression for when every operand is a scalar.
    """

    code: str | Callable[..., Any]
    kinds: str = "biufc"
    weight: float = 0.6
    scalar: str | None = None


def _quotient(a: Any, b: Any) -> Any:
    """Rounds towards zero. Division by zero sets every bit."""
    return np.where(b == 0, ~(b ^ b), (a - np.fmod(a, b)) // b)


def _shift(direction: Callable[..., Any], kind: str, a: Any, bits: Any) -> Any:
    """Shift `a` as a signed or an unsigned number. A negative count is a huge one."""
    size = a.dtype.itemsize
    bits = np.minimum(bits.astype(f"u{size}"), 8 * size).astype(f"{kind}{size}")
    return direction(a.astype(f"{kind}{size}"), bits).astype(a.dtype)


def _saturated(dtype: np.dtype, x: Any) -> Any:
    """Floats as integers: NaN is zero, and what is out of range is the nearest limit."""
    limits = np.iinfo(dtype)
    within = np.where(x > limits.min, x, np.where(x == x, limits.min, 0)).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), within)


def _rounded_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _complex(real: Any, imaginary: Any) -> Any:
    number = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, np.complex64))
    number.real, number.imag = real, imaginary
    return number


def _special(name: str, *operands: Any) -> Any:
    import scipy.special  # slow to import, and few programs need it

    return getattr(scipy.special, name)(*operands)


def _log_gamma(x: Any) -> Any:
    return np.where(np.isinf(x), abs(x), _special("gammaln", x))


_UFUNCS = "exp exp2 expm1 log log1p log2 sin cos tan sinh cosh tanh".split()
_INVERSES = "asin acos atan asinh acosh atanh".split()
_SPECIAL = {
    "digamma": "digamma",
    "erf": "erf",
    "erfc": "erfc",
    "erf_inv": "erfinv",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
}
_FORMS: dict[str, list[Form]] = {
    "add": [Form("{0} + {1}")],
    "add_any": [Form("{0} + {1}")],
    "sub": [Form("{0} - {1}")],
    "mul": [Form("{0} * {1}")],
    "div": [Form("{0} / {1}", "fc", 1), Form(_quotient, "iu", 10)],
    "rem": [
        Form("np.fmod({0}, {1})", "f", 10),
        Form("np.where({1}, np.fmod({0}, {1}), {0})", "iu"),
    ],
    "neg": [Form("-{0}")],
    "abs": [Form("abs({0})")],
    "square": [Form("{0} * {0}")],
    "one_minus_square": [Form("(1 + {0}) * (1 - {0})", "fc", 2)],
    "fmuladd": [Form("{0} * {1} + {2}", "f", 1)],
    "sqrt": [Form("np.sqrt({0})", weight=2)],
    "rsqrt": [Form("1 / np.sqrt({0})", weight=3)],
    "cbrt": [Form("np.cbrt({0})", "f", 10)],
    "pow": [Form("np.power({0}, {1}.astype({0}.dtype))", "fc", 15)],
    "logistic": [Form("1 / (1 + np.exp(-{0}))", weight=8)],
    "atan2": [Form("np.atan2({0}, {1})", "f", 20)],
    "sign": [Form("np.copysign(np.sign({0}), {0})", "f", 2), Form("np.sign({0})", "iu")],
    "floor": [Form("np.floor({0})")],
    "ceil": [Form("np.ceil({0})")],
    "nextafter": [Form("np.nextafter({0}, {1})", weight=5)],
    "is_finite": [Form("np.isfinite({0})", scalar="{0} - {0} == 0")],
    "max": [Form("np.maximum({0}, {1})", "biuf", 1, "{0} if {0} >= {1} or {0} != {0} else {1}")],
    "min": [Form("np.minimum({0}, {1})", "biuf", 1, "{0} if {0} <= {1} or {0} != {0} else {1}")],
    "clamp": [Form("np.minimum(np.maximum({1}, {0}), {2})", "biuf", 2)],
    "eq": [Form("{0} == {1}")],
    "ne": [Form("{0} != {1}")],
    "lt": [Form("{0} < {1}", "biuf")],
    "le": [Form("{0} <= {1}", "biuf")],
    "gt": [Form("{0} > {1}", "biuf")],
    "ge": [Form("{0} >= {1}", "biuf")],
    # These two order NaN after everything else.
    "lt_to": [Form("({0} < {1}) | ({0} == {0}) & ({1} != {1})", "biuf", 2)],
    "le_to": [Form("({0} <= {1}) | ({1} != {1})", "biuf", 2)],
    "and": [Form("{0} & {1}")],
    "or": [Form("{0} | {1}")],
    "xor": [Form("{0} ^ {1}")],
    "not": [Form("~{0}")],
    "shift_left": [Form(functools.partial(_shift, np.left_shift, "u"), weight=3)],
    "shift_right_logical": [Form(functools.partial(_shift, np.right_shift, "u"), weight=3)],
    "shift_right_arithmetic": [Form(functools.partial(_shift, np.right_shift, "i"), weight=3)],
    "real": [Form("{0}.real")],
    "imag": [Form("{0}.imag")],
    "conj": [Form("np.conj({0})", "c")],
    "complex": [Form(_complex)],
    "faddeeva": [Form(faddeeva.on_host, weight=100)],
    "lgamma": [Form(_log_gamma, weight=30)],
    **{name: [Form(f"np.{name}({{0}})", weight=6)] for name in _UFUNCS},
    **{name: [Form(f"np.{name}({{0}})", "f", 10)] for name in _INVERSES},
    **{n: [Form(functools.partial(_special, f), weight=30)] for n, f in _SPECIAL.items()},
}


def _conversion(equation: Any) -> Form:
    old, new = dtype_of(equation.invars[0]), dtype_of(equation.outvars[0])
    if old == new:
        return Form("{0}")
    if old.kind == "f" and new.kind in "iu":
        return Form(functools.partial(_saturated, new), weight=6)
    require(old.kind != "c" or new.kind in "cf", equation)
    source = "{0}.real" if old.kind == "c" != new.kind else "{0}"
    return Form(f"{source}.astype(np.{new.name})")


def _integer_power(equation: Any) -> Form:
    power = equation.params["y"]
    if not 0 < abs(power) <= 8:
        return Form(f"np.power({{0}}, {power})", weight=15)
    product = " * ".join(["{0}"] * abs(power))  # NumPy's own power is far slower
    return Form(product if power > 0 else f"1 / ({product})", weight=0.6 * abs(power))


def _polynomial(equation: Any) -> Form:
    """Horner's rule. The operands are x and then the coefficients, from the constant up."""
    # JAX's loop over many terms starts from zero, which an infinite x makes NaN.
    looped = len(equation.invars) - 1 > (equation.params.get("unroll") or 8)

    def horner(x: Any, *coefficients: Any) -> Any:
        total = (0 * x if looped else np.zeros_like(x)) + coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = total * x + coefficient
        return total

    return Form(horner, weight=len(equation.invars))


def _selection(equation: Any) -> Form:
    if len(equation.invars) == 3:
        return Form("np.where({0}, {2}, {1})", weight=1.5, scalar="{2} if {0} else {1}")
    return Form(lambda which, *cases: np.choose(which, cases, mode="clip"), weight=10)


def _rounding(equation: Any) -> Form:
    to_even = equation.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return Form("np.rint({0})") if to_even else Form(_rounded_away, weight=5)


_BY_EQUATION = {
    "convert_element_type": _conversion,
    "integer_pow": _integer_power,
    "polynomial": _polynomial,
    "select_n": _selection,
    "round": _rounding,
}
ELEMENTWISE = {*_FORMS, *_BY_EQUATION}


def form_of(equation: Any) -> Form:
    """The form of an equation whose primitive is `ELEMENTWISE`."""
    name = equation.primitive.name
    if name in _BY_EQUATION:
        return _BY_EQUATION[name](equation)
    require(equation.params.get("out_dtype") is None, equation)
    kind = dtype_of(equation.invars[0]).kind
    forms = [form for form in _FORMS[name] if kind in form.kinds]
    require(forms, equation)
    return forms[0]
