"""What the user's arrays call things: the names of x and y, and the labels of a batch's fits."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.fitting.data.dimensions import Dimensions
from jaxfit.fitting.model import Shape


class Coordinate(NamedTuple):
    """Labels along some of a batch's dimensions."""

    dims: tuple[Any, ...]
    values: np.ndarray
    attrs: dict[str, Any]
    dtype: str = ""  # as pandas calls it, if NumPy has no such type


class Labels(NamedTuple):
    """Whatever was not named is empty.

    Attributes:
        x: For each variable, its name with any unit.
        y: The same for y.
        outputs: The names of its rows or columns, if each is one output of the model.
        dims: The names of a batch's axes.
        coords: By name, those that do not vary between the points of one fit.
        levels: If y was a frame, the names of the levels of its index, which are the `coords`.
        members: For each data set of a joint fit, its own `x`, `y` and `outputs`.
    """

    x: tuple[str, ...] = ()
    y: str = ""
    outputs: tuple[str, ...] = ()
    dims: tuple[Any, ...] = ()
    coords: Mapping[Any, Coordinate] = {}
    levels: tuple[Any, ...] = ()
    members: tuple[Any, ...] = ()

    @classmethod
    def of(cls, x: Any, y: Any, layout: Any, dimensions: Dimensions | None, batch: Shape) -> Self:
        """From x and y as the user gave them."""
        if isinstance(layout, tuple):
            names = tuple(_title(x[key], key) for key in layout)
        else:
            names = tuple(map(_title, x if layout else [x]))
        if dimensions:
            dims, own = dimensions.names[: len(batch)], dimensions.names[len(batch) :]
            coords = {
                name: Coordinate(c.dims, np.array(c.values), dict(c.attrs))
                for name, c in y.coords.items()
                if set(c.dims) <= set(dims)
            }
            outputs = dimensions.labels.get(min(own, key=y.sizes.get), ()) if own[1:] else ()
            return cls(names, _title(y), tuple(map(str, outputs)), dims, coords)
        if not hasattr(y, "columns") or (batch and not hasattr(y, "index")):
            return cls(names, _title(y))
        if not batch:
            by_row = len(y) < len(y.columns) and hasattr(y, "index")
            return cls(names, outputs=tuple(map(str, y.index if by_row else y.columns)))
        index, coords = y.index, {}
        dim = index.name if index.nlevels == 1 and index.name is not None else "fit"
        for level, name in enumerate(index.names):
            values = index.get_level_values(level)
            dtype = "" if isinstance(values.dtype, np.dtype) else str(values.dtype)
            key = name if name is not None else dim if index.nlevels == 1 else f"level_{level}"
            coords[key] = Coordinate((dim,), np.array(values), {}, dtype)
        return cls(names, dims=(dim,), coords=coords, levels=tuple(index.names))

    @classmethod
    def joined(cls, each: list[Self]) -> Self:
        """Those of a joint fit, whose batch is labelled as that of its first data set is."""
        return each[0]._replace(x=(), y="", outputs=(), members=tuple(one[:3] for one in each))

    def member(self, index: int) -> Self:
        x, y, outputs = self.members[index] if self.members else Labels()[:3]
        return self._replace(x=x, y=y, outputs=outputs, members=())

    def dimensions(self, batch: Shape) -> tuple[Any, ...]:
        """The names of the batch's axes, whether or not the user gave any."""
        numbered = tuple(f"dim_{i}" for i in range(len(batch)))
        return self.dims or (("fit",) if len(batch) == 1 else numbered)

    def heading(self, batch: Shape) -> str:
        """What `of_fit` gives the values of."""
        return ", ".join(map(str, self.coords if self.levels else self.dims)) or "fit"

    def of_fit(self, row: int, batch: Shape) -> str:
        """The label of one fit, or else its position."""
        if self.levels:
            return ", ".join(_shown(c.values[row]) for c in self.coords.values())
        places = zip(self.dimensions(batch), np.unravel_index(row, batch), strict=True)
        return ", ".join(
            _shown(self.coords[d].values[i] if d in self.coords else i) for d, i in places
        )

    def selected(self, key: Any, rows: np.ndarray, batch: Shape) -> Self:
        """The labels of `batch[key]`, which are the flat `rows` of the batch."""
        dims, parts = self.dimensions(batch), list[Any](key if isinstance(key, tuple) else [key])
        places = dict(zip(dims, np.unravel_index(rows, batch), strict=True))
        if ellipses := [i for i, part in enumerate(parts) if part is ...]:
            parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(batch) - len(parts) + 1)
        parts += [slice(None)] * (len(batch) - len(parts))
        # Numbers and slices, or a list for the only axis, leave each axis its meaning.
        plain = all(isinstance(part, slice | int | np.integer) for part in parts)
        if plain or len(batch) == rows.ndim == 1:
            kept = tuple(d for d, part in zip(dims, parts, strict=False) if not _is_number(part))
        else:
            kept, plain = Labels().dimensions(rows.shape), False
        coords = {}
        for name, c in self.coords.items():
            if plain:
                own: Any = *(parts[dims.index(d)] for d in c.dims), ...
                values = c.values[own]
                coords[name] = c._replace(dims=tuple(d for d in c.dims if d in kept), values=values)
            else:
                own = *(places[d] for d in c.dims), ...
                values = c.values[own]
                coords[name] = c._replace(dims=kept if c.dims else (), values=values)
        index = self.levels if rows.ndim == 1 else ()
        return self._replace(dims=kept if self.dims else (), coords=coords, levels=index)


def _is_number(part: Any) -> bool:
    return isinstance(part, int | np.integer)


def _title(array: Any, name: Any = None) -> str:
    attrs = getattr(array, "attrs", None) or {}
    name = attrs.get("long_name") or (getattr(array, "name", None) if name is None else name)
    if not isinstance(name, str) or hasattr(array, "file"):  # an HDF5 data set's name is its path
        return ""
    return f"{name} ({attrs['units']})" if attrs.get("units") else name


def _shown(label: Any) -> str:
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return f"{label:.10g}" if isinstance(label, float) else str(label)
