"""A function that JAX cannot trace, as a program that calls it and differentiates numerically.

The program names the function by a number, which is its one scalar. So all such functions of
the same shapes share one program, and a new one is neither stale nor compiled anew.
"""

import contextlib
import functools
import itertools
import math
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.backend.callbacks import call_host
from jaxfit.backend.compile import interpreted
from jaxfit.backend.tracing.differences import (
    PLAUSIBLE_NOISE,
    Line,
    Roughness,
    Slope,
    jacobian,
    roughness,
    slope,
)
from jaxfit.backend.tracing.program import Instruction, Program, Slot, Traced
from jaxfit.backend.tracing.reuse import Recent

Shape = tuple[int, ...]

_FLOAT = np.dtype(float)
_REMEMBERED_VALUES, _MOST_REMEMBERED = 1 << 22, 1 << 13
# A call is wild once a search has begun, or if a parameter is this many times its start.
_WILD, _TIMED_CALLS = 100, 32
# A wild call is cut short after so many seconds, and so many times the usual duration.
_TOO_LONG, _TOO_LONG_IN_A_SEARCH = (1, 100), (0.03, 10)
_TOO_QUICK_FOR_A_SOLVER = 1e-4  # seconds
CALL_OVERHEAD = 1e-4  # the seconds that a call is taken to cost beyond the function's own
# Compiling cannot help a function whose call takes this many seconds, and so many for each value.
_SLOW, _SLOW_PER_VALUE = 0.01, 1e-7
_living: weakref.WeakValueDictionary[int, Opaque] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Point(NamedTuple):
    """The arguments of one call."""

    parameters: np.ndarray
    arrays: Sequence[np.ndarray]

    def key(self) -> tuple[Any, ...]:
        return self.parameters.tobytes(), *[hash(array.tobytes()) for array in self.arrays]


class Ration(NamedTuple):
    """The time that a search may give a function."""

    is_spent: Callable[[], bool]
    advance: Callable[[int], None]  # is told of each call


class _Guessing(threading.local):
    """In a filter of warnings, this matches those of a thread that is trying a search's guess.

    `catch_warnings` would silence every thread, and two at once could leave them silent for good.
    """

    now = False

    def match(self, _: str) -> bool:
        return self.now


_guessing = _Guessing()


