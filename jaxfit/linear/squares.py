"""Ordinary least squares, with its errors and likelihood."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit import basis
from jaxfit.arrays import Values, as_array, floating, is_traced, pytree_class
from jaxfit.backend.compile import blocking_jit
from jaxfit.criteria import Criteria
from jaxfit.drivers.failures import maskable
from jaxfit.linalg import matmul, norm
from jaxfit.linear.data import (
    Data,
    Outcome,
    Regression,
    all_blank,
    checked,
    condensable,
    direct,
    regress,
    succeeded,
    with_shared_length,
)
from jaxfit.linear.factor import Squares, least_squares
from jaxfit.linear.singular import svd
from jaxfit.losses import lp_norm
from jaxfit.status import Status


@pytree_class
class Scored(Regression, Criteria):
    """A least-squares fit with its Gaussian likelihood, and so `aic`, `aicc` and `bic`.

    Attributes:
        rank: Independent columns, with the intercept.
        rss: Σwr².
        noise_precision: n/rss, the maximum-likelihood 1/σ².
        log_likelihood: At that precision, constants included.
        estimated: rank + 1 parameters, since σ² is one.
    """

    rank: Array
    rss: Array
    noise_precision: Array
    log_likelihood: Array
    estimated: Array
    points: Array
    fingerprint: Array


@pytree_class
class LeastSquares(Scored):
    """`Scored`, with errors from s² = rss/(n − rank). They are NaN where n = rank.

    Attributes:
        stderr: Infinite for a coefficient that the data do not determine, or that is left out.
        covariance: Shape (p, p), with NaN in the rows and columns of those.
        basic: The shortest solution was wanted, but its terms cancel so badly that it would
            not fit the data in floating point. `coef` is then the basic solution.
    """

    stderr: Array
    intercept_stderr: Array
    covariance: Array
    basic: Array


def scores(data: Data, length: Array, rank: Array) -> dict[str, Array]:
    """The fields of `Scored`, from the norm of the residuals and the rank of the columns."""
    (count, _, log_weights, fingerprint), rank = data.totals, rank + data.intercept
    deviance = count * (jnp.log(2 * jnp.pi / count) + 2 * jnp.log(length) + 1) - log_weights
    return {
        "rank": rank,
        "rss": length**2,
        "noise_precision": count / length**2,
        "log_likelihood": -deviance / 2,
        "estimated": jnp.asarray(rank + 1, count.dtype),
        "points": jnp.full(rank.shape, count),
        "fingerprint": jnp.full(rank.shape, fingerprint),
    }


def _hides_intercept(data: Data, matrix: Array, solved: Squares) -> Array | bool:
    """Whether a dependence among the centred columns is not one among their means."""
    if not data.intercept:
        return False
    means = matmul(data.centre, solved.whitener)
    coordinates = matmul(matmul(matrix, solved.whitener).T, matrix)
    left = jnp.abs(data.centre - matmul(means, coordinates))
    spread = norm(matrix) / jnp.sqrt(data.totals.weight)
    terms = matmul(jnp.abs(means), jnp.abs(coordinates)) + spread
    return jnp.any(solved.dependent & (left > jnp.finfo(left.dtype).eps ** 0.5 * terms))


def summarise(
    data: Data,
    matrix: Array,
    target: Array,
    solved: Squares,
    valid: Array | bool = True,
    status: Array | Status = Status.CONVERGED,
) -> LeastSquares:
    length = lp_norm(matmul(matrix, solved.coef) - target)
    points, weight, *_ = data.totals
    freedom = points - solved.rank - data.intercept
    noise = length / jnp.sqrt(jnp.where(freedom > 0, freedom, jnp.nan))
    covariance_root, unknown = noise * solved.whitener, solved.dependent
    offset = jnp.append(matmul(data.centre, covariance_root), noise / jnp.sqrt(weight))
    hidden = _hides_intercept(data, matrix, solved)
    return data.finish(
        LeastSquares,
        solved.coef,
        status,
        valid,
        basic=solved.fell_back,
        stderr=jnp.where(unknown, jnp.inf, lp_norm(covariance_root, 2, 1)),
        intercept_stderr=jnp.where(hidden, jnp.inf, lp_norm(offset) * data.intercept),
        covariance=jnp.where(
            unknown | unknown[:, None], jnp.nan, matmul(covariance_root, covariance_root.T)
        ),
        **scores(data, length, solved.rank),
    )


def lstsq(
    A: Values,
    y: Values,
    *,
    weights: Values | None = None,
    intercept: bool = False,
    solution: str = "min_norm",
    rcond: Values | None = None,
) -> LeastSquares:
    """Minimise Σwᵢ(yᵢ − Aᵢ·coef)² by QR, with rank decided on unit columns.

    Args:
        A: Shape (n, p), tall or wide.
        y: Shape (n,) or (n, outputs).
        weights: Relative inverse variances, shape (n,). A row of weight zero is ignored.
        intercept: Add a constant, which counts in no norm or penalty.
        solution: Where many fit equally, the shortest (`"min_norm"`), or one with only
            `rank` non-zeros, by pivoting (`"basic"`).
        rcond: Use the classical pseudo-inverse instead, dropping the singular values of the
            unscaled A below `rcond` times the largest. This depends on the columns' units.

    Examples:
        >>> fit = jf.linear.lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5])
        >>> np.round(fit.coef, 9).tolist(), int(fit.rank)
        ([1.0, 2.0], 2)
    """
    if solution not in ("min_norm", "basic"):
        raise ValueError(f"solution must be 'min_norm' or 'basic', not {solution!r}")
    if rcond is None:
        return regress(_lstsq, A, y, weights=weights, intercept=intercept, solution=solution)
    if solution == "basic":
        raise ValueError("rcond gives the pseudo-inverse, so it excludes solution='basic'")
    rcond = as_array(rcond, "rcond", 0)
    return regress(_pseudo_inverse, A, y, rcond, weights=weights, intercept=intercept)


@direct
@condensable
def _lstsq(data: Data, solution: str) -> LeastSquares:
    compressed = data.compressed()
    return summarise(data, *compressed, least_squares(*compressed, solution == "min_norm"))


@direct
def _full_rank(data: Data) -> LeastSquares:
    compressed = data.compressed()
    solved = least_squares(*compressed, least_norm=False)
    status = succeeded(solved.rank == len(data.scale), Status.RANK_DEFICIENT)
    return summarise(data, *compressed, solved, status=status)


@direct
def _pseudo_inverse(data: Data, rcond: Array) -> LeastSquares:
    design, target = data.squares()
    u, values, vt = svd(design)
    kept = values > rcond * values[0]
    whitener = vt.T * kept / jnp.where(kept, values, 1)
    coef, unknown = matmul(whitener, matmul(target, u)), jnp.zeros(len(whitener), bool)
    solved = Squares(coef, jnp.array(False), whitener, kept.sum(), unknown)
    return summarise(data, design, target, solved, rcond >= 0)


@pytree_class
class Polynomial(Outcome):
    """A polynomial, held as a Chebyshev series over the range of its data.

    Attributes:
        coef: Of 1, x, x², ... Far from zero these cancel, so evaluate with `predict`.
        series: The fit on `basis.chebyshev(x, degree, domain)`, with errors and likelihood.
    """

    coef: Array
    series: LeastSquares
    domain: Array

    def predict(self, x: Values) -> Array:
        """The polynomial at x, of shape (n,)."""
        degree = self.coef.shape[-1 - self.series.several_outputs] - 1
        x, domain = as_array(x, "x", 1), self.domain
        if is_traced(x, domain):
            return self.series.predict(_maskable_basis(x, domain, degree))
        return self.series.predict(basis.chebyshev(x, degree, domain))


@blocking_jit(2)
def _maskable_basis(x: Array, domain: Array, degree: int) -> Array:
    def row(x: Array, domain: Array) -> Array:
        return basis.chebyshev(x[None], degree, domain)[0]

    maskable_row = maskable(row, lambda values: jnp.isnan(values).any())
    return jax.vmap(maskable_row, (0, None))(x, lax.stop_gradient(domain))


def polyfit(x: Values, y: Values, degree: int, *, weights: Values | None = None) -> Polynomial:
    """The least-squares polynomial through x of shape (n,), accurate however far x is from zero.

    If x has too few distinct values to fix every coefficient, the status is `RANK_DEFICIENT`.

    Examples:
        >>> t = 1.7e9 + np.arange(5.0)
        >>> round(float(jf.linear.polyfit(t, (t - t[0]) ** 3, 3).predict([t[0] + 10])[0]), 6)
        1000.0
    """
    x, y, weights = checked(as_array(x, "x", 1)[:, None], y, weights)
    x, y, weights = with_shared_length((polyfit, degree), x, y, weights)
    return _polyfit(x[:, 0], y, weights, degree)


@blocking_jit(3)
def _polyfit(x: Array, y: Array, weights: Array | None, degree: int) -> Polynomial:
    return maskable(functools.partial(_chebyshev_fit, degree), all_blank)(x, y, weights)


def _chebyshev_fit(degree: int, x: Array, y: Array, weights: Array | None) -> Polynomial:
    x, used = x.astype(floating(x, y)), None if weights is None else weights != 0
    low, high = x.min(where=used, initial=jnp.inf), x.max(where=used, initial=-jnp.inf)
    domain = lax.stop_gradient(jnp.stack([low, jnp.where(high > low, high, low + 1 + abs(low))]))
    x = x if used is None else jnp.where(used, x, domain[0])
    series = regress(_full_rank, basis.chebyshev(x, degree, domain), y, weights=weights)
    centre, half = domain.mean(), (domain[1] - domain[0]) / 2

    def times_mapped_x(powers: Array) -> Array:
        return (jnp.roll(powers, 1) - centre * powers) / half

    terms = [jnp.zeros(degree + 1, x.dtype).at[0].set(1)]
    for k in range(degree):
        terms.append(2 * times_mapped_x(terms[-1]) - terms[-2] if k else times_mapped_x(terms[0]))
    coef = matmul(jnp.stack(terms, 1), series.coef)
    return Polynomial(status=series.status, coef=coef, series=series, domain=domain)
