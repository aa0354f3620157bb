"""Where a least-squares solve stands, and the sizes that its step and its tests measure by."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.linalg import Linearisation, Solved, norm, total
from jaxfit.solvers.kinks import Bundle, Planes
from jaxfit.solvers.pins import Pins
from jaxfit.solvers.protocol import LeastSquaresProblem
from jaxfit.solvers.trail import Trail


class DescentState(NamedTuple):
    x: Array
    least_norm: Array  # of r so far; at x it may be larger by rounding
    steps: Array
    status: Array
    model: Any  # [J r] at x: a `Linearisation`, or an `Operator` if the problem is large
    newton: Solved  # its undamped solution, with the parameters that bounds hold left out
    scale: Array  # D: a running maximum of the column norms
    trial: Array
    predicted: Array  # the relative decrease of ‖r‖² expected at `trial`
    control: Array
    rejections: Array  # in a row
    least_offset: Array  # since the objective last fell measurably
    idle: Array  # steps since the last progress
    trail: Trail | None  # in the careful setting, and for a large problem
    bundle: Bundle | None  # in the careful setting, unless the problem is known to be smooth
    pins: Pins | None  # likewise, if the problem has rows to spare and can weigh them

    @property
    def value(self) -> Array:
        return self.least_norm**2 / 2

    @property
    def is_large(self) -> bool:
        """Whether `model` is an `Operator`, which takes neither setting's tests of rank."""
        return self.newton.inverse is None

    @property
    def on_kink(self) -> Array | bool:
        """Whether x is stationary only by a mean of the slopes around it."""
        return self.bundle is not None and self.bundle.on_kink


def free_parameters(
    problem: LeastSquaresProblem, state: DescentState, planes: Planes | None
) -> Array:
    """The parameters that have an effect, and that no bound holds."""
    free = state.model.norms[:-1] > 0
    if problem.bounds is None:
        return free
    gradient = state.model.gradient
    if state.bundle is not None and planes is not None:
        gradient += planes.slope(state.bundle.weights * state.bundle.active)
    lower, upper = problem.bounds
    return free & ~((state.x <= lower) & (gradient >= 0) | (state.x >= upper) & (gradient <= 0))


def typical_residual(problem: LeastSquaresProblem, state: DescentState) -> Array:
    """The size of a typical residual."""
    spare = jnp.maximum(problem.count - len(state.x), 1).astype(state.x.dtype)
    noise = state.model.norms[-1] * jax.lax.rsqrt(spare)
    return noise if problem.noise is None else jnp.minimum(noise, problem.noise)


def step_unit(model: Linearisation) -> Array:
    """‖r‖/‖Jᵢ‖, which turns a step on unit columns into a change of x."""
    return jnp.where(model.norms[:-1] > 0, model.norms[-1] / model.norms[:-1], 1)


def damping_weights(state: DescentState) -> Array:
    """D on unit columns, kept small enough to square."""
    norms = state.model.norms[:-1]
    largest = jnp.finfo(norms.dtype).max ** 0.25
    return jnp.where(norms > 0, jnp.minimum(state.scale / norms, largest), 1)


def rounding(problem: LeastSquaresProblem, state: DescentState, ulps: float = 2) -> Array:
    """The change in r when the data and each parameter move by a few units in the last place."""
    terms = jnp.abs(state.x) * state.model.norms[:-1]
    # Among many parameters the errors add as at random, and their plain sum would hide progress.
    terms = (4 * norm(terms) if state.is_large else total(terms)) + problem.magnitude
    # Parameters that run off to huge, cancelling values must not excuse a bad fit.
    most = jnp.where(problem.magnitude > 0, 1e-4 * problem.magnitude, jnp.inf)
    error = jnp.minimum(ulps * jnp.finfo(terms.dtype).eps * terms, most)
    if problem.precision is None or ulps < 1:
        return error
    # The function's own noise is measured, so it needs a smaller margin than rounding does.
    return jnp.maximum(error, (2 * ulps) ** 0.5 * problem.precision * problem.magnitude)


def relative_slack(problem: LeastSquaresProblem, state: DescentState) -> Array:
    """The relative rounding error of ‖r‖²."""
    summing = 8 + jnp.sqrt(jnp.asarray(problem.count, state.x.dtype)) / 4
    return rounding(problem, state) / state.model.norms[-1] + summing * jnp.finfo(state.x.dtype).eps
