"""Estimates whose bulk stays on the accelerator that computed it, until it is read.

The correlations are most of a fit's numbers, and few batches read them. Writing them to the host
would take several times as long as the fits.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.backend.devices import fetched, if_room, on_all_cores
from jaxfit.fitting.estimates import Estimates, bulk_columns

_ROW_BITS, _NOWHERE = 32, -1
_numbers = itertools.count()


class Resident(Estimates):
    """`buffer` lacks the columns of the `bulk`, which are in chunks, at the precision of the solve.

    Attributes:
        chunks: Arrays of shape (columns, rows), by their numbers.
        addresses: The chunk and the row of each fit, in the high and the low bits.
    """

    def __init__(self, buffer: Any, size: int, chunks: dict[int, Any], addresses: Any) -> None:
        super().__init__(buffer, size)
        self.chunks, self.addresses = chunks, addresses
        self._fetched: np.ndarray | None = None

    @classmethod
    def zeros(cls, count: int, size: int) -> Any:
        """Every row must then be given its bulk, or be blanked."""
        width = Estimates.zeros(0, size).buffer.shape[1] - size * (size + 1)
        return cls(np.zeros((count, width), float, "F"), size, {}, np.empty(count, np.int64))

    def hold(self, rows: Any, chunk: Array | np.ndarray) -> None:
        """Take the first columns of `chunk` for the bulk of `rows`."""
        self.chunks[number := next(_numbers)] = if_room(chunk)
        first = number << _ROW_BITS
        self.addresses[rows] = np.arange(first, first + len(self.addresses[rows]))

    @property
    def bulk(self) -> np.ndarray:
        chunks = self.chunks  # first, since another thread that has read them lets them go
        if self._fetched is None:
            bulk = np.empty((len(self), self.size * (self.size + 1)), float, "F")
            bulk[self.addresses == _NOWHERE] = np.nan
            order = np.argsort(numbers := self.addresses >> _ROW_BITS, kind="stable")

            def fetch(number: int) -> None:
                first, end = np.searchsorted(ordered, [number, number + 1])
                if (rows := order[first:end]).size:
                    places = self.addresses[rows] - (number << _ROW_BITS)
                    bulk[rows] = fetched(chunks[number])[:, places].T

            ordered = numbers[order]
            with jax.enable_x64(True):
                on_all_cores(fetch, chunks)
            self._fetched, self.chunks = bulk, {}
        return self._fetched

    def whole(self) -> Estimates:
        first = bulk_columns(self.size).start
        parts = self.buffer[:, :first], self.bulk, self.buffer[:, first:]
        return Estimates(np.hstack(parts), self.size)

    def __reduce__(self) -> Any:
        return Estimates, (self.whole().buffer, self.size)

    def __getitem__(self, rows: Any) -> Any:
        part = Resident(self.buffer[rows], self.size, dict(self.chunks), self.addresses[rows])
        part._fetched = None if self._fetched is None else self._fetched[rows]
        return part

    def __setitem__(self, rows: Any, other: Estimates) -> None:
        is_resident = isinstance(other, Resident)
        own = other.buffer if is_resident else np.delete(other.buffer, bulk_columns(self.size), 1)
        self._write(rows, own)
        if self._fetched is not None:
            self._fetched[rows] = other.bulk
        elif isinstance(other, Resident) and other._fetched is None:
            self.addresses[rows] = other.addresses
            self.chunks |= other.chunks
        else:
            self.hold(rows, other.bulk.T.copy())
        if len(other) > len(self) / 2 and not isinstance(
            rows, slice
        ):  # as in a robust fit's rounds
            used = np.unique_values(self.addresses >> _ROW_BITS).tolist()
            self.chunks = {number: self.chunks[number] for number in used if number in self.chunks}

    def blank(self, rows: np.ndarray) -> None:
        super().blank(rows)
        self.addresses[rows] = _NOWHERE
        if self._fetched is not None:
            self._fetched[rows] = np.nan
