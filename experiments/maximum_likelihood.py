"""Maximum likelihood for curves and for classes (Hastie et al. 2.6).

The line 1 + 2x is measured at `points` of [0, 1], with a standard deviation of
`noise`·exp(`growth`·x). The classes are unit Gaussian clouds of as many points in all.
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.colors import ListedColormap

import jaxfit as jf

CENTRES = np.array([[-1.3, -0.8], [1.3, -0.8], [0.0, 1.4]])


def nll(p, x, y, varying):
    """The line p₀ + p₁x, with noise exp(p₂ + p₃x), or exp(p₂) if it is not `varying`."""
    return jf.losses.gaussian_nll(y, p[0] + p[1] * x, jnp.exp(p[2] + varying * p[3] * x))


def run(figure, rng, *, points=300, noise=0.2, growth=2.0):
    x = np.linspace(0, 1, points)
    y = 1 + 2 * x + rng.normal(0, noise * np.exp(growth * x))
    squares = np.asarray(jf.linear.lstsq(np.column_stack([np.ones(points), x]), y).coef)
    figure.set_size_inches(7.6, 6.4)
    top, bottom = figure.subplots(2, 2, height_ratios=(3, 4))
    numbers = {"least squares": squares}
    for ax, (name, varying) in zip(top, {"constant": 0.0, "varying": 1.0}.items(), strict=True):
        found = jf.minimize(nll, np.zeros(4), (x, y, varying), solver=jf.solvers.Newton())
        p = np.asarray(found.x)
        numbers[name] = {"parameters": p, "log_likelihood": -float(found.value)}
        mean, sigma = p[0] + p[1] * x, np.exp(p[2] + varying * p[3] * x)
        ax.plot(x, y, "k.", markersize=2)
        ax.plot(x, mean, label="mean")
        ax.fill_between(x, mean - 2 * sigma, mean + 2 * sigma, alpha=0.2, lw=0, label="± 2σ")
        ax.set(xlabel="x", ylabel="y", title=f"{name} noise")
        ax.legend(loc="upper left")

    mesh = np.meshgrid(*[np.linspace(-5, 5, 150)] * 2)
    for classes, ax in enumerate(bottom, 2):
        labels = np.arange(points) % classes
        cloud = CENTRES[labels] + rng.normal(size=(points, 2))
        fit = jf.linear.softmax(cloud, labels, intercept=True)
        chances = np.asarray(fit.probabilities(np.reshape(mesh, (2, -1)).T)).reshape(150, 150, -1)
        right = np.asarray(fit.probabilities(cloud)).argmax(1) == labels
        numbers[f"{classes} classes"] = {"accuracy": right.mean(), "coef": fit.coef}
        colours = ListedColormap([f"C{k}" for k in range(classes)])
        ax.pcolormesh(*mesh, chances.argmax(-1), cmap=colours, alpha=0.3)
        ax.clabel(ax.contour(*mesh, chances.max(-1), [0.9], colors="k", linewidths=0.6))
        for k in range(classes):
            ax.plot(*cloud[labels == k].T, "os^"[k], markersize=2.5)
        ax.set(xlabel="x₁", ylabel="x₂", aspect="equal", title=f"{classes} classes: probability")

    gain = numbers["varying"]["log_likelihood"] - numbers["constant"]["log_likelihood"]
    finding = (
        "With constant noise the line differs from least squares by "
        f"{abs(numbers['constant']['parameters'][:2] - squares).max():.0e}, and letting the noise "
        f"vary adds {gain:.0f} to the log-likelihood. Cross-entropy labels "
        f"{numbers['2 classes']['accuracy']:.0%} of two classes and "
        f"{numbers['3 classes']['accuracy']:.0%} of three correctly."
    )
    return finding, numbers


if __name__ == "__main__":
    from runner import main

    main(__file__)
