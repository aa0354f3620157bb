"""Bias against variance in ridge regression (Bishop 3.2).

Each data set is sin 2πx at random `points` of [0, 1], with Gaussian `noise`. The model has
`bumps` Gaussians of the given `width` and a constant. All are penalised, with a range of λ.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf

SHOWN = [2.6, -0.31, -2.4]
LOG_LAMS = np.sort(np.r_[SHOWN, np.linspace(-3, 3, 25)])
X_TEST = np.linspace(0, 1, 1000)


def truth(x):
    return jnp.sin(2 * jnp.pi * x)


def run(figure, rng, *, datasets=100, points=25, noise=0.3, bumps=24, width=0.1):
    def basis(x):
        return jf.basis.gaussian(x, np.linspace(0, 1, bumps), width, constant=True)

    def curves(x, y):
        return jf.linear.ridge_path(basis(x), y, np.exp(LOG_LAMS)).predict(basis(X_TEST))

    key = jax.random.key(rng.integers(2**31))
    sets = jf.ensemble.Ensemble(
        key, truth, lambda key: jax.random.uniform(key, points), noise, datasets
    )
    split = sets.bias_variance(curves, X_TEST, predict=lambda curves, x: curves)
    measured = np.asarray(split.error_on(sets.observe(X_TEST)))
    bias2, variance, mean = jax.device_get((split.bias2, split.variance, split.mean))
    twenty = np.asarray(dataclasses.replace(sets, count=min(datasets, 20)).fit(curves).values)

    figure.set_size_inches(9, 5.6)
    top, bottom = figure.subfigures(2)
    for ax, log_lam in zip(top.subplots(1, 3, sharey=True), SHOWN, strict=True):
        i = np.searchsorted(LOG_LAMS, log_lam)
        ax.plot(X_TEST, twenty[:, i].T, color="C5", linewidth=0.5)
        ax.plot(X_TEST, mean[i], color="C1", label="mean fit")
        ax.plot(X_TEST, truth(X_TEST), "k--", label="sin 2πx")
        ax.set(xlabel="x", ylabel="y", ylim=(-1.6, 1.6), title=f"ln λ = {log_lam}")
        ax.label_outer()
    ax.legend(loc="upper right")
    sweep = bottom.subplots()
    jf.plots.bias_variance(LOG_LAMS, bias2, variance, sweep, test_error=measured, xlabel="ln λ")
    sweep.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    best = np.argmin(bias2 + variance)
    finding = (
        f"Bias² + variance is least at ln λ = {LOG_LAMS[best]:.2f}, and is {bias2[best]:.2g} + "
        f"{variance[best]:.2g}. The test error there is {measured[best]:.3g}, which exceeds that "
        f"sum by {(measured - bias2 - variance)[best]:.2g}; noise variance is {split.noise:.2g}."
    )
    numbers = {"log_lams": LOG_LAMS, "bias2": bias2, "variance": variance, "test_error": measured}
    return finding, {"best_log_lam": LOG_LAMS[best], **numbers}


if __name__ == "__main__":
    from runner import main

    main(__file__)
