"""Linear models on four bases, learnt at once, in sequence and with penalties (Bishop 3.1).

The data are sin 2πx and cos 2πx at random `points` of [0, 1], with Gaussian `noise`. LMS learns at
the given `rate`, and `penalty` is the weight of Σ|w|^q.
"""

import numpy as np

import jaxfit as jf

CENTRES = np.linspace(0, 1, 8)
BASES = {  # nine columns each
    "polynomial": lambda x: jf.basis.polynomial(x, 8),
    "Gaussian": lambda x: jf.basis.gaussian(x, CENTRES, 0.1, constant=True),
    "sigmoidal": lambda x: jf.basis.sigmoidal(x, CENTRES, 0.05, constant=True),
    "Fourier": lambda x: jf.basis.fourier(x, 4),
}


def run(figure, rng, *, points=200, noise=0.2, rate=0.002, epochs=40, penalty=0.02):
    x = np.sort(rng.random(points))
    y = np.c_[np.sin(2 * np.pi * x), np.cos(2 * np.pi * x)] + rng.normal(0, noise, (points, 2))
    figure.set_size_inches(9, 6.8)
    top, bottom = figure.subfigures(2, height_ratios=(5, 3))
    panels = top.subplots(2, 4, sharex=True, sharey="row").T
    grid = np.linspace(0, 1, 200)
    precision, overlap = {}, {}
    for (columns, ax), (name, basis) in zip(panels, BASES.items(), strict=True):
        columns.plot(grid, basis(grid), linewidth=0.9)
        columns.set(ylabel="the nine basis functions", title=name)
        columns.label_outer()
        A = np.asarray(basis(x))
        both = jf.linear.lstsq(A, y)
        fitted = np.asarray(both.predict(A))
        precision[name], overlap[name] = both.noise_precision, abs(A.T @ (y - fitted)).max()
        ax.plot(x, y, ".", color="0.7", markersize=2)
        ax.plot(x, fitted)
        ax.set(xlabel="x", ylabel="two outputs, fitted")
        ax.label_outer()

    learning, penalties = bottom.subplots(1, 2)
    shuffled = rng.permutation(points)
    A, sine, batch = A[shuffled], y[shuffled, 0], np.asarray(both.coef)[:, 0]  # the Fourier basis
    history = np.asarray(jf.linear.lms(A, sine, rate, epochs=epochs, history=True).history)
    distance = np.linalg.norm(history - batch, axis=1)
    learning.semilogy(distance)
    learning.set(
        xlabel="samples seen", ylabel="distance from the batch weights", title="LMS, Fourier basis"
    )

    weights = {q: np.asarray(jf.linear.bridge(A, sine, penalty, q).coef) for q in (0.5, 1, 2, 4)}
    for i, (q, w) in enumerate(weights.items()):
        penalties.semilogy(np.arange(9) + 0.15 * (i - 1.5), abs(w), "os^D"[i], label=f"q = {q}")
    penalties.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    penalties.set(
        xlabel="Fourier column", ylabel="|w|", title=f"Penalty {penalty:g}·Σ|w|^q", ylim=(-3e-4, 2)
    )
    penalties.legend(loc="upper right", ncols=2)

    zeros = {q: int(np.sum(w == 0)) for q, w in weights.items()}
    end = f"ends {distance[-1]:.3f} from the batch weights"
    end = end if np.isfinite(distance[-1]) else "diverges, because its rate is too high"
    finding = (
        f"Residuals are orthogonal to every basis to {max(overlap.values()):.0e}, and LMS {end}. "
        f"Penalties with q = 0.5, 1, 2 and 4 zero "
        f"{zeros[0.5]}, {zeros[1]}, {zeros[2]} and {zeros[4]} of nine weights."
    )
    numbers = {"noise_precision": precision, "overlap": overlap, "zeros": zeros}
    return finding, {**numbers, "lms_distance": {"first": distance[0], "last": distance[-1]}}


if __name__ == "__main__":
    from runner import main

    main(__file__)
