"""One sparse regression on many columns, solved exactly on a few of them.

A column that is left out has a zero coefficient at the minimum if its correlation with the residual
is within the ℓ1 penalty. Where that holds for them all, the small problem's answer and duality gap
are those of the whole. The test is one pass over the matrix, where its Gram matrix takes p of them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.arrays import Values, column_names
from jaxfit.backend.devices import one_blas_thread, put
from jaxfit.linear.condense import Rows, suits_host
from jaxfit.linear.data import Regression, checked, regress
from jaxfit.status import Status

_LEAST_COLUMNS, _LEAST_ENTRIES = 128, 1 << 16  # of a problem that gains by this
_MOST_COPIED = 1 << 25  # entries: the other route reads a tall matrix in blocks
_LEAST_SET = 32  # sets have powers of two for sizes, so that few programs are compiled
_MOST_GUESSES, _MOST_SOLVES = 20, 4


def regress_sparsely[R: Regression](
    kernel: Callable[..., R], A: Values, y: Values, lam: Any, *ratio: Any, **options: Any
) -> R:
    """As `regress`, for the kernel of a lasso, or of an elastic net with its ℓ1 `ratio`."""
    matrix, target, weights = checked(A, y, options.get("weights"))
    is_large = matrix.shape[1] >= _LEAST_COLUMNS and matrix.size >= _LEAST_ENTRIES
    intercept, standardise = (bool(options.get(name)) for name in ("intercept", "standardise"))
    is_copied = intercept or weights is not None or matrix.dtype != np.float64
    has_room = not is_copied or matrix.size <= _MOST_COPIED
    if is_large and has_room and suits_host(matrix, target, weights):

        def solve(chosen: np.ndarray) -> R:
            return regress(kernel, matrix.take(chosen, 1), target, lam, *ratio, **options)

        with one_blas_thread(), np.errstate(all="ignore"):
            rows = Rows.of(matrix, target, weights, intercept)
            found = _Whole.of(rows, standardise, float(lam), *map(float, ratio)).solved(solve)
        if found:
            return dataclasses.replace(found, columns=column_names(A))
    return regress(kernel, A, y, lam, *ratio, **options)


class _Whole(NamedTuple):
    """The objective ½‖target − design·w‖² + Σ limitⱼ|wⱼ| + ½Σ ridgeⱼwⱼ²."""

    design: np.ndarray
    target: np.ndarray
    limit: np.ndarray
    ridge: np.ndarray

    @classmethod
    def of(cls, rows: Rows, standardise: bool, lam: float, ratio: float = 1) -> Self:
        design, target, _, weights = rows.block(slice(None))
        count = len(design) if weights is None else weights.sum()
        if rows.intercept:
            ones, design = design[:, 0], design[:, 1:]
            design -= np.outer(ones, ones @ design / count)
            target = target - ones * (ones @ target / count)
        scale = np.ones(design.shape[1])
        if standardise:
            scale = np.sqrt(np.einsum("ij,ij->j", design, design) / count)
            scale[(scale < 1e-100) | (scale > 1e100)] = np.nan  # the squares have lost their digits
            scale[~design.any(0)] = 1
        return cls(
            design, target, count * lam * ratio * scale, count * lam * (1 - ratio) * scale**2
        )

    def solved[R: Regression](self, solve: Callable[[np.ndarray], R]) -> R | None:
        """The answer from `solve` on some columns. None if many are in use or the data are bad."""
        coef, pull = self._guess()
        for _ in range(_MOST_SOLVES):
            used = np.count_nonzero(coef) + np.count_nonzero((pull > 1) & (coef == 0))
            size = max(_LEAST_SET, 1 << int(used).bit_length())
            if 1.5 * size > len(coef) or not np.isfinite(pull).all():
                return None
            # The columns in use stay, so the objective falls in each round.
            chosen = np.sort(np.argpartition(np.where(coef, np.inf, pull), -size)[-size:])
            result = solve(chosen)
            if int(result.status) != Status.CONVERGED:
                return None
            coef[chosen] = result.coef
            pull = abs((self.target - self.design @ coef) @ self.design) / self.limit
            if np.delete(pull, chosen).max() <= 1:
                return dataclasses.replace(result, coef=put(coef))
        return None

    def _guess(self) -> tuple[np.ndarray, np.ndarray]:
        """Rough coefficients, and the size of each column's correlation over its limit.

        Each round adds the columns that pull hardest, and drops those that get the wrong sign.
        That is quick, and is sure of nothing.
        """
        from scipy.linalg import lapack  # slow to import

        coef, moments = np.zeros(self.design.shape[1]), self.target @ self.design
        slope = moments
        for _ in range(_MOST_GUESSES):
            pull, used = abs(slope) / self.limit, np.flatnonzero(coef)
            wanted = np.flatnonzero((pull > 1) & (coef == 0))
            if len(wanted) <= len(used) // 16 or 3 * len(used) > len(coef):
                break
            room = min(max(_LEAST_SET, len(used)), (len(self.target) - len(used)) // 2)
            chosen = np.append(used, wanted[np.argsort(-pull[wanted])[:room]])
            columns, sign = self.design.take(chosen, 1), np.sign(slope[chosen])
            gram = columns.T @ columns
            gram.flat[:: len(gram) + 1] = gram.diagonal() * (1 + 1e-9) + self.ridge[chosen]
            right = moments[chosen] - sign * self.limit[chosen]
            kept, coef[:] = np.arange(len(chosen)), 0
            while kept.size:
                values = lapack.dposv(gram[kept][:, kept], right[kept])[1]
                if (agree := values * sign[kept] > 0).all():
                    coef[chosen[kept]] = values
                    break
                kept = kept[agree]
            slope = (self.target - columns @ coef[chosen]) @ self.design
        return coef, abs(slope) / self.limit
