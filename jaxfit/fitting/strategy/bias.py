"""Finding and removing the bias of a global fit whose rows are dim.

Each row's own parameters absorb some of its noise, which shifts that row's score (the slope of its
log-likelihood in the shared parameters). More rows shrink the standard error but not the shift:
this is Neyman and Scott's problem. The remedy is to solve an equation whose mean is zero at the
truth, and to take the errors from how its terms scatter between rows.

Scores and steps are in standard errors of the plain fit, along the `axes` of its covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.fitting.chunks import PerFit, pieces
from jaxfit.fitting.data.dataset import ignore_fault
from jaxfit.fitting.execute.batch import BatchExecutor
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.strategy.schur import Complement, RowFactors

_LEAST_ROWS = 20  # fewer cannot show how their scores scatter
_LEAST_DRAWS = 256  # simulated rows
# A fit is left alone if its bias, and the share of its score's variance that is due to the noise in
# the own parameters, are below these. Its 95% intervals then cover over 92%.
_HARMLESS_BIAS, _HARMLESS_SHARE = 0.3, 0.05
_MOST_SHARE = 0.5  # beyond this, the rows' fits are too far from the truth to simulate from
_MOST_STEPS = 12
_SEED = 0x9E3779B97F4A7C15  # unlike any with which a user may have simulated the data


class Correction(NamedTuple):
    shared: np.ndarray  # the values, or NaN if the bias could not be removed
    widening: np.ndarray  # a square root of their covariance, along the axes


class Equation(NamedTuple):
    """An estimating equation at one point."""

    total: np.ndarray
    variance: np.ndarray


class Rows(NamedTuple):
    """The rows of a global fit, each at its own `values` of all independent parameters."""

    problem: Problem  # whose free parameters are the rows' own
    values: np.ndarray
    shared: list[int]
    axes: np.ndarray  # (shared, rank): steps of one standard error
    noise_level: float

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(problem=self.problem.take(rows), values=self.values[rows])

    def pieces(self, rows: np.ndarray) -> Any:
        each = self.problem.data.y.values.shape[1] * self.values.shape[1]
        return map(self.take, pieces(rows, each))

    def moved(self, shared: np.ndarray) -> Self:
        values = self.values.copy()
        values[:, self.shared] = shared
        return self._replace(values=values)

    def points(self) -> tuple[list[Any], np.ndarray, np.ndarray]:
        """The variables as a `Curve` takes them, y, and the square roots of the weights."""
        data = self.problem.data
        inputs, y, sqrt_weights = data.points(ignore_fault)
        x = [a[0] if c.shared else PerFit(a) for a, c in zip(inputs, data.x, strict=True)]
        return x, y, np.atleast_2d(1.0 if sqrt_weights is None else sqrt_weights)

    def refitted(self, noise: Any) -> Self:
        """One quick attempt will do, since a score hardly depends on where the own fit stops."""
        options = SolveOptions(noise, max_steps=60, tolerance=1e-3)
        found = BatchExecutor(self.problem).run(options, np.arange(len(self.values)), self.values)
        return self._replace(values=self.problem.parameters.with_free(self.values, found.x))

    def scores(self, noise: Any) -> np.ndarray:
        """(rows, rank), with the own parameters following. It is zero where it is not finite."""
        every, own = np.arange(len(self.values)), list(self.problem.parameters.free)
        executor = BatchExecutor(self.problem)
        factors = RowFactors.at(executor, noise, own + self.shared, every, self.values)
        lower, upper = self.problem.parameters.limits(every)
        held = ((self.values <= lower) | (self.values >= upper))[:, own]
        finite = np.isfinite(factors.square).all((1, 2)) & np.isfinite(factors.size)
        scores = np.zeros((len(every), len(self.shared)))
        if finite.any():
            factors = RowFactors(*(field[finite] for field in factors))
            scores[finite] = Complement.of(factors, held[finite]).scores
        return scores / self.noise_level @ (self.axes / self.noise_level)


@np.errstate(all="ignore")
def correction(rows: Rows, fitted: np.ndarray) -> Correction | None:
    """None if the plain fit is sound. Only the `fitted` rows have values for own parameters."""
    curve, data, parameters = rows.problem
    if fitted.sum() < _LEAST_ROWS or not parameters.free or not rows.axes.size:
        return None
    kept = rows.take(np.flatnonzero(fitted))
    probe = _simulated(kept, max(_LEAST_DRAWS, len(kept.values) // 4), depth=1)[0]
    share = np.linalg.norm(_scatter(probe), 2) * len(probe) / len(kept.values)
    if np.linalg.norm(probe.sum(0)) < _HARMLESS_BIAS and share < _HARMLESS_SHARE:
        return None
    low, middle, high = map(data.noise.variance, np.array([0.25, 0.5, 0.75]))
    linear = affine_inputs(curve.program, parameters.free).issuperset(parameters.free)
    if linear and np.allclose(low + high, 2 * middle, atol=0):
        typical = abs(kept.values[:, parameters.free]).mean(0)
        return _solve(kept, lambda shared: _exact(rows.moved(shared), typical), precision=0.02)
    if share > _MOST_SHARE:
        return _failure(rows)
    # This many draws add about a seventh to the variance.
    draws = max(_LEAST_DRAWS, int(len(kept.values) * min(35 * share, 8)))
    return _solve(kept, lambda shared: _by_simulation(kept.moved(shared), draws), precision=1)


def _solve(rows: Rows, equation: Callable[[np.ndarray], Equation], precision: float) -> Correction:
    """Newton's method, until the equation is within `precision` standard errors of its root."""
    lower, upper = (side[0, rows.shared] for side in rows.problem.parameters.limits(np.arange(1)))
    shared, spacing = rows.values[0, rows.shared], 3 * precision
    units = np.linalg.norm(rows.axes, axis=1, keepdims=True) + ~rows.axes.any(1, keepdims=True)
    to_steps = np.linalg.pinv(rows.axes / units) / units.T
    try:
        for number in range(_MOST_STEPS):
            total, variance = equation(shared)
            sides = [(shared + s * rows.axes.T).clip(lower, upper) for s in (spacing, -spacing)]
            falls = [equation(b).total - equation(a).total for a, b in zip(*sides, strict=True)]
            inverse = np.linalg.solve(falls, (sides[0] - sides[1]) @ to_steps.T).T
            np.linalg.cholesky(inverse + inverse.T)  # which raises unless this is a maximum
            last, shared = shared, (shared + rows.axes @ inverse @ total).clip(lower, upper)
            step, covariance = to_steps @ (shared - last), inverse @ variance @ inverse.T
            # The errors are never less than those of the plain fit.
            sizes, directions = np.linalg.eigh(covariance)
            widening = directions * np.sqrt(np.maximum(sizes, 1))
            length = np.linalg.norm(np.linalg.solve(widening, step))
            # At a kink the equation jumps across zero, and the steps go to and fro about it.
            if length < (precision if number < _MOST_STEPS / 2 else 1):
                return Correction(shared, widening)
    except np.linalg.LinAlgError:
        pass
    return _failure(rows)


