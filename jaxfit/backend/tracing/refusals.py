"""A function's jaxpr, or else the line that prevents one and what to write in its place."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfit.backend.tracing import dispatch
from jaxfit.backend.tracing.dispatch import ASSIGNMENT, CONVERSION, Proxy, Untraceable
from jaxfit.backend.tracing.frozen import FRAMEWORKS, frozen
from jaxfit.backend.tracing.jaxprs import is_literal

_MIXED = (
    "A call of NumPy or SciPy cannot take the result of a call of JAX, nor the reverse: "
    "write the whole function with numpy, or the whole of it with jax.numpy"
)
_REMEDIES: dict[type, str] = {
    jax.errors.TracerBoolConversionError: (
        "if, and, or, min and max need plain numbers: write np.where(condition, a, b), "
        "&, |, np.minimum or np.maximum (jnp.where and so on with jax.numpy)"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "A boolean index changes the shape: write np.where(condition, a, b) or jnp.where"
    ),
    jax.errors.TracerArrayConversionError: _MIXED,
    jax.errors.TracerIntegerConversionError: "A count or an index cannot depend on a parameter",
    jax.errors.ConcretizationTypeError: (
        "math's functions, float, int, a size and an entry of a plain array need plain numbers: "
        "write np.exp (or jax.numpy's) for math.exp, and build arrays with np.where or np.stack"
    ),
}
_REFUSALS = TypeError, ValueError, IndexError


def jaxpr_of(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Trace with JAX's own tracers, and if NumPy refuses those, with proxies."""
    try:
        try:
            closed = _fresh_jaxpr(function, arguments)
            # A plain constant is what a model's own `except` returns once NumPy has refused.
            plain = [is_literal(v) or v in closed.constvars for v in closed.outvars]
            if not (plain and all(plain)):
                return closed
        except _REFUSALS as error:
            if _remedy(error) is not _MIXED:
                raise
        return _by_proxies(function, arguments)
    except _REFUSALS as error:
        if (remedy := _remedy(error)) is None:
            raise
        raise Untraceable(f"cannot trace {users_line(error)}\n{remedy}") from error


def _fresh_jaxpr(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A trace that bypasses JAX's cache, and the milliseconds that JAX spends on a traceback."""
    errors = []

    def guarded(*values: Any) -> Any:
        try:
            return function(*values)
        except Exception as error:
            errors.append(error)

    closed = jax.make_jaxpr(guarded)(*arguments)
    if errors:
        raise errors.pop()
    return closed


def _by_proxies(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    def attempt(function: Callable[..., Any]) -> Any:
        with dispatch.overwriting() as overwritten:
            closed = _fresh_jaxpr(dispatch.with_proxies(function), arguments)
        constants = [c for c in closed.consts if isinstance(c, np.ndarray)]
        if overwritten and any(np.isnan(constant).any() for constant in constants):
            raise Untraceable(ASSIGNMENT)
        return closed

    try:
        return attempt(function)
    except _REFUSALS as error:
        if _remedy(error) is None:
            raise
    return attempt(frozen(function, dispatch.STAND_INS))


def _remedy(error: BaseException) -> str | None:
    """What to write instead, or None if the function would fail on plain numbers too."""
    if isinstance(error, Untraceable):
        return str(error)
    if type(error) in _REMEDIES:
        return _REMEDIES[type(error)]
    if "JAX arrays are immutable" in str(error):
        return f"{ASSIGNMENT}. With jax.numpy, write y = y.at[i].set(new)"
    if "__jax_array__" in str(error) or repr(Proxy) in str(error):
        return _MIXED
    if f"of type {Proxy.__name__}" in str(error):  # a ufunc on np.array([a, b])
        return CONVERSION
    return _remedy(error.__cause__) if error.__cause__ else None


def users_line(error: BaseException) -> str:
    """The innermost line of the user's in an error's traceback, with its place."""
    error = error.__cause__ if isinstance(error, Untraceable) and error.__cause__ else error
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in FRAMEWORKS:
            (place,) = traceback.StackSummary.extract(iter([(frame, line)]))
            return f"{place.name}, at line {line} of {place.filename}:\n    {place.line}"
    return "the function"
