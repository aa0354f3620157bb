"""What a driver may assume of a solver, and a solver of its problem."""

from typing import Any, Protocol

from jax import Array

from jaxfit.linalg import Linearisation


class State(Protocol):
    """A pytree of arrays with at least these fields."""

    @property
    def x(self) -> Array:
        """The best point so far, as a flat vector."""

    @property
    def value(self) -> Array:
        """The objective at `x`."""

    @property
    def steps(self) -> Array:
        """Trials so far; −1 if evaluating the start is left to the first `step`."""

    @property
    def status(self) -> Array:
        """A `Status`, as an integer."""


class Solver(Protocol):
    """Two pure functions. Drivers own the loop, and never step a finished state.

    A solver may name another as its `polish`, and a third as its `fallback`:
    `drivers.polish` says when they run.
    """

    @property
    def max_steps(self) -> int: ...

    def init(self, problem: Any, x: Array) -> State: ...

    def step(self, problem: Any, state: Any) -> State: ...


class LeastSquaresProblem(Protocol):
    """Minimise ½‖r(x)‖² within bounds. A solver sees r only through its linearisation.

    So a problem is free to hold its Jacobian J in any form, or never to form it.
    """

    @property
    def count(self) -> Array | int:
        """How many residuals are real, not padding or masked."""

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """`(lower, upper)`, each of shape (p,), or None."""

    @property
    def magnitude(self) -> Array | float:
        """The norm of the data inside the residuals, or zero if unknown."""

    @property
    def linear(self) -> Array | None:
        """A mask of the parameters that r is known to be affine in, or None."""

    @property
    def poles(self) -> Array | None:
        """A mask of the parameters at whose zero r has a pole, or None."""

    @property
    def noise(self) -> Array | None:
        """The size of a typical residual, where outliers make ‖r‖ overstate it, or None."""

    @property
    def precision(self) -> Array | None:
        """The error of r as a part of `magnitude`, where that exceeds rounding, or None."""

    def blank_operator(self, x: Array) -> Any:
        """If `linearise` gives an `Operator`, one of zeros. Otherwise None."""

    def weighable_rows(self, x: Array) -> int:
        """How many `factors` `evaluated_at` takes: one for each residual, or none."""

    def evaluated_at(
        self, x: Array, factors: Array | None
    ) -> tuple[LeastSquaresProblem, Array | None]:
        """The problem with its residuals times `factors`, and the columns of [J r] if it has them.

        It may keep those, so that `curvature` need not compute them again.
        """

    def is_smooth(self, x: Array) -> bool:
        """Whether r is known to have no kinks, which saves looking for them. x gives the shape."""

    def linearise(self, x: Array, careful: bool) -> Linearisation:
        """[J r] at x, as a QR factor if `careful`, and otherwise as normal equations."""

    def curvature(self, x: Array, velocity: Array, norms: Array) -> Array:
        """Jᵀr″ on columns divided by `norms`, with r″ the second derivative along `velocity`.

        Zero is allowed, and turns geodesic acceleration off.
        """
