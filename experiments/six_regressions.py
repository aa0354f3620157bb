"""Six regressions of a parabola on twenty monomials (Brunton and Kutz 4.4).

Each data set is x² at 100 points of [0, 4], with noise of 0.2, or 0.1 for the last panel.
"""

import jax
import numpy as np

import jaxfit as jf
from jaxfit import linear

X = np.linspace(0, 4, 100)
A = np.vander(X, 20, increasing=True)
LARGEST = np.linalg.norm(A, 2)
MATLAB_CUTOFF = 100 * np.spacing(LARGEST) / LARGEST
PENALISED = {"intercept": True, "standardise": True}  # so the column of ones gets no weight
METHODS = {
    "pseudo-inverse": lambda x, y: linear.lstsq(A, y, rcond=MATLAB_CUTOFF),
    "pivoted QR": lambda x, y: linear.lstsq(A, y, solution="basic"),
    "lasso": lambda x, y: linear.elastic_net(A, y, 0.1, 1.0, **PENALISED),  # all ℓ1
    "elastic net": lambda x, y: linear.elastic_net(A, y, 0.1, 0.8, **PENALISED),
    "bisquare": lambda x, y: linear.robust(A, y, "bisquare"),
    "ridge": lambda x, y: linear.ridge(A, y, 0.5, **PENALISED),
}


def error(coef):
    curves = coef @ A.T[: coef.shape[-1]]
    return np.linalg.norm(curves - X**2, axis=-1) / np.linalg.norm(X**2)


def run(figure, rng, datasets=100):
    key = jax.random.key(rng.integers(2**31))
    parabolas = jf.ensemble.Ensemble(key, lambda x: x**2, X, 0.2, datasets)
    figure.set_size_inches(10, 7)
    top, bottom = figure.subfigures(2, height_ratios=(5, 3))
    errors, sizes, failed = {}, {}, {}
    for ax, (name, method) in zip(top.subplots(2, 3).flat, METHODS.items(), strict=True):
        fits = jax.device_get(parabolas.fit(method))
        coef = fits.values.coef + np.outer(fits.values.intercept, np.eye(20)[0])
        errors[name], failed[name] = error(coef), fits.failed
        sizes[name] = np.nanmedian(abs(coef).max(1))
        jf.plots.boxes(coef, ax, xlabel="power of x", ylabel="coefficient").set_title(name)

    quieter = jf.ensemble.Ensemble(key, lambda x: x**2, X, 0.1, datasets)
    by_terms = error(np.asarray(quieter.fit(lambda x, y: linear.nested(A[:, :10], y).coef).values))
    methods, terms = bottom.subplots(1, 2, width_ratios=(2, 1))
    jf.plots.boxes(errors, methods, xlabel="method", ylabel="relative error").set_yscale("log")
    jf.plots.boxes(dict(enumerate(by_terms.T, 1)), terms, xlabel="terms", ylabel="relative error")

    medians = {name: np.nanmedian(values) for name, values in errors.items()}
    finding = (
        f"The median errors lie between {min(medians.values()):.3f} and {max(medians.values()):.3f}"
        f", while the largest coefficient ranges from {min(sizes.values()):.2g} to "
        f"{max(sizes.values()):.2g}. {np.median(by_terms, 0).argmin() + 1} terms fit best."
    )
    numbers = {"median_error": medians, "largest_coefficient": sizes, "failed": failed}
    return finding, {**numbers, "median_error_by_terms": np.median(by_terms, 0)}


if __name__ == "__main__":
    from runner import main

    main(__file__)
