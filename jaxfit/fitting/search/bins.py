"""A long record as a few thousand weighted means, which keep a feature too faint for a sample."""

import numpy as np

from jaxfit.fitting.data.dataset import Points

_EVEN_BINS, _REFINED = 768, 192
_STRETCHES, _PHASES = 128, 16


def adaptive_means(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Points:
    """Means over even bins of sorted x, divided wherever a finer scale shows the most.

    At each scale, that is where the means of two neighbouring windows differ most for their noise.
    """
    count = len(y)
    weight, total = (np.r_[0, np.cumsum(a)] for a in (weights, weights * (y - y.mean())))
    # Scales under a 64th of a bin could show only what is strong enough for the next ones too.
    width, steps = max(1, count // (64 * _EVEN_BINS)), []
    while width < count / _EVEN_BINS:
        masses, sums = np.diff(weight[::width]), np.diff(total[::width])
        contrast = np.diff(sums / masses) ** 2 / (1 / masses[1:] + 1 / masses[:-1])
        best = np.argpartition(contrast, -_REFINED)[-_REFINED:]
        steps.append(np.c_[contrast[best], (best + 1) * width, np.full(_REFINED, width)])
        width *= 2
    found = np.concatenate(steps)
    _, places, widths = found[np.argsort(-found[:, 0])[:_REFINED]].T
    fine = places[:, None] + widths[:, None] * np.array([-2, -1, -0.5, 0, 0.5, 1])
    edges = np.union1d(np.linspace(0, count, _EVEN_BINS, False).astype(int), fine.astype(int))
    edges = edges[(edges >= 0) & (edges < count)]
    mass, centre, mean = (np.add.reduceat(weights * a, edges) for a in (1, x - x[0], y))
    return Points([x[0] + centre / mass], mean / mass, np.sqrt(mass))


def folded_means(x: np.ndarray, y: np.ndarray, weights: np.ndarray, rate: float) -> Points:
    """Means over the points of like phase at this angular `rate`, in each stretch of sorted x."""
    cycles = (x - x[0]) * rate / (2 * np.pi)
    group = np.arange(len(x)) * _STRETCHES // len(x) * _PHASES + (cycles % 1 * _PHASES).astype(int)
    mass, whole, part, mean = (
        np.bincount(group, weights * a) for a in (1, cycles // 1, cycles % 1, y)
    )
    mass, whole, part, mean = (a[mass > 0] for a in (mass, whole, part, mean))
    # Each mean stands at its phase in some cycle of its stretch. Even spacing would have aliases.
    reach = cycles[-1] / _STRETCHES / 2
    whole = np.round(whole / mass) + np.trunc(
        np.random.default_rng(0).uniform(-reach, reach, mass.size)
    )
    places = x[0] + (whole + part / mass) * 2 * np.pi / rate
    return Points([places], mean / mass, np.sqrt(mass))
