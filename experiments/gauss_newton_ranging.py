"""A position from its ranges to ten beacons, by four solvers (Boyd, EE263 lecture 7).

The errors of the ranges are uniform within ±`noise`. The beacons stand to one side, as on a coast,
so they fix the distance better than the bearing, and the minimum lies in a curved valley. A step of
a least-squares solver is one evaluation; a step of steepest descent is a whole line search.
"""

import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from jaxfit import solvers

TRUTH, START = np.array([-3.6, 3.2]), np.array([1.2, -1.2])
BEACONS = np.array(
    [
        [1.5, 3, 4.5, 5, 3, 4.2, 5, 3.5, 4.5, 5],
        [5, 4.6, 5, 3.8, 3.2, 2.6, 1.5, 0.8, -0.3, -1.5],
    ]
).T
SOLVERS = {
    "Gauss–Newton": solvers.GaussNewton(),
    "Levenberg–Marquardt": solvers.LevenbergMarquardt(careful=False),  # with no acceleration
    "trust region": solvers.TrustRegion(),
}


def residual(position, ranges):
    return jnp.linalg.norm(position - BEACONS, axis=1) - ranges


def cost(position, ranges):
    return jnp.sum(residual(position, ranges) ** 2) / 2


def run(figure, rng, *, noise=0.5):
    args = (np.linalg.norm(TRUTH - BEACONS, axis=1) + rng.uniform(-noise, noise, 10),)
    found = {
        name: jf.least_squares(residual, START, args, solver=solver, history=True)
        for name, solver in SOLVERS.items()
    }
    descent = solvers.SteepestDescent(max_steps=500, polish=None)
    found["steepest descent"] = jf.minimize(cost, START, args, solver=descent, history=True)

    figure.set_size_inches(9, 4.2)
    plane, decay = figure.subplots(1, 2)
    jf.plots.path(cost, found, plane, args=args, limits=[(-5.5, 5.5)] * 2)
    (beacons,) = plane.plot(*BEACONS.T, "k^", label="beacons")
    (truth,) = plane.plot(*TRUTH, "k+", markersize=12, label="truth")
    plane.legend(handles=[beacons, truth], loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    jf.plots.convergence(found, decay).set(xlim=(-0.5, 20.5), ylim=(1e-13, 1e3))
    for ax in plane, decay:  # Levenberg–Marquardt needs so little damping that it would hide this
        ax.lines[0].set(linewidth=4, markersize=7)

    ends = {name: np.asarray(solution.x) for name, solution in found.items()}
    steps = {  # until the position is within 0.001 of where it ends
        name: np.argmax(np.linalg.norm(np.asarray(solution.history.x) - ends[name], axis=1) < 1e-3)
        for name, solution in found.items()
    }
    error = np.linalg.norm(ends["Gauss–Newton"] - TRUTH)
    counts = ", ".join(f"{name} {count}" for name, count in steps.items())
    finding = f"The estimate is {error:.2f} from the truth. Steps to come within 0.001: {counts}."
    return finding, {"position": ends, "error": error, "steps": steps}


if __name__ == "__main__":
    from runner import main

    main(__file__)
