"""Choosing the order of a moving-average model on fresh data (Boyd, EE263 lecture 6).

The system has ten delays and starts at rest. Its input is white with unit variance, and its
output has Gaussian `noise`. The first `points` samples are fitted, with up to `delays` delays, and
as many again validate.
"""

import numpy as np

import jaxfit as jf

RESPONSE = np.array([0.3, 0.8, 1.0, 0.7, 0.2, -0.4, -0.7, -0.6, -0.1, 0.4, 0.5])


def run(figure, rng, *, points=70, noise=0.3, delays=50):
    u = rng.normal(size=2 * points)
    y = np.convolve(u, RESPONSE)[: len(u)] + rng.normal(0, noise, len(u))
    found = jf.timeseries.identify(u, y, delays, train=points, at_rest=True)
    training, validation = np.asarray(found.training_error), np.asarray(found.validation_error)
    best = int(found.order)

    figure.set_size_inches(9, 3.2)
    orders, response = figure.subplots(1, 2)
    orders.semilogy(training, "o-", markersize=3, label="training")
    orders.semilogy(validation, "s-", markersize=3, label="validation")
    orders.axvline(len(RESPONSE) - 1, color="k", linestyle=":", label="true order")
    orders.set(xlabel="delays in the model", ylabel="RMS error")
    orders.legend(loc="upper right")
    response.plot(RESPONSE, "k.", label="truth")
    response.plot(np.asarray(found.coef)[: best + 1], label=f"fitted with {best} delays")
    response.set(xlabel="delay", ylabel="impulse response")
    response.legend(loc="upper right")

    finding = (
        f"Training error falls from {training[1]:.2f} with 1 delay to {training[-1]:.2f} with "
        f"{delays}. Validation error is least with {best}, at {validation[best]:.2f}, and ends at "
        f"{validation[-1]:.2f}."
    )
    return finding, {"best_order": best, "training": training, "validation": validation}


if __name__ == "__main__":
    from runner import main

    main(__file__)
