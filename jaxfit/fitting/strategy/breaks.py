"""Models that jump where x passes a parameter, as in a + b·(x > c).

The loss has no slope in such a parameter, only a step at each data point. So the parameter is held
in one gap between points after another, while the others are fitted.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfit.backend.tracing.program import Instruction, Program, Slot
from jaxfit.backend.tracing.reuse import recall
from jaxfit.fitting.chunks import with_fit_axis
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.model import Curve
from jaxfit.fitting.options import Executor, SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.compare import FAR_LOWER, Comparison, misfit
from jaxfit.fitting.strategy.local import Local

_GAPS, _MOST_ROUNDS = 48, 4  # gaps in one pass; passes over all breaks
_LEAST_JUMP = 0.05  # of the range of the curve
_SWITCHES = "lt", "le", "gt", "ge", "sign"


class Scan(NamedTuple):
    """For each fit, some ranges of a break in rising order, and the fit within each."""

    low: np.ndarray
    high: np.ndarray
    rise: np.ndarray  # of χ² over the least: infinite where there is no fit
    best: np.ndarray  # the independent parameters at the least

    @np.errstate(all="ignore")
    def stderr(self, estimate: np.ndarray) -> np.ndarray:
        """The root mean square distance from `estimate`, with the likelihood for a density."""
        low, high = self.low - estimate[:, None], self.high - estimate[:, None]
        mass = np.nan_to_num(np.exp(-self.rise / 2) * (high - low))
        return np.sqrt(np.nansum(mass * (low**2 + low * high + high**2) / 3, 1) / mass.sum(1))


def breaks_of(problem: Problem, values: np.ndarray | None = None) -> dict[int, list[Program]]:
    """For each free parameter at which the curve jumps, the programs whose signs switch it."""
    curve, _, parameters = problem
    switches = _switches(curve.program, parameters.free, len(parameters.names))
    if not switches:
        return switches

    def jumping() -> dict[int, list[Program]]:
        near = parameters.start if values is None else values
        return {i: s for i, s in switches.items() if _jumps(problem, i, s, near[:1])}

    return recall((curve.program,), ("breaks", parameters.free), jumping)


def fit_across_breaks(
    executor: Executor, options: SolveOptions, rows: np.ndarray, starts: np.ndarray
) -> Estimates:
    """The minimum that each of `starts` leads to, over any hills that noise could have made."""
    parameters, breaks = executor.problem.parameters, breaks_of(executor.problem, starts)
    values, scans = starts.copy(), {}
    for _ in range(_MOST_ROUNDS if len(breaks) > 1 else 1):
        before = values[:, [*breaks]]
        for i in breaks:
            scans[i] = scan(executor, options, rows, values, i)
            values = scans[i].best
        if np.array_equal(before, values[:, [*breaks]]):
            break
    local = Local(executor, parameters, _holding(executor.problem, options))
    found = local.fit(rows, values)
    # A parameter that also shapes the curve may do better elsewhere in its gap.
    released = Local(executor, parameters, options._replace(max_steps=30)).rough(rows, values)
    if (
        moved := np.flatnonzero(Comparison.of(executor, options, rows).rise(found, released) > 1e-3)
    ).size:
        values[moved] = parameters.with_free(values, released.x)[moved]
        found.keep_better(moved, local.fit(rows[moved], values[moved]), margin=None)
    with np.errstate(all="ignore"):
        spare = Comparison.of(executor, options, rows).spare + len(parameters.free) - found.rank
        found.noise *= np.sqrt(spare / (spare - len(breaks)).clip(0))
        found.rank += len(breaks)
        scale = 1 if options.noise.known_scale and options.noise.is_likelihood else found.noise
        for i in breaks:
            k, stderr = parameters.free.index(i), scans[i].stderr(values[:, i])
            found.unit_stderr[:, k] = np.where(np.isnan(stderr), np.inf, stderr / scale)
            found.correlation[:, k], found.correlation[..., k] = 0, 0
            found.correlation[:, k, k] = 1
    return found


def scan(
    executor: Executor, options: SolveOptions, rows: np.ndarray, values: np.ndarray, i: int
) -> Scan:
    """Fit with the break `i` in gaps across the data, and then in closer ones near the best."""
    problem, each = executor.problem, np.arange(len(rows))[:, None]
    edges = _crossings(problem, rows, values, i, breaks_of(problem, values)[i])
    last = np.maximum(np.isfinite(edges).sum(1, keepdims=True) - 2, 0)
    begin = np.minimum((edges < values[:, [i]]).sum(1, keepdims=True).clip(1) - 1, last)
    quick = _holding(problem, options)._replace(max_steps=30, tolerance=1e-3, check=False)
    local, first, final = Local(executor, problem.parameters, quick), 0 * last, last
    gaps, sizes, ends = np.zeros((len(rows), 0), int), [], []
    for level in range(64):
        count = min(_GAPS, int((final - first).max()) + 1)
        new = first + (final - first) * np.arange(count) // max(1, count - 1)
        for gap in new.T[..., None]:
            trial = values.copy()
            trial[:, [i]] = edges[each, gap] / 2 + edges[each, gap + 1] / 2
            found = local.rough(rows, trial)
            sizes.append(misfit(options.noise, found))
            ends.append(problem.parameters.with_free(trial, found.x))
        gaps, size = np.c_[gaps, new], np.nan_to_num(np.transpose(sizes), nan=np.inf, posinf=np.inf)
        if not level:
            comparison = Comparison.of(executor, options, rows)
            barred = _beyond_a_hill(_rises(comparison, size), (new < begin).sum(1))
        size[:, : barred.shape[1]][barred] = np.inf
        choice = size.argmin(1)
        if (stride := -(-(final - first) // max(1, count - 1))).max() <= 1:
            break
        centre = gaps[each, choice[:, None]]
        first, final = np.maximum(centre - 3 * stride, 0), np.minimum(centre + 3 * stride, last)
    best = np.where(
        np.isfinite(size.min(1))[:, None], np.stack(ends, 1)[each[:, 0], choice], values
    )
    order = np.argsort(gaps, stable=True)
    gaps, rises = gaps[each, order], _rises(comparison, size)[each, order]
    # Each gap that was tried stands for those around it that were not.
    middles = (gaps[:, 1:] + gaps[:, :-1] + 1) // 2
    limits = edges[each, np.c_[0 * last, middles, last + 1]]
    return Scan(limits[:, :-1], limits[:, 1:], rises, best)


def _holding(problem: Problem, options: SolveOptions) -> SolveOptions:
    held = np.isin(np.arange(len(problem.parameters.names)), [*breaks_of(problem)])[None]
    return options._replace(held=held if options.held is None else held | options.held)


def _rises(comparison: Comparison, misfits: np.ndarray) -> np.ndarray:
    return comparison.between(misfits.T, misfits.min(1)).T


def _beyond_a_hill(rises: np.ndarray, begin: np.ndarray) -> np.ndarray:
    """Which columns cannot be reached from the column `begin` without a climb that is real."""
    barred, columns = np.zeros(rises.shape, bool), np.arange(rises.shape[1])
    for step, ahead in (1, columns >= begin[:, None]), (-1, columns <= begin[:, None]):
        path = np.where(ahead & np.isfinite(rises), rises, np.nan)[:, ::step]
        climb = path - np.fmin.accumulate(path, 1) > FAR_LOWER
        barred |= np.logical_or.accumulate(climb, 1)[:, ::step]
    return barred


@functools.lru_cache(maxsize=256)
def _switches(program: Program, free: tuple[int, ...], size: int) -> dict[int, list[Program]]:
    """The comparisons that read a variable, as differences, for each free parameter in them."""
    reads: dict[int, frozenset[int]] = {}
    found: dict[int, list[Program]] = {}

    def inputs(slot: Slot) -> frozenset[int]:
        return (
            reads[slot.at]
            if slot.kind == "result"
            else frozenset([slot.at] * (slot.kind == "input"))
        )

    for number, (primitive, _, operands, results) in enumerate(program.instructions):
        read = frozenset().union(*map(inputs, operands))
        reads.update(dict.fromkeys(results, read))
        dtype = operands[0].dtype if operands else None
        if primitive.name in _SWITCHES and dtype == np.float64 and max(read, default=0) >= size:
            pair = (*operands, Slot("literal", 0.0, dtype))[:2]  # type: ignore[arg-type]
            steps = [*program.instructions[:number], Instruction(lax.sub_p, {}, pair, results)]
            difference = Program(steps, [Slot("result", results[0], dtype)])  # type: ignore[arg-type]
            for i in read.intersection(free):
                found.setdefault(i, []).append(difference)
    return found


@np.errstate(all="ignore")
def _crossings(
    problem: Problem, rows: np.ndarray, values: np.ndarray, i: int, switches: list[Program]
) -> np.ndarray:
    """For each fit, the distinct values of parameter `i` at which a point switches, then NaNs."""
    curve, x, found = problem.curve, problem.data.inputs(rows), []
    for program in switches:
        shape = curve.shape if curve.pointwise else _shape_of(curve, program, values, x)
        difference, slopes = curve._replace(program=program, shape=shape).linearise(values, x)
        found.append(values[:, [i]] - difference / slopes[:, i])  # exact if it enters linearly
    low, high = (side[:, [i]] for side in problem.parameters.limits(rows))
    edges = np.hstack(found)
    edges = np.sort(np.where(np.isfinite(edges), edges.clip(low, high), np.nan))
    span = np.fmax.reduce(edges, 1, keepdims=True) - edges[:, :1]
    edges[np.diff(edges, prepend=-np.inf) <= 1e-12 * span] = np.nan
    edges = np.sort(np.c_[edges, np.full(len(rows), np.nan)])
    lone = np.isnan(edges[:, 1])
    edges[lone, :2] = values[lone][:, [i]]  # there is no gap to move it to
    return edges


def _shape_of(curve: Curve, program: Program, values: np.ndarray, x: list[Any]) -> Any:
    inputs = [*values[0], *(with_fit_axis(array)[0] for array in x), *curve.captured]
    return jax.eval_shape(program, curve.scalars, inputs)[0].shape


@np.errstate(all="ignore")
def _jumps(problem: Problem, i: int, switches: list[Program], near: np.ndarray) -> bool:
    """Whether the curve changes abruptly as a point switches, for some values `near` those given.

    Many comparisons only choose between two formulas that meet.
    """
    rng, free = np.random.default_rng(0), list(problem.parameters.free)
    rows, values = np.zeros(8, int), near.repeat(8, 0)
    others = [k for k in free if k not in _switches(problem.curve.program, (*free,), near.size)]
    values[:, others] = np.where(values == 0, 1, values)[:, others] * rng.uniform(
        0.5, 2, (8, len(others))
    )
    edges, x = _crossings(problem, rows, values, i, switches), problem.data.inputs(rows)
    below = (np.isfinite(edges).sum(1) - 1) * np.arange(1, 9) // 10
    edge, following = edges[np.arange(8), below], edges[np.arange(8), below + 1]
    sides = []
    for sign in -1, 1:
        values[:, i] = edge + sign * 1e-4 * (following - edge)
        sides.append(problem.curve.evaluate(values, x))
    reach = np.fmax.reduce(np.hstack(sides), 1) - np.fmin.reduce(np.hstack(sides), 1)
    return bool(np.any(abs(sides[1] - sides[0]) > _LEAST_JUMP * reach[:, None]))
