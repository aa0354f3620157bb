"""The models and seeded data that every benchmark fits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf


class Problem(NamedTuple):
    name: str
    model: str | Callable
    function: Callable  # given numpy or jax.numpy, the model written with it
    span: tuple[float, float]
    points: int
    truth: tuple[float, ...]
    start: tuple[float, ...]
    noise: float
    spread: float = 0.1  # of each true parameter, between the fits of a batch

    def __str__(self):
        return f"{self.name}, {self.points:,} × {len(self.start)}"

    def data(self, fits=None, points=None, seed=0):
        """x and y."""
        rng = np.random.default_rng(seed)
        x = np.linspace(*self.span, points or self.points)
        truth = self.truth
        if fits and self.spread:
            truth = [value * (1 + self.spread * rng.uniform(-1, 1, (fits, 1))) for value in truth]
        y = self.function(np)(x, *truth)
        return x, y + self.noise * rng.standard_normal((fits, x.size) if fits else x.size)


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


def peaks(count, points):
    """A row of Gaussian peaks, with three parameters each."""

    def function(xp):
        def model(x, *p):
            each = zip(p[::3], p[1::3], p[2::3], strict=True)
            return sum(a * xp.exp(-((x - m) ** 2) / (2 * s**2)) for a, m, s in each)

        return model

    rng = np.random.default_rng(0)
    truth = np.c_[rng.uniform(1, 3, count), np.arange(count) + 0.5, rng.uniform(0.15, 0.25, count)]
    start = truth * [1.1, 1, 1.15] + [0, 0.04, 0]
    flat = (tuple(a.ravel().tolist()) for a in (truth, start))
    return Problem("peaks", function(np), function, (0, count), points, *flat, 0.05, spread=0)


_RESPONSE = np.exp(-(np.arange(-15, 16) ** 2) / 18)


def _blurred(xp):
    return lambda x, a, k, c: xp.convolve(a * xp.exp(-k * x), _RESPONSE, "same") + c


BLURRED = Problem(
    "convolved decay", _blurred(np), _blurred, (0, 5), 256, (2, 1, 0.3), (1, 2, 0.1), 0.05, spread=0
)


def ours(fit, *arguments, **options):
    """Estimates and standard errors through the public call: shape (2, p), or (fits, 2, p)."""
    result = fit(*arguments, **options)
    found = [*result.params.values()], [*result.stderr.values()]
    return found if fit is jf.fit else Transposed(found)


@dataclass
class Transposed:
    """Rearranged only when it is checked, which is not timed."""

    found: tuple

    def __array__(self, dtype=None, copy=None):
        return np.transpose(self.found, (2, 0, 1))


def with_scipy(*arguments, fit=curve_fit, **options):
    estimates, covariance = fit(*arguments, **options)
    return estimates, np.sqrt(np.diag(covariance))
