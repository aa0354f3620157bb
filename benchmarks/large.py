"""One fit of two million points: time, and memory in a process of its own."""

import sys
from pathlib import Path

import numpy as np

import jaxfit as jf
from benchmarks.harness import duration, new_process, require_same, row, table, timed, versus
from benchmarks.problems import LARGE, ours, with_scipy

POINTS = 2_000_000


def compare(index, problem):
    x, y = problem.data(points=POINTS)
    jaxfit = timed(lambda: ours(jf.fit, problem.expression, x, y, problem.start))
    scipy = timed(lambda: with_scipy(problem.function(np), x, y, problem.start), 2)
    require_same(jaxfit.value, scipy.value, np.array(jaxfit.value[1]), 0.05)
    memory = "needs Linux"
    if sys.platform == "linux":
        memory = new_process(f"from benchmarks.large import *; print_memory({index})")[1].strip()
    row(
        f"{problem.name}, {len(problem.start)}",
        *(duration(jaxfit.warm), versus(scipy.warm, jaxfit.warm), duration(jaxfit.cold), memory),
    )


def print_memory(index):
    """The growth of peak resident memory during a fit, once the compiler has done its work."""

    def kilobytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    problem = LARGE[index]
    jf.fit(problem.expression, *problem.data(points=300_000), problem.start)
    x, y = problem.data(points=POINTS)
    growth = []
    for fit in (
        (lambda *data: ours(jf.fit, problem.expression, *data)),
        (lambda *data: with_scipy(problem.function(np), *data)),
    ):
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's recorded peak
        before = kilobytes("VmRSS")
        fit(x, y, problem.start)
        growth.append((kilobytes("VmHWM") - before) * 1024 / (x.nbytes + y.nbytes))
    print(", ".join(f"{value:.2f}" for value in growth))


def main():
    table(
        f"`fit` of {POINTS:,} points",
        *("parameters", "jaxfit", "SciPy", "cold", "extra memory ÷ data: ours, SciPy"),
    )
    for index, problem in enumerate(LARGE):
        compare(index, problem)
