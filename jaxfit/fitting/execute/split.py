"""A solver whose steps are traced apart from the model, so that all models share that trace."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxfit.backend.compile import subroutine
from jaxfit.fitting.execute.frugal import with_few_calls
from jaxfit.fitting.execute.kernel import Kernel, summarise
from jaxfit.solvers.residuals import Linearised, ProblemDefaults, Residuals


class SplitSolver(NamedTuple):
    """`solver` in the fast setting, where a step reads nothing of the model but [J r]."""

    solver: Any

    @property
    def max_steps(self) -> int:
        return self.solver.max_steps

    def init(self, problem: Any, x: Array) -> Any:
        return _init(self.solver, _without_model(problem), x)

    def step(self, problem: Any, state: Any) -> Any:
        if problem.precision is not None and isinstance(problem, Residuals):
            problem = with_few_calls(problem, state)
        linearisation = problem.linearise(state.trial, careful=False)
        return _step(self.solver, _without_model(problem, linearisation), state)


def solver_of(kernel: Kernel, settings: Array) -> Any:
    solver = kernel.solver(settings)
    return solver if kernel.careful else SplitSolver(solver)


def packed_estimates(problem: Any, state: Any) -> Array:
    """`summarise`, from one trace for all models."""
    return _summarise(_without_model(problem), state)


def _without_model(problem: Any, linearisation: Any = None) -> Linearised:
    facts = {f.name: getattr(problem, f.name) for f in dataclasses.fields(ProblemDefaults)}
    return Linearised(count=problem.count, linearisation=linearisation, **facts)


_init = subroutine(lambda solver, problem, x: solver.init(problem, x))
_step = subroutine(lambda solver, problem, state: solver.step(problem, state))
_summarise = subroutine(summarise)
