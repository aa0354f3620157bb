"""Least squares in which a few residuals far outweigh the rest, as a tiny sigma pins a point.

Such rows confine the steps to a narrow, curved valley, and their rounding hides the other rows.
So they are weighed down at first, and get their weight back in stages, each of which starts all
but at its answer. The size of a row is Σ|Jᵢxᵢ|, which does not depend on units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.linalg import norm

_GAP = 1e3  # how far pins outweigh the other rows, and how much weight each stage gives back
_FIRST_SIZE = 30  # of a pin, as a multiple of the largest other row


class Pins(NamedTuple):
    """How far the pins are weighed down."""

    factors: Array  # (n,): what each residual is multiplied by
    rising: Array  # whether the first stage is over

    def after_step(self, columns: Array, x: Array, least: Array, converged: Array) -> Pins:
        """Weigh down any new pins in the weighed [J r] at x, or go on to the next stage.

        x is the last trial, and `least` is ‖r‖ at the best point.
        """
        sizes, misfits = row_sizes(columns, x), jnp.abs(columns[-1])
        eps, heavy = jnp.finfo(x.dtype).eps, sizes > sizes.max() / _GAP
        light = jnp.where(heavy, 0, jnp.maximum(sizes, misfits)).max()
        # A steep model has a few large rows at a poor start too, but those are not fitted.
        gap = jnp.where(jnp.all(~heavy | (misfits < sizes / _GAP)), _GAP, _GAP**2)
        found = (heavy.sum() <= len(x)) & (light > 0) & (sizes.max() > gap * light) & ~self.rising
        # Once the pins hold and are far heavier, more weight only costs the other rows digits.
        eased = self.factors < 1
        others = jnp.where(eased, 0, jnp.maximum(sizes, misfits)).max()
        held = sizes * eps**0.5 > others
        held &= least < 2 * norm(jnp.where(eased, 0, misfits)) + _GAP * eps * sizes
        rises = converged & ~found & jnp.any(eased & ~held)
        change = jnp.where(found & heavy, _FIRST_SIZE * light / sizes, jnp.where(rises, _GAP, 1))
        return Pins(jnp.minimum(self.factors * change, 1), self.rising | rises)


def row_sizes(columns: Array, x: Array) -> Array:
    """Σ|Jᵢxᵢ| for each residual, from the columns of [J r]."""
    return jnp.sum(jnp.abs(columns[:-1] * x[:, None]), 0)
