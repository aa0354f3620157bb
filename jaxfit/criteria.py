"""The one convention for information criteria, shared by every result that has a likelihood."""

from typing import Any

import numpy as np

from jaxfit.arrays import namespace


class Criteria:
    """AIC, AICc and BIC from the full log-likelihood ℓ, as in R.

    A result supplies `log_likelihood`; `points`, the n that were used; `estimated`, the k
    parameters, with an estimated noise variance among them; and the `fingerprint` of its data.
    """

    @property
    def aic(self: Any) -> Any:
        """2k − 2ℓ."""
        return 2 * self._counts()[1] - 2 * self.log_likelihood

    @property
    def aicc(self: Any) -> Any:
        """AIC + 2k(k + 1)/(n − k − 1), which is infinite unless n > k + 1."""
        xp, k, n = self._counts()
        spare = n - k - 1
        return self.aic + xp.where(spare > 0, 2 * k * (k + 1) / xp.maximum(spare, 1), xp.inf)

    @property
    def bic(self: Any) -> Any:
        """k·ln n − 2ℓ."""
        xp, k, n = self._counts()
        return k * xp.log(xp.maximum(n, 1)) - 2 * self.log_likelihood

    def _counts(self: Any) -> tuple[Any, ...]:
        """As floats, since JAX would take the log of a 32-bit integer in float32."""
        xp = namespace(value := self.log_likelihood)
        return xp, *(xp.asarray(a, xp.result_type(value)) for a in (self.estimated, self.points))


def fingerprint(y: Any, used: Any = True) -> Any:
    """A 32-bit hash of the used values along the last axis of `y`, whatever their order."""
    xp = namespace(y)
    values = xp.where(used & (y != 0), y, 0).astype(float)
    words = values[..., None].view(np.uint32) * np.uint32(0x9E3779B1)
    words = (words ^ (words >> 15)) * np.uint32(0x85EBCA6B)
    return (words ^ (words >> 13)).sum((-2, -1), dtype=np.uint32)
