"""Timing, answer checks and tables."""

import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    value: Any
    cold: float  # the first call, with any compilation
    warm: float  # the median of the later calls


def timed(call, repeats=5):
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        value = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    return Timing(value, seconds[0], statistics.median(seconds[1:]))


def new_process(code):
    """The wall time and output of a fresh interpreter."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return time.perf_counter() - began, done.stdout


def require_same(ours, theirs, scale, tolerance=0.01):
    """A ratio counts only if the answers differ by under `tolerance` times `scale`."""
    worst = np.max(np.abs(np.asarray(ours) - np.asarray(theirs)) / scale)
    if not worst < tolerance:
        raise AssertionError(f"the answers differ by {worst:.2g}, and the limit is {tolerance}")


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9):
        if seconds >= size or unit == "ns":
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return ""


def versus(peer, ours):
    """The peer's time, and how many times faster we are."""
    return f"{duration(peer)} ({float(f'{peer / ours:.3g}'):g}×)"


def table(title, *header):
    print(f"\n{title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
