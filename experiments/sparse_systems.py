"""The ℓ1 norm makes under- and overdetermined systems sparse (Brunton and Kutz 4.3).

Entries are uniform on (0, 1). The wide system has fewer `equations` than `unknowns`. The tall ones
have five equations for each unknown, and are solved with λ = 0, a fifth of `penalty`, and all of
it. For ℓ0, the wide system gets a solution with two non-zeros, which trying every pair finds.
"""

import numpy as np

import jaxfit as jf


def run(figure, rng, *, equations=20, unknowns=100, penalty=0.5):
    if equations > unknowns:
        raise ValueError("the wide system needs no more equations than unknowns")
    wide, b = rng.random((equations, unknowns)), rng.random(equations)
    size, rows = f"{equations}×{unknowns}", 5 * unknowns
    found = {f"{size}, least ℓ{p}": jf.linear.min_norm(wide, b, p).coef for p in (2, 1)}
    systems = {
        f"{rows}×{unknowns}": (rng.random((rows, unknowns)), rng.random(rows)),
        "300×60, 20 sides": (rng.random((300, 60)), rng.random((300, 20))),
    }
    for name, (A, b) in systems.items():
        for lam in 0.0, penalty / 5, penalty:
            found[f"{name}, λ = {lam:g}"] = jf.linear.sqrt_lasso(A, b, lam).coef
    counts = {name: np.count_nonzero(np.asarray(x)) for name, x in found.items()}

    planted = rng.permutation(np.r_[1.0, -0.7, np.zeros(unknowns - 2)])
    small = {
        "ℓ0": np.asarray(jf.linear.best_subset(wide, wide @ planted, 2).coef),
        "ℓ1": np.asarray(jf.linear.min_norm(wide, wide @ planted, 1).coef),
    }

    figure.set_size_inches(9, 6.8)
    panels = list(figure.subplots(3, 3).flat)
    stems = panels.pop(2)
    for ax, (name, x) in zip(panels, found.items(), strict=True):
        ax.hist(np.ravel(x), 41, range=np.array([-1, 1]) * np.abs(np.asarray(x)).max(), log=True)
        ax.set(xlabel="coefficient", ylabel="count", ylim=(0.7, 1.2 * x.size))
        ax.set_title(f"{name}\n{counts[name]} non-zeros")
    stems.plot(small["ℓ0"], "o", fillstyle="none", markersize=6, label="ℓ0, by trying all")
    stems.plot(small["ℓ1"], ".", label="least ℓ1")
    stems.set(xlabel="index", ylabel="coefficient", title=f"{size}, planted answer", ylim=(-1, 1.9))
    stems.legend(loc="upper center", ncols=2, columnspacing=0.5, handletextpad=0.1)

    wide2, wide1, *tall = counts.values()
    finding = (
        f"Of {unknowns} coefficients, the least ℓ2 norm uses {wide2} and the least ℓ1 norm "
        f"{wide1}; the tall system uses {tall[0]}, {tall[1]} and {tall[2]} as λ grows. On a "
        "planted answer, ℓ1 differs from the "
        f"exhaustive ℓ0 answer by {abs(small['ℓ0'] - small['ℓ1']).max():.1g}."
    )
    return finding, {"non_zeros": counts, "planted": planted, **small}


if __name__ == "__main__":
    from runner import main

    main(__file__)
