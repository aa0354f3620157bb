"""What it costs an interval that several numbers of the noise were estimated.

With one noise level, Student's t is exact. With several, or with a correlation or a power, each
quantity has its own degrees of freedom (Satterthwaite, 1946), and its variance is larger than it
seems, because the weights were themselves fitted (Kenward and Roger, 1997).

Below, θ are those numbers, G = Σ^-½·∂Σ/∂θ·Σ^-½ for the covariance Σ of the noise, and the rows of
Q are an orthonormal basis of the whitened Jacobian.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.noise.base import Dependence
from jaxfit.fitting.noise.stacked import Stacked
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.propagation import whiten
from jaxfit.fitting.results.sample import Sample


class Freedom(NamedTuple):
    """Of some quantities. Each array has shape (fits, quantities)."""

    dof: np.ndarray
    inflation: np.ndarray  # the true variance, over that which is reported

    def critical(self, level: float) -> np.ndarray:
        """The multiple of a standard error that covers `level`."""
        from scipy.special import stdtrit  # slow to import

        dof, each = np.unique(self.dof.clip(1), return_inverse=True)
        return -stdtrit(dof, (1 - level) / 2)[each] * np.sqrt(self.inflation)


def of_level(result: Fitted) -> Freedom:
    """Of every quantity, if one level at most was estimated: shape (fits, 1)."""
    result = result._whole.joint if result._whole else result
    dof = np.inf if result._noise.known_scale else result._whole_dof or result.dof
    dof = np.broadcast_to(dof, result._batch).reshape(-1, 1)
    return Freedom(dof, np.ones(dof.shape))


def varies(result: Fitted) -> bool:
    """Whether `of_level` is not enough."""
    noise = (result._whole.joint if result._whole else result)._noise
    return isinstance(noise, Stacked) and any(
        p.own_level or p.noise.tuning_size for p in noise.parts
    )


def of_parameters(result: Fitted) -> Freedom:
    """It is kept, since Wald intervals must outlast the model and the data."""
    findings = result._findings
    if findings.freedom is None:
        if not varies(result):
            return of_level(result)
        each = np.eye(len(result.names))[None]
        found = of_curve(result, each) if result._whole else _of_slopes(result, result._slopes)
        findings.freedom = np.stack(found[0], 1)
    return Freedom(*findings.freedom.swapaxes(0, 1))


def of_curve(result: Fitted, slopes: np.ndarray) -> tuple[Freedom, Freedom]:
    """Of a curve with these `slopes` by the independent parameters, and of its noise level."""
    if not result._whole:
        return _of_slopes(result, slopes[:, result._parameters.free])
    joint, names = result._whole
    chain = joint._slopes[..., [*map(joint.names.index, names.values())]]
    return _of_slopes(joint, chain @ slopes, joint.datasets.index(result._record.kept.name))


@np.errstate(all="ignore")
def _of_slopes(result: Fitted, slopes: np.ndarray, part: int = 0) -> tuple[Freedom, Freedom]:
    """For `slopes` of shape (fits, free parameters, quantities), and for the level of one part."""
    sample, (fits, size, count) = Sample(result), slopes.shape
    dof, inflation, levels = np.ones((fits, count)), np.ones((fits, count)), np.ones((fits, 1))
    values_each = 8 * size * (sample.y.shape[1] + count)
    for rows in pieces(np.flatnonzero(result._estimates.converged), values_each):
        recipe, numbers = _numbers(sample, rows)
        changes = np.stack([number.change for number in numbers], 1)
        flat = changes.reshape(len(rows), len(numbers), -1)
        # A part's own numbers act on the same points, so their products have further terms.
        pairs = [*_pairs(numbers)]
        information = flat @ flat.mT
        for i, j, product, trace in pairs:
            information[:, i, j] += trace - 2 * np.trace(product, axis1=1, axis2=2)
        # No number is taken to be known worse than a level with one degree of freedom.
        sizes, axes = np.linalg.eigh(np.nan_to_num(information, posinf=0, neginf=0))
        covariance = 2 * (axes / np.fmax(sizes, 1)[:, None]) @ axes.mT
        excess = sum(covariance[:, i, j, None, None] * product for i, j, product, _ in pairs)
        excess -= np.sum(changes @ (covariance @ flat).reshape(changes.shape), 1)
        units = recipe @ np.nan_to_num(slopes[rows], posinf=0, neginf=0)
        units /= np.hypot.reduce(units, 1, keepdims=True)
        gradients = np.stack([np.sum(units * (n.change @ units), 1) for n in numbers], 1)
        dof[rows] = 2 / np.sum(gradients * (covariance @ gradients), 1)
        bias = np.stack([number.bias for number in numbers], 1)[:, None] @ gradients
        inflation[rows] = np.exp(2 * np.sum(units * (excess @ units), 1) - bias[:, 0])
        own = [i for i, number in enumerate(numbers) if number.level_of == part]
        levels[rows] = 2 / covariance[:, own, own] if own else np.inf
    # A quantity that no parameter moves has no error to widen.
    found = Freedom(np.where(np.isnan(dof), np.inf, dof), np.fmax(inflation, 1))
    return found, Freedom(levels, np.ones_like(levels))


class _Number(NamedTuple):
    """One θ, which acts on one part of the points."""

    points: slice
    level_of: int | None  # the part, if it is the logarithm of that part's variance
    moved: np.ndarray  # Q·G on those points: shape (fits, parameters, points)
    change: np.ndarray  # Q·G·Qᵀ
    trace: np.ndarray  # of G
    square: np.ndarray  # the trace of G²
    bias: np.ndarray


def _numbers(sample: Sample, rows: np.ndarray) -> tuple[np.ndarray, list[_Number]]:
    """The matrix that gives Q from the whitened Jacobian, and each θ."""
    result, noise = sample.result, sample.noise
    assert isinstance(noise, Stacked) and sample.tuning is not None
    held = np.isnan(result._estimates.unit_stderr[rows])
    jacobian, used = np.where(held[..., None], 0, sample.jacobian(rows)), sample.used[rows]
    parts, found = [*noise.each(used.shape[1], sample.tuning[rows])], list[Dependence]()
    for part, at, own, factor in parts:
        scaled = jacobian[..., at] * factor[:, None, None]
        found.append(part.noise.dependence(scaled, sample.fitted[rows, at], used[:, at], own))
        jacobian[..., at] = found[-1].whitened
    basis, recipe, *_ = whiten(np.nan_to_num(jacobian, posinf=0, neginf=0))
    numbers = []
    for index, ((part, at, _, _), own) in enumerate(zip(parts, found, strict=True)):
        local, count = basis[..., at], used[:, at].sum(1)
        if not part.noise.known_scale:
            # The fit guessed the degrees of freedom that the part loses. Its leverage tells.
            change, guess = local @ local.mT, part.spare(count, result._estimates.rank[rows])
            bias = np.log(np.maximum(count - np.einsum("fii->f", change), 0.5) / guess)
            numbers.append(_Number(at, index, local, change, count, count, bias))
        if own.slope is not None:
            moved = -2 * recipe @ own.slope
            change = (moved @ local.mT + local @ moved.mT) / 2
            if not part.noise.pointwise:  # a drift's fitted weights cost smooth curves nothing
                moved = change @ local
            numbers.append(_Number(at, None, moved, change, own.trace, own.square, 0 * count))
    return recipe, numbers


def _pairs(numbers: list[_Number]) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """For each i and j of the same points: Q·Gᵢ·Gⱼ·Qᵀ, and the trace of Gᵢ·Gⱼ."""
    for i, first in enumerate(numbers):
        for j, second in enumerate(numbers):
            if first.points == second.points:  # of which one is a level, whose G is the identity
                other = first if first.level_of is None else second
                yield i, j, first.moved @ second.moved.mT, first.square if i == j else other.trace
