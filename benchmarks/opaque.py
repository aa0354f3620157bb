"""Models that JAX cannot trace, which are called as they are and differentiated numerically."""

import contextlib

import lmfit
import numpy as np
from scipy import integrate, optimize, stats

import jaxfit as jf
from benchmarks.harness import COLUMNS, compare, row, same_fits, table
from benchmarks.problems import ours, with_scipy
from tests.reference import FOLDER, NIST_MODELS, digits, nist, opaque_function

# Boys in bed with influenza at a boarding school, by day (British Medical Journal, 1978).
DAYS = np.arange(15.0)
CASES = np.array([1, 3, 6, 25, 73, 222, 294, 258, 237, 191, 125, 69, 27, 11, 4.0])


def infected(x, beta, gamma):
    def slope(y, _):
        return [-beta * y[0] * y[1], (beta * y[0] - gamma) * y[1]]

    return integrate.odeint(slope, [762, 1], x)[:, 1]


def intermediate(x, a, formed, lost):
    def slope(y, _):
        return [-formed * y[0], formed * y[0] - lost * y[1]]

    return integrate.odeint(slope, [a, 0], x)[:, 1]


def skewed_peak(x, area, skew, centre, width):
    return area * stats.skewnorm.pdf(x, skew, centre, width)


def against_peers(work, function, x, y, start):
    model = lmfit.Model(function)
    parameters = model.make_params(**dict(zip(model.param_names, start, strict=True)))

    def with_lmfit():
        found = model.fit(y, parameters, x=x).params.values()
        return [p.value for p in found], [p.stderr for p in found]

    peers = {"lmfit": with_lmfit, "SciPy": lambda: with_scipy(function, x, y, p0=start)}
    compare(work, lambda: ours(jf.fit, function, x, y, p0=start), peers, same_fits)


def speed():
    table("Models that cannot be traced", *COLUMNS)
    against_peers("`fit`: an epidemic by `odeint`", infected, DAYS, CASES, [0.001, 0.5])
    x, noise = np.linspace(0, 10, 100), np.random.default_rng(0).normal(0, 0.01, 100)
    for work, function, truth, start in (
        ("a reaction by `odeint`", intermediate, [2, 1.2, 0.3], [1, 2, 0.5]),
        ("a peak from `scipy.stats`", skewed_peak, [3, 4, 3, 2], [2, 2, 4, 1.5]),
    ):
        against_peers(f"`fit`: {work}", function, x, function(x, *truth) + noise, start)


def accuracy():
    fitters = {
        "jaxfit": jf.curve_fit,
        "SciPy": optimize.curve_fit,
        "SciPy, tolerances of 1e-15": lambda *call: optimize.curve_fit(
            *call, ftol=1e-15, xtol=1e-15, maxfev=100_000
        ),
    }
    table("NIST's starts through a function that cannot be traced", "Fitter", "To six digits")
    for label, curve_fit in fitters.items():
        found = []
        for problem in map(nist, NIST_MODELS):
            function, x = opaque_function(problem), np.array([*problem.x.values()])
            for start in problem.starts:
                with contextlib.suppress(RuntimeError):
                    values = curve_fit(function, x, problem.y, [*start.values()])[0]
                    found.append(digits(dict(zip(start, values, strict=True)), problem.params))
        row(label, f"{sum(count >= 6 for count in found)} of {2 * len(NIST_MODELS)}")


def main():
    speed()
    if FOLDER.exists():
        accuracy()
    else:
        print("\nNo NIST data: set JAXFIT_REFERENCE_DATA to the reference folder.")
