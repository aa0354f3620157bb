"""A batch: maps of its parameters, and a page of its fits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import FigureBase

from jaxfit.plots import fits
from jaxfit.plots.axes import MANY, PLAIN, FitResult, finish, panels

_WHOLE_PAGE, _MOST_PANELS, _OF_EACH_KIND = 12, 60, 3
_MOST_TICKS = 16


def result(result: FitResult, *args: Any, **options: Any) -> Any:
    """What `result.plot()` draws: `fit`, or for a batch `maps`, or with `rows` a `page`."""
    if not np.ndim(result.success):
        return fits.fit(result, *args, **options)
    return (page if "rows" in options else maps)(result, *args, **options)


def page(
    result: FitResult,
    axes: Sequence[Axes] | FigureBase | None = None,
    *,
    rows: Any = "auto",
    **options: Any,
) -> np.ndarray:
    """Some fits of a batch, each with its data and its curve. Returns an array of their axes.

    Args:
        rows: Whatever indexes the batch, or a list of places in it. `"auto"` takes all of up to 12
            fits. Of more it takes three of typical misfit, the three worst, and three that failed,
            failed a check or left a parameter in doubt.
        options: As for `fit`.
    """
    shape = np.shape(result.success)
    if not shape:
        raise ValueError("this result is one fit, not a batch: use plots.fit")
    doubts = _doubts(result)
    if isinstance(rows, str) and rows == "auto":
        chosen = _telling_rows(result, doubts != "")
    else:
        places = np.arange(doubts.size).reshape(shape)
        listed = isinstance(rows, list) and all(isinstance(row, tuple) for row in rows)
        chosen = dict.fromkeys(np.ravel([places[r] for r in rows] if listed else places[rows]), "")
    if not 0 < len(chosen) <= _MOST_PANELS:
        raise ValueError(f"a page takes from 1 to {_MOST_PANELS} rows, not {len(chosen):,}")
    each = panels(axes, len(chosen), "rows")
    whole_figure = axes is None or isinstance(axes, FigureBase)
    for ax, (row, why) in zip(each, chosen.items(), strict=True):
        fits.fit(result[np.unravel_index(row, shape)], ax, **options)
        label, remark = (
            result._traced.labels.of_fit(row, shape),
            ", ".join(filter(None, [why, doubts[row]])),
        )
        ax.set_title(label[:30] + f": {remark}" * bool(remark), fontsize="medium", **PLAIN)
        if (legend := ax.get_legend()) and (whole_figure or ax is not each[0]):
            legend.remove()
    if whole_figure:  # in so small a panel, the legend would hide the curve
        handles, names = max(
            (ax.get_legend_handles_labels() for ax in each), key=lambda p: len(p[0])
        )
        above = each[0].figure.legend(handles, names, loc="outside upper center", ncols=3)
        for text in above.get_texts():
            text.set(**PLAIN)
    return each


def _doubts(result: FitResult) -> np.ndarray:
    """For each fit, the gravest reason to doubt it, if there is one."""
    reasons = {
        "failed": ~result.success,
        "structure": result.checks["structure"],
        "undetermined": np.any([*result.undetermined.values()], 0),
        "at bound": np.any([*result.at_bound.values()], 0),
        **result.checks,
    }
    first = np.select([*reasons.values()], range(len(reasons)), -1).ravel()
    return np.array([*reasons, ""], object)[first]


def _telling_rows(result: FitResult, doubtful: np.ndarray) -> dict[int, str]:
    if doubtful.size <= _WHOLE_PAGE:
        return dict.fromkeys(range(doubtful.size), "")
    success, found = np.ravel(result.success), result._estimates
    # A likelihood of events has no misfit of its own, but its histogram has a score.
    misfit = found.structure if np.isnan(result.rss).all() else found.norm**2 / found.points.clip(1)
    order = np.argsort(np.where(success, misfit, -np.inf), stable=True)[
        np.count_nonzero(~success) :
    ]
    middle = max(0, (len(order) - _OF_EACH_KIND) // 2)
    # Failures come first, but leave room for the wrong answers that passed for right ones.
    failed, others = np.flatnonzero(~success), order[::-1][doubtful[order[::-1]]]
    kinds = {
        "typical": order[middle:],
        "worst": order[::-1],
        "": np.r_[failed[:1], others, failed[1:]],
    }
    chosen: dict[int, str] = {}
    for kind, rows in kinds.items():
        new = [row for row in rows[:_WHOLE_PAGE].tolist() if row not in chosen]
        chosen |= dict.fromkeys(new[:_OF_EACH_KIND], kind)
    return chosen


def maps(
    result: FitResult,
    axes: Sequence[Axes] | FigureBase | None = None,
    *,
    names: Sequence[str] | None = None,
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
    each = panels(axes, len(names), "parameters")
    labels, shape = result._traced.labels, np.shape(result.success)
    dims = labels.dims or (("fit",) if len(shape) == 1 else ("row", "column"))
    along = [_Along.of(dim, labels.coords.get(dim), n) for dim, n in zip(dims, shape, strict=False)]
    for ax, name in zip(each, names, strict=True):
        values = np.where(result.undetermined[name], np.nan, result.params[name])
        _map(ax, name, values, result.stderr[name], along)
    return each


class _Along(NamedTuple):
    """One axis of a batch."""

    title: str
    places: np.ndarray  # evenly spaced, unless there is only this axis
    ticks: list[str] | None  # for labels that are not the places

    @classmethod
    def of(cls, dim: Any, coordinate: Any, length: int) -> _Along:
        if coordinate is None:
            return cls(str(dim), np.arange(length), None)
        values, unit = coordinate.values, coordinate.attrs.get("units")
        title = f"{dim} ({unit})" if unit else str(dim)
        if values.dtype.kind in "iuf":
            return cls(title, values, None)
        return cls(title, np.arange(length), [str(value)[:30] for value in values])

    def mark(self, axis: Axis, **style: Any) -> None:
        if self.ticks:
            step = -(-len(self.ticks) // _MOST_TICKS)
            axis.set_ticks(self.places[::step], self.ticks[::step], **PLAIN, **style)

    def even(self) -> _Along:
        """For an image, whose pixels are all of one size."""
        gaps = np.diff(self.places.astype(float))
        if gaps.size and gaps[0] and np.allclose(gaps, gaps[0], 1e-3, 0):
            return self
        ticks = self.ticks or [f"{place:.4g}" for place in self.places]
        return _Along(self.title, np.arange(len(ticks)), ticks)

    @property
    def ends(self) -> tuple[float, float]:
        first, last = self.places[[0, -1]].astype(float)
        half = (last - first) / max(len(self.places) - 1, 1) / 2 or 0.5
        return first - half, last + half


def _map(ax: Axes, name: str, values: np.ndarray, errors: np.ndarray, along: list[_Along]) -> None:
    found = values[np.isfinite(values)]
    failed = f" ({values.size - found.size} failed)" if found.size < values.size else ""
    if values.ndim == 1:
        bars = np.where(np.isfinite(errors), errors, np.nan) if values.size <= MANY else None
        ax.errorbar(along[0].places, values, bars, fmt=".", elinewidth=0.7)
        along[0].mark(ax.xaxis, rotation=90)
        if along[0].ticks:
            ax.set_xlim(along[0].ends)
        finish(ax, along[0].title + failed, name)
    elif values.ndim == 2:
        low, high = _colour_range(found, errors[np.isfinite(values)]) if found.size else (0, 1)
        colours = mpl.colormaps[mpl.rcParams["image.cmap"]].with_extremes(bad="0.75")
        down, across = (each.even() for each in along)
        extent, square = (
            (*across.ends, *down.ends[::-1]),
            max(values.shape) <= 4 * min(values.shape),
        )
        image = ax.imshow(values, colours, vmin=low, vmax=high, aspect="auto", extent=extent)
        ax.set_box_aspect(len(values) / values.shape[1] if square else None)
        down.mark(ax.yaxis)
        across.mark(ax.xaxis, rotation=90)
        beyond = (found < low).any() + 2 * (found > high).any()
        ax.figure.colorbar(image, ax=ax, extend=("neither", "min", "max", "both")[beyond])
        finish(ax, across.title, down.title).set_title(name, **PLAIN)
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
