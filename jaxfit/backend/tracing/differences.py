"""Numerical derivatives of a plain function, with steps that follow its noise and its curvature.

A central difference over ±h changes the values by c = ‖f′‖h and bends them by b = ‖f″‖h². With
noise N in the values, its relative error is about (b/c)²/6 + N/c. The three points that give the
slope also give b, so a step can be judged, and changed, without any further call.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

EPSILON = float(np.finfo(float).eps)

_MOST_STENCILS = 8
_NOISE_POINTS, _WIDE, _NARROW = 7, 1e-3, 1e-5
# Roughness above the first may be a kink or a fast wave. Above the second it is not noise.
PLAUSIBLE_NOISE, _MOST_NOISE = 1e-7, 1e-4
_USELESS = 0.5  # the relative error at which a slope of zero is as good
# A part of a unit column under this many times its error, and under the limit, may be only error.
_MARGIN, _MOST_ERROR = 5, 1e-4

# The function's values at a distance along one direction. They are NaN where it has none.
Line = Callable[[float], np.ndarray]


class Roughness(NamedTuple):
    """The error of a function's values, relative to their norm."""

    local: float = EPSILON  # between points as close as those of a difference
    overall: float = EPSILON  # with the rare jumps of an adaptive method


def roughness(line: Line, centre: np.ndarray) -> Roughness:
    """The noise at `centre`, along a line on which a unit changes each parameter by its size.

    High differences of a smooth function vanish, and those of noise level off (Moré and Wild,
    "Estimating computational noise", 2011).
    """
    wide, levels_off = _noise_bound(line, centre, _WIDE)
    if wide < (PLAUSIBLE_NOISE if levels_off else 100 * EPSILON):
        return Roughness(wide, wide)
    local = min(wide, _noise_bound(line, centre, _NARROW)[0])
    local = local if local < 100 * _MOST_NOISE else EPSILON
    return Roughness(local, max(local, min(wide, _MOST_NOISE) * levels_off))


def _noise_bound(line: Line, centre: np.ndarray, spacing: float) -> tuple[float, bool]:
    """An upper bound on the noise, and whether the differences stopped falling there."""
    table = np.array([centre, *(line(i * spacing) for i in range(1, _NOISE_POINTS))])
    table = table[:, np.isfinite(table).all(0)]
    if not (size := _norm(table)):
        return math.inf if _norm(centre[np.isfinite(centre)]) else EPSILON, False
    levels = []
    for order in range(1, _NOISE_POINTS):
        table = np.diff(table, axis=0)
        gain = math.comb(2 * order, order) * len(table) / _NOISE_POINTS
        levels.append(_norm(table) / size / gain**0.5)
    return max(EPSILON, min(levels[-3:])), levels[-1] > levels[-3] / 4


class Slope(NamedTuple):
    values: np.ndarray  # NaN if there is no derivative
    error: float = 0.0  # relative to their norm


class _Stencil(NamedTuple):
    step: float
    slope: np.ndarray
    change: float
    bend: float

    def error(self, noise: float) -> float:
        if self.change <= 3 * noise:
            return _USELESS
        return (max(0, self.bend - 3 * noise) / self.change) ** 2 / 6 + noise / self.change


def slope(
    line: Line, centre: np.ndarray, origin: float, room: tuple[float, float], noise: float
) -> Slope:
    """The derivative at `origin`, where `line(0)` is `centre`.

    No point lies further below or above the origin than `room` says. `noise` is relative.
    """
    finite = np.isfinite(centre)
    size, enough = abs(origin), 3 * noise**0.5
    step, longest = noise ** (1 / 3) * (size or 1), 0.1 * max(size, 1) if size else math.inf
    noise *= _norm(centre[finite])
    tried: list[_Stencil] = []
    for _ in range(_MOST_STENCILS if finite.any() else 0):
        new = _stencil(line, centre, finite, origin, step, room)
        if new is None:
            if tried:
                break
            step /= 1000
            continue
        # Curvature fades faster than the slope as the step shrinks, and noise does not.
        old = tried[-1] if tried else new
        if new.step < old.step and new.bend * old.change >= 2 * old.bend * new.change:
            noise = max(noise, old.bend / 2.5, new.bend / 2.5)
        tried.append(new)
        if new.error(noise) <= enough:
            break
        step = min(max(new.step * _rescaling(new, noise, enough), 64 * EPSILON * size), longest)
        if any(0.4 < min(step, max(room) / 2) / earlier.step < 2.5 for earlier in tried):
            break
    if not tried:
        return Slope(np.full_like(centre, np.nan))
    best = min(tried, key=lambda stencil: stencil.error(noise))
    return Slope(best.slope * (best.change > 3 * noise), best.error(noise))


def jacobian(slopes: Sequence[Slope]) -> np.ndarray:
    """The slopes as rows. Those that only their errors keep independent are made dependent.

    Otherwise a and b in a·b·x would seem to be determined, each with a huge standard error.
    """
    rows = np.array([each.values for each in slopes])
    finite = np.isfinite(rows).all(0)
    norms = np.hypot.reduce(rows[:, finite], 1, initial=0)
    moving = np.flatnonzero((norms > 0) & (norms < np.inf))
    if not 1 < len(moving) <= finite.sum():
        return rows
    unit = rows[np.ix_(moving, finite)] / norms[moving, None]
    axes, sizes, _ = np.linalg.svd(unit, full_matrices=False)
    errors = np.array([each.error for each in slopes])[moving]
    limits = np.minimum(_MARGIN * errors @ abs(axes), _MOST_ERROR)
    if (lost := sizes < limits).any():
        # The errors also give every other parameter a small share in the lost directions.
        involved = np.linalg.norm(axes[:, lost], axis=1) > min(100 * limits[lost].max(), 1e-3)
        basis = np.linalg.qr(axes[:, lost] * involved[:, None]).Q
        rows[np.ix_(moving, finite)] = (unit - basis @ (basis.T @ unit)) * norms[moving, None]
    return rows


def _rescaling(stencil: _Stencil, noise: float, enough: float) -> float:
    """The factor that would bring the step to its least error."""
    _, _, change, bend = stencil
    if bend > 3 * noise:
        return max(1e-4, (3 * noise / bend * change / bend) ** (1 / 3))
    return min(1e3, 10 * noise / change / enough) if change else 1e3


def _stencil(
    line: Line,
    centre: np.ndarray,
    finite: np.ndarray,
    origin: float,
    step: float,
    room: tuple[float, float],
) -> _Stencil | None:
    """The parabola through the centre and two more points: on both sides, or else on one."""
    step = min(step, max(room) / 2)
    points: list[tuple[float, np.ndarray]] = []
    closed = set()
    for multiple in 1, -1, 2, -2:
        offset = origin + multiple * step - origin  # as the function will see it
        if len(points) == 2 or multiple / 2 in closed:
            continue
        fits = offset and -room[0] <= offset <= room[1]
        if fits and np.isfinite((values := line(offset))[finite]).all():
            points.append((offset, (values - centre) / offset))
        else:
            closed.add(multiple)
    if len(points) < 2:
        return None
    (near, near_slope), (far, far_slope) = points
    curvature = (far_slope - near_slope) * (step / (far - near))
    found = near_slope - curvature * (near / step)
    return _Stencil(step, found, _norm(found[finite]) * step, 2 * _norm(curvature[finite]) * step)


def _norm(values: np.ndarray) -> float:
    largest = abs(values).max(initial=0)
    return float(largest and largest * np.linalg.norm(values / largest))
