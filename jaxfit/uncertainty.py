"""Standard errors that know about rank and bounds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.linalg import Solved, diagonal


class Errors(NamedTuple):
    """(JᵀJ)⁻¹ as errors and correlations, which stay in range where their products may not."""

    stderr: Array  # (p,), for unit noise: infinite if undetermined, NaN if held
    correlation: Array  # (p, p): NaN beside an error that is not finite


def errors(norms: Array, solved: Solved, on_bound: Array) -> Errors:
    """The errors from the column norms and the undamped solve at a solution."""
    spread = jnp.sqrt(diagonal(solved.inverse))
    unknown = jnp.where(on_bound, jnp.nan, jnp.inf)
    known = ~solved.dependent & (spread > 0)
    reciprocal = jnp.where(known, 1 / spread, jnp.nan)
    stderr = jnp.where(known, spread / norms, unknown)
    return Errors(stderr, solved.inverse * reciprocal * reciprocal[:, None])
