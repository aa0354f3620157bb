"""What a Poisson or robust loss costs a batch, beside ℓ2 on the same data."""

import numpy as np

import jaxfit as jf
from benchmarks.harness import duration, row, table, timed
from benchmarks.problems import SMALL

FITS = 20_000
COUNTS = 40  # per unit of the signal


def cost(problem):
    x, y = problem.data(FITS)
    rng = np.random.default_rng(1)
    counts = rng.poisson(COUNTS * (problem._replace(noise=0).data(FITS)[1] + 2)).astype(float)
    spoiled = y + 10 * problem.noise * (rng.random(y.shape) < 0.05)
    cells = []
    for loss, model, data in [
        ("poisson", f"{COUNTS}*({problem.model} + 2)", counts),
        ("huber", problem.model, spoiled),
    ]:

        def seconds(loss, model=model, data=data):
            return timed(lambda: jf.fit_batch(model, x, data, problem.start, loss=loss).stderr).warm

        ours = seconds(loss)
        cells.append(f"{duration(ours / FITS)} ({ours / seconds('l2'):.2g}× ℓ2)")
    row(problem.name, *cells)


def main():
    table(f"`fit_batch` of {FITS:,} curves, time per fit", "model", "Poisson", "Huber, 5% outliers")
    for problem in SMALL:
        cost(problem)
