"""A global fit: one rate for all curves, with a height and a baseline for each."""

import tracemalloc

import numpy as np
from scipy import optimize, sparse

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus

X = np.linspace(0, 5, 64)
START = {"a": 2.0, "k": 0.5, "c": 0.0}
SIZES, MOST_FOR_SCIPY = (10, 100, 1000, 10_000, 100_000), 1000


def curves(count):
    rng = np.random.default_rng(0)
    heights, baselines = rng.uniform(1, 5, (2, count, 1))
    return heights * np.exp(-0.9 * X) + baselines + rng.normal(0, 0.05, (count, X.size))


def with_scipy(y):
    """The sparse trust-region method, given the exact Jacobian. It returns no errors."""
    count = len(y)
    each = np.repeat(np.arange(count), X.size)
    columns = np.column_stack([0 * each, 1 + each, 1 + count + each]).ravel()
    pointers = np.arange(0, columns.size + 1, 3)

    def residual(p):
        a, c = p[1:].reshape(2, count, 1)
        return (a * np.exp(-p[0] * X) + c - y).ravel()

    def jacobian(p):
        decay = np.exp(-p[0] * X)
        slopes = np.broadcast_arrays(-p[1 : count + 1, None] * X * decay, decay, 1.0)
        return sparse.csr_array((np.stack(slopes, -1).ravel(), columns, pointers))

    start = np.repeat([START["k"], START["a"], START["c"]], [1, count, count])
    return optimize.least_squares(residual, start, jacobian, x_scale="jac", ftol=1e-12).x


def flat(values):
    return np.concatenate([values["k"][:1], values["a"], values["c"]])


def compare(count):
    y = curves(count)

    def fit():
        return jf.fit_batch("a*exp(-k*x) + c", X, y, START, shared=("k",))

    ours, peer = timed(fit, 3 if count <= MOST_FOR_SCIPY else 1), ""
    if count <= MOST_FOR_SCIPY:
        scipy = timed(lambda: with_scipy(y), 3)
        require_same(flat(ours.value.params), scipy.value, flat(ours.value.stderr))
        peer = versus(scipy.warm, ours.warm)
    require_same(ours.value.params["k"], 0.9, ours.value.stderr["k"], 4)
    tracemalloc.start()
    fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    row(
        f"{count:,}", duration(ours.warm), duration(ours.warm / count), f"{peak / 1e6:.0f} MB", peer
    )


def main():
    table(
        f"A global fit of curves of {X.size} points, with joint errors",
        *("curves", "jaxfit", "per curve", "peak NumPy memory", "SciPy, sparse, no errors"),
    )
    for count in SIZES:
        compare(count)
