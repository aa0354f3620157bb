"""Linear algebra. As in JAX, a matrix that cannot be factorised gives NaN and raises nothing."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit.backend.interpreter.rules import CALL, Step, dtype_of, require, rule, shape_in


def _cost(equation: Any, each: float, passes: float = 1) -> float:
    """`each` for every matrix, and `passes` times the arithmetic of a QR factorisation."""
    *batch, rows, columns = shape_in(equation)
    # A full factor can be far larger than the matrix.
    entries = max(
        rows * columns, *(math.prod(var.aval.shape[len(batch) :]) for var in equation.outvars)
    )
    arithmetic = passes * entries * (4 + min(rows, columns) / 3)
    return 25 * CALL + math.prod(batch) * (each + arithmetic)


def _each_matrix(equation: Any, factorise: Callable[[Any], Any], stacks: bool) -> Any:
    """`factorise` for any batch. If it `stacks`, it first tries all the matrices in one call."""

    def each(matrices: Any) -> Any:
        if stacks:
            with contextlib.suppress(np.linalg.LinAlgError):
                return factorise(matrices)
        blanks = [(var.aval.shape, dtype_of(var)) for var in equation.outvars]
        factors = [np.full(shape, np.nan if t.kind in "fc" else 0, t) for shape, t in blanks]
        for index in np.ndindex(matrices.shape[:-2]):
            with contextlib.suppress(np.linalg.LinAlgError):
                for factor, part in zip(factors, factorise(matrices[index]), strict=True):
                    factor[index] = part
        return factors

    require(math.prod(shape_in(equation)), equation)
    return each if equation.primitive.multiple_results else lambda matrices: each(matrices)[0]


def _finite(matrix: Any) -> Any:
    if not np.isfinite(matrix).all():  # on which LAPACK's iterations may never end
        raise np.linalg.LinAlgError
    return matrix


@rule("cholesky")
def _cholesky(equation: Any) -> Step:
    each = _each_matrix(equation, lambda a: [np.linalg.cholesky(a)], stacks=True)
    return Step(lambda a: np.tril(each(a)), _cost(equation, 200, 0.5))


@rule("qr")
def _qr(equation: Any, pivoting: bool, full_matrices: bool, **_: Any) -> Step:
    def plain(a: Any) -> Any:
        return np.linalg.qr(a, "complete" if full_matrices else "reduced")

    def pivoted(a: Any) -> Any:
        import scipy.linalg  # slow to import, so NumPy does what it can

        mode = "full" if full_matrices else "economic"
        return scipy.linalg.qr(a, mode=mode, pivoting=True, check_finite=False)

    if pivoting:
        return Step(_each_matrix(equation, pivoted, stacks=False), _cost(equation, 40 * CALL, 2))
    return Step(_each_matrix(equation, plain, stacks=True), _cost(equation, 2 * CALL, 2))


@rule("lu")
def _lu(equation: Any) -> Step:
    def factorise(a: Any) -> tuple[Any, Any, Any]:
        import scipy.linalg

        factors, pivots, _ = scipy.linalg.get_lapack_funcs("getrf", (a,))(a)
        order = list(range(len(a)))
        for row, pivot in enumerate(pivots.tolist()):
            order[row], order[pivot] = order[pivot], order[row]
        return factors, pivots, order

    return Step(_each_matrix(equation, factorise, stacks=False), _cost(equation, 15 * CALL))


@rule("svd")
def _svd(equation: Any, full_matrices: bool, compute_uv: bool, **params: Any) -> Step:
    def factorise(a: Any) -> Any:
        if not compute_uv:
            return [np.linalg.svdvals(_finite(a))]
        left, values, right = np.linalg.svd(_finite(a), full_matrices)
        return values, left, right

    def by_qr(a: Any) -> Any:
        import scipy.linalg

        found = scipy.linalg.svd(_finite(a), full_matrices, compute_uv, lapack_driver="gesvd")
        return (found[1], found[0], found[2]) if compute_uv else [found]

    algorithm = getattr(params["algorithm"], "name", "DEFAULT")
    require(params["subset_by_index"] is None and algorithm in ("DEFAULT", "QR"), equation)
    usual = algorithm == "DEFAULT"
    each = _each_matrix(equation, factorise if usual else by_qr, stacks=usual)
    return Step(each, _cost(equation, 30 * CALL, 12))


@rule("eigh")
def _eigh(equation: Any, lower: bool, subset_by_index: Any, **_: Any) -> Step:
    def factorise(a: Any) -> Any:
        half = _finite(np.tril(a) if lower else np.triu(a))
        return np.linalg.eigh(half, "L" if lower else "U")[::-1]

    require(subset_by_index is None, equation)
    return Step(_each_matrix(equation, factorise, stacks=True), _cost(equation, 6 * CALL, 8))


@rule("triangular_solve")
def _triangular_solve(
    equation: Any,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Step:
    """Substitution, a row at a time for the whole batch. x·A = b is solved as Aᵀ·xᵀ = bᵀ."""
    size, flipped = shape_in(equation)[-1], transpose_a == left_side
    forward = lower != flipped

    def solve(a: Any, b: Any) -> Any:
        a = a.conj() if conjugate_a else a
        a, x = a.mT if flipped else a, np.array(b if left_side else b.mT)
        for i in range(size) if forward else reversed(range(size)):
            known, row = slice(i) if forward else slice(i + 1, size), x[..., i : i + 1, :]
            row -= a[..., i : i + 1, known] @ x[..., known, :]
            if not unit_diagonal:
                row /= a[..., i : i + 1, i : i + 1]
        return x if left_side else x.mT

    return Step(solve, size * (7 * CALL + math.prod(shape_in(equation, 1))))


@rule("tridiagonal_solve")
def _tridiagonal_solve(equation: Any, perturb_singular: bool = False) -> Step:
    def solve(below: Any, diagonal: Any, above: Any, b: Any) -> Any:
        import scipy.linalg

        solver, x = scipy.linalg.get_lapack_funcs("gtsv", (b,)), np.empty_like(b)
        for i in np.ndindex(diagonal.shape[:-1]):
            *_, found, singular = solver(below[i][1:], diagonal[i], above[i][:-1], b[i])
            x[i] = np.nan if singular else found
        return x

    require(shape_in(equation)[-1] > 1 and not perturb_singular, equation)
    each = 15 * CALL * math.prod(shape_in(equation)[:-1])
    return Step(solve, each + 15 * math.prod(shape_in(equation, 3)))
