"""Trial values for the parameters that do not enter linearly, from the scales of the data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.arrays import namespace
from jaxfit.backend.compile import cached, compiled
from jaxfit.backend.tracing.roles import Role
from jaxfit.fitting.chunks import padded, take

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
        xp = namespace(x)
        ordered = xp.sort(x)
        quantiles = _ranked(ordered, np.linspace(0, 1, _QUANTILES))
        gaps = xp.diff(ordered, append=np.nan)
        reach = abs(quantiles).max(1, keepdims=True)
        gap = _ranked(xp.sort(xp.where(gaps > 1e-14 * reach, gaps, np.nan)), np.array([0.2]))
        reach, span = xp.where(reach > 0, reach, 1), quantiles[:, -1:] - quantiles[:, :1]
        return cls(quantiles, xp.where(gap > 0, gap, reach), xp.where(gap > 0, span, reach), reach)


class Form(NamedTuple):
    """A `Role` without its factor, which can then change with no new compilation."""

    powers: tuple[float, ...] | None
    shifts: bool
    periodic: bool

    @classmethod
    def of(cls, role: Role) -> Self:
        powers = None if role.powers is None else tuple(role.powers.tolist())
        return cls(powers, role.shifts, role.periodic)

    def role(self, factor: Any = 1) -> Role:
        powers = None if self.powers is None else np.array(self.powers)
        return Role(powers, factor, self.shifts, self.periodic)


class Hints(NamedTuple):
    """Where each row's unexplained signal is: for each variable, shape (rows, _HINTS)."""

    places: list[np.ndarray | None]
    tones: list[np.ndarray | None]  # in radians per unit of x


def hints(signal: np.ndarray, x: Sequence[np.ndarray | None], roles: Sequence[Role]) -> Hints:
    """The largest values of `signal`, and the peaks of its spectrum. `x` lines up with it."""
    xp, found = namespace(signal), Hints([None] * len(x), [None] * len(x))
    for role in roles:
        if (v := role.variable) is None or (values := x[v]) is None:
            continue
        if role.is_location and found.places[v] is None:
            found.places[v] = xp.take_along_axis(values, _largest(abs(signal)), 1)
        elif role.is_frequency and found.tones[v] is None:
            found.tones[v] = tones(xp.broadcast_to(values, signal.shape), signal)[0]
    return found


class Scales(NamedTuple):
    """All that the draws know of the data."""

    axes: list[Axis]
    height: np.ndarray  # (rows, 2): the range of y, and its largest size
    hints: Hints
    bounds: np.ndarray | None

    def rows(self, rows: Any) -> Self:
        return jax.tree.map(lambda array: take(array, rows), self)


