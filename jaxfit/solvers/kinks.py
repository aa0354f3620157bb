"""Least squares on a kink, where the slopes of the two sides differ and neither vanishes.

This is a bundle method. Each recent trial gives a cutting plane: what the Gauss–Newton model at x
misses of the objective there. Steps minimise the model plus the highest plane, so they follow a
kink in any direction. A point is a minimum if some mean of the slopes close around it is zero.
Lengths are on the unit columns of the model at x, and values are parts of ‖r‖².
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.linalg import Linearisation, Solved

_TRIALS = 8  # enough for several kinks that meet
_SHARP = 100  # a slope that changes this many times faster than J explains has met a kink
_LOCALITY = 0.1  # how far a plane is lowered for its squared distance from x
_MOST_EXCHANGES = 200


class Planes(NamedTuple):
    """The objective after a step u is the model plus twice the highest of slopes·u − depths."""

    slopes: Array  # (trials, p)
    depths: Array  # (trials,): zero for x itself, and one for a trial that says nothing
    sharp: Array  # (trials,): whether a kink lies between x and the trial

    def heights(self, step: Array) -> Array:
        return jnp.sum(self.slopes * step, 1) - self.depths

    def slope(self, weights: Array) -> Array:
        """What a mean of the planes adds to the gradient."""
        return jnp.sum(weights[:, None] * self.slopes, 0)

    def limit(self, solved: Solved, shift: Array | None, wanted: Array) -> tuple[Solved, Array]:
        """The best step from `shift` under the planes, and the weight of each plane in it.

        This solves the dual problem, by moving weight from the lowest plane to the highest.
        """
        step, inverse = solved.step + (0 if shift is None else shift), solved.inverse
        eps, index = jnp.finfo(step.dtype).eps, jnp.arange(_TRIALS)

        def unsettled(carry: tuple[Array, Array, int]) -> Array:
            step, weights, count = carry
            heights = self.heights(step)
            gap = heights.max() - jnp.sum(weights * heights)
            return wanted & (gap > eps / 16) & (count < _MOST_EXCHANGES)

        def exchange(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            step, weights, count = carry
            heights = self.heights(step)
            lowest = index == jnp.argmin(jnp.where(weights > 0, heights, jnp.inf))
            change = (index == jnp.argmax(heights)).astype(step.dtype) - lowest
            slope = self.slope(change)
            move = jnp.sum(inverse * slope, 1)
            best = jnp.sum(change * heights) / jnp.abs(jnp.sum(slope * move))
            amount = jnp.fmin(best, jnp.sum(weights * lowest))
            return step - amount * move, weights + amount * change, count + 1

        weights = (index == jnp.argmin(self.depths)).astype(step.dtype)
        step, weights, _ = lax.while_loop(unsettled, exchange, (step, weights, 0))
        return solved._replace(step=step if shift is None else step - shift), weights

    def newton(self, plain: Solved, model: Linearisation, bundle: Bundle, free: Array) -> Solved:
        """The undamped solve for a mean of the planes. Its offset bounds what any step can gain."""

        def under(weights: Array) -> tuple[Array, Array]:
            slope = self.slope(weights)
            step = plain.step - jnp.sum(plain.inverse * slope, 1)
            gradient = jnp.where(free, model.gradient + slope, 0)
            # Where J has lost rank, its inverse does not see the whole gradient.
            gain = jnp.maximum(jnp.abs(jnp.sum(step * gradient)), jnp.max(gradient**2))
            return step, jnp.sqrt(gain + 2 * jnp.sum(weights * self.depths))

        # Any mean gives a bound. That of the last step is rough if it was heavily damped, and the
        # undamped one is if J has lost rank.
        means = jnp.stack([bundle.weights, self.limit(plain, None, bundle.active)[1]])
        steps, offsets = jax.vmap(under)(means)
        best = jnp.argmin(offsets)
        return plain._replace(step=steps[best], offset=offsets[best])


class Bundle(NamedTuple):
    """Some recent trials, accepted or not. x is always among them."""

    points: Array  # (trials, p)
    norms: Array  # (trials, p + 1), as in a `Linearisation`
    gradients: Array  # (trials, p), likewise
    weights: Array  # (trials,): of their planes in the last step
    spare: Array  # the place for the next trial
    active: Array  # whether a kink has been met. Until then the steps are the usual ones
    on_kink: Array  # whether x is stationary only by a mean of slopes

    @classmethod
    def empty(cls, x: Array) -> Self:
        blank, no = jnp.full((_TRIALS, len(x) + 1), jnp.nan, x.dtype), jnp.array(False)
        weights = jnp.zeros(_TRIALS, x.dtype)
        return cls(blank[:, 1:], blank, blank[:, 1:], weights, jnp.int32(0), no, no)

    def with_trial(self, trial: Array, model: Linearisation) -> Self:
        place = (jnp.arange(_TRIALS) == self.spare)[:, None]
        return self._replace(
            points=jnp.where(place, trial, self.points),
            norms=jnp.where(place, model.norms, self.norms),
            gradients=jnp.where(place, model.gradient, self.gradients),
        )

    def with_weights(self, weights: Array, planes: Planes) -> Self:
        """Note the planes that the step uses, and give up the deepest of the others."""
        worth = jnp.where(weights > 0, weights, -planes.depths)
        worth = worth.at[jnp.argmin(planes.depths)].set(jnp.inf)
        return self._replace(weights=weights, spare=jnp.argmin(worth).astype(jnp.int32))

    def planes(self, x: Array, model: Linearisation, unit: Array, slack: Array) -> Planes:
        """The planes about x. A step of one is `unit`, and `slack` is the rounding of ‖r‖²."""

        def plane(point: Array, norms: Array, gradient: Array) -> Planes:
            step, ratios = (point - x) / unit, jnp.where(norms == 0, 0, norms / model.norms)
            expected = model.shifted(step).gradient
            slope = gradient * ratios[:-1] * ratios[-1] - expected
            rise = (ratios[-1] ** 2 - 1) / 2
            distance = jnp.abs(jnp.sum(step * (expected - model.gradient)))
            depth = jnp.sum(slope * step) - rise - model.decrease(step) / 2
            # A plane that passes above x, as beyond a jump or a ridge, is no evidence either.
            depth = jnp.maximum(jnp.abs(depth) - slack, _LOCALITY * distance)
            usable, here = depth < 1, jnp.all(step == 0)
            sharp = jnp.abs(slope).max() > _SHARP * jnp.abs(step).sum() + slack**0.5
            return Planes(
                jnp.where(usable & ~here, slope, 0),
                jnp.where(here, 0, jnp.where(usable, depth, 1)),
                usable & sharp & (jnp.abs(rise) < 0.01),
            )

        return jax.vmap(plane)(self.points, self.norms, self.gradients)
