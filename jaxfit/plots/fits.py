"""One fit, as its data are usually drawn."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from jaxfit.plots.axes import (
    MANY,
    PLAIN,
    FitResult,
    entry,
    finish,
    ink,
    or_new,
    panels,
    set_xscale,
    subplots,
)
from jaxfit.plots.points import Points

_MOST_ENTRIES, _MOST_COLOURS = 5, 10


class _Options(NamedTuple):
    level: float | None
    kind: str
    xscale: str | None


def fit(
    result: FitResult,
    ax: Axes | None = None,
    residual_ax: Axes | None = None,
    *,
    level: float | None = 0.95,
    kind: str = "confidence",
    xlabel: str | None = None,
    ylabel: str | None = None,
    xscale: str | None = None,
) -> Any:
    """The data, the fitted curve with its band and its parts, and the residuals below.

    Each output of the model, or data set of a joint fit, has a colour. Events, and counts whose x
    are the edges of their bins, are a histogram. Complex data are as in `nyquist`. A model of
    several variables is drawn as measured against fitted values. Points left out are not drawn.

    Returns `ax`, whose `figure` can be saved. A new figure for complex data has `bode` too, and
    one for a joint fit of unlike models has a panel for each. Those return an array of axes.

    Args:
        ax: By default in a new figure, which has a `residual_ax` too.
        level: Of the band. None draws none.
        kind: Of the band, as in `FitResult.band`.
        xlabel: By default the name that pandas or xarray gave the data.
        ylabel: The same for y.
        xscale: By default `"log"` where x spans decades. A zero, such as a control, stays in view.
    """
    if np.ndim(result.success):
        raise ValueError("this result is a batch: use plots.page or plots.maps, or choose one row")
    sets = {name: result[name] for name in result.datasets} or {"": result}
    own_figure, options = ax is None, _Options(level, kind, xscale)
    if own_figure and len({str(each.model) for each in sets.values()}) > 1:
        apart = panels(None, len(sets), "data sets")
        for panel, (name, one) in zip(apart, sets.items(), strict=True):
            fit(one, panel, xlabel=xlabel, ylabel=ylabel, **options._asdict()).set_title(
                name, **PLAIN
            )
        return apart
    points = {name: Points(one) for name, one in sets.items()}
    first = next(iter(points.values()))
    if np.iscomplexobj(first.y):
        return _complex(sets, ax, xlabel, ylabel)
    if ax is None:
        ax, residual_ax = subplots(2, 1, sharex=True, height_ratios=(3, 1))
    if events := result._events:
        _histogram(result, events, ax, residual_ax, options)
        first.y_name, first.residual_name = "events in a bin", "residual / √fit"
        first.x_name = first.x_name if first.has_abscissa else "x"
    else:
        for panel in filter(None, [ax, residual_ax]):
            set_xscale(panel, np.concatenate([p.x[p.used] for p in points.values()]), xscale)
        for number, (name, each) in enumerate(points.items()):
            _draw(each, ax, residual_ax, options, name, number)
    if not result.success:
        ax.set_title(f"Not converged: {result.status.name}", **PLAIN)

    xlabel = first.x_name if xlabel is None else xlabel
    if residual_ax is not None:
        finish(residual_ax, xlabel, first.residual_name)
        xlabel = "" if ax.get_shared_x_axes().joined(ax, residual_ax) else xlabel
    finish(ax, xlabel, first.y_name if ylabel is None else ylabel)
    if (legend := ax.get_legend()) and own_figure and len(legend.get_texts()) > _MOST_ENTRIES:
        legend.set_loc("upper left")
        legend.set_bbox_to_anchor((1, 1))  # or it would hide some of the parts
    elif legend and first.y.size > 20 * MANY:
        legend.set_loc("upper right")  # the search for an empty corner visits every point
    return ax


def nyquist(result: FitResult, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Complex data and their curve in the plane, on equal scales.

    If most imaginary parts are negative, as those of an impedance are, they point upwards.

    Args:
        label: The name of y; by default that of the data.
    """
    ax, points = or_new(ax), _complex_points(result)
    sign = -1 if np.mean(points.y[points.used].imag < 0) > 0.75 else 1
    _pairs(points, ax, lambda x, z: (z.real, sign * z.imag))
    ax.set_aspect("equal", "datalim")
    name = label or points.y_name
    return finish(ax, f"Re {name}", f"{'−' * (sign < 0)}Im {name}")


