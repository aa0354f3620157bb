"""Lines under the ℓ∞, ℓ1 and ℓ2 norms, with and without an outlier (Brunton and Kutz 4.1).

In the second panel, the fourth point takes the value `outlier`.
"""

import numpy as np

import jaxfit as jf

X = np.arange(1.0, 11)
CLEAN = np.array([0.2, 0.5, 0.3, 0.7, 1.0, 1.5, 1.8, 2.0, 2.3, 2.2])
NORMS = {"ℓ∞": np.inf, "ℓ1": 1.0, "ℓ2": 2.0}
A = np.column_stack([X, np.ones(10)])


def misfit(line, y, p):
    return jf.losses.lp_norm(A @ line - y, p)


def run(figure, rng, *, outlier=3.5):
    cases = {"clean": CLEAN, "outlier": np.where(X == 4, outlier, CLEAN)}
    figure.set_size_inches(8, 3.4)
    numbers, gaps = {case: {} for case in cases}, []
    for ax, (case, y) in zip(figure.subplots(1, 2, sharey=True), cases.items(), strict=True):
        ax.plot(X, y, "ko", label="data")
        for (norm, p), dashes in zip(NORMS.items(), ["--", "-", "-."], strict=True):
            exact = jf.linear.lp(A, y, p)
            # As an array, p is data, and one compiled search serves all three norms.
            search = jf.minimize(
                misfit, np.ones(2), (y, np.array(p)), solver=jf.solvers.NelderMead()
            )
            numbers[case][norm] = {"line": exact.coef, "norm": exact.value, "search": search.value}
            gaps.append(abs(float(search.value) - float(exact.value)))
            ax.plot(X, exact.predict(A), dashes, label=norm)
        ax.set(xlabel="x", ylabel="y", title=case)
    ax.legend(loc="lower right", ncols=2)

    # A slope alone would mislead: the ℓ∞ line keeps its slope, and is lifted whole.
    before, after = ({n: fit["line"] for n, fit in numbers[case].items()} for case in cases)
    shifts = {n: abs(A @ (after[n] - before[n])).max() for n in NORMS}
    moves = ", ".join(f"{shifts[n]:.2f} under {n}" for n in sorted(NORMS, key=shifts.get))
    lines = ", ".join(f"({slope:.3f}, {level:.2f}) for {n}" for n, (slope, level) in after.items())
    finding = (
        f"One outlier moves the line by up to {moves}. The slope and intercept become {lines}. "
        f"Nelder–Mead reaches each least norm to within {max(gaps):.0e}."
    )
    return finding, {**numbers, "shifts": shifts}


if __name__ == "__main__":
    from runner import main

    main(__file__)
