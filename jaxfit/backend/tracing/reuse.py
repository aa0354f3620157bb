"""Bounded memories of traces, and the lengths at which data share a compiled program."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from jaxfit.arrays import is_float64_on
from jaxfit.backend.tracing.snapshot import UNKNOWN


class Recent[T]:
    """A thread-safe cache of the most recently used values."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        value = make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


_traces: Recent[Any] = Recent(512)
_first_lengths: Recent[int] = Recent(512)


def recall[T](state: tuple[Any, ...], key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave before for this key, if `state` proves that nothing changed."""
    return make() if UNKNOWN in state else _traces.get((state, key, is_float64_on()), make)


def padded_length(count: int) -> int:
    """Weightless points pad the data to one of a few lengths, so a new length rarely compiles."""
    bits = max(6, (count - 1).bit_length())
    return 1 << (bits + bits % 2 if bits < 10 else bits)


def shared_length(key: Hashable, count: int, most_padding: float) -> int:
    """`count` if it is the first of about its size for `key`, and otherwise its padded length.

    So work of one length pays for no padding, and a loop over lengths soon compiles no more.
    """
    padded = padded_length(count)
    if padded - count > most_padding or _first_lengths.get((key, padded), lambda: count) == count:
        return count
    return padded
