"""Seeded everyday curves, each with a good start, a rough one, and SciPy's RSS from the truth."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import jaxfit as jf

PEAK = "a{0}*exp(-((x - m{0})/s{0})^2/2)"
_EVEN, _DOSES = np.linspace(0, 10, 101), np.repeat(np.linspace(-9, -4, 8), 2)
_HOURS = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24])
# The formula, x, and the range of each parameter in its order.
MODELS = {
    "peak": (PEAK.format("") + " + c", _EVEN, [(1, 3), (1, 9), (0.2, 0.8), (0.2, 1)]),
    "Lorentzian on a slope": (
        "a/(1 + ((x - m)/w)^2) + b + c*x",
        _EVEN,
        [(1, 3), (1, 9), (0.15, 0.6), (0.5, 2), (0.05, 0.3)],
    ),
    "two peaks": (
        " + ".join(map(PEAK.format, "12")) + " + c",
        _EVEN,
        [(1, 3), (1.5, 4), (0.25, 0.6), (1, 3), (5.5, 8.5), (0.25, 0.6), (0.2, 1)],
    ),
    "decay": ("a*exp(-x/tau) + c", _EVEN[::3], [(1, 5), (0.7, 4), (0.2, 1)]),
    "two decays": ("a*exp(-k*x) + b*exp(-q*x)", _EVEN, [(2, 4), (0.1, 0.3), (2, 4), (1.5, 4)]),
    "stretched decay": ("a*exp(-(x/tau)^beta)", _EVEN[1::2], [(1, 5), (1, 4), (0.5, 1.5)]),
    "sine": ("a*sin(w*x + p) + c", _EVEN, [(1, 3), (1.5, 12), (0.3, 3), (0.2, 1)]),
    "ringdown": (
        "a*exp(-x/tau)*cos(w*x + p) + c",
        _EVEN,
        [(1, 3), (2, 8), (2, 12), (0.3, 3), (0.2, 1)],
    ),
    "logistic": ("a/(1 + exp(-k*(x - m))) + c", _EVEN[::2], [(1, 3), (1, 5), (3, 7), (0.2, 1)]),
    "dose–response": (
        "low + (top - low)/(1 + 10^((mid - x)*h))",
        _DOSES,
        [(2, 10), (80, 110), (-7.3, -5.7), (0.7, 1.3)],
    ),
    "Michaelis–Menten": ("v*x/(k + x)", np.geomspace(0.1, 30, 10), [(1, 5), (0.5, 5)]),
    "power law": ("a*x^n + c", _EVEN[5::3], [(1, 3), (0.4, 2.5), (0.5, 2)]),
    "oral dose": (
        "d*ka/(ka - ke)*(exp(-ke*x) - exp(-ka*x))",
        _HOURS,
        [(5, 15), (1, 3), (0.1, 0.3)],
    ),
    "broken line": (
        "a + b*x + c*maximum(x - d, 0)",
        _EVEN[::3],
        [(1, 2), (0.4, 1), (-2, -1), (3, 7)],
    ),
    "step": ("a + b*(x > c)", _EVEN, [(0.5, 2), (1, 3), (1.5, 8.5)]),
}
STARTS = "good", "rough", "none"


class Case(NamedTuple):
    formula: str
    x: np.ndarray
    y: np.ndarray
    starts: dict
    rss: float

    def function(self, x, *values):
        return _function(self.formula)(x, *values)

    def is_wrong(self, rss):
        """Whether χ² is more than one above its least."""
        return not rss <= self.rss * (1 + 1 / (len(self.x) - len(self.starts["good"])))


def _function(formula):
    names, code = jf.Model(formula).parameters, compile(formula.replace("^", "**"), "", "eval")
    return lambda x, *values: eval(code, vars(np), dict(zip(names, values, strict=True), x=x))


def case(name, seed):
    """A good start is within 5% of the truth. A rough one is off by up to three times, or for a
    position by up to a third of the range of x. The noise is 0.5% to 5% of the range of y."""
    formula, x, ranges = MODELS[name]
    rng, function = np.random.default_rng([seed, [*MODELS].index(name)]), _function(formula)
    truth = rng.uniform(*np.transpose(ranges))
    clean = function(x, *truth)
    y = clean + rng.normal(0, np.ptp(clean) * 10 ** rng.uniform(-2.3, -1.3), x.size)
    with np.errstate(all="ignore"):
        rss = 2 * least_squares(lambda p: function(x, *p) - y, truth, x_scale="jac").cost
    positions = {"m", "m1", "m2", "mid"} | {"broken line": {"d"}, "step": {"c"}}.get(name, set())
    shifts = np.isin(jf.Model(formula).parameters, [*positions])
    near, far = rng.uniform(-1, 1, (2, truth.size))
    good = np.where(shifts, truth + 0.01 * np.ptp(x) * near, truth * (1 + 0.05 * near))
    rough = np.where(shifts, truth + np.ptp(x) / 3 * far, truth * 3**far)
    return Case(formula, x, y, {"good": good, "rough": rough, "none": None}, rss)


def outcome(each, start, fit=None):
    """ "right", "wrong" or "failed". `fit(case, start)` gives the RSS, or raises if it fails."""
    try:
        with np.errstate(all="ignore"):
            rss = (fit or _with_jaxfit)(each, each.starts[start])
    except ArithmeticError, RuntimeError, ValueError:
        return "failed"
    return "wrong" if each.is_wrong(rss) else "right"


def _with_jaxfit(each, start):
    return jf.fit(each.formula, each.x, each.y, start).rss
