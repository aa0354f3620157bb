"""The models and seeded data that every benchmark fits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit


class Problem(NamedTuple):
    name: str
    expression: str
    function: Callable  # given numpy or jax.numpy, the model written with it
    span: tuple[float, float]
    points: int
    truth: tuple[float, ...]
    start: tuple[float, ...]
    noise: float

    def data(self, fits=None, points=None, seed=0):
        """x and y. In a batch each true parameter varies by 10% between fits."""
        rng = np.random.default_rng(seed)
        x = np.linspace(*self.span, points or self.points)
        truth = self.truth
        if fits:
            truth = [value * rng.uniform(0.9, 1.1, (fits, 1)) for value in truth]
        y = self.function(np)(x, *truth)
        return x, y + self.noise * rng.standard_normal(y.shape)


DECAY = Problem(
    "decay",
    "a*exp(-k*x) + c",
    lambda xp: lambda x, a, k, c: a * xp.exp(-k * x) + c,
    (0, 6), 30, (2.5, 0.9, 0.5), (2.0, 1.2, 0.3), 0.03,
)  # fmt: skip
PEAK = Problem(
    "peak",
    "a*exp(-(x - m)^2/(2*s^2)) + c",
    lambda xp: lambda x, a, m, s, c: a * xp.exp(-((x - m) ** 2) / (2 * s**2)) + c,
    (-4, 6), 64, (3.0, 1.0, 0.8, 0.5), (2.5, 0.8, 1.0, 0.3), 0.05,
)  # fmt: skip
RINGDOWN = Problem(
    "ringdown",
    "a*exp(-k*x)*sin(w*x + phi) + c",
    lambda xp: lambda x, a, k, w, phi, c: a * xp.exp(-k * x) * xp.sin(w * x + phi) + c,
    (0, 5), 80, (2.0, 0.5, 3.0, 0.6, 0.3), (1.6, 0.4, 3.0, 0.4, 0.2), 0.05,
)  # fmt: skip
DOUBLET = Problem(
    "doublet",
    "a/(1 + ((x - m)/s)^2) + b/(1 + ((x - n)/t)^2)",
    lambda xp: (
        lambda x, a, m, s, b, n, t: a / (1 + ((x - m) / s) ** 2) + b / (1 + ((x - n) / t) ** 2)
    ),
    (-5, 5), 100, (3.0, -1.5, 0.6, 2.0, 1.5, 0.9), (2.5, -1.3, 0.8, 2.4, 1.7, 0.7), 0.04,
)  # fmt: skip
SPECTRUM = Problem(
    "two peaks",
    "a*exp(-(x - m)^2/(2*s^2)) + b*exp(-(x - n)^2/(2*t^2)) + c",
    lambda xp: (
        lambda x, a, m, s, b, n, t, c: (
            a * xp.exp(-((x - m) ** 2) / (2 * s**2)) + b * xp.exp(-((x - n) ** 2) / (2 * t**2)) + c
        )
    ),
    (-5, 5), 200, (3.0, -1.0, 0.6, 2.0, 1.5, 0.9, 0.4), (2.5, -0.8, 0.8, 2.4, 1.7, 0.7, 0.2), 0.05,
)  # fmt: skip
SMALL = [DECAY, PEAK, RINGDOWN, DOUBLET]
LARGE = [*SMALL, SPECTRUM]


def ours(fit, model, x, y, start):
    """Estimates and standard errors through the public call."""
    result = fit(model, x, y, start)
    return list(result.params.values()), list(result.stderr.values())


def with_scipy(function, x, y, start):
    estimates, covariance = curve_fit(function, x, y, start)
    return estimates, np.sqrt(np.diag(covariance))