def bode(
    result: FitResult,
    axes: Sequence[Axes] | None = None,
    *,
    xlabel: str | None = None,
    label: str | None = None,
) -> np.ndarray:
    """The magnitude and the phase of complex data and their curve. Returns the two axes."""
    points = _complex_points(result)
    if not points.has_abscissa:
        raise ValueError("a Bode plot needs one variable, such as the frequency")
    top, bottom = each = subplots(2, sharex=True) if axes is None else panels(axes, 2, "parts")
    for ax in each:
        set_xscale(ax, points.x[points.used], None)
    _pairs(points, top, lambda x, z: (x, abs(z)))
    _pairs(points, bottom, lambda x, z: (x, np.degrees(np.unwrap(np.angle(z)))))
    sizes = abs(points.y[points.used])
    top.set_yscale("log" if 0 < 10 * sizes.min() < sizes.max() else "linear")
    name, bracket, unit = (label or points.y_name).partition(" (")
    finish(top, "", f"|{name}|{bracket}{unit}")
    finish(bottom, xlabel or points.x_name, "phase (°)").get_legend().remove()  # type: ignore[union-attr]
    return each


def _complex(sets: dict[str, FitResult], ax: Axes | None, xlabel: Any, label: Any) -> Any:
    beside: Any = None
    if ax is None and all(Points(one).has_abscissa for one in sets.values()):
        grid = subplots(2, 2, figsize=(10, 4.5), sharex="col")
        beside, figure = grid[:, 1], grid[0, 0].figure
        ax = figure.add_subplot(grid[0, 0].get_gridspec()[:, 0])
        for spare in grid[:, 0]:
            spare.remove()
    for one in sets.values():
        ax = nyquist(one, ax, label=label)
        if beside is not None:
            bode(one, beside, xlabel=xlabel, label=label)[0].get_legend().remove()
    return ax if beside is None else np.array([ax, *beside])


def _complex_points(result: FitResult) -> Points:
    if np.ndim(result.success) or not np.iscomplexobj(result.data.y):
        raise ValueError("this plot needs one fit of complex data")
    return Points(result)


def _pairs(points: Points, ax: Axes, coordinates: Callable[..., Any]) -> None:
    """Complex data and their curve, at the `coordinates` of each x and value in order."""
    result, x, along = points.result, points.data.x, points.x.real
    name = result._record.kept.name
    if points.has_abscissa:
        probe = ax.figure.add_axes((0, 0, 0, 0))  # the plane has no axis of x to space a grid by
        set_xscale(probe, points.x[points.used], None)
        x, along = points.grid(probe.xaxis.get_transform())
        probe.remove()
    curve = result.predict(x)
    along = np.broadcast_to(along, curve.shape)
    data = zip(*map(points.lines, (points.x.real, points.y, points.used)), strict=True)
    for (own, y, used), grid, values in zip(
        data, points.lines(along, along), points.lines(curve, along), strict=True
    ):
        order, by_grid = np.argsort(own[used]), np.argsort(grid)
        style = "-" if points.has_abscissa else "+"
        (line,) = ax.plot(
            *coordinates(grid[by_grid], values[by_grid]),
            style,
            label=entry(name or "fit"),
            zorder=3,
        )
        marks = _marks(y.size, line.get_color() if name or len(points.lines(0)) > 1 else ink())
        ax.plot(
            *coordinates(own[used][order], y[used][order]), label=None if name else "data", **marks
        )


def _marks(count: int, colour: Any) -> dict[str, Any]:
    style = {"color": colour, "linestyle": "", "marker": "o", "markersize": 3.5}
    if count > MANY:
        style.update(marker=".", markersize=2, markeredgewidth=0, alpha=0.5, rasterized=True)
    return style


def _draw(
    points: Points, ax: Axes, residual_ax: Axes | None, options: _Options, name: str, number: int
) -> None:
    """One data set, which has a `name` and a `number` if it is not alone."""
    rows = len(points.lines(0))
    outputs = points.result._traced.labels.outputs or _observed(points.result)
    names = list(outputs) if len(outputs) == rows else [f"output {i}" for i in range(rows)]
    if name or not 1 < rows <= _MOST_COLOURS:
        names, colours = [name] + [""] * (rows - 1), [f"C{number}"] * rows
    else:
        colours = [f"C{i}" for i in range(rows)]
    if residual_ax is not None:
        residual_ax.axhline(0, color=ink(), linewidth=0.7)
    for i, used in enumerate(points.lines(points.used)):
        x, y, residuals = (points.lines(a)[i][used] for a in (points.x, points.y, points.residuals))
        marks = _marks(points.y.size, colours[i] if names[0] else ink())
        known = {"yerr": points.errors, "xerr": points.x_errors}
        bars: Any = {k: points.lines(a)[i][used] for k, a in known.items() if a is not None}
        bars = bars if points.y.size <= MANY else {}
        if points.edges is not None and points.y.size > MANY:
            ax.stairs(np.where(used, points.y, np.nan), points.edges, color=ink(), label="data")
        else:
            bars |= {} if points.edges is None else {"xerr": np.diff(points.edges)[used] / 2}
            label = None if names[0] or i else "data"
            ax.errorbar(x, y, **bars, elinewidth=0.7, label=label, **marks)
        if residual_ax is not None:
            residual_ax.plot(x, residuals, **marks)
    if not points.used.any() or np.isnan(points.fitted[points.used]).all():
        return
    if not points.has_abscissa:
        ends = [points.x[points.used].min(), points.x[points.used].max()]
        ax.plot(ends, ends, color=colours[0], label=entry(name or "measured = fitted"), zorder=3)
        return
    # Noise that varies is known only at the data, so that is where a prediction band is drawn.
    noise = points.new_noise() if options.kind == "prediction" else {}
    x, along = (points.data.x, points.x) if noise else points.grid(ax.xaxis.get_transform())
    along = np.broadcast_to(along, np.broadcast_shapes(along.shape, points.result.predict(x).shape))
    order = np.argsort(points.lines(along, along))

    def lines(values: np.ndarray) -> np.ndarray:
        rows = np.take_along_axis(points.lines(values, along), order, 1)
        return rows if points.edges is None else rows.repeat(2, 1)

    grid = lines(along) if points.edges is None else points.edges.repeat(2)[None, 1:-1]
    _curves(points.result, ax, x, grid, lines, options, noise, names, colours)


