"""Which names are variables, and which are parameters."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxfit as jf

T = np.linspace(0, 6, 40)
Y = 2 * np.exp(-T) + 0.5
MODEL = "a*exp(-k*t) + c"


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
def test_a_name_that_an_argument_declares_is_a_parameter(table):
    x = table({"t": T, "c": np.full(40, 0.5), "other": T})
    assert "Variables: t, c\n" in str(jf.fit(MODEL, x, Y))
    x = table({"t": T, "c": np.full(40, 20.0)})
    for options in {"p0": {"c": 0}}, {"bounds": {"c": (0, 1)}}, {"fixed": {"c": 0.5}}:
        result = jf.fit(MODEL, x, Y, **options)
        assert result.params["c"] == pytest.approx(0.5) and "Variables: t\n" in str(result)
        np.testing.assert_allclose(result.predict(x), Y)


@pytest.mark.parametrize("model", ["a*e^(-k*x)", "a*e**(-k*x)", "a/e^(k*x)"])
def test_e_to_a_power_is_refused_unless_e_is_declared(model):
    with pytest.raises(ValueError, match=r"write exp\(...\)"):
        jf.fit(model, T, Y - 0.5)
    assert jf.fit(model, T, Y - 0.5, fixed={"e": np.e}).params["k"] == pytest.approx(1)


def test_e_is_an_ordinary_name_elsewhere():
    assert jf.fit("d + e*x", T, 1 + 2 * T).params["e"] == pytest.approx(2)
