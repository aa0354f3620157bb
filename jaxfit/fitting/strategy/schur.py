"""Eliminating each row's own parameters from a global fit, and the joint errors that follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.compile import cached, compiled
from jaxfit.fitting.chunks import for_each_row
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.execute.kernel import Kernel
from jaxfit.fitting.execute.rows import Arguments, RowExecutor, Tiling
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.options import SolveOptions
from jaxfit.linalg import Triangle, gram_schmidt_step, norm

_LEAST_INVOLVED = 1e-6  # the part of a null vector that is more than rounding


class RowFactors(NamedTuple):
    """For each row, the R of [J r] on all free parameters. A row with bad data is all NaN."""

    points: np.ndarray
    size: np.ndarray  # ‖r‖, or the root of the deviance
    magnitude: np.ndarray  # of the data
    square: np.ndarray

    @classmethod
    def at(
        cls,
        executor: RowExecutor,
        noise: Noise,
        free: list[int],
        rows: Any,
        values: Any,
        tuning: Any = None,
    ) -> RowFactors:
        """The columns come in the order of `free`."""
        width, moving = len(free) + 1, tuple(sorted(free))

        def build(kernel: Kernel, tiling: Tiling) -> Callable[..., Any]:
            return _factoriser(kernel._replace(free=moving), tiling)

        options = SolveOptions(noise, finite_difference_fallback=True, tuning=tuning)
        out = np.empty((len(rows), 3 + width**2), order="F")
        executor.map(build, options, rows, values, out)
        points, size, magnitude = out.T[:3]
        square = out[:, 3:].reshape(-1, width, width)[..., [*map(moving.index, free), -1]]
        return cls(points, size, magnitude, square)


class Complement(NamedTuple):
    """The problem left to the shared parameters when each row's own follow them.

    Its `triangle` is the square root of the Schur complement of JᵀJ. The columns keep the scale
    that they had before, so that what the rows' own parameters absorb entirely loses its rank.
    """

    triangle: Any
    norms: np.ndarray  # (rows, own): of the columns
    shares: np.ndarray  # (rows, shared): each row's part of a shared column
    slopes: np.ndarray  # (rows, own, shared): how the own parameters follow, on unit columns
    scores: np.ndarray  # (rows, shared): each row's part of −Jᵀr, with its own parameters following

    @classmethod
    def of(cls, rows: RowFactors, held: np.ndarray) -> Complement:
        """`held` marks, for each row, which of its own parameters (the first) are on a bound."""
        (count, own), width = held.shape, rows.square.shape[1]
        norms = np.hypot.reduce(rows.square, 1)
        totals = np.hypot.reduce(np.column_stack([norms[:, own:-1], rows.size]), 0)
        scale = np.hstack([np.where(held, 0, norms[:, :own]), np.tile(totals, (count, 1))])
        # Gram–Schmidt, with an identity underneath to record the recipe of each column.
        recipes = np.broadcast_to(np.eye(own, width), (count, own, width))
        # With the rows on the fastest axis, NumPy's loops are long.
        work = np.asfortranarray(np.hstack([_over(rows.square, scale[:, None]), recipes]))
        for k in range(own):
            work[..., k:] = gram_schmidt_step(work[..., k:].mT, 0, width)[0].mT
        left = np.linalg.qr(work[:, :width, own:].reshape(count * width, -1), mode="r")
        shares = _over(norms[:, own:-1], totals[:-1])
        scores = -np.vecmat(work[:, :width, -1], work[:, :width, own:-1]) * totals[:-1] * totals[-1]
        triangle = Triangle(totals, left)  # type: ignore[arg-type]
        return cls(triangle, norms[:, :own], shares, work[:, width:, own:-1], scores)

    def axes(self, shared: Estimates, rank: int) -> np.ndarray:
        """(shared, rank): a square root of the covariance of `shared`, for unit noise."""
        free = ~np.isnan(shared.unit_stderr[0])
        _, sizes, directions = np.linalg.svd(self.triangle.matrix[:, :-1] * free)
        return _over(directions[:rank].T / sizes[:rank], (free * shared.column_norms).T)

    def joint(self, own: Estimates, shared: Estimates, axes: np.ndarray, order: Any) -> Estimates:
        """Each row's block of the covariance: A⁻¹ ⊕ 0 + WCWᵀ, with own + shared put in `order`.

        A⁻¹ is the covariance of `own` with `shared` held, C that of `shared`, of which `axes` is a
        square root, and W the slopes with an identity underneath.
        """
        (count, size), free = own.x.shape, ~np.isnan(shared.unit_stderr[0])

        def beside(each: np.ndarray, common: np.ndarray) -> np.ndarray:
            return np.hstack([each, np.broadcast_to(common, (count, *np.squeeze(common, 0).shape))])

        unseen = np.linalg.svd(self.triangle.matrix[:, :-1] * free)[2][axes.shape[1] :]
        slopes = beside(self.slopes, np.eye(len(free))[None]) * free
        norms = beside(self.norms, shared.column_norms)
        coupled = _over(slopes @ (shared.column_norms.T * axes), norms[..., None])
        least = _LEAST_INVOLVED * self.shares.sum(1, keepdims=True)
        loose = np.linalg.norm(slopes[:, :size] @ unseen.T, axis=2) > least
        alone = beside(
            np.where(loose, np.inf, own.unit_stderr),
            np.where(np.isfinite(shared.unit_stderr), 0, shared.unit_stderr),
        )
        known = np.isfinite(alone)
        stderr = np.where(known, np.hypot(alone, np.hypot.reduce(coupled, 2, initial=0)), np.nan)
        unit, part = coupled / stderr[..., None], (alone / stderr)[:, :size, None]
        correlation = unit @ unit.mT
        correlation[:, :size, :size] += own.correlation * part * part.mT
        correlation[~(known[:, None] & known[..., None])] = np.nan
        joint = Estimates.zeros(count, len(order))
        joint.norm, joint.rounding, joint.rank, joint.origin = (
            own.norm,
            own.rounding,
            own.rank,
            own.origin,
        )
        joint.noise, joint.x = shared.noise, beside(own.x, shared.x)[:, order]
        joint.unit_stderr = np.where(known, stderr, alone)[:, order]
        joint.column_norms, joint.correlation = norms[:, order], correlation[:, order][..., order]
        return joint


def _over(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top/bottom, or zero where `bottom` is."""
    return top / np.where(bottom == 0, np.inf, bottom)


def _triangle(columns: Array) -> Array:
    """R by modified Gram–Schmidt, which for many short columns is far quicker than LAPACK."""
    scale = jnp.maximum(jnp.abs(columns).max(1, keepdims=True), jnp.finfo(columns.dtype).tiny)

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        rest, products, kept = gram_schmidt_step(rest, k, rest.shape[1])
        return rest, products * jnp.where(kept, lax.rsqrt(products[k]), 0)

    return lax.scan(eliminate, columns / scale, jnp.arange(len(columns)))[1] * scale.T


@cached
def _factoriser(kernel: Kernel, tiling: Tiling) -> Callable[..., Any]:
    def one(arguments: Arguments) -> Array:
        problem = kernel.residuals(*arguments)
        columns, cost = problem.weighted(kernel.start(arguments.controls))
        square = _triangle(jnp.asarray(columns))
        size = norm(square[:, -1]) if cost is None else jnp.sqrt(cost)
        return jnp.append(jnp.array([problem.count, size, problem.magnitude]), square)

    return compiled(for_each_row(one, tiling.capacity, tiling.lanes), "bulk")
