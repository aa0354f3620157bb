"""Error against complexity, inside the training range and beyond it (Brunton and Kutz 4.5).

Each data set is x² at 200 points of [0, 8], with noise of 0.1. Half of them are fitted.
Chebyshev polynomials span the same curves as monomials, and do not cancel at high degree.
"""

import jax
import numpy as np

import jaxfit as jf

X, TERMS = np.linspace(0, 8, 200), np.arange(1, 31)


def curves(parabolas, train):
    """Shape (datasets, terms, points)."""
    A = np.asarray(jf.basis.chebyshev(X, 29, (X[train].min(), X[train].max())))
    fits = parabolas.fit(lambda x, y: jf.linear.nested(A, y, weights=train).coef)
    return np.asarray(fits.values) @ A.T


def run(figure, rng, datasets=100):
    first = np.arange(200) < 100
    chosen = rng.permutation(first)
    key = jax.random.key(rng.integers(2**31))
    parabolas = jf.ensemble.Ensemble(key, lambda x: x**2, X, 0.1, datasets)
    ordered, mixed = curves(parabolas, first), curves(parabolas, chosen)[..., ~chosen]
    inside, beyond = jf.selection.region_errors(ordered, X**2, X, X[first])
    between, _ = jf.selection.region_errors(mixed, X[~chosen] ** 2, X[~chosen], X[chosen])
    errors = {
        "fitted on [0, 4], error on [0, 4]": np.asarray(inside),
        "fitted on [0, 4], error on (4, 8]": np.asarray(beyond),
        "random half, error between its points": np.asarray(between),
    }

    figure.set_size_inches(9.4, 5.4)
    medians = {name: np.median(error, 0) for name, error in errors.items()}
    for (top, bottom), name in zip(figure.subplots(2, 3).T, errors, strict=True):
        columns = dict(zip(TERMS, errors[name].T, strict=True))
        jf.plots.boxes(columns, top, xlabel="terms", ylabel="relative error").set_title(name)
        jf.plots.pareto(TERMS, medians[name], bottom, xlabel="terms", ylabel="median error")

    inside, beyond, between = medians.values()
    front = TERMS[np.asarray(jf.selection.pareto_front(beyond, TERMS))]
    finding = (
        f"From 3 terms to 30, median error goes from {inside[2]:.1g} to {inside[-1]:.1g} inside "
        f"the training range and from {beyond[2]:.1g} to {beyond[-1]:.1g} beyond it; with a random "
        f"split it ends at {between[-1]:.1g}. The Pareto front stops at {front[-1]} terms."
    )
    numbers = {"interpolation": inside, "extrapolation": beyond, "random_split": between}
    return finding, {**numbers, "front": front}


if __name__ == "__main__":
    from runner import main

    main(__file__)
