"""Everything that a plain function can read, so that an unchanged one is not traced again.

Tracing costs several times as much as a small fit. It is skipped only on proof: the
function's bytecode reaches nothing but numbers, small arrays and containers, JAX's and NumPy's
mathematics and other functions of this kind, and none of them has changed.
"""

import builtins
import dis
import functools
import sys
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# Stands for a value whose changes cannot be seen.
UNKNOWN = object()
# Marks a function that could treat arrays of different lengths differently.
SIZED = object()
# Marks a function whose trace could differ from a plain call. It comes with every UNKNOWN.
NEEDS_CHECK = object()

_DOUBT = UNKNOWN, NEEDS_CHECK
_LARGEST_ARRAY_BYTES = 1 << 16
_DEEPEST_CALL, _MOST_ITEMS = 4, 32
# A subclass of one of these could redefine its arithmetic.
_PYTHON_SCALARS = frozenset([bool, int, float, complex, str])
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")
_PURE_MODULES = ("jax.numpy.", "jax.scipy.", "jax.lax.", "jax.nn.", "math.", "numpy.fft.")
_IMPURE = "empty empty_like fromfile get_printoptions load ndarray".split()
# What JAX has too is mathematics: that leaves out random numbers, clocks and most files.
_PURE_NUMPY = [
    function
    for numpys, ours in ((np, jnp), (np.linalg, jnp.linalg))
    for name, function in vars(numpys).items()
    if callable(function) and name not in _IMPURE
    if name in vars(ours) or name in ("errstate", "asanyarray")
]
_PURE_BUILTINS = [abs, enumerate, float, int, max, min, pow, range, sum, zip]
_KNOWN: dict[int, tuple[Any, ...]] = {
    # Beyond the ufuncs, a function of NumPy may differ from JAX's in some corner.
    **{id(f): (f,) if isinstance(f, np.ufunc) else (f, NEEDS_CHECK) for f in _PURE_NUMPY},
    **{id(value): (value,) for value in (None, np.where, *_PURE_BUILTINS)},
    **{id(reader): (reader, SIZED) for reader in (len, np.shape, np.size, jnp.shape, jnp.size)},
}
_ARRAY_ATTRIBUTES = frozenset(
    """T add astype at clip copy cumsum dot dtype flatten imag max mean min ndim outer ravel real
    reshape set shape size std sum""".split()
)
# The prefixes of the operations that a formula needs. They treat tracers and plain numbers alike.
_FORMULA_OPERATIONS = tuple(
    """BINARY_OP BUILD_LIST BUILD_TUPLE CALL COMPARE_OP COPY EXTENDED_ARG LIST_ LOAD_ATTR
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_GLOBAL LOAD_SMALL_INT MAKE_ NOP
    PUSH_NULL RESUME RETURN_ SET_FUNCTION STORE_FAST SWAP UNARY_ UNPACK_""".split()
)
# Those of the others that stay among a function's own values. What is in neither list is in doubt,
# so that the new operations of a later Python cost speed and never safety.
_LOCAL_OPERATIONS = tuple(
    """BINARY_SLICE BUILD_ CHECK_EXC CONTAINS_OP CONVERT_VALUE DELETE_FAST DICT_ END_FOR FORMAT_
    FOR_ITER GET_ITER IS_OP JUMP_ LOAD_SPECIAL MAP_ADD NOT_TAKEN POP_ PUSH_EXC_INFO RAISE_VARARGS
    RERAISE SET_ADD SET_UPDATE TO_BOOL WITH_EXCEPT_START YIELD_VALUE""".split()
)


