"""The Hessian as eigenpairs, on parameters scaled so that its diagonal is one."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.krylov import Product, column_norms, conjugate_gradients, probe
from jaxfit.linalg import diagonal, norm, rank_tolerance
from jaxfit.solvers.objective import Objective, epsilon

MOST_DENSE_PARAMETERS = 256
_MOST_PRODUCTS_AT_ONCE = 16  # each holds a copy of every intermediate array


class Curvature(NamedTuple):
    """H ≈ Σₖ valuesₖ·vₖvₖᵀ in a subspace, and the Newton step with |valuesₖ| for the values."""

    scale: Array  # (p,): the square root of the diagonal of H
    values: Array  # (k,), ascending
    directions: Array  # (k, p), in the units of x
    step: Array  # (p,)
    bold_step: Array  # (p,): one that also follows the slopes that may be only rounding
    hidden_gain: Array  # the least decrease that is on offer where rounding hides the curvature
    singular: Array  # whether it hides any, among parameters that no bound surely holds

    @classmethod
    def at(
        cls, problem: Objective, product: Product, x: Array, gradient: Array, unit: Array
    ) -> Self:
        """From `product`, which multiplies by H. `unit` bounds the step where H is zero."""
        free = problem.free(x, gradient)
        if x.size > MOST_DENSE_PARAMETERS:
            gradient = jnp.where(free, gradient, 0)
            return cls._iterated(
                lambda v: jnp.where(free, product(v * free), 0), gradient, unit, free
            )
        hessian = _matrix_of(product, x)
        # |x|^1.5 has no finite curvature at its minimum. Values decide such a case.
        hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
        decomposed = functools.partial(cls._decomposed, hessian, x, gradient, unit)
        found = decomposed(free)
        if (bounds := problem.bounds) is None:
            return found

        def release(carry: tuple[Array, Array, Self]) -> tuple[Array, Array, Self]:
            loose, *_ = carry
            wider = decomposed(free | loose)
            outwards = jnp.where(x <= bounds[0], wider.bold_step < 0, wider.bold_step > 0)
            return loose & ~outwards, jnp.any(loose & outwards), wider

        # A slope that rounding x could cause is no proof that its bound holds. Try without such
        # bounds, and put back those that the step would cross.
        margin = 4 * epsilon(x) * jnp.sum(jnp.abs(hessian * x), 1)
        loose = problem.free(x, gradient, margin) & ~free
        *_, wider = lax.while_loop(lambda carry: carry[1], release, (loose, loose.any(), found))
        return wider._replace(
            scale=found.scale, values=found.values, directions=found.directions, step=found.step
        )

    @classmethod
    def _decomposed(
        cls, hessian: Array, x: Array, gradient: Array, unit: Array, free: Array
    ) -> Self:
        hessian, gradient = (
            jnp.where(free & free[:, None], hessian, 0),
            jnp.where(free, gradient, 0),
        )
        size, widest = jnp.abs(diagonal(hessian)), jnp.max(jnp.abs(hessian), 1)
        size = jnp.where(size > 0, size, widest)
        stand_in = jnp.where(size > 0, 0, jnp.abs(gradient) / (2 * unit))
        scale = jnp.sqrt(size + stand_in)
        reciprocal = jnp.where(scale > 0, 1 / scale, 0)
        matrix = (hessian + jnp.diag(stand_in)) * reciprocal * reciprocal[:, None]
        values, vectors = jnp.linalg.eigh(matrix + jnp.diag(~free))
        directions = vectors.T * jnp.where(scale > 0, reciprocal, unit * free)
        noise = jnp.sum(jnp.abs(hessian * x), 1)
        # Ignore a slope that rounding x could cause, even in a very flat direction.
        slopes = jnp.sum(directions * gradient, 1)
        real = jnp.abs(slopes) > 2 * epsilon(x) * norm(directions * noise, 1)
        floor = rank_tolerance(x.dtype) * jnp.max(jnp.abs(values))
        floor = jnp.where(floor > 0, floor, norm(gradient) / norm(2 * unit))
        lengths = jnp.where(real | jnp.isnan(slopes), slopes / jnp.fmax(jnp.abs(values), floor), 0)
        bold = slopes / jnp.fmax(jnp.abs(values), floor * epsilon(x) / rank_tolerance(x.dtype))
        step, bold_step = (-jnp.sum(each[:, None] * directions, 0) for each in (lengths, bold))
        gain = jnp.sum(jnp.where(jnp.abs(values) < floor, slopes * bold, 0))
        singular = jnp.sum(values < 2 * epsilon(x) * values[-1]) > jnp.sum(free & (scale == 0))
        return cls(jnp.sqrt(size), values, directions, step, bold_step, gain, singular)

    @classmethod
    def _iterated(cls, product: Product, gradient: Array, unit: Array, free: Array) -> Self:
        """By conjugate gradients: the step, and a solve for any vector, which turns out soft.

        By symmetry the gradient may miss a direction of negative curvature. That vector does not.
        """
        eps, size = epsilon(gradient), column_norms(product, gradient.size, gradient)
        size = jnp.where(jnp.isfinite(size), size, 0)
        stand_in = jnp.where(size > 0, 0, jnp.abs(gradient) / (2 * unit))
        least = eps * jnp.max(size * unit**2)
        weights = size + stand_in
        weights = jnp.where(weights > 0, weights, jnp.where(least > 0, least, 1) / unit**2)

        def solve(case: tuple[Array, Array]) -> tuple[Array, Array]:
            b, ridge = case[0], stand_in + case[1] * weights
            found = conjugate_gradients(lambda v: product(v) + ridge * v, b, eps**0.55, weights)
            return found.solution, found.concave

        anywhere = probe(0, free.size, gradient.dtype) * jnp.sqrt(weights) * free
        # The larger ridge passes over the slight negative curvature beside a valley of minima.
        ridges = jnp.array([eps, eps**0.5], gradient.dtype)
        (step, soft), concave = lax.map(solve, (jnp.stack([-gradient, anywhere]), ridges))
        bent = concave[1].any()
        # A parameter with no curvature adds nothing to that direction, but would dwarf it.
        soft = jnp.where(bent, concave[1] * (size > 0), soft)
        soft /= jnp.where(soft.any(), norm(soft * jnp.sqrt(weights)), 1)
        value = jnp.where(bent, jnp.sum(soft * product(soft)), 1)
        # Where the way curves down, go on along it in proportion to the step so far.
        onward = concave[0] / norm(concave[0] / unit) * jnp.maximum(norm(step / unit), 0.1)
        step += jnp.where(concave[0].any(), onward, 0)
        gain, singular = jnp.zeros_like(value), jnp.array(False)
        return cls(jnp.sqrt(size), value[None], soft[None], step, step, gain, singular)

    @classmethod
    def blank(cls, x: Array) -> Self:
        count = x.size if x.size <= MOST_DENSE_PARAMETERS else 1
        zero = jnp.zeros((count, x.size), x.dtype)
        return cls(zero[0], zero[:, 0], zero, zero[0], zero[0], zero[0, 0], jnp.array(False))

    @property
    def indefinite(self) -> Array:
        """Clearly so: just off a curved valley of minima, an eigenvalue is slightly negative."""
        return self.values[0] < -(epsilon(self.values) ** 0.25) * jnp.maximum(self.values[-1], 1)

    def rounding(self, x: Array) -> Array:
        """How much rounding x can raise the objective, which is all that an exact fit leaves."""
        return (4 * epsilon(x) * norm(self.scale * x)) ** 2

    def softest(self, unit: Array) -> Array:
        """The direction that rises least over a move of one `unit`, at that length."""
        reach = jnp.max(jnp.abs(self.directions) / unit, 1)
        rise = jnp.where(reach > 0, self.values / reach**2, np.inf)
        chosen = (jnp.arange(len(rise)) == jnp.argmin(rise)) & (reach > 0)
        return jnp.sum(jnp.where(chosen[:, None], self.directions / reach[:, None], 0), 0)


def _matrix_of(product: Product, x: Array) -> Array:
    """The symmetric matrix by which `product` multiplies vectors like `x`."""
    identity = jnp.eye(x.size, dtype=x.dtype)
    if x.size <= _MOST_PRODUCTS_AT_ONCE:
        return jax.vmap(product)(identity)
    groups = -(-x.size // _MOST_PRODUCTS_AT_ONCE)
    identity = jnp.pad(identity, ((0, -x.size % groups), (0, 0))).reshape(groups, -1, x.size)
    return lax.map(jax.vmap(product), identity).reshape(-1, x.size)[: x.size]
