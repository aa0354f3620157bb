"""Recursive least squares on a stream, and on a drifting system (Boyd, EE263 lecture 6).

There are three weights and 400 measurements, with noise of 0.2.
"""

import numpy as np

import jaxfit as jf


def run(figure, rng):
    A, noise, time = rng.normal(size=(400, 3)), rng.normal(0, 0.2, 400), np.arange(400)
    steady = np.array([1.0, -2.0, 0.5])
    y = A @ steady + noise
    stream = np.asarray(jf.linear.recursive(A, y, 1.0, history=True).history)
    # The batch answer after each sample gives no weight to the later ones.
    batch = [jf.linear.lstsq(A, y, weights=seen).coef for seen in np.tri(400)]
    difference = abs(stream - np.asarray(batch)).max(1)

    drifting = steady + np.outer(np.sin(time / 60), [1.0, 0.0, 0.0])
    y = np.sum(A * drifting, 1) + noise
    tracks = {f: np.asarray(jf.linear.recursive(A, y, f, history=True).history) for f in (1.0, 0.9)}
    errors = {f: np.sqrt(np.mean((track - drifting)[50:] ** 2)) for f, track in tracks.items()}

    figure.set_size_inches(9, 3)
    settling, agreement, tracking = figure.subplots(1, 3)
    settling.semilogx(time + 1, stream)
    settling.hlines(steady, 1, 400, "k", ":")
    settling.set(xlabel="samples", ylabel="weights", title="A steady system")
    agreement.semilogy(time + 1, difference, ".", markersize=2)
    agreement.set(xlabel="samples", ylabel="largest difference", title="Recursive against batch")
    for forgetting, track in tracks.items():
        tracking.plot(track[:, 0], label=f"forgetting {forgetting:g}")
    tracking.plot(drifting[:, 0], "k:", label="truth")
    tracking.set(
        xlabel="samples", ylabel="first weight", title="A drifting system", ylim=(-0.9, 2.3)
    )
    tracking.legend(loc="lower left")

    finding = (
        f"The recursive and batch answers never differ by more than {difference.max():.0e}. Under "
        f"drift, forgetting takes the RMS error from {errors[1]:.2f} to {errors[0.9]:.2f}."
    )
    return finding, {"difference": difference.max(), "tracking_error": errors}


if __name__ == "__main__":
    from runner import main

    main(__file__)
