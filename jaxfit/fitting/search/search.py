"""Finding starts: draw candidates, screen them, run the best as a batch, and draw again."""

from typing import Any

import numpy as np

from jaxfit.fitting.chunks import PerFit, take
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.resident import estimates_type
from jaxfit.fitting.search.candidates import (
    Axis,
    Drawing,
    Draws,
    Form,
    Hints,
    Scales,
    extremes,
    hints,
    tones,
)
from jaxfit.fitting.search.conventions import Conventions
from jaxfit.fitting.search.emptiness import is_empty
from jaxfit.fitting.search.rows import Rows
from jaxfit.fitting.search.screening import Linear
from jaxfit.fitting.search.table import SearchTable
from jaxfit.status import Status

# A job screens this many candidates for one row. Rows with the same x can share far more.
_PER_JOB, _SHARED = 64, 1024
_LEAST_JOBS = 1, 1, 2, 16  # for a row, by the number of parameters to draw
_MOST_JOBS, _JOBS_FOR_ALL = 128, 1024  # in one round: for a row, and for a small batch
_MOST_ON_HOST = 2 * _JOBS_FOR_ALL  # compiled code draws more jobs, of which a row has the least
FEW_ROWS, _MANY_ROWS = 16, 256
_MOST_ROUNDS = 24
_ARRIVALS = 4  # finalists that reach one minimum, after which a lower one is unlikely
_DESCENT = SolveOptions(LEAST_SQUARES, max_steps=40, tolerance=1e-3)


