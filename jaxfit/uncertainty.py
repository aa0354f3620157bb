"""Standard errors that know about rank and bounds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.linalg import Linearisation, diagonal


class Errors(NamedTuple):
    """(JᵀJ)⁻¹ as errors and correlations, which stay in range where their products may not."""

    stderr: Array  # (p,), for unit noise: infinite if undetermined, NaN if held
    correlation: Array  # (p, p): NaN beside an error that is not finite
    rank: Array  # of the columns that are not held


def errors(model: Linearisation, held: Array) -> Errors:
    """The errors at a solution, with the `held` parameters, of shape (p,), kept where they are."""
    norms = model.norms[:-1]
    solved = model.solve(~held & (norms > 0))
    spread = jnp.sqrt(diagonal(solved.inverse))
    spread = jnp.where(held, jnp.nan, jnp.where(solved.dependent | (norms == 0), jnp.inf, spread))
    known = jnp.where(jnp.isfinite(spread), spread, jnp.nan)
    return Errors(spread / norms, solved.inverse / known / known[:, None], solved.rank)
