"""Fit real enzyme kinetics, then refit 100,000 simulated replicas in one batch."""

import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxfit.fitting.api import fit, fit_batch
from jaxfit.fitting.results.drafts import whole
from jaxfit.fitting.results.result import FitResult

# Cells treated with puromycin: Treloar (1974), as given by Bates and Watts (1988).
CONCENTRATION = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.10], 2)
RATE = np.array([76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])
MODEL = "vmax*x/(km + x)"
REPLICAS = 100_000


def main(figure: Path) -> None:
    result = fit(MODEL, CONCENTRATION, RATE)
    print(f"Puromycin (Treloar 1974)\n\n{result}\n")

    noise = np.random.default_rng(0).normal(size=(REPLICAS, RATE.size))
    simulated = result.predict(CONCENTRATION) + noise * np.sqrt(result.rss / result.dof)
    times = []
    for _ in range(2):  # the first call compiles
        began = time.perf_counter()
        replicas = fit_batch(MODEL, CONCENTRATION, simulated, result.params)
        times.append(time.perf_counter() - began)
    print(f"Simulated replicas\n\n{replicas}\n")
    print(
        f"{REPLICAS:,} fits in {times[1]:.3f} s: {REPLICAS / times[1]:,.0f} fits per second "
        f"({times[0]:.1f} s the first time, with compilation)"
    )

    figure.parent.mkdir(parents=True, exist_ok=True)
    with whole(figure) as draft:
        _draw(result, replicas).savefig(draft, dpi=120)
    print(f"Figure saved as {figure}")


def _draw(result: FitResult, replicas: FitResult) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    curve, cloud = figure.subplots(1, 2)
    grid = np.linspace(0, 1.15, 200)
    curve.plot(CONCENTRATION, RATE, "o", color="black", label="measured")
    curve.plot(grid, result.predict(grid), label=MODEL)
    curve.set(xlabel="concentration (ppm)", ylabel="rate (counts/min²)", title="Puromycin")
    curve.legend(loc="lower right")

    vmax, km = (replicas.params[name][replicas.success] for name in result.names)
    density = cloud.hexbin(vmax, km, gridsize=60, mincnt=1, cmap="Blues", linewidths=0.2)
    figure.colorbar(density, label="replicas")
    cloud.errorbar(
        *result.params.values(), xerr=result.stderr["vmax"], yerr=result.stderr["km"],
        fmt="o", color="darkorange", label="fit ± standard error",
    )  # fmt: skip
    cloud.set(xlabel="vmax", ylabel="km", title=f"{REPLICAS:,} refitted replicas")
    cloud.legend(loc="upper left")
    return figure
