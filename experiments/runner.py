"""Run textbook experiments. Each writes a PNG and a JSON file, and prints its finding."""

import argparse
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from jaxfit.backend.precision import in_float64

NAMES = """regression_to_the_mean choice_of_norm steepest_descent two_wells sparse_systems
six_regressions pareto_front cross_validation kl_divergence aic_and_bic basis_functions
bias_and_variance growing_regressors system_identification recursive_least_squares
tradeoff_curve gauss_newton_ranging function_approximation maximum_likelihood""".split()
SLOWEST = "aic_and_bic"

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
STYLE = {
    "axes.prop_cycle": mpl.cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
}


def script(name):
    """The module of an experiment. It lies beside this one, in a package or not."""
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


@in_float64
def perform(name, out, seed=0, datasets=None):
    """Run one experiment, write its two files, and return its finding."""
    run = script(name).run
    sized = datasets is not None and "datasets" in inspect.signature(run).parameters
    options = {"datasets": datasets} if sized else {}
    with mpl.rc_context(STYLE):
        figure = Figure(dpi=100, layout="constrained")
        finding, numbers = run(figure, np.random.default_rng(seed), **options)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    # A palette makes the file a third of the size.
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(out / f"{name}.png", optimize=True)
    record = {"seed": seed, **options, "finding": finding, **plain(numbers)}
    text = json.dumps(record, indent=2, ensure_ascii=False, allow_nan=False)
    (out / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    return finding


def plain(value):
    """Lists and numbers. JSON has no infinity or NaN, so those become the words."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def configure(device):
    # The data are small, so optimising the compiled code would cost more than it saves.
    jax.config.update("jax_disable_most_optimizations", True)
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")


def arguments(file):
    parser = argparse.ArgumentParser(None if file else "python -m experiments", description=__doc__)
    if not file:
        parser.add_argument("names", nargs="*", metavar="NAME", help="default: all of them")
    parser.add_argument("--list", action="store_true", help="name the experiments, and run none")
    parser.add_argument("--out", type=Path, default="out", metavar="DIR", help="default: out")
    parser.add_argument("--seed", type=int, default=0, help="of the simulated data; default: 0")
    parser.add_argument("--datasets", type=int, metavar="N", help="the size of each ensemble")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: JAX's own choice")
    options = parser.parse_args()
    names = [Path(file).stem] if file else [name.replace("-", "_") for name in options.names]
    options.names = list(dict.fromkeys(names)) or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"no experiment is called {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, but is {options.seed}")
    if options.datasets is not None and options.datasets < 2:
        parser.error(f"--datasets must be at least 2, but is {options.datasets}")
    configure(options.device)
    if options.device == "gpu" and jax.default_backend() != "gpu":
        parser.error("--device gpu: JAX finds no GPU. Install its GPU build, or use --device cpu")
    try:
        if not options.list:
            options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {options.out} cannot be a folder: {error.strerror}")
    return options


def main(file=None):
    """The command line: of the package, or of the one script at `file`."""
    options = arguments(file)
    names = options.names
    if options.list:
        for name in names:
            print(f"{name:25}{script(name).__doc__.splitlines()[0]}")
        return
    task = functools.partial(perform, out=options.out, seed=options.seed, datasets=options.datasets)
    # Compilation takes one core, so each core gets a process. A GPU serves only one.
    workers = min(len(names), os.cpu_count(), 4) if jax.default_backend() == "cpu" else 1
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn, configure, (options.device,)) as pool:
        names = sorted(names, key=lambda name: name != SLOWEST)  # so that it holds up no other
        findings = zip(names, (pool.map if workers > 1 else map)(task, names), strict=True)
        for name, finding in tqdm(findings, total=len(names), disable=len(names) == 1, unit="run"):
            tqdm.write(f"{name}: {options.out / name}.png")
            tqdm.write(textwrap.indent(textwrap.fill(finding, 96), "  ") + "\n")
