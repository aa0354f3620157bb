import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend.tracing.roles import roles


def analyse(formula):
    model = jf.Model(formula)
    curve = model.curve(model.parameters, None, ((5,),), np.dtype(float))
    found, terms = roles(curve.program, curve.scalars, len(model.parameters), 1)
    names = ["".join(model.parameters[i] for i in sorted(term)) for term in terms]
    return dict(zip(model.parameters, found, strict=True)), sorted(names)


def test_dimensions_and_constant_factors():
    found, terms = analyse("a*exp(-x/t)*sin(2*pi*f*x + p*pi/180) + (b + c*x)/(1 + d*x^2)")
    powers = {name: role.powers.tolist() for name, role in found.items()}
    assert powers == {
        **{"a": [0, 1], "t": [1, 0], "f": [-1, 0], "p": [0, 0]},
        **{"b": [0, 1], "c": [-1, 1], "d": [-2, 0]},
    }
    assert [found[n].factor for n in "fp"] == pytest.approx([1 / (2 * np.pi), 180 / np.pi])
    assert [n for n, role in found.items() if role.is_frequency] == ["f"]
    assert [n for n, role in found.items() if role.is_phase] == ["p"]
    assert terms == ["atfp", "bd", "cd"]


def test_locations_and_sizes_that_are_left_open():
    found, _ = analyse("a*b*exp(-(x - m)^2/s^2)")
    assert [n for n, role in found.items() if role.is_location] == ["m"]
    assert [n for n, role in found.items() if role.powers is None] == ["a", "b"]


@pytest.mark.parametrize("second", ["m + 1.18", "1.18 + m", "m - 1"])
def test_an_offset_does_not_set_the_size_of_a_location(second):
    found, _ = analyse(f"a*exp(-(x - ({second}))^2/s^2) + b*exp(-(x - m)^2/s^2)")
    assert found["m"].is_location and found["m"].factor == 1


def test_the_power_of_a_complex_number_gives_real_dimensions():
    model = jf.Model(lambda x, a, tau: np.abs(a / (1 + (1j * x * tau) ** 0.8)))
    curve = model.curve(model.parameters, None, ((5,),), np.dtype(float))
    _, tau = roles(curve.program, curve.scalars, 2, 1)[0]
    assert tau.powers.dtype == float
    assert tau.powers.tolist() == [-1, 0]
