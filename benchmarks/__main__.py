"""`python -m benchmarks [NAME ...]` prints Markdown tables. Run nothing else meanwhile."""

import argparse
import importlib
import os
import platform
import warnings

import jax
import scipy

from benchmarks.harness import COLUMNS, table

COMPARED = "batch single large search shared intervals core minimise linear selection timeseries"
COMPARED = [*COMPARED.split(), "laboratory", "library", "processes"]
SUITES = [
    *COMPARED,
    *"untuned losses growth scale cores cold host gpu opaque sparse accuracy".split(),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SUITES)}")
names = set(parser.parse_args().names or SUITES)
if unknown := names - set(SUITES):
    parser.error(f"unknown benchmark {', '.join(unknown)}: choose from {', '.join(SUITES)}")
print(
    f"Python {platform.python_version()}, jax {jax.__version__} on {jax.devices()[0].device_kind}, "
    f"SciPy {scipy.__version__}, {os.cpu_count()} cores"
)
if names.intersection(COMPARED):
    table("Against the peers", *COLUMNS)
for name in filter(names.__contains__, SUITES):
    suite = importlib.import_module(f"benchmarks.{name}")
    with warnings.catch_warnings(action="ignore"):  # the answers are checked instead
        suite.main()
