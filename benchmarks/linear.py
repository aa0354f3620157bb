"""Linear regression against the fastest peers, on correlated columns."""

import importlib.util
import warnings

import jax
import numpy as np
import padasip
from scipy.optimize import linprog
from sklearn import linear_model

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus


def correlated(count, size, seed=0):
    """Neighbouring columns correlate at 0.8, and a tenth of them matter."""
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size))
    for j in range(1, size):
        A[:, j] = 0.8 * A[:, j - 1] + 0.6 * A[:, j]
    truth = np.zeros(size)
    used = rng.choice(size, max(2, min(count, size) // 10), replace=False)
    truth[used] = rng.normal(size=len(used))
    return A, A @ truth + rng.normal(size=count)


def report(work, ours, peers):
    others = "; ".join(f"{name} {versus(seconds, ours.warm)}" for name, seconds in peers.items())
    row(work, duration(ours.warm), duration(ours.cold), others)


def lasso_path(count, size):
    A, y = correlated(count, size)
    lams = np.abs(y @ A).max() / count * np.geomspace(1, 1e-3 if count > size else 1e-2, 100)

    def lars():
        gram = "auto" if count > size else None
        knots, _, coefs = linear_model.lars_path(
            A, y, Gram=gram, alpha_min=lams[-1], method="lasso", max_iter=10_000
        )
        # The path is linear between its knots.
        place = np.interp(-lams, -knots, np.arange(len(knots)))
        low = np.minimum(place.astype(int), len(knots) - 2)
        return (coefs[:, low] + (place - low) * (coefs[:, low + 1] - coefs[:, low])).T

    def descent():
        return linear_model.lasso_path(A, y, alphas=lams, tol=1e-8, max_iter=100_000)[1].T

    def celer():
        from celer import celer_path

        return celer_path(A, y, "lasso", alphas=lams, tol=1e-8, max_iter=1000)[1].T

    def objective(coefs):
        return np.mean((y - coefs @ A.T) ** 2, 1) / 2 + lams * np.abs(coefs).sum(1)

    peers = {"`lars_path`": timed(lars), "`lasso_path`": timed(descent, 1)}
    if importlib.util.find_spec("celer"):
        with warnings.catch_warnings(action="ignore"):
            peers["celer"] = timed(celer, 1)
    ours = timed(lambda: jf.linear.lasso_path(A, y, lams))
    least = objective(np.asarray(ours.value.coef))
    for peer in peers.values():
        require_same(least, objective(peer.value), least[0], 1e-7)
    seconds = {name: peer.warm for name, peer in peers.items()}
    report(f"lasso path of 100 λ, {count:,} × {size:,}", ours, seconds)


def least_deviations(count, size):
    A, y = correlated(count, size)
    ours = timed(lambda: jf.linear.lp(A, y, 1))
    peer = timed(lambda: -linprog(-y, A_eq=A.T, b_eq=np.zeros(size), bounds=(-1, 1)).fun, 3)
    require_same(ours.value.value, peer.value, peer.value, 1e-8)
    report(f"ℓ1 regression, {count:,} × {size}", ours, {"HiGHS on the dual": peer.warm})


def many_ridges(problems, size, looped=10):
    A, y = map(np.array, zip(*(correlated(size, size, k) for k in range(problems)), strict=True))
    lams = np.geomspace(1e-3, 1e2, 50)

    def loop():
        def fit(k, lam):
            return linear_model.Ridge(lam, fit_intercept=False).fit(A[k], y[k]).coef_

        return [[fit(k, lam) for lam in lams] for k in range(looped)]

    def batched():
        u, s, vt = np.linalg.svd(A)
        return (y[:, None] @ u * s[:, None] / (s[:, None] ** 2 + lams[:, None])) @ vt

    solve = jax.jit(jax.vmap(lambda A, y: jf.linear.ridge_path(A, y, lams).coef))
    ours, sklearn, numpy = timed(lambda: solve(A, y)), timed(loop, 2), timed(batched)
    require_same(ours.value[:looped], sklearn.value, 1, 1e-8)
    require_same(ours.value, numpy.value, 1, 1e-8)
    peers = {"scikit-learn loop": sklearn.warm * problems / looped, "batched NumPy": numpy.warm}
    report(f"{problems:,} ridge problems of {size} × {size} at 50 λ", ours, peers)


def recursion(count, size):
    A, y = correlated(count, size)
    peer = timed(lambda: padasip.filters.FilterRLS(size, mu=0.99, w="zeros").run(y, A)[2], 2)
    final = timed(lambda: jf.linear.recursive(A, y, 0.99))
    every = timed(lambda: jf.linear.recursive(A, y, 0.99, history=True))
    # padasip records each estimate before its update, and starts from a prior that must fade.
    require_same(every.value.history[-2], peer.value[-1], 1, 1e-8)
    require_same(final.value.coef, every.value.coef, 1, 1e-8)
    work = f"recursive least squares, {count:,} × {size}"
    report(work, final, {"padasip": peer.warm})
    report(work + ", keeping every estimate", every, {"padasip": peer.warm})


def least_squares(count, size):
    A, y = correlated(count, size)
    ours, peer = timed(lambda: jf.linear.lstsq(A, y)), timed(lambda: np.linalg.lstsq(A, y)[0])
    require_same(ours.value.coef, peer.value, 1, 1e-10)
    report(f"`lstsq`, {count:,} × {size}", ours, {"NumPy": peer.warm})


def main():
    table("Linear regression", "work", "jaxfit", "cold", "peers")
    lasso_path(2000, 200)
    lasso_path(200, 2000)
    least_deviations(5000, 20)
    many_ridges(1000, 25)
    recursion(20_000, 10)
    least_squares(100_000, 50)
