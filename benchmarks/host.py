"""The host's part of a batch on an accelerator, which any machine can measure.

The batch takes the accelerator's route, and its compiled program replays its first answer.
"""

import contextlib
import time
from unittest import mock

import numpy as np

import jaxfit as jf
from benchmarks.gpu import SPOT, spots
from benchmarks.harness import duration, row, table, timed
from benchmarks.problems import ours
from jaxfit.backend import tiering
from jaxfit.fitting import chunks
from jaxfit.fitting.execute import kernel, rows, slices

FITS = 1 << 21


@contextlib.contextmanager
def replayed():
    compiled = rows.compiled

    def replaying(function, work):
        program, answers = compiled(function, work), {}

        def replay(count, *arguments):
            if count not in answers:
                answers[count] = program(count, *arguments)
            return answers[count]

        return replay

    with contextlib.ExitStack() as stack:
        stack.enter_context(tiering.mode("compile"))
        stack.enter_context(mock.patch.object(rows, "compiled", replaying))
        stack.enter_context(mock.patch.object(rows, "free_memory", lambda: 1 << 36))
        for module in chunks, kernel, rows, slices:
            stack.enter_context(mock.patch.object(module, "on_cpu", lambda: False))
        yield


def call_of(loss):
    """Every chunk has the same rows, so one answer serves them all."""
    x, counts = spots(1 << 17)
    counts, model = np.tile(counts, (FITS >> 17, 1)), jf.Model(SPOT.function(np))
    return lambda: ours(jf.fit_batch, model, x, counts, SPOT.start, loss=loss, dtype=np.float32)


def main():
    title = f"The host's time for each of {FITS:,} 5×5 Gaussians, from uint16 counts, in float32"
    table(title, "loss", "in all", "outside the pool of threads")
    with replayed():
        for loss in "l2", "poisson":
            timing = timed(call := call_of(loss))
            began = time.thread_time()
            call()
            row(loss, duration(timing.warm / FITS), duration((time.thread_time() - began) / FITS))
