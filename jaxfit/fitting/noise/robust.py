"""Robust losses: fits at a fixed scale s, repeated until s is the residuals' median|r|/0.6745."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backend.compile import jit
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise.base import LocalSolver, Misfit, ModelAt, Noise, reweighted, weighted
from jaxfit.fitting.noise.gaussian import LEAST_SQUARES, Gaussian
from jaxfit.losses import NORMAL_MEDIAN, ROBUST
from jaxfit.solvers.residuals import Reweighted
from jaxfit.status import Status

_EFFICIENCY = 0.95
# A change of the scale by this part moves the estimates by about 2e-5 standard errors.
_SCALE_TOLERANCE = 1e-4
_SECANT_ROUNDS, _MOST_ROUNDS = 8, 60
_FIRST_PRECISIONS = {0: 1e-2, 1: 3e-4}  # in standard errors, for rounds whose scale is far off
_MOST_GLOBAL_ROUNDS, _GLOBAL_TOLERANCE = 40, 1e-3


class Tuning(NamedTuple):
    """The numbers that set one fit's loss."""

    cutoff: Any  # where the loss stops being quadratic
    limit: Any  # on the weighted |y|
    uniform: Any  # if positive, every point has unit curvature, so that the solver gives JᵀJ


class _Statistics(NamedTuple):
    """Of each fit's residuals r, where ψ is the slope of the loss."""

    median: np.ndarray  # of |r|
    largest_value: np.ndarray  # of the weighted model
    points: np.ndarray
    sizes: np.ndarray  # Σ|r|
    squares: np.ndarray  # Σr²
    influence: np.ndarray  # Σψ²
    curvature: np.ndarray  # Σψ′
    curvature_squared: np.ndarray
    zeros: np.ndarray  # in y


