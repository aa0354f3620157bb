"""New axes, scales, and text that is never read as mathematics."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def subplots(*shape: int, **options: Any) -> Any:
    # Only a new figure needs pyplot, and with it a window system.
    from matplotlib import pyplot

    return pyplot.subplots(*shape, layout="constrained", **options)[1]


def or_new(ax: Axes | None) -> Axes:
    return subplots() if ax is None else ax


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


def shaped(name: str, values: Any, *shape: int | str) -> np.ndarray:
    """`values` as floats of this shape, in which a word stands for any length."""
    values = np.ma.filled(np.ma.asarray(values, float), np.nan)
    fits = (isinstance(n, str) or n == m for n, m in zip(shape, values.shape, strict=True))
    if values.ndim != len(shape) or not values.size or not all(fits):
        wanted = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have shape ({wanted}), not {values.shape}")
    return values
