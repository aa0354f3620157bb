"""A bar for long runs, on a terminal or in a notebook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_BAR = {"unit": " fits", "unit_scale": True, "leave": False, "delay": 2}


@contextlib.contextmanager
def progress(total: int | None, **style: str) -> Iterator[Callable[..., None]]:
    """Gives `advance(done, failed=None)`, which any thread may call."""
    from tqdm import tqdm

    failures, lock = 0, threading.Lock()
    hidden = False if "ipykernel" in sys.modules else None  # None: unless on a terminal
    with tqdm(total=total, disable=hidden, **_BAR | style) as bar:

        def advance(done: int, failed: int | None = None) -> None:
            nonlocal failures
            with lock:
                if failed is not None:
                    failures += failed
                    bar.set_postfix_str(f"{failures:,} failed", refresh=False)
                bar.update(done)

        yield advance
