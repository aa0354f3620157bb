"""An objective with a ring of minima, where the answer depends on the start.

(x² + y² − `radius`²)² is least at every point of a circle, so a solver returns whichever one it
meets, from each of the `starts`. That is what a fit does when the data fix only a combination of
its parameters. Adding `penalty` times the squared distance from a preferred point leaves only one
answer.
"""

import jax.numpy as jnp
import numpy as np

import jaxfit as jf

PREFERRED, TURN = np.array([1.5, 1.5]), np.linspace(0, 2 * np.pi, 100)


def ring(point, radius, penalty):
    return (point @ point - radius**2) ** 2 + penalty * jnp.sum((point - PREFERRED) ** 2)


def run(figure, rng, *, starts=8, radius=1.0, penalty=0.1):
    # The starts go round the ring, and lie outside it and inside it in turn.
    angles = 2 * np.pi * (np.arange(starts) + rng.uniform(0.2, 0.8, starts)) / starts
    distances = radius * np.resize([1.7, 0.35], starts)
    points = (distances * [np.cos(angles), np.sin(angles)]).T

    figure.set_size_inches(8, 4.1)
    cases, numbers = {"ring": 0.0, "ring and penalty": penalty}, {}
    for ax, (name, weight) in zip(figure.subplots(1, 2), cases.items(), strict=True):
        args = radius, weight
        found = [jf.minimize(ring, point, args, history=True) for point in points]
        ends = np.array([solution.x for solution in found])
        numbers[name] = {
            "ends": ends,
            "values": [solution.value for solution in found],
            "success": [solution.success for solution in found],
            "spread": np.linalg.norm(ends - ends[:, None], axis=-1).max(),
        }
        limits = [(-2 * radius, 2 * radius)] * 2
        jf.plots.path(ring, dict(enumerate(found)), ax, args=args, limits=limits)
        ax.plot(*radius * np.array([np.cos(TURN), np.sin(TURN)]), "k:", linewidth=1)
        marks = ax.plot(*ends.T, "k*", markersize=9, label="answers")
        if weight:
            marks += ax.plot(*PREFERRED, "k+", markersize=10, label="preferred point")
        ax.legend(handles=marks, loc="lower left")
        ax.set(xlabel="x", ylabel="y", title=name)

    free, held = numbers.values()
    finding = (
        f"From {starts} starts, the answers lie up to {free['spread']:.2f} apart, yet none has a "
        f"value above {max(free['values']):.0e}. With the penalty they lie within "
        f"{held['spread']:.0e}."
    )
    return finding, {"starts": points, **numbers}


if __name__ == "__main__":
    from runner import main

    main(__file__)
