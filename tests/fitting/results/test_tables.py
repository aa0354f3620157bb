import numpy as np
import pandas as pd
import pytest

import jaxfit as jf
from jaxfit.fitting.results import tables

X, Y = [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (2.51234, 0.04567, "2.512 ± 0.046"),
        (2.51234, 0.0996, "2.51 ± 0.10"),
        (-0.0004, 0.31, "0.00 ± 0.31"),
        (1234.5, 234, "1230 ± 230"),
        (123456.0, 2345, "(1.235 ± 0.023)e5"),
        (1.2341e-9, 5.6e-11, "(1.234 ± 0.056)e-9"),
        (5.2e9 + 0.25, 1.0, "(5.2000000002 ± 0.0000000010)e9"),
        (1e-30, 0, "1e-30"),
        (3.0, 1e-40, "3.000000000000000 ± 0.000000000000000"),
    ],
)
def test_the_error_decides_the_digits(value, error, expected):
    assert tables._plain_number(*tables._rounded(value, error)) == expected


def test_latex_marks_what_was_not_estimated():
    result = jf.fit("k_1*x + b + c", X, np.divide(Y, 1e9), fixed={"c": 0}, bounds={"b": (2e-9, 1)})
    lines = result.table("latex").splitlines()
    assert lines[0] == r"\begin{tabular}{ll}" and lines[4].startswith(r"k\_1 & $(1.56 \pm 0.")
    assert lines[5:7] == [r"b & $2 \times 10^{-9}$ (at bound) \\", r"c & $0$ (fixed) \\"]
    with pytest.raises(ValueError, match="markdown"):
        result.table("html")


def test_the_labels_of_a_batch_stay_text():
    y = pd.DataFrame([Y, [np.nan] * 4], pd.Index(["a|b\n<i>*", r"[5%] \x & $y"], name="well"))
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch("a*x + b", X, y)
    header, _, first, second = (line.split(" | ") for line in batch.table().splitlines())
    assert header[0].strip("| ") == "well" and second[1].strip() == "failed"
    assert [cell.strip() for cell in first[:2]] == [r"| a\|b &#60;i&#62;\*", "1.960 ± 0.057"]
    assert r"{[}5\%] \textbackslash{}x \& \$y & failed" in batch.table("latex")
