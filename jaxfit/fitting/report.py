"""A result as text."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfit.fitting.kernel import NORMS, ORIGIN, Origin
from jaxfit.status import Status

_STRONG_CORRELATION = 0.95
_QUANTILES = 0.5, 0.05, 0.95
_ORIGINS = {
    Origin.SEARCH: "The start was found by a search.",
    Origin.RESCUE: "The given start failed, and a search rescued the fit.",
}


def report(result: Any) -> str:
    lines = _batch_lines(result) if np.ndim(result.status) else _single_lines(result)
    loss = "" if result.loss == "l2" else f", with the {result.loss} loss"
    return "\n".join([f"Model: {result.model}{loss}", *lines])


def failure_counts(status: np.ndarray) -> Iterator[str]:
    """One line for each way in which fits of a batch failed."""
    for code in np.unique(status[status != Status.CONVERGED]):
        index = tuple(np.argwhere(status == code)[0].tolist())
        first = index[0] if len(index) == 1 else index
        kind = Status(code)
        yield f"{np.sum(status == code):,} {kind.name} (first at index {first}): {kind.advice}"


def _single_lines(result: Any) -> Iterator[str]:
    if not result.success:
        yield f"NOT CONVERGED after {result.steps} steps: {result.status.advice}."
        yield from _table(
            [("parameter", "last value"), *((n, f"{v:.6g}") for n, v in result.params.items())]
        )
        return
    yield (
        f"Converged in {result.steps} steps, on {result.points:,} points "
        f"with {result.dof:,} degrees of freedom."
    )
    if origin := _ORIGINS.get(result._summary[ORIGIN]):
        yield origin
    yield ""
    yield from _table(
        [("parameter", "value", "std. error", ""), *(_row(result, n) for n in result.names)]
    )
    yield ""
    yield from _statistics(result)
    if any(result.undetermined.values()):
        yield "The data do not fix an undetermined parameter: fix it, remove it, or centre x."
    if any(result.at_bound.values()):
        yield "The other errors are those with a parameter on a bound held there."
    free, correlation = (
        [n for n in result.names if n not in result.fixed],
        result._vectors.correlation,
    )
    pairs = [
        f"{free[i]} and {free[j]} ({correlation[i, j]:+.4f})"
        for i, j in itertools.combinations(range(len(free)), 2)
        if abs(correlation[i, j]) > _STRONG_CORRELATION
    ]
    if pairs:
        yield f"Strongly correlated: {', '.join(pairs[:5])}{', ...' * (len(pairs) > 5)}"


def _statistics(result: Any) -> Iterator[str]:
    rss, dof = result.rss, result.dof
    if result._noise_known:
        name = "deviance" if result.loss == "poisson" else "chi-square"
        yield f"{name} {rss:.6g}" + (f" (reduced {rss / dof:.4g})" if dof else "")
    elif result.loss == "l2" and dof:
        yield f"RSS {rss:.6g} (residual std. dev. {math.sqrt(rss / dof):.4g})"
    else:
        yield f"RSS {rss:.6g}"
    if math.isnan(result.log_likelihood):
        yield f"No log-likelihood, AIC or BIC: the {result.loss} loss is not taken as a likelihood."
    else:
        criteria = f"AIC {result.aic:.3f}   BIC {result.bic:.3f}"
        yield f"log-likelihood {result.log_likelihood:.3f}   {criteria}"
    if result.loss == "poisson":
        yield "Errors follow from Poisson statistics."
    elif result.loss in NORMS:
        yield f"No standard errors: the {result.loss} loss has no curvature to take them from."
    elif result._sigma_given:
        yield "Errors follow from the given sigma."
    elif not dof:
        yield "No points are left to estimate the noise: give sigma to get errors."
    elif result.loss == "l2":
        yield "Errors use the noise level estimated from the residuals."
    else:
        yield "Errors are Huber's robust estimates."


def _row(result: Any, name: str) -> tuple[str, ...]:
    value, error = result.params[name], result.stderr[name]
    if name in result.fixed:
        return name, f"{value:.12g}", "", "fixed"
    if result.at_bound[name]:
        return name, f"{value:.12g}", "", "at bound"
    # Enough digits to show the error's first two, as 5.2 GHz ± 1 Hz needs.
    digits = 6
    if value and 0 < error < math.inf:
        digits = min(
            15, max(6, math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2)
        )
    return name, f"{value:.{digits}g}", f"{error:.4g}", "undetermined" * result.undetermined[name]


def _batch_lines(result: Any) -> Iterator[str]:
    success = result.success
    yield f"{success.sum():,} of {success.size:,} fits converged; batch shape {success.shape}."
    if rescued := np.sum(result._summary[..., ORIGIN] == Origin.RESCUE):
        yield f"A search rescued {rescued:,} whose given start failed."
    yield from failure_counts(result.status)
    if not success.any():
        return
    rows: list[Sequence[str]] = [("parameter", "median", "5%", "95%", "median error", "")]
    for name in result.names:
        known = success & ~result.undetermined[name]
        quantiles = np.quantile(result.params[name][known if known.any() else success], _QUANTILES)
        errors = result.stderr[name][success & ~result.at_bound[name]]
        counts = (
            (result.at_bound[name].sum(), "at bound"),
            (result.undetermined[name].sum(), "undetermined"),
        )
        note = (
            "fixed"
            if name in result.fixed
            else ", ".join(
                ["shared"] * (name in result.shared) + [f"{n:,} {what}" for n, what in counts if n]
            )
        )
        rows.append(
            (
                name,
                *(f"{q:.6g}" for q in quantiles),
                f"{np.median(errors):.4g}" if errors.size else "",
                note,
            )
        )
    yield ""
    yield from _table(rows)
    if result.shared:
        yield ""
        yield from _statistics(result)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for name, *cells in rows:
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        yield "  ".join(["", name.ljust(widths[0]), *aligned]).rstrip()
