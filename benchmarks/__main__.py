"""`python -m benchmarks [NAME ...]` prints Markdown tables. Run nothing else meanwhile."""

import argparse
import importlib
import os
import platform

import jax
import scipy

SUITES = """batch large small cold core losses minimise linear selection timeseries search shared
intervals command experiments scale gpu accuracy""".split()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SUITES)}")
names = parser.parse_args().names or SUITES
if unknown := set(names) - set(SUITES):
    parser.error(f"unknown benchmark {', '.join(unknown)}: choose from {', '.join(SUITES)}")
print(
    f"Python {platform.python_version()}, jax {jax.__version__} on {jax.devices()[0].device_kind}, "
    f"SciPy {scipy.__version__}, {os.cpu_count()} cores"
)
for name in names:
    importlib.import_module(f"benchmarks.{name}").main()