def _observed(result: FitResult) -> list[str]:
    """The states that end the formula of an ODE."""
    found = re.fullmatch(r"ode\(.*\}, (.*)\)", str(result.model))
    return found[1].split(", ") if found else []


def _curves(
    result: FitResult,
    ax: Axes,
    x: Any,
    grid: np.ndarray,
    lines: Callable[[np.ndarray], np.ndarray],
    options: _Options,
    noise: dict[str, Any],
    names: Sequence[str] = ("",),
    colours: Sequence[str] = ("C0",),
) -> None:
    """The model at `x`, with its band and its parts. `lines` makes rows like those of `grid`."""
    for i, values in enumerate(lines(result.predict(x))):
        label = entry(names[i]) if names[i] else None if i else "fit"
        ax.plot(grid[i], values, color=colours[i], label=label, zorder=3)
    errors = np.array(list(result.stderr.values()))
    if (
        options.level is not None
        and result.success
        and np.any(errors > 0)
        and not np.isinf(errors).any()
    ):
        low, high = map(lines, result.band(x, level=options.level, kind=options.kind, **noise))
        # A band that is far wider than the data leaves the view, and does not flatten them.
        bottom, top = ax.dataLim.intervaly
        if np.nanmax(high, initial=top) - np.nanmin(low, initial=bottom) > 4 * (top - bottom) > 0:
            ax.set_ylim(2 * bottom - top, 2 * top - bottom)
        for i, colour in enumerate(colours):
            label = None if i or names[0] else f"{100 * options.level:g}% {options.kind} band"
            ax.fill_between(grid[i], low[i], high[i], color=colour, alpha=0.25, lw=0, label=label)
    cycle = len(mpl.rcParams["axes.prop_cycle"])
    for number, (name, part) in enumerate(result.components(x).items()):
        for i, values in enumerate(lines(part)):
            colour = colours[i] if names[0] else f"C{1 + number % max(cycle - 1, 1)}"
            label = None if i or names[0] else entry(name)
            ax.plot(grid[i], values, "--", color=colour, linewidth=1, label=label)


def _histogram(
    result: FitResult, events: Any, ax: Axes, residual_ax: Axes | None, options: _Options
) -> None:
    """Events in bins, and the density as the count that it expects in one."""
    count = int(np.clip(np.sqrt(len(events.values)), 8, 100))
    counts, edges = np.histogram(events.values, count, (events.low, events.high))
    centres, width = edges[:-1] + np.diff(edges) / 2, edges[1] - edges[0]
    bars = {"yerr": np.sqrt(counts), "xerr": width / 2, "elinewidth": 0.7}
    ax.errorbar(centres, counts, **bars, label="data", **_marks(count, ink()))
    # These are the midpoints of parts of each bin, since a density may have a pole at an end.
    grid = events.low + (np.arange(16 * count) + 0.5) * width / 16

    def lines(values: np.ndarray) -> np.ndarray:
        return values[None] * width * events.factor

    _curves(result, ax, grid, grid[None], lines, options, {})
    for panel in filter(None, [ax, residual_ax]):
        panel.set_xscale(options.xscale or "linear")
    if residual_ax is not None:
        expected = lines(result.predict(grid)).reshape(count, -1).mean(1)
        residual_ax.axhline(0, color=ink(), linewidth=0.7)
        pulls = (counts - expected) / np.sqrt(np.where(expected > 0, expected, np.nan))
        residual_ax.plot(centres, pulls, **_marks(count, ink()))
