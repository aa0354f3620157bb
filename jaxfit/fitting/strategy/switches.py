"""Where a model jumps: the comparisons of x with its parameters, and the values that tip them."""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.backend.tracing.jaxprs import equations
from jaxfit.backend.tracing.program import Instruction, Program, Slot
from jaxfit.fitting.chunks import take, with_fit_axis
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.search.anatomy import Anatomy

_LEAST_JUMP = 0.05  # of the range of the curve, when all of its terms have one size
_COMPARISONS = "lt", "le", "gt", "ge", "sign"
_TRIALS = 8


class _Switches(NamedTuple):
    programs: list[Program]  # each is a difference, whose sign chooses a branch
    parameters: list[int]  # the free ones that those read
    breaks: dict[int, bool]  # whether the curve jumps with each, once data have shown it


# For a function that is only called, the variable with which each of its breaks is compared.
_found_by_calls: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


@np.errstate(all="ignore")
def find_breaks_by_calls(problem: Problem, values: np.ndarray) -> bool:
    """Whether an untraced model proves to jump where a parameter passes a value of a variable.

    From then on `breaks_of` knows that. `values` are the independent parameters of a fit.
    """
    curve, data, parameters = problem
    if not curve.opaque or curve.opaque in _found_by_calls or not problem.fit_count:
        return False
    first, found = np.zeros(1, int), {}
    x, (low, high) = data.inputs(first), (side[0] for side in parameters.limits(first))
    # No amplitude may hide a jump, by being zero or by equalling another.
    free, values = [*parameters.free], values.copy()
    values[free] = np.where(values == 0, 1, values)[free] * (1 + 0.01 * np.cos(free))
    for (v, array), i in itertools.product(enumerate(map(with_fit_axis, x)), free):
        places = np.unique(array[(low[i] < array) & (array < high[i])])
        if len(places) < 3 or array.size != math.prod(curve.shape):
            continue
        k = np.searchsorted(places, values[i]).clip(1, len(places) - 2)
        trials = np.tile(values.clip(low, high), (3, 1))
        step = 1e-5 * np.diff(places)[k - 1 : k + 1].min()
        trials[:, i] = places[k] + step * np.array([-1, 1, 3])
        across, beside = abs(np.diff([curve.evaluate(t[None], x)[0] for t in trials], axis=0))
        if across[array.ravel() == places[k]].max() > 100 * np.fmax.reduce(beside):
            found[i] = v
    if found:
        _found_by_calls[curve.opaque] = found
    return bool(found)


def breaks_of(problem: Problem, values: np.ndarray | None = None) -> list[int]:
    """The free parameters at which the curve jumps. Any `values` are where it is known to exist."""
    if opaque := problem.curve.opaque:
        return [i for i in problem.parameters.free if i in _found_by_calls.get(opaque, ())]
    switches = _switches(problem)
    for i in switches.parameters if problem.fit_count else ():
        near = problem.parameters.start if values is None else values
        if i not in switches.breaks and (verdict := _jumps(problem, i, near)) is not None:
            switches.breaks[i] = verdict
    return [i for i in switches.parameters if switches.breaks.get(i)]


def enter_linearly(problem: Problem) -> bool:
    """Whether every switch is affine in its parameters, so that `crossings` are exact."""
    programs, parameters, _ = _switches(problem)
    return all(affine_inputs(program, (*parameters,)) == {*parameters} for program in programs)


