"""A global fit, by variable projection: the batch solves each row with the shared values fixed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backend.compile import jit
from jaxfit.backend.tracing.smooth import are_smooth
from jaxfit.fitting.checks import LIMITS
from jaxfit.fitting.chunks import with_fit_axis
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates, Origin
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.execute.kernel import summarise
from jaxfit.fitting.execute.stream import executor_for_one
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.bias import Rows, correction
from jaxfit.fitting.strategy.local import Local
from jaxfit.fitting.strategy.sampling import fit_from
from jaxfit.fitting.strategy.schur import Complement, RowFactors
from jaxfit.fitting.strategy.steps import solve
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.solvers.residuals import Linearised
from jaxfit.status import Status

# Each step, and so each further digit, costs a fit of the whole batch.
_MOST_STEPS, _TOLERANCE, _DAMPING = 200, 1e-6, 1e-6
_FRESH_ROUNDS, _MOST_ROUNDS = 3, 12
_SAMPLE, _JUDGES, _POOLED = 8, 64, 1024  # rows


def shared_names(shared: str | Iterable[str], problem: Problem) -> tuple[str, ...]:
    """Check `shared`, and put it in the parameters' order."""
    wanted, (_, data, parameters) = [shared] if isinstance(shared, str) else list(shared), problem
    if wanted and not data.noise.smooth:
        raise ValueError(f'shared needs a smooth loss, such as "huber", not {data.noise.name!r}')
    names, bounds = parameters.names, parameters.bounds
    for name in wanted:
        if name not in parameters.all_names:
            raise ValueError(f"shared names {name!r}, but the parameters are {', '.join(names)}")
        if name not in names or names.index(name) not in parameters.free:
            raise ValueError(
                f"{name} is both shared and {'fixed' if name in names else 'tied'}: choose one"
            )
        if bounds is not None and (bounds != bounds[:1])[..., names.index(name)].any():
            raise ValueError(f"{name} is shared, so its bounds must be the same for every fit")
    return tuple(name for name in names if name in wanted)


_DOUBTFUL_SHARE = 0.2  # of the rows


class _Point(NamedTuple):
    """Rows, each fitted at the same shared values."""

    values: np.ndarray  # of all independent parameters
    own: Estimates  # of each row's own parameters
    complement: Complement


