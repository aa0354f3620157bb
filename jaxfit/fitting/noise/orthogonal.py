"""Errors in x as well as in y."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.fitting.chunks import PerFit, with_fit_axis
from jaxfit.fitting.noise.base import Draw, ModelAt, Noise, weighted
from jaxfit.fitting.noise.gaussian import Gaussian

_TOLERANCE, _MOST_STEPS = 1e-9, 100  # in standard deviations of x


class _Foot(NamedTuple):
    """For each point, the nearest place on the curve so far, in standard deviations."""

    moves: Array  # (variables, points): of x
    gap: Array  # from y to the curve there
    slopes: Array  # (variables, points): of the gap

    @property
    def squared(self) -> Array:
        return self.gap**2 + jnp.sum(self.moves**2, 0)

    @property
    def step(self) -> Array:
        """To the foot of the perpendicular on the tangent."""
        offset = self.gap - jnp.sum(self.slopes * self.moves, 0)
        return -self.slopes * offset / (1 + jnp.sum(self.slopes**2, 0)) - self.moves


@dataclass(frozen=True)
class Orthogonal(Gaussian):
    """Minimises Σ min over δ of [(f(x + δ) − y)²/σ² + Σδ²/σₓ²], one small problem for each point.

    Attributes:
        pairs: For each uncertain variable, its place among a kernel's inputs and that of its σₓ.
    """

    pairs: tuple[tuple[int, int], ...] = ()
    name, independent, iterates, effort = "orthogonal distance", False, True, 4

    @classmethod
    def in_place_of(cls, noise: Noise, pairs: tuple[tuple[int, int], ...]) -> Orthogonal:
        if type(noise) is not Gaussian:
            raise ValueError(f"sigma_x needs least squares, and cannot be used with {noise.name}")
        return cls(noise.known_scale, pairs)

    @property
    def schemes(self) -> tuple[str, ...]:
        return ("parametric",)

    def moved(self, places: Sequence[int]) -> Noise:
        return replace(self, pairs=tuple((places[i], places[j]) for i, j in self.pairs))

    def effective_curve(self, model: ModelAt, points: Any, tuning: Array) -> Array:
        inputs, y, sqrt_weights = points
        weights = weighted(sqrt_weights, y.shape, jnp.ones_like(y))

        def gap_at(moves: Any, frozen: bool) -> Array:
            moved = list(inputs)
            for move, (variable, sigma) in zip(moves, self.pairs, strict=True):
                moved[variable] = inputs[variable] + move * inputs[sigma]
            return weighted(weights, y.shape, model(moved, frozen) - y)

        def foot_at(moves: Array) -> _Foot:
            along = jnp.eye(len(moves), dtype=y.dtype)[..., None] + jnp.zeros_like(y)
            pairs = [jax.jvp(lambda m: gap_at(m, True), (moves,), (one,)) for one in along]
            slopes = jnp.stack([slope for _, slope in pairs])
            return _Foot(moves, pairs[0][0], jnp.where(jnp.isfinite(slopes), slopes, 0))

        def advance(state: Any) -> Any:
            foot, length, count = state
            trial = foot_at(foot.moves + length * foot.step)
            better = trial.squared <= foot.squared * (1 + 1e-14)
            # The secant of the steps shortens those that overshoot, as they do on a sharp bend.
            left = jnp.sum(trial.step * foot.step, 0) / jnp.sum(foot.step**2, 0)
            secant = jnp.clip(jnp.nan_to_num(length / (1 - jnp.minimum(left, 0.5)), nan=1), 0.01, 4)
            foot = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, foot)
            return foot, jnp.where(better, secant, length / 4), count + 1

        def unsettled(state: Any) -> Array:
            foot, length, count = state
            return jnp.any(abs(length * foot.step) > _TOLERANCE) & (count < _MOST_STEPS)

        start = foot_at(jnp.zeros((len(self.pairs), y.size), y.dtype))
        foot, *_ = lax.while_loop(unsettled, advance, (start, jnp.ones_like(y), 0))
        # At a foot, moving it changes the distance by nothing, so it is held in the derivative.
        gap, cosine = gap_at(foot.moves, False), lax.rsqrt(1 + jnp.sum(foot.slopes**2, 0))
        side = jnp.sign(foot.gap - jnp.sum(foot.slopes * foot.moves, 0))
        distance = side * jnp.sqrt(foot.squared) + (gap - lax.stop_gradient(gap)) * cosine
        return y + distance / jnp.where(weights > 0, weights, 1)

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        inputs = list(draw.inputs)
        for pair in self.pairs:
            x, sigma = (with_fit_axis(inputs[i]) for i in pair)
            noise = draw.level * sigma.reshape(len(sigma), -1) * rng.normal(size=draw.shape)
            inputs[pair[0]] = PerFit(x + noise)
        return super().simulate(rng, draw)._replace(inputs=inputs)

    def describe_errors(self, dof: int) -> str:
        if self.known_scale:
            return "Errors follow from the given sigma and sigma_x."
        return super().describe_errors(dof)

    def for_kernel(self) -> Noise:
        return replace(self, known_scale=False)
