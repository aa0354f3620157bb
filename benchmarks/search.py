"""Fits with no start. The only peer that needs none is SciPy's global search, given a box."""

import numpy as np
from scipy import optimize

import jaxfit as jf
from benchmarks.harness import compare, require_same
from benchmarks.problems import DECAY, PEAK, RINGDOWN, SPECTRUM

FITS = 20_000


def blind(problem):
    (x, y), function = problem.data(points=200), problem.function(np)
    box = [sorted((0.2 * value, 3 * value)) for value in problem.truth]

    def evolved():
        def rss(p):
            return np.sum((function(x, *p[..., None]) - y) ** 2, -1)

        options = {"seed": 0, "vectorized": True, "updating": "deferred", "polish": False}
        start = optimize.differential_evolution(rss, box, **options).x
        return rss(optimize.curve_fit(function, x, y, start)[0])

    compare(
        f"`fit` with no start: {problem._replace(points=200)}",
        lambda: jf.fit(problem.model, x, y).rss,
        {"SciPy, in a box": evolved},
        lambda ours, theirs: require_same(ours, min(ours, theirs), ours, 1e-6),
    )


def peaks_anywhere(label, jitter, looped=100):
    rng, function = np.random.default_rng(0), PEAK.function(np)
    truth = rng.uniform([0.5, 5, 1.5, -1], [2, 95, 10, 1], (FITS, 4))
    x = np.linspace(0, 100, 64) + (rng.uniform(-1, 1, (FITS, 1)) if jitter else 0)
    y = function(x, *truth.T[..., None]) + rng.normal(0, 0.05, (FITS, 64))
    rows = list(zip(np.broadcast_to(x, y.shape), y, truth[:looped], strict=False))
    told = jf.fit_batch(PEAK.model, x, y, truth.T)

    def check(ours, theirs):
        require_same(ours, told.params["m"], told.stderr["m"])
        require_same(ours[:looped], theirs, told.stderr["m"][:looped])

    def loop():
        return [optimize.curve_fit(function, *each)[0][1] for each in rows]

    compare(
        f"`fit_batch` of {FITS:,} with no start: {PEAK}, {label}",
        lambda: jf.fit_batch(PEAK.model, x, y).params["m"],
        {"SciPy, from the truth": (loop, looped)},
        check,
        FITS,
    )


def main():
    for problem in DECAY, PEAK, RINGDOWN, SPECTRUM:
        blind(problem)
    peaks_anywhere("one x", False)
    peaks_anywhere("an x for each", True)
