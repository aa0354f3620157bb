"""`jaxfit fit --by` on a million rows in 10,000 groups, from a new process to a saved table."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import duration, require_same, row, table, timed, versus
from benchmarks.problems import with_scipy

ROWS, GROUPS, SCIPY_GROUPS = 1_000_000, 10_000, 1000


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def write(path):
    """Groups of unequal length, with their rows shuffled."""
    rng = np.random.default_rng(0)
    well, t = rng.integers(GROUPS, size=ROWS), rng.uniform(0, 6, ROWS)
    truth = rng.uniform([1, 0.5, 0], [5, 2, 1], (GROUPS, 3))
    signal = decay(t, *truth[well].T) + rng.normal(0, 0.03, ROWS)
    pd.DataFrame({"well": well, "t": t, "signal": signal}).round(6).to_csv(path, index=False)


def command(folder, *options):
    line = [sys.executable, "-m", "jaxfit", "fit", folder / "data.csv", "--y", "signal", *options]
    line += ["--model", "a*exp(-k*t) + c", "--by", "well", "--out", folder / "fits.csv"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / f"cache{len(options)}")}
    subprocess.run(line, env=environment, stdout=subprocess.DEVNULL, check=True)


def main():
    table(
        f"The command line on {ROWS:,} rows in {GROUPS:,} groups",
        *("start", "first run", "with the cache", "pandas and a SciPy loop, without imports"),
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder / "data.csv")
        read = timed(lambda: list(pd.read_csv(folder / "data.csv").groupby("well")), 1)
        some = [(g["t"].to_numpy(), g["signal"].to_numpy()) for _, g in read.value[:SCIPY_GROUPS]]
        loop = timed(lambda: np.array([with_scipy(decay, *g, [2, 1, 0.5]) for g in some]), 1)
        scipy = read.warm + loop.warm * GROUPS / SCIPY_GROUPS
        for label, options in ("searched for", ()), ("given", ("--start", "a=2,k=1,c=0.5")):
            ours = timed(lambda options=options: command(folder, *options), 1)
            found = pd.read_csv(folder / "fits.csv", index_col="well").loc[range(SCIPY_GROUPS)]
            require_same(found[["a", "k", "c"]], loop.value[:, 0], loop.value[:, 1])
            row(label, duration(ours.cold), duration(ours.warm), versus(scipy, ours.warm))
