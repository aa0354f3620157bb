"""One fit at a time, with standard errors, each on new data."""

from functools import partial

import jax.numpy as jnp
import lmfit
import numpy as np
from scipy import optimize

import jaxfit as jf
from benchmarks.harness import compare, require_same, same_fits
from benchmarks.problems import BLURRED, DECAY, DOUBLET, PEAK, SMALL, ours, peaks, with_scipy

FITS = 20


def looped(work, sets, fit, peers, check=same_fits):
    def loop(fit):
        return lambda: [fit(*each) for each in sets]

    compare(work, loop(fit), {name: loop(peer) for name, peer in peers.items()}, check, len(sets))


def sets_of(problem, fits=FITS):
    x, rows = problem.data(fits)
    return [(x, y) for y in rows]


def jaxfit(problem, model=None, **options):
    return partial(ours, jf.fit, model or problem.model, p0=problem.start, **options)


def scipy(problem, **options):
    return {"SciPy": partial(with_scipy, problem.function(np), p0=problem.start, **options)}


def with_lmfit(problem):
    model = lmfit.Model(problem.function(np))
    start = model.make_params(**dict(zip(model.param_names, problem.start, strict=True)))

    def fit(x, y):
        found = model.fit(y, start, x=x).params.values()
        return [p.value for p in found], [p.stderr for p in found]

    return {"lmfit": fit}


def forms():
    def fresh(x, y):
        return jaxfit(DECAY, lambda x, a, k, c: a * np.exp(-k * x) + c)(x, y)

    class Instrument:
        def model(self, x, a, k, c):  # nothing proves a method unchanged, so each call traces it
            return a * jnp.exp(-k * x) + c

    peers = scipy(DECAY) | with_lmfit(DECAY)
    looped(f"`fit`: {DECAY}, a fresh NumPy lambda", sets_of(DECAY), fresh, peers)
    opaque = jaxfit(DECAY, Instrument().model)
    looped(f"`fit`: {DECAY}, a method, traced on every call", sets_of(DECAY), opaque, peers)
    for problem in DECAY, DOUBLET:
        adapter = scipy(problem, fit=jf.curve_fit)["SciPy"]
        looped(f"`curve_fit`: {problem}", sets_of(problem), adapter, scipy(problem))


def options():
    sets, rng, plain = sets_of(PEAK), np.random.default_rng(1), scipy(PEAK)["SciPy"]
    bounded = jaxfit(PEAK, bounds={"a": (0, None), "s": (0, None)})
    box = [0, -np.inf, 0, -np.inf], np.inf
    looped(f"`fit`: {PEAK}, bounds", sets, bounded, scipy(PEAK, bounds=box))
    masked = [(x, np.ma.array(y, mask=rng.random(y.size) < 0.1)) for x, y in sets]
    peer = {"SciPy": lambda x, y: plain(x[~y.mask], y.compressed())}
    looped(f"`fit`: {PEAK}, 10% masked", masked, jaxfit(PEAK), peer)
    lengths = [PEAK.data(points=n) for n in rng.integers(20, 1000, 50).tolist()]
    looped("`fit`: peak, 50 lengths from 20 to 1,000", lengths, jaxfit(PEAK), scipy(PEAK))


def losses():
    def check(found, theirs):
        found = np.array(found)
        require_same(found[:, 0], theirs, found[:, 1])

    function, sets = PEAK.function(np), sets_of(PEAK)
    scales = {}  # SciPy cannot find a scale, so it is told ours
    for x, y in sets:
        misfit = y - jf.fit(PEAK.model, x, y, PEAK.start, loss="huber").predict(x)
        scales[y[0]] = 1.345 * np.median(abs(misfit)) / 0.67449

    def huber(x, y):
        robust = {"method": "trf", "loss": "huber", "f_scale": scales[y[0]]}
        return optimize.curve_fit(function, x, y, PEAK.start, **robust)[0]

    looped(f"`fit`: {PEAK}, Huber", sets, jaxfit(PEAK, loss="huber"), {"SciPy": huber}, check)
    counted, rng = PEAK._replace(start=(50, 0.8, 1, 6)), np.random.default_rng(1)
    counts = [(x, rng.poisson(20 * function(x, *PEAK.truth))) for x, _ in sets]

    def poisson(x, y):
        def deviance(p):
            return np.sum((rate := function(x, *p)) - y * np.log(rate / np.maximum(y, 1)) - y)

        return optimize.minimize(deviance, counted.start).x

    fit = jaxfit(counted, loss="poisson")
    looped(f"`fit`: {PEAK}, Poisson", counts, fit, {"SciPy": poisson}, check)


def main():
    for problem in SMALL:
        peers = scipy(problem) | with_lmfit(problem)
        looped(f"`fit`: {problem}", sets_of(problem), jaxfit(problem), peers)
    forms()
    options()
    losses()
    middles = PEAK._replace(points=10_000), peaks(4, 200), peaks(10, 1000), peaks(67, 2000), BLURRED
    for problem in middles:
        looped(f"`fit`: {problem}", sets_of(problem, 1), jaxfit(problem), scipy(problem))
