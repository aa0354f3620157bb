"""`fit_density`: the likelihood of events that have not been put in bins."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxfit.backend.tracing.reuse import padded_length
from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.columns import Column
from jaxfit.fitting.data.events import histogram, read_events
from jaxfit.fitting.data.labels import Labels
from jaxfit.fitting.estimates import Origin
from jaxfit.fitting.model import Model, as_model, as_written
from jaxfit.fitting.model.normalised import Grid, Normalised
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.noise.events import Events, Histogram
from jaxfit.fitting.problem import Posed, pose
from jaxfit.fitting.results.information import use_observed_information
from jaxfit.fitting.results.result import FitResult
from jaxfit.fitting.run import solved, vouched
from jaxfit.fitting.strategy.switches import breaks_of
from jaxfit.status import Status

_FEWEST_NODES, _MANY_NODES, _MOST_NODES = 1 << 8, 1 << 12, 1 << 16
_NARROW = 1e-14  # the width of an event's bin, over the mean gap between events
_NEAR_ONE = np.linspace(0.1, 2, 7)
_UNSEEN = 0.02  # of the integral: more than the error of the midpoint rule on the bins
_SHIFT = 0.005  # standard errors: what a finer quadrature may change
_FINE, _ROUGH = 1e-6, 1e-3  # the relative error of the integral that is sought, and that is allowed


def fit_density(
    density: str | Callable[..., Any] | Model,
    events: Any,
    p0: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    range: tuple[float, float],
    extended: bool = False,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Mapping[str, str] | None = None,
    priors: Mapping[str, Any] | None = None,
) -> FitResult:
    """Fit a density f to events: maximise Σ log(f(xᵢ)/∫f), or if `extended`, Σ log f(xᵢ) − ∫f.

    The errors come from the Hessian of that likelihood. `predict` gives f/∫f, or if `extended`, f.

    Args:
        density: A model as for `fit`, which need not be normalised.
        events: Shape (n,). For a batch, (..., n) or a list of arrays, where a NaN is no event.
        range: The limits of the integral, within which events were recorded. One may be infinite.
        extended: Whether ∫f is the expected number of events.

    The other arguments are those of `fit`.

    Examples:
        >>> result = jf.fit_density("exp(-x/tau)", [0.5, 1, 1.5, 5], range=(0, np.inf))
        >>> round(result.params["tau"], 5), round(result.stderr["tau"], 3)
        (2.0, 1.0)
    """
    given = {"p0": p0, "bounds": bounds, "fixed": fixed, "tied": tied, "priors": priors}
    result = _fit(density, *read_events(events, range), extended, given)
    labels = Labels.of(events, events, None, None, result._batch)._replace(outputs=())
    result._traced = result._traced._replace(labels=labels)
    return result


@as_written
@np.errstate(all="ignore")
def _fit(
    density: Any, values: np.ndarray, low: float, high: float, extended: bool, given: Any
) -> FitResult:
    """With more and more nodes, until still more would change nothing."""
    job = _Job(as_model(density), values, extended, given)
    # The search and the checks need a curve to look at, so a histogram is fitted first.
    edges, counts = histogram(values, low, high)
    posed = job.binned(edges, counts)
    if not extended and (factor := _overall_factor(job.model, posed)):
        job.given["fixed"] = {**(given["fixed"] or {}), **factor}
        posed = job.binned(edges, counts)
    binned = solved(posed, "auto")
    grid = Grid.around(values, low, high, _FEWEST_NODES)
    while grid.size < _MOST_NODES and job.misses_a_peak(binned, edges, grid):
        grid = grid._replace(size=4 * grid.size)
    while True:
        result, posed = job.unbinned_fit(grid, binned)
        found, finer = result._estimates, grid._replace(size=4 * grid.size)
        change, shift = job.refinement(result, grid, finer)
        error = abs(change) / job.counts
        settled = (shift < _SHIFT) & (error < (_FINE if grid.size < _MANY_NODES else _ROUGH))
        # A fit may have failed for want of nodes, but in a batch a few will fail anyway.
        failed = found.unfinished.mean() > 0.5 and grid.size < _MANY_NODES
        if ((settled | ~found.converged).all() and not failed) or grid.size == _MOST_NODES:
            break
        grid = finer
    if not values.shape[:-1] and found.converged[0] and not settled[0]:
        raise ValueError(
            f"the density cannot be integrated with {_MOST_NODES:,} nodes: it has a "
            "pole or a very narrow peak, or no finite integral. Narrow the range"
        )
    found.status[found.converged & ~settled] = Status.ILL_CONDITIONED
    if values.shape[:-1]:
        found.discard_failures()
    use_observed_information(posed.problem(), found, result._values)
    found.constant += job.constant() - change
    found.points = job.counts + result._noise.unmeasured
    return vouched(_afresh(result), posed)


def _overall_factor(model: Model, posed: Posed) -> dict[str, float]:
    """Any parameter that multiplies the whole density, and so cancels, with its start."""
    (traced, parameters, data), free = posed, [*posed.parameters.free]
    if traced.untraced or len(free) < 2:
        return {}
    # At a placeholder for a start, a peak may be zero everywhere but near one.
    x = np.concatenate([data.x[0].values[::8], _NEAR_ONE])
    curve = model.curve(traced.names, None, (x.shape,))
    curve = parameters.substituted(curve, len(traced.names), [x.shape])
    start, size = parameters.start[0], len(parameters.names)
    # The first trial doubles nothing, and each of the others one free parameter.
    trials = (1.07 * start + 1e-3) * (1 + np.eye(size + 1, size)[[size, *free]])
    curves = curve.evaluate(trials, [x])
    curves[~np.isfinite(curves)] = 0
    if np.count_nonzero(plain := curves[0]) <= 2:
        return {}
    doubled = (abs(curves[1:] - 2 * plain) <= 2e-12 * abs(plain) + 1e-300).all(1)
    for i, scales in zip(free, doubled, strict=True):
        if scales and start[i] and parameters.names[i] not in (parameters.priors or ()):
            return {parameters.names[i]: start[i]}
    return {}


@dataclass
class _Job:
    """`events` has shape (..., n), with NaN for none. `given` are arguments of `pose`."""

    model: Model
    events: np.ndarray
    extended: bool
    given: dict[str, Any]

    def __post_init__(self) -> None:
        self.batch, self.seen = self.events.shape[:-1], ~np.isnan(self.events)
        self.total = self.seen.sum(-1, keepdims=True)
        self.counts = self.total.ravel()
        span = np.ptp(self.events[self.seen]) or 1
        self.narrow = _NARROW * span / self.total.max()

    def unbinned_fit(self, grid: Grid, binned: FitResult) -> tuple[FitResult, Posed]:
        posed, rough = self.unbinned(grid), binned._estimates
        if (count := self.counts.max()) < (free := len(posed.parameters.free)):
            raise ValueError(f"there are {count} events, fewer than the {free} free parameters")
        start = np.where(rough.converged[:, None], binned._values, posed.parameters.start)
        posed = posed._replace(parameters=posed.parameters._replace(start=start, missing=()))
        if breaks := breaks_of(posed.problem()):
            raise ValueError(
                f"the density jumps at a place that {posed.parameters.names[breaks[0]]} moves, "
                "where a likelihood has no curvature: fix it, or smooth the edge"
            )
        result = solved(posed, False)
        found, result._findings = result._estimates, binned._findings
        found.scores[:] = np.where(rough.converged[:, None], rough.scores, 0)
        found.origin = np.where(rough.converged, rough.origin, Origin.GIVEN)
        found.beaten = rough.beaten
        return result, posed

    def binned(self, edges: np.ndarray, counts: np.ndarray) -> Posed:
        x, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        return self._posed(None, x if self.extended else (x, widths), counts, widths, Histogram())

    def misses_a_peak(self, binned: FitResult, edges: np.ndarray, grid: Grid) -> bool:
        """Whether the grid and the bins disagree on an integral, and the bins may know better."""
        (nodes, weights), widths = grid.cells(), np.diff(edges)
        if np.diff(np.searchsorted(nodes, edges)).all():
            return False
        x = [Column("x", np.append(edges[1:] - widths / 2, nodes))]
        x += [] if self.extended else [Column("widths", np.append(widths, 0 * weights))]
        curve, inputs = binned._curve_for(binned._traced.layout, x)
        rows = np.flatnonzero(binned._estimates.converged)
        for part in pieces(rows, len(nodes)):
            binwise, nodewise = np.split(
                curve.evaluate(binned._values[part], inputs), [len(widths)], 1
            )
            if (abs(nodewise @ weights / (binwise @ widths) - 1) > _UNSEEN).any():
                return True
        return False

    def unbinned(self, grid: Grid) -> Posed:
        """The events are padded, so that a new number of them seldom needs a new program."""
        nodes, widths = grid.cells()
        seen, length, some = self.seen, self.events.shape[-1], self.events[self.seen][0]

        def row(at_nodes: Any, at_events: Any, padding: float = 0) -> np.ndarray:
            values = np.full((*self.batch, grid.size + padded_length(length)), padding, float)
            values[..., : grid.size] = at_nodes
            values[..., grid.size : grid.size + length] = at_events
            return values

        x = row(nodes, np.where(seen, self.events, some), some)
        return self._posed(grid, x, row(0, seen), row(widths, seen * self.narrow), Events())

    def refinement(self, result: FitResult, grid: Grid, finer: Grid) -> tuple[Any, Any]:
        """What a `finer` grid adds to each expected count, and how many errors it moves a fit."""
        (old, less), (new, more), found = grid.cells(), finer.cells(), result._estimates
        curve, x = result._curve_for(None, [Column("x", np.append(old, new))])
        weights, changes = np.append(-less, more), np.empty((len(found), found.size + 1))
        for rows in pieces(np.arange(len(found)), len(weights) * (found.size + 1)):
            density, slopes = curve.linearise(result._values[rows], x)
            changes[rows, :-1] = (slopes @ weights)[:, result._parameters.free]
            changes[rows, -1] = density @ weights
        changes *= 1 if self.extended else self.counts[:, None]
        pulls = np.where(np.isfinite(found.unit_stderr), changes[:, :-1] * found.unit_stderr, 0)
        return changes[:, -1], abs(np.nan_to_num(found.correlation) @ pulls[..., None]).max((1, 2))

    def constant(self) -> np.ndarray:
        """What turns minus half of the loss into the log-likelihood."""
        if self.extended:
            return -self.counts * (1 + math.log(self.narrow))
        return -self.counts * np.log(self.narrow * self.counts.clip(1))

    def _posed(self, grid: Grid | None, x: Any, counts: Any, widths: Any, noise: Noise) -> Posed:
        model, frame = self.model, None
        if not self.extended:
            frame = Normalised("/", (), grid=grid)
            model = model.within(replace(frame, parts=(model._form,)))
            widths = widths * self.total
        y = np.where(self.total > 0, counts / np.where(widths > 0, widths, 1), np.nan)
        posed = pose(model, x, y, noise=noise, batched=bool(self.batch), **self.given)
        data = posed.data._replace(weighting=Column("weights", widths))
        return Posed(posed.traced._replace(frame=frame), posed.parameters, data)


def _afresh(result: FitResult) -> FitResult:
    """The same result, without what it has cached."""
    fields = result._traced, result._parameters, result._estimates, result._record, result._findings
    return FitResult(*fields, _witness=result._witness)
