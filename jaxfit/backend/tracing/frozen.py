"""A copy of a function and of all that it reads, which later changes do not reach."""

import abc
import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

JITTED = type(jax.jit(abs))
FRAMEWORKS = frozenset("diffrax equinox jax jaxfit numpy pandas scipy".split())

_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_MOST_BYTES, _MOST_OBJECTS, _DEEPEST = 1 << 26, 5000, 24
_IMMUTABLE = frozenset([type(None), bool, int, float, complex, str, bytes, np.float64, np.ufunc])
# The libraries' modules whose objects hold a user's settings or functions.
_WRAPPERS = (
    "argparse",
    "jax._src.custom_derivatives",
    "jaxfit.fitting.model",
    "jaxfit.fitting.forms",
)
_READS_ANY_GLOBAL = frozenset(["eval", "exec", "globals"])
_MODULE_NAMES = "__builtins__", "__file__", "__name__", "__package__", "__spec__"


def frozen(
    function: Callable[..., Any], stand_ins: Mapping[int, Any] | None = None
) -> Callable[..., Any]:
    """`function` as it is now, with its own copy of its globals, closure, defaults and `self`.

    Installed libraries are shared, as is whatever cannot be copied or exceeds 64 MB in all.
    The copy does not pickle, since no module holds it. `stand_ins` maps the `id` of an object
    to what the copy reads in its place, in any code but that of Python and the `FRAMEWORKS`.

    Examples:
        >>> gains = [2.0]
        >>> kept = frozen(functools.partial(np.dot, gains))
        >>> gains[0] = 5.0
        >>> float(kept([1.0]))
        2.0
    """
    return _Copier(stand_ins or {}).copy(function, 0)


def is_library_source(path: str) -> bool:
    """Whether a file is jaxfit's or an installed package's, and so not the user's."""
    return any(folder in path for folder in ("site-packages", "dist-packages", _OUR_FOLDER))


