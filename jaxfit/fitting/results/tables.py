"""Estimates for a paper: value ± error, rounded by the error, in Markdown or LaTeX."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.results.fitted import Fitted

_MOST_ROWS = 10_000
_LATEX = {c: rf"\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the \\ before it
    "*": "{*}",
}


class _Style(NamedTuple):
    text: Callable[[str], str]
    number: Callable[[str, str, int], str]  # from a value, any error, and a power of ten
    layout: Callable[[list[list[str]]], list[str]]


def table(result: Fitted, format: str = "markdown") -> str:
    """Each estimate ± its standard error, as a `"markdown"` or `"latex"` table.

    The error keeps two significant digits, and the value is rounded to the same place. A batch
    has a row for each fit. Names are escaped, so they print as they were written.

    Examples:
        >>> print(jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).table())
        | parameter | value         |
        | --------- | ------------- |
        | a         | 1.960 ± 0.057 |
        | b         | 1.06 ± 0.11   |
    """
    if (style := _STYLES.get(format)) is None:
        raise ValueError(f'format must be "markdown" or "latex", not {format!r}')
    if not result._batch and not result.success:
        raise ValueError("the fit did not converge, so it has no estimates to tabulate")
    if (count := math.prod(result._batch)) > _MOST_ROWS:
        raise ValueError(f"a table takes up to {_MOST_ROWS:,} fits: choose some, or use to_frame")

    def text(name: Any) -> str:
        return style.text(" ".join(str(name).split()))

    def cell(name: str, row: int) -> str:
        if not result._estimates.converged[row]:
            return "failed"
        value, error, held = (np.ravel(a[name])[row] for a in fields)
        if np.ravel(result.undetermined[name])[row]:
            return "undetermined"
        note = " (fixed)" * (name in result.fixed) + " (at bound)" * bool(held)
        return style.number(*_rounded(float(value), float(error))) + note

    fields, names = (result.params, result.stderr, result.at_bound), result.names
    if not result._batch:
        rows = [["parameter", "value"], *([text(name), cell(name, 0)] for name in names)]
    else:
        labels = result._traced.labels
        rows = [[*map(text, [labels.heading(result._batch), *names])]]
        for row in range(count):
            rows.append([text(labels.of_fit(row, result._batch)), *(cell(n, row) for n in names)])
    return "\n".join(style.layout(rows))


def _rounded(value: float, error: float) -> tuple[str, str, int]:
    """The digits of both, and a common power of ten if plain digits would be many or mislead."""
    if not 0 < error < math.inf:
        digits, _, power = f"{value:.{12 if error == 0 else 6}g}".partition("e")
        return digits, "", int(power or 0)
    # Beyond sixteen digits a float holds nothing, however small its error.
    place = max(
        Decimal(f"{error:.1e}").adjusted() - 1, Decimal(value).adjusted() - 15 if value else -400
    )
    both = [Decimal(a).quantize(Decimal(1).scaleb(place)) + 0 for a in (value, error)]
    size = max(map(abs, both)).adjusted()
    exponent = size if size < -3 or (place > 0 and size > 3) or size > 5 else 0
    shown = [f"{a.scaleb(-exponent):.{max(0, exponent - place)}f}" for a in both]
    return shown[0], shown[1], exponent


def _plain_number(value: str, error: str, power: int) -> str:
    pair = f"{value} ± {error}" if error else value
    return f"{f'({pair})' if error else pair}e{power}" if power else pair


def _latex_number(value: str, error: str, power: int) -> str:
    pair = rf"{value} \pm {error}" if error else value
    return rf"${f'({pair})' if error else pair} \times 10^{{{power}}}$" if power else f"${pair}$"


def _markdown(rows: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, cells)) for cells in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows]


def _tabular(rows: list[list[str]]) -> list[str]:
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]


def _markdown_text(text: str) -> str:
    """Every dialect takes a backslash before these, or else an entity."""
    text = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", text)
    return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", text)


_STYLES = {
    "markdown": _Style(_markdown_text, _plain_number, _markdown),
    "latex": _Style(lambda text: text.translate(str.maketrans(_LATEX)), _latex_number, _tabular),
}
