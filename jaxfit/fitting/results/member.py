"""One data set of a joint fit, as a result of its own."""

from typing import Any

import numpy as np

from jaxfit.fitting.data.record import Record
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.execute.single import SingleExecutor
from jaxfit.fitting.model import Model
from jaxfit.fitting.model.stack import Stack
from jaxfit.fitting.noise.stacked import Stacked
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import Posed, trace_model
from jaxfit.fitting.results.estimated import Whole
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample, limits
from jaxfit.fitting.strategy.findings import Findings


def member_of[F: Fitted](joint: F, name: str) -> F:
    """Its parameters go by its model's own names, and have the errors of the joint fit."""
    if name not in joint.datasets:
        raise KeyError(f"the data sets are {', '.join(map(repr, joint.datasets))}, not {name!r}")
    index, stack = joint.datasets.index(name), joint._unchanged_model()._form
    assert isinstance(stack, Stack)
    member, data = stack.members[index], joint._record.dataset().members[index]
    data = data._replace(batch=joint._batch)
    places = [*map(joint.names.index, member.joint_names)]
    values, bounds = joint._all_values[:, places], limits(joint)[..., places]
    converged = joint._estimates.converged
    free = np.flatnonzero((joint._unit_stderr[converged][:, places] != 0).any(0) | ~converged.any())
    parameters = ParameterMap(
        member.names, tuple(free.tolist() or [0]), np.nan_to_num(values), bounds
    )
    model, shape = Model(stack.parts[index]), data.batch + member.shape
    traced, *_ = trace_model(
        model, member.names, data.layout, data.x, lambda _: parameters, shape, bool(data.batch)
    )
    traced = traced._replace(labels=joint._traced.labels.member(index))
    tuning, level, share = _noise_of(joint, index)
    found = _evaluated(Posed(traced, parameters._replace(bounds=None), data), tuning, level)
    moving = np.take(places, parameters.free)
    stderr, correlation = joint._errors
    found.x, found.correlation = joint._all_values[:, moving], correlation[:, moving][..., moving]
    found.noise, found.unit_stderr = level, stderr[:, moving] / level[:, None]
    found.rank = np.round(share * joint._estimates.rank)
    for field in "status", "steps", "origin":
        setattr(found, field, getattr(joint._estimates, field))
    if data.batch:
        found.discard_failures()
    whole = Whole(joint, dict(zip(member.names, member.joint_names, strict=True)))
    return type(joint)(
        traced, parameters, found, Record(data), Findings(tuning=tuning), _whole=whole
    )


def _noise_of(joint: Fitted, index: int) -> tuple[Any, np.ndarray, float]:
    """The tuning of one set's noise model, its level, and its share of the parameters."""
    noise, ones = joint._noise, np.ones(len(joint._estimates))
    if not isinstance(noise, Stacked) or len(noise.parts) - bool(noise.unmeasured) <= index:
        return None, ones, 1 / len(joint.datasets)
    part, _, own, factor = [*noise.each(0, Sample(joint).tuning)][index]
    level = joint._noise_level * part.unit / (1 if factor is None else factor)
    tuning = np.c_[own, 0 * ones][:, : max(1, own.shape[1])] if part.noise.is_tuned else None
    return tuning, ones if part.noise.known_scale else level, part.share


def _evaluated(posed: Posed, tuning: Any, level: np.ndarray) -> Estimates:
    """The misfit, the likelihood and the checks of one set at its start."""
    problem, rows = posed.problem(), np.arange(len(level))
    noise, data = problem.data.noise, problem.data
    executor: Any = (
        BatchExecutor(problem.rows(slice(None)))
        if data.batch
        else SingleExecutor(problem, data.points())
    )
    options = SolveOptions(noise, max_steps=0, tuning=tuning, check=True)
    found = executor.run(options, rows, posed.parameters.start)
    found.points, found.constant = executor.likelihood_terms()
    if tuning is not None and isinstance(noise, Stacked):
        sums = executor.measure(options, rows, posed.parameters.start)[
            :, -noise.residual_sum_count :
        ]
        found.constant += noise.tuned_constant(tuning, sums)
    return found
