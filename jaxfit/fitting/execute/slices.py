"""A batch a slice at a time: in flat memory, over any processes, and with a progress bar."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from jaxfit.backend.devices import on_all_hosts, on_cpu, process_count, share_count
from jaxfit.backend.tracing.primitives import CALLBACKS
from jaxfit.drivers.progress import progress, stage
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.resident import estimates_type

_CPU_POINTS, _GPU_POINTS = 1 << 21, 1 << 27  # in a slice: for each core, and in all
_LEAST_ROWS = 128  # for each core
_OPEN_ENDED = CALLBACKS | {"scan", "while"}


def solve_slices(problem: Problem, solve: Callable[[Problem], Estimates]) -> Estimates:
    """Call `solve` on each slice of the rows of a batch."""
    count, size = problem.fit_count, len(problem.parameters.free)
    slices = min(max(math.ceil(count / _rows_per_slice(problem)), process_count()), count)
    if slices <= 1:
        with progress(count) as advance, stage(advance, count):
            return solve(problem.rows(slice(0, count)))
    edges = np.linspace(0, count, slices + 1).astype(int).tolist()
    parts = [slice(*ends) for ends in itertools.pairwise(edges)]
    whole = estimates_type().zeros(count, size)
    with progress(count // process_count()) as advance:

        def reported(part: slice) -> Estimates:
            with stage(advance, part.stop - part.start):
                found = solve(problem.rows(part))
            advance(0, int(np.count_nonzero(found.status)))
            return found

        for part, found in zip(parts, on_all_hosts(reported, parts, map), strict=True):
            whole[part] = found
    return whole


def _rows_per_slice(problem: Problem) -> float:
    """A guess at a second's work. A timing would make a search depend on the machine's load."""
    length, parameters = max(1, problem.data.y.values.shape[-1]), problem.parameters
    if not on_cpu():
        return _GPU_POINTS / length
    effort = max(1, len(parameters.free) / 8) ** 2 * (4 if parameters.missing else 1)
    effort *= problem.data.noise.effort
    names = {step.primitive.name for step in problem.curve.program.instructions}
    if not names.isdisjoint(_OPEN_ENDED):
        effort *= 128
    elif "conv_general_dilated" in names:
        effort *= 1 + length / 64
    cores = share_count() / process_count()
    return cores * max(_CPU_POINTS / length / effort, min(_LEAST_ROWS, _CPU_POINTS / length))
