"""`least_squares`: pytrees and closures outside, a flat vector inside."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit.drivers.loop import History, record, run
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.protocol import Solver
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status
from jaxfit.tracing.program import Program, Traced, trace
from jaxfit.tracing.snapshot import UNKNOWN, Recent, snapshot

_traces: Recent[Traced] = Recent(256)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Solution:
    """The end of a solve, as a pytree of arrays.

    Attributes:
        x: The best point, with the structure of `x0`. Trust it only if `success`.
        value: The objective there.
        status: A `Status`, as an integer.
        steps: Trials, accepted or not.
        history: `history.x` and `history.value` with `max_steps + 1` rows, if asked for.
    """

    x: Any
    value: Array
    status: Array
    steps: Array
    history: History | None = None

    @property
    def success(self) -> Array:
        """Whether `x` is stationary."""
        return self.status == Status.CONVERGED


def least_squares(
    residual: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    solver: Descent | None = None,
    bounds: tuple[Any, Any] | None = None,
    history: bool = False,
) -> Solution:
    """Minimise ½‖residual(x, *args)‖² subject to lower ≤ x ≤ upper, under `jit` and `vmap` too.

    Args:
        residual: Returns an array, or any pytree of arrays. JAX differentiates it forwards.
        x0: The start: any pytree. One outside the bounds is moved onto them.
        args: Further arguments of `residual`.
        solver: The careful `LevenbergMarquardt` by default.
        bounds: `(lower, upper)`, each shaped like `x0`, or a scalar or None for any part of it.
        history: Record the path.

    Example:
        >>> t, y = jnp.arange(4.0), jnp.array([2.0, 1.0, 0.5, 0.25])
        >>> solution = jf.least_squares(lambda p: p["a"] * p["r"] ** t - y, {"a": 1.0, "r": 1.0})
        >>> bool(solution.success), round(float(solution.x["r"]), 9)
        (True, 0.5)
    """
    solver = LevenbergMarquardt() if solver is None else solver
    if not isinstance(solver, Descent):
        raise TypeError(
            f"solver must be LevenbergMarquardt(), GaussNewton() or TrustRegion(), not {solver!r}"
        )
    return _solve(_residuals, residual, x0, args, solver, bounds, history)


def _residuals(function: Callable[[Array], list[Array]], x: Array, bounds: Any) -> Residuals:
    def flat(x: Array) -> Array:
        parts = [part.ravel() for part in function(x)]
        if not sum(part.size for part in parts):
            raise ValueError("residual returned no values")
        if any(jnp.iscomplexobj(part) for part in parts):
            parts = [half for part in parts for half in (part.real, part.imag)]
        return jnp.concatenate(parts).astype(x.dtype)

    return Residuals(flat, jax.eval_shape(flat, x).size, bounds)


class _Plan(NamedTuple):
    """What selects the compiled program."""

    make_problem: Callable[..., Any]
    program: Program
    history_rows: int


def _solve(
    make_problem: Callable[..., Any],
    function: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...],
    solver: Solver,
    bounds: tuple[Any, Any] | None,
    history: bool,
) -> Solution:
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(value,)")
    x0 = _floating(x0)
    if bounds is not None:
        if len(bounds) != 2:
            raise ValueError(f"bounds must be (lower, upper), but it has {len(bounds)} entries")
        bounds = _like(x0, bounds[0], -np.inf), _like(x0, bounds[1], np.inf)
    if history and isinstance(solver.max_steps, jax.core.Tracer):
        raise TypeError("history=True needs a known max_steps: make the solver inside the jit")
    traced, arrays = _trace(function, x0, args)
    plan = _Plan(make_problem, traced.program, int(solver.max_steps) + 1 if history else 0)
    return _compiled(plan)(solver, x0, bounds, traced.scalars, arrays + traced.arrays)


@functools.lru_cache(maxsize=64)
def _compiled(plan: _Plan) -> Callable[..., Solution]:
    @jax.jit
    def solve(
        solver: Solver, x0: Any, bounds: Any, scalars: Array, arrays: list[Array]
    ) -> Solution:
        start, unravel = ravel_pytree(x0)
        limits = None if bounds is None else tuple(ravel_pytree(side)[0] for side in bounds)

        def function(x: Array) -> list[Array]:
            return plan.program(scalars, [*jax.tree.leaves(unravel(x)), *arrays], forward=True)

        problem = plan.make_problem(function, start, limits)
        if plan.history_rows:
            state, path = record(solver, problem, start, plan.history_rows)
            history = History(jax.vmap(unravel)(path.x), path.value)
        else:
            state, history = run(solver, problem, start), None
        status = state.status
        if limits is not None:
            status = jnp.where(jnp.all(limits[0] <= limits[1]), status, Status.BAD_DATA)
        return Solution(unravel(state.x), state.value, status, state.steps, history)

    return solve


def _trace(function: Callable[..., Any], x0: Any, args: Any) -> tuple[Traced, list[Any]]:
    """Trace with the arrays in `args` as inputs; its other leaves stay Python values."""
    leaves, structure = jax.tree.flatten((x0, args))
    is_array = [isinstance(leaf, np.ndarray | Array) for leaf in leaves]
    arrays = [leaf for leaf, flag in zip(leaves, is_array, strict=True) if flag]
    others = tuple(None if flag else leaf for leaf, flag in zip(leaves, is_array, strict=True))

    def call(*values: Array) -> Any:
        given = iter(values)
        x, args = jax.tree.unflatten(structure, [next(given) if o is None else o for o in others])
        return function(x, *args)

    state = snapshot((function, others))
    # A custom pytree node may have methods that read anything.
    if UNKNOWN in state or "CustomNode" in str(structure):
        traced = trace(call, *arrays)
    else:
        key = state, structure, tuple(map(jax.typeof, arrays))
        traced = _traces.get(key, lambda: trace(call, *arrays))
    return traced, arrays[len(jax.tree.leaves(x0)) :]


def _floating(x0: Any) -> Any:
    """Each leaf as a real floating array. Python numbers follow the arrays beside them."""
    leaves = jax.tree.leaves(x0)
    if not sum(np.size(leaf) for leaf in leaves):
        raise ValueError("x0 holds no parameters")
    dtype = jnp.result_type(float, *leaves)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"x0 must be real, not {dtype}: pass real and imaginary parts separately")
    return jax.tree.map(lambda leaf: _as_array(leaf, dtype), x0)


def _as_array(value: Any, dtype: Any) -> Any:
    # NumPy where possible: an eager JAX operation costs as much as a solver step.
    if isinstance(value, Array):
        return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    return np.asarray(value, dtype)


def _like(x0: Any, side: Any, default: float) -> Any:
    """One side of the bounds, broadcast to the structure and shapes of `x0`."""

    def spread(bound: Any, leaf: Any) -> Any:
        bound = _as_array(default if bound is None else bound, leaf.dtype)
        return (jnp if isinstance(bound, Array) else np).broadcast_to(bound, leaf.shape)

    def fill(part: Any, bound: Any) -> Any:
        return jax.tree.map(functools.partial(spread, bound), part)

    try:
        if isinstance(x0, np.ndarray | Array):
            return spread(side, x0)
        return jax.tree.map(lambda b, part: fill(part, b), side, x0, is_leaf=lambda b: b is None)
    except ValueError as error:
        raise ValueError(f"bounds do not match the shape of x0: {error}") from None
