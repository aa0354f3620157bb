"""Run textbook experiments. Each writes a PNG and a JSON file, and prints its finding."""

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import sys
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

from jaxfit import FitError
from jaxfit.backend.precision import in_float64

NAMES = """regression_to_the_mean choice_of_norm steepest_descent two_wells ring_of_minima
sparse_systems six_regressions pareto_front cross_validation kl_divergence aic_and_bic
basis_functions bias_and_variance growing_regressors system_identification recursive_least_squares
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


def settings(name):
    """The settings of an experiment, with their defaults."""
    return script(name).run.__kwdefaults__


def flag(setting):
    return "--" + setting.replace("_", "-")


@in_float64
def perform(name, out, seed=0, **given):
    """Run one experiment, write its two files, and return its finding."""
    options = {key: given.get(key, default) for key, default in settings(name).items()}
    with mpl.rc_context(STYLE):
        figure = Figure(dpi=100, layout="constrained")
        finding, numbers = script(name).run(figure, np.random.default_rng(seed), **options)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    # A palette makes the file a third of the size.
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(out / f"{name}.png", optimize=True)
    record = {"seed": seed, **options, "finding": finding, **plain(numbers)}
    text = json.dumps(record, indent=2, ensure_ascii=False, allow_nan=False)
    (out / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    return finding


def attempt(name, out, seed, **given):
    """`perform`, where settings that jaxfit refuses end in a message and not a traceback."""
    try:
        return perform(name, out, seed, **given)
    except (ValueError, FitError) as error:
        if not given:
            raise
        sys.exit(f"{name} cannot run with these settings: {error}")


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


def count(text):
    if int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be at least 2, but is {text}")
    return int(text)


def amount(text):
    if not 0 <= float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, but is {text}")
    return float(text)


def arguments(file):
    parser = argparse.ArgumentParser(None if file else "python -m experiments", description=__doc__)
    if not file:
        parser.add_argument("names", nargs="*", metavar="NAME", help="default: all of them")
    parser.add_argument(
        "--list", action="store_true", help="name the experiments and their settings"
    )
    parser.add_argument("--out", type=Path, default="out", metavar="DIR", help="default: out")
    parser.add_argument("--seed", type=int, default=0, help="of the simulated data; default: 0")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: JAX's own choice")
    offered = [Path(file).stem] if file else NAMES
    defaults = {key: value for name in offered for key, value in settings(name).items()}
    group = parser.add_argument_group("settings", "--list says which experiment has which")
    for key, default in sorted(defaults.items()):
        kind, metavar = (count, "N") if isinstance(default, int) else (amount, "X")
        group.add_argument(flag(key), type=kind, metavar=metavar, default=argparse.SUPPRESS)
    options = parser.parse_args()
    options.settings = {key: value for key, value in vars(options).items() if key in defaults}
    names = [Path(file).stem] if file else [name.replace("-", "_") for name in options.names]
    options.names = list(dict.fromkeys(names)) or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"no experiment is called {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, but is {options.seed}")
    known = dict.fromkeys(key for name in options.names for key in settings(name))
    if unknown := [key for key in options.settings if key not in known]:
        choices = ", ".join(map(flag, known))
        parser.error(f"{flag(unknown[0])} is no setting of {', '.join(names)}: there is {choices}")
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
            listed = " ".join(f"{flag(key)} {value:g}" for key, value in settings(name).items())
            print(f"{name:25}{script(name).__doc__.splitlines()[0]}\n{'':25}{listed}")
        return
    task = functools.partial(attempt, out=options.out, seed=options.seed, **options.settings)
    # Compilation takes one core, so each core gets a process. A GPU serves only one.
    workers = min(len(names), os.cpu_count(), 4) if jax.default_backend() == "cpu" else 1
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn, configure, (options.device,)) as pool:
        names = sorted(names, key=lambda name: name != SLOWEST)  # so that it holds up no other
        findings = zip(names, (pool.map if workers > 1 else map)(task, names), strict=True)
        for name, finding in tqdm(findings, total=len(names), disable=len(names) == 1, unit="run"):
            tqdm.write(f"{name}: {options.out / name}.png")
            tqdm.write(textwrap.indent(textwrap.fill(finding, 96), "  ") + "\n")
