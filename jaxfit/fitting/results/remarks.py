"""What a report says about the residuals, and about other answers that the search saw."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jaxfit.fitting.estimates import Origin
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sandwich import sandwich_stderr

_MOST_READ = 1 << 22  # points, to add sandwich errors to a batch's report
_BY_CHANCE = 0.005  # the share of sound fits that may fail a check
# For one fit, and for a number of them.
_ORIGINS = {
    Origin.SEARCH: ("The start was found by a search.", ""),
    Origin.RESCUE: (
        "The given start failed, and a search rescued the fit.",
        "A search rescued {:,} whose given start failed.",
    ),
    Origin.CORRECTED: ("", "The rows are dim, so the shared values were corrected for bias."),
    Origin.BETTER: (
        "The given start led to a poor minimum, and a search found this lower one.",
        "A search found a lower minimum for {:,} whose given start led to a poor one.",
    ),
}


def on_origins(result: Fitted) -> Iterator[str]:
    for origin, (one, many) in _ORIGINS.items():
        count = np.count_nonzero(result._estimates.origin == origin)
        if count and (line := many.format(count) if result._batch else one):
            yield line


def on_checks(result: Fitted) -> Iterator[str]:
    """A line for each check that failed, with its remedy."""
    found, counted = result._estimates, not result._noise.takes_weights
    larger = np.median(found.scatter[np.ravel(result.checks["scatter"])].tolist() or 0) > 0
    source = "counting" if counted else "sigma"
    faults = {
        "structure": "The residuals have structure that the model does not describe. Plot them, "
        "and add what is missing. Until then the estimates and errors may be wrong.",
        "uneven": "The noise is uneven, so the errors may be wrong. Give sigma or weights, or use "
        "sandwich errors or the bootstrap.",
        "scatter": f"The data scatter {'more' if larger else 'less'} than {source} implies, so the "
        f"errors are too {'small' if larger else 'large'}. "
        + (
            "Fit raw counts, with no gain or offset, or else use weights."
            if counted
            else "Correct sigma, or give weights=1/sigma**2 to estimate the level of the noise."
        ),
    }
    for name, fault in faults.items():
        count, fits = np.count_nonzero(result.checks[name]), np.count_nonzero(found.converged)
        if count and not result._batch:
            yield fault
        elif count > _BY_CHANCE * fits or (count and name == "structure" and _is_plain(result)):
            yield f'{count:,} fits failed the check "{name}". {fault}'
        else:
            continue
        if name == "uneven":
            yield from _on_sandwich(result)


def on_other_answers(result: Fitted) -> Iterator[str]:
    names, findings = result._parameters.names, result._findings
    if findings.lower is not None:
        where = ", ".join(f"{names[i]} = {findings.lower[i]:.4g}" for i in result._parameters.free)
        count = np.count_nonzero(result._estimates.beaten)
        which = f" for {count:,} fits, the first of them" if result._batch else ""
        yield (
            f"A lower minimum lies elsewhere{which}, at {where}. It leaves structure too, so the "
            "one at the given start was kept: search=True takes the lower."
        )
    pairs = [
        " with ".join(", ".join(names[i] for i in side) for side in (first, second))
        for first, second, _ in sorted(findings.exchangeable)
    ]
    if pairs:
        listed = "; ".join(pairs[:3]) + "; ..." * (len(pairs) > 3)
        yield f"These can be exchanged for the same curve, so the data do not label them: {listed}."


def _is_plain(result: Fitted) -> bool:
    """Whether some fit has more structure than chance gives any of so many."""
    found = result._estimates
    return bool(np.any(found.structure > np.sqrt(10 + 2 * np.log(len(found)))))


def _on_sandwich(result: Fitted) -> Iterator[str]:
    # A report must not fail, even if the data or the model are gone.
    with contextlib.suppress(ValueError):
        if not result._batch or (result._record.in_memory and np.sum(result.points) < _MOST_READ):
            errors = {n: np.ravel(e)[np.ravel(e) > 0] for n, e in sandwich_stderr(result).items()}
            listed = ", ".join(f"{n} ± {np.median(e):.4g}" for n, e in errors.items() if e.size)
            yield f"{'Median sandwich' if result._batch else 'Sandwich'} errors: {listed}"
