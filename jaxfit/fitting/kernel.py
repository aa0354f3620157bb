"""The compiled heart of one fit: its residuals going in, and its summary coming out."""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import Work
from jaxfit.backend.devices import on_cpu
from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.backend.tracing.program import Program
from jaxfit.fitting.model import Curve
from jaxfit.fitting.parameters import Parameters
from jaxfit.fitting.reweighting import POISSON, derivatives, poisson, robust
from jaxfit.linalg import Triangle
from jaxfit.losses import ROBUST
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.solvers.descent import DescentState, rounding
from jaxfit.solvers.protocol import LeastSquaresProblem, Solver
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status
from jaxfit.uncertainty import errors

# A robust loss has three more fixed parameters: its cutoff, a limit on |y|, and `uniform`.
TUNING = 3
# The losses with kinks, which have a solver of their own and no fast setting.
NORMS = {"l1": 1, "linf": np.inf}
FLOAT32_DOUBT = 0.02  # standard errors


class Pass(NamedTuple):
    """One way to attempt a fit."""

    loss: str
    careful: bool
    mend: bool
    max_steps: int
    tolerance: float = LevenbergMarquardt.tolerance
    damping: float = LevenbergMarquardt.damping
    sigma_given: bool = False  # so a robust loss need not estimate its scale

    @property
    def settings(self) -> tuple[Any, ...]:
        """The fields that can change without compiling."""
        return self.max_steps, self.tolerance, self.damping


class Kernel(NamedTuple):
    """What selects a compiled program, apart from the shapes of its arguments.

    Its methods take `settings` (those of a `Pass`, then the program's scalars) and one
    fit's `controls` (the start of every parameter, then any lower and upper bounds).
    """

    program: Program
    size: int  # the model's parameters, fixed ones included
    free: tuple[int, ...]
    bounded: bool
    loss: str
    careful: bool
    mend: bool
    cpu: bool  # this and `work` decide how it is compiled
    work: Work = "bulk"

    @classmethod
    def of(cls, curve: Curve, parameters: Parameters, how: Pass) -> Self:
        names, free, _, bounds, *_ = parameters
        return cls(curve.program, len(names), free, bounds is not None, *how[:3], on_cpu())

    def split(self, vector: Array) -> tuple[Array, Array]:
        """The settings and the controls, from one vector that holds both."""
        controls = self._tuned_size + 2 * self.size * self.bounded
        return vector[:-controls], vector[-controls:]

    def solver(self, settings: Any) -> Solver:
        max_steps, tolerance, damping = settings[:3]
        if self.loss in NORMS:
            from jaxfit.linear.successive import SuccessiveLinear  # kept out of a plain fit's start

            return SuccessiveLinear(p=NORMS[self.loss], max_steps=max_steps)
        return LevenbergMarquardt(
            careful=self.careful, max_steps=max_steps, tolerance=tolerance, damping=damping
        )

    def start(self, controls: Array) -> Array:
        return self._free(controls[: self.size])

    def bounds(self, controls: Array) -> tuple[Array, Array] | None:
        if not self.bounded:
            return None
        return self._free(controls[-2 * self.size : -self.size]), self._free(controls[-self.size :])

    def linear(self) -> Array | None:
        affine = affine_inputs(self.program, self.free)
        return jnp.array([i in affine for i in self.free]) if affine else None

    def noise(self, controls: Array) -> Array | None:
        return controls[self.size] if self.loss in ROBUST else None

    def residuals(
        self,
        settings: Array,
        controls: Array,
        inputs: Sequence[Array],
        y: Array,
        roots: Array | None,
    ) -> Residuals:
        """The problem roots·(model − y). A point whose root weight is zero may hold anything."""
        weigh = functools.partial(weighted_by, roots, y.shape)
        count = y.size if roots is None else jnp.sum(jnp.broadcast_to(roots > 0, y.shape))
        loss: Any = None
        if self.loss in ROBUST:
            cutoff, limit, uniform = controls[self.size : self._tuned_size]
            limit = limit if roots is None else limit / roots
            y, loss = (
                jnp.clip(y, -limit, limit),
                functools.partial(robust, self.loss, cutoff, uniform),
            )
        sizes = jnp.abs(weigh(y))
        if self.loss in POISSON:  # whose function is the rate itself, which y would round
            loss, sizes, y = (
                functools.partial(poisson, self.loss, sizes),
                jnp.sqrt(sizes),
                jnp.zeros_like(y),
            )

        def function(x: Any) -> Array:
            return weigh(self._predict(settings, controls, inputs, x).astype(y.dtype) - y)

        # A lower bound on the norm that needs no squares, which could overflow.
        magnitude = sizes.sum() / jnp.sqrt(jnp.maximum(count, 1).astype(y.dtype))
        return Residuals(
            function,
            count,
            bounds=self.bounds(controls),
            magnitude=magnitude,
            separate=True,
            finite_difference_fallback=self.mend,
            linear=self.linear(),
            loss=loss,
            noise=self.noise(controls),
        )

    def measure(
        self,
        settings: Array,
        controls: Array,
        inputs: Sequence[Array],
        y: Array,
        roots: Array | None,
    ) -> tuple[Array, Array]:
        """|r| at the start, and the sums that `spread_of` needs for a robust loss."""
        weigh = functools.partial(weighted_by, roots, y.shape)
        predicted = self._predict(settings, controls, inputs, self.start(controls))
        predicted = lax.optimization_barrier(predicted.astype(y.dtype))
        r, used = weigh(predicted - y), weigh(jnp.ones_like(y)) > 0
        _, psi, bend = derivatives(self.loss, r, controls[self.size])
        bend = jnp.where(used, bend, 0)
        sums = [
            term.sum()
            for term in (used, r * r, psi * psi, bend, bend * bend, used & (weigh(y) == 0))
        ]
        return jnp.abs(r), jnp.array([jnp.abs(weigh(predicted)).max(), *sums])

    @property
    def _tuned_size(self) -> int:
        return self.size + TUNING * (self.loss in ROBUST)

    def _predict(self, settings: Array, controls: Array, inputs: Sequence[Array], x: Any) -> Array:
        moving = dict(zip(self.free, x, strict=True))
        values = [moving[i] if i in moving else controls[i] for i in range(self.size)]
        return self.program(settings[3:], [*values, *inputs], forward=True)[0]

    def _free(self, values: Array) -> Array:
        return values if len(self.free) == self.size else jnp.stack([values[i] for i in self.free])


