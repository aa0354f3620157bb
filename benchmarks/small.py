"""One small fit at a time, each on new data."""

import jax.numpy as jnp
import lmfit
import numpy as np

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus
from benchmarks.problems import SMALL, ours, with_scipy

FITS = 200


def compare(problem):
    x, data = problem.data(FITS)
    numpy_model, jax_model = problem.function(np), problem.function(jnp)
    peer = lmfit.Model(numpy_model)
    start = peer.make_params(**dict(zip(peer.param_names, problem.start, strict=True)))

    def with_lmfit(y):
        found = peer.fit(y, start, x=x).params.values()
        return [p.value for p in found], [p.stderr for p in found]

    def each(fit):
        timing = timed(lambda: np.array([fit(y) for y in data]))
        return timing._replace(warm=timing.warm / FITS, cold=timing.cold - timing.warm)

    def jaxfit(model):
        return each(lambda y: ours(jf.fit, model, x, y, problem.start))

    # Reading a list defeats the proof that a function is unchanged, so it is traced every time.
    holder = [jax_model]

    def opaque(x, *p):
        return holder[0](x, *p)

    expression, function, retraced = map(jaxfit, (problem.expression, jax_model, opaque))
    scipy, other = each(lambda y: with_scipy(numpy_model, x, y, problem.start)), each(with_lmfit)
    for timing in function, retraced, scipy, other:
        require_same(expression.value, timing.value, expression.value[:, 1:])
    row(
        problem.name,
        *(duration(expression.warm), versus(scipy.warm, expression.warm)),
        *(duration(function.warm), versus(other.warm, function.warm)),
        f"{duration(retraced.warm)} ({other.warm / retraced.warm:.2g}×)",
        duration(expression.cold),
    )


def main():
    table(
        "`fit` of one small curve",
        *("model", "expression", "SciPy", "function", "lmfit", "function, retraced", "cold"),
    )
    for problem in SMALL:
        compare(problem)
