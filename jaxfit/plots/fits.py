"""A fit with its residuals, and the parameter maps of a batch."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from jaxfit.plots.axes import PLAIN, entry, finish, ink, scale, subplots

FitResult = Any  # results import this module in order to draw themselves, so it cannot name them

_MANY = 500  # points, beyond which markers shrink and lose their error bars
_GRID, _MOST_ENTRIES = 512, 5


def result(result: FitResult, *args: Any, **options: Any) -> Any:
    """What `result.plot()` draws: `fit` for one curve, and `maps` for a batch."""
    return (maps if np.ndim(result.success) else fit)(result, *args, **options)


def fit(
    result: FitResult,
    ax: Axes | None = None,
    residual_ax: Axes | None = None,
    *,
    level: float | None = 0.95,
    kind: str = "confidence",
    xlabel: str | None = None,
    ylabel: str = "y",
) -> Axes:
    """The data, the fitted curve with its band and its parts, and the residuals below.

    A model of several variables is drawn as measured against fitted values. Points that were
    left out of the fit are not drawn. Returns `ax`, whose `figure` can be saved.

    Args:
        ax: By default in a new figure, which has a `residual_ax` too.
        level: Of the band. None draws none.
        kind: Of the band, as in `FitResult.band`.
    """
    if np.ndim(result.success):
        raise ValueError("this result is a batch: use plots.maps, or fit one row")
    own_figure = ax is None
    if ax is None:
        ax, residual_ax = subplots(2, 1, sharex=True, height_ratios=(3, 1))
    data = result.data
    sample, used = result._sample(), data.used
    fitted = np.broadcast_to(result.predict(data.x), data.y.shape)
    y, smooth = sample.y[sample.used], sample.curve.any_length
    name, along = _abscissa(data.x, fitted)
    x = np.broadcast_to(along, used.shape)[used]
    style: dict[str, Any] = {"color": ink(), "linestyle": "", "marker": "o", "markersize": 3.5}
    if y.size > _MANY:
        style.update(marker=".", markersize=2, markeredgewidth=0, alpha=0.5, rasterized=True)
    sigma = None if data.sigma is None else np.broadcast_to(data.sigma, used.shape)[used]
    ax.errorbar(x, y, sigma if y.size <= _MANY else None, elinewidth=0.7, label="data", **style)
    ax.set_xscale(scale(x))

    # Noise that varies is known only at the data, so that is where a prediction band is drawn.
    given: Any = {"sigma": data.sigma, "weights": data.weights} if kind == "prediction" else {}
    if given and sample.weighted and data.sigma is None:
        given["weights"] = (
            sample.sd.reshape(used.shape) ** -2.0 if np.ptp(sample.sd[sample.used]) else None
        )
    spread = {
        key: np.where(used, a, np.ma.masked_invalid(a).max())
        for key, a in given.items()
        if np.ndim(a)
    }
    if along is fitted:
        ax.plot([x.min(), x.max()], [x.min(), x.max()], label="measured = fitted", zorder=3)
    elif smooth and not spread:
        # Half of the grid follows the data, which may crowd around a narrow feature.
        steps = np.linspace(0, 1, _GRID // 2)
        grid = np.sort(np.r_[np.quantile(x, steps), x.min() + steps * np.ptp(x)])
        _curve(result, ax, _replaced(data.x, grid), grid, level, kind, spread)
    else:
        _curve(result, ax, data.x, along, level, kind, spread)
    if not result.success:
        ax.set_title(f"Not converged: {result.status.name}", **PLAIN)

    xlabel = name if xlabel is None else xlabel
    if residual_ax is not None:
        variance = np.asarray(sample.noise.variance(fitted[used]))
        factor = np.where(variance > 0, variance, 1) ** -0.5 / sample.sd[sample.used]
        label = sample.noise.residual_name
        if sample.additive and sample.weighted:
            label = "weighted residual" if sigma is None else "residual / σ"
        residual_ax.axhline(0, color=ink(), linewidth=0.7)
        residual_ax.plot(x, (y - fitted[used]) * factor, **style)
        residual_ax.set_xscale(ax.get_xscale())
        finish(residual_ax, xlabel, label)
        xlabel = "" if ax.get_shared_x_axes().joined(ax, residual_ax) else xlabel
    finish(ax, xlabel, ylabel)
    if (legend := ax.get_legend()) and own_figure and len(legend.get_texts()) > _MOST_ENTRIES:
        legend.set_loc("upper left")
        legend.set_bbox_to_anchor((1, 1))  # or it would hide some of the parts
    elif legend and y.size > 20 * _MANY:
        legend.set_loc("upper right")  # the search for an empty corner visits every point
    return ax


def _abscissa(x: Any, fitted: np.ndarray) -> tuple[str, np.ndarray]:
    """What to draw y against, and its name."""
    if not isinstance(x, dict):
        x = {f"x[{i}]": part for i, part in enumerate(x)} if isinstance(x, tuple) else {"x": x}
    varying = [(name, values) for name, values in x.items() if values.size > 1]
    if len(varying) == 1:
        ((name, values),) = varying
        pairs = zip(values.shape[::-1], fitted.shape[::-1], strict=False)
        if values.ndim <= fitted.ndim and all(size in (1, wanted) for size, wanted in pairs):
            return name, np.ma.filled(values.astype(float), np.nan)
    return "fitted value", fitted


def _replaced(x: Any, grid: np.ndarray) -> Any:
    """`x`, with `grid` for the variable that varies."""
    if isinstance(x, dict):
        return {name: _replaced(values, grid) for name, values in x.items()}
    if isinstance(x, tuple):
        return tuple(_replaced(values, grid) for values in x)
    return grid if x.size > 1 else x.reshape(())


def _curve(
    result: FitResult,
    ax: Axes,
    x: Any,
    along: np.ndarray,
    level: float | None,
    kind: str,
    spread: Any,
) -> None:
    values = result.predict(x)
    along = np.atleast_2d(np.broadcast_to(along, np.broadcast_shapes(along.shape, values.shape)))
    # Several outputs of one variable are separate lines, along the axis on which it varies.
    axis = int(np.argmax([np.count_nonzero(np.diff(along, axis=i)) for i in range(along.ndim)]))
    order = np.argsort(along, axis)

    def joined(a: Any) -> np.ndarray:
        lines = np.take_along_axis(np.broadcast_to(a, along.shape), order, axis).swapaxes(axis, -1)
        return np.insert(lines, lines.shape[-1], np.nan, -1).ravel()

    grid = joined(along)
    (line,) = ax.plot(grid, joined(values), label="fit", zorder=3)
    errors = np.array(list(result.stderr.values()))
    if level is not None and result.success and np.any(errors > 0) and not np.isinf(errors).any():
        low, high = map(joined, result.band(x, level=level, kind=kind, **spread))
        label = f"{100 * level:g}% {kind} band"
        ax.fill_between(grid, low, high, color=line.get_color(), alpha=0.25, lw=0, label=label)
    for name, part in result.components(x).items():
        ax.plot(grid, joined(part), "--", linewidth=1, label=entry(name))


def maps(
    result: FitResult, axes: Sequence[Axes] | None = None, *, names: Sequence[str] | None = None
) -> np.ndarray:
    """One panel for each parameter of a batch. Returns an array of their axes.

    A row of fits gives estimates with standard errors, a grid of fits gives images in which
    failed and undetermined values are grey, and more axes give histograms.

    Args:
        names: The parameters to draw; by default all that are neither fixed nor shared.
    """
    if not np.ndim(result.success):
        raise ValueError("this result is one fit, not a batch: use plots.fit")
    if names is None:
        free = [name for name in result.names if name not in result.fixed]
        names = [name for name in free if name not in result.shared] or free
    names = list(names)
    if not names or set(names) - set(result.names):
        raise ValueError(f"names must be some of {', '.join(result.names)}, not {names}")
    if axes is None:
        rows = math.ceil(len(names) / 3)
        columns = math.ceil(len(names) / rows)
        panels = subplots(rows, columns, figsize=(3.8 * columns, 3 * rows), squeeze=False).ravel()
        for spare in panels[len(names) :]:
            spare.remove()
        panels = panels[: len(names)]
    elif (panels := np.ravel(np.array(axes))).size != len(names):
        raise ValueError(f"axes has {panels.size} panels for {len(names)} parameters")
    for ax, name in zip(panels, names, strict=True):
        values = np.where(result.undetermined[name], np.nan, result.params[name])
        _map(ax, name, values, result.stderr[name])
    return panels


def _map(ax: Axes, name: str, values: np.ndarray, errors: np.ndarray) -> None:
    found = values[np.isfinite(values)]
    failed = f" ({values.size - found.size} failed)" if found.size < values.size else ""
    if values.ndim == 1:
        bars = np.where(np.isfinite(errors), errors, np.nan) if values.size <= _MANY else None
        ax.errorbar(np.arange(values.size), values, bars, fmt=".", elinewidth=0.7)
        finish(ax, f"fit{failed}", name)
    elif values.ndim == 2:
        low, high = _colour_range(found, errors[np.isfinite(values)]) if found.size else (0, 1)
        colours = mpl.colormaps[mpl.rcParams["image.cmap"]].with_extremes(bad="0.75")
        aspect: Any = "equal" if max(values.shape) <= 4 * min(values.shape) else "auto"
        image = ax.imshow(values, colours, vmin=low, vmax=high, aspect=aspect)
        beyond = (found < low).any() + 2 * (found > high).any()
        ax.figure.colorbar(image, ax=ax, extend=("neither", "min", "max", "both")[beyond])
        finish(ax, "column", "row").set_title(name, **PLAIN)
    else:
        margin = 1e-9 * np.abs(found).max(initial=0)  # rounding alone cannot be cut into bins
        ends = (found.min() - margin, found.max() + margin) if found.size else None
        ax.hist(found, 50, range=ends)
        finish(ax, name, f"fits{failed}")


def _colour_range(values: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """The quartiles, and what values span beyond their errors: dark pixels must not take it all."""
    low, lower, upper, high = np.quantile(values, [0.01, 0.25, 0.75, 0.99], method="nearest")
    if not (known := np.isfinite(errors)).any():
        return low, high
    values, errors = values[known], errors[known]
    noise = 3 * np.quantile(errors, 0.25)
    least = np.quantile(values + 3 * errors, 0.01, method="nearest") - noise
    most = np.quantile(values - 3 * errors, 0.99, method="nearest") + noise
    return max(low, min(least, lower) - noise), min(high, max(most, upper) + noise)
