"""The linear model ‖r + Jδ‖ of a problem too large for a dense factorisation.

Like the forms in `linalg`, each works on unit columns and a unit r, so the steps are the same.
None decides rank. A least ridge takes its place, and leaves undetermined directions alone.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import pytree_class, static
from jaxfit.backend.devices import on_cpu
from jaxfit.krylov import column_norms, conjugate_gradients
from jaxfit.linalg import Solved, in_turn, matmul, norm
from jaxfit.solvers.residuals import ProblemDefaults

Function = Callable[[Array], Array]

# How far conjugate gradients reduce the gradient for a step, and for the test of convergence.
_STEP_TOLERANCE, _TEST_TOLERANCE = 0.02, 1e-7


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """[J r], with J known by its products."""

    norms: Array  # (p + 1,): ‖Jᵢ‖, then ‖r‖
    residual: Array  # (n,)
    gradient: Array  # (p,): Jᵀr

    # Whether a second solve costs little beside J itself, so that steps are worth accelerating.
    solves_cheaply: ClassVar[bool] = False

    @abstractmethod
    def times(self, step: Array) -> Array:
        """Ju."""

    @abstractmethod
    def transposed(self, residual: Array) -> Array:
        """Jᵀv."""

    @abstractmethod
    def invert(self, free: Array, ridge: Array, b: Array, tolerance: float) -> tuple[Array, Array]:
        """u = (JᵀJ + ridge)⁻¹b on the `free` parameters, and how far bᵀu may fall short."""

    @property
    def least_ridge(self) -> float:
        """Under a smaller one, rounding in a singular direction would pass for a slope."""
        return max(float(jnp.finfo(self.norms.dtype).eps) ** 1.3, 64 * sys.float_info.epsilon)

    @property
    def faithful(self) -> Array | bool:
        """Whether J is the Jacobian, as it is not if a pattern has missed some entries."""
        return True

    def row_norms(self, free: Array) -> Array:
        """Of J's `free` columns, roughly."""
        return column_norms(lambda u: self.times(u * free), free.size, self.residual)

    def with_residual(self, residual: Array) -> Self:
        return replace(self, residual=residual, gradient=self.transposed(residual))

    def decrease(self, step: Array) -> Array:
        """‖r‖² − ‖r + Ju‖²."""
        return -2 * jnp.sum(self.gradient * step) - jnp.sum(self.times(step) ** 2)

    def shifted(self, step: Array) -> Self:
        """The same model with r + Ju for r."""
        return self.with_residual(self.residual + self.times(step))

    def solve(self, free: Array, ridge: Array | float = 0.0) -> Solved:
        """A step that is good enough to try. Its offset is at most the undamped one."""
        step = self._step(free, ridge + jnp.full(free.shape, self.least_ridge), _STEP_TOLERANCE)[0]
        return _solved(step, jnp.sqrt(jnp.abs(jnp.sum(step * self.gradient))), free)

    def invert_each(self, free: Array, ridge: Array, rows: Array, tolerance: float) -> Any:
        """`invert` for each of several right sides."""
        return jax.lax.map(lambda b: self.invert(free, ridge, b, tolerance), rows)

    def inverse_form(self, free: Array, ridge: Array, b: Array) -> Array:
        """bᵀ(JᵀJ + ridge)⁻¹b, roughly."""
        return jnp.sum(b * self.invert(free, ridge + self.least_ridge, b, _STEP_TOLERANCE)[0])

    def undamped(self, free: Array) -> Solved:
        """The Gauss–Newton step, with an offset that can be trusted to be small only if it is."""
        ridge, eps = jnp.full(free.shape, self.least_ridge), jnp.finfo(self.norms.dtype).eps
        step, shortfall = self._step(free, ridge, max(_TEST_TOLERANCE, 1000 * float(eps)))
        gain, length = jnp.abs(jnp.sum(step * self.gradient)), norm(step)
        # Where even the least ridge holds the step back, going further along it would gain more.
        along = (gain - 8 * eps * length) / (norm(self.times(step)) + eps**0.83 * length)
        return _solved(step, jnp.maximum(jnp.sqrt(gain + shortfall), jnp.fmax(along, 0)), free)

    def _step(self, free: Array, ridge: Array, tolerance: float) -> tuple[Array, Array]:
        return self.invert(free, ridge.astype(self.norms.dtype), -self.gradient, tolerance)


def _solved(step: Array, offset: Array, free: Array) -> Solved:
    nothing: Any = None
    return Solved(step, nothing, offset, jnp.sum(free, dtype=step.dtype), jnp.zeros_like(free))


