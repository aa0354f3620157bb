"""Models written with NumPy: a proxy that hands NumPy's calls to their namesakes in JAX.

A tracer refuses `np.exp`. The proxy takes part in NumPy's `__array_ufunc__` and
`__array_function__` protocols instead, so the trace is the one that `jnp.exp` would give.
"""

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxfit.backend.tracing import faddeeva

ASSIGNMENT = (
    "An array cannot be changed in place: build a new one, as in y = np.where(x < a, new, y), "
    "y = y + term or np.concatenate([first, rest])"
)
CONVERSION = (
    "This call needs plain numbers, as do np.vectorize, scipy.stats and scipy.integrate: x is "
    "an array already, so write the formula out, or use jax.numpy and jax.scipy throughout"
)

_NAMESPACES = {"numpy": jnp, "numpy.linalg": jnp.linalg, "numpy.fft": jnp.fft}
_TAKE_LISTS = "block column_stack concatenate dstack hstack piecewise select stack vstack".split()
# Those checked against SciPy. JAX's beta, hyp1f1 and hyp2f1 lose digits over part of the range.
_SPECIAL = """betainc boxcox boxcox1p dawsn entr erf erfc erfcx erfinv exp1 expi expit
    fresnel gamma gammainc gammaincc gammaln gammasgn i0 i0e i1 i1e kl_div log_ndtr loggamma logit
    ndtr ndtri owens_t poch psi rel_entr sici spence xlog1py xlogy""".split()


class Untraceable(TypeError):
    """JAX cannot trace a function. The message says where, or what to write instead."""


