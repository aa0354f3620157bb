"""One compiled, differentiable solve for each distinct program."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit.arrays import as_pytree, static
from jaxfit.backend.compile import blocking_jit, cached, subroutine
from jaxfit.backend.tracing.l1 import l1_weights, with_level_zeros
from jaxfit.backend.tracing.poles import poles
from jaxfit.backend.tracing.program import Program
from jaxfit.backend.unpickling import opens_whole
from jaxfit.drivers.control import Memory, Watched, as_words, owner_of, resumed
from jaxfit.drivers.implicit import Posed, differentiable
from jaxfit.drivers.loop import History, record, resume
from jaxfit.drivers.polish import polished
from jaxfit.drivers.tiles import tiled_under_vmap, where_needed
from jaxfit.solve.arguments import traced_with
from jaxfit.solve.finishing import polished_in_halves, run_again_nearby
from jaxfit.solve.jacobians import operator_at
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.operators import LargeProblem
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status

_MOST_CHEAP_PARAMETERS = 24  # whose Hessian takes no more products than conjugate gradients do


@opens_whole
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
        aux: With `has_aux`, the function's second output at `x`.
        memory: The solver's state, from which this solution can be resumed.
        parts: With `has_aux`, how many arrays the function's first output holds.
    """

    x: Any
    value: Array
    status: Array
    steps: Array
    history: History | None = None
    squares: bool | None = static(None)
    aux: Any = None
    memory: Memory | None = field(default=None, repr=False)
    parts: int = field(default=0, repr=False, metadata={"static": True})

    @property
    def success(self) -> Array:
        """Whether `x` is stationary."""
        return self.status == Status.CONVERGED


class Inputs(NamedTuple):
    """The values that a traced function reads, besides x."""

    scalars: Any
    arguments: list[Any]
    captured: list[Any]


class Plan(NamedTuple):
    """What selects the compiled program."""

    squares: bool
    program: Program
    history_rows: int
    batch_program: Program | None = None
    projection: Program | None = None
    l1: bool = False  # whether the solver is told of the program's ℓ1 terms
    jacobian: str = "dense"
    # The settings of a careful solver that take turns. The second runs only if the first is unsure.
    attempts: tuple[Literal["fast", "own"], ...] = ("own",)


class Given(NamedTuple):
    """What defines the problem, and so has a derivative."""

    inputs: Inputs
    bounds: Any
    projection: Any = None  # its `Inputs`


class Settings(NamedTuple):
    """What only steers the search."""

    solver: Any
    key: Any = None
    batch: Any = None  # the `Inputs` of the objective on a mini-batch
    layout: Any = None  # of a sparse Jacobian
    memory: Memory | None = None
    watcher: Any = None  # the number of a callback


class _Flat(NamedTuple):
    """A `Solution` on the flat vector."""

    x: Array
    value: Array
    status: Array
    steps: Array
    history: History | None
    success: Array
    on_kink: Array
    words: Array  # of the solver's memory


def split(
    function: Callable[..., Any], x0: Any, args: tuple[Any, ...], has_aux: bool = False
) -> tuple[Program, Inputs]:
    traced, arguments = traced_with(function, x0, args, has_aux)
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
            f"objective must return one real scalar, not {found}: sum it, or use least_squares, "
            "or pass has_aux=True"
        )
    return outputs[0].reshape(())


@cached
def compiled_solve(plan: Plan) -> Callable[[Any, Given, Settings], Solution]:
    """The solve from x0. Whatever the function captures is `Given`, so it can be differentiated."""

    @blocking_jit()
    def solve(x0: Any, given: Given, settings: Settings) -> Solution:
        start, unravel = ravel_pytree(x0)
        pose, owners = functools.partial(_pose, plan, start, unravel), []

        def attempt(fast: bool, given: Given, rest: tuple[Array, Settings]) -> _Flat:
            start, settings = rest
            problem = _problem(plan, start, unravel, given, settings)
            end, state = (_fast_search if fast else _search)(
                plan, problem, start, unravel, settings
            )
            owners.append(owner_of(settings.solver, state))
            return end

        def search(given: Given, rest: tuple[Array, Settings]) -> _Flat:
            first, *later = (functools.partial(attempt, name == "fast") for name in plan.attempts)
            end = tiled_under_vmap(first)(given, rest)
            for again in later:
                end = where_needed(again)(~end.success, end, given, rest)
            return end

        given = given._replace(bounds=flat_bounds(given.bounds))
        end = differentiable(search, pose, plan.squares)(given, (start, settings))
        history = end.history and History(jax.vmap(unravel)(end.history.x), end.history.value)
        fields = unravel(end.x), end.value, end.status, end.steps, history, plan.squares
        return Solution(*fields, memory=Memory(words=end.words, owner=owners[0]))

    return solve


def _pose(plan: Plan, like: Array, unravel: Callable[[Array], Any], given: Given) -> Posed:
    function = on_flat(plan.program, given.inputs, unravel, plan.squares, forward=False)
    l1 = project = None
    if plan.l1:
        function, l1 = _with_l1(plan.program, given.inputs, like, unravel)
    if plan.projection is not None:
        project = on_flat(plan.projection, given.projection, unravel, squares=True, forward=False)
    return Posed(function, given.bounds, l1, project)


