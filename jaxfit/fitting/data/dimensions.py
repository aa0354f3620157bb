"""Arrays with named dimensions, such as xarray's, lined up by name instead of by position."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np


class Dimensions(NamedTuple):
    """The dimensions of y, with a batch's points last."""

    names: tuple[Any, ...]
    labels: dict[Any, np.ndarray]  # the coordinates along those that have them
    batched: bool
    moved: int | None = None  # the axis that held the points, if that was not the last

    @classmethod
    def of(cls, x: Any, y: Any, batched: bool) -> Self | None:
        """None unless y has named dimensions."""
        if not _is_named(y):
            return None
        names, labels = y.dims, {name: y[name].values for name in y.dims if name in y.coords}
        if not batched or not names or (points := _points(x, y)) == names[-1]:
            return cls(names, labels, batched)
        order = (*(name for name in names if name != points), points)
        return cls(order, labels, batched, names.index(points))

    def per_point(self, argument: str, value: Any) -> Any:
        """x, y, sigma or weights, with their axes where y now has them."""

        def aligned(array: Any) -> Any:
            if _is_named(array) or self.moved is None or np.ndim(array) < 2:
                return _aligned(argument, array, self.names, self.labels)
            if np.ndim(array) < len(self.names):
                raise ValueError(f"{argument} needs named dimensions, or an axis for each of y's")
            return np.moveaxis(array, self.moved, -1)  # a plain array is laid out as y was

        return _mapped(aligned, value, tuple)

    def new_points(self, x: Any) -> Any:
        """An x to predict at, whose points need not be those of y."""
        labels = {n: self.labels[n] for n in self.names[:-1] if self.batched and n in self.labels}
        return _mapped(lambda array: _aligned("x", array, self.names, labels), x, tuple)

    def per_fit(self, argument: str, value: Any) -> Any:
        """p0, bounds or fixed, with their axes where the batch has them."""
        names = self.names[:-1] if self.batched else ()
        return _mapped(
            lambda array: _aligned(argument, array, names, self.labels, True), value, tuple | list
        )


def _is_named(value: Any) -> bool:
    return isinstance(getattr(value, "dims", None), tuple) and hasattr(value, "coords")


def _mapped(function: Callable[[Any], Any], value: Any, sequences: Any) -> Any:
    """`value`, with `function` applied to each array in its mappings and `sequences`."""
    if isinstance(value, Mapping):
        return {key: _mapped(function, item, sequences) for key, item in value.items()}
    if isinstance(value, sequences):
        return tuple(_mapped(function, item, sequences) for item in value)
    return function(value)


def _points(x: Any, y: Any) -> Any:
    """The dimension of a batch's y along which x varies. Where x does not say, it is the last."""
    parts = [*x.values()] if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
    named = [part for part in parts if _is_named(part) and set(part.dims) & set(y.dims)]
    found = {name for part in named for name in part.dims if name in y.dims}
    if not named:  # plain values may still be those of a coordinate
        axes = [c for c in y.coords.values() if c.ndim == 1]
        found = {c.dims[0] for c in axes for part in parts if np.array_equal(c.values, part)}
    if len(found) == 1:
        return found.pop()
    # Several are no doubt if every variable has the last, as when each fit has its own x.
    if not found or (y.dims[-1] in found and all(y.dims[-1] in part.dims for part in named)):
        return y.dims[-1]
    raise ValueError(
        f"x could run along any of {sorted(map(str, found))}, but a batch has one dimension of "
        "points: give x as y's coordinate, or join the dimensions with .stack(), or move the "
        "points last with .transpose() and pass .values"
    )


def _aligned(
    argument: str, array: Any, names: tuple[Any, ...], labels: Any, every_axis: bool = False
) -> Any:
    """`array` with its dimensions in the order of `names`, and of length one where it lacks one."""
    if not _is_named(array) or not array.dims or not set(array.dims) <= set(names):
        return array
    for name in array.dims:
        if name in labels and name in array.coords:
            own = array[name].values
            if own.shape == labels[name].shape and not np.array_equal(own, labels[name]):
                raise ValueError(
                    f"{argument} and y have different coordinates along {name!r}: align them, as "
                    "with .reindex_like(y), or pass .values to match them by position"
                )
    wanted = names if every_axis else names[min(map(names.index, array.dims)) :]
    plain = array.drop_vars([name for name in array.coords if name not in array.dims])
    return plain.expand_dims([n for n in wanted if n not in array.dims]).transpose(*wanted)
