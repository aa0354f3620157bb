"""Errors from the observed information, which is the Hessian of the likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.fitting.chunks import PerFit
from jaxfit.fitting.data.dataset import ignore_fault
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.problem import Problem

# Of the error that a parameter would have if the others were known.
_STEP, _OPAQUE_STEP = 1e-5, 2e-3


class Likelihood:
    """Minus the log-likelihood of each fit of a problem, less a constant, at these `values`."""

    def __init__(self, problem: Problem, values: np.ndarray) -> None:
        (curve, data, self.parameters), self.values = problem, values
        data = data.rows() if data.batch else data
        _, y, sqrt_weights = data.points(ignore_fault)
        own = [y, np.broadcast_to(sqrt_weights, y.shape)]
        shapes = [c.values.shape[-1:] for c in (*data.x, data.y, data.y)]
        self.x = [*data.inputs(), *(map(PerFit, own) if data.batch else own)]
        self.curve = curve.wrapped(_HalfDeviance(data.noise), values.shape[1], shapes)
        self.value, self.gradient = self._at(values)

    @np.errstate(all="ignore")
    def give_errors(self, found: Estimates) -> None:
        """Put these errors in place of those that were `found`, where the Hessian bears them out.

        It does not at a kink, where the differences of the gradient miss the curvature.
        """
        free, moving = list(self.parameters.free), np.isfinite(found.unit_stderr)
        units = np.where(moving, 1 / found.column_norms, 0)
        high = self.parameters.limits(np.arange(len(found)))[1][:, free]
        steps, own = units * (_OPAQUE_STEP if self.curve.opaque else _STEP), self.values[:, free]
        steps = np.where(own + steps < high, own + steps, own - steps) - own
        moved = self.values + steps.T[..., None] * np.eye(self.values.shape[1])[free, None]
        # Each fit of a batch has its own events, but the points of a lone fit take one call.
        slopes = [self._at(moved[:, 0])[1]] if len(found) == 1 else [self._at(a)[1] for a in moved]
        changes = np.stack(slopes, 1).reshape(len(found), -1, len(free)) - self.gradient[:, None]
        hessian = changes * units[:, None] * (units / steps)[..., None]
        pairs = moving[:, None] & moving[..., None]
        hessian = np.where(pairs, hessian + hessian.mT, 2 * np.eye(len(free))) / 2
        sizes, axes = np.linalg.eigh(np.nan_to_num(hessian, posinf=0, neginf=0))
        covariance = axes / sizes[:, None] @ axes.mT
        errors = np.sqrt(np.einsum("fii->fi", covariance))
        ratios = np.where(moving, errors * units / found.unit_stderr, 1)
        sound = (sizes > 0).all(1) & (abs(np.log(ratios)) < 0.7).all(1)
        sound &= ~np.isinf(found.unit_stderr).any(1)
        correlation = np.where(
            pairs, covariance / errors[:, None] / errors[..., None], found.correlation
        )
        found.unit_stderr[sound] *= ratios[sound]
        found.correlation[sound] = correlation[sound]

    def shift(self, other: Likelihood, found: Estimates) -> np.ndarray:
        """By how many standard errors the minimum of an `other` is from that which was `found`."""
        stderr = found.unit_stderr
        change = np.where(np.isfinite(stderr), (other.gradient - self.gradient) * stderr, 0)
        return abs(np.nan_to_num(found.correlation) @ change[..., None]).max((1, 2))

    def _at(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, slopes = self.curve.linearise(values, self.x)
        return value[:, 0], slopes[:, self.parameters.free, 0]


@dataclass(frozen=True)
class _HalfDeviance:
    """For `Curve.wrapped`, with y and the roots of its weights as the last two variables."""

    noise: Noise

    def __call__(self, model: Callable[..., Array], values: Any, x: Any) -> Array:
        *x, y, sqrt_weights = x
        terms = sqrt_weights**2 * self.noise.deviance(y, model(values, x))
        return jnp.where(sqrt_weights > 0, terms, 0).sum() / 2
