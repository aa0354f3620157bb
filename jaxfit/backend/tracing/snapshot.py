"""Everything that a plain function can read, so that an unchanged one is not traced again.

Tracing costs several times as much as a small fit. It is skipped only on proof: the
function's bytecode reaches nothing but numbers, small arrays and containers, JAX's and NumPy's
mathematics and other functions of this kind, and none of them has changed.
"""

import builtins
import dis
import functools
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

# Stands for a value whose changes cannot be seen.
UNKNOWN = object()
# Marks a function that could treat arrays of different lengths differently.
SIZED = object()

_LARGEST_ARRAY_BYTES = 1 << 16
_DEEPEST_CALL, _MOST_ITEMS = 4, 32
_NUMBERS = int, float, complex, str, np.number
_PURE_MODULES = ("jax.numpy.", "jax.scipy.", "jax.lax.", "jax.nn.", "math.", "numpy.fft.")
_FILE_READERS = ("load", "fromfile")
# What JAX has too is mathematics: that leaves out random numbers, clocks and most files.
_PURE_NUMPY = [
    function
    for numpys, ours in ((np, jnp), (np.linalg, jnp.linalg))
    for name, function in vars(numpys).items()
    if callable(function) and name not in _FILE_READERS
    if name in vars(ours) or name in ("errstate", "asanyarray")
]
_PURE_BUILTINS = [abs, enumerate, float, int, max, min, pow, range, sum, zip]
_KNOWN: dict[int, tuple[Any, ...]] = {
    **{id(value): (value,) for value in (None, *_PURE_NUMPY, *_PURE_BUILTINS)},
    **{id(reader): (reader, SIZED) for reader in (len, np.shape, np.size, jnp.shape, jnp.size)},
}
_ARRAY_ATTRIBUTES = frozenset(
    """T add astype at clip copy cumsum dot dtype flatten imag max mean min ndim outer ravel real
    reshape set shape size std sum""".split()
)
_WRITES = ("IMPORT", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF")


def snapshot(value: Any, depth: int = 0) -> tuple[Any, ...]:
    """A flat key that changes whenever `value` could. It holds `UNKNOWN` if that is in doubt."""
    if known := _KNOWN.get(id(value)):
        return known
    if type(value) is FunctionType and depth < _DEEPEST_CALL:
        return _function_snapshot(value, depth + 1)
    if isinstance(value, _NUMBERS):
        return type(value), repr(value)
    if type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY_BYTES and value.dtype != object:
        return value.shape, value.dtype, value.tobytes(), value.size > 1 and SIZED
    if type(value) is tuple:
        return len(value), *[part for item in value for part in snapshot(item, depth)]
    if type(value) in (list, dict) and len(value) <= _MOST_ITEMS and depth < _DEEPEST_CALL:
        items = value.items() if type(value) is dict else value
        return type(value), *snapshot(tuple(items), depth + 1)
    return (value if isinstance(value, np.ufunc) else UNKNOWN,)  # scipy.special's are ufuncs


def _function_snapshot(function: FunctionType, depth: int) -> tuple[Hashable, ...]:
    code = function.__code__
    paths, pure, sized = _reads(code)
    key: list[Hashable] = [code, pure or UNKNOWN, sized and SIZED]
    if function.__defaults__ or function.__kwdefaults__:
        key += snapshot((function.__defaults__, *(function.__kwdefaults__ or {}).items()), depth)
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
        while attributes and attributes[0] in getattr(value, "__dict__", ()):  # as in `config.gain`
            owner, value = "", getattr(value, attributes.pop(0))
        if f"{owner}.".startswith(_PURE_MODULES) and callable(value) and name not in _FILE_READERS:
            key += _KNOWN.get(id(value), (value,))
        else:
            key += snapshot(value, depth) if _ARRAY_ATTRIBUTES.issuperset(attributes) else [UNKNOWN]
    return tuple(key)


@functools.lru_cache(maxsize=256)
def _reads(code: CodeType) -> tuple[frozenset[tuple[Any, ...]], bool, bool]:
    """Each dotted name that `code` loads, whether it does nothing else, and if it reads a size."""
    paths: list[list[Any]] = []
    pure, chained, sized = True, False, not {"shape", "size"}.isdisjoint(code.co_names)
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
            # A slice leaves no trace at a length where it is empty or whole.
            sized |= "SLICE" in operation or isinstance(name, slice)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_paths, inner_pure, inner_sized = _reads(constant)
            paths += map(list, inner_paths)
            pure, sized = pure and inner_pure, sized or inner_sized
    return frozenset(map(tuple, paths)), pure, sized
