"""Averaging over folds, thresholding and refitting (Brunton and Kutz 4.6).

x² at 200 points of [0, 4] has noise of 0.2, and is split 70/20/10. The book averages over k fresh
noise draws; true folds reuse one. Extrapolation is measured on (4, 8].
"""

import numpy as np

import jaxfit as jf
from jaxfit import linear

X, FAR = np.linspace(0, 4, 200), np.linspace(4.02, 8, 200)
A, BEYOND = (np.vander(x, 21, increasing=True) for x in (X, FAR))
METHODS = {
    "pseudo-inverse": lambda y, w: linear.lstsq(A, y, weights=w, rcond=140 * np.spacing(1.0)),
    "pivoted QR": lambda y, w: linear.lstsq(A, y, weights=w, solution="basic"),
    "lasso": lambda y, w: linear.lasso(A, y, 0.1, weights=w, intercept=True, standardise=True),
}


def run(figure, rng):
    train, validation, test = jf.selection.split(200)
    y, cases = X**2 + rng.normal(0, 0.2, 200), {}
    for k in 2, 10, 100:  # each case is k rows of measurements, and which of them to fit
        folds = np.zeros((k, 200))
        folds[:, train] = jf.selection.kfold(train.sum(), k).train
        cases[f"{k} draws"] = X**2 + rng.normal(0, 0.2, (k, 200)), np.tile(train, (k, 1))
        cases[f"{k} folds"] = np.tile(y, (k, 1)), folds
    rows = [np.vstack(part) for part in zip(*cases.values(), strict=True)]
    starts = np.cumsum([len(ys) for ys, _ in cases.values()])[:-1]

    figure.set_size_inches(9.4, 5.4)
    panels, models = figure.subplots(2, 3, sharey="row").T, {}
    for (terms, errors), (name, method) in zip(panels, METHODS.items(), strict=True):
        fits = [*map(method, *rows, strict=False)]
        coef = np.array([fit.coef for fit in fits])
        coef[:, 0] += np.array([fit.intercept for fit in fits])
        before = np.array([part.mean(0) for part in np.split(coef, starts)])
        after = np.array([linear.threshold(A, y, 0.2, coef=c, weights=train).coef for c in before])
        far = np.linalg.norm([before, after] @ BEYOND.T - FAR**2, axis=-1) / np.linalg.norm(FAR**2)
        for case, kept, (old, new) in zip(cases, after, far.T, strict=True):
            powers = np.flatnonzero(kept)
            models[f"{name}, {case}"] = {
                "powers": powers,
                "coef": kept,
                "before": old,
                "after": new,
            }
            terms.plot(powers, [case] * len(powers), "s", color="C0", markersize=5)
        terms.set(xlabel="surviving power of x", title=name, xlim=(-1, 21))
        errors.semilogy(list(cases), far[0], "o", label="averaged")
        errors.semilogy(list(cases), far[1], "x", label="thresholded and refitted")
        errors.set(xlabel="averaged over", ylabel="relative extrapolation error")
        errors.tick_params("x", labelrotation=45)
    errors.legend(loc="upper right")

    misfits = {name: A @ model["coef"] - y for name, model in models.items()}
    scores = {name: np.linalg.norm(misfit[validation]) for name, misfit in misfits.items()}
    good = [name for name in models if scores[name] < 1.1 * min(scores.values())]
    name = min(good, key=lambda name: len(models[name]["powers"]))
    best, score = models[name], np.sqrt(np.mean(misfits[name][test] ** 2))
    finding = (
        f"Of the models that validate within 10% of the best, the simplest is {name}: it keeps the "
        f"powers {best['powers'].tolist()} with an RMS test error of {score:.2f}. Refitting "
        f"takes its extrapolation error from {best['before']:.1g} to {best['after']:.1g}. The "
        f"worst method is left at {max(model['after'] for model in models.values()):.0e}."
    )
    return finding, {"chosen": name, "test_error": score, "models": models}


if __name__ == "__main__":
    from runner import main

    main(__file__)
