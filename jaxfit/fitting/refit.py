"""A result's model and data as rows of numbers, and further fits of them on the batch engine."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxfit.backend.compile import cached
from jaxfit.backend.tracing.program import Program, Traced, trace
from jaxfit.fitting.batch import Batch
from jaxfit.fitting.curves import curve_at, flat_values
from jaxfit.fitting.data import Column, Observations
from jaxfit.fitting.estimate import estimate
from jaxfit.fitting.kernel import NORM, ROUNDING, Pass
from jaxfit.fitting.model import Curve, Shape
from jaxfit.fitting.parameters import Parameters, take
from jaxfit.solvers import LevenbergMarquardt

if TYPE_CHECKING:
    from jaxfit.fitting.result import FitResult

_MOST_VALUES = 1 << 22  # in one array


def table(by_name: dict[str, Any]) -> np.ndarray:
    """A field of a result in the shape (fits, parameters)."""
    return np.reshape(list(by_name.values()), (len(by_name), -1)).T


def limits(result: "FitResult") -> np.ndarray:
    """The range of each parameter, in the shape (fits, 2, parameters). A fixed one has no width."""
    estimates, (_, free, _, bounds, *_) = table(result.params), result._parameters
    ranges = np.stack([estimates, estimates], 1)
    ranges[..., free] = [[-np.inf], [np.inf]] if bounds is None else bounds[..., free]
    return ranges


def pieces(items: np.ndarray, values_each: int) -> Iterator[np.ndarray]:
    """`items` in groups that are small enough to work on at once."""
    size = max(1, _MOST_VALUES // values_each)
    return (items[i : i + size] for i in range(0, len(items), size))


class Sample:
    """A result's `y`, `fitted` curve, relative noise `sd` and `used`, each (fits, points)."""

    def __init__(self, result: "FitResult") -> None:
        self.result, data = result, result.data
        curve, self.x = curve_at(result, data.x)
        self.curve = curve._replace(shape=data.y.shape[len(result._batch) :])
        self.y = np.asarray(data.y, float).reshape(-1, math.prod(self.curve.shape))
        self.used = data.used.reshape(self.y.shape)
        self.weighted = data.sigma is not None or data.weights is not None
        sd = np.broadcast_to(relative_noise(data.sigma, data.weights), data.y.shape)
        self.sd = np.where(self.used, sd.reshape(self.y.shape), 1)
        fitted = np.broadcast_to(result.predict(data.x), data.y.shape).reshape(self.y.shape)
        self.y, self.fitted = np.where(self.used, [self.y, fitted], 0)
        self._require_same_misfit()

    def _require_same_misfit(self) -> None:
        from scipy.special import kl_div  # slow to import

        norm, rounding = self.result._summary[..., [NORM, ROUNDING]].reshape(-1, 2).T
        now = np.hypot.reduce((self.y - self.fitted) / self.sd, 1)
        if self.result.loss == "poisson":
            now, rounding = abs(2 * kl_div(self.y, self.fitted).sum(1)) ** 0.5, 1e-3
        if (abs(now - norm) > 0.01 * norm + 100 * rounding).any():
            raise ValueError("something that the model reads has changed since the fit: fit again")

    def refit(
        self,
        owners: np.ndarray,
        start: np.ndarray,
        bounds: np.ndarray | None,
        tolerance: float,
        *,
        y: np.ndarray | None = None,
        picks: np.ndarray | None = None,
        quick: bool = False,
    ) -> np.ndarray:
        """The summary of a fit for each of `owners`, which are rows of the sample.

        `y` takes the place of the measurements, and `picks` says which point each is of.
        A `quick` fit gets one attempt, in the fast setting.
        """
        result, curve, rows = self.result, self.curve, np.arange(len(owners))
        x = [Column(f"x{i}", take(a, owners)) for i, a in enumerate(self.x)]
        sd, shape = take(self.sd, owners), (len(rows), self.y.shape[1])
        if picks is not None:
            sd = np.take_along_axis(sd, picks, 1)
        if picks is not None or len(curve.shape) != 1:
            arrays = [*(a[0] for a in self.x), *curve.captured, curve.scalars]
            specs = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)
            flat = _flattened(*curve[:2], curve.shape, len(result.names), specs, picks is not None)
            captured = [*curve.captured, curve.scalars, *flat.arrays]
            curve = Curve(flat.program, False, flat.scalars, captured, shape[1:])
            x = x if picks is None else [Column("picks", picks), *x]
        mask = None if self.used.all() else np.broadcast_to(~take(self.used, owners), shape)
        measured = Column(
            "y", np.broadcast_to(take(self.y, owners), shape) if y is None else y, mask
        )
        spread = Column("sigma", sd) if self.weighted else None
        parameters = Parameters(result.names, result._parameters.free, start, bounds, None)
        fits = Batch(curve, parameters, Observations(measured, x, spread, False, False))
        # These fits start close to their answers, so they need little damping.
        steps = LevenbergMarquardt.max_steps
        how = Pass(result.loss, True, True, steps, tolerance, 1e-6, result._sigma_given)
        if quick:
            return fits.run(how._replace(careful=False, mend=False, max_steps=30), rows, start)
        return estimate(fits, parameters, rows, how)


def relative_noise(sigma: Any, weights: Any) -> np.ndarray:
    """σ, or 1/√w, or one."""
    with np.errstate(all="ignore"):
        if weights is not None:
            return 1 / np.sqrt(np.asarray(weights, float))
    return np.asarray(1 if sigma is None else sigma, float)


@cached
def _flattened(
    program: Program, pointwise: bool, shape: Shape, size: int, specs: Sequence[Any], picked: bool
) -> Traced:
    """A program of (*parameters, picks if `picked`, *arrays, scalars), with one axis of points."""

    def flat(values: Any, picks: Any, *arrays: Any) -> Array:
        points = flat_values(program, pointwise, shape, arrays[-1], values, arrays[:-1])
        return points[picks.astype(np.int32)] if picked else points

    picks = jax.ShapeDtypeStruct((math.prod(shape),), float) if picked else None
    return trace(flat, [jax.ShapeDtypeStruct((), float)] * size, picks, *specs)
