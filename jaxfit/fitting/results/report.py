"""A result's report, as text or as HTML."""

import contextlib
import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.model import Model
from jaxfit.fitting.model.forms import captioned, formulas_in
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.results import remarks
from jaxfit.fitting.results.derived import derived, formulas
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.status import Status

_STRONG_CORRELATION = 0.95
_QUANTILES = 0.5, 0.05, 0.95


class _Grid(NamedTuple):
    """A table of parameters."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def as_text(result: Fitted) -> str:
    lines: list[str] = []
    for part in _parts(result):
        lines += [part] if isinstance(part, str) else ["", *_aligned([part.header, *part.rows]), ""]
    return "\n".join(lines).rstrip()


def as_html(result: Fitted) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        cells = cells if cells[-1] else cells[:-1]  # most rows have no note
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    blocks = []
    for is_text, group in itertools.groupby(_parts(result), lambda part: isinstance(part, str)):
        parts: list[Any] = list(group)
        if is_text:
            blocks.append(f"<p>{'<br>'.join(map(html.escape, parts))}</p>")
        else:
            rows = [row("th", parts[0].header), *(row("td", cells) for cells in parts[0].rows)]
            blocks.append(f"<table>{''.join(rows)}</table>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def failure_counts(status: np.ndarray) -> Iterator[str]:
    """One line for each way in which fits of a batch failed."""
    for code in np.unique(status[status != Status.CONVERGED]):
        index = tuple(np.argwhere(status == code)[0].tolist())
        first = index[0] if len(index) == 1 else index
        kind = Status(code)
        yield f"{np.sum(status == code):,} {kind.name} (first at index {first}): {kind.advice}"


def _model(result: Fitted) -> Iterator[str]:
    """The model as a textbook would write it, and then any differential equations."""
    loss = "" if result.loss == LEAST_SQUARES.name else f", with the {result.loss} loss"
    if not isinstance(model := result._traced.model, Model):  # only its text was saved
        yield f"Model: {model}{loss}"
        return
    yield f"Model: {captioned(model._form)}{loss}"
    states = (state for formula in formulas_in(model._form) for state in formula.states)
    for name, rate, start in dict.fromkeys(states):
        yield f"  d({name})/dx = {rate}, with {name}(0) = {start}"


def _parts(result: Fitted) -> Iterator[str | _Grid]:
    yield from _model(result)
    if isinstance(layout := result._record.kept.layout, tuple) and layout != ("x",):
        yield f"Variables: {', '.join(map(str, layout))}"
    if reason := result._traced.untraced:
        yield f"Derivatives are numerical, because {reason}"
    if priors := result.priors:
        known = (n if np.ndim(v) else f"{n} = {v:.6g} ± {e:.4g}" for n, (v, e) in priors.items())
        yield f"Priors, each counted as a point: {', '.join(known)}"
    yield from _batch_parts(result) if result._batch else _single_parts(result)


def _single_parts(result: Fitted) -> Iterator[str | _Grid]:
    steps = f"{result.steps} step{'s' * (result.steps != 1)}"
    if not result.success:
        yield f"NOT CONVERGED after {steps}: {result.status.advice}."
        yield _Grid(
            ("parameter", "last value"), [(n, f"{v:.6g}") for n, v in result.params.items()]
        )
        return
    size = f"{result.points:,} points with {result.dof:,} degrees of freedom"
    yield f"Converged in {steps}, on {size}."
    yield from remarks.on_origins(result)
    rows = [_row(result, name) for name in result.names]
    rows += [(name, *_measured(*pair), "derived") for name, pair in _derived(result).items()]
    yield _Grid(("parameter", "value", "std. error", ""), rows)
    yield from _statistics(result)
    yield from remarks.on_checks(result)
    yield from remarks.on_other_answers(result)
    if any(result.undetermined.values()):
        yield "The data do not fix an undetermined parameter: fix it, remove it, or centre x."
    if any(result.at_bound.values()):
        yield "The other errors are those with a parameter on a bound held there."
    free = [result._parameters.names[i] for i in result._parameters.free]
    correlation = result._estimates.correlation[0]
    pairs = [
        f"{free[i]} and {free[j]} ({correlation[i, j]:+.4f})"
        for i, j in itertools.combinations(range(len(free)), 2)
        if abs(correlation[i, j]) > _STRONG_CORRELATION
    ]
    if pairs:
        yield f"Strongly correlated: {', '.join(pairs[:5])}{', ...' * (len(pairs) > 5)}"


def _statistics(result: Fitted) -> Iterator[str]:
    rss, dof, noise, detail = result.rss, result.dof, result._noise, ""
    if dof and noise.is_likelihood:
        detail = (
            f" (reduced {rss / dof:.4g})"
            if noise.known_scale
            else f" (residual std. dev. {math.sqrt(rss / dof):.4g})"
        )
    # A data set that is scaled by its own residuals has a reduced misfit of 1, however bad the fit.
    if noise.misfit_name and (noise.known_scale or len(result.datasets) < 2):
        yield f"{noise.misfit_name} {rss:.6g}{detail}"
    if math.isnan(result.log_likelihood):
        yield f"No log-likelihood, AIC or BIC: the {result.loss} loss is not taken as a likelihood."
    else:
        criteria = f"AIC {result.aic:.3f}   BIC {result.bic:.3f}"
        yield f"log-likelihood {result.log_likelihood:.3f}   {criteria}"
    yield noise.describe_errors(dof)
    with contextlib.suppress(ValueError):  # a report must not fail, even if the data are gone
        if found := result.noise_parameters.items():  # type: ignore[attr-defined]
            yield "Estimated of the noise: " + ", ".join(f"{n} = {v:.4g}" for n, v in found)


def _row(result: Fitted, name: str) -> tuple[str, ...]:
    value, error, tie = result.params[name], result.stderr[name], _tie(result, name)
    if name in result.fixed:
        return name, f"{value:.12g}", "", "fixed"
    if result.at_bound[name]:
        return name, f"{value:.12g}", "", ", ".join([*tie, "at bound"])
    note = ", ".join(tie + ["undetermined"] * result.undetermined[name])
    return name, *_measured(value, error), note


def _derived(result: Fitted) -> dict[str, tuple[Any, Any]]:
    return {name: derived(result, name) for name in formulas(result) if result._noise.smooth}


def _measured(value: float, error: float) -> tuple[str, str]:
    # There are enough digits to show the error's first two, as 5.2 GHz ± 1 Hz needs.
    digits = 6
    if 0 < abs(value) < math.inf and 0 < error < math.inf:
        needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
        digits = min(15, max(6, needed))
    return f"{value:.{digits}g}", f"{error:.4g}"


def _tie(result: Fitted, name: str) -> list[str]:
    return [f"= {' '.join(result.tied[name].split())}"] if name in result.tied else []


def _batch_parts(result: Fitted) -> Iterator[str | _Grid]:
    success = result.success
    yield f"{success.sum():,} of {success.size:,} fits converged; batch shape {success.shape}."
    yield from remarks.on_origins(result)
    yield from failure_counts(result.status)
    if success.any():
        header = "parameter", "median", "5%", "95%", "median error", ""
        rows = [_batch_row(result, name) for name in result.names]
        for name, (values, errors) in _derived(result).items():
            known = success & ~np.isinf(errors)
            cells = _spread(values[known if known.any() else success], errors[~np.isnan(errors)])
            rows.append((name, *cells, "derived"))
        yield _Grid(header, rows)
        yield from _statistics(result) if result.shared else ()
        yield from remarks.on_checks(result)
        yield from remarks.on_other_answers(result)


def _batch_row(result: Fitted, name: str) -> tuple[str, ...]:
    success, held, loose = result.success, result.at_bound[name], result.undetermined[name]
    known = success & ~loose
    values = result.params[name][known if known.any() else success]
    errors = result.stderr[name][success & ~held]
    notes = (
        _tie(result, name)
        + ["fixed"] * (name in result.fixed)
        + ["shared"] * (name in result.shared)
    )
    notes += [
        f"{a.sum():,} {what}"
        for a, what in ((held, "at bound"), (loose, "undetermined"))
        if a.any()
    ]
    return name, *_spread(values, errors), ", ".join(notes)


@np.errstate(invalid="ignore")
def _spread(values: np.ndarray, errors: np.ndarray) -> tuple[str, ...]:
    error = f"{np.median(errors):.4g}" if errors.size else ""
    return *(f"{q:.6g}" for q in np.quantile(values, _QUANTILES)), error


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for name, *cells in rows:
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        yield "  ".join(["", name.ljust(widths[0]), *aligned]).rstrip()
