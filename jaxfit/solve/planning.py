"""From the user's arguments to a `Plan`, and the call of its program."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.flatten_util import ravel_pytree

from jaxfit import solvers
from jaxfit.arrays import is_float64_on, is_traced
from jaxfit.backend.compile import is_eager
from jaxfit.backend.devices import one_blas_thread
from jaxfit.backend.tracing.l1 import l1_path
from jaxfit.backend.tracing.program import Program
from jaxfit.drivers.control import watching
from jaxfit.solve.arguments import first_rows, start_and_bounds
from jaxfit.solve.compiled import (
    Given,
    Inputs,
    Plan,
    Settings,
    Solution,
    compiled_solve,
    on_flat,
    split,
)
from jaxfit.solve.jacobians import Choice, choose
from jaxfit.solvers.descent import Descent
from jaxfit.status import Status


def solve(
    solver: Any,
    function: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...],
    bounds: Any,
    history: bool,
    has_aux: bool,
    callback: Callable[..., Any] | None,
    key: Any = None,
    jacobian: Any = "auto",
) -> Solution:
    """`least_squares` if the solver is a `Descent`, and otherwise `minimize`."""
    x0, memory = (x0.x, x0.memory) if isinstance(x0, Solution) else (x0, None)
    x0, bounds = start_and_bounds(x0, bounds)
    program, inputs = split(function, x0, args, has_aux)
    plan, given = Plan(isinstance(solver, Descent), program, 0), Given(inputs, bounds)
    settings = Settings(solver, key, memory=memory)
    if not plan.squares:
        plan, given, settings = _for_minimiser(plan, given, settings, x0)
    if (batch_size := getattr(solver, "batch_size", None)) is not None:
        batch_program, batch = split(function, x0, first_rows(args, batch_size), has_aux)
        plan, settings = plan._replace(batch_program=batch_program), settings._replace(batch=batch)
    if history:
        if is_traced(settings.solver.max_steps):
            raise TypeError("history=True needs a known max_steps: make the solver inside the jit")
        plan = plan._replace(history_rows=int(settings.solver.max_steps) + 1)
    with watching(callback, x0, is_eager()) as watcher:
        settings = settings._replace(watcher=watcher)
        if plan.squares:
            solution = _least_squares(plan, x0, given, settings, jacobian)
        else:
            solution = compiled_solve(plan)(x0, given, settings)
    if not has_aux:
        return solution
    aux = function(solution.x, *args)[1]
    return dataclasses.replace(solution, aux=aux, parts=len(program.outputs))


def _for_minimiser(
    plan: Plan, given: Given, settings: Settings, x0: Any
) -> tuple[Plan, Given, Settings]:
    """Choose the solver if need be, and tell a proximal one of the ℓ1 terms or the projection."""
    solver = settings.solver
    projects = getattr(solver, "projection", None) is not None
    has_l1 = bool(l1_path(plan.program, len(jax.tree.leaves(x0)), with_abs=not projects))
    if solver is None:
        solver = solvers.Proximal() if has_l1 else solvers.LBFGS()
    solver.check(given.bounds, settings.key)
    if projects:
        if has_l1:
            raise ValueError(
                "an ℓ1 term cannot go with a projection: use bounds, or put the ℓ1 norm in the set"
            )
        # As a program, a new lambda compiles nothing, and what it captures has a derivative.
        projection, inputs = split(solver.projection, x0, ())
        if projection.modes and projection.modes.forward is None and is_float64_on():
            # In this mode, optax's simplex has a derivative only in float64.
            wide = jax.tree.map(lambda leaf: leaf.astype(float), x0)
            with contextlib.suppress(TypeError, ValueError):
                projection, inputs = split(solver.projection, wide, ())
        plan, given = plan._replace(projection=projection), given._replace(projection=inputs)
        solver = dataclasses.replace(solver, projection=None, polish=None)
    plan = plan._replace(l1=has_l1 and isinstance(solver, solvers.Proximal))
    return plan, given, settings._replace(solver=solver)


def _least_squares(
    plan: Plan, x0: Any, given: Given, settings: Settings, jacobian: Any
) -> Solution:
    def attempt(choice: Choice) -> Solution:
        if choice.form == "dense":
            return _dense(plan, x0, given, settings)
        solver = dataclasses.replace(settings.solver, careful=False)
        chosen = settings._replace(solver=solver, layout=choice.layout)
        with contextlib.nullcontext() if choice.form == "matrix-free" else one_blas_thread():
            return compiled_solve(plan._replace(jacobian=choice.form))(x0, given, chosen)

    solution = attempt(choice := form_of(plan.program, given.inputs, x0, jacobian))
    if choice.found and is_eager() and solution.status == Status.WRONG_PATTERN:
        return attempt(Choice("matrix-free"))
    return solution


def _dense(plan: Plan, x0: Any, given: Given, settings: Settings) -> Solution:
    """The default solver tries its fast setting first, unless its steps are watched or resumed."""
    solver, steered = settings.solver, settings.watcher is not None or settings.memory is not None
    if steered or not (isinstance(solver, solvers.LevenbergMarquardt) and solver.careful):
        return compiled_solve(plan)(x0, given, settings)
    if not is_eager():
        return compiled_solve(plan._replace(attempts=("fast", "own")))(x0, given, settings)
    # Here the careful setting need not even be traced until it is wanted.
    solution = compiled_solve(plan._replace(attempts=("fast",)))(x0, given, settings)
    if int(solution.status) == Status.CONVERGED:
        return solution
    return compiled_solve(plan)(x0, given, settings)


def form_of(program: Program, inputs: Inputs, x: Any, jacobian: Any) -> Choice:
    """How to hold the Jacobian of a traced function."""
    leaves = jax.tree.leaves(x)

    def function(flat: Any) -> Any:
        return on_flat(program, inputs, ravel_pytree(x)[1], squares=True, forward=False)(flat)

    like = jax.ShapeDtypeStruct((sum(leaf.size for leaf in leaves),), leaves[0].dtype)
    return choose(jacobian, function, like)
