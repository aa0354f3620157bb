"""Time and memory, on Linux, as a batch in a file grows and as a process meets many models."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import jaxfit as jf
from benchmarks.harness import duration, new_process, row, table
from benchmarks.problems import DECAY
from jaxfit.fitting.estimates import Estimates

BLOCK = 500_000
RESULT_BYTES = Estimates.zeros(1, 3).buffer.nbytes


def megabytes():
    """Resident memory, apart from the file's pages, which the system can drop at any time."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def print_row(path, fits):
    x, y = DECAY.data(10)[0], np.load(path, "r")[:fits]
    jf.fit_batch(DECAY.model, x, y[:200_000], DECAY.start)
    samples, done = [megabytes()], threading.Event()

    def watch():
        while not done.wait(0.01):
            samples.append(megabytes())

    threading.Thread(target=watch).start()
    began = time.perf_counter()
    jf.fit_batch(DECAY.model, x, y, DECAY.start)
    seconds, results = time.perf_counter() - began, fits * RESULT_BYTES / 2**20
    done.set()
    extra = max(samples) - samples[0] - results
    row(f"{fits:,}", duration(seconds / fits), f"{results:.0f} MB", f"{extra:.0f} MB")


def print_growth():
    x, y = DECAY.data()
    for power in range(1, 161):
        jf.fit(f"a*exp(-k*x) + c*(x/6)^{power}", x, y, DECAY.start)
        if power % 40 == 0:
            row(power, f"{megabytes():.0f} MB")


def _apart(call):
    return new_process("-c", f"from benchmarks.scale import *; {call}")


def main():
    table("`fit_batch` from a memory map", "fits", "time per fit", "results", "other peak memory")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "y.npy")
        stored = np.lib.format.open_memmap(path, "w+", np.float32, (20 * BLOCK, DECAY.points))
        stored.reshape(20, BLOCK, -1)[:] = DECAY.data(BLOCK)[1]
        stored.flush()
        for fits in 2 * BLOCK, 20 * BLOCK:
            print(_apart(f"print_row({path!r}, {fits})"), end="")
    table("One process that fits different models", "models", "memory")
    print(_apart("print_growth()"), end="")
