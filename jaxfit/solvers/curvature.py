"""The Hessian as eigenpairs, on parameters scaled so that its diagonal is one."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.linalg import diagonal, matmul, norm, rank_tolerance
from jaxfit.solvers.objective import epsilon

MOST_DENSE_PARAMETERS = 256
_KRYLOV_SIZE = 64
_MOST_PRODUCTS_AT_ONCE = 16  # each holds a copy of every intermediate array


class Curvature(NamedTuple):
    """H ≈ Σₖ valuesₖ·vₖvₖᵀ in a subspace, and the Newton step with |valuesₖ| for the values."""

    scale: Array  # (p,): the square root of the diagonal of H
    values: Array  # (k,), ascending
    directions: Array  # (k, p), in the units of x
    step: Array  # (p,)

    @classmethod
    def at(
        cls, product: Callable[[Array], Array], x: Array, gradient: Array, free: Array, unit: Array
    ) -> Self:
        """From `product`, which multiplies by H. `unit` bounds the step where H is zero."""
        if x.size <= MOST_DENSE_PARAMETERS:
            hessian = _matrix_of(product, x)
            # |x|^1.5 has no finite curvature at its minimum. Values decide such a case.
            hessian = jnp.where(free & free[:, None] & jnp.isfinite(hessian), hessian, 0)
            size, widest = jnp.abs(diagonal(hessian)), jnp.max(jnp.abs(hessian), 1)
            size = jnp.where(size > 0, size, widest)
            stand_in = jnp.where(size > 0, 0, jnp.abs(gradient) / (2 * unit))
            scale = jnp.sqrt(size + stand_in)
            reciprocal = jnp.where(scale > 0, 1 / scale, 0)
            matrix = (hessian + jnp.diag(stand_in)) * reciprocal * reciprocal[:, None]
            values, vectors = jnp.linalg.eigh(matrix + jnp.diag(~free))
            directions = vectors.T * jnp.where(scale > 0, reciprocal, unit * free)
            noise = jnp.sum(jnp.abs(hessian * x), 1)
            scale = jnp.sqrt(size)
        else:
            basis, images = _krylov(lambda v: jnp.where(free, product(v), 0), gradient, free)
            values, vectors = jnp.linalg.eigh(matmul(basis, images.T))
            directions = matmul(vectors.T, basis)
            scale = jnp.sqrt(jnp.max(jnp.abs(values))) * free
            noise = jnp.abs(x) * jnp.abs(values).min()
        # Ignore a slope that rounding x could cause, even in a very flat direction.
        slopes = jnp.sum(directions * gradient, 1)
        real = jnp.abs(slopes) > 2 * epsilon(x) * norm(directions * noise, 1)
        floor = rank_tolerance(x.dtype) * jnp.max(jnp.abs(values))
        floor = jnp.where(floor > 0, floor, norm(gradient) / norm(2 * unit))
        lengths = jnp.where(real | jnp.isnan(slopes), slopes / jnp.fmax(jnp.abs(values), floor), 0)
        return cls(scale, values, directions, -jnp.sum(lengths[:, None] * directions, 0))

    @classmethod
    def blank(cls, x: Array) -> Self:
        count = x.size if x.size <= MOST_DENSE_PARAMETERS else _KRYLOV_SIZE
        zero = jnp.zeros((count, x.size), x.dtype)
        return cls(zero[0], zero[:, 0], zero, zero[0])

    @property
    def indefinite(self) -> Array:
        """Clearly so: just off a curved valley of minima, an eigenvalue is slightly negative."""
        return self.values[0] < -(epsilon(self.values) ** 0.25) * self.values[-1]

    def softest(self, unit: Array) -> Array:
        """The direction that rises least over a move of one `unit`, at that length."""
        reach = jnp.max(jnp.abs(self.directions) / unit, 1)
        rise = jnp.where(reach > 0, self.values / reach**2, np.inf)
        chosen = (jnp.arange(len(rise)) == jnp.argmin(rise)) & (reach > 0)
        return jnp.sum(jnp.where(chosen[:, None], self.directions / reach[:, None], 0), 0)


def _matrix_of(product: Callable[[Array], Array], x: Array) -> Array:
    """The symmetric matrix by which `product` multiplies vectors like `x`."""
    identity = jnp.eye(x.size, dtype=x.dtype)
    if x.size <= _MOST_PRODUCTS_AT_ONCE:
        return jax.vmap(product)(identity)
    groups = -(-x.size // _MOST_PRODUCTS_AT_ONCE)
    identity = jnp.pad(identity, ((0, -x.size % groups), (0, 0))).reshape(groups, -1, x.size)
    return lax.map(jax.vmap(product), identity).reshape(-1, x.size)[: x.size]


def _krylov(product: Callable[[Array], Array], gradient: Array, free: Array) -> tuple[Array, Array]:
    """Orthonormal rows that span the gradient and its images, and their products with H."""

    def extend(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        basis, wanted = carry
        # By symmetry the gradient may miss a direction of negative curvature, so add any vector.
        arbitrary = jnp.sin((k + 1) * jnp.arange(1, free.size + 1, dtype=basis.dtype) ** 1.5) * free
        pair = jnp.stack([wanted, arbitrary])
        before = norm(pair, 1)
        for _ in range(2):
            pair -= matmul(matmul(pair, basis.T), basis)
        after = norm(pair, 1)
        new = after > epsilon(pair) ** 0.5 * before
        pair = jnp.where(new[:, None], pair / after[:, None], 0)
        vector = jnp.where(new[0] & (k != 3 * _KRYLOV_SIZE // 4), pair[0], pair[1])
        image = product(vector)
        return (basis.at[k].set(vector), image), image

    start = jnp.zeros((_KRYLOV_SIZE, free.size), gradient.dtype), gradient
    (basis, _), images = lax.scan(extend, start, jnp.arange(_KRYLOV_SIZE, dtype=np.int32))
    return basis, images
