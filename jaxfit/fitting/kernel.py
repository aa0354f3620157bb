"""The compiled heart of one fit: its residuals going in, and its summary coming out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers import LevenbergMarquardt
from jaxfit.solvers.descent import DescentState, rounding
from jaxfit.solvers.residuals import Residuals
from jaxfit.tracing.affine import affine_inputs
from jaxfit.tracing.program import Program
from jaxfit.uncertainty import errors


class Pass(NamedTuple):
    """One way to attempt a fit. Only `careful` and `mend` change the compiled program."""

    careful: bool
    mend: bool
    max_steps: int
    tolerance: float = LevenbergMarquardt.tolerance
    damping: float = LevenbergMarquardt.damping


class Kernel(NamedTuple):
    """What selects a compiled program, apart from the shapes of its arguments."""

    program: Program
    size: int  # parameters, fixed ones included
    free: tuple[int, ...]
    bounded: bool
    careful: bool
    mend: bool

    def solver(self, settings: Array) -> LevenbergMarquardt:
        """From the last entries of a `Pass`, which lead the vector of settings."""
        leaves: Any = settings[:SETTINGS]
        max_steps, tolerance, damping = leaves
        return LevenbergMarquardt(
            careful=self.careful, max_steps=max_steps, tolerance=tolerance, damping=damping
        )

    def start(self, controls: Array) -> Array:
        """The free parameters, from one fit's `controls`: its start, then any bounds."""
        return self._free(controls, 0)

    def bounds(self, controls: Array) -> tuple[Array, Array] | None:
        return (self._free(controls, 1), self._free(controls, 2)) if self.bounded else None

    def residuals(
        self,
        settings: Array,
        controls: Array,
        inputs: Sequence[Array],
        y: Array,
        roots: Array | None,
    ) -> Residuals:
        """The problem roots·(model − y). A point whose root weight is zero may hold anything."""

        def weigh(values: Array) -> Array:
            return (values if roots is None else jnp.where(roots > 0, roots * values, 0)).ravel()

        def function(x: Any) -> Array:
            moving = dict(zip(self.free, x, strict=True))
            values = [moving[i] if i in moving else controls[i] for i in range(self.size)]
            (predicted,) = self.program(settings[SETTINGS:], [*values, *inputs], forward=True)
            return weigh(predicted.astype(y.dtype) - y)

        count = y.size if roots is None else jnp.sum(jnp.broadcast_to(roots > 0, y.shape))
        # A lower bound on the norm that needs no squares, which could overflow.
        magnitude = jnp.abs(weigh(y)).sum() / jnp.sqrt(jnp.maximum(count, 1).astype(y.dtype))
        affine = affine_inputs(self.program, self.free)
        linear = jnp.array([i in affine for i in self.free]) if affine else None
        return Residuals(function, count, self.bounds(controls), magnitude, True, self.mend, linear)

    def _free(self, controls: Array, part: int) -> Array:
        values = controls[part * self.size : (part + 1) * self.size]
        return values if len(self.free) == self.size else jnp.stack([values[i] for i in self.free])


SETTINGS = 3

# Columns of a summary. After them come x, the unit errors, ‖Jᵢ‖ and the correlations.
STATUS, STEPS, NORM, ROUNDING, RANK, NOISE, _VECTORS = range(7)

# Runs a pass on some rows, from the given starts, and returns their summaries.
Runner = Callable[[Pass, np.ndarray, np.ndarray], np.ndarray]


def summarise(problem: Residuals, state: DescentState) -> Array:
    """All that a result needs, in one vector, because each array returned costs a transfer."""
    x, norms = state.x, state.model.norms
    held = jnp.zeros(x.shape, bool)
    if problem.bounds is not None:
        held = (x <= problem.bounds[0]) | (x >= problem.bounds[1])
    stderr, correlation = errors(norms[:-1], state.newton, held)
    least, rank = rounding(problem, state), state.newton.rank
    # An exact fit is exact only to rounding. With no points to spare, the noise is infinite.
    misfit = jnp.maximum(jnp.maximum(norms[-1], least), 1e6 * jnp.finfo(x.dtype).tiny)
    noise = misfit * lax.rsqrt(problem.count - rank)
    head = [state.status, state.steps, norms[-1], least, rank, noise]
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
    def of(cls, summary: np.ndarray, free: int) -> "Vectors":
        parts = summary[..., _VECTORS:].reshape(*summary.shape[:-1], free + 3, free)
        return cls(parts[..., 0, :], parts[..., 1, :], parts[..., 2, :], parts[..., 3:, :])
