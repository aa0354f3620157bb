"""Reports and files."""

import csv
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxfit.cli.text import abridged, printable
from jaxfit.fitting.model import Model
from jaxfit.fitting.model.forms import captioned
from jaxfit.fitting.results import export
from jaxfit.fitting.results.drafts import whole
from jaxfit.status import Status

TABLES, FIGURES = (".csv", ".tsv", ".xlsx", ".json"), (".png", ".pdf", ".svg")
_MOST_LABELS = 30
_FORMULA = re.compile(r"(?![+-]\d*\.?\d+$)\s*[=+@-]")


def check(option: str, path: Path | None, suffixes: tuple[str, ...], source: Path) -> None:
    """Refuse a file that could not be written, before the work is done."""
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{option} must end in one of {', '.join(suffixes)}, not {path.name!r}")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"{option} must be a file in a folder that exists, not {str(path)!r}")
    if path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"{option} would overwrite the data")


def as_json(found: dict[str, Any]) -> str:
    """Strict JSON, which has null for NaN and the infinities."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(strict, value))
        if isinstance(value, np.ndarray | np.generic):
            return strict(value.tolist())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(found), allow_nan=False)


def as_columns(found: dict[str, Any]) -> list[tuple[str, np.ndarray]]:
    """For each model, a row for each group, or else for each parameter. Headings may repeat."""
    each, grouped = found.get("comparison", [found]), "groups" in found
    keys = ["model", *["status", "aic"] * (not grouped), "difference", "weight"] * bool(each[1:])
    parts = []
    for one in each:
        derived = one.get("derived", {})
        one = one | {
            "params": one["params"] | {name: d["value"] for name, d in derived.items()},
            "stderr": one["stderr"] | {name: d["stderr"] for name, d in derived.items()},
        }
        rows = np.array(one["groups"] if grouped else list(one["params"]), object)
        # Each heading is paired with its part of the table, since a parameter may be called weight.
        part = {(one.get("by", "parameter"), "first"): rows}
        part |= {(name, "fit"): cells for name, cells in export.columns(one).items()}
        parts.append(part | {(k, "last"): np.broadcast_to(one[k], len(rows)) for k in keys})
    headings = dict.fromkeys(key for part in parts for key in part)
    first = next(iter(headings))
    return [
        (key[0], np.concatenate([p.get(key, np.full(len(p[first]), np.nan)) for p in parts]))
        for key in sorted(headings, key=lambda key: key[1] == "last")
    ]


def save_table(path: Path, found: dict[str, Any]) -> None:
    with whole(path) as draft:
        if draft.suffix == ".json":
            draft.write_text(as_json(found) + "\n")
        elif draft.suffix == ".xlsx":
            import openpyxl  # slow to import

            book = openpyxl.Workbook()
            for row in _rows(as_columns(found), printable):
                book.active.append([str(c) if c in (math.inf, -math.inf) else c for c in row])
            for row in book.active.iter_rows():
                for cell in row:
                    if cell.data_type in "fe":  # text that looks like a formula or an error
                        cell.data_type = "s"
            book.save(draft)
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                sep = "\t" if draft.suffix == ".tsv" else ","
                writer = csv.writer(file, delimiter=sep, lineterminator="\n")
                writer.writerows(_rows(as_columns(found), _never_a_formula))


def save_figure(path: Path, result: Any) -> None:
    """The fit and its residuals, or the groups' curves above each parameter against the groups."""
    from matplotlib.figure import Figure

    from jaxfit import plots

    figure = Figure(layout="constrained")
    if np.ndim(result.success):
        grid = figure.add_gridspec(2, 1)
        above, below = (figure.add_subfigure(grid[i]) for i in (0, 1))
        parts = plots.page(result, above), plots.maps(result, below)
        rows, columns = np.transpose([axes[0].get_gridspec().get_geometry() for axes in parts])
        grid.set_height_ratios(rows)
        figure.set_size_inches(3.8 * columns.max(), 3 * rows.sum())
    else:
        result.plot(*figure.subplots(2, sharex=True, height_ratios=(3, 1)))
    with whole(path) as draft:
        figure.savefig(draft, dpi=150)


def report(found: dict[str, Any], model: Model, result: Any, shorten: bool) -> Iterator[str]:
    """Which names were taken for columns and which for parameters, and then the estimates."""
    variables = [f"{name} = column {column!r}" for name, column in found["variables"].items()]
    yield f"\nVariables: {', '.join(variables) or 'none'}\nParameters: {', '.join(found['params'])}"
    if "groups" in found:
        yield f"Model: {captioned(model._form)}"
        if found["shared"]:
            yield f"Shared by all groups: {', '.join(found['shared'])}"
        yield f"{found['success'].sum():,} of {found['success'].size:,} fits converged.\n"
        yield from _as_text(as_columns(found), shorten)
        for check, failed in found["checks"].items():
            if names := list(map(repr, found["groups"][failed])):
                yield f'\nThe residuals fail the check "{check}" in {abridged(names)}'
        return
    yield repr(result)
    if "intervals" in found:
        yield f"{100 * found['level']:g}% {found['method']} intervals:"
        for name, (low, high) in found["intervals"].items():
            show = "{:.6g}" if high - low > 1e-4 * abs(low) else "{:.12g}"
            yield f"  {name}: {show.format(low)} to {show.format(high)}"
    for name, derived in found.get("derived", {}).items():
        yield f"{name} = {derived['value']:.6g} ± {derived['stderr']:.4g}"


def failures(found: dict[str, Any]) -> Iterator[str]:
    for one in found.get("comparison", [found]):
        for name in sorted(set(np.ravel(one["status"])) - {"CONVERGED"}):
            failed = repr(one["model"])
            if "groups" in one:
                failed = abridged(list(map(repr, one["groups"][one["status"] == name])))
            yield f"the fit of {failed} failed ({name}): {Status[name].advice}"


def _never_a_formula(text: str) -> str:
    return "'" * bool(_FORMULA.match(text)) + printable(text)


def _rows(columns: list[tuple[str, np.ndarray]], change: Callable[[str], str]) -> Iterator[Any]:
    """The header and the rows, with `change` for each text and None for NaN."""

    change = functools.cache(change)  # most texts, such as a status, repeat

    def cells(values: np.ndarray) -> list[Any]:
        if values.dtype.kind in "OU":
            return [change(v) if isinstance(v, str) else v for v in values.tolist()]
        return np.where(values != values, None, values).tolist()  # type: ignore[call-overload]

    yield [change(name) for name, _ in columns]
    yield from zip(*(cells(values) for _, values in columns), strict=True)


def _as_text(columns: list[tuple[str, np.ndarray]], shorten: bool) -> Iterator[str]:
    count, half = len(columns[0][1]), _MOST_LABELS // 2
    cut = shorten and count > _MOST_LABELS
    shown = np.r_[:half, count - half : count] if cut else slice(None)
    hidden = "success", "steps", "log_likelihood", "aic", "bic", "origin"
    kept = [(n, v[shown]) for i, (n, v) in enumerate(columns) if not i or n not in hidden]
    rows = [
        [
            f"{cell:.7g}" if isinstance(cell, float) else "NaN" if cell is None else str(cell)
            for cell in row
        ]
        for row in _rows(kept, printable)
    ]
    if cut:
        rows.insert(half + 1, ["..."] * len(kept))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return (" ".join(map(str.rjust, row, widths, strict=True)) for row in rows)
