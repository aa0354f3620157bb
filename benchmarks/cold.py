"""What a user waits for in a new process with no cache, and the README's picture of it."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import duration, new_process, ratio, require_same, row, table
from benchmarks.problems import PEAK

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "total_time.png"
COUNTS = 10 ** np.arange(7)
LOOPED = 3000  # fits; a longer loop is extended at the rate of its last tenth
ROUNDS = 3  # of each short process, which keeps its best

# `work` yields the centre of each fit as it is done. Making the data is not timed.
PROGRAM = """
import json, time
began = time.perf_counter()
import numpy as np
{base}
based = time.perf_counter()
{imports}
imported = time.perf_counter()
x, start = np.linspace(-4, 6, 64), [2.5, 0.8, 1.0, 0.3]
peak = lambda x, a, m, s, c: a * np.exp(-(x - m)**2 / (2 * s**2)) + c
others = [
    peak,
    lambda x, a, m, s, c: a / (1 + ((x - m) / s)**2) + c,
    lambda x, a, m, s, c: a / np.cosh((x - m) / s) + c,
    lambda x, a, m, s, c: a / (1 + ((x - m) / s)**2)**2 + c,
]
rows = np.random.default_rng(0).normal(peak(x, 3, 1, 0.8, 0.5), 0.05, ({count}, 64))
own = [rows + model(x, 3, 1, 0.8, 0.5) - peak(x, 3, 1, 0.8, 0.5) for model in others[:{models}]]
ready, times, answers = time.perf_counter(), [], []
for answer in {work}:
    times.append(time.perf_counter() - ready)
    answers.append(float(answer))
