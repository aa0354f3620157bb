"""Regression to the mean, and fixed points (Brunton and Kutz 4.1).

Heights follow son = 0.516·father + 0.8567 m + Gaussian `noise`, in each of the `families`. Where
the line crosses y = x, a son is expected to be as tall as his father: that is its fixed point.
"""

import numpy as np

import jaxfit as jf


def inherit(height):
    return 0.516 * height + 0.8567


def run(figure, rng, *, families=2000, generations=8, noise=0.06):
    noisy = [rng.normal(1.77, 0.07, families)]
    exact = [noisy[0]]
    for _ in range(generations):
        noisy.append(inherit(noisy[-1]) + rng.normal(0, noise, families))
        exact.append(inherit(exact[-1]))
    # Written about its fixed point, the line gives that point a standard error.
    line = jf.fit("centre + slope*(x - centre)", noisy[0], noisy[1], {"centre": 1.7, "slope": 0.4})
    spread = {"with noise": np.std(noisy, 1), "without noise": np.std(exact, 1)}

    figure.set_size_inches(9, 5.6)
    top, bottom = figure.subfigures(2)
    heights, history = top.subplots(1, 2)
    line.plot(heights, xlabel="father's height (m)", ylabel="son's height (m)")
    centre = line.params["centre"]
    heights.axline((centre, centre), slope=1, color="C1", linewidth=1, label="y = x")
    heights.plot(centre, centre, "o", color="C1", mec="k", zorder=4, label=f"{centre:.2f} m")
    heights.legend(loc="upper left")
    for (name, values), marker in zip(spread.items(), "os", strict=True):
        history.plot(values, marker=marker, label=name)
    history.set(xlabel="generation", ylabel="standard deviation of height (m)")
    history.legend()
    maps = {
        "0.516x + 0.8567": (inherit, 1.52, (1.5, 1.9)),
        "cos x": (np.cos, 0.1, (0, 1.5)),
        "logistic map, 3.2x(1 − x)": (lambda x: 3.2 * x * (1 - x), 0.08, (0, 1.1)),
    }
    for ax, (name, (step, start, limits)) in zip(bottom.subplots(1, 3), maps.items(), strict=True):
        jf.plots.cobweb(step, start, 30, ax, limits=limits).set_title(name)

    finding = (
        f"The fitted line has slope {line.params['slope']:.2f} and crosses y = x at "
        f"{centre:.3f} ± {line.stderr['centre']:.3f} m. After {generations} generations the "
        f"spread is {spread['with noise'][-1]:.3f} m; without noise it would be "
        f"{spread['without noise'][-1]:.4f} m."
    )
    return finding, {"fixed_point": centre, "slope": line.params["slope"], **spread}


if __name__ == "__main__":
    from runner import main

    main(__file__)
