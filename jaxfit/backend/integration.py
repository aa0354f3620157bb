"""Ordinary differential equations, solved by diffrax in programs of their own.

diffrax takes seconds to compile, and a fit would hold dozens of copies of it. So a model only calls
out to one program, of one size, which gives the solution and its derivatives together. That has an
explicit method, and the implicit one is compiled only once a trial turns out to be stiff.
"""

import enum
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxfit.backend.callbacks import call_host
from jaxfit.backend.compile import cached

_LANES, _TIMES = 8, 64  # a program makes this many solves at once, each for this many times
_TOLERANCE = 1e-9  # relative, for any state above `_FAINT` times the largest at the start
_FAINT, _RUNAWAY = 1e-5, 1e30
_SLOPE_SHARE = 1e-2  # slopes are solved for in these parts of a parameter, so to fewer digits
_STIFF = 2000  # lifetimes of the fastest decay that are still to go
_STALLED = 1e4  # tolerances: a stage that gets no closer than this has met rounding
_FORCED_STEP = 2e-3  # of the span: the longest step where the rates change with time
_FIRST_STEP, _INSTANT = 1e-24, 1e-13  # of the span: the first is an attosecond in ten days
_MOST_STEPS = 15_000


class Landmark(enum.Enum):
    """How the rates depend on some quantity within them, which limits the steps."""

    SHARP = enum.auto()  # they may change over any distance from its zero, however small
    SMOOTH = enum.auto()  # they may change within about one of its zero
    PERIODIC = enum.auto()  # they may change over any distance of one


Landmarks = Callable[[Array, Array, Array], list[tuple[Any, Landmark]]]


@dataclass(frozen=True)
class System:
    """dy/dt = rates(t, y, p), from y = initial(p) at t = 0. Equal keys mean equal systems."""

    key: Hashable
    size: int
    rates: Callable[[Array, Array, Array], Array] = field(compare=False)
    initial: Callable[[Array], Array] = field(compare=False)
    landmarks: Landmarks = field(compare=False)  # their values at (t, y, p)
    jumps: tuple[float, ...] = ()  # the times at which the rates do
    forced: bool = False  # whether they also change with time in between


def import_diffrax() -> Any:
    try:
        import diffrax
    except ModuleNotFoundError as error:
        raise ImportError(
            "differential equations need the ode extra: in your clone, run pip install '.[ode]'"
        ) from error
    return diffrax


