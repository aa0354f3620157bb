"""Everything that a plain function can read, so that an unchanged one is not traced again.

Tracing costs several times as much as a small fit. It is skipped only on proof: the
function's bytecode reaches nothing but numbers, small arrays, JAX's and NumPy's mathematics
and other functions of this kind, and none of them has changed.
"""

import builtins
import dis
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

# Stands for a value whose changes cannot be seen.
UNKNOWN = object()

_LARGEST_ARRAY_BYTES = 1 << 16
_DEEPEST_CALL = 4
_PURE_MODULES = ("jax.numpy.", "jax.scipy.", "jax.lax.", "jax.nn.", "math.", "numpy.fft.")
_FILE_READERS = ("load", "fromfile")
# What JAX has too is mathematics: that leaves out random numbers, clocks and most files.
_PURE_NUMPY = {
    id(function): function
    for numpys, ours in ((np, jnp), (np.linalg, jnp.linalg))
    for name, function in vars(numpys).items()
    if callable(function) and name not in _FILE_READERS
    if name in vars(ours) or name in ("errstate", "asanyarray")
}
_PURE_BUILTINS = (abs, enumerate, float, int, len, max, min, pow, range, sum, zip)
_ARRAY_ATTRIBUTES = frozenset(
    """T add astype at clip copy cumsum dot dtype flatten imag max mean min ndim outer ravel real
    reshape set shape size std sum""".split()
)
_WRITES = ("IMPORT", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF")


def snapshot(value: Any, depth: int = 0) -> tuple[Any, ...]:
    """A flat key that changes whenever `value` could. It holds `UNKNOWN` if that is in doubt."""
    if value is None or isinstance(value, int | float | complex | str | np.number):
        return type(value), repr(value)
    if type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY_BYTES and value.dtype != object:
        return value.shape, value.dtype, value.tobytes()
    if type(value) is tuple:
        return len(value), *(part for item in value for part in snapshot(item, depth))
    if isinstance(value, np.ufunc) or id(value) in _PURE_NUMPY:  # scipy.special's are ufuncs
        return (value,)
    if any(value is pure for pure in _PURE_BUILTINS):
        return (value,)
    if type(value) is FunctionType and depth < _DEEPEST_CALL:
        return _function_snapshot(value, depth + 1)
    return (UNKNOWN,)


def _function_snapshot(function: FunctionType, depth: int) -> tuple[Hashable, ...]:
    code = function.__code__
    paths, pure = _reads(code)
    keywords = tuple((function.__kwdefaults__ or {}).items())
    key: list[Hashable] = [code, pure or UNKNOWN]
    key += snapshot((function.__defaults__, keywords), depth)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for is_global, name, *attributes in paths:
        if is_global:
            value = function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))
        elif name in cells:
            value = cells[name].cell_contents
        else:
            value = None  # a local that an inner function shares
        owner = ""
        while attributes and isinstance(value, ModuleType):
            owner, name = value.__name__, attributes.pop(0)
            value = getattr(value, name, UNKNOWN)
        if f"{owner}.".startswith(_PURE_MODULES) and callable(value) and name not in _FILE_READERS:
            key.append(value)
        else:
            key += snapshot(value, depth) if _ARRAY_ATTRIBUTES.issuperset(attributes) else [UNKNOWN]
    return tuple(key)


@functools.lru_cache(maxsize=256)
def _reads(code: CodeType) -> tuple[frozenset[tuple[Any, ...]], bool]:
    """Each dotted name that `code` loads from outside, and whether it does nothing else."""
    paths: list[list[Any]] = []
    pure, chained = True, False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([operation == "LOAD_GLOBAL", name])
            chained = True
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if chained and not instruction.is_jump_target:
                paths[-1].append(name)
            else:
                chained = False
                pure &= name in _ARRAY_ATTRIBUTES
        else:
            chained = False
            pure &= not operation.startswith(_WRITES)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_paths, inner_pure = _reads(constant)
            paths += map(list, inner_paths)
            pure &= inner_pure
    return frozenset(map(tuple, paths)), pure


class Recent(Generic[T]):
    """A thread-safe cache of the most recently used values."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        value = make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value