def with_proxies(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of JAX's arrays, where its body is written with NumPy."""
    return lambda *arrays: _unwrapped(function(*_wrapped(arrays)))


_overwritten: ContextVar[list[tuple[np.ndarray, np.ndarray]]] = ContextVar("overwritten")


@contextlib.contextmanager
def overwriting() -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Lists the plain arrays that proxies fill with NaN meanwhile, and then restores them."""
    arrays: list[tuple[np.ndarray, np.ndarray]] = []
    token = _overwritten.set(arrays)
    try:
        yield arrays
    finally:
        _overwritten.reset(token)
        for array, contents in reversed(arrays):
            array[...] = contents


def _convert(real: Any, value: Any, dtype: Any = None, **options: Any) -> Any:
    if not _has_proxy(value):
        return real(value, dtype, **options)
    array = jnp.asarray(_unwrapped(value))
    array = array.reshape((1,) * (options.get("ndmin", 0) - array.ndim) + array.shape)
    if dtype is not None and not array.dtype.kind == np.dtype(dtype).kind == "f":
        return Proxy(array.astype(dtype))  # a float keeps the precision of the fit
    shared = isinstance(value, Proxy) and not options.get("copy", real is np.array)
    return value if shared and array.ndim == value.ndim else Proxy(array)


def _on_lists(real: Any, *args: Any, **options: Any) -> Any:
    return real(*[_convert(np.asarray, a) if _has_proxy(a) else a for a in args], **options)


def _has_proxy(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_proxy, value))
    return isinstance(value, Proxy)


_REDUCERS = np.dot, np.max, np.mean, np.min, np.prod, np.sum
_NUMPY = ModuleType("numpy")
# NumPy never dispatches `asarray`, `array` or a call on a list. A frozen copy of the user's
# function reads these in their place.
STAND_INS: dict[int, Any] = {
    id(np): _NUMPY,
    **{id(f): functools.partial(_convert, f) for f in (np.array, np.asanyarray, np.asarray)},
    **{id(f): functools.partial(_on_lists, f) for f in _REDUCERS},
}
vars(_NUMPY)["__getattr__"] = lambda name: STAND_INS.get(id(real := getattr(np, name)), real)


class Proxy(NDArrayOperatorsMixin):
    """A traced array that NumPy dispatches on."""

    __pandas_priority__ = 5000  # a captured Series leaves its arithmetic to us

    def __init__(self, value: Any) -> None:
        self._value = value
        self._views = weakref.WeakValueDictionary({id(self): self})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", [None])
        chosen = None if target is None else options.pop("where", None)
        function = _ufunc(ufunc) if method == "__call__" else getattr(_ufunc(ufunc), method, None)
        if function is None or options.keys() - {"axis", "keepdims"} or method == "at":
            raise _missing(f"{ufunc.__name__} in this form")
        answer = _call(function, *map(_as_array, inputs), **options)
        if chosen is not None:
            answer = _call(jnp.where, chosen, answer, target)
        if target is None or not np.ndim(target):  # `a += 1` only rebinds a scalar
            return answer
        if isinstance(target, Proxy) and len(target._views) == 1:
            target._value = jnp.broadcast_to(answer._value, target.shape)
            return target
        if isinstance(target, Proxy) or target.dtype.kind != "f" or not target.flags.writeable:
            raise Untraceable(ASSIGNMENT)
        # `y += term` rebinds y. Any other name for the old array must not pass for the sum.
        _overwritten.get().append((target, target.copy()))
        target.fill(np.nan)
        return answer

    def __array_function__(self, func: Any, types: Any, args: Any, options: Any) -> Any:
        name = func.__name__
        function = getattr(_NAMESPACES.get(func.__module__), name, None)
        if name in ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"):
            raise Untraceable(ASSIGNMENT)
        if function is None or options.get("out") is not None:
            raise _missing(f"{func.__module__}.{name}" + " with out=" * bool(function))
        if name == "piecewise":
            args = *args[:2], [with_proxies(f) if callable(f) else f for f in args[2]], *args[3:]
        elif function is jnp.polyval:
            function = _horner
        elif name not in _TAKE_LISTS:
            args = map(_as_array, args)
        options = {key.removeprefix("a_"): value for key, value in options.items()}  # clip's a_min
        return _call(function, *args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("fill", "sort"):
            raise Untraceable(ASSIGNMENT)
        found = getattr(self._value, name)
        if name in ("ravel", "reshape", "squeeze", "transpose"):
            return lambda *args, **options: self._view(_call(found, *args, **options))
        return functools.partial(_call, found) if callable(found) else self._view(_wrapped(found))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            index = np.asarray(index)
        return self._view(Proxy(self._value[_unwrapped(index)]))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Untraceable(ASSIGNMENT)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """A scalar becomes an object, so that np.array([a, b, c]) can hold parameters."""
        if self.ndim or dtype not in (None, object):
            raise Untraceable(CONVERSION)
        return np.fromiter([self], object).reshape(())

    def __jax_array__(self) -> Any:
        return self._value

    def __bool__(self) -> bool:
        return bool(self._value)  # these raise, with JAX's own kind of error

    def __float__(self) -> float:
        return float(self._value)

    def __index__(self) -> int:
        return int(self._value)

    def _view(self, part: Any) -> Any:
        """NumPy's views share memory, so none may change in place while another lives."""
        if isinstance(part, Proxy) and part.ndim:
            part._views = self._views
            self._views[id(part)] = part
        return part


def _call(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _wrapped(function(*_unwrapped(args), **_unwrapped(options)))


def _wrapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: Proxy(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def _unwrapped(tree: Any) -> Any:
    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Proxy):
            return leaf._value
        if isinstance(leaf, jax.Array | type | np.generic) or not hasattr(leaf, "__array__"):
            return leaf
        array = np.array(leaf)  # a copy, since the model may go on to change it
        return _as_array([array.tolist()])[0] if array.dtype == object else array

    return jax.tree.map(plain, tree)


def _as_array(value: Any) -> Any:
    """NumPy takes a list or a tuple for an array, and JAX does not. Shapes and axes stay."""
    if not isinstance(value, list | tuple):
        return value
    if all(isinstance(item, int | np.integer) for item in value):
        return np.asarray(value) if isinstance(value, list) else value
    return jnp.asarray(_unwrapped(value))


def _ufunc(ufunc: np.ufunc) -> Any:
    name = ufunc.__name__
    if ufunc is getattr(np, name, None) and hasattr(jnp, name):
        return getattr(jnp, name)
    if ufunc is getattr(sys.modules.get("scipy.special"), name, None):
        if name in ("voigt_profile", "wofz"):
            return getattr(faddeeva, name)
        if name in _SPECIAL:
            return getattr(_special(), "digamma" if name == "psi" else name)
        if name in ("cbrt", "exp2", "expm1", "log1p"):
            return getattr(jnp, name)
    raise _missing(name)


def _horner(p: Any, x: Any) -> Any:
    """JAX's `polyval` is a loop, which would hide that the model treats each point alone."""
    x = jnp.asarray(x)
    return functools.reduce(lambda total, term: total * x + term, p, jnp.zeros(x.shape))


def _special() -> Any:
    return importlib.import_module("jax.scipy.special")  # slow to import, and seldom needed


def _missing(name: str) -> Untraceable:
    return Untraceable(
        f"JAX has no exact counterpart of {name}: write it out with other functions of NumPy, "
        "or use jax.numpy and jax.scipy throughout"
    )