class Search:
    """The lowest sum of squares that each row of a table can be brought to.

    Attributes:
        values: All parameters at that point, or the table's start where none was finite.
        reached: The solve that reached it.
        exchangeable: As in `Conventions`.
    """

    def __init__(self, table: SearchTable, missing: tuple[int, ...], triage: bool = False) -> None:
        parameters, count = table.problem.parameters, table.count
        anatomy, free, bounds = table.anatomy, parameters.free, parameters.bounds
        self.table, self.rows, self.options = table, np.arange(count), _DESCENT
        self.linear, self.roles, self.parts = (
            anatomy.linear,
            anatomy.roles,
            anatomy.parts_of(missing),
        )
        self.drawn = [i for i in missing if i not in self.linear]
        self.solved = Linear.of(anatomy)
        self.periodic = any(self.roles[i].is_frequency for i in self.drawn)
        self.start = parameters.starts(self.rows)
        self.values, self.score = self.start.copy(), np.full(count, np.inf)
        self.reached = estimates_type().failed(count, len(free), Status.NOT_FINITE)
        self.steps, self.triage, self.confirming = np.zeros(count), triage, False
        self.arrivals = np.zeros(count)  # the finalists that have reached each best point
        self.effort = 1.0  # of the last round, as a part of that for a lone fit
        axes, height = table.reduce(_extents, self.rows)
        self.scales = Scales(axes, height, Hints([None] * len(axes), [None] * len(axes)), bounds)

    @property
    def x(self) -> list[Any]:
        return self.table.x

    def run(self, rows: np.ndarray) -> None:
        """Search in rounds, until a row has gone several without gain or looks like noise."""
        idle = np.zeros(len(self.rows), int)
        simple = len(self.drawn) <= 1 and not self.periodic
        patience = 0 if not self.drawn else 1 if simple else 2 + len(self.parts)
        is_thorough, signal = self.periodic or len(self.rows) <= FEW_ROWS, None
        for number in range(_MOST_ROUNDS):
            if not rows.size:
                break
            before = self.score[rows]
            self._descend(rows, self._screen(rows, number, signal))
            idle[rows] = np.where(self.score[rows] < before * (1 - 1e-4), 0, idle[rows] + 1)
            lucky = self._is_lucky(rows, idle[rows])
            rows, lucky = (a[lucky | (idle[rows] < patience)] for a in (rows, lucky))
            if rows.size:
                signal = self.table.signal(rows, self.values[rows])
                enough = 0 if simple else 2 if is_thorough else len(self.parts) > 1
                # Among many rows some show a weak pattern by chance. One idle round settles those.
                limit = np.where(self.triage & (idle[rows] > 0), 3, 2)
                explained = self._explained(rows, signal, limit)
                going = lucky | (idle[rows] < enough) | ~explained
                self.confirming = (explained & ~lucky).all()
                if self.triage and (left := np.flatnonzero(going)).size:
                    going[left] = ~self._is_empty(rows[left], signal[left])
                rows, signal = rows[going], signal[going]
        found = np.flatnonzero(self.score < np.inf)
        self._try_next_fringes(found)
        conventions = Conventions(self.table, found, self.values[found])
        self.values[found] = conventions.apply(self.scales.rows(found).axes)
        self.exchangeable = conventions.exchangeable
        self.reached.steps = self.steps

    def _try_next_fringes(self, rows: np.ndarray) -> None:
        """A wave packet that is half a period out of place fits nearly as well, upside down."""
        for i in self.drawn if rows.size else ():
            role = self.roles[i]
            if not (role.periodic and role.is_location):
                continue
            rate = self.table.reduce(_strongest, rows, self.values[rows], variable=role.variable)
            if rate is None:
                continue
            half = role.factor * np.pi / rate
            moved = np.repeat(self.values[rows, None], 2, 1)
            moved[..., i] += half * [-1, 1]
            moved[..., list(self.linear)] = 0
            low, high = self.table.problem.parameters.limits(rows)
            self._descend(rows, moved.clip(low[:, None], high[:, None]))

    def _is_lucky(self, rows: np.ndarray, idle: np.ndarray) -> np.ndarray:
        """Whether few finalists have reached a best minimum, so that a lower one may be unseen.

        A periodic model has very many minima, and a wrong one can leave what looks like noise. So
        a row of a batch may then take as many candidates as a lone fit would.
        """
        return self.periodic & (self.arrivals[rows] < _ARRIVALS) & (idle * self.effort < 2)

    def _screen(self, rows: np.ndarray, number: int, signal: Any) -> np.ndarray:
        """The most promising candidates of each row: shape (rows, finalists, parameters)."""
        size, table = self.values.shape[1], self.table
        least = _LEAST_JOBS[min(3, len(self.drawn) + self.periodic)]
        most = min(_MOST_JOBS, 16 * least, _MOST_JOBS * 512 // table.length) if self.drawn else 1
        most, each = (
            (least, _PER_JOB // 4) if table.problem.curve.program.calls_host else (most, _PER_JOB)
        )
        # A round that only confirms a sound fit needs fewer candidates than one that must find it.
        jobs = max(least, min(most // (4 if self.confirming else 1), _JOBS_FOR_ALL // len(rows)))
        self.effort = jobs / most
        held = np.delete(self.start, [*self.drawn, *self.linear], 1)
        shared = table.shares_all_but_y and (held == held[0]).all()
        if shared and signal is None and len(rows) > _MANY_ROWS and not self.periodic:
            scales = self.scales._replace(height=np.median(self.scales.height, 0)[None])
            draws = Draws(number, max(1, least // 8), min(_SHARED, 128 * least**2), size)
            candidates = self._drawing(draws, scales, self.start[:1], False).candidates()
            return np.stack([table.screen(rows, self.solved, c)[:, 1:] for c in candidates], 1)

        draws = Draws(number, jobs, each, size)
        scales = self.scales.rows(rows)._replace(hints=self._hints(rows, signal))
        drawing = self._drawing(draws, scales, self.values[rows], number > 0)
        is_many = len(rows) * jobs > _MOST_ON_HOST and bool(self.drawn)
        drawn = drawing if is_many else PerFit(drawing.candidates())
        found = table.screen(np.repeat(rows, jobs), self.solved, drawn)
        # Neighbouring jobs redraw the same parameters, so the finalists stay diverse.
        group = min(4, jobs) if len(self.drawn) < 3 or jobs <= 16 else 2
        best: Any = found.reshape(len(rows), jobs, -1)[:, : jobs - jobs % group]
        best = best.reshape(len(rows), -1, group, size + 1)
        return np.take_along_axis(best, best[..., :1].argmin(2, keepdims=True), 2)[:, :, 0, 1:]

    def _drawing(self, draws: Draws, scales: Scales, base: np.ndarray, partly: bool) -> Drawing:
        """For each row of `base` and each job: all drawn parameters new, or some parts."""
        is_new = np.ones(draws.luck.shape, bool)
        if partly and len(self.parts) > 1:
            members = [[i in part for i in range(base.shape[1])] for part in self.parts]
            is_new = draws.parts(len(self.parts)) @ np.array(members)
        return Drawing({i: self.roles[i] for i in self.drawn}, draws, is_new, scales, base)

    def _hints(self, rows: np.ndarray, signal: Any) -> Hints:
        table = self.table.whole or self.table if signal is None else self.table
        forms = tuple(Form.of(self.roles[i]) for i in self.drawn)
        return table.reduce(_hints, rows, signal, forms=forms)

    def _descend(self, rows: np.ndarray, finalists: np.ndarray) -> None:
        """Run the finalists, and any best point that is still on its way. Keep the lowest."""
        unfinished = rows[self.reached.status[rows] == Status.MAX_STEPS]
        owners = np.concatenate([np.repeat(rows, finalists.shape[1]), unfinished])
        starts = np.concatenate(
            [finalists.reshape(-1, finalists.shape[2]), self.values[unfinished]]
        )
        ends = self.table.run(self.options, owners, starts)
        slopeless = (ends.status == Status.NOT_FINITE) & np.isfinite(ends.norm)
        if slopeless.mean() > 0.5 and not self.options.finite_difference_fallback:
            self.options = self.options._replace(finite_difference_fallback=True)
            ends = self.table.run(self.options, owners, starts)
        starts = self.table.problem.parameters.with_free(starts, ends.x)
        score = np.maximum(ends.norm, 1e-13 * self.table.magnitude(owners)) + 1e-300
        # A minimum beats a point on its way to infinity that is within a standard error of it.
        score *= 1 + (~ends.converged) * 0.5 / self.table.length
        order = np.lexsort((score, owners))
        best = order[np.flatnonzero(np.diff(owners[order], prepend=-1))]
        best = best[score[best] < self.score[owners[best]] * (1 - 1e-7)]
        better = owners[best]
        self.arrivals[better] *= score[best] > self.score[better] * (1 - 1e-4)
        self.values[better], self.score[better] = starts[best], score[best]
        arrived = owners[score < self.score[owners] * (1 + 1e-4)]
        self.arrivals += np.bincount(arrived, minlength=len(self.arrivals))
        self.reached[better] = ends[best]
        self.steps[better] += ends.steps[best]

    def _explained(self, rows: np.ndarray, signal: Any, limit: np.ndarray) -> np.ndarray:
        """Whether each fit has converged, and left no pattern from one point to the next."""
        white, exact = self._whiteness(rows, signal, limit)
        return exact | white & self.reached.converged[rows]

    def _is_empty(self, rows: np.ndarray, signal: Any) -> np.ndarray:
        # The candidates may all have missed the frequency of a tone.
        white = self._whiteness(rows, signal, np.full(len(rows), 3))[0] if self.periodic else True
        return white & is_empty(self.table, rows, signal)

    def _whiteness(self, rows: np.ndarray, signal: Any, limit: np.ndarray) -> Any:
        tonal = self.periodic or self.table.anatomy.opaque
        return self.table.reduce(_whiteness, rows, signal, limit, tonal=tonal)


# These are reductions, which run where the points are.


def _extents(table: Rows, rows: Any) -> tuple[list[Axis], Any]:
    """The axes and the heights of `Scales`, for all of the rows."""
    axes = [
        Axis.of(raw.reshape(len(raw), -1) if x is None else x)
        for raw, x in zip(table.inputs, table.x, strict=True)
    ]
    xp, (low, high) = table.xp, extremes(table.per_point(table.y))
    size = xp.fmax(xp.maximum(-low, high), 1e-100)
    return axes, xp.hstack([xp.where(high > low, high - low, size), size])


def _hints(table: Rows, rows: Any, signal: Any, forms: tuple[Form, ...]) -> Hints:
    """With no `signal`, all of y is still to be explained."""
    if signal is None:
        signal = table.centred(table.xp.nan_to_num(take(table.per_point(table.y), rows)), rows)
    x = [None if a is None else take(a, rows) for a in table.x]
    return hints(signal, x, [form.role() for form in forms])


def _strongest(table: Rows, rows: Any, values: Any, variable: int) -> Any:
    """The angular rate of each curve's strongest tone, if the `variable` lines up with it."""
    if (x := table.x[variable]) is None:
        return None
    xp, curve = table.xp, table.centred(table.curve(rows, values), rows)
    rates, powers = tones(xp.broadcast_to(take(x, rows), curve.shape), curve)
    return xp.take_along_axis(rates, powers.argmax(1)[:, None], 1)


def _whiteness(table: Rows, rows: Any, signal: Any, limit: Any, tonal: bool) -> tuple[Any, Any]:
    """Whether each row's score for a pattern is within its `limit`, and whether it is exact."""
    xp, values = table.xp, table.in_order(signal, rows)
    squares, likeness = xp.vecdot(values, values), xp.vecdot(values[:, 1:], values[:, :-1])
    points = xp.count_nonzero(values, axis=1)
    white = likeness * xp.sqrt(points) <= limit * squares
    if tonal:  # a missed tone need not be smooth
        strongest = abs(xp.fft.rfft(values, 2 * table.length)).max(1)
        white &= strongest**2 <= (xp.log(points + 1) + 2 * limit) * squares
    return white, xp.sqrt(squares) <= 1e-12 * table.magnitude(rows)
