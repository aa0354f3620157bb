"""Directions that a large solve cannot see, because even the least ridge outweighs them.

That is harmless where no residual responds to them, as for a map with no anchor. Otherwise the
minimum may lie far along them, and the solve cannot be vouched for.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import only_when
from jaxfit.krylov import probe
from jaxfit.linalg import norm
from jaxfit.solvers.operators import Operator
from jaxfit.status import Status


def judged(
    status: Array, model: Operator, x: Array, step: Array, free: Array, grown: Array
) -> Array:
    """`status`, unless it is a success that the hidden directions put in doubt.

    They do if a `grown` parameter takes part in one, or if they may explain the residual that
    Gauss–Newton's `step` leaves.
    """
    eps, ridge = float(jnp.finfo(x.dtype).eps), model.least_ridge
    terms = x * model.norms[:-1] / model.norms[-1]  # like every size here, as a part of ‖r‖
    left, scale = model.residual + model.times(step), norm(model.times(terms))
    # On a fine grid the rounding of x swamps r, or no step explains any of it.
    swamped = (4 * eps * norm(terms) > 1) | (norm(left) > scale)
    swamped &= norm(left) > eps**0.4 * scale
    if left.size >= x.size:
        # A fit that counts as exact may leave enough of r to need a long move along them.
        swamped |= (500 * eps * scale > 1) & (norm(left) > eps**0.4 * ridge**0.5 * norm(terms))
    # Beside heavy rows, the others can be too light to count.
    rows = model.row_norms(free)
    light = (rows < ridge**0.5) & (jnp.abs(left) > 500 * eps * rows * jnp.abs(terms).max())
    light &= rows > 0

    def matter(chosen: Array) -> Array:
        return norm(left * chosen) > 1e-5 * norm(left) / left.size**0.5

    def look(model: Operator) -> Array:
        anywhere, ridges = probe(0, x.size, x.dtype), jnp.full_like(x, ridge)
        softest, shortfall = model.invert(free, ridges, anywhere, eps**0.5)
        softest /= norm(softest)
        response, least = jnp.abs(model.times(softest)), 0.01 / x.size**0.5
        # Exact dependence leaves no response. That of a grid's smoothest modes is like the ridge.
        stiffness = jnp.sum(response**2) / ridge
        doubt = swamped & ~(stiffness < 0.01) | matter(light & (response > least * rows))
        verdict = jnp.where(doubt, np.int32(Status.ILL_CONDITIONED), status)
        ran_away = jnp.any(grown & (jnp.abs(softest) > least))
        verdict = jnp.where(ran_away, np.int32(Status.RUNAWAY), verdict)
        return jnp.where((stiffness > 4) & (shortfall == 0), status, verdict)

    needed = (status == Status.CONVERGED) & (swamped | matter(light) | grown.any())
    return only_when(needed, look, status, model)
