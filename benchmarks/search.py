"""Fits with no start: how often they are right, and what they cost."""

import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus
from tests import families

CURVES = 40


def main():
    table(
        "One curve of 200 points with no start, in random units",
        "Model",
        "Found",
        "First call",
        "Later calls",
    )
    for family, model in families.FAMILIES.items():
        x, y, _ = families.curve(family, 1000)
        timing = timed(lambda model=model, x=x, y=y: jf.fit(model, x, y))
        found = sum(families.is_found(family, 1000 + seed) for seed in range(CURVES))
        row(family, f"{found} of {CURVES}", duration(timing.cold), duration(timing.warm))

    table(
        "20,000 peaks anywhere in 64 points, per fit",
        "x",
        "No start",
        "From the truth",
        "SciPy from the truth",
    )
    rng, model = np.random.default_rng(0), families.FAMILIES["peak"]
    truth = rng.uniform([0.5, 5, 1.5, -1], [2, 95, 10, 1], (20_000, 4))

    def peak(x, a, m, s, c):
        return a * np.exp(-((x - m) ** 2) / (2 * s**2)) + c

    grid = np.linspace(0, 100, 64)
    for label, x in ("shared", grid), ("per fit", grid + rng.uniform(-1, 1, (20_000, 1))):
        y = peak(x, *truth.T[..., None]) + rng.normal(0, 0.05, (20_000, 64))
        blind = timed(lambda x=x, y=y: jf.fit_batch(model, x, y), 3)
        told = timed(lambda x=x, y=y: jf.fit_batch(model, x, y, truth.T), 3)
        rows = list(zip(np.broadcast_to(x, y.shape), y, truth[:300], strict=False))
        peer = timed(lambda rows=rows: [curve_fit(peak, *each)[0] for each in rows], 1)
        require_same(blind.value.params["m"], told.value.params["m"], told.value.stderr["m"])
        ours = blind.warm / len(y)
        row(label, duration(ours), duration(told.warm / len(y)), versus(peer.warm / 300, ours))