def weighted_by(roots: Array | None, shape: tuple[int, ...], values: Array) -> Array:
    """roots·values, flattened, and zero at the points left out."""
    weighted = values if roots is None else jnp.where(roots > 0, roots * values, 0)
    return jnp.broadcast_to(weighted, shape).ravel()


class Spread(NamedTuple):
    """Statistics of the residuals under a robust loss."""

    median: np.ndarray  # of |r|
    largest_value: np.ndarray  # of the weighted model
    points: np.ndarray
    squares: np.ndarray  # Σr²
    influence: np.ndarray  # Σψ²
    bend: np.ndarray  # Σψ′
    bend_squared: np.ndarray
    zeros: np.ndarray  # in y


def spread_of(sizes: Any, sums: Any) -> np.ndarray:
    """A `Spread` on the last axis, from `Kernel.measure`. NumPy sorts ten times faster than XLA."""
    ordered, sums = np.sort(sizes), np.asarray(sums)
    # Points that are left out have zero residual, so they come first.
    count = np.maximum(sums[..., 1:2], 1).astype(int)
    middle = ordered.shape[-1] - count + (count - [1, 0]) // 2
    return np.concatenate(
        [np.take_along_axis(ordered, middle, -1).mean(-1, keepdims=True), sums], -1
    )


# Columns of a summary. After them come x, the unit errors, ‖Jᵢ‖ and the correlations.
STATUS, STEPS, NORM, ROUNDING, RANK, NOISE, ORIGIN, _VECTORS = range(8)


class Origin(IntEnum):
    """Where a fit's start came from."""

    GIVEN = 0
    SEARCH = 1
    RESCUE = 2
    MOVED = 3  # from a given start that failed or lost rank


# Runs a pass on some rows, from the given starts, and returns their summaries.
Runner = Callable[[Pass, np.ndarray, np.ndarray], np.ndarray]


class Fits(Protocol):
    """Data and a model, on which passes can be run. `starts` has a row for each of `rows`."""

    def run(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The summary of each solve."""

    def measure(self, how: Pass, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The `Spread` of the residuals at each start."""


def summarise(problem: LeastSquaresProblem, state: Any) -> Array:
    """All that a result needs, in one vector, because each array returned costs a transfer."""
    x, held = state.x, jnp.zeros(state.x.shape, bool)
    if problem.bounds is not None:
        held = (x <= problem.bounds[0]) | (x >= problem.bounds[1])
    if isinstance(state, DescentState):
        norms, solved, size = state.model.norms, state.newton, state.model.norms[-1]
        least = rounding(problem, state)
        # An exact fit is exact only to rounding. With no points to spare, the noise is infinite.
        misfit = jnp.maximum(jnp.maximum(size, least), 1e6 * jnp.finfo(x.dtype).tiny)
        noise = misfit * lax.rsqrt(problem.count - solved.rank)
    else:  # one of the `NORMS`, which has a rank but no errors
        model = Triangle.scale(Triangle.compress(state.columns))
        norms, solved, size = model.norms, model.solve(~held & (model.norms[:-1] > 0)), state.value
        least, noise = (
            jnp.finfo(x.dtype).eps * problem.magnitude * problem.count**0.5,
            size * jnp.nan,
        )
    status = state.status
    if x.dtype == np.float32:  # whose rounding can excuse a point that the noise would not
        doubt = jnp.maximum(solved.offset * size, least) > FLOAT32_DOUBT * noise
        status = jnp.where(doubt & (status == Status.CONVERGED), Status.ILL_CONDITIONED, status)
    stderr, correlation = errors(norms[:-1], solved, held)
    head = [status, state.steps, size, least, solved.rank, noise, jnp.zeros_like(size)]
    pairs = correlation.reshape(-1, *x.shape[1:])
    return jnp.concatenate([jnp.stack(head, dtype=x.dtype), x, stderr, norms[:-1], pairs])


def summary_width(free: int) -> int:
    return _VECTORS + free * (free + 3)


class Vectors(NamedTuple):
    """Views of the per-parameter parts of summaries, which lie along the last axis."""

    x: np.ndarray
    unit_stderr: np.ndarray
    norms: np.ndarray
    correlation: np.ndarray

    @classmethod
    def of(cls, summary: Any, free: int) -> "Vectors":
        parts = summary[..., _VECTORS:].reshape(*summary.shape[:-1], free + 3, free)
        return cls(parts[..., 0, :], parts[..., 1, :], parts[..., 2, :], parts[..., 3:, :])
