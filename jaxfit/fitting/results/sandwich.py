"""Standard errors that let every point have a noise of its own."""

from typing import Any

import numpy as np

from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.propagation import whiten
from jaxfit.fitting.results.sample import Sample


def sandwich_stderr(result: Fitted) -> dict[str, Any]:
    """Standard errors by name that hold under uneven noise, for a fit whose loss is a likelihood.

    Their covariance is J⁺·diag(r²/(1 − h)²)·J⁺ᵀ, where h is each point's leverage. This is HC3.

    Examples:
        >>> result = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9])
        >>> round(result.sandwich_stderr()["a"], 3)
        0.062
    """
    if result.shared or not result._noise.is_likelihood:
        raise ValueError("sandwich errors need a likelihood and no shared parameters")
    if not result._noise.independent:
        raise ValueError(
            "sandwich errors need independent points with one noise model, and no priors or sigma_x"
        )
    sample, found, stderr = Sample(result), result._estimates, result._stderr.copy()
    moving = np.isfinite(found.unit_stderr) & ~sample.pinned[:, result._parameters.free]
    for rows in pieces(np.flatnonzero(found.converged), sample.y.shape[1] * len(result.names)):
        with np.errstate(all="ignore"):
            spread = np.sqrt(result._noise.variance(sample.fitted[rows]) + 0 * sample.y[rows])
            spread = np.where(spread > 0, spread, np.inf)
            residuals = (sample.y[rows] - sample.fitted[rows]) / sample.sd[rows] / spread
            jacobian = moving[rows, :, None] * sample.jacobian(rows) / spread[:, None]
            basis, recipe, *_ = whiten(jacobian)
            residuals /= np.maximum(1 - np.sum(basis**2, 1), 1e-8)
        shares = (recipe @ result._slopes[rows]).mT @ basis
        errors = np.hypot.reduce(shares * residuals[:, None], 2)
        stderr[rows] = np.where(np.isfinite(stderr[rows]) & (errors > 0), errors, stderr[rows])
    return result._by_name(stderr)
