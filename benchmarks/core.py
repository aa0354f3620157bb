"""`least_squares` inside other JAX code."""

import jax
import jax.numpy as jnp

import jaxfit as jf
from benchmarks.batch import optimistix_solve
from benchmarks.harness import duration, require_same, row, table, timed, versus
from benchmarks.problems import SMALL

FITS = 2000


def compare(problem):
    x, y = problem.data(FITS)
    function, start, y = problem.function(jnp), jnp.array(problem.start), jnp.asarray(y)

    def residual(p, y):
        return function(x, *p) - y

    def batched(solve):
        compiled = jax.jit(jax.vmap(solve))
        return timed(lambda: compiled(y), 3)

    def with_setting(careful):
        solver = jf.solvers.LevenbergMarquardt(careful=careful)
        return batched(lambda y: jf.least_squares(residual, start, (y,), solver=solver).x)

    peer = batched(lambda y: optimistix_solve(residual, start, y))
    cells = []
    for ours in with_setting(True), with_setting(False):
        require_same(ours.value, peer.value, 1, 1e-5)
        cells.append(
            f"{duration(ours.warm / FITS)}, against {versus(peer.warm / FITS, ours.warm / FITS)}"
        )
    row(problem.name, *cells)


def main():
    table(
        f"`least_squares` under `jit(vmap(...))` against optimistix, per solve of {FITS:,}",
        *("model", "careful (default)", "fast"),
    )
    for problem in SMALL:
        compare(problem)
