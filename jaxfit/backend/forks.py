"""A forked process has none of its parent's threads, so XLA would wait for ever on them."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge

_lost = False


def in_child(renew: Callable[[], None]) -> Callable[[], None]:
    """Call `renew` in each forked process, to replace a pool or a lock."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)
    return renew


def lost_threads() -> bool:
    """Whether this process was forked from one in which XLA had started."""
    return _lost


def refuse(cause: str) -> None:
    """Raise if XLA cannot work here."""
    if _lost:
        raise RuntimeError(
            f"{cause}, and XLA cannot run in a process forked from one that has used JAX. "
            'Start the workers with multiprocessing.get_context("spawn")'
        )


def _refuse_to_compile(event: str, value: Any, **details: Any) -> None:
    if event.endswith("jaxpr_to_mlir_module_duration"):
        refuse(f"JAX must compile {details.get('fun_name')}")


@in_child
def _notice() -> None:
    global _lost
    if xla_bridge._backends and not _lost:  # the function that tells this would take a lock
        _lost = True
        jax.monitoring.register_scalar_listener(_refuse_to_compile)
        jax.clear_caches()
