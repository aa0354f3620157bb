"""The compiled heart of one fit: its residuals going in, and its estimates coming out."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.devices import on_cpu
from jaxfit.backend.tracing.affine import affine_inputs
from jaxfit.backend.tracing.poles import poles
from jaxfit.backend.tracing.program import Program
from jaxfit.fitting.checks import Scores, Terms, scores_of
from jaxfit.fitting.data.dataset import Points
from jaxfit.fitting.estimates import Estimates, pack
from jaxfit.fitting.model import Curve
from jaxfit.fitting.noise.base import ModelAt, Noise, weighted
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.problem import Problem
from jaxfit.linalg import Triangle
from jaxfit.solvers.descent_state import DescentState, rounding
from jaxfit.solvers.protocol import LeastSquaresProblem, Solver
from jaxfit.solvers.residuals import Residuals
from jaxfit.status import Status
from jaxfit.uncertainty import errors

FLOAT32_DOUBT = 0.02  # standard errors
_SOLVERS_ERROR = 3e-6  # as a part of the curve's variation
_CHECK, _PRECISION, _SOLVER_SETTINGS = 3, 4, 5  # two places in the settings, and their count


def pack_settings(options: SolveOptions, curve: Curve) -> list[float]:
    """The numbers that all fits share. They are one vector, as each array costs a transfer."""
    # Numerical derivatives cannot place a minimum more closely than their own error allows.
    tolerance = max(options.tolerance, curve.precision**0.5)
    solver = options.max_steps, tolerance, options.damping
    return [*solver, options.check, curve.precision, *curve.scalars.tolist()]


def pack_controls(
    problem: Problem, options: SolveOptions, rows: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """One vector for each fit: its start, any tuning of the loss, and any bounds."""
    tuning = options.tuning
    parts = [starts] if tuning is None else [starts, tuning.take(rows * (len(tuning) > 1), 0)]
    if problem.parameters.bounds is not None or options.held is not None:
        parts.extend(options.limits(problem.parameters, rows, starts))
    if not parts[1:]:
        return starts
    if len(rows) == 1 or any(part.strides[0] for part in parts):
        return np.concatenate(parts, 1)
    same = np.concatenate([part[:1] for part in parts], 1)  # which need be sent only once
    return np.broadcast_to(same, (len(rows), same.size))


class Kernel(NamedTuple):
    """What selects a compiled program, apart from the shapes of its arguments.

    Its methods take the vectors from `pack_settings` and `pack_controls`, and one fit's points,
    whose inputs end with the arrays that the model captured.
    """

    program: Program  # the model
    size: int  # the number of independent parameters
    free: tuple[int, ...]  # those that move
    bounded: bool
    noise: Noise
    careful: bool
    finite_difference_fallback: bool
    opaque: bool  # whether the model has noise of its own
    cpu: bool  # which changes how it is compiled

    @classmethod
    def of(cls, problem: Problem, options: SolveOptions) -> Self:
        return cls(
            program=problem.curve.program,
            size=len(problem.parameters.names),
            free=problem.parameters.free,
            bounded=problem.parameters.bounds is not None or options.held is not None,
            noise=options.noise.for_kernel(),
            careful=options.careful,
            finite_difference_fallback=options.finite_difference_fallback,
            opaque=problem.curve.opaque is not None,
            cpu=on_cpu(),
        )

    def split(self, vector: Array) -> tuple[Array, Array]:
        """The settings and the controls, from one vector that holds both."""
        controls = self.size + self.noise.tuning_size + 2 * self.size * self.bounded
        return vector[:-controls], vector[-controls:]

    def with_scalars(self, settings: Array, scalars: Array) -> Array:
        """The same settings for another trace of the model."""
        return jnp.append(settings[:_SOLVER_SETTINGS], scalars)

    def solver(self, settings: Array) -> Solver:
        max_steps, tolerance, damping = settings[:_CHECK]
        return self.noise.solver(self.careful, max_steps, tolerance, damping)

    def must_check(self, settings: Any) -> Any:
        return settings[_CHECK] > 0

    def start(self, controls: Array) -> Array:
        return self._free(controls[: self.size])

    def bounds(self, controls: Array) -> tuple[Array, Array] | None:
        if not self.bounded:
            return None
        return self._free(controls[-2 * self.size : -self.size]), self._free(controls[-self.size :])

    def linear(self) -> Array | None:
        affine = affine_inputs(self.program, self.free)
        return jnp.array([i in affine for i in self.free]) if affine else None

    def poles(self) -> Array | None:
        """Nothing is known of an opaque model, so any of its parameters may have one."""
        marked = poles(self.program, ((),) * self.size)[[*self.free]] | self.opaque
        return jnp.asarray(marked) if marked.any() else None

    def tuning(self, controls: Array) -> Array:
        return controls[self.size : self.size + self.noise.tuning_size]

    def residuals(self, settings: Array, controls: Array, points: Points) -> Residuals:
        """The solver's problem. A point whose weight is zero may hold anything."""
        _, y, sqrt_weights = points
        count = (
            y.size if sqrt_weights is None else jnp.broadcast_to(sqrt_weights > 0, y.shape).sum()
        )
        misfit = self.noise.misfit(y, sqrt_weights, self.tuning(controls))

        def function(x: Any) -> Array:
            model = self._model(settings, controls, y.dtype, x)
            curve = self.noise.effective_curve(model, points, self.tuning(controls))
            return weighted(sqrt_weights, y.shape, curve - misfit.target)

        return Residuals(
            function,
            count,
            bounds=self.bounds(controls),
            # This is a lower bound on the norm, which needs no squares that could overflow.
            magnitude=misfit.sizes.sum() / jnp.sqrt(jnp.maximum(count, 1).astype(y.dtype)),
            # Otherwise one call, or one loop, gives every column.
            separate=self.opaque or not (self.program.calls_host or self.noise.iterates),
            finite_difference_fallback=self.finite_difference_fallback,
            linear=self.linear(),
            poles=self.poles(),
            loss=misfit.reweight,
            noise=self.noise.typical_residual(self.tuning(controls)),
            precision=settings[_PRECISION] if self.opaque else None,
        )

    def measure(self, settings: Array, controls: Array, points: Points) -> tuple[Array, Array]:
        """|r| at the start; then the largest weighted model, the count, and the noise's sums."""
        inputs, y, sqrt_weights = points
        model = self._model(settings, controls, y.dtype, self.start(controls))
        mean = lax.optimization_barrier(model(inputs))
        r, ones, size = (
            weighted(sqrt_weights, y.shape, a) for a in (mean - y, jnp.ones_like(y), mean)
        )
        sums = self.noise.residual_sums(
            _knowing(model, inputs, mean), points, self.tuning(controls)
        )
        r = r[:0] if self.noise.is_tuned else r  # which needs no median
        return jnp.abs(r), jnp.array([jnp.abs(size).max(), jnp.sum(ones > 0), *sums])

    def terms(
        self, settings: Array, controls: Array, points: Points, x: Array, unit: Array, zero: Any
    ) -> Terms:
        """What the checks read at x, in this `unit`. `zero` is near y, which keeps digits."""
        inputs, y, sqrt_weights = points
        model, tuning = self._model(settings, controls, y.dtype, x), self.tuning(controls)
        mean = lax.optimization_barrier(jnp.broadcast_to(model(inputs), y.shape))
        curve = self.noise.effective_curve(_knowing(model, inputs, mean), points, tuning)
        factors = 1 if sqrt_weights is None else sqrt_weights
        r, v = self.noise.standardised(y, curve, factors, tuning)
        level, misfit = mean - zero, mean - y
        if count := self.noise.unmeasured:  # which are in other units than the curve
            level, misfit = level.at[-count:].set(0), misfit.at[-count:].set(0)
        terms = r / unit, jnp.full_like(y, v), level / unit, misfit / unit
        return Terms(*(jnp.where(factors > 0, term, 0).ravel() for term in terms))

    def scores(self, settings: Array, controls: Array, points: Points, packed: Array) -> Array:
        """The `Scores` of the fit that `summarise` has `packed`."""
        found, (_, y, sqrt_weights) = Estimates(packed[None], len(self.free)), points
        used = sqrt_weights is None or sqrt_weights.ravel()[0] > 0
        unit, zero = jnp.maximum(found.norm, found.rounding)[0], jnp.where(used, y.ravel()[0], 0)
        terms = self.terms(settings, controls, points, found.x[0], unit, zero)
        scores = scores_of(terms, found.rank[0], unit, found.rounding[0])
        if not self.opaque:
            return scores
        # An ODE solver's error is mostly smooth, so it exceeds the noise that was measured.
        named = Scores(*scores)
        faint = named.explained > 1 - _SOLVERS_ERROR**2
        return jnp.where(faint, jnp.stack(named._replace(structure=0.0, uneven=0.0)), scores)

    def _model(self, settings: Array, controls: Array, dtype: Any, x: Any) -> ModelAt:
        moving = dict(zip(self.free, x, strict=True))
        values = [moving[i] if i in moving else controls[i] for i in range(self.size)]

        def model(inputs: Any, frozen: bool = False) -> Array:
            arguments = [*(lax.stop_gradient(values) if frozen else values), *inputs]
            return self.program(settings[_SOLVER_SETTINGS:], arguments, forward=True)[0].astype(
                dtype
            )

        return model

    def _free(self, values: Array) -> Array:
        return values if len(self.free) == self.size else jnp.stack([values[i] for i in self.free])


