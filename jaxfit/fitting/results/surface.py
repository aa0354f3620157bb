"""The least misfit with one parameter or two held, over whatever values a plot asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxfit.fitting.chunks import pieces
from jaxfit.fitting.results import freedom
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample, limits
from jaxfit.status import Status

_TOLERANCE = 1e-4
_OPEN_REACH = 3  # times that of the other side, or of the Wald interval


class Surface(Sample):
    def __init__(self, result: Fitted) -> None:
        if result._whole or result._record.kept.name:
            raise ValueError("this is one data set, and the others count too: plot the joint fit")
        if result._batch or result.shared:
            raise ValueError(
                "this plot needs one whole fit: not a batch, nor a row of a global fit"
            )
        super().__init__(result)
        self._second = np.zeros(result._values.shape, bool)

    @property
    def pinned(self) -> np.ndarray:
        return super().pinned | self._second

    def checked(self, names: Sequence[str]) -> list[str]:
        """`names`, if each can be moved."""
        movable = [name for name, error in self.result.stderr.items() if error]
        if not names or set(names) - set(movable) or len(set(names)) < len(names):
            raise ValueError(f"names must be different ones of {', '.join(movable)}, not {names}")
        return list(names)

    def bounds(self, name: str) -> np.ndarray:
        return limits(self.result)[0, :, self.result.names.index(name)]

    def reach(self, name: str, interval: np.ndarray) -> np.ndarray:
        """How far to look on each side of the estimate, even where its `interval` is open."""
        best = self.result.params[name]
        reach = abs(interval - best)
        known = [size for size in (*reach, 2 * self.result.stderr[name]) if 0 < size < np.inf]
        return np.where(np.isfinite(reach), reach, _OPEN_REACH * max(known or [abs(best) or 1]))

    def limit(self, level: float, *names: str) -> float:
        """The rise that bounds the region of this confidence for these parameters."""
        from scipy.special import chdtri, fdtri  # slow to import

        if not 0 < level < 1:
            raise ValueError(f"a level must lie between 0 and 1, such as 0.95, not {level!r}")
        places, count = [*map(self.result.names.index, names)], len(names)
        dof, inflation = (
            np.broadcast_to(a[0], len(self.result.names))[places]
            for a in freedom.of_parameters(self.result)
        )
        if np.isinf(dof).all():
            return chdtri(count, 1 - level)
        return count * fdtri(count, max(dof.min(), 1), level) * inflation.max()

    def rise(self, held: Mapping[str, np.ndarray]) -> np.ndarray:
        """(rss − least rss)/s² at each of the `held` values. It is NaN where the fit fails."""
        result, (shape,) = self.result, {values.shape for values in held.values()}
        names = sorted(held, key=lambda name: name not in result.tied)
        if names[1:] and names[1] in result.tied:
            raise ValueError("both parameters are tied: choose one that is not")
        self._second[:] = np.isin(result._parameters.names, names[1:])
        places, best = [*map(result.names.index, names)], result._all_values[0]
        wanted: Any = np.transpose([held[name].ravel() for name in names])
        # The others start where the covariance expects them, but keep their signs.
        errors = np.nan_to_num(result._stderr[0], posinf=0)
        links = np.nan_to_num(result._errors.correlation[0, places])
        moved = (wanted - best[places]) / np.where(errors[places] > 0, errors[places], np.inf)
        starts = best + moved @ np.linalg.pinv(links[:, places]) @ links * errors
        starts = np.where(starts * best < 0, best / 4, starts).clip(*limits(result)[0])
        starts[:, places] = wanted
        norms, level = [], result._noise_level[0]
        for part in pieces(starts, 16 * self.y.shape[1]):
            owners, unit = np.zeros(len(part), int), np.full(len(part), errors[places[0]] / level)
            found, _ = self.hold(owners, owners + places[0], part, unit, _TOLERANCE, quick=False)
            settled = np.isin(found.status, [Status.CONVERGED, Status.PLATEAU])
            norms.append(np.where(settled, found.norm, np.nan))
        norm, least = np.concatenate(norms).reshape(shape), self.norms[0]
        return (norm - least) / level * ((norm + least) / level)