@jax.tree_util.register_pytree_node_class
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

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.uniform, self.normal, self.hint), None  # what `values` reads

    @classmethod
    def tree_unflatten(cls, _: None, numbers: Any) -> Self:
        draws = object.__new__(cls)
        draws.uniform, draws.normal, draws.hint = numbers
        return draws

    def parts(self, count: int) -> np.ndarray:
        """Which of `count` parts each job redraws: every one in turn, and at times more."""
        pairs = np.arange(len(self.luck)) // 2
        more = self.luck[pairs, :count] < np.array([0, 0, 0.4, 1])[pairs // count % 4, None]
        return more | ((pairs[:, None] + self.seed) % count == np.arange(count))

    def values(self, i: int, role: Role, scales: Scales) -> np.ndarray:
        """Parameter `i`, of shape (rows, jobs·count), for rows whose data have these `scales`."""
        (position, kind, trust, side), noise = self.uniform[i], self.normal[i]
        xp = namespace(position)
        sign = xp.where(side < 0.8, 1, -1)
        lengths = [_length(axis, position, kind > 0.85) for axis in scales.axes]
        height = xp.where(noise < 0, scales.height[:, 1:], scales.height[:, :1])
        sizes = [height, *lengths, *(1 / length for length in lengths)]
        pick = (trust * 997 % 1 * (len(sizes) + 1)).astype(int)
        value = sign * 10**noise * _select([(pick == k, a) for k, a in enumerate(sizes, 1)], 1)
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
                sized = xp.where(sharp, sized * axis.reach / lengths[0], sized)
            if (v := role.variable) is not None:
                known = scales.hints.tones if role.is_frequency else scales.hints.places
                axis, near = scales.axes[v], None if (a := known[v]) is None else a[:, self.hint]
                if role.is_frequency:
                    if len(scales.axes) > 1:
                        # Scattered points are far closer along one axis than they are in space.
                        spacing = xp.sqrt(axis.gap * axis.span)
                        axis = axis._replace(gap=xp.where(side < 0.5, spacing, axis.gap))
                    sized = _frequency(axis, near, position, kind, noise, sized, role.power)
                elif role.is_location:
                    sized = _location(axis, near, position, kind, noise, sized)
            blind = (trust < _BLIND) & (not role.is_frequency)
            value = xp.where(blind, value, role.factor * sized)
        return value if scales.bounds is None else _within(value, scales.bounds[..., i], position)


class Drawing(NamedTuple):
    """The candidates of each job of each row: its `base`, with some parameters drawn anew."""

    roles: dict[int, Role]  # of those that are drawn
    draws: Draws
    is_new: np.ndarray  # (jobs, parameters): which of them each job draws
    scales: Scales
    base: np.ndarray  # (rows, parameters)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The jobs of all rows, the candidates in a job, and the parameters."""
        jobs, size = self.is_new.shape
        return len(self.base) * jobs, self.draws.hint.size // jobs, size

    def candidates(self) -> Any:
        xp, (_, count, size), jobs = namespace(self.base), self.shape, len(self.is_new)
        columns = [self.base[:, i, None, None] for i in range(size)]
        for i, role in self.roles.items():
            values = self.draws.values(i, role, self.scales).reshape(-1, jobs, count)
            columns[i] = xp.where(self.is_new[:, i, None], values, columns[i])
        columns = [xp.broadcast_to(a, (len(self.base), jobs, count)) for a in columns]
        return xp.stack(columns, -1).reshape(self.shape)

    def chunk(self, first: int, capacity: int) -> Any:
        """So many jobs of the `candidates`, drawn by compiled code on the device that needs them.

        The counts must be powers of two, and any jobs past the last are junk.
        """
        (row, skipped), forms = divmod(first, len(self.is_new)), map(Form.of, self.roles.values())
        count = max(1, capacity // len(self.is_new))

        def own(array: np.ndarray) -> np.ndarray:
            return padded(array[row : row + count], count)

        factors = np.array([role.factor for role in self.roles.values()], float)
        scales = jax.tree.map(lambda a: a if len(a) == 1 else own(a), self.scales)
        arrays = self.draws, self.is_new, scales, own(self.base)
        drawn = _drawer(*zip(self.roles, forms, strict=True))(factors, *arrays)
        return drawn if len(drawn) == capacity else drawn[skipped : skipped + capacity]


@cached
def _drawer(*forms: tuple[int, Form]) -> Callable[..., Any]:
    def draw(factors: Any, *arrays: Any) -> Any:
        roles = {i: form.role(factor) for (i, form), factor in zip(forms, factors, strict=True)}
        return Drawing(roles, *arrays).candidates()

    return compiled(draw, "bulk")


def _select(choices: Sequence[tuple[Any, Any]], otherwise: Any) -> Any:
    """The value beside the first condition that holds. It is quicker than `np.select`."""
    for condition, value in reversed(choices):
        otherwise = namespace(condition).where(condition, value, otherwise)
    return otherwise


def _length(axis: Axis, position: Any, far: Any) -> Any:
    xp = namespace(position)
    ends = xp.hstack([axis.gap, axis.span / 4, axis.span, 20 * axis.reach])
    ends = xp.log(xp.where(axis.gap < axis.span, ends, axis.reach))
    shares = xp.vstack([~far, far] * 2) * xp.vstack([1 - position] * 2 + [position] * 2)
    return xp.exp(xp.einsum("rk,kc->rc", ends, shares))


def _location(axis: Axis, near: Any, position: Any, kind: Any, noise: Any, length: Any) -> Any:
    """Mostly within the data; otherwise beyond either end, or mirrored, as in x + m."""
    xp = namespace(position)
    rank, part = xp.divmod(position * (_QUANTILES - 1), 1)
    below, above = (axis.quantiles[:, rank[0].astype(int) + k] for k in (0, 1))
    inside = below + part * (above - below)
    if near is not None:
        inside = xp.where(kind < 0.25, near + noise * axis.gap, inside)
    beyond = xp.where(
        noise > 0, axis.quantiles[:, -1:] + abs(length), axis.quantiles[:, :1] - abs(length)
    )
    within = [(kind < 0.7, inside), (kind < 0.75, -inside)]
    return _select([*within, (kind < 0.8, -beyond), (kind < 0.9, beyond)], length)


def _frequency(
    axis: Axis, near: Any, position: Any, kind: Any, noise: Any, length: Any, power: float
) -> Any:
    """Spread evenly up to the Nyquist frequency, or a slow one, or a peak of the spectrum."""
    xp = namespace(position)
    rate = xp.where(kind < 0.7, position * np.pi / axis.gap, abs(length) ** -power)
    if near is not None:
        rate = xp.where(kind < 0.35, abs(near + noise / axis.span), rate)
    return rate**-power


def _within(value: Any, bounds: Any, position: Any) -> Any:
    """Replace the values outside the bounds: by their mirror images, or else from the bounds."""
    xp, low, high = namespace(position), bounds[:, :1], bounds[:, 1:]
    spread = xp.where(low * high > 0, low * (high / low) ** position, low + (high - low) * position)
    spread = xp.where(xp.isinf(high), low + abs(value), spread)
    spread = xp.where(xp.isinf(low), high - abs(value), spread)
    fits = [((low <= v) & (v <= high), v) for v in (value, -value)]
    return _select(fits, xp.clip(spread, low, high))


def _ranked(ordered: Any, levels: np.ndarray) -> Any:
    """Quantiles of sorted rows, whose NaNs come last."""
    xp = namespace(ordered)
    last = xp.maximum(xp.isfinite(ordered).sum(1, keepdims=True) - 1, 0)
    return xp.take_along_axis(ordered, (levels * last).astype(int), 1)


def _largest(values: Any) -> Any:
    count = min(_HINTS, values.shape[1])
    return namespace(values).argpartition(values, -count)[:, np.arange(_HINTS) % count - count]


def extremes(values: Any) -> tuple[Any, Any]:
    """The least and the greatest of each row, without its NaNs: each of shape (rows, 1)."""
    ends = (np.fmin.reduce, np.fmax.reduce) if namespace(values) is np else (jnp.nanmin, jnp.nanmax)
    return ends[0](values, 1, keepdims=True), ends[1](values, 1, keepdims=True)


def tones(x: Any, signal: Any, fineness: int = 1) -> tuple[Any, Any]:
    """The angular rates of the highest peaks in each row's spectrum, and their powers.

    The spectrum ends at `fineness` times the Nyquist frequency of the mean spacing.
    """
    xp, (first, last) = namespace(x, signal), extremes(x)
    used = xp.isfinite(x)
    step = (last - first) / (fineness * xp.maximum(used.sum(1, keepdims=True) - 1, 1))
    # Each point goes to its nearest place on an even grid.
    size = 2 * fineness << (x.shape[1] - 1).bit_length()
    bins = xp.nan_to_num((x - first) / step + 0.5).astype(int) + size * xp.arange(len(x))[:, None]
    length: Any = {"minlength" if xp is np else "length": len(x) * size}
    grid = xp.bincount(bins.ravel(), xp.where(used, signal, 0).ravel(), **length)
    power = abs(xp.fft.rfft(grid.reshape(-1, size)))
    is_peak = (power[:, 1:-1] >= power[:, :-2]) & (power[:, 1:-1] >= power[:, 2:])
    power = xp.hstack([power[:, :1], power[:, 1:-1] * is_peak, power[:, -1:]])
    peaks = _largest(power)
    return peaks * 2 * np.pi / (size * step), xp.take_along_axis(power, peaks, 1) ** 2
