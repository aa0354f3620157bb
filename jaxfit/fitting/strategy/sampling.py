"""A large fit from a given start: a sample finds the way, so all the data are read few times."""

import numpy as np

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.strategy.breaks import fit_across_breaks
from jaxfit.fitting.strategy.local import Local
from jaxfit.fitting.strategy.switches import breaks_of, find_breaks_by_calls

# Standard errors are tiny at this size, and each further digit costs a pass over the data.
_TOLERANCE = 1e-6
_OPAQUE_STEPS = 400  # by default, since each step of a model that cannot be traced takes many calls


def fit_from(
    executor: Executor, options: SolveOptions, rows: np.ndarray, starts: np.ndarray
) -> Estimates:
    """The minimum that each of `starts` leads to."""
    if len(rows) and breaks_of(executor.problem, starts):
        return fit_across_breaks(executor, options, rows, starts)
    parameters, samples = executor.problem.parameters, executor.samples()
    if samples:
        options = options._replace(tolerance=_TOLERANCE)
        guides = [Local(sample, parameters, options) for sample in samples]
        if (rough := guides[0].fit(rows, starts)).converged.all():
            near = Local(executor, parameters, options._replace(damping=1e-12))
            found = near.fit(rows, parameters.with_free(starts, rough.x))
            found.steps += rough.steps
            # The sample must not have changed which minimum is found. It did not if it came as
            # close as it claimed, and saw every feature that the start describes.
            if found.converged.all() and _within_errors(rough, found):
                first, second = (
                    g.evaluate(LEAST_SQUARES, rows, starts).column_norms for g in guides
                )
                if np.all(abs(first - second) < 0.1 * first):
                    return found
    opaque = executor.problem.curve.opaque
    if opaque and options.max_steps == SolveOptions._field_defaults["max_steps"]:
        options = options._replace(max_steps=_OPAQUE_STEPS)
    found = (local := Local(executor, parameters, options)).fit(rows, starts)
    if opaque and (failed := found.unfinished | np.isinf(found.unit_stderr).any(1)).any():
        ends = parameters.with_free(starts, found.x)
        ends = np.where(np.isfinite(ends), ends, starts)
        if find_breaks_by_calls(executor.problem, ends[failed.argmax()]):
            return fit_across_breaks(executor, options, rows, ends)
    if opaque and opaque.remeasure(any(found.unfinished)):  # its noise differs near the answer
        again = np.flatnonzero(np.isfinite(found.x).all(1))
        found.replace(again, local.fit(rows[again], parameters.with_free(starts, found.x)[again]))
    return found


def _within_errors(rough: Estimates, found: Estimates) -> bool:
    allowed = 8 * rough.unit_stderr * rough.noise[:, None] + 1e-9 * abs(found.x)
    unseen = np.isinf(rough.unit_stderr) > np.isinf(found.unit_stderr)
    return not np.any((abs(found.x - rough.x) > allowed) | unseen)
