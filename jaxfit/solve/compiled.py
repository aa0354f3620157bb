"""One compiled, differentiable solve for each distinct program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import as_pytree, is_traced, static
from jaxfit.backend.compile import blocking_jit, cached
from jaxfit.backend.tracing.program import Program
from jaxfit.drivers.implicit import differentiable
from jaxfit.drivers.loop import History, record, run
from jaxfit.drivers.polish import polished
from jaxfit.drivers.tiles import tiled_under_vmap
from jaxfit.solve.arguments import first_rows, traced_with
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.protocol import Solver
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status


@as_pytree
@dataclass(frozen=True)
class Solution:
    """The end of a solve, as a pytree of arrays.

    Attributes:
        x: The best point, with the structure of `x0`. Trust it only if `success`.
        value: The objective there.
        status: A `Status`, as an integer.
        steps: Trials, accepted or not. A polish is part of the last one.
        history: `history.x` and `history.value` with `max_steps + 1` rows, if asked for.
        squares: True from `least_squares`, and false from `minimize`.
    """

    x: Any
    value: Array
    status: Array
    steps: Array
    history: History | None = None
    squares: bool | None = static(None)

    @property
    def success(self) -> Array:
        """Whether `x` is stationary."""
        return self.status == Status.CONVERGED


class Inputs(NamedTuple):
    """The values that a traced function reads, besides x."""

    scalars: Any
    arguments: list[Any]
    captured: list[Any]


class _Plan(NamedTuple):
    """What selects the compiled program."""

    squares: bool
    program: Program
    batch_program: Program | None
    history_rows: int


class _Flat(NamedTuple):
    """A `Solution` on the flat vector."""

    x: Array
    value: Array
    status: Array
    steps: Array
    history: History | None
    success: Array
    on_kink: Array


def solve(
    solver: Solver,
    function: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...],
    bounds: Any,
    history: bool,
    key: Any = None,
) -> Solution:
    """Whatever `function` captures becomes an argument, so it can change or be differentiated."""
    if history and is_traced(solver.max_steps):
        raise TypeError("history=True needs a known max_steps: make the solver inside the jit")
    program, inputs = split(function, x0, args)
    batch_program = batch_inputs = None
    if (batch_size := getattr(solver, "batch_size", None)) is not None:
        batch_program, batch_inputs = split(function, x0, first_rows(args, batch_size))
    rows = int(solver.max_steps) + 1 if history else 0
    plan = _Plan(isinstance(solver, Descent), program, batch_program, rows)
    return _compiled(plan)(solver, x0, bounds, key, inputs, batch_inputs)


def split(function: Callable[..., Any], x0: Any, args: tuple[Any, ...]) -> tuple[Program, Inputs]:
    traced, arguments = traced_with(function, x0, args)
    return traced.program, Inputs(traced.scalars, arguments, traced.arrays)


def on_flat(
    program: Program, inputs: Inputs, unravel: Callable[[Array], Any], squares: bool, forward: bool
) -> Callable[[Array], Array]:
    """The user's function, from a flat x to flat real residuals or to a scalar."""

    def function(x: Array) -> Array:
        arrays = [*jax.tree.leaves(unravel(x)), *inputs.arguments, *inputs.captured]
        outputs = program(inputs.scalars, arrays, forward)
        return (_residuals if squares else _scalar)(outputs).astype(x.dtype)

    return function


def _residuals(outputs: list[Array]) -> Array:
    parts = [part.ravel() for part in outputs]
    if not sum(part.size for part in parts):
        raise ValueError("residual returned no values")
    if any(jnp.iscomplexobj(part) for part in parts):
        parts = [half for part in parts for half in (part.real, part.imag)]
    return jnp.concatenate(parts)


def _scalar(outputs: list[Array]) -> Array:
    if len(outputs) != 1 or outputs[0].size != 1 or jnp.iscomplexobj(outputs[0]):
        found = ", ".join(f"{output.dtype}{list(output.shape)}" for output in outputs) or "nothing"
        raise ValueError(
            f"objective must return one real scalar, not {found}: sum it, or use least_squares"
        )
    return outputs[0].reshape(())


@cached
def _compiled(plan: _Plan) -> Callable[..., Solution]:
    @blocking_jit()
    def solve(
        solver: Solver, x0: Any, bounds: Any, key: Any, inputs: Inputs, batch_inputs: Any
    ) -> Solution:
        start, unravel = ravel_pytree(x0)

        def pose(theta: Any, forward: bool = False) -> tuple[Callable[[Array], Array], Any]:
            return on_flat(plan.program, theta[0], unravel, plan.squares, forward), theta[1]

        def search(theta: Any, settings: Any) -> _Flat:
            solver, start, key, batch_inputs = settings
            function, limits = pose(theta, forward=plan.squares)
            if plan.squares:
                problem: Any = Residuals(
                    function, jax.eval_shape(function, start).size, bounds=limits
                )
            else:
                batches = _batches(plan.batch_program, batch_inputs, theta[0].arguments, unravel)
                problem = Objective(function, unravel, limits, key, *batches)
            return _search(solver, problem, start, plan.history_rows)

        theta, settings = (inputs, flat_bounds(bounds)), (solver, start, key, batch_inputs)
        end = differentiable(tiled_under_vmap(search), pose, plan.squares)(theta, settings)
        history = end.history and History(jax.vmap(unravel)(end.history.x), end.history.value)
        return Solution(unravel(end.x), end.value, end.status, end.steps, history, plan.squares)

    return solve


def flat_bounds(bounds: Any) -> Any:
    return None if bounds is None else tuple(ravel_pytree(side)[0] for side in bounds)


def _batches(
    program: Program | None, inputs: Inputs, data: list[Array], unravel: Callable[[Array], Any]
) -> tuple[Any, int]:
    """The objective on chosen rows of the data, and how many rows there are."""
    if program is None:
        return None, 0

    def on_rows(rows: Array, x: Array) -> Array:
        batch = inputs._replace(arguments=[a[rows] if a.ndim else a for a in data])
        return on_flat(program, batch, unravel, squares=False, forward=False)(x)

    return on_rows, max(len(a) for a in data if a.ndim)


def _search(solver: Solver, problem: Any, start: Array, history_rows: int) -> _Flat:
    if history_rows:
        state, path = record(solver, problem, start, history_rows)
    else:
        state, path = run(solver, problem, start), None
    x, value, status = polished(solver, problem, state)
    # The polish is part of the last step, or is the only one if it moved the start.
    steps = jnp.maximum(state.steps, jnp.any(x != state.x) & (solver.max_steps > 0))
    if path is not None:
        ended = jnp.arange(history_rows) >= steps
        path = History(jnp.where(ended[:, None], x, path.x), jnp.where(ended, value, path.value))
    if problem.bounds is not None:
        lower, upper = problem.bounds
        status = jnp.where(jnp.all(lower <= upper), status, Status.BAD_DATA).astype(status.dtype)
    on_kink = jnp.asarray(getattr(state, "on_kink", False))
    return _Flat(x, value, status, steps, path, status == Status.CONVERGED, on_kink)
