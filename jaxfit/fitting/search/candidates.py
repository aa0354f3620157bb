"""Trial values for the parameters that do not enter linearly, from the scales of the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxfit.backend.tracing.roles import Role
from jaxfit.fitting.chunks import take

_HINTS, _QUANTILES = 8, 33
_BLIND = 0.15  # the share of draws that distrust a parameter's role


class Axis(NamedTuple):
    """The extent of a variable, with a row for each fit or one for all."""

    quantiles: np.ndarray
    gap: np.ndarray  # a small distance between neighbours
    span: np.ndarray
    reach: np.ndarray  # the largest |x|

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        """From x of shape (rows, points), with NaN at the points left out."""
        ordered = np.sort(x)
        quantiles = _ranked(ordered, np.linspace(0, 1, _QUANTILES))
        gaps = np.diff(ordered, append=np.nan)
        reach = abs(quantiles).max(1, keepdims=True)
        gap = _ranked(np.sort(np.where(gaps > 1e-14 * reach, gaps, np.nan)), np.array([0.2]))
        reach, span = np.where(reach > 0, reach, 1), quantiles[:, -1:] - quantiles[:, :1]
        return cls(quantiles, np.where(gap > 0, gap, reach), np.where(gap > 0, span, reach), reach)


class Hints(NamedTuple):
    """Where each row's unexplained signal is: for each variable, shape (rows, _HINTS)."""

    places: list[np.ndarray | None]
    tones: list[np.ndarray | None]  # in radians per unit of x


def hints(signal: np.ndarray, x: Sequence[np.ndarray | None], roles: Sequence[Role]) -> Hints:
    """The largest values of `signal`, and the peaks of its spectrum. `x` lines up with it."""
    found = Hints([None] * len(x), [None] * len(x))
    for role in roles:
        if (v := role.variable) is None or (values := x[v]) is None:
            continue
        if role.is_location and found.places[v] is None:
            found.places[v] = np.take_along_axis(values, _largest(abs(signal)), 1)
        elif role.is_frequency and found.tones[v] is None:
            found.tones[v] = tones(np.broadcast_to(values, signal.shape), signal)[0]
    return found


class Scales(NamedTuple):
    """All that the draws know of the data."""

    axes: list[Axis]
    height: np.ndarray  # (rows, 2): the range of y, and its largest size
    hints: Hints
    bounds: np.ndarray | None

    def rows(self, rows: Any) -> Self:
        return jax.tree.map(lambda array: take(array, rows), self)


