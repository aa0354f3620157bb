"""All nineteen experiments in a new process, compilation included."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import duration, row, table


def main():
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, "-m", "experiments", "--out", out]
        subprocess.run(command, capture_output=True, check=True)
        seconds, figures = time.perf_counter() - began, len(list(Path(out).glob("*.png")))
    table("`python -m experiments`, in a new process", "figures", "wall time")
    row(figures, duration(seconds))
