"""A global fit: one rate for all curves, with a height and a baseline for each."""

import numpy as np
from scipy import optimize, sparse

import jaxfit as jf
from benchmarks.harness import compare, require_same

X = np.linspace(0, 5, 64)
START = {"a": 2.0, "k": 0.5, "c": 0.0}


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


def fit(y):
    return jf.fit_batch("a*exp(-k*x) + c", X, y, START, shared=("k",))


def check(ours, theirs):
    require_same(flat(ours.params), theirs, flat(ours.stderr))


def main():
    for y in map(curves, (10, 1000)):
        peers = {"SciPy, sparse": lambda y=y: with_scipy(y)}
        compare(f"A global fit of {len(y):,} curves of 64", lambda y=y: fit(y), peers, check)