class _Copier:
    """A deep copy that enters functions, classes and modules, and runs none of their code."""

    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        self.copies = dict(stand_ins)  # by the original's id
        self.originals: list[Any] = []  # kept alive, so that no id is used twice
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.modules: dict[int, ModuleType] = {}
        self.bytes_left, self.enters_packages = _MOST_BYTES, bool(stand_ins)

    def _is_library(self, module_name: Any) -> bool:
        package = str(module_name).partition(".")[0]
        if package in sys.stdlib_module_names or package in FRAMEWORKS:
            return True
        path = str(getattr(sys.modules.get(package), "__file__", ""))
        return not self.enters_packages and package != "__main__" and is_library_source(path)

    def copy(self, value: Any, depth: int, names: frozenset[str] = frozenset()) -> Any:
        """`names` are those in the code that reads `value`, and so the attributes that it uses."""
        if type(value) in _IMMUTABLE:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if depth > _DEEPEST or len(self.originals) > _MOST_OBJECTS:
            return value
        self.originals.append(value)
        try:
            if type(value).__name__ == "lazy_import":  # Python 3.15 would read it only when used
                return self.copy(value.resolve(), depth, names)
            if isinstance(value, ModuleType):
                return self._module(value, depth + 1, names)
            if isinstance(value, type):
                # An instance of the original would not be one of the copy.
                return value if "isinstance" in names else self._class(value, depth + 1)
            copied = self._object(value, depth + 1)
        except Exception:  # an object may refuse in any way, and is then shared
            copied = value
        self.copies[id(value)] = copied
        return copied

    def _object(self, value: Any, depth: int) -> Any:
        kind, copy = type(value), functools.partial(self.copy, depth=depth)
        if kind is FunctionType:
            return self._function(value, depth)
        if kind is MethodType:
            return MethodType(copy(value.__func__), copy(value.__self__))
        if kind is functools.partial:
            partial = kind(copy(value.func), *copy(value.args), **copy(value.keywords))
            vars(partial).update(vars(value))
            return partial
        if kind is JITTED:  # it would read its globals anew for each new shape
            return (
                value if self._is_library(value.__module__) else _unjitted(copy(value.__wrapped__))
            )
        if kind in (staticmethod, classmethod):
            return kind(copy(value.__func__))
        if kind is property:
            return property(copy(value.fget), copy(value.fset))
        if isinstance(value, tuple):
            return tuple.__new__(kind, map(copy, value)) if self._affords(8 * len(value)) else value
        if isinstance(value, list | dict | set):
            return self._container(value, depth)
        package = kind.__module__.partition(".")[0]
        if isinstance(value, np.ndarray) or package in ("pandas", "xarray"):
            return value.copy() if self._affords(8 * value.size) else value
        return self._instance(value, depth)

    def _affords(self, size: int) -> bool:
        if affordable := size <= self.bytes_left:
            self.bytes_left -= size
        return affordable

    def _container(self, value: Any, depth: int) -> Any:
        if not self._affords(256 * len(value)):  # an item costs as much time as this many bytes
            return value
        copied = value.copy()
        if type(copied) is not type(value):
            return value
        self.copies[id(value)] = copied
        copy = functools.partial(self.copy, depth=depth)
        if isinstance(value, list):
            copied[:] = map(copy, value)
            return copied
        # A key may be hashed by its identity, and will be looked up by its copy.
        copied.clear()
        if isinstance(value, set):
            copied.update(map(copy, value))
        else:
            for key, item in value.items():
                copied[copy(key)] = copy(item)
        return copied

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        code, source = function.__code__, function.__globals__
        names, shared = _names(code), self._is_library(source.get("__name__"))
        if shared and not function.__closure__:  # a library's closure may wrap a user's function
            return function
        # Functions of one module share one copy of it, as they shared the module.
        scope = source if shared else self.namespaces.setdefault(id(source), {})
        if not shared:
            kept = source if names & _READS_ANY_GLOBAL else _MODULE_NAMES
            scope.update({n: source[n] for n in kept if n in source and n not in scope})
        originals = function.__closure__ or ()
        unfilled = [cell for cell in originals if id(cell) not in self.copies]
        cells = tuple(self.copies.setdefault(id(cell), CellType()) for cell in originals)
        copied = FunctionType(code, scope, function.__name__, None, cells)
        self.copies[id(function)] = copied
        for name, cell in zip(code.co_freevars, originals, strict=True):
            if any(cell is other for other in unfilled):
                with contextlib.suppress(ValueError):  # the variable is unset
                    value = cell.cell_contents
                    if name != "__class__":  # `super()` must find the original among the bases
                        value = self.copy(value, depth, names)
                    self.copies[id(cell)].cell_contents = value
        for name in () if shared else names & source.keys():
            scope[name] = self.copy(source[name], depth, names)
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(copied, name, self.copy(getattr(function, name), depth))
        for name in "__doc__", "__module__", "__qualname__":
            setattr(copied, name, getattr(function, name))
        return copied

    def _module(self, module: ModuleType, depth: int, names: frozenset[str]) -> ModuleType:
        """The attributes that are named are copied, and any other is the module's own."""
        if self._is_library(module.__name__):
            return module
        is_new = id(module) not in self.modules
        copied = self.modules.setdefault(id(module), ModuleType(module.__name__))
        if is_new:
            vars(copied)["__getattr__"] = functools.partial(getattr, module)
        for name in (names & vars(module).keys()) - vars(copied).keys():
            vars(copied)[name] = vars(module)[name]  # a module may be its own attribute
            vars(copied)[name] = self.copy(vars(module)[name], depth, names)
        return copied

    def _class(self, kind: type, depth: int) -> type:
        """A subclass that overrides each of the user's attributes with a copy."""
        own = [base for base in kind.__mro__ if not self._is_library(base.__module__)]
        hooked = any("__init_subclass__" in vars(base) for base in own)
        special = type(kind) not in (type, abc.ABCMeta) or issubclass(kind, BaseException | tuple)
        if not own or hooked or special or jax.tree_util.is_tree_node(kind):
            return kind
        body = {"__slots__": (), "__module__": kind.__module__}
        copied = self.copies[id(kind)] = type(kind)(kind.__name__, (kind,), body)
        for name in {name for base in own for name in vars(base)}:
            value = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
            if not name.startswith(("__", "_abc_")) or type(value) is FunctionType:
                setattr(copied, name, self.copy(value, depth))
        return copied

    def _instance(self, value: Any, depth: int) -> Any:
        kind = type(value)
        # With `__del__`, a copy would release what the original still holds.
        if hasattr(kind, "__del__") or isinstance(value, enum.Enum):
            return value
        if kind is SimpleNamespace:
            copied = SimpleNamespace()
        elif kind is np.vectorize or kind.__module__.startswith(_WRAPPERS):
            copied = object.__new__(kind)
        elif self._is_library(kind.__module__):
            return value
        else:
            copied = object.__new__(self.copy(kind, depth))
        self.copies[id(value)] = copied
        for name, item in getattr(value, "__dict__", {}).items():
            vars(copied)[name] = self.copy(item, depth)
        for slot in (item for base in kind.__mro__ for item in vars(base).values()):
            if type(slot) is MemberDescriptorType and kind is not SimpleNamespace:
                with contextlib.suppress(AttributeError):  # the slot is unset
                    slot.__set__(copied, self.copy(slot.__get__(value), depth))
        return copied


def _unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose NumPy arguments become JAX's arrays, as they do under `jit`."""

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        args, named = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if type(leaf) is np.ndarray else leaf, (args, named)
        )
        return function(*args, **named)

    return call


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that `code` or a function inside it mentions."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*inner)
