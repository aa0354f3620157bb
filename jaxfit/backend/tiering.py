"""When a program stops being interpreted, and is compiled.

Each program has a budget: about what compiling it would cost. It is interpreted until the work
done and the work in sight exceed that, and a call that would overrun is given up and run again
as compiled code. So at worst the wait doubles. Only counts decide, never the clock, so a script
gives the same answers on every run.
"""

import contextlib
import gc
import inspect
import math
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax._src import core

from jaxfit.backend import forks, turns
from jaxfit.backend.devices import host_will_do, put
from jaxfit.backend.interpreter.control import Exhausted, Meter
from jaxfit.backend.interpreter.rules import Unsupported, dtype_of, require
from jaxfit.backend.interpreter.translate import Block, to_host
from jaxfit.backend.tracing.jaxprs import equations
from jaxfit.backend.tracing.primitives import CALLBACKS

Mode = Literal["auto", "interpret", "compile"]

# In the interpreter's units of cost, which are typical nanoseconds.
_BUDGET, _BUDGET_PER_EQUATION, _EACH_CALL = 15e6, 1e6, 50e3
_SHARE_IF_STORED = 0.25  # what is left to do when an earlier run has stored the code on disk


class _Era:
    """A stretch of time with one mode. Nothing that was spent or hot before it counts."""

    def __init__(self, mode: str) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"the mode must be one of {get_args(Mode)}, not {mode!r}")
        self.mode, self.interpreted = mode, 0


_era = _Era(os.environ.get("JAXFIT_MODE", "auto"))


def cool() -> None:
    """Count every program as new."""
    global _era
    _era = _Era(_era.mode)


forks.in_child(cool)


@contextlib.contextmanager
def mode(name: Mode) -> Iterator[None]:
    """Interpret whatever can be, compile everything, or choose by counts, in all threads.

    This is for tests and benchmarks. `JAXFIT_MODE` sets the mode of a new process.
    """
    global _era
    previous, _era = _era.mode, _Era(name)
    try:
        yield
    finally:
        _era = _Era(previous)


def interpreted_calls() -> int:
    """How many calls have been interpreted since the mode was set."""
    return _era.interpreted


