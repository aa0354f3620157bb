"""How a batch gains from the CPU's cores. Each count of them runs in a new process."""

import os
import sys

import jaxfit as jf
from benchmarks.harness import duration, new_process, ratio, row, table, timed
from benchmarks.problems import PEAK, ours
from jaxfit.backend import tiering

FITS = 400_000


def seconds(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    x, y = PEAK.data(FITS)
    with tiering.mode("compile"):
        return timed(lambda: ours(jf.fit_batch, PEAK.model, x, y, PEAK.start)).warm / FITS


def main():
    if not hasattr(os, "sched_setaffinity"):
        return
    table(f"`fit_batch` of {FITS:,}: {PEAK}", "cores", "time per fit", "gain")
    most, times = len(os.sched_getaffinity(0)), {}
    for cores in sorted({1, min(4, most), most}):
        settings = os.environ | {"JAX_PLATFORMS": "cpu"}
        times[cores] = float(new_process("-m", "benchmarks.cores", str(cores), env=settings))
        row(cores, duration(times[cores]), ratio(times[1], times[cores]))


if __name__ == "__main__":
    print(seconds(int(sys.argv[1])))
