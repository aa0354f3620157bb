"""Accuracy against effort in moving a mass (Boyd, EE263 lecture 7).

A unit mass at rest gets a force for each of its `seconds`, and x lists them. Its position y should
then be 1. The figure marks the weight μ = `penalty`, and a hundredth and ten times of that.
"""

import numpy as np

import jaxfit as jf

TARGET = np.ones(1)


def run(figure, rng, *, seconds=10, penalty=100.0):
    A = (seconds - 0.5 - np.arange(seconds))[None]  # y = Ax: an early force has longer to act
    mu = penalty * np.geomspace(1e-4, 1e4, 81)
    curve = jf.linear.tradeoff(A, TARGET, mu)
    miss, effort, forces = (np.asarray(a) for a in (curve.rss, curve.penalty, curve.coef))
    exact = np.sum(np.asarray(jf.linear.min_norm(A, TARGET).coef) ** 2)

    most = 4 / 3 * exact
    figure.set_size_inches(8, 3.4)
    plane, schedule = figure.subplots(1, 2)
    plane.fill_between(np.r_[most, effort], np.r_[0, miss], 1, alpha=0.15, lw=0, label="achievable")
    plane.plot(effort, miss, label="Pareto curve")
    for i, marker, colour in zip((20, 40, 50), "os^", ("C1", "C2", "C3"), strict=True):
        plane.plot(effort[i], miss[i], marker, color=colour, clip_on=False)
        schedule.plot(
            np.arange(seconds) + 1, forces[i], marker=marker, color=colour, label=f"μ = {mu[i]:g}"
        )
    plane.set(xlabel="effort ‖x‖²", ylabel="miss (y − 1)²", xlim=(0, most), ylim=(0, 1))
    plane.locator_params("x", nbins=4)
    plane.legend(loc="upper right")
    schedule.set(xlabel="second", ylabel="force", title="Least (y − 1)² + μ‖x‖²")
    schedule.legend()

    finding = (
        f"Reaching the target exactly takes ‖x‖² = {exact:.4e}. With μ = {mu[40]:g} the effort is "
        f"{effort[40] / exact:.0%} of that, and the mass stops {np.sqrt(miss[40]):.2f} short."
    )
    return finding, {"effort_at_zero_error": exact, "mu": mu, "effort": effort, "miss": miss}


if __name__ == "__main__":
    from runner import main

    main(__file__)