@np.errstate(all="ignore")
def directions(problem: Problem, rows: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The moves to try: each break alone, and pairs that leave one edge where it is."""
    breaks, unit = breaks_of(problem, values), np.eye(values.shape[1])
    found = [unit[i] for i in breaks]
    for i, j in itertools.combinations(breaks, 2):
        ratios = np.concatenate([-s[:, i] / s[:, j] for _, s in _linearised(problem, rows, values)])
        common, counts = np.unique(ratios[np.isfinite(ratios)].round(9), return_counts=True)
        found += [unit[i] + r * unit[j] for r in common[np.argsort(-counts)[:2]].tolist() if r]
    return found


@np.errstate(all="ignore")
def crossings(
    problem: Problem, rows: np.ndarray, values: np.ndarray, direction: np.ndarray
) -> np.ndarray:
    """For each fit, the distinct moves in a `direction` at which a point switches, and then NaNs.

    They are exact if the parameters enter linearly, and otherwise the short ones are.
    """
    data, found = problem.data, []
    used = (
        (data.take(rows) if data.batch else data).used().reshape(len(rows) if data.batch else 1, -1)
    )
    for difference, slopes in _linearised(problem, rows, values):
        along, most = direction @ slopes, abs(direction) @ abs(slopes)
        counts = (abs(along) > 1e-6 * most) & (used if used.shape[1] == along.shape[1] else True)
        found.append(np.where(counts, -difference / along, np.nan))
    moving = np.flatnonzero(direction)
    room = [
        (side - values)[:, moving] / direction[moving] for side in problem.parameters.limits(rows)
    ]
    low, high = np.minimum(*room).max(1, keepdims=True), np.maximum(*room).min(1, keepdims=True)
    edges = np.hstack(found)
    edges = np.sort(np.where(np.isfinite(edges), edges.clip(low, high), np.nan))
    span = np.fmax.reduce(edges, 1, keepdims=True) - edges[:, :1]
    edges[np.diff(edges, prepend=-np.inf) <= 1e-12 * span] = np.nan
    edges = np.sort(np.c_[edges, np.full(len(rows), np.nan)])
    edges[np.isnan(edges[:, 1]), :2] = 0  # there is no gap to move to
    return edges


def _linearised(problem: Problem, rows: np.ndarray, values: np.ndarray) -> list[Any]:
    """The values and slopes of each switch."""
    curve, x, found = problem.curve, problem.data.inputs(rows), []
    for i, v in _found_by_calls.get(curve.opaque, {}).items() if curve.opaque else ():
        difference = (a := with_fit_axis(x[v])).reshape(len(a), -1) - values[:, [i]]
        found.append((difference, -np.eye(values.shape[1])[i, :, None] + 0 * difference[:, None]))
    for program in _switches(problem).programs:
        shape = curve.shape
        if not curve.pointwise:
            inputs = [*values[0], *(with_fit_axis(array)[0] for array in x), *curve.captured]
            shape = jax.eval_shape(program, curve.scalars, inputs)[0].shape
        found.append(curve._replace(program=program, shape=shape).linearise(values, x))
    return found


def _switches(problem: Problem) -> _Switches:
    curve, _, parameters = problem
    return _find_switches(curve.program, parameters.free, len(parameters.names))


@functools.lru_cache(maxsize=256)
def _find_switches(program: Program, free: tuple[int, ...], size: int) -> _Switches:
    reads: dict[int, set[int]] = {}
    programs, parameters, real = [], set[int](), np.dtype(float)

    def inputs(slot: Slot) -> set[int]:
        return (
            reads[slot.at]
            if slot.kind == "result"
            else {slot.at}
            if slot.kind == "input"
            else set()
        )

    for number, (primitive, _, operands, results) in enumerate(program.instructions):
        read = set[int]().union(*map(inputs, operands))
        reads.update(dict.fromkeys(results, read))
        compares = primitive.name in _COMPARISONS and operands[0].dtype == real
        if compares and read & {*free} and max(read) >= size:
            pair = (*operands, Slot("literal", 0.0, real))[:2]
            steps = _needed(
                program.instructions[:number], Instruction(lax.sub_p, {}, pair, results)
            )
            if program.modes and len([*equations(steps)]) > len(steps):
                continue  # it follows a loop or a rule, which may have no forward derivative
            programs.append(Program(steps, [Slot("result", results[0], real)]))
            parameters |= read & {*free}
    return _Switches(programs, sorted(parameters), {})


def _needed(earlier: Sequence[Instruction], last: Instruction) -> list[Instruction]:
    """`last`, after those of the `earlier` instructions that it depends on."""
    steps, wanted = [], {*last.results}
    for step in last, *reversed(earlier):
        if wanted.intersection(step.results):
            steps.append(step)
            wanted.update(slot.at for slot in step.operands if slot.kind == "result")
    return steps[::-1]


@np.errstate(all="ignore")
def _jumps(problem: Problem, i: int, near: np.ndarray) -> bool | None:
    """Whether the curve changes abruptly as parameter `i` switches a point. None if nothing shows.

    Many comparisons only choose between two formulas that meet, or cut off a faint tail.
    """
    rng, each, curve = np.random.default_rng(0), np.arange(_TRIALS), problem.curve
    rows = np.linspace(0, problem.fit_count - 1, _TRIALS).astype(int)
    values = np.array(take(near, each % len(near)) + np.zeros((_TRIALS, 1)))
    x, linear = problem.data.inputs(rows), list(Anatomy.of(problem).linear)
    others = [k for k in problem.parameters.free if k not in _switches(problem).parameters]
    values[:, others] = np.where(values == 0, 1, values)[:, others]
    values[:, others] *= rng.uniform(0.5, 2, (_TRIALS, len(others)))
    direction = np.eye(values.shape[1])[i]
    edges = crossings(problem, rows, values, direction)
    values[:, i] += edges[each, (np.isfinite(edges).sum(1) - 1) * (each + 1) // (_TRIALS + 2)]
    for _ in range(8):  # Newton's steps, to where the nearest point switches
        edges = crossings(problem, rows, values, direction)
        nearest = np.argsort(abs(edges))[:, :2]
        values[:, i] += edges[each, nearest[:, 0]]
    gap = abs(edges[each, nearest[:, 1]])
    sizes = np.fmax.reduce(abs(curve.linearise(values, x)[1][:, linear]), 2)
    values[:, linear] = rng.uniform(0.5, 2, sizes.shape) / np.where(sizes > 0, sizes, 1)
    (below, slopes), (above, _) = (
        curve.linearise(values + sign * 1e-4 * np.outer(gap, direction), x) for sign in (-1, 1)
    )
    reach = np.fmax.reduce(np.c_[below, above], 1) - np.fmin.reduce(np.c_[below, above], 1)
    if not (shown := (gap > 0) & (reach > 0)).any():
        return None
    # A parameter with no slope at all can act only by a jump, however small.
    least = np.where(np.nan_to_num(slopes[:, i]).any(1), _LEAST_JUMP * reach, 0)
    return bool(np.any((abs(above - below) > least[:, None])[shown]))
