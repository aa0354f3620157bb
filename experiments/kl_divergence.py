"""The Kullback–Leibler divergence of three models from N(0, 1) (Brunton and Kutz 4.7).

Each is found from the densities, and from `points` samples in `bins` bins on [−6, 6].
"""

import numpy as np
from scipy.stats import norm, uniform

import jaxfit as jf

GRID, FLOORS = np.linspace(-6, 6, 2401), (0.0, 1.0, 0.01)
MODELS = {  # mixtures, as shares and parts
    "shifted": ([1.0], [norm(1, 0.8)]),
    "two humps": ([1 / 1.3, 0.3 / 1.3], [norm(-1, 0.5), norm(-3, 0.7)]),
    "uniform": ([1.0], [uniform(-0.5, 5)]),
}


def run(figure, rng, *, points=10_000, bins=60):
    edges = np.linspace(-6, 6, bins + 1)
    truth, observed = norm.pdf(GRID), rng.normal(size=points)
    figure.set_size_inches(9, 3)
    exact, binned = {}, {}
    for ax, (name, (shares, parts)) in zip(figure.subplots(1, 3), MODELS.items(), strict=True):
        density = np.dot(shares, [part.pdf(GRID) for part in parts])
        counts = rng.multinomial(points, shares)
        drawn = np.concatenate([p.rvs(n, rng) for p, n in zip(parts, counts, strict=True)])
        exact[name] = float(jf.selection.kl_divergence(truth, density, GRID))
        binned[name] = {
            floor: float(jf.selection.kl_from_samples(observed, drawn, edges, floor=floor))
            for floor in FLOORS
        }
        for label, curve, samples in ("truth", truth, observed), ("model", density, drawn):
            (line,) = ax.plot(GRID, curve, "-" if label == "truth" else "--", label=label)
            histogram = np.histogram(samples, edges, density=True)
            ax.stairs(*histogram, fill=True, alpha=0.25, color=line.get_color())
        ax.set(xlabel="x", ylabel="density", ylim=(0, 0.7), title=f"{name}: KL = {exact[name]:.3g}")
    ax.legend(loc="upper right")

    empty = sum(np.isinf(values[0]) for values in binned.values())
    finding = (
        f"The densities give {', '.join(f'{value:.4f}' for value in exact.values())}. In samples, "
        f"empty bins make {empty} of the three infinite; a floor only hides that, giving the third "
        f"{binned['uniform'][1]:.2f} at one count and {binned['uniform'][0.01]:.2f} at 0.01."
    )
    return finding, {"from_densities": exact, "from_samples_by_floor": binned}


if __name__ == "__main__":
    from runner import main

    main(__file__)
