"""A series of spectra with eight tied Voigts, and differential equations for A → B → C."""

import lmfit
import numpy as np
from scipy import integrate, optimize, special

import jaxfit as jf
from benchmarks.harness import compare, same_fits

ENERGY, TIME = np.linspace(158, 174, 401), np.linspace(0, 10, 40)
AREAS, CENTRES = (3000, 2000, 700, 1500), (161.6, 163.4, 166.8, 168.6)
RATES = [0.7, 0.5, 1.5]


def table_of(result, names):
    """Estimates and errors, in the shape (fits, 2, parameters)."""
    return np.moveaxis(
        [[field[n] for n in names] for field in (result.params, result.stderr)], -1, 0
    )


def spectra(count=200, sample=20):
    """Four doublets of one shape, whose spacing and ratio of areas are known."""
    start, tied = {"a0_sigma": 0.3, "a0_gamma": 0.2, "c0": 700, "c1": 0}, {}
    mean, prefixes = 800 + 10 * (ENERGY - 166), [f"{side}{i}_" for i in range(4) for side in "ab"]
    for i, (area, centre) in enumerate(zip(AREAS, CENTRES, strict=True)):
        start |= {f"a{i}_area": 1500, f"a{i}_centre": centre + 0.1}
        tied |= {f"b{i}_area": f"a{i}_area/2", f"b{i}_centre": f"a{i}_centre + 1.18"}
        for size, place in (area, centre), (area / 2, centre + 1.18):
            mean = mean + size * special.voigt_profile(ENERGY - place, 0.35, 0.15)
    tied |= {p + width: f"a0_{width}" for p in prefixes[1:] for width in ("sigma", "gamma")}
    y = np.random.default_rng(0).poisson(mean, (count, ENERGY.size))

    def ours():
        model = sum(map(jf.models.voigt, prefixes)) + jf.models.polynomial(1)
        return table_of(jf.fit_batch(model, ENERGY, y, start, sigma=y**0.5, tied=tied), start)

    def spelled(text):
        return text.replace("area", "amplitude").replace("centre", "center")

    def with_lmfit():
        voigts = [lmfit.models.VoigtModel(prefix=prefix) for prefix in prefixes]
        model, params = sum(voigts, lmfit.models.PolynomialModel(1)), lmfit.Parameters()
        for name, value in start.items():
            params.add(spelled(name), value)
        for name, formula in tied.items():
            params.add(spelled(name), expr=spelled(formula))
        fits = [
            model.fit(r, params, x=ENERGY, weights=r**-0.5, scale_covar=False) for r in y[:sample]
        ]
        found = [[fit.params[spelled(name)] for name in start] for fit in fits]
        return [[[p.value for p in row], [p.stderr for p in row]] for row in found]

    work = f"{count} spectra with eight tied Voigts"
    compare(work, ours, {"lmfit": (with_lmfit, sample)}, same_fits, count)


def chain(time, k1, k2, a0):
    def rates(t, y):
        return -k1 * y[0], k1 * y[0] - k2 * y[1]

    return integrate.solve_ivp(
        rates, (0, 10), [a0, 0], "LSODA", time, rtol=1e-8, atol=1e-10
    ).y.ravel()


def with_scipy(y):
    values, covariance = optimize.curve_fit(chain, TIME, y.ravel(), RATES, epsfcn=1e-10)
    return values, np.sqrt(np.diag(covariance))


def reactions(count=1000, sample=10):
    model = jf.models.ode({"A": "-k1*A", "B": "k1*A - k2*B"}, initial={"A": "a0", "B": 0})
    y = np.random.default_rng(0).normal(chain(TIME, 1, 0.3, 2).reshape(2, -1), 0.02, (count, 2, 40))

    def one():
        return table_of(jf.fit(model, TIME, y[0], RATES), model.parameters).T

    def many():
        return table_of(jf.fit_batch(model, TIME, y, RATES), model.parameters)

    compare("One fit of A → B → C", one, {"SciPy, LSODA": lambda: with_scipy(y[0])}, same_fits)
    loop = {"SciPy, LSODA": (lambda: [*map(with_scipy, y[:sample])], sample)}
    compare(f"{count:,} fits of A → B → C", many, loop, same_fits, count)


def main():
    spectra()
    reactions()