def _knowing(model: ModelAt, known: Any, curve: Array) -> ModelAt:
    """`model`, which gives `curve` for the `known` inputs without tracing them again."""
    return lambda inputs, frozen=False: curve if inputs is known else model(inputs, frozen)


def with_median(sizes: Any, sums: Any) -> Any:
    """The sums of `Kernel.measure`, after the median |r|.

    On a CPU this is called outside compiled code, since NumPy sorts ten times faster than XLA.
    """
    xp: Any = jnp if isinstance(sizes, jax.core.Tracer) else np
    sums = xp.asarray(sums)
    if not sizes.size:
        return xp.concatenate([sums[..., :1] * np.nan, sums], -1)
    ordered = xp.sort(sizes)
    # Points that are left out have zero residual, so they come first.
    count = xp.maximum(sums[..., 1:2], 1).astype(int)
    middle = ordered.shape[-1] - count + (count - np.array([1, 0])) // 2
    median = xp.take_along_axis(ordered, middle, -1).mean(-1, keepdims=True)
    return xp.concatenate([median, sums], -1)


def summarise(problem: LeastSquaresProblem, state: Any) -> Array:
    """The packed estimates at a solver's state."""
    x, held = state.x, jnp.zeros(state.x.shape, bool)
    if problem.bounds is not None:
        held = (x <= problem.bounds[0]) | (x >= problem.bounds[1])
    if isinstance(state, DescentState):
        norms, solved, norm = state.model.norms, state.newton, state.model.norms[-1]
        least = rounding(problem, state)
        # An exact fit is exact only to rounding. With no points to spare, the noise is infinite.
        misfit = jnp.maximum(jnp.maximum(norm, least), 1e6 * jnp.finfo(x.dtype).tiny)
        noise = misfit * lax.rsqrt(problem.count - solved.rank)
    else:  # a linear programme, which has a rank but no errors
        model = Triangle.scale(Triangle.compress(state.columns))
        norms, solved, norm = model.norms, model.solve(~held & (model.norms[:-1] > 0)), state.value
        least = jnp.finfo(x.dtype).eps * problem.magnitude * problem.count**0.5
        noise = norm * jnp.nan
    status = state.status
    if x.dtype == np.float32:  # its rounding can excuse a point that the noise would not
        doubt = jnp.maximum(solved.offset * norm, least) > FLOAT32_DOUBT * noise
        status = jnp.where(doubt & (status == Status.CONVERGED), Status.ILL_CONDITIONED, status)
    unit_stderr, correlation = errors(norms[:-1], solved, held)
    return pack(
        status=status,
        steps=state.steps,
        norm=norm,
        rounding=least,
        rank=solved.rank,
        noise=noise,
        x=x,
        unit_stderr=unit_stderr,
        column_norms=norms[:-1],
        correlation=correlation,
    )
