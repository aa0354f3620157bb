"""A global fit, by variable projection: the batch solves each row with the shared values fixed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backend.compile import jit
from jaxfit.fitting.batch import Batch
from jaxfit.fitting.data import Column, filled
from jaxfit.fitting.estimate import estimate
from jaxfit.fitting.kernel import (
    NOISE,
    NORM,
    ORIGIN,
    RANK,
    ROUNDING,
    STATUS,
    STEPS,
    Origin,
    Pass,
    Vectors,
    summarise,
    summary_width,
)
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.fitting.passes import settle
from jaxfit.fitting.schur import Complement, Linearised
from jaxfit.fitting.single import OneCurve, solve_one
from jaxfit.fitting.starts import solve_batch
from jaxfit.solvers import LevenbergMarquardt, residuals
from jaxfit.status import Status

# Each step, and so each further digit, costs a fit of the whole batch.
_MOST_STEPS, _TOLERANCE, _DAMPING = 200, 1e-6, 1e-6
_FRESH_ROUNDS, _MOST_ROUNDS = 3, 12
_SAMPLE, _JUDGES, _POOLED = 8, 64, 1024  # rows


def shared_names(shared: str | Iterable[str], parameters: Parameters, loss: str) -> tuple[str, ...]:
    """Check `shared`, and put it in the parameters' order."""
    wanted, names = [shared] if isinstance(shared, str) else list(shared), parameters.names
    if wanted and loss not in ("l2", "poisson"):
        raise ValueError(f'shared needs the "l2" or "poisson" loss, not {loss!r}')
    for name in wanted:
        if name not in names:
            raise ValueError(f"shared names {name!r}, but the parameters are {', '.join(names)}")
        if names.index(name) not in parameters.free:
            raise ValueError(f"{name} is both shared and fixed: choose one")
        bounds = parameters.bounds
        if bounds is not None and (bounds != bounds[:1])[..., names.index(name)].any():
            raise ValueError(f"{name} is shared, so its bounds must be the same for every fit")
    return tuple(name for name in names if name in wanted)


class _Point(NamedTuple):
    """Rows, each fitted at the same shared values."""

    values: np.ndarray  # of all parameters
    summary: np.ndarray  # on the rows' own parameters
    complement: Complement