class GlobalFit:
    """The rows of a problem, with some parameters `shared` and the others their `own`."""

    def __init__(self, problem: Problem, shared: tuple[str, ...], options: SolveOptions) -> None:
        self.problem, self.names, parameters = problem, shared, problem.parameters
        self.options, self.check = options._replace(check=False), options.check
        self.shared = [parameters.names.index(name) for name in shared]
        self.own = [i for i in parameters.free if i not in self.shared]
        # A row needs only enough points for its own parameters.
        self.executor = BatchExecutor(
            problem._replace(parameters=parameters._replace(free=(*self.own,)))
        )
        every = np.arange(problem.fit_count)
        self.rows = every[self.factors(every, parameters.starts(every)).points > 0]
        self.start = parameters.starts(self.rows)

    def solve(self) -> tuple[Estimates, int]:
        """Every row's estimates, with the rank of its own parameters, and the shared rank."""
        parameters, rank = self.problem.parameters, 0
        every = Estimates.failed(self.problem.fit_count, len(parameters.free), Status.BAD_DATA)
        if self.rows.size:
            given = np.median(self.start[:, self.shared], 0)
            complete = set(self.shared).isdisjoint(parameters.missing)
            found, rank = self._from(given if complete else self._sampled_start(given))
            if complete and not np.isin(found.status, [Status.CONVERGED, Status.BIASED]).any():
                rescued, rescued_rank = self._from(self._sampled_start(given))
                if rescued.converged.any():
                    found, rank, rescued.origin = rescued, rescued_rank, Origin.RESCUE
            every[self.rows] = self._scored(found)
            if complete and self.check and found.converged.any():
                every[self.rows], rank = self._reconsidered(found, rank, given)
        every.points, every.constant = self.executor.likelihood_terms()
        return every, rank

    def shared_start(self) -> np.ndarray:
        """The given start of the shared parameters, or else one that the rows choose."""
        given = np.median(self.start[:, self.shared], 0)
        complete = set(self.shared).isdisjoint(self.problem.parameters.missing)
        return given if complete else self._sampled_start(given)

    def restarted(
        self, values: np.ndarray, held: Any = None, *, options: Any = None, search: bool = False
    ) -> GlobalFit:
        """The fit of every row from `values`, of which the `held` ones stay as they are.

        With `search`, the starts that were missing are still taken to be.
        """
        options = options or self.options._replace(check=self.check)
        return GlobalFit(_started(self.problem, values, held, search), self.names, options)

    def least(self, rows: np.ndarray, values: np.ndarray, held: Any) -> tuple[float, np.ndarray]:
        """The least norm of `rows` from `values`, some of which are `held`, and where it lies."""
        fit = GlobalFit(_started(self.problem.take(rows), values, held), self.names, self.options)
        descent = _SharedDescent(fit, np.arange(len(rows)), values)
        _, end = descent.descend(values[0, self.shared], _MOST_STEPS)
        return np.nan_to_num(np.hypot.reduce(end.own.norm), nan=np.inf, posinf=np.inf), end.values

    def _scored(self, found: Estimates) -> Estimates:
        if self.check and (rows := self.rows[found.converged]).size:
            parameters = self.problem.parameters
            values = parameters.with_free(parameters.starts(rows), found.x[found.converged])
            executor = self.executor if self.own else BatchExecutor(self.problem)
            options = self.options._replace(max_steps=0, check=True)
            found.scores[found.converged] = executor.run(options, rows, values).scores
        return found

    def _reconsidered(
        self, found: Estimates, rank: int, given: np.ndarray
    ) -> tuple[Estimates, int]:
        """If many rows are left with structure, try what some of them choose with no start."""

        def structured(fits: Estimates) -> Any:
            return np.mean(fits.structure[fits.converged] > LIMITS["structure"])

        if structured(found) < _DOUBTFUL_SHARE:
            return found, rank
        start, parameters = self._sampled_start(given, afresh=True), self.problem.parameters
        own = parameters.with_free(self.start[:1], found.x[found.converged][:1])[0, self.shared]
        if np.allclose(start, own, rtol=0.1, atol=0):
            return found, rank
        new, new_rank = self._from(start)
        if (both := found.converged & self._scored(new).converged).any():
            old_size, new_size = (np.hypot.reduce(fits.norm[both]) for fits in (found, new))
            clean = structured(new) < structured(found) / 2
            explains_more = np.median(new.explained[both]) > 2 * np.median(found.explained[both])
            if new_size < 0.99 * old_size and (clean or explains_more):
                new.origin = Origin.BETTER
                return new, new_rank
        return found, rank

    def factors(self, rows: np.ndarray, values: np.ndarray) -> RowFactors:
        noise, free = self.options.noise, self.own + self.shared
        return RowFactors.at(self.executor, noise, free, rows, values, self.options.tuning)

    def with_shared(self, values: np.ndarray, shared: Any) -> np.ndarray:
        values = values.copy()
        values[:, self.shared] = shared
        return values

    def fit_own(
        self, rows: np.ndarray, values: np.ndarray, afresh: bool = False
    ) -> tuple[np.ndarray, Estimates]:
        """The new values and the estimates. Only a fit `afresh` may search."""
        if not self.own:
            found = Estimates.zeros(len(rows), 0)
            found.norm = self.factors(rows, values).size
            found.status[~np.isfinite(found.norm)] = Status.NOT_FINITE
        elif afresh:
            found = solve(self._batch(rows, values, self.own), self.options)
        else:
            found = fit_from(self.executor, self.options, rows, values)
        return self.executor.problem.parameters.with_free(values, found.x), found

    def _from(self, shared: np.ndarray) -> tuple[Estimates, int]:
        """Descend on the rows that converge, until none has to leave and none can do better."""
        values, own = self.fit_own(self.rows, self.with_shared(self.start, shared), afresh=True)
        found = Estimates.failed(len(own), len(self.problem.parameters.free), Status.STALLED)
        status, steps = Status.STALLED, 0
        for number in range(_MOST_ROUNDS):
            if not (kept := own.converged).any():
                break
            common, end = _SharedDescent(self, self.rows[kept], values[kept]).solve()
            values[kept], own[kept], steps = end.values, end.own, steps + common.steps
            steady = end.own.converged.all()
            if number < _FRESH_ROUNDS:  # poor shared values may have failed or misled a row
                start = self.with_shared(self.start, end.values[0, self.shared])
                again, fresh = self.fit_own(self.rows, start, afresh=True)
                lower = fresh.norm < own.norm * (1 - 1e-6) - 100 * fresh.rounding
                better = fresh.converged & (lower | ~own.converged)
                values[better], own[better] = again[better], fresh[better]
                steady &= not better.any()
            if steady:
                if (status := common.status) == Status.CONVERGED:
                    common.steps = steps
                    return self._finish(common, _Point(values, own, end.complement))
                break
        found.status, found.steps = np.where(own.converged, status, own.status), steps
        return found, 0

    def _finish(self, common: Estimates, end: _Point) -> tuple[Estimates, int]:
        """Remove any bias from the shared values, and give each row its joint errors."""
        (values, own, complement), status, steps = end, Status.CONVERGED, common.steps
        origin = None
        rank = int(common.rank[0] - own.rank[own.converged].sum())
        axes = complement.axes(common, rank)
        level = common.noise[0] if self.options.noise.takes_weights else 1
        problem = self.executor.problem.take(self.rows)
        rows = Rows(problem, self.with_shared(values, common.x), self.shared, level * axes, level)
        biased = self.options.noise.is_likelihood and not common.exact[0]
        if biased and (unbiased := correction(rows, own.converged)):
            status, axes = Status.BIASED, axes @ unbiased.widening
            if np.isfinite(unbiased.shared).all():
                values = np.where(own.converged[:, None], values, self.start)
                values, own = self.fit_own(self.rows, self.with_shared(values, unbiased.shared))
                if (kept := own.converged).any():
                    descent = _SharedDescent(self, self.rows[kept], values[kept])
                    common, (_, own[kept], complement) = descent.descend(unbiased.shared, 0)
                    status, origin = Status.CONVERGED, Origin.CORRECTED
        found = Estimates.failed(len(own), len(self.problem.parameters.free), status)
        if status == Status.CONVERGED:
            order = np.argsort(self.own + self.shared)
            found[own.converged] = complement.joint(own[own.converged], common, axes, order)
            found.origin = origin or found.origin
        found.status, found.steps = np.where(own.converged, status, own.status), steps
        return found, rank

    def _sampled_start(self, given: np.ndarray, afresh: bool = False) -> np.ndarray:
        """Of `given` and the values that some rows choose, what suits those rows best."""
        y = self.problem.data.y.filled()[self.rows]
        ranges = np.subtract(np.fmax.reduce(y, 1), np.fmin.reduce(y, 1), dtype=float)

        def strongest(count: int) -> np.ndarray:
            """Mostly the rows with the most signal, which will count for most."""
            ranks = np.unique(((len(ranges) - 1) * np.linspace(0, 0.9, count) ** 2).round())
            return np.argsort(-ranges)[ranks.astype(int)]

        sample, free = strongest(_SAMPLE), list(self.problem.parameters.free)
        places = [*map(free.index, self.shared)]
        batch = self._batch(self.rows[sample], self.start[sample], free)
        if afresh:
            unstarted = batch.problem.parameters._replace(missing=(*free,))
            batch = BatchExecutor(batch.problem._replace(parameters=unstarted))
        alone = solve(batch, self.options)
        with np.errstate(all="ignore"):
            found, reach = (
                alone.x[:, places],
                4 * alone.unit_stderr[:, places] * alone.noise[:, None],
            )
            alike = abs(found - found[:, None]) <= reach
            precise = alone.converged & (reach < abs(found)).all(1)
        if (alike.all(2) & precise).sum(1).max() <= len(
            sample
        ) / 2 and self.problem.curve.pointwise:
            # Each row shows too little alone, so fit many as one curve.
            pooled = self._pooled(self.rows[strongest(_POOLED)]).x[:, places]
            found, sample = np.vstack([found, pooled]), strongest(_JUDGES)
        candidates = np.vstack([found[np.isfinite(found).all(1)], given])
        each = np.tile(sample, len(candidates))
        values = self.with_shared(self.start[each], np.repeat(candidates, len(sample), 0))
        norms = self.fit_own(self.rows[each], values, afresh=True)[1].norm
        norms = norms.reshape(len(candidates), -1)
        failed = ~np.isfinite(norms)
        totals = np.hypot.reduce(np.where(failed, 0, norms), 1)
        return candidates[np.lexsort((totals, failed.sum(1)))[0]]

    def _pooled(self, rows: np.ndarray) -> Estimates:
        """One fit to all the points of these rows, with every parameter shared."""
        (inputs, y, sqrt_weights), _ = self.executor.read(rows)
        inputs = [(a := with_fit_axis(array)).reshape(len(a), -1) for array in inputs]
        points = Points(
            inputs, y.values, sqrt_weights if sqrt_weights is None else with_fit_axis(sqrt_weights)
        )
        problem = self.problem.take(rows[:1])
        problem = problem._replace(data=problem.data._replace(batch=()))
        return solve(executor_for_one(problem, points), self.options)

    def _batch(self, rows: np.ndarray, values: np.ndarray, free: list[int]) -> BatchExecutor:
        """Those rows as a batch of their own, which starts from `values`."""
        problem = self.problem.take(rows)
        missing = tuple(i for i in problem.parameters.missing if i in free)
        parameters = problem.parameters._replace(free=(*free,), start=values, missing=missing)
        return BatchExecutor(problem._replace(parameters=parameters))


