"""What ten times the size costs, in time and, on Linux, in memory."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from benchmarks import shared
from benchmarks.harness import duration, new_process, row, table, timed
from benchmarks.problems import PEAK, ours, peaks


def fit(problem, fits=None):
    x, y = problem.data(fits)
    return lambda: ours(jf.fit_batch if fits else jf.fit, problem.model, x, y, problem.start)


def blind(fits):
    x, y = PEAK.data(fits)
    return lambda: jf.fit_batch(PEAK.model, x, y).params


def global_fit(count):
    y = shared.curves(count)
    return lambda: shared.fit(y).stderr


def bootstrap(count):
    result = jf.fit(PEAK.model, *PEAK.data(), PEAK.start)
    return lambda: result.confidence_intervals(method="bootstrap", count=count)


def regression(method, count, *numbers):
    A = np.random.default_rng(0).normal(size=(count, 20))
    y = A[:, 0] + np.random.default_rng(1).normal(size=count)
    return lambda: method(A, y, *numbers).coef


def arima(length):
    y = np.asarray(jf.timeseries.simulate(jax.random.key(0), length, ar=[0.6], ma=[0.4]))
    return lambda: jf.timeseries.arima(y, (1, 0, 1)).ar


def ensemble(count):
    x = np.linspace(0, 6, 25)
    sets = jf.ensemble.Ensemble(jax.random.key(0), jnp.sin, x, 0.3, count)
    return lambda: sets.bias_variance(lambda x, y: jf.linear.polyfit(x, y, 3), x).variance


WORK = {
    "`fit`, points": (500_000, lambda n: fit(PEAK._replace(points=n))),
    "`fit` of 2,000 points, parameters": (12, lambda n: fit(peaks(n // 3, 2000))),
    "`fit_batch`, fits": (20_000, lambda n: fit(PEAK, n)),
    "`fit_batch` of 1,000, points": (500, lambda n: fit(PEAK._replace(points=n), 1000)),
    "`fit_batch` with no start, fits": (5000, blind),
    "A global fit, curves": (5000, global_fit),
    "Bootstrap, refits": (10_000, bootstrap),
    "`lstsq` of 20 columns, rows": (50_000, lambda n: regression(jf.linear.lstsq, n)),
    "`lp` of 20 columns, p = 1, rows": (5000, lambda n: regression(jf.linear.lp, n, 1)),
    "`arima`, samples": (2000, arima),
    "`bias_variance`, data sets": (5000, ensemble),
}


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def print_row(name):
    """Memory is the growth of the peak resident size during a call, once it is compiled."""
    size, make = WORK[name]
    seconds, memory = [], []
    for call in map(make, (size, 10 * size)):
        seconds.append(timed(call).warm)
        if sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")  # resets this process's recorded peak
            before = kilobytes("VmRSS")
            jax.block_until_ready(call())
            memory.append(f"{(kilobytes('VmHWM') - before) / 1024:.0f} MB")
    factor = f"{seconds[1] / seconds[0]:.3g}×"
    row(name, f"{size:,}", *map(duration, seconds), factor, ", ".join(memory))


def main():
    table("Ten times the size", "Work", "Size", "Time", "At ten times", "Factor", "Memory at each")
    for name in WORK:
        print(new_process("-c", f"from benchmarks.growth import *; print_row({name!r})"), end="")