def _failure(rows: Rows) -> Correction:
    return Correction(np.full(len(rows.shared), np.nan), np.eye(rows.axes.shape[1]))


def _scatter(terms: np.ndarray) -> np.ndarray:
    """The variance of the sum of these independent rows."""
    centred = terms - terms.mean(0)
    return centred.T @ centred


def _exact(rows: Rows, typical: np.ndarray) -> Equation:
    """For own parameters that are all linear, and a variance that is linear in the mean."""
    every = np.arange(len(rows.values))
    scores = np.vstack([_projected_scores(part, typical) for part in rows.pieces(every)])
    scores = scores[np.isfinite(scores).all(1)] @ rows.axes
    return Equation(scores.sum(0), _scatter(scores))


def _projected_scores(rows: Rows, typical: np.ndarray) -> np.ndarray:
    """The slope of −½(‖(I − P)d‖² − Σ(1 − Pⱼⱼ)vⱼ), whose mean is zero however dim the row.

    d is the weighted data, P projects on the columns of the own parameters without their bounds,
    and v estimates the variance of d without bias. The weights come from the `typical` values of
    the own parameters, so that they do not follow the row's noise.
    """
    (curve, data, parameters), (x, y, sqrt_weights) = rows.problem, rows.points()
    own, values, used = list(parameters.free), rows.values.copy(), sqrt_weights > 0
    values[:, own], typical = 0, np.where(typical > 0, typical, 1)
    if all(source.shared for source in data.x) and (values == values[0]).all():
        values = values[:1]
    offset, slopes = curve.linearise(values, x)
    columns, drift = slopes[:, own], slopes[:, rows.shared]
    units = np.eye(values.shape[1])[own] * typical[:, None]
    # How each column turns with each shared parameter: (rows, own, shared, points).
    turns = np.stack([curve.linearise(values + u, x)[1][:, rows.shared] - drift for u in units], 1)

    variance = np.where(used, data.noise.variance(offset + typical @ columns) + 0 * offset, 0)
    variance = np.maximum(variance, 1e-3 * abs(variance).mean(1, keepdims=True))
    factors = sqrt_weights / np.sqrt(variance) / rows.noise_level

    def weighted(array: np.ndarray) -> np.ndarray:
        inner = tuple(range(1, array.ndim - 1))
        return np.nan_to_num(array * np.expand_dims(factors, inner), posinf=0, neginf=0)

    columns, drift, turns, d = map(weighted, (columns * typical[:, None], drift, turns, y - offset))
    norms = np.linalg.norm(columns, axis=2, keepdims=True) + ~columns.any(2, keepdims=True)
    inverse = np.linalg.pinv(columns.mT / norms.mT, rtol=1e-12) / norms
    amounts = np.matvec(inverse, d)
    residual = d - np.vecmat(amounts, columns)
    fit = np.matvec(drift, residual) + np.vecmat(amounts, np.matvec(turns, residual[:, None]))
    outside = turns - turns @ inverse.mT[:, None] @ columns[:, None]
    v = np.where(used, data.noise.variance(y) / variance, 0)
    return fit - np.matvec(np.sum(outside * inverse[:, :, None], 1), v)