def integrate(system: System, t: Array, p: Array) -> Array:
    """The states, of shape (size, *t.shape). They are NaN where t < 0, or if the solver fails."""
    states = checkpoint_name(_solution(system, 0, t.ravel(), p)[0], "states")  # for `roles`
    return states.T.reshape(system.size, *t.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solution(system: System, order: int, t: Array, p: Array) -> list[Array]:
    """The states and their derivatives by p up to this `order`: shapes (times, states, p, ...)."""
    shapes = [(t.size, system.size, *p.shape * rank) for rank in range(order + 1)]
    outputs = [jax.ShapeDtypeStruct(shape, p.dtype) for shape in shapes]
    return call_host(_Host(system, order), outputs, t, p, vmap_method="broadcast_all")


def _solution_jvp(system: System, order: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (t, p), (t_dot, p_dot) = primals, tangents
    found = _solution(system, order + 1, t, p)
    changes = [jnp.zeros_like(value) for value in found[:-1]]
    if not isinstance(p_dot, SymbolicZero):
        changes = [jnp.sum(slopes * p_dot, -1) for slopes in found[1:]]

    def rates(p: Array) -> Array:
        return jax.vmap(system.rates, (0, 0, None))(t, _solution(system, 0, t, p)[0], p)

    for rank in range(0 if isinstance(t_dot, SymbolicZero) else order + 1):
        by_time = functools.reduce(lambda f, _: jax.jacfwd(f), range(rank), rates)
        changes[rank] += (by_time(p).T * t_dot).T
    return found[:-1], changes


_solution.defjvp(_solution_jvp, symbolic_zeros=True)


@dataclass(frozen=True)
class _Host:
    system: System
    order: int

    def __call__(self, t: np.ndarray, p: np.ndarray) -> list[np.ndarray]:
        rows = t.size // max(1, t.shape[-1])
        flat = [a.astype(float).tobytes() for a in (t, p)]
        # These settings select compiled code, and callers differ in them.
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            found = _solved(self.system, max(1, self.order), rows, *flat)[: self.order + 1]
        return [array.reshape(*t.shape, *array.shape[2:]) for array in found]


@functools.lru_cache(maxsize=4)  # the value and each column of a Jacobian ask in turn
def _solved(system: System, order: int, rows: int, *flat: bytes) -> list[np.ndarray]:
    """Each derivative up to `order`, of shape (rows, times, ...)."""
    t, p = (np.frombuffer(data).reshape(rows, -1) for data in flat)
    ranks, valid = np.argsort(t), (t >= 0) & (t < np.inf)
    ordered = np.maximum.accumulate(np.take_along_axis(np.where(valid, t, 0), ranks, 1), 1)
    # A long row of times is cut into pieces, each of which is solved from zero.
    times = np.pad(ordered, ((0, 0), (0, -t.shape[1] % _TIMES)), "edge").reshape(-1, _TIMES)
    p = np.repeat(p, len(times) // rows, 0)
    *found, rescale = _by_either_method(system, order, times, p, np.zeros((len(p), 1)))
    if (coarse := rescale > 0).any():
        again = _by_either_method(system, order, times[coarse], p[coarse], rescale[coarse, None])
        for every, some in zip(found, again[:-1], strict=True):
            every[coarse] = some
    places = np.arange(rows)[:, None], np.argsort(ranks)
    found = [array.reshape(rows, -1, *array.shape[2:])[places] for array in found]
    for array in found:
        array[~valid] = np.nan
    return found


def _by_either_method(system: System, order: int, *arrays: np.ndarray) -> list[np.ndarray]:
    *found, stiff = _in_lanes(_program(system, order, False), *arrays)
    if stiff.any():
        again = _in_lanes(_program(system, order, True), *[array[stiff] for array in arrays])
        for every, some in zip(found, again[:-1], strict=True):
            every[stiff] = some
    return found


def _in_lanes(program: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
    """Each distinct row is solved once, since callers pad a batch with copies."""
    keys = np.hstack(arrays)
    keys = keys.view(f"V{keys[0].nbytes}").ravel()
    _, distinct, places = np.unique(keys, return_index=True, return_inverse=True)
    groups = np.pad(distinct, (0, -len(distinct) % _LANES), "edge").reshape(-1, _LANES)
    parts = [jax.device_get(program(*[array[rows] for array in arrays])) for rows in groups]
    return [np.concatenate(part)[places] for part in zip(*parts, strict=True)]


@cached
def _program(system: System, order: int, implicit: bool) -> Callable[..., Any]:
    """For each lane: the derivatives up to `order`, any better scale, and whether it is stiff.

    States that all start at zero have a scale that is only guessed, unless one is `given`. The
    better scale is zero unless that guess was far too large.
    """
    diffrax = import_diffrax()

    def solve(times: Array, p: Array, given: Array) -> tuple[Array, ...]:
        # Time, states and parameters are scaled to about one, so nothing depends on their units.
        span, start = jnp.where(times[-1] > 0, times[-1], 1), system.initial(p)
        inflow = span * abs(jax.vmap(system.rates, (0, None, None))(times, start, p)).max()
        guess = jnp.where(inflow > 1 / _RUNAWAY, inflow, 1)  # the far tail of a pulse says nothing
        guess = jnp.where(given[0] > 0, given[0], guess)
        scale = jnp.where(start.any(), abs(start).max(), guess)
        units = jnp.where(p == 0, 1, abs(p)) * _SLOPE_SHARE

        def state_rates(t: Array, y: Array, p: Array) -> Array:
            return system.rates(t * span, y * scale, p) * (span / scale)

        rates: Callable[..., Array] = state_rates
        initial: Callable[..., Array] = lambda p: system.initial(p) / scale  # noqa: E731
        for _ in range(order):
            rates, initial = _with_slopes(rates, initial, units)

        def runs_away(t: Array, y: Array, args: Array, **_: Any) -> Array:
            return ~(abs(y).max() * jnp.where(start.any(), 1, scale.clip(max=1)) < _RUNAWAY)

        def is_stiff(t: Array, y: Array, args: Array, **_: Any) -> Array:
            decays = -jnp.diag(jax.jacfwd(state_rates, 1)(t, y[:, *[0] * order], args))
            return decays.max() * (1 - t) > _STIFF

        def landmarks(t: Array, y: Array, p: Array) -> list[tuple[Any, Landmark]]:
            return system.landmarks(t * span, y * scale, p)

        controller = _controller(order, system.forced, landmarks)
        jumps = np.array(system.jumps) / span if system.jumps else None
        # The implicit method interpolates too roughly for a fit, so it steps to each time.
        times = (times / span).clip(max=1)
        stops = times if implicit else None
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Kvaerno5(root_finder=_stage_solver()) if implicit else diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=_FIRST_STEP if landmarks(span, start, p) else 1e-4,
            y0=initial(p),
            args=p,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.ClipStepSizeController(controller, stops, jumps),
            event=diffrax.Event([runs_away] if implicit else [runs_away, is_stiff]),
            adjoint=diffrax.ForwardMode(),
            max_steps=_MOST_STEPS,
            throw=False,
        )
        solved = solution.result == diffrax.RESULTS.successful
        every, found = solution.ys * jnp.where(solved, scale, jnp.nan), []
        for rank in range(order + 1):
            slopes = every[:, :, *[slice(1, None)] * rank, *[0] * (order - rank)]
            found.append(
                slopes / functools.reduce(jnp.multiply.outer, [units] * rank, jnp.ones(()))
            )
        peak = abs(found[0]).max()
        is_coarse = ~start.any() & (peak > 0) & (peak < _FAINT * scale)
        return *found, jnp.where(is_coarse, peak.clip(1 / _RUNAWAY), 0), solution.event_mask[-1]

    return jax.jit(jax.vmap(solve))


def _stage_solver() -> Any:
    """diffrax's own root finder gives up on half of the steps of Robertson's reactions."""
    import optimistix  # which comes with diffrax

    class Chord(optimistix.Chord[Any, Any, Any]):
        def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            """By the correction alone: a stiff rate magnifies the rounding in the residual."""
            stalled = (state.diffsize > state.diffsize_prev / 2) & (state.diffsize < _STALLED)
            return (state.diffsize < 1) | stalled, optimistix.RESULTS.successful

    return Chord(rtol=_TOLERANCE, atol=_TOLERANCE)


def _controller(order: int, forced: bool, landmarks: Landmarks) -> Any:
    """Steps are limited by their error, and by the `landmarks`."""

    class Controller(import_diffrax().PIDController):  # type: ignore[misc]
        def adapt_step_size(
            self, t0: Any, t1: Any, y0: Array, y1: Array, p: Array, error: Array, *others: Any
        ) -> Any:
            states = y0[:, *[0] * order], y1[:, *[0] * order]
            leapt, at_kink, longest = _pace(landmarks, t0, t1, *states, p)
            # The slopes jump at a kink, where no step is short enough to meet the tolerance.
            error = jnp.where(leapt, jnp.inf, jnp.where(at_kink, 0 * error, error))
            # A slope that is next to zero is judged by its state, whose rounding it shares.
            size = jnp.maximum(abs(y0), _SLOPE_SHARE * abs(y0[:, *[slice(1)] * order]))
            kept, begin, end, *rest = super().adapt_step_size(t0, t1, size, y1, p, error, *others)
            return kept, begin, jnp.where(kept, jnp.minimum(end, begin + longest), end), *rest

    longest = _FORCED_STEP if forced else None
    return Controller(
        _TOLERANCE, _TOLERANCE * _FAINT, dtmin=_FIRST_STEP / 100, dtmax=longest, force_dtmin=False
    )


def _pace(
    landmarks: Landmarks, t0: Array, t1: Array, y0: Array, y1: Array, p: Array
) -> tuple[Array, Array, Array]:
    """The limits that the landmarks set on the steps.

    A step may cover only most of the way to a zero, so the steps shrink until any pulse shows.

    Returns:
        Whether this step leapt over a zero, whether it crossed a sharp one in an instant, and the
        longest that the next step may be.
    """
    # The solver's own error blurs a sharp landmark. No two states are moved alike, or a
    # difference of them would seem exact.
    blurred = y1 + 100 * _TOLERANCE * (abs(y1) + _FAINT) * np.geomspace(1, 3, len(y1))
    before, after, nearby = landmarks(t0, y0, p), landmarks(t1, y1, p), landmarks(t1, blurred, p)
    is_instant = t1 - t0 < jnp.minimum(4 * _INSTANT, t0)
    leapt, at_kink, longest = jnp.array(False), jnp.array(False), jnp.array(np.inf)
    for (old, kind), (new, _), (near, _) in zip(before, after, nearby, strict=True):
        change = abs(jnp.subtract(new, old))
        # No sharp landmark can be placed more closely than it moves in an instant.
        blur = jnp.maximum(abs(near - new), change * _INSTANT / (t1 - t0))
        room = width = blur if kind is Landmark.SHARP else 1.0
        known = jnp.isfinite(change + width) & (change > 0)
        if kind is not Landmark.PERIODIC:
            turn = jnp.real(old * jnp.conj(new))
            leapt |= known & (turn < 0) & (change > 4 * width)
            at_kink |= known & (turn <= 0) & is_instant & (kind is Landmark.SHARP)
            room = jnp.where(abs(new) < abs(old), jnp.maximum(0.9 * abs(new), width), jnp.inf)
        longest = jnp.where(known, jnp.minimum(longest, (t1 - t0) * room / change), longest)
    return leapt, at_kink, longest


def _with_slopes(
    rates: Callable[..., Array], initial: Callable[..., Array], units: Array
) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """Equations whose states have a further axis: the old ones, then their slopes times `units`.

    To differentiate diffrax itself would raise an error at any stage that is not finite.
    """

    def extended(function: Callable[[Array, Array], Array], states: Array, p: Array) -> Array:
        value, change = jax.linearize(function, states[..., 0], p)
        slopes = jax.vmap(change, (-1, 0), -1)(states[..., 1:], jnp.diag(units))
        return jnp.concatenate([value[..., None], slopes], -1)

    return (
        lambda t, states, p: extended(functools.partial(rates, t), states, p),
        lambda p: extended(lambda _, p: initial(p), jnp.zeros(len(units) + 1), p),
    )
