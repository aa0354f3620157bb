"""Error against complexity, inside the training range and beyond it (Brunton and Kutz 4.5).

Each data set is x² at `points` of [0, 8], with Gaussian `noise`. Half of them are fitted, by
polynomials of up to `terms` terms.
Chebyshev polynomials span the same curves as monomials, and do not cancel at high degree.
"""

import jax
import numpy as np

import jaxfit as jf


def curves(parabolas, x, train, terms):
    """Shape (datasets, terms, points)."""
    A = np.asarray(jf.basis.chebyshev(x, terms - 1, (x[train].min(), x[train].max())))
    fits = parabolas.fit(lambda x, y: jf.linear.nested(A, y, weights=train).coef)
    return np.asarray(fits.values) @ A.T


def run(figure, rng, *, datasets=100, points=200, noise=0.1, terms=30):
    x, sizes = np.linspace(0, 8, points), np.arange(1, terms + 1)
    first = x < 4
    chosen = rng.permutation(first)
    key = jax.random.key(rng.integers(2**31))
    parabolas = jf.ensemble.Ensemble(key, lambda x: x**2, x, noise, datasets)
    ordered = curves(parabolas, x, first, terms)
    mixed = curves(parabolas, x, chosen, terms)[..., ~chosen]
    inside, beyond = jf.selection.region_errors(ordered, x**2, x, x[first])
    between, _ = jf.selection.region_errors(mixed, x[~chosen] ** 2, x[~chosen], x[chosen])
    errors = {
        "fitted on [0, 4], error on [0, 4]": np.asarray(inside),
        "fitted on [0, 4], error on (4, 8]": np.asarray(beyond),
        "random half, error between its points": np.asarray(between),
    }

    figure.set_size_inches(9.4, 5.4)
    medians = {name: np.median(error, 0) for name, error in errors.items()}
    for (top, bottom), name in zip(figure.subplots(2, 3).T, errors, strict=True):
        columns = dict(zip(sizes, errors[name].T, strict=True))
        jf.plots.boxes(columns, top, xlabel="terms", ylabel="relative error").set_title(name)
        jf.plots.pareto(sizes, medians[name], bottom, xlabel="terms", ylabel="median error")

    inside, beyond, between = medians.values()
    front = sizes[np.asarray(jf.selection.pareto_front(beyond, sizes))]
    best = front[-1] - 1
    finding = (
        f"The Pareto front stops at {front[-1]} terms. From there to {terms}, the median error "
        f"goes from {inside[best]:.1g} to {inside[-1]:.1g} inside the training range, and from "
        f"{beyond[best]:.1g} to {beyond[-1]:.1g} beyond it. With a random split it ends at "
        f"{between[-1]:.1g}."
    )
    numbers = {"interpolation": inside, "extrapolation": beyond, "random_split": between}
    return finding, {**numbers, "front": front}


if __name__ == "__main__":
    from runner import main

    main(__file__)
