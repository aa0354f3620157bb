"""`jit` for the outermost call, with XLA set up for many small kernels."""

from collections.abc import Callable
from typing import Any

import jax


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, which must not be called from inside another `jit`."""
    # This pass splits each sum in three kernels and stores every product. Without it
    # compilation takes a third less time, and a tile of fits runs faster.
    options = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
    return jax.jit(function, compiler_options=options if on_cpu() else None)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
