"""Results that were pickled with JAX's float64 arrays open whole, with the 64-bit mode off too.

JAX rounds an array as it unpickles it, before the result that holds it is built. So each array's
stored form is noted until the load ends, and a result takes its arrays from those notes. Any
other array stays as JAX made it.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax._src.array import _reconstruct_array

# By the id of an unpickled array, what rebuilds it as it was stored.
_notes: weakref.WeakValueDictionary[int, Callable[[], Any]] = weakref.WeakValueDictionary()


def opens_whole[T: type](cls: T) -> T:
    """Let a dataclass or a named tuple take NumPy's arrays in place of any that JAX rounded."""
    if issubclass(cls, tuple):
        new = cls.__new__

        @functools.wraps(new)
        def build(kind: Any, *fields: Any, **named: Any) -> Any:
            return new(kind, *_as_stored(fields), **named)

        cls.__new__ = staticmethod(build)  # type: ignore[assignment]
    elif not hasattr(cls, "__setstate__"):
        cls.__setstate__ = _set_state  # type: ignore[attr-defined]
    return cls


def _set_state(self: Any, state: dict[str, Any]) -> None:
    vars(self).update(zip(state, _as_stored(tuple(state.values())), strict=True))


def _as_stored(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    if not _notes:
        return fields
    leaves, structure = jax.tree.flatten(fields)
    stored = [_notes[id(leaf)]() if id(leaf) in _notes else leaf for leaf in leaves]
    if all(new is old or new.dtype == old.dtype for new, old in zip(stored, leaves, strict=True)):
        return fields
    return jax.tree.unflatten(structure, stored)


_plain = FunctionType(_reconstruct_array.__code__, _reconstruct_array.__globals__)


def _noting(make: Any, args: Any, state: Any, details: dict[str, Any]) -> jax.Array:
    def stored() -> np.ndarray:
        (values := make(*args)).__setstate__(state)
        return values[()]

    array = _plain(make, args, state, details)
    # The unpickler's memo holds `details`, so the note lasts exactly as long as the load.
    details["note"], _notes[id(array)] = (array, stored), stored
    return array


# The function changes in place, since the load that imports jaxfit may hold it already.
_reconstruct_array.__code__ = (lambda *parts, noting: noting(*parts)).__code__
_reconstruct_array.__kwdefaults__ = {"noting": _noting}
