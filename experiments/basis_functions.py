"""Linear models on four bases, learnt at once, in sequence and with penalties (Bishop 3.1).

The data are sin 2πx and cos 2πx at 200 random points of [0, 1], with noise of 0.2.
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


def run(figure, rng):
    x = np.sort(rng.random(200))
    y = np.c_[np.sin(2 * np.pi * x), np.cos(2 * np.pi * x)] + rng.normal(0, 0.2, (200, 2))
    figure.set_size_inches(9, 5.4)
    top, bottom = figure.subfigures(2)
    precision, overlap = {}, {}
    for ax, (name, basis) in zip(top.subplots(1, 4, sharey=True), BASES.items(), strict=True):
        A = np.asarray(basis(x))
        both = jf.linear.lstsq(A, y)
        fitted = np.asarray(both.predict(A))
        precision[name], overlap[name] = both.noise_precision, abs(A.T @ (y - fitted)).max()
        ax.plot(x, y, ".", color="0.7", markersize=2)
        ax.plot(x, fitted)
        ax.set(xlabel="x", ylabel="two outputs", title=name)
        ax.label_outer()

    learning, penalties = bottom.subplots(1, 2)
    shuffled = rng.permutation(200)
    A, sine, batch = A[shuffled], y[shuffled, 0], np.asarray(both.coef)[:, 0]  # the Fourier basis
    history = np.asarray(jf.linear.lms(A, sine, 0.002, epochs=40, history=True).history)
    distance = np.linalg.norm(history - batch, axis=1)
    learning.semilogy(distance)
    learning.set(xlabel="samples seen", ylabel="distance from the batch weights", title="LMS")

    weights = {q: np.asarray(jf.linear.bridge(A, sine, 0.02, q).coef) for q in (0.5, 1, 2, 4)}
    for i, (q, w) in enumerate(weights.items()):
        penalties.semilogy(np.arange(9) + 0.15 * (i - 1.5), abs(w), "os^D"[i], label=f"q = {q}")
    penalties.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    penalties.set(
        xlabel="Fourier column", ylabel="|w|", title="Penalty 0.02·Σ|w|^q", ylim=(-3e-4, 2)
    )
    penalties.legend(loc="upper right", ncols=2)

    zeros = {q: int(np.sum(w == 0)) for q, w in weights.items()}
    finding = (
        f"Residuals are orthogonal to every basis to {max(overlap.values()):.0e}, and LMS ends "
        f"{distance[-1]:.3f} from the batch weights. Penalties with q = 0.5, 1, 2 and 4 zero "
        f"{zeros[0.5]}, {zeros[1]}, {zeros[2]} and {zeros[4]} of nine weights."
    )
    numbers = {"noise_precision": precision, "overlap": overlap, "zeros": zeros}
    return finding, {**numbers, "lms_distance": {"first": distance[0], "last": distance[-1]}}


if __name__ == "__main__":
    from runner import main

    main(__file__)
