"""Polynomials of growing degree, all from one QR factorisation (Boyd, EE263 lecture 6).

The curve is sampled at `points` of [0, 1], with no noise, and fitted up to the given `degree`.
"""

import numpy as np

import jaxfit as jf


def run(figure, rng, *, points=100, degree=4):
    t = np.linspace(0, 1, points)
    y = 4 * t / (1 + 10 * t**2)
    A = jf.basis.polynomial(t, degree)
    fits = jf.linear.nested(A, y)  # row k uses the columns up to degree k
    curves, rms = np.asarray(fits.predict(A)), np.sqrt(np.asarray(fits.rss) / len(t))

    figure.set_size_inches(2.25 * degree, 2.6)
    for k, ax in enumerate(figure.subplots(1, degree, sharey=True, squeeze=False)[0], 1):
        ax.plot(t, y, "k--", label="4t/(1 + 10t²)")
        ax.plot(t, curves[k], label="polynomial")
        ax.set(xlabel="t", ylabel="y", title=f"degree {k}: RMS {rms[k]:.3f}")
        ax.label_outer()
    ax.legend(loc="lower right")

    errors = ", ".join(f"{error:.3f}" for error in rms[1:])
    return f"Degrees 1 to {degree} leave RMS errors of {errors}.", {"rms": rms[1:]}


if __name__ == "__main__":
    from runner import main

    main(__file__)
