"""Batches of every library model and every function of the expression language, and rough data.

Each ratio is to a loop of SciPy's `curve_fit` on clean rows, from a start near the truth.
"""

import re

import numpy as np
from scipy import special, stats

import jaxfit as jf
from benchmarks.harness import duration, ratio, row, same_fits, table, timings
from benchmarks.problems import BLURRED, PEAK, Problem, ours, with_scipy
from jaxfit.backend.compile import forget
from jaxfit.fitting.model.expression import FUNCTIONS

POINTS, FITS, LOOPED = 72, 20_000, 60
_NUMPY = {
    **{name: getattr(np, name, None) or getattr(special, name, None) for name in FUNCTIONS},
    **{"ln": np.log, "pi": np.pi, "voigt": special.voigt_profile},
    "emg": lambda x, sigma, tau: stats.exponnorm._pdf(x / sigma, tau / sigma) / sigma,
}
# The span of x and the true parameters of each library model, which gets an offset if it has room.
_WIDE, _POSITIVE = (-4, 6), (0.1, 10)
LIBRARY = {
    "polynomial": (_WIDE, 1, 0.5),
    "exponential": (_POSITIVE, 3, 0.6),
    "stretched_exponential": (_POSITIVE, 3, 2, 0.8),
    "power_law": (_POSITIVE, 2, 0.6),
    "sine": ((0, 2), 3, 1, 0.5),
    "damped_sine": ((0, 2), 3, 1, 0.5, 0.6),
    "gaussian": (_WIDE, 3, 1, 0.8),
    "lorentzian": (_WIDE, 3, 1, 0.8),
    "pseudo_voigt": (_WIDE, 3, 1, 1.6, 0.5),
    "voigt": (_WIDE, 8, 1, 0.6, 0.4),
    "pearson7": (_WIDE, 3, 1, 1.6, 1.5),
    "gaussian_2d": (_WIDE, 3, 1, 1.5, 1.2, 2),
    "skewed_gaussian": (_WIDE, 8, 1, 1.2, 2),
    "skewed_voigt": (_WIDE, 8, 1, 1, 0.4, 2),
    "exponential_gaussian": (_WIDE, 8, 0.5, 0.6, 1),
    "doniach": (_WIDE, 3, 1, 0.8, 0.15),
    "fano": (_WIDE, 0.6, 1, 1.6, 2),
    "step": (_WIDE, 3, 1, 1.2),
    "logistic": (_WIDE, 3, 1.5, 1),
    "gompertz": (_WIDE, 3, 1.2, 1),
    "weibull": (_POSITIVE, 3, 4, 2),
    "dose_response": (_POSITIVE, 0.5, 3, 3, 2),
    "hill": (_POSITIVE, 3, 2, 3),
    "michaelis_menten": (_POSITIVE, 3, 2),
}
# A curve of u = (x − m)/s for each function, in which all four parameters are well determined.
_OF_U = {
    "{}(u)": "arcsinh arctan erf erfc expit sinc tanh",
    "{}(u/2)": "cos sin",
    "{}(-u^2)": "exp exp2 expm1",
    "{}(1 + u^2)": "cbrt log log10 log2 sqrt",
    "{}(u^2)": "log1p",
    "{}(2 + u^2)": "arccosh",
    "1/{}(u)": "cosh",
    "{}(0.9/(1 + u^2))": "arccos arcsin arctanh sinh tan",
    "{}(0.2 + 1/(1 + u^2))": "gammaln",
    "1/(1 + {}(u))": "square",
    "1/(1 + {}(u)^3)": "abs",
    "1/(1 + u^3*{}(u))": "sign",
    "{}(u, 1.5)": "arctan2 hypot",
    "{}(1 + u^2, -0.7)": "power",
    "1/(1 + {}(u, 0)^2)": "maximum minimum",
    "1/(1 + u^2*{}(u, 0))": "heaviside",
    "1/(1 + {}(u < 0, 1, 2)*u^2)": "where",
    "{}(u, 1, 0.5)": "emg voigt",
    "{}(1/(1 + 1j*u))": "imag real",
}
SHAPES = {name: shape.format(name) for shape, names in _OF_U.items() for name in names.split()}


def problem_of(name, model, span, truth):
    """The model, with its own formula evaluated by NumPy for the peer."""
    source = repr(model).split("'")[1].replace("^", "**")
    names = ", ".join(model.parameters)
    if name == "gaussian_2d":
        source = f"(lambda x, y: {source})(*x)"
    function = eval(f"lambda x, {names}: {source}", _NUMPY)
    start = tuple(np.multiply(truth, np.resize([0.9, 1.1], len(truth))).tolist())
    return Problem(name, model, lambda xp: function, span, POINTS, truth, start, 0.03)


def library_problem(name):
    model, (span, *truth) = jf.models.LIBRARY[name](), LIBRARY[name]
    if len(truth) < 4 and name != "polynomial":
        model, truth = model + jf.models.constant(), [*truth, 0.5]
    return problem_of(name, model, span, truth)


def function_problem(name):
    model = jf.Model(re.sub(r"\bu\b", "((x - m)/s)", f"a*{SHAPES[name]} + c"))
    truth = {"a": 3, "m": 1, "s": 0.8, "c": 0.5}
    return problem_of(f"`{name}`", model, _WIDE, [truth[n] for n in model.parameters])


def data_of(problem, fits=FITS):
    if problem.name != "gaussian_2d":
        return problem.data(fits)
    rng, x = np.random.default_rng(0), tuple(np.indices((8, 9)).reshape(2, -1) - 3.0)
    truth = [value * rng.uniform(0.9, 1.1, (fits, 1)) for value in problem.truth]
    return x, rng.normal(problem.function(np)(x, *truth), problem.noise)


def with_noise_rows(y):
    y[LOOPED::10] = np.random.default_rng(1).normal(0.5, PEAK.noise, y[LOOPED::10].shape)
    return y


def with_outliers(y):
    return y + 10 * PEAK.noise * (np.random.default_rng(1).random(y.shape) < 0.05)


def calls(problem, change=None, fits=FITS, **options):
    """Our batch, of rows that are `change`d, and SciPy's loop over the first few clean ones."""
    (x, y), function = data_of(problem, fits), problem.function(np)
    clean, y = y[:LOOPED].copy(), change(y) if change else y
    options = {"p0": problem.start, **options}
    return (
        lambda: ours(jf.fit_batch, problem.model, x, y, **options),
        lambda: [with_scipy(function, x, one, problem.start) for one in clean],
    )


def batch(label, problem, change=None, tolerance=0.02, **options):
    forget()
    own, peer = timings(*calls(problem, change, **options))
    same_fits(own.value, peer.value, tolerance)
    each, peers = own.warm / FITS, peer.warm / LOOPED
    row(label, duration(each), duration(own.cold), duration(peers), ratio(peers, each))


def main():
    header = "jaxfit", "First call", "SciPy", "Ratio"
    table(f"`fit_batch` of {FITS:,} curves of {POINTS} points, time per fit", "Work", *header)
    peak = PEAK._replace(points=POINTS)
    batch("a peak", peak)
    batch("a tenth of the rows pure noise", peak, with_noise_rows)
    # The peer fits other data by another loss, so the answers agree only to a few errors.
    batch("Huber, 5% outliers", peak, with_outliers, tolerance=4, loss="huber")
    batch("no start", peak, p0=None)
    batch("a convolved decay", BLURRED._replace(points=POINTS))
    for name in LIBRARY:
        batch(name, library_problem(name))
    for name in sorted(SHAPES):
        batch(f"`{name}`", function_problem(name))