def reciprocal(norms: Array) -> Array:
    return jnp.where(norms > 0, 1 / norms, 0)


@pytree_class
class Wide(Operator):
    """Few residuals: J by reverse mode, and steps from the dual system of n equations."""

    matrix: Array  # (n, p)
    solves_cheaply = True

    @classmethod
    def at(cls, function: Function, x: Array) -> Self:
        residual, pull = jax.vjp(function, x)
        # On a CPU one row at a time is quicker, since it stays in cache.
        with jax.disable_jit(False):
            identity = jnp.eye(residual.size, dtype=x.dtype)
            (matrix,) = jax.lax.map(pull, identity) if on_cpu() else jax.vmap(pull)(identity)
        norms = jnp.append(norm(matrix), norm(residual))
        units = reciprocal(norms)
        model = cls(norms=norms, residual=residual, gradient=x, matrix=matrix * units[:-1])
        return model.with_residual(residual * units[-1])

    def times(self, step: Array) -> Array:
        return matmul(self.matrix, step)

    def transposed(self, residual: Array) -> Array:
        return matmul(residual, self.matrix)

    def invert(self, free: Array, ridge: Array, b: Array, tolerance: float) -> tuple[Array, Array]:
        plain = jnp.where(free, b / ridge, 0)
        return plain - self._fitting(free, ridge, self.times(plain)), jnp.zeros((), b.dtype)

    def _step(self, free: Array, ridge: Array, tolerance: float) -> tuple[Array, Array]:
        step = self._fitting(free, ridge.astype(self.norms.dtype), -self.residual)
        return step, jnp.zeros((), step.dtype)

    def _fitting(self, free: Array, ridge: Array, target: Array) -> Array:
        """WJᵀ(JWJᵀ + I)⁻¹·target, with W = 1/ridge. QR spares it the square of the condition."""
        roots = jnp.where(free, jax.lax.rsqrt(ridge), 0)
        stacked = jnp.vstack([(self.matrix * roots).T, jnp.eye(target.size, dtype=target.dtype)])
        basis, factor = in_turn(jnp.linalg.qr, stacked)
        solve = jax.lax.linalg.triangular_solve
        target = in_turn(solve, factor, target, left_side=True, transpose_a=True)
        return roots * matmul(basis[: roots.size], target)


@pytree_class
class MatrixFree(Operator):
    """J is never formed. Conjugate gradients solve, preconditioned by estimated column norms."""

    x: Array
    function: Function = static(abs)

    @classmethod
    def at(cls, function: Function, x: Array) -> Self:
        residual, pull = jax.vjp(function, x)
        norms = jnp.append(column_norms(lambda v: pull(v)[0], residual.size, x), norm(residual))
        units = reciprocal(norms)
        residual *= units[-1]
        gradient = pull(residual)[0] * units[:-1]
        return cls(norms=norms, residual=residual, gradient=gradient, x=x, function=function)

    def times(self, step: Array) -> Array:
        return jax.jvp(self.function, (self.x,), (step * reciprocal(self.norms[:-1]),))[1]

    def transposed(self, residual: Array) -> Array:
        return jax.vjp(self.function, self.x)[1](residual)[0] * reciprocal(self.norms[:-1])

    def invert(self, free: Array, ridge: Array, b: Array, tolerance: float) -> tuple[Array, Array]:
        forward = jax.linearize(self.function, self.x)[1]
        backward = jax.linear_transpose(forward, self.x)
        units = jnp.where(free, reciprocal(self.norms[:-1]), 0)

        def normal(u: Array) -> Array:
            return units * backward(forward(units * u))[0] + ridge * u

        found = conjugate_gradients(normal, jnp.where(free, b, 0), tolerance, 1 + ridge)
        return found.solution, jnp.where(found.settled, 0, jnp.sum(found.remainder**2 / ridge))


@dataclass(frozen=True, kw_only=True)
class LargeProblem(ProblemDefaults):
    """The `LeastSquaresProblem` whose linearisation at x is the `Operator` `at(x)`."""

    function: Function
    count: int
    at: Callable[[Array], Operator]

    def blank_operator(self, x: Array) -> Operator:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(self.at, x))

    def linearise(self, x: Array, careful: bool) -> Any:
        return self.at(x)

    def second_derivative(self, x: Array, velocity: Array) -> Array:
        """r″ along `velocity`."""

        def slope(x: Array) -> Array:
            return jax.jvp(self.function, (x,), (velocity,))[1]

        second = jax.jvp(slope, (x,), (velocity,))[1]
        return jnp.where(jnp.isfinite(second), second, 0)
