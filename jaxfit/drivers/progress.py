"""A bar for long runs, on a terminal or in a notebook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_BAR: dict[str, Any] = {"unit": " fits", "unit_scale": True, "leave": False, "delay": 2}
_TICK = 1  # seconds

# Work deep inside a `stage` calls this with the rows done, and all the rows of its pass.
within: ContextVar[Callable[[int, int], None] | None] = ContextVar("within", default=None)


@contextlib.contextmanager
def progress(total: int | None, **style: str) -> Iterator[Callable[..., None]]:
    """Gives `advance(done, failed=None)`, which any thread may call."""
    if "ipykernel" not in sys.modules and not getattr(sys.stderr, "isatty", bool)():
        yield lambda done, failed=None: None
        return
    from tqdm import tqdm

    failures, lock, ended = 0, threading.Lock(), threading.Event()

    def advance(done: int, failed: int | None = None) -> None:
        nonlocal failures
        with lock:
            if failed is not None:
                failures += failed
                bar.set_postfix_str(f"{failures:,} failed", refresh=False)
            bar.update(done)

    def tick() -> None:  # one call of compiled code can be long, and the clock should run on
        while not ended.wait(_TICK):
            advance(0)

    with tqdm(total=total, miniters=0, smoothing=0, **_BAR | style) as bar:
        (clock := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield advance
        finally:
            ended.set()
            clock.join()


@contextlib.contextmanager
def stage(advance: Callable[..., None], size: int) -> Iterator[None]:
    """`size` fits of a bar, which follows each pass over their rows, and ends with all done."""
    shown, lock = 0, threading.Lock()

    def move(done: int, rows: int) -> None:
        nonlocal shown
        with lock:
            advance(size * done // rows - shown)
            shown = size * done // rows

    with within.set(move):
        yield
    move(1, 1)
