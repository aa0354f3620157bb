"""Iterations: paths on contours, convergence and cobwebs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes

from jaxfit.backend.compile import jit
from jaxfit.backend.tracing.program import Program
from jaxfit.plots.axes import entry, finish, ink, or_new, shaped
from jaxfit.solve import Solution
from jaxfit.solve.compiled import Inputs, on_flat, split

Solutions = Solution | Mapping[str, Solution]
_MARKERS = "os^Dv<>"


def path(
    objective: Callable[..., Any],
    solutions: Solutions,
    ax: Axes | None = None,
    *,
    args: tuple[Any, ...] = (),
    limits: Any = None,
) -> Axes:
    """The paths of solves in two parameters, on the contours of objective(x, *args).

    The axes are equal, so right angles look right. A ring marks each start.

    Args:
        solutions: One made with `history=True`, or several by name.
        limits: `((left, right), (bottom, top))`; by default a square around the paths.
    """
    paths = {n: shaped("the path", x, "steps", 2) for n, (x, _) in _histories(solutions).items()}
    if limits is None:
        points = np.concatenate(list(paths.values()))
        low, high = np.nanmin(points, 0), np.nanmax(points, 0)
        limits = (low + high)[:, None] / 2 + np.array([-0.7, 0.7]) * (max(high - low) or 1)
    ends = shaped("limits", limits, 2, 2)
    across, up = np.linspace(ends[:, 0], ends[:, 1], 150).T
    grid = np.stack(np.meshgrid(across, up), -1)
    like = (next(iter(solutions.values())) if isinstance(solutions, Mapping) else solutions).x
    program, inputs = split(objective, like, args)
    values = _heights(program, inputs, like, grid.reshape(-1, 2))
    heights = np.ma.masked_invalid(np.reshape(values, grid.shape[:2]))
    # Levels that enclose growing areas are evenly spread, however steep the objective is.
    levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.04, 0.96, 13) ** 2))
    ax = or_new(ax)
    ax.contour(
        across, up, heights, levels, colors=[ink()], alpha=0.3, linewidths=0.6, linestyles="-"
    )
    for i, (name, points) in enumerate(paths.items()):
        (line,) = ax.plot(*points.T, marker=_MARKERS[i % len(_MARKERS)], markersize=3, label=name)
        ax.plot(*points[0], "o", color=line.get_color(), fillstyle="none", markersize=8)
    ax.set(xlim=across[[0, -1]], ylim=up[[0, -1]], aspect="equal")
    return finish(ax, "x₁", "x₂")


@jit(0)
def _heights(program: Program, inputs: Inputs, like: Any, points: Array) -> Array:
    flat, unravel = ravel_pytree(like)
    return jax.vmap(on_flat(program, inputs, unravel, False, False))(points.astype(flat.dtype))


def convergence(solutions: Solutions, ax: Axes | None = None, *, least: Any = None) -> Axes:
    """How far the objective is above `least` at each step, on a logarithmic scale.

    Args:
        solutions: One made with `history=True`, or several by name.
        least: The true minimum; by default the lowest value reached. Steps at it are not drawn.
    """
    values = {name: value for name, (_, value) in _histories(solutions).items()}
    least = np.nanmin(np.concatenate(list(values.values()))) if least is None else float(least)
    ax = or_new(ax)
    ax.set_yscale("log")
    for i, (name, value) in enumerate(values.items()):
        excess = np.where(value > least, value - least, np.nan)
        ax.plot(excess, marker=_MARKERS[i % len(_MARKERS)], markersize=3, label=name)
    ax.locator_params("x", integer=True)
    return finish(ax, "step", "objective − least value")


def _histories(solutions: Solutions) -> dict[str, Any]:
    """Each path and its values up to the last step, with the parameters flattened into columns."""
    histories = {}
    for name, solution in (
        solutions if isinstance(solutions, Mapping) else {"": solutions}
    ).items():
        if solution.history is None or np.ndim(solution.steps):
            raise ValueError("each solution must be one solve, made with history=True")
        rows = int(solution.steps) + 1
        *leaves, value = (np.asarray(a)[:rows] for a in jax.tree.leaves(solution.history))
        x = np.hstack([leaf.reshape(rows, -1) for leaf in leaves])
        histories[entry(name)] = x, value
    return histories


def cobweb(
    function: Callable[[Any], Any],
    start: float,
    steps: int = 20,
    ax: Axes | None = None,
    *,
    limits: tuple[float, float] | None = None,
) -> Axes:
    """The iteration x ← function(x), as a staircase between the function and the diagonal.

    Args:
        function: Acts on each element of an array.
        limits: Of both axes; by default a little more than the range of the iterates.
    """
    orbit = [float(start)]
    for _ in range(steps):
        orbit.append(float(function(np.float64(orbit[-1]))))
    if limits is None:
        finite = np.ma.masked_invalid(orbit)  # an orbit may diverge
        margin = 0.15 * finite.ptp() or 1.0
        limits = finite.min() - margin, finite.max() + margin
    grid, corners = np.linspace(*limits, 200), np.repeat(orbit, 2)
    ax = or_new(ax)
    ax.plot(grid, function(grid), label="map")
    ax.plot(limits, limits, color=ink(), linewidth=0.7)
    ax.plot(corners[:-1], corners[1:], linewidth=0.9, marker="o", markevery=[0], label="iterates")
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    return finish(ax, "x", "next x")
