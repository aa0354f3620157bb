"""Finding starts: draw candidates, screen them, run the best as a batch, and draw again."""

from typing import Any

import numpy as np

from jaxfit.backend.devices import on_all_cores, on_cpu
from jaxfit.fitting.chunks import PerFit, take
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.search.candidates import Axis, Draws, Hints, Scales, hints, tones
from jaxfit.fitting.search.conventions import Conventions
from jaxfit.fitting.search.emptiness import is_empty
from jaxfit.fitting.search.screening import Linear
from jaxfit.fitting.search.table import SearchTable
from jaxfit.status import Status

# A job screens this many candidates for one row. Rows with the same x can share far more.
_PER_JOB, _SHARED = 64, 1024
_LEAST_JOBS = 1, 1, 2, 16  # for a row, by the number of parameters to draw
_MOST_JOBS, _JOBS_FOR_ALL = 128, 1024  # in one round: for a row, and for a small batch
_GPU_JOBS = 4095  # in one call: just under a size to which an accelerator's chunks are padded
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
        parameters, count = table.problem.parameters, len(table.y)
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
        self.reached = Estimates.failed(count, len(free), Status.NOT_FINITE)
        self.steps, self.triage, self.confirming = np.zeros(count), triage, False
        self.arrivals = np.zeros(count)  # the finalists that have reached each best point
        self.effort = 1.0  # of the last round, as a part of that for a lone fit

        self.x = [table.per_point(array) for array in table.inputs]
        axes = [
            Axis.of(raw.reshape(len(raw), -1) if x is None else x)
            for raw, x in zip(table.inputs, self.x, strict=True)
        ]
        y = table.per_point(table.y)
        low, high = np.fmin.reduce(y, 1), np.fmax.reduce(y, 1)
        size = np.fmax(np.maximum(-low, high), 1e-100)
        height = np.stack([np.where(high > low, high - low, size), size], 1)
        self.scales = Scales(axes, height, Hints([None] * len(axes), [None] * len(axes)), bounds)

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
                signal = np.nan_to_num(self.table.residuals(rows, self.values[rows]))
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
            x = None if role.variable is None else self.x[role.variable]
            if x is None or not (role.periodic and role.is_location):
                continue
            curve = self.table.centred(self.table.curve(rows, self.values[rows]), rows)
            rates, powers = tones(np.broadcast_to(take(x, rows), curve.shape), curve)
            half = role.factor * np.pi / np.take_along_axis(rates, powers.argmax(1)[:, None], 1)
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

    def _screen(self, rows: np.ndarray, number: int, signal: np.ndarray | None) -> np.ndarray:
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
            candidates = self._drawn(draws, scales, self.start[:1], False)
            return np.stack([table.screen(rows, self.solved, c)[:, 1:] for c in candidates], 1)

        draws = Draws(number, jobs, each, size)
        scales = self.scales.rows(rows)._replace(hints=self._hints(rows, signal))

        @np.errstate(all="ignore")
        def screened(block: np.ndarray) -> np.ndarray:
            drawn = self._drawn(draws, scales.rows(block), self.values[rows[block]], number > 0)
            return table.screen(np.repeat(rows[block], jobs), self.solved, PerFit(drawn))

        most = _JOBS_FOR_ALL if on_cpu() else _GPU_JOBS
        blocks = np.array_split(np.arange(len(rows)), -(-len(rows) * jobs // most))
        # Drawing takes a third of the time, so many blocks share the cores whole.
        found = on_all_cores(screened, blocks) if blocks[2:] else [*map(screened, blocks)]
        # Neighbouring jobs redraw the same parameters, so the finalists stay diverse.
        group = min(4, jobs) if len(self.drawn) < 3 or jobs <= 16 else 2
        best: Any = np.concatenate(found).reshape(len(rows), jobs, -1)[:, : jobs - jobs % group]
        best = best.reshape(len(rows), -1, group, size + 1)
        return np.take_along_axis(best, best[..., :1].argmin(2, keepdims=True), 2)[:, :, 0, 1:]

    def _drawn(self, draws: Draws, scales: Scales, base: np.ndarray, partly: bool) -> np.ndarray:
        """For each row of `base` and each job: all drawn parameters new, or some parts."""
        jobs = len(draws.luck)
        candidates = np.empty((len(base), jobs, draws.hint.size // jobs, base.shape[1]))
        candidates[:] = base[:, None, None]
        for i in self.drawn:
            new: Any = slice(None)
            if partly and len(self.parts) > 1:
                new = (draws.parts(len(self.parts)) & [i in part for part in self.parts]).any(1)
            values = draws.values(i, self.roles[i], scales)
            candidates[..., i][:, new] = values.reshape(-1, *candidates.shape[1:3])[:, new]
        return candidates.reshape(-1, *candidates.shape[2:])

    def _hints(self, rows: np.ndarray, signal: np.ndarray | None) -> Hints:
        wanted = [self.roles[i] for i in self.drawn]
        if signal is not None:
            return hints(signal, [None if x is None else take(x, rows) for x in self.x], wanted)
        whole = self.table.whole or self.table
        x = [None if (a := whole.per_point(raw)) is None else take(a, rows) for raw in whole.inputs]
        return hints(
            whole.centred(np.nan_to_num(take(whole.per_point(whole.y), rows)), rows), x, wanted
        )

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
        np.add.at(self.arrivals, owners, score < self.score[owners] * (1 + 1e-4))
        self.reached[better] = ends[best]
        self.steps[better] += ends.steps[best]

    def _explained(self, rows: np.ndarray, residuals: np.ndarray, limit: Any) -> np.ndarray:
        """Whether each fit has converged, and left no pattern from one point to the next."""
        exact = np.linalg.norm(residuals, axis=1) <= 1e-12 * self.table.magnitude(rows)
        return exact | self._white(rows, residuals, limit) & self.reached.converged[rows]

    def _is_empty(self, rows: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        # The candidates may all have missed the frequency of a tone.
        white = self._white(rows, residuals, 3) if self.periodic else True
        return white & is_empty(self.table, rows, residuals)

    def _white(self, rows: np.ndarray, values: np.ndarray, limit: Any) -> np.ndarray:
        """Whether the score for a pattern from one point to the next is within `limit`."""
        squares, values = np.sum(values**2, 1), self.table.in_order(values, rows)
        likeness = np.einsum("ij,ij->i", values[:, 1:], values[:, :-1])
        points = np.count_nonzero(values, axis=1)
        white = likeness * np.sqrt(points) <= limit * squares
        if self.periodic or self.table.anatomy.opaque:  # a missed tone need not be smooth
            strongest = abs(np.fft.rfft(values, 2 * values.shape[1])).max(1)
            white &= strongest**2 <= (np.log(points + 1) + 2 * limit) * squares
        return white
