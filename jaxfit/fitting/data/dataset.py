"""The measurements of a fit or a batch, and which of their points count."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.arrays import namespace
from jaxfit.fitting.chunks import PerFit
from jaxfit.fitting.columns import Column, as_rows, column, raise_fault
from jaxfit.fitting.data.outputs import Outputs
from jaxfit.fitting.model import Layout, Shape, broadcasts
from jaxfit.fitting.noise import Noise

# Called with a column, which of its entries are bad, what they are, and the remedy.
OnFault = Callable[[Column, np.ndarray, str, str], None]


class Points(NamedTuple):
    """The arrays that compiled code fits. In a batch, each is shared or is marked `PerFit`."""

    inputs: list[Any]  # the variables
    y: Any  # on the scale of the model
    sqrt_weights: Any  # broadcasts to y, and is zero at the points left out; None if all are one

    def in_order(self) -> Points:
        """The same points sorted along the last axis by any `unsorted_variable`, as checks need."""
        length = self.y.shape[-1:]
        if (key := unsorted_variable(self.inputs, length)) is None:
            return self
        xp = namespace(*self.inputs, self.y, self.sqrt_weights)
        order = xp.argsort(self.inputs[key])
        if any(a.shape[-1:] == length and a.size < order.size for a in self.inputs):
            return self  # a variable that the fits share cannot follow the order of each

        def arranged(array: Any) -> Any:
            if np.shape(array)[-1:] != length:
                return array
            if order.size == length[0]:
                return xp.take(array, order.ravel(), -1)
            return xp.take_along_axis(xp.broadcast_to(array, self.y.shape), order, -1)

        return Points([*map(arranged, self.inputs)], arranged(self.y), arranged(self.sqrt_weights))


class Dataset(NamedTuple):
    """Measurements in the shapes that were given, or after `rows` with one axis of fits."""

    x: Sequence[Column]  # the variables
    y: Column
    weighting: Column | None  # sigma, weights, or the noise model's own array
    noise: Noise
    omit_nan: bool = False  # a NaN leaves its point out, and is no fault
    layout: Layout = None  # how the variables were given
    batch: Shape = ()  # the leading axes of y, which run over the fits
    auxiliary: Sequence[Column] = ()  # what the noise model reads beside the variables
    outputs: Outputs | None = None  # the form of one fit's y, if it has been flattened
    name: str = ""  # if it is one of those of a joint fit
    members: Sequence[Dataset] = ()  # those, if this is all of them in a row

    @property
    def columns(self) -> list[Column]:
        return [*self.x, *self.auxiliary, self.y, *([self.weighting] if self.weighting else ())]

    def map(self, function: Callable[[Column], Column]) -> Self:
        """The same data set, with `function` applied to each column."""
        x, weighting = [*map(function, self.x)], self.weighting and function(self.weighting)
        auxiliary = self.auxiliary and [*map(function, self.auxiliary)]
        members = self.members and [member.map(function) for member in self.members]
        y = function(self.y)
        return self._replace(x=x, y=y, weighting=weighting, auxiliary=auxiliary, members=members)

    def rows(self, rows: slice = slice(None)) -> Self:
        """Some fits of a batch, which are read from any file. Each column is (fits, points)."""
        data = self
        if (weighting := self.weighting) and not weighting.values.shape:
            data = self._replace(weighting=weighting._replace(values=weighting.values[None]))
        data = data.map(lambda source: as_rows(source, self.batch, rows))
        return data._replace(batch=data.y.values.shape[:1])

    def take(self, rows: Any) -> Self:
        """Some fits of a data set from `rows`."""
        data = self.map(lambda source: source.take(rows))
        return data._replace(batch=data.y.values.shape[:1])

    def inputs(self, rows: Any = slice(None)) -> list[Any]:
        """The variables of one fit, or of some fits of a batch, as `Curve.evaluate` takes them."""
        return [
            as_input(source.take(rows) if self.batch else source, bool(self.batch))
            for source in self.x
        ]

    def points(self, on_fault: OnFault = raise_fault) -> Points:
        """Check the values, and give each point its weight."""
        sqrt_weights = self.sqrt_weights(on_fault)
        y = self.noise.response(self.y.values, self.weighting and self.weighting.values)
        return Points([source.filled() for source in self.x], y, sqrt_weights)

    def sqrt_weights(self, on_fault: OnFault) -> np.ndarray | None:
        """What each residual is multiplied by. This alone decides which points count.

        A point is left out if it is masked, weightless, or has a NaN that is to be omitted. A bad
        value at such a point is no fault.
        """
        y, weighting = self.y, self.weighting
        unclean = [c for c in self.columns if c.mask is not None or not _is_finite(c.values)]
        if unclean:
            unclean = [part for c in unclean for part in self._per_point(c, on_fault)]
        dropped: Any = np.False_

        def forbid(source: Any, bad: np.ndarray, what: str, remedy: str) -> None:
            if isinstance(source, str):
                source = y if source == y.name else weighting
            if bad.any() and (bad := bad & ~dropped).any():
                on_fault(source, bad, what, remedy)

        if weighting is None and not unclean:
            self.noise.check(y.values, None, forbid)
            return None
        xp = namespace(*[source.values for source in self.columns])
        if weighting and weighting.name != "sigma":
            dropped = weighting.values == 0
        for source in unclean:
            if source.mask is not None:
                dropped = dropped | source.mask
            if self.omit_nan:
                dropped = dropped | xp.isnan(source.values)
        for source in unclean:
            nan, infinite = xp.isnan(source.values), xp.isinf(source.values)
            forbid(source, nan, "NaN entries", 'drop them with nan_policy="omit"')
            forbid(source, infinite, "infinite entries", "values must be finite; mask them")
        factors: Any = 1.0
        if weighting:
            values = weighting.values.astype(float, copy=False)
            forbid(weighting, values < 0, "negative entries", "correct or mask them")
            if weighting.name == "sigma":
                remedy = "it must be positive; correct or mask them"
                forbid(weighting, values == 0, "zero entries", remedy)
            with np.errstate(all="ignore"):
                factors = 1 / values if weighting.name == "sigma" else xp.sqrt(values)
        self.noise.check(y.values, weighting and weighting.values, forbid)
        return xp.where(dropped, 0.0, factors) if dropped.any() else xp.asarray(factors)

    def used(self) -> np.ndarray:
        """Which entries of y count, or would if their NaNs were omitted."""
        sqrt_weights = self._replace(omit_nan=True).sqrt_weights(ignore_fault)
        return np.broadcast_to(sqrt_weights is None or sqrt_weights != 0, self.y.values.shape)

    def likelihood_terms(self, y: np.ndarray, sqrt_weights: np.ndarray | None) -> tuple[Any, Any]:
        """The number of points and the noise's `constant`, along the last axis of a response."""
        points = y.shape[-1]
        if sqrt_weights is not None:
            sqrt_weights = namespace(sqrt_weights).atleast_1d(sqrt_weights)
            points = (sqrt_weights > 0).sum(-1) * (points // sqrt_weights.shape[-1])
        return points, self.noise.constant(y, sqrt_weights)

    def _per_point(self, source: Column, on_fault: OnFault) -> list[Column]:
        """The parts of a column that line up with y: all of it, or each row of a stack."""
        (name, values, mask, _), shape = source, self.y.values.shape
        if broadcasts(values.shape, shape):
            return [source]
        if values.shape[1:] == shape:
            masks = [None] * len(values) if mask is None else mask
            return [Column(f"{name}[{i}]", values[i], masks[i]) for i in range(len(values))]
        # A gap here belongs to no one point. In a batch it fails the fits that it reaches.
        if not self.batch and (bad := ~np.isfinite(source.filled())).any():
            on_fault(source, bad, "NaN, infinite or masked entries", "remove them before fitting")
        return []


def _is_finite(values: Any) -> bool:
    if values.dtype.kind in "biu":
        return True
    if type(values) is np.ndarray:  # on a few values, `all` takes four times as long
        return np.count_nonzero(np.isfinite(values)) == values.size
    return namespace(values).isfinite(values).all()


def unsorted_variable(inputs: Sequence[Any], length: Shape) -> int | None:
    """The first variable with an axis of this `length`, unless any such only rises or falls."""
    first = None
    for i, x in enumerate(inputs):
        if length and x.shape[-1:] == length:
            later, earlier = x[..., 1:], x[..., :-1]
            if namespace(x).count_nonzero(later < earlier) and (later > earlier).any():
                first = i if first is None else first
            elif len(inputs) == 1 or (later != earlier).any():
                return None
    return first


def as_input(source: Column, batched: bool) -> Any:
    """A variable of one fit, or one from `as_rows`, as a curve's `evaluate` takes it."""
    values = np.asarray(source.filled(), float)
    return values if not batched else values[0] if source.shared else PerFit(values)


def ignore_fault(source: Column, bad: np.ndarray, what: str, remedy: str) -> None:
    """For data that have been fitted already."""


def weighting_column(
    noise: Noise, sigma: Any, weights: Any, shape: Shape, lazy: bool = False, complex: bool = False
) -> Column | None:
    """Whichever of `sigma`, `weights` and the noise model's own array weighs a y of this shape."""
    if sigma is not None and weights is not None:
        raise ValueError("give sigma (true standard deviations) or weights (relative), not both")
    name, values = ("weights", weights) if sigma is None else ("sigma", sigma)
    if values is not None and not noise.takes_weights:
        raise ValueError(f"{type(noise).__name__} counts fix their own variance: leave out {name}")
    if values is not None and noise.weighting():
        raise ValueError(f"{type(noise).__name__} gives the size of the noise: leave out {name}")
    name, values = noise.weighting() or (name, values)
    if values is None:
        return None
    source = column(name, values, lazy, complex)
    if not broadcasts(source.values.shape, shape):
        raise ValueError(
            f"{name} has shape {source.values.shape}, but y has shape {shape}: give a scalar or "
            "one value per point (or, for one per fit of a batch, add a last axis of 1)"
        )
    return source
