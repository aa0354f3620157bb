"""One fit of each kind that laboratories have, and a batch of 1,000, with standard errors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import lmfit
import numpy as np
import odrpack
import statsmodels.api as sm
from iminuit import Minuit, cost
from scipy import optimize, special

import jaxfit as jf
from benchmarks.harness import compare, same_fits

FITS, PEERS_FITS = 1000, 10
X, W = np.linspace(0.1, 5, 64), np.logspace(0, 5, 64)
DECAY, START = "a*exp(-k*x) + c", {"a": 2.5, "k": 0.9, "c": 0.3}
MEAN = 3 * np.exp(-0.7 * X) + 0.5
MATRIX = 0.05**2 * 0.5 ** abs(np.subtract.outer(np.arange(64), np.arange(64)))
DESIGN = sm.add_constant(X)


class Job(NamedTuple):
    name: str
    draw: Callable  # the data of so many fits, from a generator
    ours: Callable  # given `fit` or `fit_batch`, and the data
    peer_name: str
    peer: Callable  # estimates and errors, for the data of one fit
    tolerance: float = 0.02  # in standard errors


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def impedance(x, r0, r, tau):
    return r0 + r / (1 + 1j * x * tau)


def doublet(x, a, centre, b, other, width):
    return a / (1 + ((x - centre) / width) ** 2) + b / (1 + ((x - other) / width) ** 2)


def density(x, f, mu, s, tau):
    peak = np.exp(-(((x - mu) / s) ** 2) / 2) / (s * np.sqrt(2 * np.pi))
    return f * peak + (1 - f) * np.exp(-x / tau) / (tau * (1 - np.exp(-10 / tau)))


def with_lmfit(function, x, y, start, **hints):
    model = lmfit_model(function)
    params = model.make_params(**start)
    for name, formula in hints.items():
        params[name].set(expr=formula)
    found = model.fit(y, params, x=x).params.values()
    return [p.value for p in found], [p.stderr for p in found]


def with_minuit(function, start):
    peer = Minuit(function, **start)
    peer.tol = 0.01
    peer.migrad().hesse()
    return peer.values, peer.errors


def with_odrpack(data):
    options = {"weight_x": 0.03**-2, "weight_y": 0.05**-2}
    found = odrpack.odr_fit(lambda x, p: decay(x, *p), *data, [*START.values()], **options)
    return found.beta, np.sqrt(found.cov_beta.diagonal())


def with_statsmodels(found):
    return found.params, found.bse


def with_scipy(data):
    """Two decays with one rate. The noise levels are estimated in turn with the parameters."""

    def residuals(p):
        return (np.array([decay(X, *p[:3]), decay(X, p[3], p[1], p[4])]) - data).ravel() / levels

    p, levels = np.array([2.5, 0.9, 0.3, 250, 30]), np.repeat([1.0, 1.0], 64)
    for _ in range(20):
        p, covariance, *_ = optimize.leastsq(residuals, p, full_output=True)
        change = np.sqrt(np.sum(residuals(p).reshape(2, -1) ** 2, 1) / 61.5)
        if abs(change - 1).max() < 1e-3:
            break
        levels = levels * change.repeat(64)
    return p, np.sqrt(covariance.diagonal())


def joint(fit, data):
    sets = [jf.Dataset(DECAY, X, data[..., i, :]) for i in range(2)]
    return jf.fit_joint(sets, {**START, "a_1": 250, "c_1": 30}, separate=["a", "c"])


def events(rng, count):
    slope = -4 * np.log1p(rng.random((count, 1000)) * np.expm1(-2.5))
    return np.where(rng.random((count, 1000)) < 0.3, rng.normal(5, 0.3, (count, 1000)), slope)


def normal(mean, sd):
    return lambda rng, count: rng.normal(mean, sd, (count, *np.shape(mean)))


def correlated(mean):
    return lambda rng, count: rng.multivariate_normal(mean, MATRIX, count)


lmfit_model = functools.cache(lmfit.Model)
PEAKS = {"a": 2.5, "centre": 1.9, "b": 1.25, "other": 3.1, "width": 0.4}
TIES = {"b": "a/2", "other": "centre + 1.2"}
CIRCUIT = {"r0": 5, "r": 150, "tau": 0.005}
MIXTURE = {"f": 0.25, "mu": 5.1, "s": 0.4, "tau": 3}
JOBS = [
    Job(
        "A tied doublet",
        normal(doublet(X, 3, 2, 1.5, 3.2, 0.3), 0.05),
        lambda fit, y: fit(doublet, X, y, PEAKS, tied=TIES),
        "lmfit",
        lambda y: with_lmfit(doublet, X, y, PEAKS, **TIES),
    ),
    Job(
        "A prior",
        normal(MEAN, 0.05),
        lambda fit, y: fit(DECAY, X, y, START, sigma=0.05, priors={"k": (0.7, 0.02)}),
        "iminuit",
        lambda y: with_minuit(
            cost.LeastSquares(X, y, 0.05, decay) + cost.NormalConstraint("k", 0.7, 0.02), START
        ),
    ),
    Job("A joint fit", normal([MEAN, 100 * MEAN], [[0.05], [9]]), joint, "SciPy", with_scipy),
    Job(
        "An impedance",
        lambda rng, n: impedance(W, 10, 200, 3e-3) + rng.normal(size=(n, 128)).view(complex),
        lambda fit, y: fit(impedance, W, y, CIRCUIT),
        "lmfit",
        lambda y: with_lmfit(impedance, W, y, CIRCUIT),
    ),
    Job(
        "Errors in x",
        normal([X, MEAN], [[0.03], [0.05]]),
        lambda fit, d: fit(DECAY, d[..., 0, :], d[..., 1, :], START, sigma=0.05, sigma_x=0.03),
        "odrpack",
        with_odrpack,
    ),
    Job(
        "Proportional noise",
        normal(np.exp(1 + X / 2), 0.05 * np.exp(1 + X / 2)),
        lambda fit, y: fit("exp(a + b*x)", X, y, [0.8, 0.6], noise=jf.noise.Proportional()),
        "statsmodels",
        lambda y: with_statsmodels(
            sm.GLM(y, DESIGN, sm.families.Gamma(sm.families.links.Log())).fit()
        ),
    ),
    Job(
        "A covariance matrix",
        correlated(MEAN),
        lambda fit, y: fit(DECAY, X, y, START, noise=jf.noise.Covariance(MATRIX)),
        "SciPy",
        lambda y: (
            (found := optimize.curve_fit(decay, X, y, [*START.values()], MATRIX, True))[0],
            np.sqrt(found[1].diagonal()),
        ),
    ),
    # The peer does not correct ρ for its bias, and drops the first point.
    Job(
        "Drift",
        correlated(1 + X),
        lambda fit, y: fit("a + b*x", X, y, [0, 0], noise=jf.noise.AR1()),
        "statsmodels",
        lambda y: with_statsmodels(sm.GLSAR(y, DESIGN).iterative_fit(10)),
        tolerance=1,
    ),
    Job(
        "Quantal responses",
        lambda rng, count: rng.binomial(20, special.expit(X - 2), (count, 64)),
        lambda fit, y: fit("expit(a + b*x)", X, y, [0, 0], noise=jf.noise.Binomial(20)),
        "statsmodels",
        lambda y: with_statsmodels(sm.GLM(np.c_[y, 20 - y], DESIGN, sm.families.Binomial()).fit()),
    ),
    Job(
        "A density of 1,000 events",
        events,
        lambda _, x: jf.fit_density(density, x, MIXTURE, range=(0, 10)),
        "iminuit",
        lambda x: with_minuit(cost.UnbinnedNLL(x, density), MIXTURE),
    ),
]


def numbers(result):
    return np.moveaxis([[*result.params.values()], [*result.stderr.values()]], (0, 1), (-2, -1))


def run(job):
    data = job.draw(np.random.default_rng(0), FITS)

    def check(ours, theirs):
        same_fits(ours, theirs, job.tolerance)

    one = {job.peer_name: lambda: job.peer(data[0])}
    compare(job.name, lambda: numbers(job.ours(jf.fit, data[0])), one, check)
    loop = {job.peer_name: (lambda: [job.peer(row) for row in data[:PEERS_FITS]], PEERS_FITS)}
    name = f"{job.name}, {FITS:,} fits"
    compare(name, lambda: numbers(job.ours(jf.fit_batch, data)), loop, check, FITS)


def main():
    for job in JOBS:
        run(job)
