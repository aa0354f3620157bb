"""From a model and data as the user gave them to the one curve and loss that are minimised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.columns import Column, raise_fault
from jaxfit.fitting.data.dataset import Dataset
from jaxfit.fitting.data.outputs import without_gaps
from jaxfit.fitting.model import Curve, Shape
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.noise.stacked import Part, Stacked
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.ties import Ties


def assembled(curve: Curve, data: Dataset, parameters: ParameterMap) -> tuple[Curve, Dataset]:
    """The curve gives a row of y, followed by any priors, and takes what the noise model reads."""
    data = data._replace(members=()) if data.members else data
    if not (data.outputs or data.auxiliary or parameters.priors or data.noise.is_tuned):
        return curve, data
    noise = whole_noise(data.noise, parameters)
    if not data.outputs:  # a constant model still has a value at each point
        curve = curve._replace(shape=data.y.values.shape[len(data.batch) :])
    data = (
        _with_priors(data, parameters, noise) if parameters.priors else data._replace(noise=noise)
    )
    if not (data.outputs or data.auxiliary or parameters.priors):
        return curve, data
    places = tuple(map(parameters.all_names.index, parameters.priors or ()))
    wrapper = _Row(len(data.x), places, parameters.ties, flat=bool(data.outputs or places))
    x = [*data.x, *data.auxiliary]
    shapes = [c.values.shape[-1:] if data.batch else c.values.shape for c in x]
    whole = curve.wrapped(wrapper, len(parameters.names), shapes)
    return whole._replace(source=curve if places else None), data._replace(x=x, auxiliary=())


def whole_noise(noise: Noise, parameters: ParameterMap) -> Noise:
    """The noise model of the points and of any priors, which can find its own tuning."""
    if not parameters.priors:
        return Stacked.of(noise) if noise.is_tuned else noise
    if not (noise.is_likelihood and noise.smooth):
        raise ValueError(f"priors need a likelihood, which loss={noise.name!r} is not")
    stacked = Stacked.of(noise)
    if len(stacked.parts) == 1 and not noise.known_scale:  # while that of a prior is known
        stacked = replace(stacked, parts=(replace(stacked.parts[0], own_level=True),))
    return stacked.with_unmeasured(len(parameters.priors))


def joined(sets: Sequence[Dataset], shares: Sequence[tuple[int, float]], batch: Shape) -> Dataset:
    """The data sets of a joint fit, in a row. For each, `shares` has two numbers.

    They are how many free parameters it reads, and the `Part.share` that it has of them all.
    """
    x, auxiliary = [source for data in sets for source in data.x], list[Column]()
    parts, rows, first = [], [], 0
    for data, (reads, share) in zip(sets, shares, strict=True):
        (y, sd), count = responses(data), len(data.x)
        own_level, unit = len(sets) > 1 and not data.noise.known_scale, 1.0
        if own_level and (points := np.isfinite(sd).sum(-1).max()) <= reads:
            raise ValueError(
                f"data set {data.name!r} has {points} points for {reads} parameters, which leaves "
                "none to show its noise: give its sigma"
            )
        if own_level and not data.auxiliary:  # so that a search weighs the sets about alike
            unit = _typical_step(y / sd)
        start = len(x) + len(auxiliary)
        places = [*range(first, first + count), *range(start, start + len(data.auxiliary))]
        parts.append(
            Part(data.noise.moved(places), y.shape[-1], own_level, share, name=data.name, unit=unit)
        )
        rows.append((y, sd * unit))
        auxiliary, first = [*auxiliary, *data.auxiliary], first + count
    whole = Dataset(
        x, sets[0].y, None, sets[0].noise, False, len(x), batch, auxiliary, members=sets
    )
    y, sd = (np.concatenate(arrays, -1) for arrays in zip(*rows, strict=True))
    return stacked_dataset(whole, y, sd, Stacked.joining(parts))


def _typical_step(rows: np.ndarray) -> float:
    """The middle one of the gaps between unlike neighbours, or one if there are none."""
    gaps = abs(rows[..., 1:] - rows[..., :-1])
    gaps = gaps[gaps > 0]
    return np.partition(gaps, gaps.size // 2).item(gaps.size // 2) if gaps.size else 1.0


def responses(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The checked y and its relative noise, with one row for each fit, to be stacked with others.

    The noise is infinite at a point that is left out, and y is NaN in a fit whose data are bad.
    """
    rows = data.rows() if data.batch else data
    good = np.ones(rows.batch, bool)

    def on_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
        if source.shared or not data.batch:
            raise_fault(source, bad.any(0) if data.batch else bad, what, remedy)
        good[:] &= ~bad.any(1)

    _, y, sqrt_weights = rows.points(on_fault)
    y, sd = np.array(y, float), np.ones(y.shape)
    if sqrt_weights is not None:
        with np.errstate(divide="ignore"):
            sd /= sqrt_weights
        y[~(sd < np.inf)] = 0
    if data.batch:
        y[~good] = np.nan
    return y.reshape(*data.batch, -1), sd.reshape(*data.batch, -1)


def stacked_dataset(data: Dataset, y: np.ndarray, sd: np.ndarray, noise: Noise) -> Dataset:
    """`data`, with stacked `responses` in place of its own y, which x no longer lines up with."""
    mask = np.isinf(sd) & ~np.isnan(y)
    data = data._replace(
        x=[*map(without_gaps, data.x)], auxiliary=[*map(without_gaps, data.auxiliary)]
    )
    measured = Column("y", y, mask if mask.any() else None)
    sigma = Column("sigma", np.where(np.isfinite(sd) & (sd > 0), sd, 1))
    return data._replace(y=measured, weighting=sigma, noise=noise, omit_nan=False)


def _with_priors(data: Dataset, parameters: ParameterMap, noise: Noise) -> Dataset:
    """A prior is one more point."""
    assert parameters.priors
    priors = np.stack(np.broadcast_arrays(*parameters.priors.values()), -1)
    y, sd = responses(data)
    priors = np.broadcast_to(priors, (np.prod(data.batch, dtype=int), *priors.shape[1:]))
    values, errors = (a.reshape(*data.batch, -1) for a in priors.swapaxes(0, 1))
    values = np.where(errors > 0, values, np.nan)  # a bad prior fails its own fit
    return stacked_dataset(
        data, np.concatenate([y, values], -1), np.concatenate([sd, errors], -1), noise
    )


@dataclass(frozen=True)
class _Row:
    """For `Curve.wrapped`: the model on its own `variables`, then the parameters at `places`."""

    variables: int
    places: tuple[int, ...]
    ties: Ties | None
    flat: bool

    def __call__(self, model: Callable[..., Array], values: Any, x: Any) -> Array:
        curve = model(values, x[: self.variables])
        if not self.flat:
            return curve
        every = self.ties.expand(values) if self.ties else values
        return jnp.hstack([curve.ravel(), *(every[i] for i in self.places)])