def _by_simulation(rows: Rows, draws: int) -> Equation:
    """The score less its bias, which a double bootstrap finds from the fit of each row."""
    noise = rows.problem.data.noise
    rows = rows.refitted(noise)
    scores, (first, second) = rows.scores(noise), _simulated(rows, draws, depth=2)
    # The fit has a bias that differs from the truth's about as much as the next fit's does from it.
    bias, change = 2 * first - second, (first - second).sum(0)
    variance = _scatter(scores) + _scatter(bias) + np.outer(change, change)
    return Equation(scores.sum(0) - bias.sum(0), variance)


def _simulated(rows: Rows, draws: int, depth: int) -> np.ndarray:
    """(depth, draws, rank): terms that sum to the score's bias, in data drawn from the fit, and
    then from the fit of those. The seed is fixed, so that a fit is repeatable.
    """
    rng, noise, terms = np.random.default_rng(_SEED), rows.problem.data.noise, []
    for part in rows.pieces(np.resize(rng.permutation(len(rows.values)), draws)):
        (curve, data, _), (x, _, sqrt_weights), levels = part.problem, part.points(), []
        sd = rows.noise_level / np.where(sqrt_weights > 0, sqrt_weights, 1)
        for _ in range(depth):
            mean = curve.evaluate(part.values, x)
            used = (sqrt_weights > 0) & np.isfinite(mean)
            drawn = noise.draw(rng, np.where(used, mean, 0).clip(*noise.support), sd, mean.shape)
            y = data.y._replace(values=np.where(used, drawn, np.nan))
            # These are responses already, so no noise model has anything to check or convert.
            problem = part.problem._replace(data=data._replace(y=y, noise=LEAST_SQUARES))
            truth = part._replace(problem=problem)
            part = truth.refitted(noise)
            # The score at the truth has mean zero, and nearly the same noise.
            levels.append(part.scores(noise) - truth.scores(noise))
        terms.append(levels)
    return np.concatenate(terms, 1) * len(rows.values) / draws