print(json.dumps([based - began, imported - based, times, answers]))
"""
IMPORTS = {
    "jaxfit": "import jaxfit as jf",
    "SciPy": "from scipy.optimize import curve_fit",
    "lmfit": "import lmfit; from lmfit.models import ConstantModel, GaussianModel",
}
FITS = {
    "jaxfit": "jf.fit(model, x, y, start).params['m']",
    "SciPy": "curve_fit(model, x, y, start)[0][1]",
    "lmfit": "lmfit.Model(model).fit(y, x=x, **dict(zip('amsc', start))).params['m'].value",
}
UNSTARTED = {
    "jaxfit": "jf.fit(model, x, y).params['m']",
    "lmfit": "(GaussianModel() + ConstantModel()).fit(y, x=x, params="
    "GaussianModel().guess(y, x) + ConstantModel().guess(y, x)).params['center'].value",
}
BATCH = "(jf.fit_batch(peak, x, rows, start).params['m'][0] for _ in [0])"


class Run(NamedTuple):
    base: float  # the time to import NumPy, and for jaxfit JAX too
    imports: float  # of the library itself
    times: np.ndarray  # from the first call to each answer
    answers: np.ndarray

    def after(self, counts):
        """The time of so many fits in a loop."""
        done, tenth = len(self.times), len(self.times) // 10
        rate = (self.times[-1] - self.times[-1 - tenth]) / tenth
        return self.times[np.minimum(counts, done) - 1] + rate * np.maximum(counts - done, 0)


def run(library, work, count=1, rounds=ROUNDS, models=0):
    base = "import jax" * (library == "jaxfit")
    program = PROGRAM.format(
        base=base, imports=IMPORTS[library], count=count, work=work, models=models
    )
    runs = [Run(*map(np.array, json.loads(new_process("-c", program)))) for _ in range(rounds)]
    return min(runs, key=lambda each: each.imports + each.times[-1])


def side_by_side(fits, models=1, count=1, rounds=ROUNDS, suited=True):
    """Each library's loop over some models and rows, checked to give the same centres.

    Unless the data are `suited` to each model, they are Gaussian peaks, which the others misfit.
    """
    loop = f"for model, data in zip(others, own) for y in {'data' if suited else 'rows'}"
    runs = {name: run(name, f"({fit} {loop})", count, rounds, models) for name, fit in fits.items()}
    for peer in runs.values():
        require_same(runs["jaxfit"].answers, peer.answers, PEAK.noise, 0.002)
    return runs


def compared(work, seconds):
    ours = seconds.pop("jaxfit")
    peers = (f"{name} {duration(peer)} ({ratio(peer, ours)})" for name, peer in seconds.items())
    row(work, duration(float(ours)), "; ".join(peers))


def lag(work, counts, ours, name, peer):
    behind = counts[:-1][(ours > peer)[:-1]]
    lead = "from the start" if not behind.size else f"from {counts[counts > behind.max()][0]:,}"
    verdict = f"jaxfit stays ahead {lead}" if ours[-1] <= peer[-1] else "jaxfit ends behind"
    row(work, duration(max(0.0, (ours - peer).max())), f"{name}; {verdict}")


def draw(loops, batches):
    figure = Figure((6.4, 3.8), dpi=110, layout="constrained")
    ax, counts = figure.subplots(), np.unique(np.geomspace(1, COUNTS[-1], 400).astype(int))
    labels = {"lmfit": "lmfit, in a loop", "SciPy": "SciPy, in a loop", "jaxfit": "jaxfit.fit"}
    for (name, label), colour in zip(labels.items(), ["#999999", "k", "#56B4E9"], strict=True):
        total = loops[name].base + loops[name].imports + loops[name].after(counts)
        ax.loglog(counts[counts <= LOOPED], total[counts <= LOOPED], color=colour, label=label)
        ax.loglog(counts[counts >= LOOPED], total[counts >= LOOPED], ":", color=colour)
    totals = [each.base + each.imports + each.times[0] for each in batches]
    ax.loglog(COUNTS, totals, "o-", color="#0072B2", label="jaxfit.fit_batch")
    ax.set(xlabel="number of fits", ylabel="seconds, with imports and compilation")
    ax.set_title("A new process fits peaks of 64 points (dotted lines are extrapolated)", size=10)
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS], size=9)
    ax.spines[["right", "top"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(PICTURE)


def experiments():
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        new_process("-m", "experiments", "--out", out)
        seconds, figures = time.perf_counter() - began, len(list(Path(out).glob("*.png")))
    row(f"`make experiments`: {figures} figures", duration(seconds), "")


def main():
    table(f"In a new process: {PEAK}", "Work", "jaxfit", "Peers")
    first = side_by_side(FITS, models=4)
    compared(
        "One fit, and the imports after NumPy's and JAX's",
        {name: each.imports + each.times[0] for name, each in first.items()},
    )
    compared(
        "The same with no start",
        {name: each.imports + each.times[0] for name, each in side_by_side(UNSTARTED).items()},
    )
    compared("Each further model", {n: np.diff(each.times).mean() for n, each in first.items()})
    doubted = side_by_side(FITS, models=4, rounds=1, suited=False)
    compared(
        "The same if it misfits, and so is searched",
        {name: np.diff(each.times).mean() for name, each in doubted.items()},
    )

    loops = side_by_side(FITS, count=LOOPED, rounds=1)
    batches = [run("jaxfit", BATCH, count, ROUNDS if count <= 1000 else 1) for count in COUNTS]
    scipy, seconds = loops["SciPy"], np.array([each.times[0] for each in batches])
    require_same([each.answers[0] for each in batches], scipy.answers[0], PEAK.noise, 0.002)
    thousand = {"jaxfit": seconds[COUNTS == 1000].item(), "SciPy": scipy.after(1000)}
    compared("A first batch of 1,000, against a loop", thousand)
    lag("The most that a batch is behind", COUNTS, seconds, "SciPy", scipy.after(COUNTS))
    every = np.arange(1, COUNTS[-1] + 1)
    ours, lmfit = (loops[name].after(every) for name in ("jaxfit", "lmfit"))
    lag("The most that a loop is behind", every, ours, "lmfit", lmfit)
    experiments()
    draw(loops, batches)
