"""New processes, from their start to a result: a script, and the command line."""

import importlib.util
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import compare, new_process, require_same, within

DATA = """
import numpy as np
x = np.linspace(0, 6, 30)
y = 2.5*np.exp(-0.9*x) + 0.5 + np.random.default_rng(0).normal(0, 0.03, 30)
"""
PROGRAMS = {
    "jaxfit": "import jaxfit; print(jaxfit.fit('a*exp(-k*x) + c', x, y, [2, 1, 0.3]).params['k'])",
    "SciPy": "from scipy.optimize import curve_fit\n"
    "print(curve_fit(lambda x, a, k, c: a*np.exp(-k*x) + c, x, y, [2, 1, 0.3])[0][1])",
    "lmfit": "import lmfit; model = lmfit.Model(lambda x, a, k, c: a*np.exp(-k*x) + c)\n"
    "print(model.fit(y, x=x, a=2, k=1, c=0.3).params['k'].value)",
    "NLSQ": "import nlsq, jax.numpy as jnp\n"
    "p, _ = nlsq.curve_fit(lambda x, a, k, c: a*jnp.exp(-k*x) + c, x, y, p0=[2, 1, 0.3])\n"
    "print(p[1])",
}
LOOP = """
import numpy as np, pandas as pd
from scipy.optimize import curve_fit
rows = []
for well, group in pd.read_csv("data.csv").groupby("well"):
    t, y = group["t"].to_numpy(), group["signal"].to_numpy()
    p, covariance = curve_fit(lambda t, a, k, c: a*np.exp(-k*t) + c, t, y, [2, 1, 0.5])
    rows.append([well, p[1], covariance[1, 1] ** 0.5])
pd.DataFrame(rows, columns=["well", "k", "k_stderr"]).to_csv("fits.csv", index=False)
"""


def scripts():
    def run(name):
        return float(new_process("-c", DATA + PROGRAMS[name]).split()[-1])

    calls = {
        n: partial(run, n) for n in PROGRAMS if n != "NLSQ" or importlib.util.find_spec("nlsq")
    }
    compare("A new process, to its first fit", calls.pop("jaxfit"), calls, within(1e-4))


def write(path, rows, groups):
    """Groups of unequal length, with their rows shuffled."""
    rng = np.random.default_rng(0)
    well, t = rng.integers(groups, size=rows), rng.uniform(0, 6, rows)
    a, k, c = rng.uniform([1, 0.5, 0], [5, 2, 1], (groups, 3))[well].T
    signal = a * np.exp(-k * t) + c + rng.normal(0, 0.03, rows)
    pd.DataFrame({"well": well, "t": t, "signal": signal}).round(6).to_csv(path, index=False)


def command(rows, groups, label, *options):
    """The first call fills the command's cache of compiled code."""
    line = "-m jaxfit fit data.csv --y signal --model a*exp(-k*t)+c --by well --out fits.csv"
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments):
            new_process(*arguments, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": folder})
            return pd.read_csv(Path(folder, "fits.csv"), index_col="well").sort_index()

        write(Path(folder, "data.csv"), rows, groups)
        compare(
            f"`jaxfit fit --by`: {rows:,} rows in {groups:,} groups, {label}",
            lambda: run(*line.split(), *options),
            {"pandas and SciPy": lambda: run("-c", LOOP)},
            lambda ours, theirs: require_same(ours["k"], theirs["k"], theirs["k_stderr"]),
        )


def main():
    scripts()
    command(1_000_000, 10_000, "no start")
    for rows, groups in (1000, 10), (1_000_000, 10_000), (1_000_000, 30_000):
        command(rows, groups, "a start", "--start", "a=2,k=1,c=0.5")
