"""Linear regression against the fastest peers, on correlated columns."""

import itertools
from functools import partial

import jax
import numpy as np
import padasip
import statsmodels.api as sm
from celer import celer_path
from scipy import stats
from scipy.optimize import linprog
from sklearn import linear_model, neighbors

import jaxfit as jf
from benchmarks.harness import compare, require_same, within


def correlated(count, size, seed=0):
    """Neighbouring columns correlate at 0.8, and a tenth of them matter."""
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size))
    for j in range(1, size):
        A[:, j] = 0.8 * A[:, j - 1] + 0.6 * A[:, j]
    truth = np.zeros(size)
    used = rng.choice(size, min(size, max(2, min(count, size) // 10)), replace=False)
    truth[used] = rng.normal(size=len(used))
    return A, A @ truth + rng.normal(size=count)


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
        return celer_path(A, y, "lasso", alphas=lams, tol=1e-8, max_iter=1000)[1].T

    def objective(coefs):
        return np.mean((y - coefs @ A.T) ** 2, 1) / 2 + lams * np.abs(coefs).sum(1)

    def check(ours, theirs):
        least = objective(np.asarray(ours))
        require_same(least, objective(theirs), least[0], 1e-7)

    peers = {"`lars_path`": lars, "`lasso_path`": descent, "celer": celer}
    work = f"`lasso_path` of 100 λ, {count:,} × {size:,}"
    compare(work, lambda: jf.linear.lasso_path(A, y, lams).coef, peers, check)


def least_deviations(count, size):
    A, y = correlated(count, size)
    dual = {"HiGHS": lambda: -linprog(-y, A_eq=A.T, b_eq=np.zeros(size), bounds=(-1, 1)).fun}
    compare(
        f"`lp`, p = 1, {count:,} × {size}", lambda: jf.linear.lp(A, y, 1).value, dual, within(1e-8)
    )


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
    compare(
        f"`ridge_path` of 50 λ under `vmap`, {problems:,} of {size} × {size}",
        lambda: solve(A, y),
        {"scikit-learn": (loop, looped), "NumPy": batched},
        lambda ours, theirs: require_same(ours[: len(theirs)], theirs, 1, 1e-8),
        problems,
    )


def recursion(count, size):
    A, y = correlated(count, size)
    # padasip records each estimate before its update, and starts from a prior that must fade.
    compare(
        f"`recursive` with every estimate, {count:,} × {size}",
        lambda: jf.linear.recursive(A, y, 0.99, history=True).history,
        {"padasip": lambda: padasip.filters.FilterRLS(size, mu=0.99, w="zeros").run(y, A)[2]},
        lambda ours, theirs: require_same(ours[-2], theirs[-1], 1, 1e-8),
    )


def one_call(name, count, size):
    A, y = correlated(count, size)
    noisy, linear, x = y + np.random.default_rng(1).normal(0, 3, count), jf.linear, A[:, 0].copy()
    two, three = 1.0 * (noisy > 0), np.digitize(noisy, [-1, 1])

    def sklearn(kind, y, *numbers, **options):
        model = kind(*numbers, fit_intercept=False, tol=1e-10, max_iter=100_000, **options)
        return {"scikit-learn": lambda: model.fit(A, y).coef_.T.squeeze()}

    classify = partial(sklearn, linear_model.LogisticRegression, solver="newton-cholesky")
    nearest, bisquare = neighbors.KNeighborsRegressor(), sm.robust.norms.TukeyBiweight()
    ours, peers = {
        "lstsq": (lambda: linear.lstsq(A, y).coef, {"NumPy": lambda: np.linalg.lstsq(A, y)[0]}),
        "polyfit": (
            lambda: linear.polyfit(x, y, size - 1).coef,
            {"NumPy": lambda: np.polyfit(x, y, size - 1)[::-1]},
        ),
        "ridge": (lambda: linear.ridge(A, y, 1.0).coef, sklearn(linear_model.Ridge, y)),
        "lasso": (lambda: linear.lasso(A, y, 0.05).coef, sklearn(linear_model.Lasso, y, 0.05)),
        "elastic_net": (
            lambda: linear.elastic_net(A, y, 0.05).coef,
            sklearn(linear_model.ElasticNet, y, 0.05),
        ),
        "robust": (
            lambda: linear.robust(A, y).coef,
            {"statsmodels": lambda: sm.RLM(y, A, bisquare).fit().params},
        ),
        "logistic": (lambda: linear.logistic(A, two, 1.0).coef, classify(two)),
        "softmax": (lambda: linear.softmax(A, three, 1.0).coef, classify(three)),
        "nearest_neighbours": (
            lambda: linear.nearest_neighbours(A, y, A[:1000]).prediction,
            {"scikit-learn": lambda: nearest.fit(A, y).predict(A[:1000])},
        ),
        "losses.gaussian_nll": (
            lambda: jf.losses.gaussian_nll(y, noisy, 2.0),
            {"SciPy": lambda: -stats.norm.logpdf(y, noisy, 2.0).sum()},
        ),
        "basis.gaussian": (
            lambda: jf.basis.gaussian(x, A[0], 1.0),
            {"NumPy": lambda: np.exp(-((x[:, None] - A[0]) ** 2) / 2)},
        ),
    }[name]
    compare(f"`{name}`, {count:,} × {size:,}", ours, peers, within(1e-6))


def main():
    lasso_path(2000, 200)
    lasso_path(200, 2000)
    least_deviations(5000, 20)
    many_ridges(1000, 25)
    recursion(20_000, 10)
    for names, shapes in [
        ("lstsq", [(30, 3), (1000, 12), (100_000, 50)]),
        ("ridge lasso", [(30, 3), (10_000, 30), (2000, 200)]),
        ("lasso", [(500, 2000)]),
        ("logistic basis.gaussian", [(30, 3), (10_000, 30)]),
        ("elastic_net robust softmax nearest_neighbours", [(10_000, 30)]),
        ("polyfit", [(10_000, 5)]),
        ("losses.gaussian_nll", [(10_000, 1)]),
    ]:
        for name, shape in itertools.product(names.split(), shapes):
            one_call(name, *shape)
