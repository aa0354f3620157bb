"""Ensembles, paths of penalties, model selection and forecasts, from plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.arrays import dates_of
from jaxfit.plots.axes import PLAIN, entry, finish, ink, or_new, scale, shaped
from jaxfit.selection import pareto_front


def boxes(samples: Any, ax: Axes | None = None, *, xlabel: str = "", ylabel: str = "value") -> Axes:
    """A box plot of each entry of a mapping, or each column of an array. NaNs are left out."""
    if not isinstance(samples, Mapping):
        samples = dict(enumerate(shaped("samples", samples, "draws", "boxes").T))
    columns = [shaped(f"samples[{name!r}]", draws, "draws") for name, draws in samples.items()]
    if not columns or any(np.isinf(column).any() for column in columns):
        raise ValueError("samples must hold at least one box, and no infinity")
    ax = or_new(ax)
    places = np.arange(len(columns))
    kept = [column[np.isfinite(column)] for column in columns]
    ax.boxplot(kept, positions=places, flierprops={"marker": ".", "markersize": 2})
    every = 1 if all(isinstance(name, str) for name in samples) else 1 + len(columns) // 11
    ax.set_xticks(places[::every], [str(name) for name in samples][::every], **PLAIN)
    ax.set_yscale(scale(np.concatenate(kept)))
    return finish(ax, xlabel, ylabel)


def bias_variance(
    values: Any,
    bias2: Any,
    variance: Any,
    ax: Axes | None = None,
    *,
    test_error: Any = None,
    xlabel: str = "λ",
) -> Axes:
    """Bias², variance and their sum against the `values` of a setting, all of shape (k,)."""
    values = shaped("values", values, "k")
    bias2, variance = shaped("bias2", bias2, len(values)), shaped("variance", variance, len(values))
    ax = or_new(ax)
    ax.plot(values, bias2, "--", label="bias²")
    ax.plot(values, variance, "-.", label="variance")
    least = [int(np.nanargmin(bias2 + variance))]
    ax.plot(values, bias2 + variance, marker="o", markevery=least, label="bias² + variance")
    if test_error is not None:
        test_error = shaped("test_error", test_error, len(values))
        ax.plot(values, test_error, color=ink(), label="test error")
    ax.set(xscale=scale(values), yscale=scale(bias2 + variance))
    return finish(ax, xlabel, "mean squared error")


def regularisation_path(
    lams: Any, coef: Any, ax: Axes | None = None, *, names: Sequence[str] | None = None
) -> Axes:
    """Each coefficient against λ. `coef` has one row for each λ, as a path's has."""
    lams = shaped("lams", lams, "k")
    coef = shaped("coef", coef, len(lams), "p" if names is None else len(names))
    ax = or_new(ax)
    ax.axhline(0, color=ink(), linewidth=0.7)
    order = np.argsort(lams)
    for i, column in enumerate(coef[order].T):
        ax.plot(lams[order], column, label="" if names is None else entry(names[i]))
    ax.set_xscale(scale(lams))
    return finish(ax, "λ", "coefficient")


def cross_validation(
    values: Any, errors: Any, ax: Axes | None = None, *, xlabel: str = "setting"
) -> Axes:
    """The mean held-out error, with its standard error, at each of the `values` of a setting.

    Args:
        errors: Shape (folds, values). A fold that failed everywhere is left out. A setting that
            failed in any other fold is not ranked, and the legend counts those.
    """
    values = shaped("values", values, "k")
    errors = shaped("errors", errors, "folds", len(values))
    errors = np.where(np.isfinite(errors), errors, np.nan)[np.isfinite(errors).any(1)]
    if (failed := np.isnan(errors).any(0).sum()) == len(values) or not errors.size:
        raise ValueError("no setting has a finite error in every fold")
    mean, spread = errors.mean(0), errors.std(0) / np.sqrt(max(len(errors) - 1, 1))
    ax = or_new(ax)
    ax.errorbar(values, mean, spread, fmt=".-", elinewidth=0.7, label="mean ± standard error")
    best = values[np.nanargmin(mean)]
    label = f"least at {best:g}" + (f" ({failed} failed)" if failed else "")
    ax.axvline(best, color=ink(), linestyle=":", label=label)
    ax.set(xscale=scale(values), yscale=scale(mean))
    return finish(ax, xlabel, "held-out error")


def pareto(
    complexity: Any,
    error: Any,
    ax: Axes | None = None,
    *,
    xlabel: str = "complexity",
    ylabel: str = "error",
) -> Axes:
    """Error against complexity, joining the models that no other beats on both."""
    complexity = shaped("complexity", complexity, "k")
    error = shaped("error", error, len(complexity))
    order = np.argsort(complexity)
    front = order[np.asarray(pareto_front(error, complexity))[order]]
    ax = or_new(ax)
    ax.plot(complexity, error, ".", color=ink(), alpha=0.5, label="models")
    ax.plot(complexity[front], error[front], "o-", fillstyle="none", label="Pareto front")
    ax.set(xscale=scale(complexity), yscale=scale(error))
    return finish(ax, xlabel, ylabel)


def forecast(
    y: Any, mean: Any, ax: Axes | None = None, *, interval: Any = None, ylabel: str = "y"
) -> Axes:
    """A series, the `mean` of its forecast, and the `(low, high)` of its `interval`.

    A pandas Series of dates is drawn against them.
    """
    dates = dates_of(y)
    y, mean = shaped("y", y, "times"), shaped("mean", mean, "horizon")
    past, future = np.split(np.arange(len(y) + len(mean)), [len(y)])
    if dates is not None:
        step = dates.freq or (dates[-1] - dates[0]) / (len(dates) - 1)
        past, future = dates, np.array([dates[-1] + (k + 1) * step for k in range(len(mean))])
    ax = or_new(ax)
    ax.plot(past, y, color=ink(), linewidth=0.9, label="series")
    (line,) = ax.plot(future, mean, marker=".", markersize=3, label="forecast")
    if interval is not None:
        low, high = shaped("interval", interval, 2, len(mean))
        ax.fill_between(
            future, low, high, color=line.get_color(), alpha=0.25, lw=0, label="interval"
        )
    return finish(ax, "time", ylabel)
