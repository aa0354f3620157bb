"""What the path of a least-squares solve says about an end where J is singular.

There J alone cannot tell a minimum from ground that levels off towards infinity. A minimum has
slopes of both signs around it. A parameter that runs away keeps growing for no gain.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxfit.linalg import Linearisation, Solved

_LEAST_GAIN = 1e-3  # in ‖r‖², as a share of one residual's square, that justifies a step
# How many times its reach a parameter may grow if its column has become zero or dependent, and if
# it is undetermined in some other way. One whose column is still fading may not grow at all.
_MOST_DRIFT, _MOST_GROWTH = 2, 100


class Visit(NamedTuple):
    """A point that a solve has evaluated."""

    x: Array
    norms: Array  # as in a `Linearisation`
    step: Array  # the undamped one from there


class Trail(NamedTuple):
    """What a solve remembers of its path."""

    reach: Array  # (p,): the largest |x| that a gain in the objective has justified
    anchor: Array  # (p,): x at the last gain in which its own step had a part
    anchor_norms: Array  # (p,): those of the columns there
    turning_point: Array  # (p,): where a short move last turned the undamped step round, or NaN
    norm: Array  # ‖r‖ at the last point
    rank: Array  # the highest that J has had

    @classmethod
    def start(cls, x: Array) -> Self:
        zero = jnp.zeros_like(x[0])
        return cls(
            jnp.abs(x), x, jnp.zeros_like(x), jnp.full_like(x, jnp.nan), zero + jnp.inf, zero
        )

    def after_trial(self, old: Visit, new: Visit) -> Self:
        """Note where the Gauss–Newton steps from two close points lead in opposite directions."""
        turned = (old.step * new.step < 0) & self._is_near(old.x, new.x)
        # A parameter with next to no effect is also turned by the moves of the others. If it has
        # passed through an extremum of its own, its column has changed.
        norms, least = old.norms[:-1], jnp.finfo(old.x.dtype).eps ** 0.33 * old.norms[-1]
        turned &= (self.reach * norms > least) | (jnp.abs(new.norms[:-1] - norms) > norms / 10)
        return self._replace(turning_point=jnp.where(turned, old.x, self.turning_point))

    def after_step(
        self, x: Array, model: Linearisation, newton: Solved, count: Array | int
    ) -> Self:
        """Extend the reach to x, if ‖r‖ fell enough on the way there."""
        size, norm, limits = jnp.abs(x), model.norms[-1], jnp.finfo(x.dtype)
        gained = (1 - (norm / self.norm) ** 2) * count > _LEAST_GAIN
        # A residual that falls all the way to underflow is only approaching zero.
        gained &= self.norm > limits.tiny**0.4
        # The gain of a leap to where a parameter has no effect of its own may be the others' doing.
        matters = size * model.norms[:-1] >= limits.eps**0.5 * norm
        matters &= ~newton.dependent | (newton.rank >= self.rank)
        reach = jnp.where(
            gained & matters | (self.reach == 0), jnp.maximum(self.reach, size), self.reach
        )
        anchored = gained & (newton.step**2 * count > _LEAST_GAIN) | (self.anchor_norms == 0)
        return self._replace(
            reach=reach,
            anchor=jnp.where(anchored, x, self.anchor),
            anchor_norms=jnp.where(anchored, model.norms[:-1], self.anchor_norms),
            norm=norm,
            rank=jnp.maximum(self.rank, newton.rank),
        )

    def at_extremum(self, x: Array, model: Linearisation, scale: Array) -> Array:
        """The parameters whose column vanishes at a turning point, as that of x² + 1 does."""
        usual = jnp.fmax(scale, model.norms[-1] / jnp.where(self.reach > 0, self.reach, jnp.nan))
        vanished = model.norms[:-1] <= jnp.finfo(x.dtype).eps ** 0.33 * usual
        return vanished & self._is_near(x, self.turning_point)

    def ran_away(
        self, x: Array, model: Linearisation, scale: Array, newton: Solved, on_bound: Array
    ) -> Array:
        """Whether a parameter has outgrown its reach, and has no finite best value here."""
        norms, size, eps = model.norms[:-1], jnp.abs(x), jnp.finfo(x.dtype).eps
        faded = (norms <= eps**0.5 * scale) & ~self.at_extremum(x, model, scale)
        faded &= ~self._has_arrived(x, model, newton) | newton.dependent | (newton.offset > 1e-3)
        # Several parameters can run away together, each undoing the effect of the others.
        effect = size * norms / model.norms[-1]
        loose = (newton.dependent | (jnp.abs(newton.step) > effect / 10)) & (effect > 1e-3)
        merged = newton.dependent & (newton.rank < self.rank)
        limit = jnp.select([faded & (norms > 0), faded | merged], [1, _MOST_DRIFT], _MOST_GROWTH)
        # A parameter on a bound, such as an amplitude at zero, can take away the others' effect.
        limit = jnp.where(on_bound.any(), _MOST_GROWTH, limit)
        return jnp.any((faded | loose) & ~on_bound & (size > limit * self.reach))

    def fading(self, x: Array, model: Linearisation, newton: Solved, share: float) -> Array:
        """Whether a parameter is led on from its anchor, with a `share` of its column left."""
        norms, size, drift = model.norms[:-1], model.norms[-1], x - self.anchor
        onwards = (newton.step * drift > 0) & ~self._has_arrived(x, model, newton)
        # A drift is only rounding if it is lost both in x and in r.
        length = jnp.fmin(
            jnp.where(self.anchor == 0, 1, abs(self.anchor)), size / self.anchor_norms
        )
        onwards &= jnp.abs(drift) > jnp.finfo(x.dtype).eps ** 0.6 * length
        if newton.inverse is None and model.residual.size < x.size:  # type: ignore[union-attr]
            # Spare parameters may idle, as a network's do. One that runs away is what r waits for.
            onwards &= jnp.abs(model.gradient) > 0.1 * newton.offset
        faded = (norms < share * self.anchor_norms) & ~self._is_near(x, self.turning_point)
        return jnp.any(onwards & faded)

    def grown(self, x: Array, model: Linearisation) -> Array:
        """The parameters that matter, and have far outgrown their reach."""
        effect = jnp.abs(x) * model.norms[:-1] / model.norms[-1]
        return (jnp.abs(x) > _MOST_GROWTH * self.reach) & (effect > 1e-3)

    def leads_on(self, x: Array, model: Linearisation, newton: Solved) -> Array:
        """Whether the undamped step is long, and has never turned back near x."""
        long = jnp.abs(newton.step) > jnp.abs(x) * model.norms[:-1] / model.norms[-1] / 10
        long &= jnp.abs(newton.step) > 1
        return long.any() & ~jnp.any(long & self._is_near(x, self.turning_point))

    def _has_arrived(self, x: Array, model: Linearisation, newton: Solved) -> Array:
        """The parameters whose step is next to nothing, beside the way from their anchor.

        Near the root of a residual such as x⁴ the column fades, but so does the step.
        """
        way = jnp.abs(x - self.anchor) * model.norms[:-1] / model.norms[-1]
        return jnp.abs(newton.step) < way / 80

    def _is_near(self, x: Array, other: Array) -> Array:
        return jnp.abs(x - other) <= jnp.finfo(x.dtype).eps ** 0.2 * self.reach