def _started(problem: Problem, values: np.ndarray, held: Any, search: bool = False) -> Problem:
    parameters = problem.parameters
    if held is not None:
        bounds = np.stack(parameters.limits(np.arange(len(values))), 1)
        parameters = parameters._replace(
            bounds=np.where(held[..., None, :], values[:, None], bounds)
        )
    missing = parameters.missing if search else ()
    return problem._replace(parameters=parameters._replace(start=values.copy(), missing=missing))


class _SharedDescent:
    """The shared parameters as one small fit, each of whose trials is a fit of all `rows`."""

    def __init__(self, fit: GlobalFit, rows: np.ndarray, values: np.ndarray) -> None:
        self.fit, self.rows, self.values = fit, rows, values
        self.bounds = np.stack(fit.problem.parameters.limits(rows[:1]), 1)[..., fit.shared]
        self.ends: dict[bytes, _Point] = {}

    def solve(self) -> tuple[Estimates, _Point]:
        """Descend, with the usual restart and test for a plateau."""
        start, options = self.values[:1, self.fit.shared], self.fit.options
        if np.array_equal(*self.bounds[0]):  # all are held, so there is nowhere else to try
            found, end = self.descend(start[0], _MOST_STEPS)
            found.status[found.status == Status.PLATEAU] = Status.CONVERGED
            return found, end
        names = tuple(self.fit.problem.parameters.names[i] for i in self.fit.shared)
        local = Local(self, ParameterMap(names, (*range(len(names)),), start, self.bounds), options)
        found = local.solve(options.noise, np.zeros(1, int), start)
        return found, self.ends[found.x.tobytes()]

    def run(self, options: SolveOptions, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        found = Estimates.zeros(*starts.shape)
        found.status = Status.ILL_CONDITIONED  # there is no fast setting
        for i, start in enumerate(starts if options.careful else ()):
            found[i : i + 1], end = self.descend(start, min(options.max_steps, _MOST_STEPS))
            if options.max_steps:
                self.ends[found.x[i].tobytes()] = end
        return found

    def descend(self, start: np.ndarray, max_steps: int) -> tuple[Estimates, _Point]:
        solver = LevenbergMarquardt(max_steps=max_steps, tolerance=_TOLERANCE, damping=_DAMPING)
        fit, rows, found = self.fit, self.rows, Estimates.zeros(1, len(start))
        state, here = _begin(solver, start), None
        if are_smooth(fit.problem.curve.program.instructions):
            state = state._replace(bundle=None)  # which would only add to the compilation
        while True:
            trial = np.asarray(state.trial)
            values, own = fit.fit_own(
                rows, fit.with_shared(here.values if here else self.values, trial)
            )
            factors = fit.factors(rows, values)
            with np.errstate(all="ignore"):  # a trial that is not finite is rejected
                complement = Complement.of(factors, np.isnan(own.unit_stderr))
                # The own parameters add to the rounding, but huge ones must not excuse a bad fit.
                terms = np.sum(abs(own.x) * complement.norms, 1)
                terms = factors.magnitude + np.minimum(terms, 1e8 * factors.magnitude)
            own.norm, spare = factors.size, factors.points.sum() - own.rank.sum()
            bounds, magnitude = (*self.bounds[0],), np.hypot.reduce(terms)
            state, packed = _advance(solver, state, complement.triangle, spare, bounds, magnitude)
            found.packed[0, : len(packed)] = packed
            if here is None or np.array_equal(state.x, trial):
                here = _Point(values, own, complement)
            if found.status != Status.RUNNING:
                found.rank += here.own.rank.sum()
                if spare < len(trial):
                    found.status = Status.BAD_DATA
                return found, here


@jit()
def _begin(solver: LevenbergMarquardt, start: Any) -> Any:
    return solver.init(Linearised(count=0), start)


@jit()
def _advance(
    solver: LevenbergMarquardt, state: Any, triangle: Any, count: Any, bounds: Any, magnitude: Any
) -> Any:
    problem = Linearised(count=count, bounds=bounds, magnitude=magnitude, linearisation=triangle)
    state = solver.step(problem, state)
    return state, summarise(problem, state)