def _with_l1(
    program: Program, inputs: Inputs, like: Array, unravel: Callable[[Array], Any]
) -> tuple[Callable[[Array], Array], Array]:
    """The objective, whose ℓ1 terms have no slope at zero, and their weights."""
    arrays = [*inputs.arguments, *inputs.captured]
    weights = l1_weights(program, inputs.scalars, like, unravel, arrays)
    program = with_level_zeros(program, len(jax.tree.leaves(unravel(like))))
    level = on_flat(program, inputs, unravel, squares=False, forward=False)

    def function(x: Array) -> Array:
        # A negative weight makes no minimum at zero, so it keeps the slope of one side.
        return level(x) + jnp.sum(jnp.where((x == 0) & (weights < 0), weights * x, 0))

    return function, jnp.maximum(weights, 0)


def _problem(
    plan: Plan, start: Array, unravel: Callable[[Array], Any], given: Given, settings: Settings
) -> Any:
    """The problem as its solver sees it."""
    if not plan.squares:
        function, bounds, l1, project = _pose(plan, start, unravel, given)
        batches = _batches(plan.batch_program, settings.batch, given.inputs.arguments, unravel)
        data = sum(array.size for array in (*given.inputs.arguments, *given.inputs.captured))
        dear = start.size > _MOST_CHEAP_PARAMETERS and data > 10 * start.size
        return Objective(
            function, unravel, bounds, settings.key, *batches, l1=l1, project=project, dear=dear
        )
    forward = plan.jacobian in ("dense", "sparse")
    function = on_flat(plan.program, given.inputs, unravel, squares=True, forward=forward)
    count = jax.eval_shape(function, start).size
    if plan.jacobian == "dense":
        mask = poles(plan.program, tuple(leaf.shape for leaf in jax.tree.leaves(unravel(start))))
        marked = jnp.asarray(mask) if mask.any() else None
        return Residuals(function, count, bounds=given.bounds, poles=marked)
    at = operator_at(plan.jacobian, settings.layout, function)
    return LargeProblem(
        function=function, count=count, at=subroutine(lambda x: at(x)), bounds=given.bounds
    )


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


def _search(
    plan: Plan, problem: Any, start: Array, unravel: Callable[[Array], Any], settings: Settings
) -> tuple[_Flat, Any]:
    """The end of the solve, and the solver's last state."""
    solver, rows = settings.solver, plan.history_rows
    state = solver.init(problem, start)
    if settings.memory is not None:
        value = _value(problem, start)
        solver, state = resumed(solver, state, settings.memory, value, problem.bounds)
    first = jnp.maximum(state.steps, 0)
    watcher = settings.watcher
    stepper: Any = solver if watcher is None else Watched(solver, watcher, unravel)
    if rows:
        state, path = record(stepper, problem, state, rows)
    else:
        state, path = resume(stepper, problem, state), None
    if plan.squares:
        state = solver.vouched(problem, state)
    finish = polished_in_halves if plan.l1 else run_again_nearby if plan.projection else polished
    x, value, status = finish(solver, problem, state)
    # The polish is part of the last step, or is the only one if it moved the start.
    steps = jnp.maximum(state.steps, jnp.any(x != state.x) & (solver.max_steps > 0))
    if path is not None:
        ended = jnp.arange(rows) >= steps - first
        path = History(jnp.where(ended[:, None], x, path.x), jnp.where(ended, value, path.value))
    if problem.bounds is not None:
        lower, upper = problem.bounds
        status = jnp.where(jnp.all(lower <= upper), status, Status.BAD_DATA).astype(status.dtype)
    on_kink, success = jnp.asarray(getattr(state, "on_kink", False)), status == Status.CONVERGED
    return _Flat(x, value, status, steps, path, success, on_kink, as_words(state)), state


def _fast_search(
    plan: Plan, problem: Any, start: Array, unravel: Callable[[Array], Any], settings: Settings
) -> tuple[_Flat, Any]:
    """`_search` in the fast setting, which succeeds only where the careful one would agree."""
    solver, plain = settings.solver, replace(problem, finite_difference_fallback=False)
    end, state = _search(plan, plain, start, unravel, settings._replace(solver=solver.hurried()))
    sure = end.success & solver.is_sure(problem, state, start)
    end = end._replace(success=sure, status=jnp.where(sure, end.status, np.int32(Status.RUNNING)))
    if "own" in plan.attempts:  # whose end has to fit the same arrays
        state = jax.eval_shape(functools.partial(solver.init, problem), start)
        end = end._replace(words=jnp.zeros_like(jax.eval_shape(as_words, state)))
    return end, state


def _value(problem: Any, x: Array) -> Array:
    if isinstance(problem, Objective):
        return problem.cost(x)
    return problem.linearise(x, careful=False).norms[-1] ** 2 / 2
