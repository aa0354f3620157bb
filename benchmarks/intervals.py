"""95% intervals of one fit, by bootstrap and by profile likelihood."""

from functools import partial

import lmfit
import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf
from benchmarks.harness import compare, require_same, within
from benchmarks.problems import DECAY, PEAK, RINGDOWN

COUNT = 2000


def scipy_bootstrap(function, x, y, estimates):
    """The same scheme as ours: residuals of either sign, scaled by √(n/χ²)."""
    rng, curve = np.random.default_rng(0), function(x, *estimates)
    scale = np.sqrt(x.size / rng.chisquare(x.size - len(estimates), (COUNT, 1)))
    drawn = curve + scale * rng.choice(np.r_[y - curve, curve - y], (COUNT, x.size))
    refits = [curve_fit(function, x, each, estimates)[0] for each in drawn]
    return np.percentile(refits, [2.5, 97.5], axis=0).T


def lmfit_profile(function, x, y, estimates):
    """A call that gives the profile intervals of a finished fit, at one level only."""
    start = lmfit.create_params(**estimates)
    minimiser = lmfit.Minimizer(lambda p: function(x, **p.valuesdict()) - y, start)
    fitted = minimiser.leastsq()

    def ends():
        found = lmfit.conf_interval(minimiser, fitted, sigmas=[0.95])
        return [(found[name][0][1], found[name][-1][1]) for name in estimates]

    return ends


def intervals(problem):
    (x, y), function = problem.data(), problem.function(np)
    result = jf.fit(problem.model, x, y, problem.start)
    stderr, estimates = np.array([*result.stderr.values()])[:, None], [*result.params.values()]

    def ours(method):
        return lambda: [*result.confidence_intervals(method=method, count=COUNT).values()]

    # Two runs' percentiles differ by 0.09 standard errors, root mean square.
    compare(
        f"Bootstrap intervals from {COUNT:,} refits: {problem}",
        ours("bootstrap"),
        {"SciPy": lambda: scipy_bootstrap(function, x, y, estimates)},
        lambda ours, theirs: require_same(ours, theirs, stderr, 0.35),
    )
    peer = {"lmfit": lmfit_profile(function, x, y, result.params)}
    compare(
        f"Profile intervals: {problem}", ours("profile"), peer, partial(require_same, scale=stderr)
    )


def curves(points):
    x, y = PEAK.data()
    result, grid = jf.fit(PEAK.model, x, y, PEAK.start), np.linspace(*PEAK.span, points)
    peer = lmfit.Model(PEAK.function(np)).fit(y, x=x, **result.params)
    compare(
        f"`predict` at {points:,} points",
        lambda: result.predict(grid),
        {"lmfit": lambda: peer.eval(x=grid)},
        within(1e-6),
    )
    compare(
        f"`band` at {points:,} points",
        lambda: result.band(grid),
        {"lmfit": lambda: peer.eval_uncertainty(x=grid, sigma=0.95)},
        lambda ours, theirs: require_same((ours[1] - ours[0]) / 2, theirs, theirs),
    )


def main():
    intervals(DECAY)
    intervals(RINGDOWN)
    curves(200)
    curves(100_000)
