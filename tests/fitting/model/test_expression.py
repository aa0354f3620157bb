import numpy as np
import pytest
from scipy import special

import jaxfit as jf

X = np.linspace(0.1, 2, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a*x^2 + 1", 3 * X**2 + 1),
        ("-x^2*a", -(X**2) * 3),
        ("a^x^2", 3 ** (X**2)),
        ("a*x^-2 + 1e-3 + 1.e2", 3 / X**2 + 100.001),
        ("a*sin(2*pi*x)\n + erf(x)", 3 * np.sin(2 * np.pi * X) + special.erf(X)),
        ("where(x < 1, a, 1/2)", np.where(X < 1, 3, 0.5)),
        ("a*((x > 0) + (x > 1))", 3 * (1 + (X > 1))),
        ("a/(1 + 2j*x)^2", 3 / (1 + 2j * X) ** 2),
        ("real(exp(1j*a*x)) + 2*imag(sqrt(-x + 0j))", np.cos(3 * X) + 2 * np.sqrt(X)),
        ("a*voigt(x - 1, 0.3, 0.2)", 3 * special.voigt_profile(X - 1, 0.3, 0.2)),
        ("a*x + 10^30", 3 * X + 1e30),
    ],
)
def test_values(text, expected):
    np.testing.assert_allclose(jf.Model(text)(X, a=3), expected)


def test_parameters_come_in_order_of_first_appearance():
    model = jf.Model("z*exp(-lambda*x)/(gamma + µ*z) + e*pi")
    assert model.parameters == ("z", "lambda", "gamma", "µ", "e")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a*expp(x)", "unknown function 'expp'.*Did you mean exp"),
        ("a(x + 1)", r"write a\*"),
        ("exp(x, a)", "takes 1 argument"),
        ("exp*x", "exp is a function"),
        ("np.exp(a*x)", r"'np.exp\(a \* x\)' is not allowed"),
        ("x.__class__", "not allowed"),
        ("__import__('os')", "unknown function"),
        ("[a for a in x]", "cannot read"),
        ("x[0]", "not allowed"),
        ("0 < x < a", "not allowed"),
        ("'a'", "not allowed"),
        ("y = a*x", "right-hand side"),
        ("2x", "cannot read"),
        ("a*x # + b", "comments"),
        ("", "cannot read"),
        ("a" + " + x" * 3000, "limit is 10,000"),
        ("a" + "+x" * 300, "depth"),
        ("-" * 9000 + "x", "depth"),
        ("(" * 500 + "x" + ")" * 500, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        jf.Model(text)


def test_a_tower_of_powers_overflows_at_once():
    assert np.isinf(jf.Model("9^9^9^9 + a*x")(1.0, 1.0))