@dataclass(frozen=True)
class Robust(Gaussian):
    """Gaussian noise with outliers, under one of the losses of `jaxfit.losses.ROBUST`."""

    name: str = "huber"  # type: ignore[assignment]
    is_likelihood, reweights, resists_outliers = False, True, True
    effort, tuning_size, residual_sum_count = 2, len(Tuning._fields), 6

    @property
    def schemes(self) -> tuple[str, ...]:
        return "wild", "residuals", "pairs", *["parametric"] * self.known_scale

    def wild_multipliers(self, rng: np.random.Generator, shape: Any) -> np.ndarray:
        """Random signs, since any other multiplier would change which points are outliers."""
        return rng.integers(0, 2, shape) * 2.0 - 1

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        cutoff, limit, uniform = Tuning(*tuning)

        def reweight(r: Array) -> Reweighted:
            # The curvature is Newton's, kept above a part of ψ/r so that it stays positive.
            loss, slope, curvature = self.derivatives(r, cutoff)
            curvature = jnp.where(uniform > 0, 1, jnp.fmax(curvature, 0.25 * slope / r))
            return reweighted(curvature, slope, loss)

        limit = limit if sqrt_weights is None else limit / sqrt_weights
        y = jnp.clip(y, -limit, limit)
        return Misfit(y, jnp.abs(weighted(sqrt_weights, y.shape, y)), reweight)

    def typical_residual(self, tuning: Array) -> Array:
        return Tuning(*tuning).cutoff

    def standardised(
        self, y: Array, mean: Array, sqrt_weights: Any, tuning: Array
    ) -> tuple[Array, Any]:
        """Clipped at three scales, so that only a run of outliers shows."""
        most = 3 * Tuning(*tuning).cutoff / ROBUST[self.name].cutoff
        return jnp.clip(sqrt_weights * (mean - y), -most, most), 1

    def residual_sums(self, model: ModelAt, points: Any, tuning: Array) -> list[Array]:
        inputs, y, sqrt_weights = points
        arrays = model(inputs) - y, y, jnp.ones_like(y)
        r, y, ones = (weighted(sqrt_weights, points.y.shape, array) for array in arrays)
        used = ones > 0
        _, slope, curvature = self.derivatives(r, Tuning(*tuning).cutoff)
        curvature = jnp.where(used, curvature, 0)
        terms = abs(r), r * r, slope * slope, curvature, curvature * curvature, used & (y == 0)
        return [term.sum() for term in terms]

    def solve(self, local: LocalSolver, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        return _ScaleIteration(self, local, rows, starts).solve()

    def solve_globally(self, problem: Any, global_fit: Any) -> tuple[Estimates, int]:
        return _solve_globally(self, problem, global_fit)

    def describe_errors(self, dof: int) -> str:
        return "Errors are Huber's robust estimates." if dof else super().describe_errors(dof)

    def for_kernel(self) -> Noise:
        return replace(self, known_scale=False)

    def derivatives(self, r: Array, cutoff: Array) -> tuple[Array, Array, Array]:
        """The loss ρ, its slope ψ and its curvature ψ′ at each residual."""

        def with_slope(function: Callable[[Array], Any], r: Array) -> tuple[Any, Any]:
            return jax.jvp(function, (r,), (jnp.ones_like(r),))

        terms = functools.partial(ROBUST[self.name].function, scale=cutoff, axis=())
        (loss, slope), (_, curvature) = with_slope(functools.partial(with_slope, terms), r)
        return loss, slope, curvature


class _ScaleIteration:
    """The state of a robust fit of each of `rows`. Its methods take positions among those."""

    def __init__(
        self, noise: Robust, local: LocalSolver, rows: np.ndarray, starts: np.ndarray
    ) -> None:
        self.noise, self.local, self.rows, self.starts = noise, local, rows, starts.copy()
        self.tuning = np.ones((rows.max(initial=0) + 1, noise.tuning_size))
        self.steps, self.rounding, self.scale = np.zeros((3, len(rows)))
        self.statistics = local.measure(noise, rows, starts, tuning=self.tuning)

    def solve(self) -> Estimates:
        noise, every, given = self.noise, np.arange(len(self.rows)), self.starts.copy()
        # Huber's loss ignores no point, so it finds the way for those that do.
        guide = replace(noise, name="huber") if ROBUST[noise.name].fading else noise
        # A wide first scale makes the loss nearly quadratic, and so quick to descend.
        self.scale = 3 * self._measured_scale(every)
        found = self._fit(guide, every, tolerance=0.3, max_steps=50)
        # The start's scale is too large, so outliers may have led this fit astray. If so, keep
        # only the smaller scale that it found.
        astray = ~found.converged
        self.starts[astray], self.rounding[astray] = given[astray], 0
        live = np.flatnonzero(~np.isin(found.status, [Status.BAD_DATA, Status.NOT_FINITE]))
        if guide != noise or noise.known_scale:
            live = self._iterate(guide, found, live, 0.1)
        if noise.known_scale:
            self.scale[:] = 1
            found[live] = self._fit(noise, live)
            live = live[found.converged[live]]
        else:
            live = self._iterate(noise, found, live, _SCALE_TOLERANCE)
        found[live] = self._with_errors(found[live], live)
        found.steps = self.steps
        return found

    def _iterate(
        self, noise: Robust, found: Estimates, live: np.ndarray, tolerance: float
    ) -> np.ndarray:
        """Solve measured(s) = s by secant steps within a bracket. Return the fits that settled."""
        scale, fits = self.scale, live
        low, high = np.zeros(len(scale)), np.full(len(scale), np.inf)
        last_scale, last_gap = np.full((2, len(scale)), np.nan)
        last_end = self.starts.copy()
        scale[live] = self._measured_scale(live)
        for count in range(_MOST_ROUNDS):
            if not fits.size:
                break
            precision = max(tolerance / 10, _FIRST_PRECISIONS.get(count, 0))
            statistics = self.statistics[fits]
            found[fits] = self._fit(noise, fits, tolerance=precision, damping=1e-6)
            # A foretold start may lie where the model has no value.
            if (lost := found.status[fits] == Status.NOT_FINITE).any():
                again = fits[lost]
                self.starts[again], self.statistics[again] = last_end[again], statistics[lost]
                found[again] = self._fit(noise, again, tolerance=precision, damping=1e-6)
            fits = fits[found.converged[fits]]
            now = scale[fits]
            gap = self._measured_scale(fits) - now
            rough = precision > tolerance / 10
            sure = abs(gap) > rough * 10 * precision * now
            low[fits] = np.where(sure & (gap > 0), now, low[fits])
            high[fits] = np.where(sure & (gap < 0), now, high[fits])
            with np.errstate(all="ignore"):
                stretch = (last_scale[fits] - now) / (gap - last_gap[fits])
            stretch = np.where(stretch > 0, np.clip(stretch, 0.5, 20), 1)
            if count >= _SECANT_ROUNDS:  # overshoot, to find a bracket and then to halve it
                stretch = np.full_like(now, 4.0 ** (count - _SECANT_ROUNDS + 1))
            guess = np.clip(now + gap * stretch, (now + gap) / 10, (now + gap) * 10)
            inside = (low[fits] < guess) & (guess < high[fits])
            guess = np.where(inside, guess, low[fits] / 2 + high[fits] / 2)
            unsettled = rough | (np.minimum(abs(gap), high[fits] - low[fits]) > tolerance * now)
            # The estimates follow the scale almost linearly, so the last two foretell the next.
            with np.errstate(all="ignore"):
                ahead = (guess - now) / (now - last_scale[fits])
            ahead, ends = np.where(unsettled & (abs(ahead) <= 1), ahead, 0), self.starts[fits]
            foretold = ends + ahead[:, None] * (ends - last_end[fits])
            self.starts[fits] = foretold.clip(*self.local.parameters.limits(self.rows[fits]))
            last_scale[fits], last_gap[fits], last_end[fits] = now, gap, ends
            fits = fits[unsettled]
            scale[fits] = guess[unsettled]
        found.status[fits] = Status.MAX_STEPS
        return live[found.converged[live]]

    def _measured_scale(self, fits: np.ndarray) -> np.ndarray:
        statistics = _Statistics(*self.statistics[fits].T)
        # Over half of the residuals may be exactly zero, so rounding sets a floor.
        rounding = 100 * self.rounding[fits] / np.sqrt(np.maximum(statistics.points, 1))
        least = np.maximum(1e-13 * statistics.largest_value + 1e-140, rounding)
        return np.maximum(statistics.median / NORMAL_MEDIAN, least)

    def _fit(self, noise: Robust, fits: np.ndarray, uniform: bool = False, **changes: Any) -> Any:
        """Solve at the present scales, move the starts there, and measure the new residuals."""
        if not fits.size:
            return Estimates.zeros(0, len(self.local.parameters.free))
        rows, scale = self.rows[fits], self.scale[fits]
        statistics = _Statistics(*self.statistics[fits].T)
        # An outlier pulls no harder from further out, and would drown the rest in rounding.
        limit = 1e3 * statistics.largest_value + 1e6 * np.maximum(scale, statistics.median)
        tuning = Tuning(ROBUST[noise.name].cutoff * scale, limit, np.full(len(fits), uniform))
        self.tuning[rows] = np.transpose(tuning)
        changes |= {} if uniform else {"check": False}
        found = self.local.solve(noise, rows, self.starts[fits], tuning=self.tuning, **changes)
        self.steps[fits] += np.nan_to_num(found.steps)
        self.starts[fits] = starts = self.local.parameters.with_free(self.starts[fits], found.x)
        self.rounding[fits] = found.rounding
        if not uniform:
            self.statistics[fits] = self.local.measure(noise, rows, starts, tuning=self.tuning)
        return found

    def _with_errors(self, weighted: Estimates, fits: np.ndarray) -> Estimates:
        """Huber's covariance, K²·[Σψ²/(n − p)]/mean(ψ′)²·(JᵀJ)⁻¹, with K for small samples."""
        # This solve finds JᵀJ. It has no need to move, as the last one met this tolerance.
        found = self._fit(self.noise, fits, uniform=True, tolerance=_SCALE_TOLERANCE)
        statistics, loss = _Statistics(*self.statistics[fits].T), ROBUST[self.noise.name]
        points = statistics.points
        with np.errstate(all="ignore"):
            mean = statistics.curvature / points
            correction = 1 + found.rank / points * (
                statistics.curvature_squared / points / mean**2 - 1
            )
            influence = np.maximum(np.sqrt(statistics.influence), found.rounding)
            noise = correction * influence / mean / np.sqrt(points - found.rank)
            # That formula assumes that outliers fall anywhere. Where they are the very points
            # that fix a parameter, its variance from the inliers is many times larger.
            lost = (weighted.unit_stderr / found.unit_stderr) ** 2
            lost = np.nan_to_num(lost, nan=1, posinf=1e30)
            found.unit_stderr *= np.maximum(lost / 3, 1)
        found.noise = np.where(mean > 0, np.maximum(noise, 1e-300), np.inf)
        found.norm = np.sqrt(statistics.squares)
        found.misfit = statistics.sizes / np.sqrt(points)
        # The median is 37% efficient, and as many outliers as are usual raise it by up to 30%.
        excess = np.log(np.maximum(statistics.median, 1e-300) / NORMAL_MEDIAN)
        spare = np.maximum(points - 2 * found.rank, 0)
        found.scatter = (excess - excess.clip(-0.3, 0.3)) * np.sqrt(0.74 * spare)
        if self.noise.known_scale:  # outliers can only add to the errors that sigma implies
            found.noise = np.fmax(np.where(points > found.rank, found.noise, 0), _EFFICIENCY**-0.5)
        # On an empty baseline the median says nothing of the noise under the signal.
        ignored = (
            (statistics.zeros > points / 3) & (lost > 1.3).any(1) & (not self.noise.known_scale)
        )
        if loss.fading:
            ignored |= (lost > 100).any(1) | (statistics.median > loss.cutoff * self.scale[fits])
        found.status[ignored] = Status.SIGNAL_REJECTED
        return found


_derivatives = jit(0)(Robust.derivatives)


@np.errstate(all="ignore")
def _solve_globally(noise: Robust, problem: Any, global_fit: Any) -> tuple[Estimates, int]:
    """The same for a global fit, with one scale for the residuals of all its rows."""
    curve, data, parameters = problem
    fit = global_fit(problem)
    _, y, sqrt_weights = data.points(lambda *fault: None)
    weights = np.broadcast_to(1.0 if sqrt_weights is None else sqrt_weights, y.shape)
    used = (weights > 0) & np.isin(np.arange(len(y)), fit.rows)[:, None]
    y = np.where(used, y, np.nan)
    values = parameters.starts(np.arange(len(y))).copy()
    size = np.nanquantile(abs(weights * y), 0.9) + 1e-140

    def scale_of(residuals: np.ndarray) -> float:
        return np.fmax(np.nanmedian(abs(residuals)) / NORMAL_MEDIAN, 1e-10 * size)

    # Huber's loss ignores no point, so it finds the way for those that do.
    scale, loss = scale_of(np.diff(y) * weights[:, 1:]), replace(noise, name="huber")
    for number in range(_MOST_GLOBAL_ROUNDS):
        tuning = Tuning(ROBUST[loss.name].cutoff * scale, 1e6 * (size + scale), uniform=False)
        options = fit.options._replace(noise=loss, tuning=np.array([tuning]))
        found, _ = fit.restarted(values, options=options, search=not number).solve()
        if not (kept := found.converged).any():
            return found, 0
        values[kept] = parameters.with_free(values[kept], found.x[kept])
        mean = curve.evaluate(values, data.inputs())
        r = np.where(kept[:, None], weights * (y - mean), np.nan)
        measured = 1 if noise.known_scale and (loss == noise) else scale_of(r)
        change, scale = abs(measured / scale - 1), measured
        if loss == noise and change < _GLOBAL_TOLERANCE:
            break
        loss = noise if change < 0.1 else loss
    else:
        found.status[kept] = Status.MAX_STEPS
        return found, 0

    # Least squares on Huber's pseudo-observations has this same answer, and his robust errors.
    used = np.isfinite(r)
    _, slope, curvature = map(np.asarray, _derivatives(noise, np.nan_to_num(r), tuning.cutoff))
    typical = curvature[used].mean()
    pseudo = data.y._replace(values=np.where(used, mean + slope / typical / weights, 0), mask=~used)
    problem = problem._replace(data=data._replace(y=pseudo, noise=LEAST_SQUARES))
    final, rank = global_fit(problem).restarted(values).solve()
    share = (np.nansum(final.rank) + rank) / used.sum()
    final.noise *= 1 + share * curvature[used].var() / typical**2
    if noise.known_scale:  # outliers can only add to the errors that sigma implies
        final.noise = np.fmax(final.noise, _EFFICIENCY**-0.5)
    # Where outliers are the very points that fix a parameter, its variance is many times larger.
    lost = np.nan_to_num((found.unit_stderr / final.unit_stderr) ** 2, nan=1, posinf=1e30)
    final.unit_stderr *= np.maximum(lost / 3, 1)
    empty = np.mean(y[used] == 0) > 1 / 3 and not noise.known_scale
    limit = 1.3 if empty else 100 if ROBUST[noise.name].fading else np.inf
    final.status[(lost > limit).any(1) | (not typical > 0)] = Status.SIGNAL_REJECTED
    final.status[~kept], final.norm = found.status[~kept], np.sqrt(np.nansum(r * r, 1))
    return final, rank
