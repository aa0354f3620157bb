"""95% intervals of one fit, by bootstrap and by profile likelihood."""

import lmfit
import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus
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


def compare(problem):
    (x, y), function = problem.data(), problem.function(np)
    result = jf.fit(problem.expression, x, y, problem.start)
    stderr = np.array(list(result.stderr.values()))[:, None]

    def ours(method):
        return list(result.confidence_intervals(method=method, count=COUNT).values())

    drawn, profiled = timed(lambda: ours("bootstrap"), 15), timed(lambda: ours("profile"), 15)
    scipy = timed(lambda: scipy_bootstrap(function, x, y, list(result.params.values())), 2)
    peer = timed(lmfit_profile(function, x, y, result.params), 3)
    # Two runs' percentiles differ by 0.09 standard errors, root mean square.
    require_same(drawn.value, scipy.value, stderr, tolerance=0.35)
    require_same(profiled.value, peer.value, stderr)
    row(
        f"{problem.name}, {x.size} × {len(problem.start)}",
        *(duration(drawn.warm), versus(scipy.warm, drawn.warm)),
        *(duration(profiled.warm), versus(peer.warm, profiled.warm)),
        f"{duration(drawn.cold)}, {duration(profiled.cold)}",
    )


def main():
    table(
        "95% intervals for every parameter of one fit",
        *("points × parameters", f"bootstrap, {COUNT:,} fits", "SciPy loop"),
        *("profile", "lmfit", "cold: bootstrap, profile"),
    )
    for problem in DECAY, PEAK, RINGDOWN:
        compare(problem)
