"""A tall sum of squares in NumPy's arrays, reduced to a triangle before JAX sees it.

JAX would copy the matrix, and XLA has no symmetric product, so its Gram matrix takes two to three
times as long as that of BLAS. The triangle also has one shape for any number of rows.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.arrays import floating, namespace
from jaxfit.backend.compile import is_eager
from jaxfit.backend.devices import host_will_do, on_all_cores, on_cpu, one_blas_thread
from jaxfit.criteria import fingerprint
from jaxfit.linear.factor import is_sound

_LEAST_WORK, _WORK_OF_A_THREAD = 1 << 20, 1 << 25  # multiplications
_PASS = 16  # the multiplications that take as long as reading one entry
_MOST_THREADS = 32
_BLOCK = 1 << 17  # entries, which stay in cache
_SAMPLE = 256  # rows


class Totals(NamedTuple):
    """What a likelihood needs of the rows, apart from their residuals."""

    points: Any
    weight: Any
    log_weights: Any
    fingerprint: Any

    @classmethod
    def of(cls, y: Any, weights: Any, hashed: bool = True) -> Self:
        """Unless `hashed`, the fingerprint is zero, which saves a tenth of a ridge fit's time."""
        if weights is None:
            return cls(float(len(y)), float(len(y)), 0.0, hashed and fingerprint(y))
        xp, used = namespace(y, weights), weights > 0
        logs = xp.log(xp.where(used, weights, 1)).sum()
        return cls(
            used.sum(dtype=weights.dtype), weights.sum(), logs, hashed and fingerprint(y, used)
        )


class Condensed(NamedTuple):
    """The fields of a `Data` whose rows are those of `compress`."""

    columns: Any  # (p + 1, p)
    y: Any
    centre: Any
    scale: Any
    level: Any
    totals: Totals


@np.errstate(all="ignore")
def condense(
    A: Any,
    y: Any,
    weights: Any,
    intercept: bool,
    standardise: bool,
    ridge: Any = 0,
    hashed: bool = True,
) -> Condensed | None:
    """The problem with the penalty ridge·‖w‖², or None if it is better left to `compress`.

    That is so for bad data too, and for any that are too ill-conditioned for Cholesky's method.
    """
    count, size = A.shape
    if count < 4 * size or A.size * max(size, _PASS) < _LEAST_WORK:
        return None
    if not suits_host(A, y, weights):
        return None
    with one_blas_thread():
        return _condensed(Rows.of(A, y, weights, intercept), standardise, float(ridge), hashed)


def suits_host(A: Any, y: Any, weights: Any) -> bool:
    """Whether NumPy may work on these: one output in float64 on a CPU, with usable weights."""
    if y.ndim > 1 or not all(a is None or type(a) is np.ndarray for a in (A, y, weights)):
        return False
    if not (is_eager() and on_cpu() and host_will_do() and floating(A, y) == np.float64):
        return False
    return weights is None or bool(weights.min() >= 0 and weights.any())


class Rows(NamedTuple):
    """With an intercept, they are shifted to near their mean, and a column of ones comes first."""

    A: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    intercept: bool
    centre: Any = 0.0
    level: Any = 0.0

    @classmethod
    def of(cls, A: Any, y: Any, weights: Any, intercept: bool) -> Self:
        if not intercept:
            return cls(A, y, weights, intercept)
        used: Any = range(len(A)) if weights is None else np.flatnonzero(weights)
        some = np.asarray(used[:: 1 + len(used) // _SAMPLE])
        sample = np.column_stack([A[some], y[some]]).astype(float)
        shares = None if weights is None else weights[some]
        mean = sample[0] + np.average(sample - sample[0], 0, shares)  # exact in a constant column
        return cls(A, y, weights, intercept, mean[:-1], mean[-1])

    def block(self, rows: slice) -> tuple[Any, Any, Any, Any]:
        """The design and target of these rows, and their y and weights."""
        A, y = self.A[rows], self.y[rows].astype(float, copy=False)
        if self.weights is None and not self.intercept:
            return A.astype(float, copy=False), y, y, None
        design, target = np.empty((len(A), self.intercept + A.shape[1])), y - self.level
        design[:, : self.intercept] = 1
        np.subtract(A, self.centre, out=design[:, self.intercept :])
        if self.weights is None:
            return design, target, y, None
        roots = np.sqrt(weights := self.weights[rows].astype(float))
        design[weights == 0] = target[weights == 0] = 0
        design *= roots[:, None]
        return design, target * roots, y, weights

    def summed(self, terms: Callable[..., tuple[Any, ...]], cost: int) -> Any:
        """The sums of the `terms` of each block, which `cost` so many multiplications an entry.

        The pieces do not depend on the number of cores, so neither does the rounding.
        """
        count, size = self.A.shape
        threads = min(self.A.size * cost // _WORK_OF_A_THREAD, count // size, _MOST_THREADS)
        share = -(-count // (1 << max(threads.bit_length() - 1, 0)))
        height = max(_BLOCK // size, 4 * size)

        def total(parts: Any) -> Any:
            return functools.reduce(lambda a, b: [*map(operator.add, a, b, strict=True)], parts)

        def work(first: int) -> Any:
            last = min(first + share, count)
            blocks = (slice(i, min(i + height, last)) for i in range(first, last, height))
            with np.errstate(all="ignore"):
                return total(terms(*self.block(rows)) for rows in blocks)

        return total(on_all_cores(work, range(0, count, share)))


def _condensed(rows: Rows, standardise: bool, ridge: float, hashed: bool) -> Condensed | None:
    from scipy.linalg import lapack  # slow to import

    def products(design: Any, target: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        return design.T @ design, target @ design, target @ target, *Totals.of(y, weights, hashed)

    size, own = rows.A.shape[1], slice(rows.intercept, None)
    gram, moments, squares, *totals = rows.summed(products, max(size, 2 * _PASS))
    scale, penalty = np.ones(size), np.zeros(len(gram))
    if standardise:
        weight = Totals(*totals).weight
        means = rows.intercept * gram[0, own] / weight
        scale = np.sqrt(gram.diagonal()[own] / weight - means**2)
    penalty[own] = ridge * scale**2
    np.einsum("ii->i", gram)[:] += penalty
    norms = np.sqrt(gram.diagonal())
    gram *= np.outer(1 / norms, 1 / norms)
    factor, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    sizes = np.r_[norms, scale, np.sqrt(squares)]
    if failed or not np.isfinite(sizes).all():
        return None
    if not is_sound(1 / np.float64(lapack.dpocon(factor, 1)[0]), sizes):
        return None
    factor *= norms
    first = lapack.dtrtrs(factor, moments, trans=1)[0]
    coef = lapack.dtrtrs(factor, first)[0]

    def misfit(design: Any, target: Any, *_: Any) -> tuple[Any, ...]:
        residual = target - design @ coef
        return residual @ design, residual @ residual

    slope, left = rows.summed(misfit, _PASS)
    second = lapack.dtrtrs(factor, slope - penalty * coef, trans=1)[0]
    target = np.append(first + second, max(left + penalty @ coef**2 - second @ second, 0) ** 0.5)
    # The row of the ones holds what the shift left of the means.
    centre = rows.centre + rows.intercept * factor[0, own] / factor[0, 0]
    level = rows.level + rows.intercept * target[0] / factor[0, 0]
    columns = np.zeros((size + 1, size))
    np.divide(factor[own, own], scale, out=columns[:-1])
    return Condensed(columns, target[own], centre, scale, level, Totals(*totals))
