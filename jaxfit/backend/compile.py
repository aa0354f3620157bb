"""`jit` for the outermost call, with XLA's CPU back end set up for many small kernels.

These settings change speed only. `docs/architecture.md` says what each one buys.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree

from jaxfit.backend.devices import on_cpu

# An option that XLA has dropped is an error, so a later JAX gets only the harmless ones.
_FIRST_UNTESTED = (0, 13)

T = TypeVar("T")
P = ParamSpec("P")
Work = Literal["tiny", "plain", "brief", "bulk"]


def compiled(function: Callable[..., Any], work: Work = "plain") -> Callable[..., Any]:
    """Compile `function`, which must not be called from inside another `jit`.

    Tiny work takes microseconds, so it becomes one quickly compiled kernel, free of XLA's
    thread hand-offs. It returns one array, and uses no LAPACK, sort, scatter or callback.
    Bulk work repays a slower compilation, and the drivers spread it over the cores. Brief work
    has the same form, but is too short to repay that.
    """
    if not on_cpu():
        return jax.jit(function)
    skipped = ["tree_reduction_rewriter"]  # splits each sum in three and stores every product
    options: dict[str, Any] = {}
    old = jax.__version_info__ < (0, 11)
    if jax.__version_info__ >= _FIRST_UNTESTED:
        work = "plain"
    if work != "plain":  # neither kind can use the threads and library calls of these two
        skipped.append("cpu-parallel-task-assigner")
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    if old and work in ("brief", "bulk"):
        # Keep the barriers against recomputation, which a hoisted loop cannot hold.
        skipped += ["cse_barrier_expander", "small-while-loop-hoisting"]
    if old and work != "bulk":
        options["xla_cpu_use_fusion_emitters"] = False  # halves the time to compile
    if work == "tiny":
        skipped += ["simplify-while-loops", "while-loop-constant-sinking"]
        skipped.append("while-loop-invariant-code-motion")
        function = _one_kernel(function)
    if work in ("tiny", "brief"):
        options["xla_backend_optimization_level"] = 1
    options["xla_disable_hlo_passes"] = ",".join(skipped)
    return jax.jit(function, compiler_options=options)


def fused(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one kernel, for a loop whose steps cost less than launching them."""
    if not on_cpu() or jax.__version_info__ >= _FIRST_UNTESTED:
        return function(*args)
    # One array goes in, since XLA aborts if an operand of such a kernel is a constant. Two come
    # out, since XLA would divide a lone large result among threads, and emit an invalid call.
    packed, unpack = ravel_pytree(args)
    unravels = []

    def flat(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        answer, unravel = ravel_pytree(function(*unpack(packed)))
        unravels.append(unravel)
        return answer[:1], answer[1:]

    kernel = jax.custom_jvp(_one_kernel(flat))
    kernel.defjvp(functools.partial(jax.jvp, flat))
    answer = jnp.concatenate(kernel(packed))
    return unravels[0](answer)


def _one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def tagged(*args: Any) -> Any:
        answer = jax.jit(function)(*args)
        return set_xla_metadata(answer, xla_cpu_small_call="true", inlineable="false")

    return tagged


def cached(build: Callable[..., T]) -> Callable[..., T]:
    """Keep what `build` compiles for each of its hashable arguments."""
    return functools.lru_cache(maxsize=256)(build)


def jit(*static: int, donate: int | None = None) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit`, for a function whose arguments are the library's own arrays."""
    return functools.partial(jax.jit, static_argnums=static or None, donate_argnums=donate)


def blocking_jit(
    *static: int, names: tuple[str, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jit`, whose call waits for its answer. JAX reads a NumPy argument in the background,
    so a caller who refilled that array would otherwise change an answer already returned.
    """

    def decorate(function: Any) -> Any:
        jitted = jax.jit(function, static_argnums=static or None, static_argnames=names or None)

        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            answer = jitted(*args, **named)
            if _is_plain(first := jax.tree.leaves(answer)[0]):
                first.block_until_ready()
            return answer

        return call

    return decorate


def one_call(*static_names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`blocking_jit` for a call on plain arrays, where each separate operation would cost as much.

    Under a transformation, or on a list or a data frame, the function runs as it is written.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        jitted = blocking_jit(names=static_names)(function)

        @functools.wraps(function)
        def call(*args: P.args, **named: P.kwargs) -> T:
            plain = all(map(_is_plain, (*args, *named.values())))
            return (jitted if plain else function)(*args, **named)

        return call

    return decorate


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray or value is None or isinstance(value, int | float | np.number):
        return True
    return isinstance(value, Array) and not isinstance(value, jax.core.Tracer)
