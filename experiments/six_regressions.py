"""Six regressions of a parabola on twenty monomials (Brunton and Kutz 4.4).

Each data set is x² at `points` of [0, 4], with Gaussian `noise`, which is halved for the last
panel. `penalty` is the λ of the lasso and the elastic net, and `ridge` that of ridge regression.
"""

import jax
import numpy as np

import jaxfit as jf
from jaxfit import linear

PENALISED = {"intercept": True, "standardise": True}  # so the column of ones gets no weight


def run(
    figure,
    rng,
    *,
    datasets=100,
    points=100,
    noise=0.2,
    terms=20,
    penalty=0.1,
    l1_ratio=0.8,
    ridge=0.5,
):
    grid = np.linspace(0, 4, points)
    A = np.vander(grid, terms, increasing=True)
    largest = np.linalg.norm(A, 2)
    matlab_cutoff = max(A.shape) * np.spacing(largest) / largest
    methods = {
        "pseudo-inverse": lambda x, y: linear.lstsq(A, y, rcond=matlab_cutoff),
        "pivoted QR": lambda x, y: linear.lstsq(A, y, solution="basic"),
        "lasso": lambda x, y: linear.elastic_net(A, y, penalty, 1.0, **PENALISED),  # all ℓ1
        "elastic net": lambda x, y: linear.elastic_net(A, y, penalty, l1_ratio, **PENALISED),
        "bisquare": lambda x, y: linear.robust(A, y, "bisquare"),
        "ridge": lambda x, y: linear.ridge(A, y, ridge, **PENALISED),
    }

    def error(coef):
        curves = coef @ A.T[: coef.shape[-1]]
        return np.linalg.norm(curves - grid**2, axis=-1) / np.linalg.norm(grid**2)

    key = jax.random.key(rng.integers(2**31))
    parabolas = jf.ensemble.Ensemble(key, lambda x: x**2, grid, noise, datasets)
    figure.set_size_inches(10, 7)
    top, bottom = figure.subfigures(2, height_ratios=(5, 3))
    errors, sizes, failed = {}, {}, {}
    for ax, (name, method) in zip(top.subplots(2, 3).flat, methods.items(), strict=True):
        fits = jax.device_get(parabolas.fit(method))
        coef = fits.values.coef + np.outer(fits.values.intercept, np.eye(terms)[0])
        errors[name], failed[name] = error(coef), fits.failed
        sizes[name] = np.nanmedian(abs(coef).max(1))
        jf.plots.boxes(coef, ax, xlabel="power of x", ylabel="coefficient").set_title(name)

    quieter = jf.ensemble.Ensemble(key, lambda x: x**2, grid, noise / 2, datasets)
    by_terms = error(np.asarray(quieter.fit(lambda x, y: linear.nested(A[:, :10], y).coef).values))
    left, right = bottom.subplots(1, 2, width_ratios=(2, 1))
    jf.plots.boxes(errors, left, xlabel="method", ylabel="relative error").set_ylim(0)
    jf.plots.boxes(dict(enumerate(by_terms.T, 1)), right, xlabel="terms", ylabel="relative error")
    left.set_title(f"{terms} terms, noise {noise:g}")
    right.set_title(f"least squares, noise {noise / 2:g}")

    medians = {name: np.nanmedian(values) for name, values in errors.items()}
    best, *_, fifth, worst = sorted(medians, key=medians.get)
    finding = (
        f"Five methods have median errors from {medians[best]:.3f} to {medians[fifth]:.3f}, and "
        f"the worst, {worst}, has {medians[worst]:.3f}. The largest coefficient ranges from "
        f"{min(sizes.values()):.2g} to {max(sizes.values()):.2g}. Least squares does best with "
        f"{np.median(by_terms, 0).argmin() + 1} terms."
    )
    numbers = {"median_error": medians, "largest_coefficient": sizes, "failed": failed}
    return finding, {**numbers, "median_error_by_terms": np.median(by_terms, 0)}


if __name__ == "__main__":
    from runner import main

    main(__file__)
