"""Steepest descent with an exact line search, on ellipses and circles (Brunton and Kutz 4.2).

The ellipses are the contours of x² + `steepness`·y².
"""

import numpy as np

import jaxfit as jf


def bowl(point, steepness):
    return point[0] ** 2 + steepness * point[1] ** 2


def run(figure, rng, *, steepness=3.0):
    valley = f"x² + {steepness:g}y²"
    figure.set_size_inches(9, 3.2)
    *panels, decay = figure.subplots(1, 3)
    solver, numbers, solutions = jf.solvers.SteepestDescent(max_steps=200), {}, {}
    for ax, name, ratio in zip(panels, [valley, "x² + y²"], [steepness, 1.0], strict=True):
        found = jf.minimize(bowl, np.array([3.0, 2.0]), (ratio,), solver=solver, history=True)
        path = np.asarray(found.history.x)[: int(found.steps) + 1]
        moves, gradients = np.diff(path, axis=0), 2 * path[:-1] * [1, ratio]
        lengths = np.hypot(*moves.T)
        numbers[name] = {
            "steps": found.steps,
            "path": path,
            "step_sizes": lengths / np.hypot(*gradients.T),
            "cosines": np.sum(moves[1:] * moves[:-1], 1) / (lengths[1:] * lengths[:-1]),
        }
        solutions[name] = found
        jf.plots.path(bowl, found, ax, args=(ratio,), limits=[(-1.5, 3.5), (-2, 3)])
        ax.set(xlabel="x", ylabel="y", title=name)
    jf.plots.convergence(solutions[valley], decay, least=0).set_title(valley)

    ellipse, circle = numbers.values()
    finding = (
        f"On the ellipses it takes {ellipse['steps']} steps, and the cosine between consecutive "
        f"ones never exceeds {abs(ellipse['cosines']).max(initial=0):.0e}. On the circles it takes "
        f"{circle['steps']}, of {circle['step_sizes'][0]:.3g} times the gradient."
    )
    return finding, numbers


if __name__ == "__main__":
    from runner import main

    main(__file__)
