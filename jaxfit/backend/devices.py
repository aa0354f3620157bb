"""Where independent pieces of work run: on the cores, the devices and the processes."""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxfit.arrays import is_float64_on, leniently
from jaxfit.backend import forks, turns

_ASSUMED_CORES = 16
_POOL = "jaxfit_pool"
_MOST_ON_HOST = 1 << 16  # points
_chosen: ContextVar[tuple[Any, ...]] = ContextVar("devices", default=())
_host_will_do: ContextVar[bool] = ContextVar("host_will_do", default=True)
_limiting = threading.Lock()


def using(devices: Any, data: Any = None) -> contextlib.AbstractContextManager[Any]:
    """Work on a device, a sequence of them, or all of a platform.

    With None, work stays where JAX would put it, unless its `data` are a small array on the host.
    A CPU fits those sooner than an accelerator starts, and JAX need not even look for one.
    """
    if devices is None:
        small = isinstance(data, np.ndarray) and data.size <= _MOST_ON_HOST
        return jax.default_device("cpu") if small and _may_choose() else contextlib.nullcontext()
    if isinstance(devices, str):
        try:
            devices = jax.devices(devices)
        except RuntimeError:
            raise ValueError(
                f"devices={devices!r}, but JAX has only {jax.default_backend()} devices here: "
                "for an NVIDIA GPU, install jaxfit's cuda extra"
            ) from None
    chosen = tuple(devices) if isinstance(devices, Iterable) else (devices,)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f'devices must be "cpu", "gpu" or some of jax.devices(), not {devices!r}')
    if len({device.platform for device in chosen}) != 1:
        raise ValueError("devices must be one or more of a single platform")
    if {d.process_index for d in chosen} not in (
        {jax.process_index()},
        {*range(jax.process_count())},
    ):
        raise ValueError("devices must belong to this process alone, or include some of every one")
    return _using(chosen)


def _may_choose() -> bool:
    """Whether there is a choice, and the user has not made it. Each choice compiles anew."""
    if not _has_accelerator_plugin():
        return False
    config: Any = jax.config
    chosen = config.jax_default_device is not None or "cpu" not in (config.jax_platforms or "cpu")
    return not chosen


@functools.cache
def _has_accelerator_plugin() -> bool:
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


@contextlib.contextmanager
def _using(chosen: tuple[Any, ...]) -> Iterator[None]:
    token = _chosen.set(chosen)
    host = _host_will_do.set(len(chosen) == 1 and chosen[0].platform == "cpu")
    try:
        with jax.default_device(_local()[0]):
            yield
    finally:
        _chosen.reset(token)
        _host_will_do.reset(host)


def host_will_do() -> bool:
    """Whether work may be interpreted, which it may not if the caller chose other devices."""
    return _host_will_do.get()


def _local() -> tuple[Any, ...]:
    own = [device for device in _chosen.get() if device.process_index == jax.process_index()]
    return tuple(own) or (jax.config.jax_default_device,)  # type: ignore[attr-defined]


def on_cpu() -> bool:
    if not _has_accelerator_plugin():  # so a first fit need not start XLA
        return True
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def free_memory() -> float:
    """The bytes that JAX can still allocate on the fullest of the accelerators in use."""
    devices = [
        d if isinstance(d, jax.Device) else jax.local_devices(backend=d)[0] for d in _local()
    ]
    stats = [device.memory_stats() or {} for device in devices]
    return min(s.get("bytes_limit", 1 << 32) - s.get("bytes_in_use", 0) for s in stats)


def put[T](tree: T, device: Any = None) -> T:
    """`jax.device_put`. That could hang in a forked process, so there the arrays stay NumPy's."""
    return jax.tree.map(np.asarray, tree) if forks.lost_threads() else jax.device_put(tree, device)


def fetched(array: jax.Array | np.ndarray) -> np.ndarray:
    """`array` on the host. From a GPU, pinned memory is reached eight times as fast."""
    if isinstance(array, jax.Array) and next(iter(array.devices())).platform == "gpu":
        array = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    return np.asarray(array)


def if_room(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """`array`, which is moved to the host if its device is already half full."""
    if isinstance(array, jax.Array):
        stats = next(iter(array.devices())).memory_stats() or {}
        if stats.get("bytes_in_use", 0) > stats.get("bytes_limit", math.inf) / 2:
            return np.array(fetched(array))
    return array


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    """The pieces of work that keep this process's hardware busy."""
    return max(len(_local()), core_count() if on_cpu() else 1)


def process_count() -> int:
    """The processes that share the work."""
    return len({device.process_index for device in _chosen.get()}) or 1


def share_count() -> int:
    """`worker_count` for all processes. They must agree, so several do not count their cores."""
    if process_count() == 1:
        return worker_count()
    return max(len(_chosen.get()), on_cpu() * _ASSUMED_CORES * process_count())


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For work that keeps the cores busy between calls of BLAS, whose idle threads would spin."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):  # or two callers could restore each other's limit
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  JAX takes its LAPACK from here, so it must be loaded
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix=_POOL)


forks.in_child(_pool.cache_clear)


def on_all_cores[T, U](work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map` with one host thread per core, and the items dealt to the devices in turn.

    XLA runs a loop of small kernels on one core. With an accelerator, one thread's checks and
    transfers overlap another's computation.
    """
    items, devices = list(items), _local()
    # A model may itself fit, and a thread of the pool would wait for ever on the pool.
    if len(items) == 1 or threading.current_thread().name.startswith(_POOL):
        return [*map(work, items)]
    queue, placed = turns.Queue(len(items)), _placed(work)

    def in_turn(number: int, device: Any) -> Any:
        return queue.run(number, lambda: placed(items[number], device))

    try:
        return list(_pool().map(in_turn, range(len(items)), itertools.cycle(devices)))
    finally:
        queue.abandon()


def _placed[T, U](work: Callable[[T], U]) -> Callable[[T, Any], U]:
    """`work` for another thread, which does not inherit this one's settings."""
    x64, host = is_float64_on(), host_will_do()

    def placed(item: T, device: Any) -> U:
        _host_will_do.set(host)
        with jax.default_device(device), jax.enable_x64(x64):
            return leniently(work)(item)

    return placed


def on_all_hosts[T, U](
    work: Callable[[T], U], items: Sequence[T], local_map: Callable[..., Any] = on_all_cores
) -> Iterable[U]:
    """`local_map` on each process's share of the items. Every process gets all the results."""
    count = process_count()
    if count == 1:
        return local_map(work, items)
    share: Any
    try:
        with _using(_local()):
            share = jax.device_get(list(local_map(work, items[jax.process_index() :: count])))
    except Exception as error:  # or the others would wait for this one
        share = error
    shares = _exchanged(share)
    for share in shares:
        if isinstance(share, Exception):
            raise share
    return [shares[number % count][number // count] for number in range(len(items))]


def _exchanged(value: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    sent = np.frombuffer(pickle.dumps(value), np.uint8)
    # Rounded up, since each length is compiled. Unpickling ignores the padding.
    longest = int(process_allgather(np.array(sent.size)).max())
    unit = 1 << max(12, longest.bit_length() - 3)
    received = process_allgather(np.pad(sent, (0, longest + -longest % unit - sent.size)))
    return [pickle.loads(row.data) for row in np.asarray(received)]
