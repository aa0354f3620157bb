"""All nineteen experiments in a new process, compilation included."""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import duration, new_process, row, table


def main():
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        new_process("-m", "experiments", "--out", out)
        seconds, figures = time.perf_counter() - began, len(list(Path(out).glob("*.png")))
    table("`python -m experiments`, in a new process", "figures", "wall time")
    row(figures, duration(seconds))
