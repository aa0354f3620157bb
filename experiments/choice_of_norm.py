"""Lines under the ℓ∞, ℓ1 and ℓ2 norms, with and without an outlier (Brunton and Kutz 4.1)."""

import numpy as np

import jaxfit as jf

X = np.arange(1.0, 11)
CLEAN = np.array([0.2, 0.5, 0.3, 0.7, 1.0, 1.5, 1.8, 2.0, 2.3, 2.2])
CASES = {"clean": CLEAN, "outlier": np.where(X == 4, 3.5, CLEAN)}
NORMS = {"ℓ∞": np.inf, "ℓ1": 1.0, "ℓ2": 2.0}
A = np.column_stack([X, np.ones(10)])


def misfit(line, y, p):
    return jf.losses.lp_norm(A @ line - y, p)


def run(figure, rng):
    figure.set_size_inches(8, 3.4)
    numbers, gaps = {case: {} for case in CASES}, []
    for ax, (case, y) in zip(figure.subplots(1, 2, sharey=True), CASES.items(), strict=True):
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

    slopes = {n: [float(numbers[case][n]["line"][0]) for case in CASES] for n in NORMS}
    moves = ", ".join(f"{n} from {a:.3f} to {b:.3f}" for n, (a, b) in slopes.items())
    finding = (
        f"One outlier moves the slope: {moves}. "
        f"Nelder–Mead reaches each least norm to within {max(gaps):.0e}."
    )
    return finding, numbers


if __name__ == "__main__":
    from runner import main

    main(__file__)
