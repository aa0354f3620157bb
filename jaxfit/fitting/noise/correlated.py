"""Gaussian noise that is correlated between points. Its residuals are whitened."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import namespace
from jaxfit.fitting.noise.base import Dependence, Draw, ModelAt, Noise, weighted
from jaxfit.fitting.noise.gaussian import InOrder
from jaxfit.linalg import matmul

_MOST_POINTS = 10_000  # of a covariance matrix, which then takes 800 MB
_STRONGEST = 0.999
_SMALLEST_HALF = 16  # rows


@dataclass(frozen=True)
class _Correlated(InOrder):
    independent = False

    @property
    def schemes(self) -> tuple[str, ...]:
        return ("parametric",)

    def effective_curve(self, model: ModelAt, points: Any, tuning: Array) -> Array:
        inputs, y, sqrt_weights = points
        weights = weighted(sqrt_weights, y.shape, jnp.ones_like(y))
        r = weighted(weights, y.shape, model(inputs) - y)
        return y + self._whitened(r, weights > 0, inputs, tuning) / jnp.where(
            weights > 0, weights, 1
        )

    def _whitened(self, r: Array, used: Array, inputs: Any, tuning: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, init=False)
class Covariance(_Correlated):
    """The noise has this known covariance C, so the fit minimises (y − μ)ᵀC⁻¹(y − μ).

    Args:
        matrix: Shape (n, n), symmetric and positive definite. All fits of a batch share it.

    Examples:
        >>> noise = jf.noise.Covariance([[1, 0.5], [0.5, 4]])
        >>> round(jf.fit("a + 0*x", [0, 1], [1, 5], noise=noise).params["a"], 6)
        1.5
    """

    matrix: Any = field(default=None, compare=False, repr=False)
    slot: int = 0  # the place of the whitening matrix among a kernel's inputs
    name = "covariance"

    def __init__(self, matrix: Any, slot: int = 0, known_scale: bool = True) -> None:
        vars(self).update(matrix=matrix, slot=slot, known_scale=True)

    def prepared(self, sigma_given: bool) -> Self:  # type: ignore[override]
        matrix = np.asarray(self.matrix)
        if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or len(matrix) > _MOST_POINTS:
            raise ValueError(
                f"a covariance matrix must be square, with up to {_MOST_POINTS:,} rows, not of "
                f"shape {matrix.shape}"
            )
        matrix = matrix.astype(float)
        if not np.isfinite(matrix).all() or not (matrix.diagonal() > 0).all():
            raise ValueError("the covariance matrix is not positive definite, or is not finite")
        new = type(self)(matrix)
        if abs((correlation := new._correlation) - correlation.T).max(initial=0) > 1e-8:
            raise ValueError("the covariance matrix is not symmetric")
        return new

    def weighting(self) -> tuple[str, Any]:
        return "sigma", np.sqrt(self.matrix.diagonal())

    def placed(self, shape: tuple[int, ...], used: Any, first: int) -> tuple[Noise, list[Any]]:
        if shape != (len(self.matrix),):
            raise ValueError(
                f"the covariance matrix has shape {self.matrix.shape}, but one fit's y has {shape}"
            )
        matrix = self.matrix
        if used is not None:
            kept = (used := used.reshape(-1, len(matrix))).any(0)
            if (used != kept)[used.any(1)].any():
                raise ValueError(
                    "the fits share one covariance matrix, so all must leave out the same points"
                )
            matrix = np.where(np.outer(kept, kept), matrix, np.diag(matrix.diagonal()))
        new = type(self)(matrix, first)
        return new, [_inverse(new._factor).ravel()]

    def moved(self, places: Sequence[int]) -> Noise:
        return type(self)(self.matrix, places[self.slot])

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        return super().constant(y, sqrt_weights) - np.log(self._factor.diagonal()).sum()

    def dependence(self, jacobian: np.ndarray, mean: Any, used: Any, tuning: Any) -> Dependence:
        return Dependence(jacobian @ _inverse(self._factor).T)

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        return draw._replace(y=draw.mean + draw.sd * (rng.normal(size=draw.shape) @ self._factor.T))

    def describe_errors(self, dof: int) -> str:
        return "Errors follow from the given covariance."

    def for_kernel(self) -> Noise:
        return type(self)(None, self.slot)

    def _whitened(self, r: Array, used: Array, inputs: Any, tuning: Array) -> Array:
        return matmul(inputs[self.slot].reshape(r.size, r.size), r)

    @property
    def _correlation(self) -> np.ndarray:
        scale = 1 / self.weighting()[1]
        return self.matrix * scale * scale[:, None]

    @property
    def _factor(self) -> np.ndarray:
        if "factor" not in vars(self):
            try:
                factor = np.linalg.cholesky(self._correlation)
            except np.linalg.LinAlgError:
                factor = np.zeros((1, 1))
            if factor.diagonal().min() < 1e-7:
                raise ValueError("the covariance matrix is not positive definite")
            vars(self)["factor"] = factor
        return vars(self)["factor"]


def _inverse(lower: np.ndarray) -> np.ndarray:
    """Of a lower triangle, by halves. NumPy's own would do four times the work."""
    if (half := len(lower) // 2) <= _SMALLEST_HALF:
        return np.linalg.inv(lower)
    inverse = np.zeros(lower.shape)
    inverse[:half, :half] = first = _inverse(lower[:half, :half])
    inverse[half:, half:] = last = _inverse(lower[half:, half:])
    inverse[half:, :half] = -last @ (lower[half:, :half] @ first)
    return inverse


@dataclass(frozen=True)
class AR1(_Correlated):
    """Noise that drifts: each point's is ρ times that of the point before it, plus a fresh part.

    The points are taken in the order given, as equal steps in time. One that is left out still
    takes its step. ρ is the lag-one correlation of the residuals, plus (p·(1 + ρ) + 2ρ)/n for
    its bias with p parameters and n points. `result.noise_parameters` has it.

    Examples:
        >>> t = np.arange(2000.0)
        >>> drift = np.convolve(np.random.default_rng(0).normal(size=2000), 0.7**t)[:2000]
        >>> result = jf.fit("a + b*x", t, 0.1 * t + drift, noise=jf.noise.AR1())
        >>> round(result.noise_parameters["rho"], 1)
        0.7
    """

    _: KW_ONLY
    known_scale: bool = False
    _gaps: bool = field(default=False, repr=False)  # whether any point is left out
    name, is_tuned = "AR1", True
    tuning_size, residual_sum_count, estimated_count = 1, 5, 1  # the tuning is artanh ρ

    def prepared(self, sigma_given: bool) -> Self:  # type: ignore[override]
        return replace(self, known_scale=sigma_given)

    def placed(self, shape: tuple[int, ...], used: Any, first: int) -> tuple[Noise, list[Any]]:
        if len(shape) != 1:
            raise ValueError("AR1 noise needs one real series: fit several with fit_joint")
        return replace(self, _gaps=used is not None), []

    def residual_sums(self, model: ModelAt, points: Any, tuning: Array) -> list[Array]:
        inputs, y, weights = points
        r = weighted(weights, y.shape, model(inputs) - y)
        before, steps, correlation = self._neighbours(r, weights > 0, tuning[0])
        links = jnp.sum(linked := (steps > 0) & (weights > 0))
        near = linked & (steps * links <= jnp.sum(linked * steps))  # pairs that show ρ best
        seen = 2 * jnp.sum(near * r * before) / jnp.sum(near * (r**2 + before**2))
        determinant = jnp.sum(linked * jnp.log1p(-(correlation**2)))
        return [links, seen, jnp.sum(near * steps), near.sum(), determinant]

    def retuned(self, tuning: np.ndarray, sums: np.ndarray, rank: Any) -> np.ndarray:
        links, seen, steps, pairs, _ = sums.T
        rho = seen + (rank * (1 + seen) + 2 * seen) / np.maximum(links, rank + 3)
        # Past this, a series of so few points cannot be told from a random walk.
        most = np.minimum(_STRONGEST, 1 - 0.5 / (links + 1))
        rho = rho.clip(-most, most)
        if self._gaps:
            rho = np.where(steps > pairs, rho.clip(0) ** (pairs / steps), rho)
        return np.arctanh(rho)[:, None]

    def tuned_constant(self, tuning: np.ndarray, sums: np.ndarray) -> Any:
        return -sums[:, -1] / 2

    def estimates(self, tuning: np.ndarray) -> dict[str, np.ndarray]:
        return {"rho": np.tanh(tuning[:, 0])}

    def dependence(self, jacobian: np.ndarray, mean: Any, used: Any, tuning: Any) -> Dependence:
        rho, used = np.tanh(tuning[..., None]), used[:, None]
        before, steps, link = self._neighbours(jacobian, used, tuning[..., None])
        fresh = used / np.sqrt(1 - link**2)
        rate = steps * rho ** (steps - 1).clip(0) * (1 - rho**2) * fresh**2  # of artanh(link)
        traces = np.sum([-2 * link * rate, 2 * (1 + link**2) * rate**2], (2, 3))
        slope = rate * fresh * (link * jacobian - before)
        return Dependence(fresh * (jacobian - link * before), slope, *traces)

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        rho, series = np.tanh(draw.tuning[:, 0]), rng.normal(size=draw.shape[::-1])
        for i in range(1, len(series)):
            series[i] = rho * series[i - 1] + np.sqrt(1 - rho**2) * series[i]
        return draw._replace(y=draw.mean + draw.level * draw.sd * series.T)

    def for_kernel(self) -> Noise:
        return replace(self, known_scale=False)

    def _whitened(self, r: Array, used: Array, inputs: Any, tuning: Array) -> Array:
        before, _, correlation = self._neighbours(r, used, tuning[0])
        return (r - correlation * before) / jnp.sqrt(1 - correlation**2)

    def _neighbours(self, values: Any, used: Any, tuning: Any) -> tuple[Any, Any, Any]:
        """The value at the point in use before each, the steps since, and their correlation.

        The last two are zero where there is no such point.
        """
        xp = namespace(values, used, tuning)
        places, rho = np.arange(values.shape[-1]), xp.tanh(tuning)
        if not self._gaps:
            return xp.roll(values, 1, -1), places.clip(max=1), xp.where(places > 0, rho, 0)
        marks = xp.where(xp.roll(used, 1, -1), places - 1, -1)
        last = np.maximum.accumulate(marks, -1) if xp is np else lax.cummax(marks)
        steps = xp.where(last < 0, 0, places - last)
        before = xp.take_along_axis(values, last.clip(0), -1)
        return before, steps, xp.where(last < 0, 0, rho**steps)
