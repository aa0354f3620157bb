"""How the misfit rises as one parameter or two are moved, and the others are fitted again."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from jaxfit.plots.axes import FitResult, finish, ink, or_new, panels

_STEPS, _WIDENINGS = 41, 4
_DASHES = "-", "--", ":"


def profile(
    result: FitResult,
    axes: Sequence[Axes] | Axes | None = None,
    *,
    names: str | Sequence[str] | None = None,
    level: float = 0.95,
) -> np.ndarray:
    """Δχ² = Δrss/s² against each parameter, beside the parabola that its standard error implies.

    The profile interval is where the curve lies below the line. Returns an array of the axes.

    Args:
        names: By default all that are not fixed.
    """
    surface = result._surface
    names = [names] if isinstance(names, str) else names
    names = surface.checked(
        [n for n in result.names if result.stderr[n]] if names is None else names
    )
    intervals = result.confidence_intervals(level, "profile")
    each = panels(axes, len(names), "parameters")
    for ax, name in zip(each, names, strict=True):
        best, error, ends = result.params[name], result.stderr[name], np.array(intervals[name])
        low, high = (1.5 * reach for reach in surface.reach(name, ends))
        steps = np.linspace(0, 1, _STEPS // 2)
        values = np.unique(
            np.r_[best - low * steps, best + high * steps].clip(*surface.bounds(name))
        )
        ax.plot(values, surface.rise({name: values}), label="profile")
        if 0 < error < np.inf:
            ax.plot(values, ((values - best) / error) ** 2, "--", linewidth=1, label="Wald")
        ax.axhline(limit := surface.limit(level, name), color=ink(), linewidth=0.7)
        ax.axvspan(
            *ends.clip(*values[[0, -1]]), alpha=0.15, lw=0, label=f"{100 * level:g}% interval"
        )
        ax.set_ylim(0, 2.5 * limit)
        ax.locator_params("x", nbins=4)  # a narrow range has long numbers
        if (legend := finish(ax, name, "Δχ²").get_legend()) and ax is not each[0]:
            legend.remove()
    return each


def contour(
    result: FitResult,
    first: str,
    second: str,
    ax: Axes | None = None,
    *,
    levels: Sequence[float] = (0.68, 0.95),
) -> Axes:
    """The regions that hold two parameters together with the probabilities `levels`.

    Their edges are where Δrss/s², with the others fitted again, reaches the quantile of χ² with two
    degrees of freedom, or of 2F if the noise was estimated.
    """
    surface, levels = result._surface, sorted(np.atleast_1d(levels))
    names = surface.checked([first, second])
    intervals = result.confidence_intervals(levels[-1], "profile")
    limits = [surface.limit(level, *names) for level in levels]
    best = np.array([result.params[name] for name in names])
    reach = [max(surface.reach(name, np.array(intervals[name]))) for name in names]
    # The grid follows the ellipse, which for correlated parameters would slip through a square one.
    rho = np.nan_to_num(result.correlation[*map(result.names.index, names)]).clip(
        -1 + 1e-9, 1 - 1e-9
    )
    steps = np.sinh(np.linspace(-2, 2, _STEPS)) / np.sinh(2)
    u, v = np.meshgrid(steps, steps)
    sizes, edge = np.array([1.6, 1.6 * np.sqrt(1 - rho**2)]), np.s_[:: _STEPS - 1]
    for _ in range(_WIDENINGS):
        moves = sizes[0] * u, rho * sizes[0] * u + sizes[1] * v
        grid = {
            n: (b + r * m).clip(*surface.bounds(n))
            for n, b, r, m in zip(names, best, reach, moves, strict=True)
        }
        rise = surface.rise(grid)
        bounded = np.any([np.isin(grid[name], surface.bounds(name)) for name in names], 0)
        inside = (rise < limits[-1]) & ~bounded
        if not any(cut := [inside[:, edge].any(), inside[edge].any()]):
            break
        sizes *= np.where(cut, 2, 1)
    ax = or_new(ax)
    # The root of the rise is nearly linear between the points of the grid.
    heights = np.ma.masked_invalid(np.sqrt(rise.clip(0)))
    for i, (level, limit) in enumerate(zip(levels, np.sqrt(limits), strict=True)):
        ax.contourf(*grid.values(), heights, [-1, limit], colors="C0", alpha=0.15)
        lines = ax.contour(
            *grid.values(), heights, [limit], colors="C0", linestyles=[_DASHES[i % 3]]
        )
        ax.plot([], [], color="C0", linestyle=_DASHES[i % 3], label=f"{100 * level:g}%")
    ax.plot(*best, "+", color=ink(), label="estimate")
    outline = np.vstack([best, lines.get_paths()[0].vertices])  # type: ignore[list-item]
    if (margin := 0.1 * np.ptp(outline, axis=0)).all():
        ax.set(
            **dict(
                zip(
                    ("xlim", "ylim"),
                    np.c_[outline.min(0) - margin, outline.max(0) + margin],
                    strict=True,
                )
            )
        )
    finish(ax, first, second).legend(loc="upper left" if rho > 0 else "upper right")
    return ax
