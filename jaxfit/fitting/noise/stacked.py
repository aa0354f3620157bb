"""Several noise models side by side, with the numbers that they estimate from the residuals.

Joint fits and priors stack their points into one curve. So does a lone noise model that has numbers
to find. Fits at fixed numbers are repeated until those settle.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise.base import Draw, Forbid, LocalSolver, Misfit, ModelAt, Noise, weighted
from jaxfit.fitting.noise.gaussian import LEAST_SQUARES, Gaussian
from jaxfit.solvers.residuals import Reweighted

_TOLERANCE, _MOST_ROUNDS = 1e-4, 60  # in a logarithm of a level, or its like
_FAINTEST = 1e-10  # noise, as a part of the data: an exact fit must not weigh infinitely


@dataclass(frozen=True)
class Part:
    """A run of points that have one noise model.

    Attributes:
        size: How many, or None for all that the other parts leave.
        own_level: Whether the size of its noise is estimated apart from that of the others.
        share: Of the fitted parameters, which take as many of its degrees of freedom.
        measured: False for a prior or a constraint.
        name: Of its data set, if there are several.
        unit: What its relative noise has been multiplied by.
    """

    noise: Noise
    size: int | None = None
    own_level: bool = False
    share: float = field(default=1, compare=False)
    measured: bool = True
    name: str = field(default="", compare=False)
    unit: float = field(default=1, compare=False)

    def spare(self, points: Any, rank: Any) -> Any:
        """The degrees of freedom of its level, in fits of `rank` parameters."""
        return np.maximum(points - self.share * rank, 0.5)


class Totals(NamedTuple):
    """Sums over one part's points, before its level weighs them."""

    points: Any
    deviance: Any
    pearson: Any  # the squares of the standardised residuals
    magnitude: Any  # the like for the data themselves
    own: Any  # the noise model's `residual_sums`, on a last axis


class _Live(NamedTuple):
    """The fits whose tuning has not settled."""

    places: np.ndarray  # among those that are being solved
    rows: np.ndarray  # of the problem
    starts: np.ndarray  # of their next round

    def where(self, wanted: np.ndarray) -> _Live:
        if np.count_nonzero(wanted) == len(wanted):
            return self
        return _Live(self.places[wanted], self.rows[wanted], self.starts[wanted])


