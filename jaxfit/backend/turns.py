"""The work in sight, and the order in which threads count work towards a compilation.

Threads that run compiled code never wait. One that would interpret waits for the items before
its own, so the counts grow as if the items ran in order. Python would run one at a time anyway.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from jaxfit.backend import forks

_calls: ContextVar[float] = ContextVar("calls", default=1)
_is_due: ContextVar[Callable[[], bool] | None] = ContextVar("is_due", default=None)
_changed = threading.Condition()


@forks.in_child
def _renew() -> None:
    global _changed
    _changed = threading.Condition()


@contextlib.contextmanager
def expecting(calls: float) -> Iterator[None]:
    """Say that each call inside stands for `calls` like it, so hot code is compiled at once."""
    token = _calls.set(_calls.get() * max(calls, 1))
    try:
        yield
    finally:
        _calls.reset(token)


def calls_in_sight() -> float:
    return _calls.get()


@contextlib.contextmanager
def any_order() -> Iterator[None]:
    """Calls inside wait for no turn, since they give the same bits whether compiled or not.

    Otherwise a program too slight ever to be compiled would make the threads run one by one.
    """
    token = _is_due.set(None)
    try:
        yield
    finally:
        _is_due.reset(token)


def wait(needless: Callable[[], bool]) -> None:
    """Wait for this thread's turn, or until `needless()`. Whoever makes that true calls `wake`."""
    if (is_due := _is_due.get()) is not None:
        with _changed:
            _changed.wait_for(lambda: is_due() or needless())


def wake() -> None:
    with _changed:
        _changed.notify_all()


class Queue:
    """The turns of `count` items of work, which threads begin in order."""

    def __init__(self, count: int) -> None:
        self._count, self._calls = count, _calls.get()
        self._unfinished = set(range(count))

    def run(self, item: int, work: Callable[[], object]) -> object:
        """Do the work of one item, in a thread of the pool."""
        _calls.set(self._calls * (self._count - item))
        _is_due.set(lambda: min(self._unfinished, default=item) >= item)
        try:
            return work()
        finally:
            _is_due.set(None)
            with _changed:
                self._unfinished.discard(item)
                _changed.notify_all()

    def abandon(self) -> None:
        """Let no thread wait for an item that will now never run."""
        with _changed:
            self._unfinished.clear()
            _changed.notify_all()