class GlobalFit:
    """Rows with some parameters `shared`, and the others their `own`."""

    def __init__(self, fits: Batch, shared: tuple[str, ...], careful: Pass) -> None:
        self.parameters, self.careful = fits.parameters, careful
        self.shared = [self.parameters.names.index(name) for name in shared]
        self.own = [i for i in self.parameters.free if i not in self.shared]
        # A row needs only enough points for its own parameters.
        self.fits = Batch(fits.curve, self.parameters._replace(free=(*self.own,)), fits.observed)
        every = np.arange(len(self.fits.points))
        start = np.broadcast_to(self.parameters.start, (len(every), len(self.parameters.names)))
        self.rows = every[self._linearise(every, start).points > 0]
        self.start = start[self.rows]

    def solve(self) -> tuple[np.ndarray, int]:
        """Every row's summary, whose rank is of its own parameters, and that of the shared ones."""
        summary = np.full((len(self.fits.points), summary_width(len(self.parameters.free))), np.nan)
        summary[:, STATUS], rank = Status.BAD_DATA, 0
        if self.rows.size:
            given = np.median(self.start[:, self.shared], 0)
            complete = set(self.shared).isdisjoint(self.parameters.missing or ())
            found, rank = self._from(given if complete else self._sampled_start(given))
            if complete and not _converged(found).any():
                rescued = self._from(self._sampled_start(given))
                rescued[0][:, ORIGIN] = Origin.RESCUE
                found, rank = rescued if _converged(rescued[0]).any() else (found, rank)
            summary[self.rows] = found
        return summary, rank

    def _from(self, shared: np.ndarray) -> tuple[np.ndarray, int]:
        """Descend on the rows that converge, until none has to leave and none can do better."""
        values, each = self._fit_own(self.rows, self._with(self.start, shared), afresh=True)
        summary = np.full((len(each), summary_width(len(self.parameters.free))), np.nan)
        status, steps, rank = Status.STALLED, 0, 0
        for number in range(_MOST_ROUNDS):
            if not (kept := _converged(each)).any():
                break
            common, end = self._settle(self.rows[kept], values[kept])
            values[kept], each[kept], steps = end.values, end.summary, steps + common[STEPS]
            steady = _converged(end.summary).all()
            if number < _FRESH_ROUNDS:  # poor shared values may have failed or misled a row
                start = self._with(self.start, end.values[0, self.shared])
                again, fresh = self._fit_own(self.rows, start, afresh=True)
                lower = fresh[:, NORM] < each[:, NORM] * (1 - 1e-6) - 100 * fresh[:, ROUNDING]
                better = _converged(fresh) & (lower | ~_converged(each))
                values[better], each[better] = again[better], fresh[better]
                steady &= not better.any()
            if steady:
                if (status := common[STATUS]) == Status.CONVERGED:
                    summary[kept], rank = self._joined(common, end)
                break
        summary[:, STATUS] = np.where(_converged(each), status, each[:, STATUS])
        summary[:, STEPS] = steps
        return summary, rank

    def _settle(self, rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, _Point]:
        """The summary of the shared parameters, with the usual restart and test for a plateau."""
        start, bounds = values[:1, self.shared], np.outer([-np.inf, np.inf], [1] * len(self.shared))
        if self.parameters.bounds is not None:
            bounds = self.parameters.bounds[0][:, self.shared]
        ends: dict[bytes, _Point] = {}

        def run(how: Pass, _: np.ndarray, starts: np.ndarray) -> np.ndarray:
            found = np.zeros((len(starts), summary_width(start.size)))
            found[:, STATUS] = Status.ILL_CONDITIONED  # there is no fast setting
            for i, shared in enumerate(starts if how.careful else ()):
                steps = min(how.max_steps, _MOST_STEPS)
                found[i], end = self._descend(rows, self._with(values, shared), bounds, steps)
                if steps:
                    ends[Vectors.of(found[i], start.size).x.tobytes()] = end
            return found

        alone = Parameters((), (*range(start.size),), start, bounds[None], None)
        (summary,) = settle(run, alone, np.zeros(1, int), self.careful)
        return summary, ends[Vectors.of(summary, start.size).x.tobytes()]

    def _descend(
        self, rows: np.ndarray, values: np.ndarray, bounds: np.ndarray, max_steps: int
    ) -> tuple[np.ndarray, _Point]:
        solver = LevenbergMarquardt(max_steps=max_steps, tolerance=_TOLERANCE, damping=_DAMPING)
        state, here = _begin(solver, values[0, self.shared]), None
        while True:
            trial = np.asarray(state.trial)
            values, each = self._fit_own(rows, self._with(here.values if here else values, trial))
            own, linearised = Vectors.of(each, len(self.own)), self._linearise(rows, values)
            with np.errstate(all="ignore"):  # a trial that is not finite is rejected
                complement = Complement.of(linearised, np.isnan(own.unit_stderr))
                # The own parameters add to the rounding, but huge ones must not excuse a bad fit.
                terms = np.sum(abs(own.x) * complement.norms, 1)
                terms = linearised.magnitude + np.minimum(terms, 1e8 * linearised.magnitude)
            each[:, NORM], own_rank = linearised.size, each[:, RANK].sum()
            spare = linearised.points.sum() - own_rank
            state, answer = _advance(
                solver, state, complement.triangle, spare, (*bounds,), np.hypot.reduce(terms)
            )
            if here is None or np.array_equal(state.x, trial):
                here = _Point(values, each, complement)
            if (summary := np.array(answer))[STATUS] != Status.RUNNING:
                summary[RANK] += here.summary[:, RANK].sum()
                if spare < len(trial):
                    summary[STATUS] = Status.BAD_DATA
                return summary, here

    def _fit_own(
        self, rows: np.ndarray, values: np.ndarray, afresh: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new values and the summary. Only a fit `afresh` may search."""
        if self.own:
            fits, order = self._batch(rows, values, self.own), np.arange(len(rows))
            how = self.careful
            summary = (
                solve_batch(fits, how) if afresh else estimate(fits, fits.parameters, order, how)
            )
            values[:, self.own] = Vectors.of(summary, len(self.own)).x
        else:
            summary = np.zeros((len(rows), summary_width(0)))
            summary[:, NORM] = self._linearise(rows, values).size
            summary[~np.isfinite(summary[:, NORM]), STATUS] = Status.NOT_FINITE
        return values, summary

    def _sampled_start(self, given: np.ndarray) -> np.ndarray:
        """Of `given` and the values that some rows choose, what suits those rows best."""
        y = filled(self.fits.observed.y)[self.rows]
        ranges = np.subtract(np.fmax.reduce(y, 1), np.fmin.reduce(y, 1), dtype=float)

        def strongest(count: int) -> np.ndarray:
            """Mostly the rows with the most signal, which will count for most."""
            ranks = np.unique(((len(ranges) - 1) * np.linspace(0, 0.9, count) ** 2).round())
            return np.argsort(-ranges)[ranks.astype(int)]

        sample, free = strongest(_SAMPLE), list(self.parameters.free)
        places = [*map(free.index, self.shared)]
        fits = self._batch(self.rows[sample], self.start[sample], free)
        alone = solve_batch(fits, self.careful)
        found, errors = (vector[:, places] for vector in Vectors.of(alone, len(free))[:2])
        with np.errstate(all="ignore"):
            alike = abs(found - found[:, None]) <= 4 * errors * alone[:, NOISE, None]
            precise = _converged(alone) & (4 * errors * alone[:, NOISE, None] < abs(found)).all(1)
        if (alike.all(2) & precise).sum(1).max() <= len(sample) / 2 and self.fits.curve.pointwise:
            # Each row shows too little alone, so fit many as one curve.
            pooled = Vectors.of(self._pooled(strongest(_POOLED)), len(free)).x[places]
            found, sample = np.vstack([found, pooled]), strongest(_JUDGES)
        candidates = np.vstack([found[np.isfinite(found).all(1)], given])
        each = np.tile(sample, len(candidates))
        values = self._with(self.start[each], np.repeat(candidates, len(sample), 0))
        sizes = self._fit_own(self.rows[each], values, afresh=True)[1][:, NORM]
        sizes = sizes.reshape(len(candidates), -1)
        failed = ~np.isfinite(sizes)
        totals = np.hypot.reduce(np.where(failed, 0, sizes), 1)
        return candidates[np.lexsort((totals, failed.sum(1)))[0]]

    def _pooled(self, sample: np.ndarray) -> np.ndarray:
        """The summary of one fit to these rows, with every parameter shared."""
        (x, y, roots), _ = self.fits.read(self.rows[sample], len(sample))
        curve, first = self.fits.curve, self.parameters.rows(self.rows[sample[:1]])
        inputs = [*(a.reshape(len(a), -1) for a in x), *curve.captured]
        return solve_one(OneCurve(curve, inputs, y, roots), first, self.careful)

    def _joined(self, common: np.ndarray, end: _Point) -> tuple[np.ndarray, int]:
        rank, order = (
            int(common[RANK] - end.summary[:, RANK].sum()),
            np.argsort(self.own + self.shared),
        )
        own, shared = Vectors.of(end.summary, len(self.own)), Vectors.of(common, len(self.shared))
        joint = end.complement.joint(own, shared, rank)
        head = end.summary[:, : summary_width(0)].copy()
        head[:, NOISE] = common[NOISE]
        correlation = joint.correlation[:, order][..., order].reshape(len(head), -1)
        return np.hstack([head, *(vector[:, order] for vector in joint[:3]), correlation]), rank

    def _batch(self, rows: np.ndarray, values: np.ndarray, free: list[int]) -> Batch:
        """Those rows as a batch of their own, which starts from `values`."""

        def part(source: Column, pick: Callable[..., np.ndarray] = take) -> Column:
            mask = None if source.mask is None else pick(source.mask, rows)
            return Column(source.name, pick(source.values, rows), mask)

        (y, x, spread, *_), bounds = self.fits.observed, self.parameters.bounds
        observed = self.fits.observed._replace(
            y=part(y, operator.getitem),
            x=[*map(part, x)],
            spread=spread and part(spread),
        )
        parameters = self.parameters._replace(
            free=(*free,),
            start=values,
            bounds=None if bounds is None else take(bounds, rows),
            invalid=None,
            missing=tuple(i for i in self.parameters.missing or () if i in free),
        )
        return Batch(self.fits.curve, parameters, observed)

    def _linearise(self, rows: np.ndarray, values: np.ndarray) -> Linearised:
        return Linearised.at(self.fits, self.own + self.shared, self.careful.loss, rows, values)

    def _with(self, values: np.ndarray, shared: Any) -> np.ndarray:
        values = values.copy()
        values[:, self.shared] = shared
        return values


def _converged(summary: np.ndarray) -> np.ndarray:
    return summary[:, STATUS] == Status.CONVERGED


@jit()
def _begin(solver: LevenbergMarquardt, start: Any) -> Any:
    return solver.init(residuals.Linearised(count=0), start)


@jit()
def _advance(solver: LevenbergMarquardt, state: Any, triangle: Any, *fields: Any) -> Any:
    count, bounds, magnitude = fields
    problem = residuals.Linearised(
        count=count, bounds=bounds, magnitude=magnitude, linearisation=triangle
    )
    state = solver.step(problem, state)
    return state, summarise(problem, state)