def snapshot(value: Any, depth: int = 0) -> tuple[Any, ...]:
    """A flat key that changes whenever `value` could. It holds `UNKNOWN` if that is in doubt."""
    if known := _KNOWN.get(id(value)):
        return known
    kind = type(value)
    if kind is FunctionType and depth < _DEEPEST_CALL:
        return _function_snapshot(value, depth + 1)
    if kind in _PYTHON_SCALARS:
        return kind, repr(value)
    if kind in _NUMPY_SCALARS:
        return kind, value.tobytes()
    if kind is np.ndarray and value.nbytes <= _LARGEST_ARRAY_BYTES and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes(), value.size > 1 and SIZED
    if kind is tuple:
        return len(value), *[part for item in value for part in snapshot(item, depth)]
    if kind in (list, dict) and len(value) <= _MOST_ITEMS and depth < _DEEPEST_CALL:
        items = value.items() if kind is dict else value
        return kind, *snapshot(tuple(items), depth + 1)
    special = sys.modules.get("scipy.special")
    if kind is np.ufunc and value is getattr(special, value.__name__, None):
        return (value,)
    return _DOUBT


def _function_snapshot(function: FunctionType, depth: int) -> tuple[Hashable, ...]:
    code = function.__code__
    paths, marks = _reads(code)
    key: list[Hashable] = [code, *marks]
    if function.__defaults__ or function.__kwdefaults__:
        key += snapshot((function.__defaults__, *(function.__kwdefaults__ or {}).items()), depth)
    if not _ARRAY_ATTRIBUTES.isdisjoint(function.__dict__):  # `f.mean` passes for an array's
        key += _DOUBT
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for is_global, name, *attributes in paths:
        if is_global:
            value = function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))
        else:
            try:
                value = cells[name].cell_contents
            except KeyError, ValueError:  # a local that an inner function shares, or unset
                key += [name] if _ARRAY_ATTRIBUTES.issuperset(attributes) else _DOUBT
                continue
        owner = ""
        while attributes and isinstance(value, ModuleType):
            owner, name = value.__name__, attributes.pop(0)
            value = getattr(value, name, UNKNOWN)
        while attributes and attributes[0] in getattr(value, "__dict__", ()):  # as in `config.gain`
            owner, value = "", getattr(value, attributes.pop(0))
        if f"{owner}.".startswith(_PURE_MODULES) and callable(value) and name not in _IMPURE:
            key += _KNOWN.get(id(value), (value,))
        else:
            key += snapshot(value, depth) if _ARRAY_ATTRIBUTES.issuperset(attributes) else _DOUBT
    return tuple(key)


class _Reads(NamedTuple):
    paths: frozenset[tuple[Any, ...]]  # whether a name is global, the name, and its attributes
    marks: frozenset[object]  # of UNKNOWN, SIZED and NEEDS_CHECK


@functools.lru_cache(maxsize=256)
def _reads(code: CodeType) -> _Reads:
    """Each dotted name that `code` loads, and the marks that its operations earn."""
    paths: list[list[Any]] = []
    marks: set[object] = set() if {"shape", "size"}.isdisjoint(code.co_names) else {SIZED}
    chained = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "STORE_DEREF" and name in code.co_cellvars:
            operation = "STORE_FAST"  # the variable is its own, though an inner function reads it
        is_attribute = operation == "LOAD_ATTR"
        if is_attribute and chained and not instruction.is_jump_target:
            paths[-1].append(name)
            continue
        if chained := operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([operation == "LOAD_GLOBAL", name])
        is_known = operation.startswith(_FORMULA_OPERATIONS + _LOCAL_OPERATIONS)
        if not is_known or (is_attribute and name not in _ARRAY_ATTRIBUTES):
            marks.update(_DOUBT)
        # A slice leaves no trace at a length where it is empty or whole.
        if "SLICE" in operation or isinstance(name, slice):
            marks.add(SIZED)
        in_place_or_index = operation == "BINARY_OP" and instruction.argrepr.endswith(("=", "]"))
        if in_place_or_index or not operation.startswith(_FORMULA_OPERATIONS):
            marks.add(NEEDS_CHECK)
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":  # never run
            inner = _reads(constant)
            paths += map(list, inner.paths)
            marks |= inner.marks
        elif isinstance(constant, tuple) and "out" in constant:  # the keywords of a call
            marks.add(NEEDS_CHECK)
    return _Reads(frozenset(map(tuple, paths)), frozenset(marks))
