"""The search for a model that JAX cannot trace, whose calls may be slow and have no known roles."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from jaxfit.backend.tracing.opaque import CALL_OVERHEAD, Ration
from jaxfit.backend.tracing.roles import Role
from jaxfit.drivers.progress import progress
from jaxfit.fitting.chunks import power_of_two, take
from jaxfit.fitting.search.candidates import Axis, Draws, hints
from jaxfit.fitting.search.frequencies import NAMINGS, Naming, Tuning, model_tones, strongest_tone
from jaxfit.fitting.search.search import Search
from jaxfit.fitting.search.table import SearchTable
from jaxfit.status import Status

# The budget is the longer of these seconds, and the time that this many fits of each row take.
_SECONDS_WITHOUT_START, _SECONDS_WITH_START, _FITS, _STEPS_IN_A_FIT = 10, 2, 10, 10
_LEAST_CANDIDATES, _MOST_CANDIDATES, _MOST_FINALISTS = 32, 512, 8
_STRAIGHT = 1e-5  # the most that a linear parameter may bend the curve, as a part of its effect
_MOST_STACKED = 4  # variables in one array; more are likelier a design matrix than coordinates


class _Variable(NamedTuple):
    """A variable that has a value at each point, with a row for each fit or one for all."""

    x: np.ndarray
    axis: Axis

    def rows(self, rows: np.ndarray) -> Self:
        return type(self)(take(self.x, rows), Axis(*(take(a, rows) for a in self.axis)))


class OpaqueSearch(Search):
    """Each candidate guesses at the roles, and calls show which parameters enter linearly."""

    def __init__(self, table: SearchTable, missing: tuple[int, ...], triage: bool = False) -> None:
        super().__init__(table, missing, triage)
        (curve, _, parameters), variables = table.problem, len(table.inputs)
        assert curve.opaque
        self.opaque, self.guesses = curve.opaque, _guesses(variables)
        self.amplitudes: list[int] = []
        self.variables = [_Variable(x, Axis.of(x)) for x in _unstacked(table)]
        self.seconds = _SECONDS_WITHOUT_START if parameters.missing else _SECONDS_WITH_START
        self.calls = _FITS * _STEPS_IN_A_FIT * (2 * len(parameters.free) + 1) * len(self.rows)
        self.began = self.opaque.seconds

    def run(self, rows: np.ndarray) -> None:
        with progress(None, desc="Searching for a start", unit=" calls") as advance:
            self.advance: Callable[[int], None] = advance
            super().run(rows)
            with self._until(max(self._spent(), 1) + 1):
                self._leave_aliases(rows[self.score[rows] < np.inf])

    @property
    def _shapes(self) -> list[int]:
        return [i for i in self.drawn if i not in self.amplitudes]

    @property
    def _call_seconds(self) -> float:
        return self.opaque.seconds_per_call + CALL_OVERHEAD

    def _spent(self) -> float:
        """The share of the budget that the calls have taken. A pause to compile takes none."""
        budget = max(self.seconds, self.calls * self._call_seconds)
        return (self.opaque.seconds - self.began) / budget

    def _until(self, share: float) -> contextlib.AbstractContextManager[None]:
        """The model has no value once this `share` of the budget has gone."""
        return self.opaque.rationed(Ration(lambda: self._spent() > share, self.advance))

    def _descend(self, rows: np.ndarray, finalists: np.ndarray) -> None:
        if self._spent() < 1:
            with self._until(1):
                super()._descend(rows, finalists)

    def _screen(self, rows: np.ndarray, number: int, signal: np.ndarray | None) -> np.ndarray:
        if (spent := self._spent()) >= 1:
            return self.values[rows, None]
        # A power of two keeps a slightly different timing from changing the answer.
        count = power_of_two(max(self.calls, self.seconds / self._call_seconds) / len(rows) / 32)
        count = min(max(count, _LEAST_CANDIDATES), _MOST_CANDIDATES)
        if signal is None:
            y = take(self.table.per_point(self.table.y), rows)
            signal = np.nan_to_num(y - np.nanmean(y, 1, keepdims=True))
        candidates = self._candidates(rows, count, number, signal)
        with self._until((1 + spent) / 2):
            if not number:
                self.amplitudes = self._find_amplitudes(rows[0], candidates[0])
            self._add_tones(candidates[:, 1::2], rows, signal, measure=number > 0)
        # All rows take turns, so that each has had some candidates when the time is up.
        owners, flat = np.tile(rows, count), np.concatenate(candidates.swapaxes(0, 1))
        with self._until((1 + spent) / 2):
            blocks = np.array_split(np.arange(len(flat)), max(count // 32, len(flat) // 256))
            cost = np.concatenate([self._project(owners[b], flat, b) for b in blocks])
        # Each group of candidates has its own finalist, so that the finalists stay diverse.
        groups = min(_MOST_FINALISTS, count // 16)
        best = cost.reshape(-1, groups, len(rows)).argmin(0) * groups + np.arange(groups)[:, None]
        return flat.reshape(count, len(rows), -1)[best, np.arange(len(rows))].swapaxes(0, 1)

    def _candidates(
        self, rows: np.ndarray, count: int, number: int, signal: np.ndarray
    ) -> np.ndarray:
        """Shape (rows, count, parameters): new draws, mixed with values near the best so far."""
        rng, base = np.random.default_rng(number), self.values[rows]
        draws = Draws(number, 1, count, base.shape[1])
        axes = [None if x is None else take(x, rows) for x in self.x]
        scales = self.scales.rows(rows)._replace(hints=hints(signal, axes, self.guesses))
        candidates = np.repeat(base[:, None], count, 1)
        parameters = self.table.problem.parameters
        low, high = parameters.limits(rows)
        # Every other candidate keeps some values, but never all of those that are not amplitudes.
        keeps = (rng.random((count, base.shape[1])) < 0.6) & (np.arange(count) % 2 == 0)[:, None]
        if number and self._shapes:
            keeps[np.arange(count), rng.choice(self._shapes, count)] = False
        for i in self.drawn:
            values = [draws.values(i, role, scales) for role in self.guesses]
            each = np.array(np.broadcast_arrays(*values, candidates[..., i])[:-1])
            drawn = each[rng.integers(len(each), size=count), :, np.arange(count)].T
            if number or i not in parameters.missing:
                spread = rng.choice(
                    [0, 0, 0.1, 1] if number else [0.1, 1], count
                ) * rng.standard_normal(count)
                near = (base[:, i, None] * 10**spread).clip(low[:, i, None], high[:, i, None])
                drawn = np.where(keeps[:, i], near, drawn)
            candidates[..., i] = drawn
        return candidates

    def _add_tones(
        self, candidates: np.ndarray, rows: np.ndarray, signal: np.ndarray, measure: bool
    ) -> None:
        """Each parameter has its turn among the `candidates` as the signal's strongest tone."""
        low, high = self.table.problem.parameters.limits(rows)
        named = []
        for v in self.variables:
            rate = strongest_tone(*v.rows(rows), signal)
            tonal = rows[np.isfinite(rate)]
            for i in self._shapes:
                measured = self._naming(tonal, i, v) if measure else None
                named += [(i, naming.value(rate)) for naming in (measured, *NAMINGS) if naming]
        for k, (i, value) in zip(range(candidates.shape[1]), itertools.cycle(named), strict=False):
            value = value.clip(low[:, i], high[:, i])
            np.copyto(candidates[:, k, i], value, where=np.isfinite(value))

    def _naming(self, rows: np.ndarray, i: int, v: _Variable) -> Naming | None:
        """How parameter `i` sets a tone in variable `v`, by calls near the best of some `rows`."""
        for row in rows[:2, None]:
            if naming := self._tuning(row, i, v).naming():
                return naming
        return None

    def _tuning(self, row: np.ndarray, i: int, v: _Variable) -> Tuning:
        table, best = self.table, self.values[row]

        def residuals(sizes: np.ndarray) -> np.ndarray:
            return self._resized(np.repeat(row, len(sizes)), i, sizes)

        swing = np.linalg.norm(table.centred(table.curve(row, best), row))
        return Tuning(residuals, *v.rows(row), abs(best[0, i]), float(swing))

    def _leave_aliases(self, rows: np.ndarray) -> None:
        """Of the frequencies that give the same curve, take the lowest with the start's sign."""
        signs = np.where(self.start[rows] < 0, -1, 1)
        curves = self.table.centred(self.table.curve(rows, self.values[rows]), rows)
        # A flat row says nothing of a parameter's unit.
        clearest = rows[np.argsort(-np.linalg.norm(curves, axis=1) / self.score[rows])]
        for v, i in itertools.product(self.variables, self._shapes):
            if not (naming := self._naming(clearest, i, v)):
                continue
            x, axis = variable = v.rows(rows)
            seen = model_tones(x, axis, self._tone_of(rows, i, naming, variable))[:, :3]
            # A complex tone, or one with no phase, may need the other sign.
            for rate, flip in itertools.product(seen.T, (1, -1)):
                aliased = naming.rate(self.values[rows, i]) * axis.gap[:, 0] > np.pi
                value = flip * signs[:, i] * naming.value(rate)
                self._take_if_level(rows[aliased], i, value[aliased])
            opposed = self.values[rows, i] * signs[:, i] < 0
            self._take_if_level(rows[opposed], i, -self.values[rows[opposed], i])

    def _tone_of(self, rows: np.ndarray, i: int, naming: Naming, v: _Variable) -> np.ndarray:
        """The tone that parameter `i` sets, with no trend and no stronger tone to hide it.

        It is the sign of the curve's slope by the rate, times that sign at a rate near zero. The
        product cancels any envelope, and any phase that another variable sets, as in a plane wave.
        """
        step = 0.1 / v.axis.reach[:, 0]

        def slope(rate: np.ndarray) -> np.ndarray:
            a, b = (self._resized(rows, i, naming.value(rate + k * step)) for k in (0, 1))
            return b - a

        slow = np.nan_to_num(slope(step))
        slow = np.where(slow.any(1, keepdims=True), slow, v.x)  # a bound may keep the rate higher
        return np.nan_to_num(np.sign(slope(naming.rate(self.values[rows, i]))) * np.sign(slow))

    def _resized(self, rows: np.ndarray, i: int, sizes: np.ndarray) -> np.ndarray:
        """The residuals of each row's best point, with parameter `i` at another size."""
        values = self.values[rows]
        values[:, i] = np.copysign(sizes, values[:, i])
        return self.table.residuals(rows, values.clip(*self.table.problem.parameters.limits(rows)))

    def _take_if_level(self, rows: np.ndarray, i: int, value: np.ndarray) -> None:
        """Solve again with parameter `i` at this `value`, and keep the ends that are no worse."""
        parameters = self.table.problem.parameters
        low, high = (side[:, i] for side in parameters.limits(rows))
        if not (allowed := (low <= value) & (value <= high)).any():
            return
        rows = rows[allowed]
        starts = self.values[rows]
        starts[:, i] = value[allowed]
        # It is held at first, or it would wander while the phase is wrong.
        holding = self.options._replace(held=np.arange(starts.shape[1])[None] == i)
        ends = self.table.run(holding, rows, starts)
        # A function may have seemed noisy only because its rate was so high.
        if (ends.status == Status.ILL_CONDITIONED).any() and self.opaque.remeasure(failed=True):
            ends = self.table.run(holding, rows, starts)
        starts = parameters.with_free(starts, ends.x)
        ends = self.table.run(self.options, rows, starts)
        level = ends.norm <= self.score[rows] * (1 + 0.01 / self.table.length)
        self.values[rows[level]] = parameters.with_free(starts, ends.x)[level]
        self.reached[rows[level]] = ends[level]

    def _find_amplitudes(self, row: int, candidates: np.ndarray) -> list[int]:
        """The parameters along which, all together, the curve is straight at several points."""
        parameters = self.table.problem.parameters
        found: list[int] = []
        points = candidates[: max(8, len(candidates) // 8)]
        owners = np.full(len(points), row)
        steps = _inward(points, abs(points) / 2, *parameters.limits(owners))
        centre = self.table.residuals(owners, points)
        for i in parameters.free:
            move = steps * np.isin(np.arange(points.shape[1]), [*found, i])
            near, far = (self.table.residuals(owners, points + k * move) for k in (0.5, 1))
            change, bend = (
                np.linalg.norm(r, axis=1) for r in (far - centre, far - 2 * near + centre)
            )
            rounding = 1e-14 * np.linalg.norm(centre, axis=1)
            if (change > 1e3 * rounding).any() and not (bend > _STRAIGHT * change + rounding).any():
                found.append(i)
        return found

    def _project(self, owners: np.ndarray, candidates: np.ndarray, block: np.ndarray) -> np.ndarray:
        """The misfit of a `block` of candidates, whose amplitudes are set to their best values."""
        values, places = candidates[block], self.amplitudes
        low, high = (side[:, places] for side in self.table.problem.parameters.limits(owners))
        base = values[:, places] = np.clip(0, low, high)
        residuals = self.table.residuals(owners, values)
        if places:
            steps = _inward(base, take(self.scales.height, owners)[:, :1], low, high)
            moves = np.eye(values.shape[1])[places, None] * steps.T[..., None]
            columns = np.stack([self.table.residuals(owners, values + m) for m in moves], 2)
            columns -= residuals[..., None]
            usable = np.isfinite(columns).all((1, 2))
            norms = np.fmax(np.hypot.reduce(columns, 1, keepdims=True), 1e-300)
            unit = np.where(usable[:, None, None], columns / norms, 0)
            shares = -np.matvec(np.linalg.pinv(unit, 1e-7), residuals) / norms[:, 0]
            values[:, places] = np.clip(base + shares * steps, low, high)
            residuals = residuals + np.matvec(columns, (values[:, places] - base) / steps)
        candidates[block] = values
        return np.nan_to_num(np.linalg.norm(residuals, axis=1), nan=np.inf, posinf=np.inf)


def _unstacked(table: SearchTable) -> Iterator[np.ndarray]:
    """Each variable at each point. One array may hold several, along its first or last axis."""
    for raw, x in zip(table.inputs, table.x, strict=True):
        if x is not None:
            yield x
        elif raw.ndim > 2 and min(raw.shape[1], raw.shape[-1]) <= _MOST_STACKED:
            parts = np.unstack(raw, axis=1 if raw.shape[1] <= _MOST_STACKED else -1)
            yield from (x for x in map(table.per_point, parts) if x is not None)


def _guesses(variables: int) -> list[Role]:
    """Nothing known; then by each variable a place, a length, two rates and a frequency."""
    found = [Role(None, 1, shifts=False, periodic=False)] * 2
    *axes, size_of_y = np.eye(variables + 1)
    for powers in axes:
        found += [
            Role(powers, 1, shifts=True, periodic=False),
            Role(powers, 1, shifts=False, periodic=False),
            Role(-powers, 1, shifts=False, periodic=False),
            Role(-powers - size_of_y, 1, shifts=False, periodic=False),
            Role(-powers, 1, shifts=False, periodic=True),
        ]
    return found


def _inward(values: np.ndarray, size: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Steps of up to this `size` towards the side that has more room."""
    above, below = high - values, values - low
    return np.where(above >= below, np.minimum(size, above), -np.minimum(size, below))
