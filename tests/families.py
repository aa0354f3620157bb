"""Seeded random curves in random units, each with SciPy's RSS from the true parameters."""

import numpy as np
from scipy.optimize import least_squares

import jaxfit as jf

PEAK = "a{0}*exp(-(x - m{0})^2/(2*s{0}^2))"
FAMILIES = {
    "peak": PEAK.format("") + " + c",
    "two peaks": " + ".join(map(PEAK.format, "12")) + " + c",
    "three peaks": " + ".join(map(PEAK.format, "123")) + " + c",
    "decay": "a*exp(-x/tau) + c",
    "two decays": "a*exp(-k*x) + b*exp(-q*x) + c",
    "damped sine": "a*exp(-x/tau)*sin(2*pi*f*x + phase) + c",
    "sigmoid": "a/(1 + exp(-k*(x - m))) + c",
}
_MOVABLE = "peak", "two peaks", "three peaks", "sigmoid"


def _truth(family, rng):
    def between(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    amplitude = rng.choice([-1, 1])
    if "peak" in family:
        count = FAMILIES[family].count("exp")
        centres = rng.permutation(np.arange(0.1, 0.91, 0.1))[:count] + rng.uniform(
            -0.02, 0.02, count
        )
        peaks = [(amplitude * rng.uniform(0.3, 1), m, between(0.01, 0.15 / count)) for m in centres]
        return [*np.ravel(peaks), 0]
    rate = between(2, 6)
    return {
        "decay": [amplitude, between(0.02, 1), 0],
        "two decays": [amplitude, rate, rng.uniform(-1, 2) + 2, rate * between(4, 12), 0],
        "damped sine": [1, between(0.15, 2), between(1.5, 80), rng.uniform(-3, 3), 0],
        "sigmoid": [amplitude, between(8, 150), rng.uniform(0.15, 0.85), 0],
    }[family]


def curve(family, seed, points=200):
    """x, y and the least RSS. Scales and offsets each range over twelve decades."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(family)])
    u = np.sort(rng.random(points)) if seed % 3 == 2 else np.linspace(0, 1, points)
    names, truth = jf.Model(FAMILIES[family]).parameters, _truth(family, rng)
    formula = compile(FAMILIES[family].replace("^", "**"), family, "eval")

    def model(values):
        return eval(formula, {**vars(np), "x": u, **dict(zip(names, values, strict=True))})

    v = model(truth) + rng.normal(0, 10 ** rng.uniform(-3, -1.3), points)
    with np.errstate(all="ignore"):
        rss = 2 * least_squares(lambda values: model(values) - v, truth, x_scale="jac").cost
    x_unit, y_unit, x_offset, y_offset = 10 ** rng.uniform(-6, 6, 4)
    x = x_unit * (u + x_offset * rng.choice([-1, 1]) * (family in _MOVABLE))
    return x, y_unit * (v + y_offset * rng.choice([-1, 1])), rss * y_unit**2


def is_found(family, seed):
    x, y, rss = curve(family, seed)
    try:
        return jf.fit(FAMILIES[family], x, y).rss <= rss * (1 + 1e-4)
    except jf.FitError:
        return False
