"""The events of `fit_density`, and a histogram of them."""

from typing import Any

import numpy as np

from jaxfit.fitting.columns import Column, column, raise_fault

_FEW_BINS, _MANY_BINS, _MANY_EVENTS = 128, 512, 20_000
_LEAST_COUNT, _MOST_SORTED = 6, 1 << 18  # between two quantiles; to find the quantiles


def read_events(events: Any, limits: Any) -> tuple[np.ndarray, float, float]:
    """An array of shape (..., n), with NaN for no event, and the ends of the range."""
    try:
        low, high = (float(end) for end in limits)
    except TypeError, ValueError:
        raise TypeError(f"range must be two numbers, (low, high), not {limits!r}") from None
    if not low < high:
        raise ValueError(f"range must have low < high, not {limits!r}")
    if isinstance(events, list | tuple) and len(events) and all(np.ndim(a) == 1 for a in events):
        rows = [column("events", row).filled().astype(float) for row in events]
        longest = max(map(len, rows))
        events = [np.pad(row, (0, longest - len(row)), constant_values=np.nan) for row in rows]
    source = column("events", events)
    values = source.filled().astype(float)
    if values.ndim == 1 and source.mask is not None:
        values = values[~source.mask]
    if not values.ndim or (values.ndim > 1 and values.shape[-1] < 4) or np.isnan(values).all():
        raise ValueError(
            f"events has shape {values.shape}: give one number for each event, and some events"
        )
    source = Column("events", values)
    if (bad := np.isinf(values) | (np.isnan(values) & (values.ndim == 1))).any():
        raise_fault(source, bad, "NaN or infinite entries", "remove them")
    if (outside := (values < low) | (values > high)).any():
        what = f"entries outside the range {limits}"
        raise_fault(source, outside, what, "leave them out, or widen it")
    return values, low, high


def histogram(events: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Edges that all fits share, and each fit's counts. Bins are narrow where events crowd."""
    seen = ~np.isnan(events)
    values, size = events[seen], _MANY_BINS if events.shape[-1] > _MANY_EVENTS else _FEW_BINS
    sample = np.sort(values[:: len(values) // _MOST_SORTED + 1])
    gaps = np.diff(sample)
    if 0 < np.count_nonzero(gaps) < 0.9 * len(gaps):  # rounded values would look like a comb
        rng, step = np.random.default_rng(0), np.quantile(gaps[gaps > 0], 0.25)
        values, sample = (a + step * rng.uniform(-0.5, 0.5, len(a)) for a in (values, sample))
        values, sample = values.clip(low, high), np.sort(sample).clip(low, high)
    margin = (sample[-1] - sample[0] or 1) / 4
    low = sample[0] - margin if np.isinf(low) else low
    high = sample[-1] + margin if np.isinf(high) else high
    # The quantiles crowd into the tails, where a density changes fastest for the events it has.
    levels = np.sin(np.linspace(0, np.pi / 2, size // 2)) ** 2
    ranks = np.unique(np.round(levels * len(sample) / _LEAST_COUNT).astype(int))[1:-1]
    ranks *= _LEAST_COUNT
    if len(sample) > (run := 2 * _LEAST_COUNT) * size // 4:  # a sharp line may lie between two
        first = np.argmin(sample[run:] - sample[:-run])
        ranks = np.union1d(
            ranks[abs(ranks - first - run // 2) > run], [first, first + run // 2, first + run]
        )
    places = np.r_[low, sample[ranks], high]
    blend = np.linspace(0, 1, len(places)) + (places - low) / (high - low)
    edges = np.interp(np.linspace(0, 2, size + 1), blend, places)
    fits = np.arange(seen.size // events.shape[-1]).repeat(seen.sum(-1).ravel())
    cells = fits * size + np.searchsorted(edges[1:-1], values)
    counts = np.bincount(cells, minlength=seen.size // events.shape[-1] * size)
    return edges, counts.reshape(*events.shape[:-1], size)
