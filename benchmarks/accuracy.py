"""With default settings: how often a search is right, and correct digits on NIST's problems."""

import numpy as np

import jaxfit as jf
from benchmarks.harness import row, table
from tests import families
from tests.reference import FOLDER, NIST_MODELS, digits, nist


def random_curves(count=40):
    table("Curves of 200 points in random units, with no start", "Model", "Found")
    for family in families.FAMILIES:
        found = sum(families.is_found(family, 1000 + seed) for seed in range(count))
        row(family, f"{found} of {count}")


def main():
    random_curves()
    if not FOLDER.exists():
        print("\nNo NIST data: set JAXFIT_REFERENCE_DATA to the reference folder.")
        return
    estimates, errors, unaided = [], [], 0
    for name in NIST_MODELS:
        problem = nist(name)
        rss = jf.fit(problem.model, problem.x, problem.y).rss
        unaided += abs(rss - problem.rss) < 1e-8 * problem.rss + 1e-24
        for start in problem.starts:
            result = jf.fit(problem.model, problem.x, problem.y, start)
            estimates.append(digits(result.params, problem.params))
            if name != "Lanczos1":
                errors.append(digits(result.stderr, problem.stderr))
    table("Correct digits on NIST's nonlinear problems", "of", "starts", "least", "mean")
    for name, found in ("estimates", estimates), ("standard errors", errors):
        row(name, len(found), f"{np.min(found):.1f}", f"{np.mean(found):.1f}")
    print(f"\nWith no start, {unaided} of {len(NIST_MODELS)} reach the certified RSS.")
