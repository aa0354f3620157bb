"""A y that is complex, or has several outputs in a batch, as one real row for each fit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.columns import Column
from jaxfit.fitting.model import Shape, broadcasts


class Outputs(NamedTuple):
    """The form of one fit's y. A row holds all of the real parts, and then any imaginary ones."""

    shape: Shape
    complex: bool

    def flattened(self, source: Column, batch: Shape) -> Column:
        """y, or an array that broadcasts to it. A real one serves both parts of a complex y."""
        name, values, mask, _ = source
        own = values.shape[: max(0, values.ndim - len(self.shape))]

        def flat(array: np.ndarray) -> np.ndarray:
            rows = np.broadcast_to(array, own + self.shape).reshape(*own, math.prod(self.shape))
            parts = (rows.real, rows.imag) if np.iscomplexobj(rows) else (rows, rows)
            return np.concatenate(parts, -1) if self.complex else rows

        if np.iscomplexobj(values):  # a NaN in either part spoils the point
            values = np.where(np.isnan(values), complex(np.nan, np.nan), values)
        return Column(name, flat(values), None if mask is None else flat(mask))

    def restored(self, rows: Any) -> Any:
        """The inverse of `flattened`, for an array or a masked array."""
        if self.complex:
            real, imaginary = rows[..., : (half := rows.shape[-1] // 2)], rows[..., half:]
            rows = real + 1j * imaginary
        return rows.reshape(*rows.shape[:-1], *self.shape)

    def gaps_in(self, x: Sequence[Column], batch: Shape, omit_nan: bool) -> np.ndarray | None:
        """Which entries of y are left out for a missing x, as `flattened` has them."""
        gaps = np.zeros((), bool)
        for source in x:
            missing = np.isnan(source.filled()) if omit_nan else source.mask
            if missing is not None and missing.any():
                if batch:  # whose x has no axis of outputs
                    missing = np.expand_dims(missing, (*range(-len(self.shape), -1),))
                if broadcasts(missing.shape, batch + self.shape):
                    gaps = gaps | missing
        if not gaps.any():
            return None
        return self.flattened(Column("", np.broadcast_to(gaps, batch + self.shape)), batch).values


def without_gaps(source: Column) -> Column:
    """A variable with some valid value where it has none, once those points have been left out."""
    values = source.filled()
    if not (missing := np.isnan(values)).any() or missing.all():
        return source
    return source._replace(values=np.where(missing, values[~missing][0], values), mask=None)
