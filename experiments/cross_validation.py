"""Averaging many fits, thresholding and refitting (Brunton and Kutz 4.6).

A polynomial of the given `degree` is fitted k times to x², at `points` of [0, 4] with Gaussian
`noise`, and its coefficients are averaged. The k fits come about in two ways.

- Fresh draws: the measurement is repeated k times, with new noise. This is what the book does, and
  it takes k times the data, so the noise averages out.
- Folds: one measurement is cut into k parts, and each fit leaves one part out. This is true
  cross-validation. Every fit sees the same noise, so that does not average out.

Averaged coefficients below `cutoff` are then dropped, and the rest are refitted to one measurement.
That is split 70/20/10, to fit, to choose a model and to score it. `penalty` is the lasso's λ.
"""

import numpy as np

import jaxfit as jf
from jaxfit import linear

COUNTS, FAR = (2, 10, 100), np.linspace(4.02, 8, 200)
WAYS = {"fresh draws": "C0", "folds of one draw": "C1"}


def measurements(rng, truth, y, train, noise, counts):
    """For each case, k rows of measurements, and the points of each that are to be fitted."""
    for k in counts:
        yield rng.normal(truth, noise, (k, len(y))), np.tile(train, (k, 1))
    for k in counts:
        folds = np.zeros((k, len(y)), bool)
        folds[:, train] = jf.selection.kfold(train.sum(), k).train
        yield np.tile(y, (k, 1)), folds


def averaged(method, rows, masks):
    fits = [method(row, mask.astype(float)) for row, mask in zip(rows, masks, strict=True)]
    coef = np.mean([fit.coef for fit in fits], 0)
    coef[0] += np.mean([fit.intercept for fit in fits])
    return coef


def extrapolation_error(coef):
    return np.linalg.norm(np.polyval(coef[::-1], FAR) - FAR**2) / np.linalg.norm(FAR**2)


def draw(panels, name, models, degree, counts):
    inside, terms, beyond = panels
    for way, colour in WAYS.items():
        group = [models[f"{name}, {k} {way}"] for k in counts]
        style = {"color": colour, "markersize": 4}
        inside.loglog(counts, [m["inside"] for m in group], "o-", label=way, **style)
        for k, model in zip(counts, group, strict=True):
            terms.plot(model["powers"], [f"{k} {way}"] * len(model["powers"]), "s", **style)
        beyond.loglog(counts, [m["before"] for m in group], "o-", label="averaged", **style)
        beyond.loglog(
            counts, [m["after"] for m in group], "x:", label="then cut off and refitted", **style
        )
    inside.set(xlabel="fits averaged, k", ylabel="RMS error on [0, 4]", title=name)
    terms.set(xlabel="powers of x above the cutoff", xlim=(-1, degree + 1))
    beyond.set(xlabel="fits averaged, k", ylabel="relative error on (4, 8]")


def run(figure, rng, *, points=200, noise=0.2, degree=20, penalty=0.1, cutoff=0.2):
    x = np.linspace(0, 4, points)
    A, y = np.vander(x, degree + 1, increasing=True), rng.normal(x**2, noise)
    train, validation, test = jf.selection.split(points)
    rcond, centred = train.sum() * np.spacing(1.0), {"intercept": True, "standardise": True}
    methods = {
        "pseudo-inverse": lambda y, w: linear.lstsq(A, y, weights=w, rcond=rcond),
        "pivoted QR": lambda y, w: linear.lstsq(A, y, weights=w, solution="basic"),
        "lasso": lambda y, w: linear.lasso(A, y, penalty, weights=w, **centred),
    }
    counts = sorted({min(k, int(train.sum())) for k in COUNTS})  # a fold needs a point
    ways = [(way, k) for way in WAYS for k in counts]
    cases = dict(zip(ways, measurements(rng, x**2, y, train, noise, counts), strict=True))

    figure.set_size_inches(9.4, 7)
    columns, models = figure.subplots(3, 3, sharey="row").T, {}
    for panels, (name, method) in zip(columns, methods.items(), strict=True):
        for (way, k), data in cases.items():
            mean = averaged(method, *data)
            kept = linear.threshold(A, y, cutoff, coef=mean, weights=train).coef
            models[f"{name}, {k} {way}"] = {
                "powers": np.flatnonzero(kept),
                "coef": kept,
                "inside": np.sqrt(np.mean((A @ mean - x**2) ** 2)),
                "before": extrapolation_error(mean),
                "after": extrapolation_error(kept),
            }
        draw(panels, name, models, degree, counts)
    top, _, bottom = columns[-1]
    top.legend(loc="upper right")
    bottom.legend(handles=bottom.lines[:2], loc="upper right")

    misfits = {name: A @ model["coef"] - y for name, model in models.items()}
    scores = {name: np.linalg.norm(misfit[validation]) for name, misfit in misfits.items()}
    good = [name for name in models if scores[name] <= 1.1 * min(scores.values())]
    name = min(good, key=lambda name: len(models[name]["powers"]))
    best, score = models[name], np.sqrt(np.mean(misfits[name][test] ** 2))
    draws, folds = (models[f"pseudo-inverse, {counts[-1]} {way}"]["inside"] for way in WAYS)
    finding = (
        f"Averaging {counts[-1]} pseudo-inverse fits leaves an RMS error of {draws:.3f} if each "
        f"has fresh noise, and {folds:.3f} if they are folds of one measurement. The simplest "
        f"model that validates within 10% of the best is from the {name.split(',')[0]}: it keeps "
        f"the powers {best['powers'].tolist()}, with an RMS test error of {score:.2f}, and "
        f"refitting takes its extrapolation error from {best['before']:.1g} to {best['after']:.1g}."
        f" The worst method is left at {max(model['after'] for model in models.values()):.0e}."
    )
    return finding, {"chosen": name, "test_error": score, "models": models}


if __name__ == "__main__":
    from runner import main

    main(__file__)
