"""Float64 inside a scope, so that jaxfit leaves JAX's 64-bit mode as the user set it.

A package ends its `__init__` with `scope(its public things, rule)`. The rule then holds for each
function among them, and for every public method and property of each class.
"""

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

import jax
import numpy as np
from jax._src import api, dtypes
from jax._src.interpreters.mlir import ModuleContext

from jaxfit.arrays import is_float64_on, is_strict, leniently
from jaxfit.backend.compile import is_eager
from jaxfit.backend.unpickling import opens_whole

Rule = Callable[[Callable[..., Any]], Callable[..., Any]]

_SPECIAL = {"_repr_html_", "__call__", "__getitem__", "__reduce__", "__repr__", "__str__"}
_WIDE = np.dtype(np.float64), np.dtype(np.complex128)
_BLURRED = (
    "this call works in float32, because it is traced or was given a JAX array, and that blurs "
    "the values of a float64 argument: pass only NumPy's arrays, shift or scale that one, "
    "or turn on jax_enable_x64"
)
_scoped: weakref.WeakSet[Any] = weakref.WeakSet()


def in_float64[F: Callable[..., Any]](function: F) -> F:
    """`function`, which always works in float64."""

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if is_strict():
            return leniently(call)(*args, **named)
        if is_float64_on():
            return function(*args, **named)
        _mend_conversion()
        _mend_callbacks()
        with jax.enable_x64(True):
            return function(*args, **named)

    _scoped.add(call)
    return call  # type: ignore[return-value]


def like_inputs[F: Callable[..., Any]](function: F) -> F:
    """`function`, which works in float64 and returns NumPy if it is given nothing of JAX's.

    With the mode on, or under a transformation, or given JAX's floats, it runs as it is written.
    """
    widened = in_float64(function)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if is_strict():
            return leniently(call)(*args, **named)
        if not is_float64_on():
            if is_eager() and not any(map(_is_narrow, _arrays_in([args, named]))):
                return _on_host(widened(*args, **named))
            if any(map(_would_blur, _arrays_in([args, named]))):
                warnings.warn(_BLURRED, RuntimeWarning, stacklevel=2)
        return function(*args, **named)

    _scoped.add(call)
    return call  # type: ignore[return-value]


def scope(namespace: dict[str, Any], rule: Rule, names: Iterable[str] | None = None) -> None:
    """Apply `rule` to a module's `names`: by default its `__all__`, or all that it defines."""
    own = (
        name
        for name, value in namespace.items()
        if name[0] != "_" and getattr(value, "__module__", None) == namespace["__name__"]
    )
    for name in list(names or namespace.get("__all__") or own):
        value = namespace[name]
        if isinstance(value, type):
            _scope_class(value, rule)
            if rule is like_inputs and (is_dataclass(value) or issubclass(value, tuple)):
                opens_whole(value)
        elif inspect.isfunction(value) and value not in _scoped:
            namespace[name] = rule(value)
            # Pickle looks for a function in the module that defined it.
            setattr(sys.modules[value.__module__], value.__name__, namespace[name])


def _scope_class(cls: type[Any], rule: Rule) -> None:
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "fget", getattr(member, "func", member))
        public = name[0] != "_" or name in _SPECIAL
        if not (public and inspect.isfunction(function)) or function in _scoped:
            continue
        if isinstance(member, property):
            setattr(cls, name, member.getter(rule(function)))
        elif isinstance(member, functools.cached_property):
            setattr(cls, name, member := functools.cached_property(rule(function)))
            member.__set_name__(cls, name)
        elif member is function:
            setattr(cls, name, rule(function))
    for subclass in cls.__subclasses__():
        _scope_class(subclass, rule)


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | jax.Array):
        yield value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        # JAX would sort a dict's keys, which may not be possible.
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) not in (int, float):
                yield from _arrays_in(part)
    else:
        leaves = jax.tree.leaves(value)
        if leaves and leaves[0] is value:  # no pytree, but it may hold arrays, as an ensemble does
            leaves = [*getattr(value, "__dict__", {}).values()] if is_dataclass(value) else []
        yield from (leaf for leaf in leaves if isinstance(leaf, np.ndarray | jax.Array))


def _is_narrow(array: Any) -> bool:
    """Whether it is JAX's and narrower than float64. Keys and counts have no say."""
    if isinstance(array, np.ndarray):
        return False
    return array.dtype not in _WIDE and dtypes.issubdtype(array.dtype, np.inexact)


def _would_blur(array: Any) -> bool:
    """Whether float32 would leave fewer than a thousand levels across it, or cannot hold it."""
    if type(array) is not np.ndarray or array.dtype != np.float64 or not array.size:
        return False
    low, high = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
    size = max(abs(low), abs(high))
    return 1e-14 * size < high - low < 1e-4 * size or 0 < size < 1e-37 or 1e38 < size < np.inf


def _on_host(result: Any) -> Any:
    """A result with NumPy's arrays, since JAX would round its own once the scope has ended."""
    if inspect.isfunction(result):
        return like_inputs(result)
    if isinstance(result, dict):  # JAX would sort its keys
        return type(result)({key: _on_host(value) for key, value in result.items()})

    def convert(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
        return np.array(leaf)[()] if is_array else leaf

    return jax.tree.map(convert, result)


@functools.cache
def _mend_conversion() -> None:
    """Make JAX convert a NumPy array anew if the form that it remembers is of the other mode.

    While a trace holds a captured array, JAX reuses that conversion in either mode. So the
    scope would get a rounded copy, or the user's float32 program a float64 one.
    """
    remembering = dtypes.canonicalize_value

    def convert(value: Any) -> Any:
        converted = remembering(value)
        if type(value) is np.ndarray and converted.dtype != dtypes.canonicalize_dtype(value.dtype):
            return remembering(value.view())
        return converted

    dtypes.canonicalize_value = api.canonicalize_value = convert  # type: ignore[attr-defined]


@functools.cache
def _mend_callbacks() -> None:
    """Make the callbacks of a program that is compiled in the scope run in it too.

    XLA calls them from its own threads, where JAX would round all that goes in and comes out.
    """
    add = ModuleContext.add_host_callback

    def add_in_scope(context: Any, callback: Any) -> None:
        is_wide = is_float64_on() and inspect.isfunction(callback)
        add(context, in_float64(callback) if is_wide else callback)

    ModuleContext.add_host_callback = add_in_scope  # type: ignore[assignment, method-assign]
