"""With default settings: how often a fit is right, and correct digits on NIST's problems."""

from collections import Counter

import lmfit
import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf
from benchmarks.harness import row, table
from tests import everyday, families
from tests.reference import FOLDER, NIST_MODELS, digits, nist


def with_scipy(case, start):
    """Like lmfit's below, it starts from ones if it is given nothing."""
    start = np.ones_like(case.starts["good"]) if start is None else start
    values, _ = curve_fit(case.function, case.x, case.y, start)
    return np.sum((case.function(case.x, *values) - case.y) ** 2)


def with_lmfit(case, start):
    start = np.ones_like(case.starts["good"]) if start is None else start
    found = lmfit.minimize(
        lambda p: case.function(case.x, *p.valuesdict().values()) - case.y,
        lmfit.create_params(**{f"p{i}": value for i, value in enumerate(start)}),
    )
    if not found.success:
        raise RuntimeError(found.message)
    return found.chisqr


def everyday_curves(count=30):
    cases = [everyday.case(name, 1000 + seed) for name in everyday.MODELS for seed in range(count)]
    title = f"{len(cases)} everyday curves: false successes, and false failures"
    table(title, "Start", "jaxfit", "SciPy", "lmfit")
    for start in everyday.STARTS:
        counts = [
            Counter(everyday.outcome(case, start, fit) for case in cases)
            for fit in (None, with_scipy, with_lmfit)
        ]
        row(
            start,
            *(f"{c['wrong'] / len(cases):.1%}, {c['failed'] / len(cases):.1%}" for c in counts),
        )


def random_curves(count=40):
    table("Curves of 200 points in random units, with no start", "Model", "Found")
    for family in families.FAMILIES:
        found = sum(families.is_found(family, 1000 + seed) for seed in range(count))
        row(family, f"{found} of {count}")


def main():
    everyday_curves()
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