class Opaque:
    """A `function(point)` that gives an array of floats.

    It is called by one thread at a time, and never on a parameter that is not finite. An error at
    the `first` point is raised. Anywhere else it means that the function has no value there, which
    a solver takes as a step to reject.

    Attributes:
        shape: Of its output.
        bounds: The lower and the upper bounds, of shape (2, parameters). No difference crosses
            one, and a parameter whose bounds are equal has a slope of zero.
        seconds: The time that its calls have taken, each with `CALL_OVERHEAD`.
    """

    def __init__(
        self, function: Callable[[Point], np.ndarray], first: Point, bounds: np.ndarray
    ) -> None:
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            output = function(first)
        self.function, self.shape, self.bounds = function, output.shape, bounds
        self._durations = deque([time.perf_counter() - began], _TIMED_CALLS)
        self._ration: Ration | None = None
        self._searched, self.seconds = False, 0.0
        self._thread, self._failed_elsewhere = threading.get_ident(), False
        self._tame = _WILD * np.where(first.parameters == 0, 1, abs(first.parameters))
        self._number, self._lock, self._latest = next(_numbers), threading.RLock(), first
        capacity = _REMEMBERED_VALUES // (output.size * bounds.shape[1] + 1)
        self._known: Recent[np.ndarray] = Recent(min(max(capacity, 4), _MOST_REMEMBERED))
        self._known.get(first.key(), output.ravel)
        _living[self._number] = self

    def traced(self) -> Traced:
        """A program of each parameter and then each array, which serves while this object lives."""
        parameters, arrays = map(len, self._latest)
        program = _program(parameters, arrays, self.shape)
        output = jax.ShapeDtypeStruct(self.shape, float)
        return Traced(program, np.array([self._number], float), [], [output])

    def run(self, program: Callable[..., Any], *args: Any) -> np.ndarray:
        """Run a `program` that calls the function, which is interpreted if it needs this thread.

        Compiled code may call from one of XLA's threads. Ctrl-C cannot reach a slow function
        there, and one that is bound to its thread, as by a database connection, raises.
        """
        slow = self.seconds_per_call > _SLOW + _SLOW_PER_VALUE * math.prod(self.shape)
        if not (slow or self._failed_elsewhere):
            results = np.asarray(program(*args))
            if not self._failed_elsewhere:
                return results
            self._known.clear()
        return interpreted(program)(*args)

    @functools.cached_property
    def noise(self) -> Roughness:
        """The function's own error, near the latest point at which its slope was wanted."""
        (parameters, arrays), (lower, upper) = self._latest, self.bounds
        sizes = abs(parameters) if parameters[lower < upper].any() else 1
        # Unlike shares keep parameters that cancel from hiding each other.
        shares = sizes / (1 + np.arange(len(parameters)) % 3 / 3)
        below, above = 100 * (parameters - lower), 100 * (upper - parameters)
        direction = np.where(above >= below, np.fmin(shares, above), -np.fmin(shares, below))
        direction[lower == upper] = 0
        with np.errstate(all="ignore"):
            return roughness(
                lambda offset: self._call(Point(parameters + offset * direction, arrays)),
                self.values(self._latest),
            )

    def remeasure(self, failed: bool) -> bool:
        """Measure the noise again, if a solve has left it in doubt. Say whether it has changed."""
        before = self.noise
        if not failed and before.overall < PLAUSIBLE_NOISE:
            return False
        del self.noise
        return not all(0.1 < new / old < 10 for new, old in zip(self.noise, before, strict=True))

    @property
    def seconds_per_call(self) -> float:
        """The lower quartile of the latest calls, since wild guesses can be very slow."""
        with self._lock:
            return sorted(self._durations)[len(self._durations) // 4]

    @contextlib.contextmanager
    def rationed(self, ration: Ration) -> Iterator[None]:
        """Meanwhile the function has no value where it would overrun the `ration`.

        Its warnings are dropped, since they are about guesses that the user never made.
        """
        _ = self.noise  # which is measured first, since it is kept
        self._ration, self._searched = ration, True
        filters: Any = warnings.filters
        filters.insert(0, silence := ("ignore", _guessing, Warning, None, 0))
        try:
            yield
        finally:
            self._ration = None
            self._known.clear()
            with contextlib.suppress(ValueError):  # the function may have reset the filters
                filters.remove(silence)

    def values(self, point: Point) -> np.ndarray:
        """The flattened output."""
        return self._known.get(point.key(), lambda: self._call(point))

    def slope(self, point: Point, index: int) -> np.ndarray:
        """Its derivative by one parameter."""
        noise = self.noise.local
        return self._known.get((point.key(), noise), lambda: self._jacobian(point, noise))[index]

    def _jacobian(self, point: Point, noise: float) -> np.ndarray:
        if np.isfinite(centre := self.values(point)).any():
            self._latest = point
        slopes = [
            slope(self._line(point, i), centre, origin, (origin - lower, upper - origin), noise)
            if lower < upper
            else Slope(np.zeros_like(centre))
            for i, (origin, lower, upper) in enumerate(
                zip(point.parameters.tolist(), *self.bounds.tolist(), strict=True)
            )
        ]
        return jacobian(slopes)

    def _line(self, point: Point, index: int) -> Line:
        def line(offset: float) -> np.ndarray:
            moved = point.parameters.copy()
            moved[index] += offset
            return self._call(Point(moved, point.arrays))

        return line

    def slope_along(self, point: Point, index: int) -> np.ndarray:
        """Its derivative as one array moves along a tangent, which follows the point's arrays."""
        parameters, (*arrays, tangent) = point
        if not (speed := abs(tangent).max(initial=0)):
            return np.zeros(math.prod(self.shape))

        def line(offset: float) -> np.ndarray:
            moved = [a + offset * tangent if i == index else a for i, a in enumerate(arrays)]
            return self._call(Point(parameters, moved))

        size, centre = abs(arrays[index]).max() / speed, self.values(Point(parameters, arrays))
        return slope(line, centre, size, (math.inf, math.inf), self.noise.local).values

    def _longest(self, point: Point) -> float:
        """The seconds that a call may take. To watch a call slows it, so only wild ones are."""
        if not (self._searched or (abs(point.parameters) > self._tame).any()):
            return math.inf
        seconds, durations = _TOO_LONG_IN_A_SEARCH if self._ration else _TOO_LONG
        usual = self.seconds_per_call
        return seconds + durations * usual if usual > _TOO_QUICK_FOR_A_SOLVER else math.inf

    def _call(self, point: Point) -> np.ndarray:
        output, ration = np.full(self.shape, np.nan), self._ration
        if not np.isfinite(point.parameters).all() or (ration and ration.is_spent()):
            return output.ravel()
        with self._lock:
            began, before = time.perf_counter(), _guessing.now
            _guessing.now = before or bool(ration)
            try:
                output[...] = _cut_short(self.function, point, began + self._longest(point))
                self._durations.append(time.perf_counter() - began)
            except Exception, _Overdue:  # the function has no value here, whatever it raises
                output[...] = np.nan
                self._failed_elsewhere |= threading.get_ident() != self._thread
            finally:
                _guessing.now = before
                self.seconds += time.perf_counter() - began + CALL_OVERHEAD
        if ration:
            ration.advance(1)
        return output.ravel()


class _Overdue(BaseException):
    """Like an interrupt, this passes a model's own `except Exception`."""


def _cut_short(function: Callable[[Point], np.ndarray], point: Point, deadline: float) -> Any:
    """`function(point)`, in which any call of Python code after the deadline raises `_Overdue`.

    A wild guess can make an ODE so stiff that its solver would run for hours.
    """

    def check(*_: Any) -> None:
        if time.perf_counter() > deadline:
            raise _Overdue

    if deadline == math.inf or sys.gettrace():  # a debugger must not lose its hold
        return function(point)
    sys.settrace(check)
    try:
        return function(point)
    finally:
        sys.settrace(None)


@functools.lru_cache(maxsize=256)
def _program(parameters: int, arrays: int, shape: Shape) -> Program:
    inputs = [Slot("input", i, _FLOAT) for i in range(parameters + arrays)]
    call = Instruction(_Call(parameters, shape), {}, (Slot("scalar", 0, _FLOAT), *inputs), (0,))
    return Program([call], [Slot("result", 0, _FLOAT)])


class _Call(NamedTuple):
    """Stands for a primitive, whose operands are a function's number and then its inputs."""

    parameters: int
    shape: Shape
    name: str = "pure_callback"
    multiple_results: bool = False

    def get_bind_params(self, _: Any) -> dict[str, Any]:
        return {}

    def bind(self, *operands: Array) -> Array:
        function = jax.custom_jvp(functools.partial(self._ask, Opaque.values, ()))

        def rule(operands: Any, tangents: Any) -> tuple[Array, Array]:
            # Second derivatives would be noise. Solvers take zero as having none.
            still, total = lax.stop_gradient(operands), jnp.zeros(self.shape)
            for i, tangent in enumerate(tangents[1:]):
                if isinstance(tangent, SymbolicZero):
                    continue
                if i < self.parameters:
                    total += self._ask(Opaque.slope, (i,), *still) * tangent
                else:
                    index, tangent = i - self.parameters, lax.stop_gradient(tangent)
                    total += self._ask(Opaque.slope_along, (index,), *still, tangent)
            return function(*operands), total

        function.defjvp(rule, symbolic_zeros=True)
        return function(*operands)

    def _ask(self, method: Any, options: tuple[int, ...], *operands: Array) -> Array:
        head, arrays = jnp.stack(operands[: 1 + self.parameters]), operands[1 + self.parameters :]
        callback = _Callback(method, options, self.shape)
        output = jax.ShapeDtypeStruct(self.shape, float)
        return call_host(callback, output, head, *arrays, vmap_method="expand_dims")


@dataclass(frozen=True)
class _Callback:
    """A method of `Opaque`, called for each row of the leading axes that `vmap` has added."""

    method: Any
    options: tuple[int, ...]
    shape: Shape

    def __call__(self, head: Any, *arrays: Any) -> np.ndarray:
        inputs, rank = [np.array(a, float) for a in (head, *arrays)], head.ndim - 1
        rows = np.broadcast_shapes(*[a.shape[:rank] for a in inputs]) if rank else ()
        if rank:
            inputs = [np.broadcast_to(a, rows + a.shape[rank:]) for a in inputs]
        output = np.empty((*rows, math.prod(self.shape)))
        # A callback pins JAX to the CPU. Under that setting a jitted helper would be traced anew,
        # and could differ from the one that the user calls.
        device = None if jax.default_backend() == "cpu" else jax.config.jax_default_device  # type: ignore[attr-defined]
        with np.errstate(all="ignore"), jax.default_device(device):
            for row in itertools.product(*map(range, rows)):
                first, *others = [a[row] for a in inputs]
                opaque = _living[int(first[0])]
                output[row] = self.method(opaque, Point(first[1:], others), *self.options)
        return output.reshape(rows + self.shape)
