"""A density over its integral, and the quadrature that gives the integral."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxfit.fitting.model.forms import Combination, Form, Layout


class Grid(NamedTuple):
    """Double-exponential quadrature. It crowds its nodes at the ends, where a pole may be.

    Over an infinite range, many nodes lie within a few `scale` of the finite end or of `centre`.
    """

    low: float
    high: float
    size: int  # how many nodes
    centre: float = 0
    scale: float = 1

    @classmethod
    def around(cls, events: np.ndarray, low: float, high: float, size: int) -> Grid:
        if math.isfinite(high - low):
            return cls(low, high, size)
        # These are rounded, so that like data sets share a trace.
        centre = next((end for end in (low, high) if math.isfinite(end)), np.nanmedian(events))
        scale = 2.0 ** round(math.log2(np.nanmedian(abs(events - centre)) or 1))
        return cls(low, high, size, round(centre / scale) * scale, scale)

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and their weights."""
        # 256 nodes stop 2e-14 of a finite range short of each end. More go further, so that a
        # heavy tail which they cut off shows as a change in the integral.
        reach = 2 + math.log2(self.size) / 8
        t, step = np.linspace(-reach, reach, self.size, retstep=True)
        u, slope = math.pi / 2 * np.sinh(t), math.pi / 2 * np.cosh(t)
        if math.isfinite(span := self.high - self.low):
            gap = span / (1 + np.exp(2 * abs(u)))
            x, slope = (
                np.where(u < 0, self.low + gap, self.high - gap),
                slope * span / 2 / np.cosh(u) ** 2,
            )
        elif math.isinf(self.low) and math.isinf(self.high):
            x, slope = self.centre + self.scale * np.sinh(u), self.scale * slope * np.cosh(u)
        else:
            sign, end = (1, self.low) if math.isinf(self.high) else (-1, self.high)
            gap = self.scale * np.exp(sign * u)
            x, slope = end + sign * gap, slope * gap
        inside = np.nextafter([self.low, self.high], [np.inf, -np.inf])
        return x.clip(*inside), step * slope


@dataclass(eq=False)
class Normalised(Combination):
    """The first of `parts` over the integral of the last.

    With no `grid`, x is the points and the weights with which they give that integral.
    """

    grid: Grid | None = None

    def __str__(self) -> str:
        span = f" from {self.grid.low:g} to {self.grid.high:g}" if self.grid else ""
        return f"{self.parts[0]}, normalised{span}"

    def parameters(self, layout: Layout) -> tuple[str, ...]:
        return self.parts[-1].parameters(None)

    def names(self, layout: Layout, p0: Any) -> tuple[str, ...]:
        return self.parts[-1].names(None, p0)

    def state(self) -> tuple[Any, ...]:
        return *super().state(), self.grid

    def evaluate(self, x: Any, values: Mapping[str, Any]) -> Any:
        if self.grid is None:
            widths = jnp.asarray(x[1])  # which is a proxy, if the density is written with NumPy
            density = jnp.asarray(self.parts[0].evaluate(x[0], values)) + 0 * widths
            return density / jnp.sum(jnp.where(widths > 0, widths * density, 0))
        nodes, weights = self.grid.cells()
        integral = jnp.sum(weights * jnp.asarray(self.parts[-1].evaluate(nodes.copy(), values)))
        return (jnp.asarray(self.parts[0].evaluate(x, values)) + 0 * jnp.asarray(x)) / integral

    def terms(self) -> dict[str, Form]:
        whole = self.parts[-1]
        terms = whole.terms() if isinstance(whole, Combination) else {}
        return {
            name: dataclasses.replace(self, parts=(term, whole)) for name, term in terms.items()
        }
