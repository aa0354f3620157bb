"""Cross-validation and the bias–variance sweep against scikit-learn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import linear_model

import jaxfit as jf
from benchmarks.harness import compare, require_same
from benchmarks.linear import correlated


def cross_validated_lasso(count, size):
    """Each side scores the same ten folds, chooses λ, and refits all the rows."""
    A, y = correlated(count, size)
    top = np.abs((y - y.mean()) @ A).max() / count
    lams = top * np.geomspace(1, 1e-3 if count > size else 1e-2, 100)
    folds = jf.selection.kfold(count, 10, shuffle=False)

    def validate():
        path = partial(jf.linear.lasso_path, lams=lams, intercept=True)
        cv = jf.selection.cross_validate(path, A, y, folds)
        return cv, jf.linear.lasso(A, y, cv.best(lams), intercept=True)

    def check(ours, theirs):
        (cv, fit), least = ours, np.nanmin(theirs.mse_path_.mean(1))
        require_same(
            cv.error.min(), least, least
        )  # LARS scores its own knots, so no more can agree
        if theirs is exact:
            require_same(cv.scores.T, exact.mse_path_, exact.mse_path_, 1e-4)
            require_same(fit.coef, exact.coef_, np.abs(exact.coef_).max(), 1e-4)

    exact = linear_model.LassoCV(alphas=lams, cv=10, tol=1e-8, max_iter=100_000)
    lars = linear_model.LassoLarsCV(cv=10, max_iter=10_000)
    peers = {"`LassoCV`": lambda: exact.fit(A, y), "`LassoLarsCV`": lambda: lars.fit(A, y)}
    compare(f"`cross_validate`, 10 folds of 100 lassos, {count:,} × {size}", validate, peers, check)


def sweep(count=100, checked=5):
    """Bishop's experiment. The loop runs a few of the λ, and its time is scaled to all."""
    lams, centres = np.exp(np.linspace(-3, 3, 50)), np.linspace(0, 1, 24)
    bumps = partial(jf.basis.gaussian, centres=centres, width=0.1, constant=True)
    sets = jf.ensemble.Ensemble(
        jax.random.key(0),
        lambda x: jnp.sin(2 * jnp.pi * x),
        lambda key: jax.random.uniform(key, (25,)),
        0.3,
        count,
    )
    points, (x, y) = np.linspace(0, 1, 1000), map(np.asarray, sets.data())
    designs, test = np.asarray(jax.vmap(bumps)(x)), np.asarray(bumps(points))
    truth, some = np.sin(2 * np.pi * points), slice(None, None, len(lams) // checked)

    def loop():
        for lam in lams[some]:
            ridge = linear_model.Ridge(lam, fit_intercept=False)
            fits = np.array([ridge.fit(designs[i], y[i]).predict(test) for i in range(count)])
            yield np.mean((fits.mean(0) - truth) ** 2), fits.var(0).mean()

    def decompose():
        return sets.bias_variance(
            lambda x, y: jf.linear.ridge_path(bumps(x), y, lams),
            points,
            lambda fit, _: fit.predict(test),
        )

    def check(ours, theirs):
        require_same(np.column_stack([ours.bias2, ours.variance])[some], theirs, theirs, 1e-8)

    peers = {"scikit-learn": (lambda: np.array(list(loop())), checked / len(lams))}
    compare(f"`bias_variance` of {count} data sets at 50 λ", decompose, peers, check)


def main():
    cross_validated_lasso(500, 50)
    cross_validated_lasso(2000, 200)
    sweep()
