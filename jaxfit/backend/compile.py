"""The one way to run a JAX function: interpreted at first, and compiled once it is hot.

XLA's CPU back end is set up for many small kernels. These settings change speed only, and
`docs/architecture.md` says what each one buys.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src import core
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import is_float64_on
from jaxfit.backend.devices import on_cpu
from jaxfit.backend.interpreter.translate import SUBROUTINE
from jaxfit.backend.tiering import Tiered, cool

# A later JAX may have dropped an option or changed an operation, so it gets a plain `jit`.
_FIRST_UNTESTED = (0, 13)
_MOST_PROGRAMS = 512  # thousands would exhaust the process's memory mappings

T = TypeVar("T")
P = ParamSpec("P")
Work = Literal["tiny", "plain", "brief", "bulk"]


def compiled(function: Callable[..., Any], work: Work = "plain") -> Callable[..., Any]:
    """Run `function`, which must be called in float64 and not from inside another `jit`.

    Its results are NumPy's arrays while it is interpreted, and JAX's once it is compiled.

    Tiny work takes microseconds, so it becomes one quickly compiled kernel, free of XLA's
    thread hand-offs. It returns one array, and uses no LAPACK, sort, scatter or callback.
    Bulk work repays a slower compilation, and the drivers spread it over the cores. Brief work
    has the same form, but is too short to repay that.
    """

    @functools.wraps(function)
    def in_scope(*args: Any) -> Any:
        # This runs only in a trace, so it costs a warm call nothing.
        assert is_float64_on(), "an entry point lacks its float64 scope: see backend/precision.py"
        return function(*args)

    return _tiered(_tuned(in_scope, work), in_scope, on_host=True)


def is_eager() -> bool:
    """Whether this call is outside every transformation, so that its results will be concrete."""
    return core.trace_state_clean()


def is_hot(program: Callable[..., Any]) -> bool:
    """Whether a function from `compiled` or `jit` is past being interpreted."""
    return not isinstance(program, Tiered) or program.is_hot()


def interpreted(program: Callable[..., Any]) -> Callable[..., Any]:
    """A function from `compiled`, in a form whose callbacks all run on the caller's thread."""
    return program.interpret if isinstance(program, Tiered) else program


def _is_tested() -> bool:
    return jax.__version_info__ < _FIRST_UNTESTED


def _tiered(jitted: Any, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return Tiered(jitted, function, **options) if _is_tested() else jitted


def _tuned(function: Callable[..., Any], work: Work) -> Any:
    if not on_cpu() or not _is_tested():
        return jax.jit(function)
    skipped = ["tree_reduction_rewriter"]  # splits each sum in three and stores every product
    options: dict[str, Any] = {}
    if work != "plain":  # neither kind can use the threads and library calls of these two
        skipped.append("cpu-parallel-task-assigner")
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    if work == "tiny":
        skipped += ["simplify-while-loops", "while-loop-constant-sinking"]
        skipped.append("while-loop-invariant-code-motion")
        options["xla_cpu_multi_thread_eigen"] = False  # or its matrix products are not vectorised
        function = _one_kernel(function)
    if work in ("tiny", "brief"):
        options["xla_backend_optimization_level"] = 1
    options["xla_disable_hlo_passes"] = ",".join(skipped)
    return jax.jit(function, compiler_options=options)


def subroutine[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A part of many programs, which is traced and translated once for each set of shapes.

    Each function of `jax.numpy` is a `jit` of its own, which takes a millisecond to set up for new
    shapes. Here those are switched off. That also unrolls any loop but one of `arrays.repeat`.
    """

    def shared(*args: P.args, **named: P.kwargs) -> T:
        with jax.disable_jit():
            return function(*args, **named)

    shared.__name__ = SUBROUTINE
    return jax.jit(shared)


def traced_once[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A part that one program uses several times, on the same shapes."""
    return jax.jit(function, inline=True)


def fused(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one kernel, for a loop whose steps cost less than launching them."""
    if not on_cpu() or not _is_tested():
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
        from jax.experimental.xla_metadata import set_xla_metadata  # a later JAX may lack it

        answer = jax.jit(function)(*args)
        return set_xla_metadata(answer, xla_cpu_small_call="true", inlineable="false")

    return tagged


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _built(build: Callable[..., Any], *args: Any, **named: Any) -> Any:
    return build(*args, **named)


def cached[T](build: Callable[..., T]) -> Callable[..., T]:
    """Keep what `build` makes for each of its hashable arguments, in the one bounded cache."""
    return functools.wraps(build)(functools.partial(_built, build))


def forget() -> None:
    """Drop all traces and compiled code, as if the process were new."""
    _built.cache_clear()
    jax.clear_caches()
    cool()


def jit(
    *static: int, donate: int | None = None, names: tuple[str, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit`, for a function whose arguments are the library's own arrays.

    `static` and `names` are the positions and the names of its static arguments.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        jitted = jax.jit(
            function,
            static_argnums=static or None,
            static_argnames=names or None,
            donate_argnums=donate,
        )
        return _tiered(jitted, function, static=static, names=names)

    return decorate


def blocking_jit(
    *static: int, names: tuple[str, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jit`, whose call waits for its answer. JAX reads a NumPy argument in the background,
    so a caller who refilled that array would otherwise change an answer already returned.
    """

    def decorate(function: Any) -> Any:
        jitted = jit(*static, names=names)(function)

        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            answer = jitted(*args, **named)
            if hasattr(type(first := jax.tree.leaves(answer)[0]), "block_until_ready"):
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
