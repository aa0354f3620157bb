"""Least squares, against NIST's certified values."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import read_lines

from jaxfit import basis, linear

NIST_DIGITS = {"Filip": 7, "Wampler4": 7, "Wampler5": 5.5, "Wampler1": 8.5, "Wampler3": 8.5}
NIST_DIGITS |= dict.fromkeys(["Longley", "NoInt1", "NoInt2", "Norris", "Pontius", "Wampler2"], 10)


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist(name):
    lines = read_lines(f"nist-linear/{name}.dat")
    rows = [line.split()[1:] for line in lines[:60] if re.match(r"\s+B\d+\s", line)]
    coef, stderr = np.array(rows, float).T
    y, *x = np.loadtxt([line for line in lines[60:] if line.strip()]).T
    if name == "Longley":
        A = basis.polynomial(np.transpose(x), 1)
    else:
        A = x[0][:, None] if name.startswith("NoInt") else basis.polynomial(x[0], len(coef) - 1)
    fit = linear.lstsq(A, y)
    assert fit.rank == len(coef)
    assert_allclose(fit.coef, coef, rtol=10 ** -NIST_DIGITS[name])
    assert_allclose(fit.stderr, stderr, rtol=1e-6, atol=1e-8 * (not stderr.any()))
