"""Least squares on some of the columns: the first few, the best few, or the large ones."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array
from jaxfit.linalg import gram_schmidt_step
from jaxfit.linear.data import Data, condensable, direct, regress
from jaxfit.linear.factor import least_squares, lengths
from jaxfit.linear.squares import LeastSquares, Scored, scores, summarise
from jaxfit.losses import lp_norm

MOST_SUBSETS = 5_000_000


def nested(
    A: Values, y: Values, *, weights: Values | None = None, intercept: bool = False
) -> Scored:
    """The fits on the first 1, 2, ..., p columns of A, from one QR.

    `coef` has shape (p, p), with zeros above the diagonal, and `rss`, `aic` and the rest
    have shape (p,). A column that depends on earlier ones gets a zero coefficient.

    Examples:
        >>> fits = jf.linear.nested([[1, 0], [1, 1], [1, 2]], [1, 3, 5])
        >>> np.round(fits.coef, 9).tolist()
        [[3.0, 0.0], [1.0, 2.0]]
    """
    return regress(_nested, A, y, weights=weights, intercept=intercept)


@direct
@condensable
def _nested(data: Data) -> Scored:
    triangle = jnp.column_stack(data.compressed())
    norms, height = lengths(triangle), len(triangle)
    left, kept = _eliminate((triangle / norms).T)
    left *= norms[-1]
    statistics = scores(data, lp_norm(left[:, :height], 2, 1), jnp.cumsum(kept))
    return data.finish(Scored, (0 - left[:, height:]) / norms[:-1], **statistics)


def _eliminate(rows: Array) -> tuple[Array, Array]:
    """Modified Gram–Schmidt on rows: the last row after each step, and which steps counted."""
    count, height = rows.shape
    work = jnp.hstack([rows, jnp.eye(count, count - 1, dtype=rows.dtype)])

    def step(work: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        work, _, kept = gram_schmidt_step(work, k, height)
        return work, (work[-1], kept)

    return lax.scan(step, work, jnp.arange(count - 1))[1]


def best_subset(
    A: Values, y: Values, size: int, *, weights: Values | None = None, intercept: bool = False
) -> LeastSquares:
    """Minimise ‖y − Aw‖ with at most `size` non-zeros, by trying every subset.

    Raises `ValueError` if there are more than 5,000,000. The errors and likelihood take
    the subset as given: they do not allow for the search.

    Examples:
        >>> A = [[1, 0, 1], [0, 1, 1], [0, 0, 1]]
        >>> np.round(jf.linear.best_subset(A, [2, 2, 2], 1).coef, 9).tolist()
        [0.0, 0.0, 2.0]
    """
    columns = as_array(A, "A", 2).shape[1]
    if not isinstance(size, int | np.integer) or not 1 <= size <= columns:
        raise ValueError(f"size must be an integer from 1 to {columns}, not {size!r}")
    if (subsets := math.comb(columns, size)) > MOST_SUBSETS:
        raise ValueError(
            f"there are {subsets:,} subsets of {size} among {columns} columns, and the limit is "
            f"{MOST_SUBSETS:,}: lower size, or use lasso_path and threshold"
        )
    return regress(_best_subset, A, y, weights=weights, intercept=intercept, size=int(size))


@condensable
def _best_subset(data: Data, size: int) -> LeastSquares:
    compressed = data.compressed()
    triangle = jnp.column_stack(compressed)
    rows = lax.stop_gradient(triangle / lengths(triangle)).T
    columns = len(rows) - 1
    counts = [[math.comb(n, k) for n in range(columns)] for k in range(size, 0, -1)]
    table = np.minimum(np.array(counts, object), MOST_SUBSETS).astype(int)

    def subset(index: Array) -> Array:
        """The combinatorial number system: index = Σ C(memberₖ, k)."""

        def member(index: Array, counts: Array) -> tuple[Array, Array]:
            found = jnp.sum(counts <= index) - 1
            return index - counts[found], found

        return lax.scan(member, index, jnp.asarray(table))[1]

    def misfit(index: Array) -> Array:
        left = _eliminate(rows[jnp.append(subset(index), columns)])[0]
        return jnp.sum(left[-1, : len(triangle)] ** 2)

    best = jnp.argmin(lax.map(misfit, jnp.arange(math.comb(columns, size)), batch_size=128))
    return _refit(data, *compressed, jnp.zeros(columns, bool).at[subset(best)].set(True), True)


def threshold(
    A: Values,
    y: Values,
    cutoff: Values,
    *,
    coef: Values | None = None,
    repeat: bool = False,
    weights: Values | None = None,
    intercept: bool = False,
) -> LeastSquares:
    """Drop the coefficients smaller in magnitude than `cutoff`, and refit the others.

    Args:
        coef: The coefficients to judge, shape (p,); by default those of `lstsq`.
        repeat: Go on until no refitted coefficient is below `cutoff`.

    Examples:
        >>> fit = jf.linear.threshold([[1, 0], [1, 1], [1, 2]], [0.1, 2, 4], 0.2)
        >>> np.round(fit.coef, 9).tolist()
        [0.0, 2.0]
    """
    columns = as_array(A, "A", 2).shape[1]
    if coef is not None and (coef := as_array(coef, "coef")).shape != (columns,):
        raise ValueError(f"coef must have shape ({columns},), not {coef.shape}")
    numbers = as_array(cutoff, "cutoff", 0), coef
    return regress(_threshold, A, y, *numbers, weights=weights, intercept=intercept, repeat=repeat)


@condensable
def _threshold(data: Data, cutoff: Array, coef: Array | None, repeat: bool) -> LeastSquares:
    compressed = data.compressed()
    (matrix, target), cutoff = lax.stop_gradient((compressed, cutoff))

    def solve(used: Array | bool) -> Array:
        return least_squares(matrix * used, target).coef

    def prune(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        used = carry[0] & (jnp.abs(solve(carry[0])) >= cutoff)
        return used, jnp.any(used != carry[0])

    coef = solve(True) if coef is None else coef
    used = jnp.abs(coef) >= cutoff
    if repeat:
        used = lax.while_loop(lambda carry: carry[1], prune, (used, jnp.array(True)))[0]
    return _refit(data, *compressed, used, (cutoff >= 0) & jnp.isfinite(coef).all())


def _refit(data: Data, matrix: Array, target: Array, used: Array, valid: Any) -> LeastSquares:
    solved = least_squares(matrix * used, target)
    solved = solved._replace(coef=jnp.where(used, solved.coef, 0))
    return summarise(data._replace(centre=data.centre * used), matrix * used, target, solved, valid)