def forced() -> bool | None:
    """Whether work must be interpreted or must not be, or None if the counts decide."""
    if forks.lost_threads():
        return True
    if _era.mode == "compile" or not host_will_do():
        return False
    return _era.mode == "interpret" or None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes objects that live on, and a pass over all of JAX's takes longer than a fit."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def plain_jaxpr(traced: Any) -> Any:
    """The jaxpr of `jit(...).trace(...)`, with JAX's high-level operations written out."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


class _Account:
    """A traced program, and what interpreting it has cost."""

    def __init__(self, jaxpr: Any) -> None:
        names = [equation.primitive.name for equation in equations(jaxpr.eqns)]
        self.block, self.calls_back = Block(jaxpr), not CALLBACKS.isdisjoint(names)
        self.budget = _BUDGET + _BUDGET_PER_EQUATION * len(names)
        if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            self.budget *= _SHARE_IF_STORED
        self.era, self.spent = _era, 0.0

    def limit(self) -> float:
        """What the next call may cost."""
        if self.era is not _era:
            self.era, self.spent = _era, 0.0
        if forced():
            return math.inf
        left = self.budget - self.spent
        # A call that is given up is repeated, and a user's function may be slow.
        return math.inf if self.calls_back and left > 0 else left / turns.calls_in_sight()


_accounts: weakref.WeakKeyDictionary[Any, _Account] = weakref.WeakKeyDictionary()


class Tiered:
    """`jax.jit(function)`, except that an eager call is interpreted until it is hot.

    Hot code is called with no look at its arguments, so that it costs nothing more than `jit`.
    So once one shape is hot, all shapes with the same `static` arguments are compiled.

    Args:
        jitted: The compiled form.
        function: What to trace for the interpreter.
        static, names: The positions and the names of the static arguments.
        on_host: Interpreted results stay NumPy's arrays.
    """

    def __init__(
        self,
        jitted: Any,
        function: Callable[..., Any],
        static: tuple[int, ...] = (),
        names: tuple[str, ...] = (),
        on_host: bool = False,
    ) -> None:
        self.jitted, self._function, self._on_host = jitted, function, on_host
        self._static, self._names = static, names
        self._hot: dict[Any, _Era] = {}
        self._plain: Any = None

    def __call__(self, *args: Any, **named: Any) -> Any:
        key = self._static and tuple([args[i] for i in self._static if i < len(args)])
        if self._hot.get(key) is _era or not core.trace_state_clean():
            return self._compiled(args, named)
        if forced() is not False:
            turns.wait(lambda: self._hot.get(key) is _era)
        if forced() is not False and self._hot.get(key) is not _era:
            try:
                return self._interpreted(args, named)
            except (Exhausted, Unsupported) as reason:
                forks.refuse(f"the interpreter lacks {reason}, so this must be compiled")
        if host_will_do():
            self._hot[key] = _era
            turns.wake()
        return self._compiled(args, named)

    def interpret(self, *args: Any) -> Any:
        """A call that is interpreted however hot the program is, unless it cannot be."""
        try:
            return self._interpreted(args, {}, limited=False)
        except Unsupported:
            return self(*args)

    def is_hot(self) -> bool:
        """Whether a call with no static arguments would now run compiled code."""
        return forced() is False or self._hot.get(()) is _era

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("jitted"), name)  # `lower`, `trace` and `eval_shape`

    def _compiled(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        try:
            return self.jitted(*args, **named)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            # XLA turns Ctrl-C in a callback into an error, which a user's loop of fits may catch.
            if "\nKeyboardInterrupt:" in str(error):
                raise KeyboardInterrupt from None
            raise

    def _interpreted(
        self, args: tuple[Any, ...], named: dict[str, Any], limited: bool = True
    ) -> Any:
        with collector_paused():
            traced, leaves = self._traced(args, named)
        jaxpr = plain_jaxpr(traced)
        require(not jaxpr.effects, "side effects")  # which a repeated call would repeat
        require(len(leaves) == len(jaxpr.invars), "captured tracers")
        devices = {d for leaf in leaves if getattr(leaf, "committed", 0) for d in leaf.devices()}
        require(len(devices) <= 1, "arrays on several devices")
        require(all(dtype_of(v) == v.aval.dtype for v in jaxpr.outvars), "keys as results")
        if (account := _accounts.get(jaxpr)) is None:
            account = _accounts[jaxpr] = _Account(jaxpr)
        meter = Meter(account.limit() if limited else math.inf)
        meter.foresee(account.block.cost)  # before a large argument is converted
        with np.errstate(all="ignore"):
            results = account.block.run(meter, *map(to_host, leaves, jaxpr.invars, strict=False))
        account.spent += meter.spent + _EACH_CALL
        _era.interpreted += 1
        results = [np.array(result, order="C") for result in results]
        if not self._on_host:
            pairs = zip(results, jaxpr.out_avals, strict=True)
            results = [a.item() if aval.weak_type and not a.ndim else a for a, aval in pairs]
            results = put(results, *devices)
        return traced.out_tree.unflatten(results)

    def _traced(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The trace, which JAX keeps and reuses to compile, and the arrays that it takes."""
        if self._plain is None:
            static, names = self._static, self._names
            if static or names:
                every = list(inspect.signature(self._function).parameters)
                static += tuple(every.index(name) for name in names if name in every)
                names += tuple(every[i] for i in self._static if i < len(every))
            plain = jax.jit(
                self._function,
                static_argnums=self._static or None,
                static_argnames=self._names or None,
            )
            self._plain = plain, static, names
        plain, static, names = self._plain
        dynamic = [arg for i, arg in enumerate(args) if i not in static]
        leaves = jax.tree.leaves((dynamic, {k: v for k, v in named.items() if k not in names}))
        return plain.trace(*args, **named), leaves
