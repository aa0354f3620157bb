"""Many small fits, with standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus
from benchmarks.problems import SMALL, ours, with_scipy

FITS = 20_000 if jax.default_backend() == "cpu" else 500_000
SCIPY_FITS = 1000  # a loop's time is linear in its length


def optimistix_solve(residual, start, y):
    tolerance = 1e-8 if y.dtype == np.float64 else 1e-4
    solver = optx.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
    return optx.least_squares(residual, solver, jnp.array(start, y.dtype), y, throw=False).value


def with_optimistix(problem, x, dtype=np.float64):
    function, x = problem.function(jnp), np.asarray(x, dtype)

    def residual(p, y):
        return function(x, *p) - y

    def one(y):
        p = optimistix_solve(residual, problem.start, y)
        jacobian = jax.jacfwd(residual)(p, y)
        variance = jnp.sum(residual(p, y) ** 2) / (y.size - p.size)
        return p, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))

    batched = jax.jit(jax.vmap(one))
    return lambda y: jax.device_get(batched(y))


def compare(problem):
    x, y = problem.data(FITS)
    function, peer = problem.function(np), with_optimistix(problem, x)
    jaxfit = timed(lambda: ours(jf.fit_batch, problem.expression, x, y, problem.start))
    scipy = timed(lambda: [with_scipy(function, x, r, problem.start) for r in y[:SCIPY_FITS]], 3)
    optimistix = timed(lambda: peer(y), 2)
    found = np.transpose(jaxfit.value, (2, 0, 1))
    require_same(found[:SCIPY_FITS], scipy.value, found[:SCIPY_FITS, 1:])
    require_same(found, np.stack(optimistix.value, 1), found[:, 1:])
    each = jaxfit.warm / FITS
    row(
        f"{problem.name}, {x.size} × {len(problem.start)}",
        duration(each),
        versus(scipy.warm / SCIPY_FITS, each),
        versus(optimistix.warm / FITS, each),
        f"{duration(jaxfit.cold)}, {duration(optimistix.cold)}",
    )


def main():
    table(
        f"`fit_batch` of {FITS:,} curves, time per fit",
        *("points × parameters", "jaxfit", "SciPy loop", "optimistix", "cold: ours, optimistix"),
    )
    for problem in SMALL:
        compare(problem)
