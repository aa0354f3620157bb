"""What solves found. Only this file knows how the numbers are packed."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.checks import Scores
from jaxfit.fitting.chunks import by_column
from jaxfit.status import Status

# Compiled code writes the scalars, the vectors, the correlation and the scores, in that order.
_SCALARS = "status", "steps", "norm", "rounding", "rank", "noise"
_VECTORS = "x", "unit_stderr", "column_norms"
_FROM_HOST = "origin", "beaten", "misfit", "points", "constant"
_NORM = _SCALARS.index("norm")
_LAST = (*Scores._fields, *_FROM_HOST)


class Origin(IntEnum):
    """Where a fit's start came from."""

    GIVEN = 0
    SEARCH = 1
    RESCUE = 2  # a search, after the given start failed
    MOVED = 3  # a point near a given start that failed or lost rank
    BETTER = 4  # a search, which found a better minimum than the given start did
    CORRECTED = 5  # the least misfit of a global fit, whose bias was then removed


class _Field:
    """A view of some columns of the buffer."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.is_scalar = name, name in (*_SCALARS, *_LAST)

    def __get__(self, estimates: Estimates, owner: type | None = None) -> Any:
        if self.name in estimates.waiting:
            estimates.fetch([self.name])
        at = field_columns(size := estimates.size)[self.name]
        if self.is_scalar:
            return estimates.buffer[:, at.start]
        values = estimates.buffer[:, at]
        return values.reshape(len(values), size, size) if self.name == "correlation" else values

    def __set__(self, estimates: Estimates, values: Any) -> None:
        self.__get__(estimates)[...] = values


class Estimates:
    """The ends of some solves, one to a row of `buffer`, each on `size` free parameters.

    The fields share one buffer because every array that compiled code returns costs a transfer.
    Each has the fits on its first axis, and can be written in place. r is the weighted residual.
    """

    status = _Field()  # a `Status`
    steps = _Field()  # trials, over all attempts
    norm = _Field()  # ‖r‖, or the root of the deviance
    rounding = _Field()  # how far rounding alone can move `norm`
    rank = _Field()  # of J, without the parameters that a bound holds
    noise = _Field()  # the estimated standard deviation of r
    x = _Field()  # (fits, size): the free parameters
    unit_stderr = _Field()  # (fits, size), for unit noise: infinite if undetermined, NaN if held
    column_norms = _Field()  # (fits, size): of J
    correlation = _Field()  # (fits, size, size)
    structure = _Field()  # this and the next three are `Scores`, if the solve was to check them
    uneven = _Field()
    scatter = _Field()
    explained = _Field()
    origin = _Field()  # an `Origin`
    beaten = _Field()  # whether a search found a far lower minimum, which was not taken
    misfit = _Field()  # what takes the place of `norm` in comparing fits that are no likelihood
    points = _Field()  # how many were fitted
    constant = _Field()  # the part of the log-likelihood that no parameter changes

    waiting: Mapping[str, slice] = {}  # the fields that are not yet in `buffer`

    def __init__(self, buffer: Any, size: int) -> None:
        self.buffer, self.size = buffer, size

    def fetch(self, names: Iterable[str] | None = None) -> None:
        """Bring these fields, or all, into `buffer`, if they are `waiting` elsewhere."""

    @classmethod
    def zeros(cls, count: int, size: int) -> Self:
        """Stored by column, which is how results are read."""
        return cls(np.zeros((count, field_columns(size)[_LAST[-1]].stop), float, "F"), size)

    @classmethod
    def failed(cls, count: int, size: int, status: Status) -> Self:
        """Fits that ended with `status` before they found anything."""
        estimates = cls.zeros(count, size)
        estimates.packed[:], estimates.status = np.nan, status
        return estimates

    @property
    def packed(self) -> np.ndarray:
        """The columns that compiled code writes."""
        self.fetch()
        return self.buffer[:, : -len(_FROM_HOST)]

    @property
    def scores(self) -> np.ndarray:
        """(fits, 4): the fields of `Scores`."""
        self.fetch(Scores._fields)
        return self.buffer[:, -len(_LAST) : -len(_FROM_HOST)]

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED.value

    @property
    def unfinished(self) -> np.ndarray:
        """Which fits failed although their data were good."""
        return ~self.converged & (self.status != Status.BAD_DATA.value)

    @property
    def worth_retrying(self) -> np.ndarray:
        """The `unfinished` fits, without those of rows that hold only noise."""
        return self.unfinished & (self.status != Status.NO_SIGNAL.value)

    @property
    def exact(self) -> np.ndarray:
        """Which fits have nothing left but rounding."""
        return self.norm <= 100 * self.rounding

    def __len__(self) -> int:
        return len(self.buffer)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.buffer[rows], self.size)

    def __setitem__(self, rows: Any, other: Estimates) -> None:
        other.fetch()
        if isinstance(rows, slice):
            by_column(np.copyto, self.buffer[rows], other.buffer)
        else:
            self.buffer[rows] = other.buffer

    def glance(self) -> Glance:
        """The fields that say whether a fit needs a second look."""
        self.fetch((*Glance._fields, *Scores._fields))
        each, first, size = columns(self.buffer), len(_SCALARS), self.size
        return Glance(
            status=each[0],
            origin=each[-len(_FROM_HOST)],
            norm=each[_NORM],
            scores=Scores._make(each[-len(_LAST) : -len(_FROM_HOST)]),
            x=each[first : first + size],
            unit_stderr=each[first + size : first + 2 * size],
        )

    def lasting_fields(self) -> dict[str, np.ndarray]:
        """What a result needs, by name, with its codes in one byte each."""
        names = {*_SCALARS, *_VECTORS, "correlation", *_LAST} - {"explained", "misfit"}
        codes = "status", "origin", "beaten"
        return {n: getattr(self, n).astype(np.int8 if n in codes else float) for n in sorted(names)}

    def with_status(self, status: Array) -> Array:
        """The buffer with another status, in compiled code."""
        return self.buffer.at[:, _SCALARS.index("status")].set(status)

    def discard_failures(self) -> None:
        """Blank what the failed fits found, so that it cannot pass for an answer."""
        self.blank(np.flatnonzero(self.status))

    def blank(self, rows: np.ndarray) -> None:
        """Put NaN for all that was found for `rows`."""
        self.buffer[rows, _NORM : -len(_FROM_HOST)] = np.nan

    def replace(self, rows: np.ndarray, retried: Estimates, wanted: Any = slice(None)) -> None:
        """Take the `wanted` ones of the `retried` fits of `rows`, counting the steps of both."""
        if len(rows):
            retried.steps += np.fmax(self.steps[rows], 0)  # a blank fit has NaN
            self[rows[wanted]] = retried[wanted]

    def keep_better(
        self, rows: np.ndarray, retried: Estimates, margin: float | None = 1e-6, also: Any = False
    ) -> None:
        """Take the `retried` fits of `rows` that converged, and any that are `also` wanted.

        One replaces a success if its norm is lower by the part `margin`, and a failure unless it
        is higher by as much. A `margin` of None is for norms that cannot be compared.
        """
        better = retried.converged
        if margin is not None:
            allowed = self.norm[rows] * np.where(self.converged[rows], 1 - margin, 1 + margin)
            better &= ~(retried.norm > allowed)
        self.replace(rows, retried, better | also)


class Glance(NamedTuple):
    """Some fields of `Estimates`, as from `columns`."""

    status: Any
    origin: Any
    norm: Any
    scores: Scores
    x: Any
    unit_stderr: Any


def columns(rows: np.ndarray) -> Any:
    """The columns of an array. Those of a lone row are Python's numbers, which are far quicker."""
    return rows[0].tolist() if len(rows) == 1 else rows.T


@functools.cache
def field_columns(size: int) -> dict[str, slice]:
    """Where a buffer has each field, for `size` free parameters."""
    widths = dict.fromkeys(_SCALARS, 1) | dict.fromkeys(_VECTORS, size)
    widths |= {"correlation": size**2} | dict.fromkeys(_LAST, 1)
    ends = itertools.accumulate(widths.values())
    return {name: slice(end - widths[name], end) for name, end in zip(widths, ends, strict=True)}


def packed_columns(size: int) -> dict[str, slice]:
    """The `field_columns` that compiled code writes. Those before the scores come from `pack`."""
    return {name: at for name, at in field_columns(size).items() if name not in _FROM_HOST}


def pack(**fields: Array) -> Array:
    """One solve's fields as one vector, in compiled code. A last axis of lanes is kept."""
    x = fields["x"]
    scalars = jnp.stack([fields[name] for name in _SCALARS], dtype=x.dtype)
    correlation = fields["correlation"].reshape(-1, *x.shape[1:])
    return jnp.concatenate([scalars, *(fields[name] for name in _VECTORS), correlation])
