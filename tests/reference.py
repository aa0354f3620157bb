"""NIST's nonlinear problems, read in place from the reference folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

FOLDER = Path(
    os.environ.get("JAXFIT_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "reference")
)

_CHWIRUT = "exp(-b1*x)/(b2 + b3*x)"
_CUBICS = "(b1 + b2*x + b3*x^2 + b4*x^3)/(1 + b5*x + b6*x^2 + b7*x^3)"
_GAUSS = "b1*exp(-b2*x) + b3*exp(-(x - b4)^2/b5^2) + b6*exp(-(x - b7)^2/b8^2)"
_LANCZOS = "b1*exp(-b2*x) + b3*exp(-b4*x) + b5*exp(-b6*x)"
_RISE = "b1*(1 - exp(-b2*x))"
NIST_MODELS = {
    "Bennett5": "b1*(b2 + x)^(-1/b3)",
    "BoxBOD": _RISE,
    "Chwirut1": _CHWIRUT,
    "Chwirut2": _CHWIRUT,
    "DanWood": "b1*x^b2",
    "ENSO": "b1 + b2*cos(2*pi*x/12) + b3*sin(2*pi*x/12) + b5*cos(2*pi*x/b4)"
    " + b6*sin(2*pi*x/b4) + b8*cos(2*pi*x/b7) + b9*sin(2*pi*x/b7)",
    "Eckerle4": "(b1/b2)*exp(-0.5*((x - b3)/b2)^2)",
    "Gauss1": _GAUSS,
    "Gauss2": _GAUSS,
    "Gauss3": _GAUSS,
    "Hahn1": _CUBICS,
    "Kirby2": "(b1 + b2*x + b3*x^2)/(1 + b4*x + b5*x^2)",
    "Lanczos1": _LANCZOS,
    "Lanczos2": _LANCZOS,
    "Lanczos3": _LANCZOS,
    "MGH09": "b1*(x^2 + x*b2)/(x^2 + x*b3 + b4)",
    "MGH10": "b1*exp(b2/(x + b3))",
    "MGH17": "b1 + b2*exp(-x*b4) + b3*exp(-x*b5)",
    "Misra1a": _RISE,
    "Misra1b": "b1*(1 - (1 + b2*x/2)^(-2))",
    "Misra1c": "b1*(1 - (1 + 2*b2*x)^(-0.5))",
    "Misra1d": "b1*b2*x/(1 + b2*x)",
    "Nelson": "b1 - b2*x1*exp(-b3*x2)",
    "Rat42": "b1/(1 + exp(b2 - b3*x))",
    "Rat43": "b1/(1 + exp(b2 - b3*x))^(1/b4)",
    "Roszman1": "b1 - b2*x - arctan(b3/(x - b4))/pi",
    "Thurber": _CUBICS,
}


class Nist(NamedTuple):
    model: str
    x: dict
    y: np.ndarray
    starts: list
    params: dict
    stderr: dict
    rss: float


def read_lines(relative):
    path = FOLDER / relative
    if not path.exists():
        pytest.skip(f"{relative} is missing: set JAXFIT_REFERENCE_DATA to the reference folder")
    return path.read_text().splitlines()


def nist(name):
    lines = read_lines(f"nist-nonlinear/{name}.dat")
    rows = [line.split() for line in lines[40:60] if re.match(r"\s*b\d+ =", line)]
    first, second, params, stderr = ({r[0]: float(r[i]) for r in rows} for i in range(2, 6))
    rss = next(float(line.split()[-1]) for line in lines if line.startswith("Residual Sum"))
    y, *x = np.loadtxt(lines[60:]).T
    if name == "Nelson":
        variables, y = {"x1": x[0], "x2": x[1]}, np.log(y)
    else:
        variables = {"x": x[0]}
    return Nist(NIST_MODELS[name], variables, y, [first, second], params, stderr, rss)


def opaque_function(problem):
    """Its model as f(x, *p), with a row of x for each variable. `float` prevents a trace."""
    formula = compile(problem.model.replace("^", "**"), "model", "eval")
    known = {name: getattr(np, name) for name in ("arctan", "cos", "exp", "pi", "sin")}

    def function(x, *p):
        names = [*problem.x, *problem.params]
        return eval(formula, known, dict(zip(names, [*x, *map(float, p)], strict=True)))

    return function


def digits(found, certified):
    """−log₁₀ of the worst relative error, capped at 11."""
    worst = np.max([abs(found[name] / value - 1) for name, value in certified.items()])
    return float(-np.log10(np.maximum(worst, 1e-11)))


def sampled(cases, by_default):
    """Parameters for a test, of which only `make test-all` runs those not `by_default`."""
    return [pytest.param(c, marks=() if c in by_default else pytest.mark.thorough) for c in cases]
