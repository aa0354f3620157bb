"""Local and global solvers on a surface with two wells (Brunton and Kutz 4.2).

The local solvers run on the formula, and on a spline through `points` samples along each axis.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from jaxfit import solvers

STARTS, BOX = [(4, 0), (0, -5), (-5, 2)], (-6.0, 6.0)
ALONE = {"polish": None, "fallback": None}  # no second method finishes the search
LOCAL = {
    "steepest descent": solvers.SteepestDescent(max_steps=500, polish=None),
    "alternating descent": solvers.CoordinateDescent(max_steps=500),
}
GLOBAL = {
    "differential evolution": solvers.DifferentialEvolution(**ALONE),
    "particle swarm": solvers.ParticleSwarm(**ALONE),
    "simulated annealing": solvers.SimulatedAnnealing(**ALONE),
}


def wells(point):
    x, y = point
    deep = 1.6 * jnp.exp(-0.05 * (3 * (x + 3) ** 2 + (y + 3) ** 2))
    return 2 - deep - jnp.exp(-0.1 * (3 * (x - 3) ** 2 + (y - 3) ** 2))


def run(figure, rng, *, points=121):
    grid = np.linspace(*BOX, points)
    samples = jax.jit(wells)(np.meshgrid(grid, grid, indexing="ij"))
    surfaces = {"formula": wells, "samples": jf.losses.interpolated([grid, grid], samples)}
    figure.set_size_inches(7, 7)
    ends = {}
    for row, (source, surface) in zip(figure.subplots(2, 2), surfaces.items(), strict=True):
        for ax, (method, solver) in zip(row, LOCAL.items(), strict=True):
            options = {"solver": solver, "bounds": BOX, "history": True}
            found = {
                f"from {s}": jf.minimize(surface, np.array(s, float), **options) for s in STARTS
            }
            jf.plots.path(surface, found, ax, limits=[BOX, BOX])
            ax.set(xlabel="x", ylabel="y", title=f"{method}, on the {source}")
            if method == "alternating descent":  # one step moves x, and then y
                for line in ax.lines:
                    line.set_drawstyle("steps-post")
            ax.get_legend().set_loc("lower right")
            ends[f"{method}, {source}"] = list(found.values())
    local = [float(end.value) for group in ends.values() for end in group]

    key, start = jax.random.key(rng.integers(2**31)), np.array(STARTS[0], float)
    for method, solver in GLOBAL.items():
        ends[method] = [jf.minimize(wells, start, solver=solver, bounds=BOX, key=key)]

    deep = sum(float(ends[method][0].value) < min(local) + 0.01 for method in GLOBAL)
    finding = (
        f"The minima are {min(local):.3f} and {max(local):.3f}. The local methods reach the deeper "
        f"one in {sum(value < min(local) + 0.01 for value in local)} of {len(local)} runs, and "
        f"{deep} of the {len(GLOBAL)} global solvers reach it from {STARTS[0]}."
    )
    return finding, {
        name: [{"x": end.x, "value": end.value, "success": end.success} for end in group]
        for name, group in ends.items()
    }


if __name__ == "__main__":
    from runner import main

    main(__file__)
