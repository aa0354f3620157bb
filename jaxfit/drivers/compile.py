"""`jit` for the outermost call, with XLA's CPU back end set up for many small kernels.

These settings change speed only. `docs/architecture.md` says what each one buys.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata


def compiled(function: Callable[..., Any], *, bulk: bool = False) -> Callable[..., Any]:
    """Compile `function`, which must not be called from inside another `jit`.

    `bulk` marks work that the drivers spread over the cores themselves, and that is
    long enough to repay a slower compilation.
    """
    skipped = ["tree_reduction_rewriter"]  # splits each sum in three and stores every product
    options: dict[str, Any] = {}
    old = jax.__version_info__ < (0, 11)
    if bulk:
        skipped.append("cpu-parallel-task-assigner")
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        if old:  # keep the barriers against recomputation, which a hoisted loop cannot hold
            skipped += ["cse_barrier_expander", "small-while-loop-hoisting"]
    elif old:
        options["xla_cpu_use_fusion_emitters"] = False  # halves the time to compile
    options["xla_disable_hlo_passes"] = ",".join(skipped)
    return jax.jit(function, compiler_options=options if on_cpu() else None)


def one_kernel(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run `function` as a single CPU kernel, which spares a small solve XLA's thread hand-offs.

    It may use only loops and plain array operations: no LAPACK, sort, scatter or callback.
    """
    if not on_cpu():
        return function
    inner = jax.jit(function)
    return lambda *args: set_xla_metadata(
        inner(*args), xla_cpu_small_call="true", inlineable="false"
    )


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