@dataclass(frozen=True)
class Stacked(Noise):
    """The loss is the sum of those of the `parts`, each over the square of its level.

    Its tuning is, for each part, the logarithm of any level of its own and then its noise's tuning.
    If it is `anchored`, all is multiplied by the first part's level, whose units the loss keeps.
    """

    parts: tuple[Part, ...]
    anchored: bool = True
    independent = False

    def __post_init__(self) -> None:
        noises = [part.noise for part in self.parts if part.measured]
        widths = [part.own_level + part.noise.tuning_size for part in self.parts]
        vars(self).update(
            known_scale=all(noise.known_scale for noise in noises),
            takes_weights=all(noise.takes_weights for noise in noises),
            reweights=len(self.parts) > 1 or noises[0].reweights,
            pointwise=len(self.parts) == 1 and noises[0].pointwise,
            iterates=any(noise.iterates for noise in noises),
            support=max(noise.support for noise in noises),
            outside=noises[0].outside,
            # A spare number makes a kernel's last vector of a noise that only measures its level.
            tuning_size=sum(widths) or int(any(noise.is_tuned for noise in noises)),
            residual_sum_count=sum(4 + part.noise.residual_sum_count for part in self.parts),
            estimated_count=sum(n.estimated_count for n in noises)
            + max(0, sum(part.own_level for part in self.parts) - 1),
            unmeasured=sum(part.size or 0 for part in self.parts if not part.measured),
            effort=4,
        )

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(part.noise.name for part in self.parts if part.measured))

    @property
    def misfit_name(self) -> str:  # type: ignore[override]
        names = {part.noise.misfit_name for part in self.parts if part.measured}
        return names.pop() if len(names) == 1 and self.anchored else "scaled deviance"

    @property
    def is_tuned(self) -> bool:  # type: ignore[override]
        return self.tuning_size > 0

    @property
    def schemes(self) -> tuple[str, ...]:
        return self.parts[0].noise.schemes[:1] if not self.misfit_name else ("parametric",)

    @classmethod
    def of(cls, noise: Noise) -> Stacked:
        return noise if isinstance(noise, Stacked) else cls((Part(noise),))

    @classmethod
    def joining(cls, parts: Sequence[Part]) -> Noise:
        """Points that all have a known sigma need no more than least squares."""
        if all(part.noise == Gaussian(known_scale=True) for part in parts):
            return parts[0].noise
        return cls(tuple(parts), anchored=len(parts) == 1)

    def with_unmeasured(self, count: int) -> Stacked:
        """Followed by so many priors or constraints, whose noise is known."""
        last = Part(Gaussian(known_scale=True), count, share=0, measured=False)
        return replace(self, parts=(*self.parts, last))

    def for_kernel(self) -> Noise:
        return self._for_kernel

    @functools.cached_property
    def _for_kernel(self) -> Noise:
        parts = (replace(part, noise=part.noise.for_kernel()) for part in self.parts)
        return replace(self, parts=tuple(parts))

    def each(self, length: int, tuning: Any = None) -> Iterator[tuple[Part, slice, Any, Any]]:
        """Each part, its points among so many, its noise's tuning, and the factor on its rows."""
        rest = length - sum(part.size or 0 for part in self.parts)
        sizes = [rest if part.size is None else part.size for part in self.parts]
        xp, ends = jnp if isinstance(tuning, Array) else np, itertools.accumulate(sizes)
        for (part, own), end, size in zip(self._places(), ends, sizes, strict=True):
            if tuning is None:
                yield part, slice(end - size, end), None, None
                continue
            level = tuning[..., own.start - 1] if part.own_level else 0 * tuning[..., :1].sum(-1)
            anchor = tuning[..., 0] if self.anchored and self.parts[0].own_level else 0
            yield part, slice(end - size, end), tuning[..., own], xp.exp(anchor - level)

    def _places(self) -> Iterator[tuple[Part, slice]]:
        """Each part, and where its noise's tuning is. Any level of its own comes just before."""
        end = 0
        for part in self.parts:
            first = end + part.own_level
            yield part, slice(first, end := first + part.noise.tuning_size)

    def variance(self, mean: Any) -> Any:
        return self._joined(lambda part, mean: part.noise.variance(mean) + 0 * mean, mean)

    def deviance(self, y: Any, mean: Any) -> Any:
        return self._joined(lambda part, *arrays: part.noise.deviance(*arrays), y, mean)

    def check(self, y: Any, weighting: Any, forbid: Forbid) -> None:
        if len(self.parts) == 1:  # several were each checked before they were stacked
            self.parts[0].noise.check(y, weighting, forbid)

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        if len(self.parts) == 1:
            return self.parts[0].noise.constant(y, sqrt_weights)
        weights = np.broadcast_to(1.0 if sqrt_weights is None else sqrt_weights, y.shape)
        parts = self.each(y.shape[-1])
        return sum(p.noise.constant(y[..., at], weights[..., at]) for p, at, _, _ in parts)

    def first_guesses(self, values: np.ndarray, linear: Any, errors: np.ndarray) -> list[Any]:
        guesses = [part.noise.first_guesses(values, linear, errors) for part in self.parts]
        return max(guesses, key=len)

    # In compiled code.

    def effective_curve(self, model: ModelAt, points: Any, tuning: Array) -> Array:
        pieces = self._pieces(model, points, tuning)
        curves = [part.noise.effective_curve(*arguments) for part, arguments, _ in pieces]
        return jnp.concatenate(curves).reshape(points.y.shape)

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        if len(self.parts) == 1:
            return self.parts[0].noise.misfit(y, sqrt_weights, tuning)
        flat, weights = y.ravel(), weighted(sqrt_weights, y.shape, jnp.ones_like(y))
        each = [
            (part.noise.misfit(flat[at], weights[at], own), at, factor)
            for part, at, own, factor in self.each(y.size, tuning)
        ]

        def reweight(values: Array) -> Reweighted:
            rows = [(_rows(misfit, values[at]), factor) for misfit, at, factor in each]
            return Reweighted(
                jnp.concatenate([factor * r.sqrt_weight for r, factor in rows]),
                jnp.concatenate([factor * r.residual for r, factor in rows]),
                sum(factor**2 * r.cost for r, factor in rows),  # type: ignore[arg-type]
            )

        target = jnp.concatenate([misfit.target for misfit, _, _ in each]).reshape(y.shape)
        sizes = jnp.concatenate([factor * misfit.sizes for misfit, _, factor in each])
        return Misfit(target, sizes, reweight)

    def standardised(
        self, y: Array, mean: Array, sqrt_weights: Any, tuning: Array
    ) -> tuple[Array, Any]:
        flat, curve, weights = (
            jnp.broadcast_to(a, y.shape).ravel() for a in (y, mean, sqrt_weights)
        )
        found = []
        for part, at, own, factor in self.each(y.size, tuning):
            r, v = part.noise.standardised(flat[at], curve[at], weights[at], own)
            found.append(jnp.stack([factor * r, jnp.full_like(r, v)]))
        r, v = jnp.hstack(found).reshape(2, *y.shape)
        return r, v

    def residual_sums(self, model: ModelAt, points: Any, tuning: Array) -> list[Array]:
        sums = []
        for part, (curve, piece, own), _ in self._pieces(model, points, tuning):
            _, y, weights = piece
            misfit, mean = (
                part.noise.misfit(y, weights, own),
                part.noise.effective_curve(curve, piece, own),
            )
            rows = _rows(misfit, weighted(weights, y.shape, mean - misfit.target))
            sums += [jnp.sum(weights > 0), rows.cost, jnp.sum(rows.residual**2)]
            sums += [jnp.sum(misfit.sizes**2), *part.noise.residual_sums(curve, piece, own)]
        return sums

    def _pieces(self, model: ModelAt, points: Any, tuning: Array) -> Iterator[Any]:
        """Each part, with the model, the flat points and the tuning that its methods take."""
        y = points.y
        weights = weighted(points.sqrt_weights, y.shape, jnp.ones_like(y))
        for part, at, own, factor in self.each(y.size, tuning):

            def curve(inputs: Any, frozen: bool = False, at: slice = at) -> Array:
                return jnp.broadcast_to(model(inputs, frozen), y.shape).ravel()[at]

            yield (
                part,
                (curve, points._replace(y=y.ravel()[at], sqrt_weights=weights[at]), own),
                factor,
            )

    # Fitting.

    def solve(self, local: LocalSolver, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        if not self.is_tuned:
            return self.solve_at(local, rows, starts)
        tuning = np.zeros((rows.max(initial=0) + 1, self.tuning_size))
        found = Estimates.zeros(len(rows), len(local.parameters.free))
        sums = np.zeros((len(rows), self.residual_sum_count))
        if self.anchored and self.parts[0].own_level:  # of which nothing is known yet
            sums = self._sums(local, rows, starts, tuning)
            tuning[rows] = self._retuned(tuning[rows], sums, found.rank, only_levels=True)
        live, changes = _Live(np.arange(len(rows)), rows, starts), dict[str, float]()
        for _ in range(_MOST_ROUNDS):
            ends = self.solve_at(local, live.rows, live.starts, tuning=tuning, **changes)
            found.replace(live.places, ends)
            live = _Live(live.places, live.rows, local.parameters.with_free(live.starts, ends.x))
            live, changes = live.where(ends.converged), {"damping": 1e-6}
            if not live.rows.size:
                break
            sums[live.places] = latest = self._sums(local, live.rows, live.starts, tuning)
            old = tuning.take(live.rows, 0)
            new = self._retuned(old, latest, found.rank[live.places])
            live = live.where(moved := abs(new - old).max(1) > _TOLERANCE)
            if not live.rows.size:
                break
            tuning[live.rows] = new[moved]
        self._complete(found, tuning[rows], sums)
        return found

    @property
    def guides(self) -> tuple[Noise, ...]:
        own = [
            next((g for g in p.noise.guides if type(g) is type(p.noise)), p.noise)
            for p in self.parts
        ]
        parts = tuple(
            replace(part, noise=noise) for part, noise in zip(self.parts, own, strict=True)
        )
        first = () if parts == self.parts else (replace(self, parts=parts),)
        return (*first, LEAST_SQUARES) if any(part.noise.guides for part in self.parts) else ()

    def tuning_at(self, local: LocalSolver, rows: np.ndarray, values: np.ndarray, rank: Any) -> Any:
        """The tuning that `solve` settled on, for fits that ended at these `values`."""
        tuning = np.zeros((rows.max(initial=0) + 1, self.tuning_size))
        for _ in range(_MOST_ROUNDS):
            before = tuning[rows]
            tuning[rows] = self._retuned(before, self._sums(local, rows, values, tuning), rank)
            if not (abs(tuning[rows] - before) > _TOLERANCE / 10).any():
                break
        return tuning[rows]

    def _sums(self, local: LocalSolver, rows: np.ndarray, values: np.ndarray, tuning: Any) -> Any:
        return local.measure(self, rows, values, tuning=tuning)[:, -self.residual_sum_count :]

    def _totals(self, sums: np.ndarray) -> list[Totals]:
        totals, end = [], 0
        for part in self.parts:
            own = sums[:, end : (end := end + 4 + part.noise.residual_sum_count)]
            totals.append(Totals(own[:, 0], own[:, 1], own[:, 2], own[:, 3], own[:, 4:]))
        return totals

    @np.errstate(all="ignore")
    def _retuned(self, tuning: Any, sums: Any, rank: Any, only_levels: bool = False) -> np.ndarray:
        new = tuning.copy()
        for (part, own), totals in zip(self._places(), self._totals(sums), strict=True):
            if part.own_level:
                new[:, own.start - 1] = np.log(_level(part, totals, rank))
            if part.noise.tuning_size and not only_levels:
                new[:, own] = part.noise.retuned(tuning[:, own], totals.own, part.share * rank)
        return np.where(np.isfinite(new), new, tuning)

    @np.errstate(all="ignore")
    def _complete(self, found: Estimates, tuning: np.ndarray, sums: np.ndarray) -> None:
        """Give each fit its noise level, and what the tuning adds to its likelihood."""
        each, likelihood = (
            self._totals(sums),
            np.zeros(len(found)) + self.tuned_constant(tuning, sums),
        )
        for part, totals in zip(self.parts, each, strict=True):
            known = part.noise.known_scale or not part.measured
            likelihood -= (
                totals.deviance if known else _profiled(totals.deviance, totals.points)
            ) / 2
        points = sum(totals.points for totals in each)
        if not self.known_scale:
            level = _level(self.parts[0], each[0], found.rank) if self.anchored else 1
            found.noise = np.where(points > found.rank, level, np.inf)
        # A result adds this to the likelihood that it would work out from `norm` alone.
        usual = found.norm**2 if self.known_scale else _profiled(found.norm**2, points)
        found.constant = likelihood + usual / 2
        found.misfit = np.exp(np.minimum(-likelihood / points, 300))

    # After the fit.

    def at(self, tuning: Any) -> Any:
        """The noise of a new point, which only a lone data set has."""
        part, _, own, _ = next(self.each(0, tuning))
        return part.noise.at(own)

    def tuned_constant(self, tuning: np.ndarray, sums: np.ndarray) -> Any:
        pairs = zip(self._places(), self._totals(sums), strict=True)
        return sum(p.noise.tuned_constant(tuning[:, own], total.own) for (p, own), total in pairs)

    def estimates(self, tuning: np.ndarray) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for part, _, own, factor in self.each(0, tuning):
            numbers = part.noise.estimates(own)
            if part.own_level and not self.anchored:
                numbers = {"noise": part.unit / factor, **numbers}
            found |= {"_".join(filter(None, (k, part.name))): v for k, v in numbers.items()}
        return found

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        y, inputs = np.empty(draw.shape), draw.inputs
        for part, at, own, factor in self.each(y.shape[1], draw.tuning):
            # A known noise is drawn as it is, and an estimated one at this data set's level.
            known = part.noise.known_scale or not part.measured
            level = 1 if known else draw.level / np.reshape(factor, (-1, 1))
            arrays = {name: getattr(draw, name)[:, at] for name in ("y", "mean", "sd")}
            piece = draw._replace(**arrays, inputs=inputs, level=level, tuning=own)
            piece = part.noise.simulate(rng, piece._replace(shape=y[:, at].shape))
            y[:, at], inputs = piece.y, piece.inputs
        return draw._replace(y=y, inputs=inputs)

    def describe_errors(self, dof: int) -> str:
        if sum(part.measured for part in self.parts) == 1:
            return self.parts[0].noise.describe_errors(dof)
        if self.known_scale:
            return "Errors follow from the known noise of each data set."
        return "Errors use a noise level estimated for each data set whose noise was not given."

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_for_kernel"}

    def _joined(self, function: Any, *arrays: Any) -> Any:
        parts = self.each(arrays[0].shape[-1])
        found = [function(part, *(array[..., at] for array in arrays)) for part, at, _, _ in parts]
        return (jnp if isinstance(found[0], jax.Array) else np).concatenate(found, -1)


def _rows(misfit: Misfit, values: Array) -> Reweighted:
    if misfit.reweight is None:
        return Reweighted(jnp.ones_like(values), values, jnp.sum(values**2))
    return misfit.reweight(values)


def _level(part: Part, totals: Totals, rank: Any) -> np.ndarray:
    spare = part.spare(totals.points, rank)
    return np.sqrt(np.maximum(totals.pearson, _FAINTEST**2 * totals.magnitude + 1e-300) / spare)


def _profiled(deviance: Any, points: Any) -> Any:
    """−2·log-likelihood, less its constant, at the best level of the noise."""
    return points * (np.log(np.maximum(deviance, 1e-300) / points) + 1)