class Draws:
    """Random numbers, `count` for each of some jobs, that become every row's trial values."""

    def __init__(self, seed: int, jobs: int, count: int, parameters: int) -> None:
        rng = np.random.default_rng(seed)
        # Each parameter's numbers cover (0, 1) evenly over the candidates of all jobs.
        even = np.broadcast_to(np.arange(jobs * count) + 0.5, (parameters, 4, jobs * count))
        self.uniform = rng.permuted(even / (jobs * count), axis=-1).reshape(-1, 4, 1, jobs * count)
        self.normal = rng.standard_normal((parameters, 1, jobs * count))
        self.hint = rng.integers(_HINTS, size=jobs * count)
        self.seed, self.luck = seed, rng.random((jobs, parameters))

    def parts(self, count: int) -> np.ndarray:
        """Which of `count` parts each job redraws: every one in turn, and at times more."""
        pairs = np.arange(len(self.luck)) // 2
        more = self.luck[pairs, :count] < np.array([0, 0, 0.4, 1])[pairs // count % 4, None]
        return more | ((pairs[:, None] + self.seed) % count == np.arange(count))

    def values(self, i: int, role: Role, scales: Scales) -> np.ndarray:
        """Parameter `i`, of shape (rows, jobs·count), for rows whose data have these `scales`."""
        (position, kind, trust, side), noise = self.uniform[i], self.normal[i]
        sign = np.where(side < 0.8, 1, -1)
        lengths = [_length(axis, position, kind > 0.85) for axis in scales.axes]
        height = scales.height[:, (noise[0] < 0).astype(int)]
        sizes: Any = [1, height, *lengths, *(1 / length for length in lengths)]
        pick = (trust * 997 % 1 * len(sizes)).astype(int)
        value = sign * 10**noise * np.choose(pick, sizes[:32], mode="wrap")
        if role.is_phase:
            value = role.factor * np.pi * (2 * position - 1)
        elif role.powers is not None:
            sized = sign * 10 ** (noise * (0.1 if role.variable is not None else 0.5))
            for size, power in zip([*lengths, height], role.powers, strict=True):
                sized = sized * size**power if power else sized
            if scales.axes and not (role.powers.any() or role.periodic):
                # In a narrow band, a pure number may be a place over a width, like a resonance's Q.
                axis = scales.axes[0]
                sharp = (axis.reach > 10 * axis.span) & (kind < 0.5)
                sized = np.where(sharp, sized * axis.reach / lengths[0], sized)
            if (v := role.variable) is not None:
                known = scales.hints.tones if role.is_frequency else scales.hints.places
                axis, near = scales.axes[v], None if (a := known[v]) is None else a[:, self.hint]
                if role.is_frequency:
                    if len(scales.axes) > 1:
                        # Scattered points are far closer along one axis than they are in space.
                        spacing = np.sqrt(axis.gap * axis.span)
                        axis = axis._replace(gap=np.where(side < 0.5, spacing, axis.gap))
                    sized = _frequency(axis, near, position, kind, noise, sized, role.power)
                elif role.is_location:
                    sized = _location(axis, near, position, kind, noise, sized)
            blind = (trust < _BLIND) & (not role.is_frequency)
            value = np.where(blind, value, role.factor * sized)
        return value if scales.bounds is None else _within(value, scales.bounds[..., i], position)


def _length(axis: Axis, position: np.ndarray, far: np.ndarray) -> np.ndarray:
    ends = np.log([axis.gap, axis.span / 4, axis.span, 20 * axis.reach])[..., 0]
    ends = np.where(axis.gap < axis.span, ends.T, np.log(axis.reach))
    shares = np.vstack([~far, far] * 2) * np.vstack([1 - position] * 2 + [position] * 2)
    return np.exp(np.einsum("rk,kc->rc", ends, shares))


def _location(axis: Axis, near: Any, position: Any, kind: Any, noise: Any, length: Any) -> Any:
    """Mostly within the data; otherwise beyond either end, or mirrored, as in x + m."""
    rank, part = np.divmod(position * (_QUANTILES - 1), 1)
    below, above = (axis.quantiles[:, rank[0].astype(int) + k] for k in (0, 1))
    inside = below + part * (above - below)
    if near is not None:
        inside = np.where(kind < 0.25, near + noise * axis.gap, inside)
    beyond = np.where(
        noise > 0, axis.quantiles[:, -1:] + abs(length), axis.quantiles[:, :1] - abs(length)
    )
    return np.select(
        [kind < 0.7, kind < 0.75, kind < 0.8, kind < 0.9],
        [inside, -inside, -beyond, beyond],
        length,
    )


def _frequency(
    axis: Axis, near: Any, position: Any, kind: Any, noise: Any, length: Any, power: float
) -> Any:
    """Spread evenly up to the Nyquist frequency, or a slow one, or a peak of the spectrum."""
    rate = np.where(kind < 0.7, position * np.pi / axis.gap, abs(length) ** -power)
    if near is not None:
        rate = np.where(kind < 0.35, abs(near + noise / axis.span), rate)
    return rate**-power


def _within(value: np.ndarray, bounds: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Replace the values outside the bounds: by their mirror images, or else from the bounds."""
    low, high = bounds[:, :1], bounds[:, 1:]
    spread = np.where(low * high > 0, low * (high / low) ** position, low + (high - low) * position)
    spread = np.where(np.isinf(high), low + abs(value), spread)
    spread = np.where(np.isinf(low), high - abs(value), spread)
    fits = [(low <= v) & (v <= high) for v in (value, -value)]
    return np.select(fits, [value, -value], np.clip(spread, low, high))


def _ranked(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles of sorted rows, whose NaNs come last."""
    last = np.maximum(np.isfinite(ordered).sum(1, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, (levels * last).astype(int), 1)


def _largest(values: np.ndarray) -> np.ndarray:
    count = min(_HINTS, values.shape[1])
    return np.argpartition(values, -count)[:, np.arange(_HINTS) % count - count]


def tones(x: np.ndarray, signal: np.ndarray, fineness: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The angular rates of the highest peaks in each row's spectrum, and their powers.

    The spectrum ends at `fineness` times the Nyquist frequency of the mean spacing.
    """
    used = np.isfinite(x)
    points = fineness * np.maximum(used.sum(1, keepdims=True) - 1, 1)
    first = np.fmin.reduce(x, 1, keepdims=True)
    step = (np.fmax.reduce(x, 1, keepdims=True) - first) / points
    # Each point goes to its nearest place on an even grid.
    size = 2 * fineness << (x.shape[1] - 1).bit_length()
    bins = np.nan_to_num((x - first) / step + 0.5).astype(int) + size * np.arange(len(x))[:, None]
    grid = np.bincount(bins[used], signal[used], len(x) * size).reshape(-1, size)
    power = abs(np.fft.rfft(grid))
    power[:, 1:-1] *= (power[:, 1:-1] >= power[:, :-2]) & (power[:, 1:-1] >= power[:, 2:])
    peaks = _largest(power)
    return peaks * 2 * np.pi / (size * step), np.take_along_axis(power, peaks, 1) ** 2
