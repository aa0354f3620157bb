"""New axes, scales, and text that is never read as mathematics."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MANY = 500  # points, beyond which markers shrink and lose their error bars

FitResult = Any  # results import this package in order to draw themselves, so it cannot name them


def subplots(*shape: int, **options: Any) -> Any:
    # Only a new figure needs pyplot, and with it a window system.
    from matplotlib import pyplot

    return pyplot.subplots(*shape, layout="constrained", **options)[1]


def or_new(ax: Axes | None) -> Axes:
    return subplots() if ax is None else ax


def panels(axes: Any, count: int, what: str) -> np.ndarray:
    """The `count` axes that were given, or else a grid of them in a new figure or a given one."""
    if axes is not None and not isinstance(axes, FigureBase):
        if (given := np.ravel(np.array(axes))).size != count:
            raise ValueError(f"axes has {given.size} panels for {count} {what}")
        return given
    rows = math.ceil(count / max(3, math.isqrt(count)))
    shape = rows, math.ceil(count / rows)
    size = 3.8 * shape[1], 3 * rows
    each = np.ravel(subplots(*shape, figsize=size) if axes is None else axes.subplots(*shape))
    for spare in each[count:]:
        spare.remove()
    return each[:count]


def ink() -> Any:
    """The style's foreground colour, for data and guides."""
    return mpl.rcParams["text.color"]


def entry(name: Any) -> str:
    """A legend's label. Matplotlib hides one that starts with an underscore."""
    return f" {name}" if str(name).startswith("_") else str(name)


def finish(ax: Axes, xlabel: Any, ylabel: Any) -> Axes:
    """Label the axes, and give a legend to anything that has a name."""
    ax.set_xlabel(str(xlabel), **PLAIN)
    ax.set_ylabel(str(ylabel), **PLAIN)
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(loc=mpl.rcParams["legend.loc"]).get_texts():
            text.set(**PLAIN)
    return ax


def scale(values: Any) -> str:
    """Logarithmic for positive values that span decades and crowd their low end."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if not values.size or values.min() <= 0 or values.max() < 100 * values.min():
        return "linear"
    return "log" if np.median(values) < values.max() / 5 else "linear"


def set_xscale(ax: Axes, x: np.ndarray, kind: str | None) -> None:
    """A scale of this `kind`, or one that suits `x`. A log axis keeps zero, at its left."""
    positive = x[x > 0]
    if kind is None:
        kind = scale(positive) if (x >= 0).all() and positive.size >= x.size / 2 else "linear"
    if kind == "log" and positive.size and (x == 0).any():
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())), linscale=0.9)
    else:
        ax.set_xscale(kind)


def shaped(name: str, values: Any, *shape: int | str) -> np.ndarray:
    """`values` as floats of this shape, in which a word stands for any length."""
    values = np.ma.filled(np.ma.asarray(values, float), np.nan)
    fits = (isinstance(n, str) or n == m for n, m in zip(shape, values.shape, strict=True))
    if values.ndim != len(shape) or not values.size or not all(fits):
        wanted = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have shape ({wanted}), not {values.shape}")
    return values
