"""A surface by a linear basis, by sigmoid units and by neighbours (Hastie et al. 2.6).

The data are at random `points` of [−2, 2]², with Gaussian `noise`. The three models are a
polynomial of the given `degree`, a sum of sigmoid `units`, and the mean of the nearest
`neighbours`. Errors are against the true surface.
"""

import jax
import numpy as np

import jaxfit as jf


def surface(x):
    return np.tanh(2 * (x[:, 0] + x[:, 1])) + np.sin(x[:, 0] - x[:, 1]) / 2


def network(p, x):
    return jax.nn.sigmoid(x @ p["slopes"] + p["offsets"]) @ p["weights"] + p["level"]


def residual(p, x, y, penalty):
    """A slight penalty, Σ(penalty·p)², keeps each unit's parameters finite."""
    return network(p, x) - y, jax.tree.map(lambda a: penalty * a, p)


def run(figure, rng, *, points=150, noise=0.1, degree=5, units=5, neighbours=5, penalty=0.02):
    x = rng.uniform(-2, 2, (points, 2))
    y = surface(x) + rng.normal(0, noise, points)
    mesh = np.meshgrid(*[np.linspace(-2, 2, 21)] * 2)
    queries = np.vstack([x, np.reshape(mesh, (2, -1)).T])  # the data, then the mesh

    A = np.asarray(jf.basis.polynomial(queries, degree))
    shapes = {"slopes": (2, units), "offsets": units, "weights": units, "level": ()}
    start = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    hidden = jf.least_squares(residual, start, (x, y, penalty))
    nearest = jf.linear.nearest_neighbours(x, y, queries, neighbours)
    predictions = {
        f"{A.shape[1]} monomials": jf.linear.lstsq(A[:points], y).predict(A),
        f"{units} sigmoid units": jax.jit(network)(hidden.x, queries),
        f"{neighbours} nearest neighbours": nearest.prediction,
    }

    figure.set_size_inches(9.6, 3.5)
    errors, panels = {}, figure.subplots(1, 3, subplot_kw={"projection": "3d"})
    for ax, (name, predicted) in zip(panels, predictions.items(), strict=True):
        fitted, sheet = np.split(np.asarray(predicted), [points])
        errors[name] = np.sqrt(np.mean((sheet - surface(queries[points:])) ** 2))
        ax.plot_wireframe(*mesh, sheet.reshape(21, 21), linewidth=0.4)
        stems = np.column_stack([fitted, y, np.full(points, np.nan)]).ravel()
        ax.plot(*np.repeat(x, 3, 0).T, stems, color="C1", linewidth=1)
        ax.plot(*x.T, y, "k.", markersize=2)
        ax.set(xlabel="x₁", ylabel="x₂", zlabel="y", title=f"{name}: RMS error {errors[name]:.2f}")
        ax.set(xticks=[-2, 0, 2], yticks=[-2, 0, 2], zticks=[-1, 0, 1], zlim=(-1.6, 1.6))
        ax.view_init(25, -65)
        ax.set_box_aspect(None, zoom=0.85)
        ax.grid(False)
        ax.zaxis.labelpad = -2

    listed = ", ".join(f"{error:.2f} with {name}" for name, error in errors.items())
    ending = "converge in" if hidden.success else "are unsettled after"
    finding = (
        f"The RMS error is {listed}. The monomials take one linear solve; the units' hidden "
        f"parameters {ending} {hidden.steps} steps."
    )
    return finding, {"rms_error": errors, "steps": hidden.steps, "success": hidden.success}


if __name__ == "__main__":
    from runner import main

    main(__file__)
