"""Recursive least squares on a stream, and on a drifting system (Boyd, EE263 lecture 6).

There are three weights and `points` measurements, with Gaussian `noise`. Under drift, each new
sample multiplies the weight of the earlier ones by `forgetting`.
"""

import numpy as np

import jaxfit as jf


def run(figure, rng, *, points=400, noise=0.2, forgetting=0.9):
    if not 0 < forgetting <= 1:
        raise ValueError("forgetting must lie between 0 and 1")
    A, time = rng.normal(size=(points, 3)), np.arange(points)
    scatter = rng.normal(0, noise, points)
    steady = np.array([1.0, -2.0, 0.5])
    y = A @ steady + scatter
    stream = np.asarray(jf.linear.recursive(A, y, 1.0, history=True).history)
    # The batch answer after each sample gives no weight to the later ones.
    batch = [jf.linear.lstsq(A, y, weights=seen).coef for seen in np.tri(points)]
    difference = abs(stream - np.asarray(batch)).max(1)

    drifting = steady + np.outer(np.sin(time / 60), [1.0, 0.0, 0.0])
    y = np.sum(A * drifting, 1) + scatter
    tracks = {
        f: np.asarray(jf.linear.recursive(A, y, f, history=True).history) for f in (1.0, forgetting)
    }
    errors = {
        f: np.sqrt(np.mean((track - drifting)[points // 8 :] ** 2)) for f, track in tracks.items()
    }

    figure.set_size_inches(9, 3)
    settling, agreement, tracking = figure.subplots(1, 3)
    settling.semilogx(time + 1, stream)
    settling.hlines(steady, 1, points, "k", ":")
    settling.set(xlabel="samples", ylabel="weights", title="A steady system")
    agreement.semilogy(time + 1, difference, ".", markersize=2)
    agreement.set(xlabel="samples", ylabel="largest difference", title="Recursive against batch")
    for factor, track in tracks.items():
        tracking.plot(track[:, 0], label=f"forgetting {factor:g}")
    tracking.plot(drifting[:, 0], "k:", label="truth")
    tracking.set(
        xlabel="samples", ylabel="first weight", title="A drifting system", ylim=(-0.9, 2.3)
    )
    tracking.legend(loc="lower left")

    finding = (
        f"The recursive and batch answers never differ by more than {difference.max():.0e}. Under "
        f"drift, forgetting takes the RMS error from {errors[1]:.2f} to {errors[forgetting]:.2f}."
    )
    return finding, {"difference": difference.max(), "tracking_error": errors}


if __name__ == "__main__":
    from runner import main

    main(__file__)
