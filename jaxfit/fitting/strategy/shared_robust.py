"""A global fit under a robust loss, with one scale for the residuals of all rows."""

from dataclasses import replace

import numpy as np

from jaxfit.backend.compile import jit
from jaxfit.fitting.data.dataset import ignore_fault
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.noise.robust import EFFICIENCY, Robust, Tuning
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.shared import GlobalFit
from jaxfit.losses import NORMAL_MEDIAN, ROBUST
from jaxfit.status import Status

_MOST_ROUNDS, _SCALE_TOLERANCE = 40, 1e-3

_derivatives = jit(0)(Robust.derivatives)


@np.errstate(all="ignore")
def fit_robustly(
    problem: Problem, shared: tuple[str, ...], options: SolveOptions, noise: Robust
) -> tuple[Estimates, int]:
    """As `GlobalFit.solve`. Fits at a fixed scale repeat until that is median|r|/0.6745."""
    curve, data, parameters = problem
    plain = options._replace(noise=LEAST_SQUARES)
    fit = GlobalFit(problem, shared, plain)
    _, y, sqrt_weights = data.points(ignore_fault)
    weights = np.broadcast_to(1.0 if sqrt_weights is None else sqrt_weights, y.shape)
    used = (weights > 0) & np.isin(np.arange(len(y)), fit.rows)[:, None]
    y = np.where(used, y, np.nan)
    values = parameters.starts(np.arange(len(y))).copy()
    size = np.nanquantile(abs(weights * y), 0.9) + 1e-140

    def scale_of(residuals: np.ndarray) -> float:
        return np.fmax(np.nanmedian(abs(residuals)) / NORMAL_MEDIAN, 1e-10 * size)

    # Huber's loss ignores no point, so it finds the way for those that do.
    scale, loss = scale_of(np.diff(y) * weights[:, 1:]), replace(noise, name="huber")
    for number in range(_MOST_ROUNDS):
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
        if loss == noise and change < _SCALE_TOLERANCE:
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
    final, rank = GlobalFit(problem, shared, plain).restarted(values).solve()
    share = (np.nansum(final.rank) + rank) / used.sum()
    final.noise *= 1 + share * curvature[used].var() / typical**2
    if noise.known_scale:  # outliers can only add to the errors that sigma implies
        final.noise = np.fmax(final.noise, EFFICIENCY**-0.5)
    # Where outliers are the very points that fix a parameter, its variance is many times larger.
    lost = np.nan_to_num((found.unit_stderr / final.unit_stderr) ** 2, nan=1, posinf=1e30)
    final.unit_stderr *= np.maximum(lost / 3, 1)
    empty = np.mean(y[used] == 0) > 1 / 3 and not noise.known_scale
    limit = 1.3 if empty else 100 if ROBUST[noise.name].fading else np.inf
    final.status[(lost > limit).any(1) | (not typical > 0)] = Status.SIGNAL_REJECTED
    final.status[~kept], final.norm = found.status[~kept], np.sqrt(np.nansum(r * r, 1))
    return final, rank
