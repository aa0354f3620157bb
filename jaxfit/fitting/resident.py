"""Estimates that stay on the accelerator that computed them, in its precision, until they are read.

Writing every field to the host would take several times as long as the fits, and few are read.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxfit.backend.devices import fetched, if_room, on_all_cores, on_cpu
from jaxfit.fitting.chunks import by_column
from jaxfit.fitting.estimates import Estimates, field_columns, packed_columns
from jaxfit.status import Status

# Every fit's review reads these, so they are fetched at once, while later chunks are being fitted.
_ALWAYS_READ = frozenset({"status", "x", "structure", "scatter", "explained"})
_ROW_BITS = 32
# The address of a row that holds NaN. That of a row that was never written is zero.
_BLANK = -1
_BLOCK = 1 << 17  # rows that one thread fetches
_numbers = itertools.count(1)


class Resident(Estimates):
    """A field's columns of `buffer` are left untouched, and so take no memory, until it is read.

    Attributes:
        waiting: The columns of each field that has not been read.
        chunks: By their numbers, each with an array of shape (columns, rows) for each such field.
        addresses: The chunk and the row of each fit, in the high and the low bits.
    """

    def __init__(self, buffer: np.ndarray, size: int) -> None:
        super().__init__(buffer, size)
        self.waiting = {n: at for n, at in packed_columns(size).items() if n not in _ALWAYS_READ}
        self.chunks: dict[int, dict[str, Any]] = {}
        self.addresses = np.zeros(len(buffer), np.int64)
        self._lock = threading.Lock()

    @classmethod
    def failed(cls, count: int, size: int, status: Status) -> Self:
        estimates = cls.zeros(count, size)
        estimates.addresses[:] = _BLANK
        for name in _ALWAYS_READ:
            setattr(estimates, name, status if name == "status" else np.nan)
        return estimates

    def store(self, rows: slice, fields: dict[str, Any]) -> None:
        """Take the fields of `rows` from the first columns of what a program returned."""
        count = len(self.addresses[rows])
        for name in _ALWAYS_READ:
            self.buffer[rows, field_columns(self.size)[name]] = fetched(fields[name]).T[:count]
        self._hold(rows, {name: if_room(fields[name]) for name in self.waiting})

    def _hold(self, rows: Any, chunk: dict[str, Any]) -> None:
        self.chunks[number := next(_numbers)] = chunk
        first = number << _ROW_BITS
        self.addresses[rows] = np.arange(first, first + len(self.addresses[rows]))

    def fetch(self, names: Iterable[str] | None = None) -> None:
        # A result may be read outside the float64 scope, where a transfer would round it.
        with self._lock, jax.enable_x64(True):
            wanted = {n: at for n, at in self.waiting.items() if names is None or n in names}
            if not wanted:
                return

            def read(first: int) -> None:
                block = self.buffer[first : first + _BLOCK]
                for number, rows, places in _by_chunk(self.addresses[first : first + _BLOCK]):
                    for name, columns in wanted.items():
                        if number > 0:
                            block[rows, columns] = fetched(self.chunks[number][name]).T[places]
                        elif number == _BLANK:
                            block[rows, columns] = np.nan

            on_all_cores(read, range(0, len(self), _BLOCK))
            self.waiting = {n: at for n, at in self.waiting.items() if n not in wanted}
            self.chunks = {k: {n: c[n] for n in self.waiting} for k, c in self.chunks.items()}

    def _copy(self, rows: Any, source: Estimates, source_rows: Any) -> None:
        """Copy the columns that are not `waiting` here."""

        def copy(column: np.ndarray, source_column: np.ndarray) -> None:
            column[rows] = source_column[source_rows]

        absent = {k for at in self.waiting.values() for k in range(at.start, at.stop)}
        present = [k for k in range(self.buffer.shape[1]) if k not in absent]
        by_column(copy, self.buffer, source.buffer, only=present)

    def __reduce__(self) -> Any:
        self.fetch()
        return Estimates, (self.buffer, self.size)

    def __getitem__(self, rows: Any) -> Any:
        with self._lock:
            part = Resident.zeros(len(addresses := self.addresses[rows]), self.size)
            part.waiting, part.chunks, part.addresses = (
                self.waiting,
                {**self.chunks},
                addresses.copy(),
            )
            part._copy(slice(None), self, rows)
        return part

    def __setitem__(self, rows: Any, other: Estimates) -> None:
        waiting = other.waiting if isinstance(other, Resident) else {}
        read = self.waiting.keys() - waiting.keys()
        # A field that only `other` has read may have been changed there. One side must give way.
        if read and 8 * len(other) < np.count_nonzero(self.addresses):
            other.fetch()
            self._hold(rows, {n: other.buffer[:, at].T.copy() for n, at in self.waiting.items()})
        else:
            self.fetch(read)
            if isinstance(other, Resident):
                other.fetch(waiting.keys() - self.waiting.keys())
                self.addresses[rows] = other.addresses
                self.chunks |= other.chunks
        self._copy(rows, other, slice(None))
        # The rounds of a robust fit would otherwise keep every chunk that they have replaced.
        if len(other) > len(self) / 2 and not isinstance(rows, slice):
            used = np.unique_values(self.addresses >> _ROW_BITS).tolist()
            self.chunks = {number: self.chunks[number] for number in used if number in self.chunks}

    def blank(self, rows: np.ndarray) -> None:
        if len(rows):
            self.fetch(["steps"])  # which a failure keeps
            super().blank(rows)
            self.addresses[rows] = _BLANK


def estimates_type() -> type[Estimates]:
    """What holds the estimates of many fits on the device in use."""
    return Estimates if on_cpu() else Resident


def _by_chunk(addresses: np.ndarray) -> Iterator[tuple[int, Any, Any]]:
    """A chunk's number, some rows and their places in it. Long runs come as slices, for speed."""
    numbers, places = addresses >> _ROW_BITS, addresses & ((1 << _ROW_BITS) - 1)
    edges = np.flatnonzero(np.diff(addresses) != (addresses[1:] > 0)) + 1
    if len(edges) < 4:
        for first, end in itertools.pairwise([0, *edges, len(addresses)]):
            yield (
                numbers[first],
                slice(first, end),
                slice(places[first], places[first] + end - first),
            )
    else:
        for number in np.unique_values(numbers):
            yield number, (rows := np.flatnonzero(numbers == number)), places[rows]
