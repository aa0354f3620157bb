"""Timing, answer checks and tables."""

import math
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.backend import tiering, turns
from jaxfit.backend.compile import forget

jax.config.update("jax_enable_x64", True)  # or the peers that use JAX would work in float32

COLUMNS = "Work", "jaxfit", "First call", "Fastest peer", "Ratio", "Repaid after", "Other peers"
_ROUNDS, _ROUND_SECONDS, _WARMING_SECONDS = 3, 0.15, 3


class Timing(NamedTuple):
    value: Any
    warming: list[float]  # each call from the first until the last compilation
    warm: float

    @property
    def cold(self):
        return self.warming[0]


def timings(*calls):
    """The calls take turns, so a slow spell of the machine hits all. Each keeps its best round."""
    first, rounds = [_warmed(call) for call in calls], [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, medians in zip(calls, rounds, strict=True):
            seconds = []
            time.sleep(0.1)  # until the last call's BLAS threads stop spinning
            while sum(medians) < 1.5 and sum(seconds) < _ROUND_SECONDS:
                seconds.append(_once(call)[1])
            medians += [statistics.median(seconds)] if seconds else []
    return [Timing(*cold, min(medians)) for cold, medians in zip(first, rounds, strict=True)]


def timed(call):
    return timings(call)[0]


def _warmed(call):
    """The first answer, and the time of each call until none is interpreted, as a user meets them.

    After a few seconds one call stands for a great many, so whatever would be compiled now is.
    """
    before = tiering.interpreted_calls()
    value, first = _once(call)
    seconds, hurry = [first], False
    while not hurry and before != (before := tiering.interpreted_calls()):
        hurry = sum(seconds) > _WARMING_SECONDS
        with turns.expecting(1e9 if hurry else 1):
            seconds.append(_once(call)[1])
    return value, seconds


def _repaid(own, count, peer, fits):
    """The number of fits beyond which we are ahead for good, at `count` and `fits` to a call."""
    if (saved := peer.warm / fits - own.warm / count) <= 0:
        return math.inf
    done = count * np.arange(1, len(own.warming) + 1)
    owed = np.cumsum(own.warming) - (peer.cold - peer.warm + peer.warm * done / fits)
    if not (owed > 0).any():
        # A smaller job would still have paid for the first call.
        return (own.cold - own.warm - (peer.cold - peer.warm)) / saved
    last = np.flatnonzero(owed > 0)[-1]
    return done[last] + owed[last] / saved


def _once(call):
    began = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - began


def compare(work, ours, peers, check, count=1):
    """Print one row, and return our answer.

    Args:
        ours: A call that does `count` fits. Times are for one of them.
        peers: Calls by name, or `(call, fits)` for a loop that does only the first few.
        check: Given our answer and a peer's, it raises if they differ.
    """
    forget()
    peers = {name: p if isinstance(p, tuple) else (p, count) for name, p in peers.items()}
    own, *others = timings(ours, *(call for call, _ in peers.values()))
    each, ranked, repaid = own.warm / count, [], 0
    for (name, (_, fits)), peer in zip(peers.items(), others, strict=True):
        check(own.value, peer.value)
        ranked.append((peer.warm / fits, name))
        repaid = max(repaid, _repaid(own, count, peer, fits))
    (least, name), *rest = sorted(ranked)
    row(
        *(
            work,
            duration(each),
            duration(own.cold),
            f"{name} {duration(least)}",
            ratio(least, each),
        ),
        "never" if repaid == math.inf else f"{float(f'{max(repaid, 1):.2g}'):,.0f}",
        "; ".join(f"{name} {ratio(seconds, each)}" for seconds, name in rest),
    )
    return own.value


def new_process(*arguments, **options):
    """The output of a fresh interpreter."""
    line = [sys.executable, *arguments]
    return subprocess.run(line, capture_output=True, text=True, check=True, **options).stdout


def require_same(ours, theirs, scale, tolerance=0.01):
    """A ratio counts only if the answers differ by under `tolerance` times `scale`."""
    worst = np.max(np.abs(np.asarray(ours) - np.asarray(theirs)) / scale)
    if not worst < tolerance:
        raise AssertionError(f"the answers differ by {worst:.2g}, and the limit is {tolerance}")


def within(tolerance):
    """A check that answers agree to this part of the largest."""
    return lambda ours, theirs: require_same(ours, theirs, np.abs(ours).max(), tolerance)


def same_fits(ours, theirs, tolerance=0.01):
    """A check of estimates and errors, shape (2, p) or (fits, 2, p), to a part of the errors."""
    ours, theirs = np.array(ours, ndmin=3), np.array(theirs, ndmin=3)
    require_same(ours[: len(theirs)], theirs, ours[: len(theirs), 1:], tolerance)


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def ratio(peer, ours):
    """How many times faster we are. A loss is in bold."""
    text = f"{float(f'{peer / ours:.2g}'):,g}×"
    return text if peer >= 0.995 * ours else f"**{text}**"


def table(title, *header):
    print(f"\n{title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
