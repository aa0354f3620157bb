"""Cross-validation and the bias–variance sweep against scikit-learn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import linear_model

import jaxfit as jf
from benchmarks.harness import require_same, table, timed
from benchmarks.linear import correlated, report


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

    ours = timed(validate)
    exact = linear_model.LassoCV(alphas=lams, cv=10, tol=1e-8, max_iter=100_000)
    descent = timed(lambda: exact.fit(A, y), 2)
    lars = timed(lambda: linear_model.LassoLarsCV(cv=10, max_iter=10_000).fit(A, y), 2)
    cv, fit = ours.value
    require_same(cv.scores.T, exact.mse_path_, exact.mse_path_, 1e-4)
    require_same(fit.coef, exact.coef_, np.abs(exact.coef_).max(), 1e-4)
    # LARS scores its own knots, so only its least error is comparable.
    require_same(cv.error.min(), np.nanmin(lars.value.mse_path_.mean(1)), cv.error.min())
    peers = {"`LassoLarsCV`": lars.warm, "`LassoCV`": descent.warm}
    report(f"10-fold lasso at 100 λ, {count:,} × {size}", ours, peers)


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

    ours, peer = timed(decompose), timed(lambda: np.array(list(loop())), 2)
    parts = np.column_stack([ours.value.bias2, ours.value.variance])
    require_same(parts[some], peer.value, peer.value, 1e-8)
    peers = {"scikit-learn loop": peer.warm * len(lams) / checked}
    report(f"bias and variance of {count} data sets at 50 λ and 1,000 points", ours, peers)


def main():
    table("Model selection", "work", "jaxfit", "cold", "peers")
    cross_validated_lasso(500, 50)
    cross_validated_lasso(2000, 200)
    sweep()
