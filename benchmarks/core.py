"""`least_squares`: called directly, and inside other JAX code."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxfit as jf
from benchmarks.batch import optimistix_solve
from benchmarks.harness import compare, within
from benchmarks.problems import DECAY, PEAK, RINGDOWN, peaks

FITS = 2000


def solves(problem, x, careful=True):
    """Our solve and optimistix's, as functions of y."""
    function, start = problem.function(jnp), np.array(problem.start)
    solver = jf.solvers.LevenbergMarquardt(careful=careful)

    def residual(p, y):
        return function(x, *p) - y

    return (
        lambda y: jf.least_squares(residual, start, (y,), solver=solver).x,
        lambda y: optimistix_solve(residual, start, y),
    )


def eager(problem):
    (x, y), function = problem.data(), problem.function(np)
    ours = solves(problem, x)[0]

    def scipy():
        return optimize.least_squares(lambda p: function(x, *p) - y, problem.start, method="lm").x

    peers = {"SciPy": scipy}
    compare(f"`least_squares`: {problem}", lambda: ours(y), peers, within(1e-5))


def transformed(label, transform, problem, fits=None, careful=True):
    x, y = problem.data(fits)
    ours, theirs = (jax.jit(transform(solve)) for solve in solves(problem, x, careful))
    peers = {"optimistix": lambda: theirs(y)}
    compare(f"`least_squares` {label}: {problem}", lambda: ours(y), peers, within(1e-5), fits or 1)


def main():
    for problem in PEAK, peaks(10, 1000):
        eager(problem)
    for problem in PEAK, PEAK._replace(points=10_000), peaks(10, 1000), peaks(67, 2000):
        transformed("under `jit`", lambda solve: solve, problem)
    transformed("under `grad`", lambda solve: jax.grad(lambda y: solve(y)[0]), PEAK)
    for problem in DECAY, RINGDOWN:
        transformed("under `vmap`", jax.vmap, problem, FITS)
        transformed("under `vmap`, `careful=False`", jax.vmap, problem, FITS, False)
