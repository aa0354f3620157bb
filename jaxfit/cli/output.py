"""Reports and files."""

import contextlib
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli.table import abridged
from jaxfit.fitting.results import export
from jaxfit.status import Status

TABLES, FIGURES = (".csv", ".tsv", ".xlsx", ".json"), (".png", ".pdf", ".svg")
_MOST_LABELS = 30
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]")
_FORMULA = re.compile(r"(?![+-]\d*\.?\d+$)\s*[=+@-]")


def check(option: str, path: Path | None, suffixes: tuple[str, ...], source: Path) -> None:
    """Refuse a file that could not be written, before the work is done."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{option} must end in one of {', '.join(suffixes)}, not {path.name!r}")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"{option} must be a file in a folder that exists, not {str(path)!r}")
    if path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"{option} would overwrite the data")


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A draft that replaces `path` only once it has been written."""
    with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".jaxfit") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        draft.replace(path.resolve())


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


def as_frame(found: dict[str, Any]) -> pd.DataFrame:
    """For each model, a row for each group, or else for each parameter."""
    each, grouped = found.get("comparison", [found]), "groups" in found
    parts = list(map(export.frame, each))
    frame = pd.concat(parts).reset_index(drop=grouped)
    keys = ["model", *["status", "aic"] * (not grouped), "difference", "weight"]
    for key in keys if each[1:] else ():
        cells = [np.broadcast_to(f[key], len(part)) for f, part in zip(each, parts, strict=True)]
        frame.insert(frame.shape[1], key, np.concatenate(cells), allow_duplicates=True)
    if grouped:
        frame.insert(0, found["by"], np.tile(found["groups"], len(each)), allow_duplicates=True)
    return frame


def save_table(path: Path, found: dict[str, Any]) -> None:
    with whole(path) as draft:
        if draft.suffix == ".json":
            draft.write_text(as_json(found) + "\n")
        elif draft.suffix == ".xlsx":
            with pd.ExcelWriter(draft, engine="openpyxl") as writer:
                _with_text(as_frame(found), printable).to_excel(writer, index=False)
                for row in writer.book.active.iter_rows():
                    for cell in row:
                        if cell.data_type in "fe":  # text that looks like a formula or an error
                            cell.data_type = "s"
        else:
            frame = _with_text(as_frame(found), _never_a_formula)
            frame.to_csv(draft, sep="\t" if draft.suffix == ".tsv" else ",", index=False)


def save_figure(path: Path, found: dict[str, Any], result: Any) -> None:
    """The fit and its residuals, or each parameter against the groups."""
    from matplotlib.figure import Figure

    from jaxfit.plots.axes import PLAIN, finish

    figure = Figure(layout="constrained")
    if "groups" in found:
        figure.set_figheight(2 * len(found["params"]) + 1)
        panels = figure.subplots(len(found["params"]), sharex=True, squeeze=False)[:, 0]
        places, few = np.arange(len(found["groups"])), len(found["groups"]) <= _MOST_LABELS
        for ax, (name, values) in zip(panels, found["params"].items(), strict=True):
            errors = np.nan_to_num(found["stderr"][name], posinf=0) if few else None
            ax.errorbar(places, values, errors, fmt="o" if few else ".", rasterized=not few)
            finish(ax, printable(found["by"]) * (ax is panels[-1]), name)
        if few:
            labels = [printable(label)[:30] for label in found["groups"]]
            ax.set_xticks(places, labels, rotation=45, ha="right", **PLAIN)
    else:
        columns = list(found["variables"].values())
        label = printable(columns[0]) if len(columns) == 1 else None
        panels = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        result.plot(*panels, xlabel=label, ylabel=printable(found["y"]))
    with whole(path) as draft:
        figure.savefig(draft, dpi=150)


def report(found: dict[str, Any], result: Any, shorten: bool) -> Iterator[str]:
    """Which names were taken for columns and which for parameters, and then the estimates."""
    variables = [f"{name} = column {column!r}" for name, column in found["variables"].items()]
    yield f"\nVariables: {', '.join(variables) or 'none'}\nParameters: {', '.join(found['params'])}"
    if "groups" in found:
        frame = _with_text(as_frame(found), printable)
        frame = frame.drop(columns=["success", "steps", "log_likelihood", "aic", "bic"])
        yield f"Model: {found['model']}"
        yield f"{found['success'].sum():,} of {found['success'].size:,} fits converged.\n"
        most = _MOST_LABELS if shorten else None
        yield frame.to_string(index=False, float_format="{:.7g}".format, max_rows=most)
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


def failures(found: dict[str, Any]) -> Iterator[str]:
    for one in found.get("comparison", [found]):
        for name in sorted(set(np.ravel(one["status"])) - {"CONVERGED"}):
            failed = repr(one["model"])
            if "groups" in one:
                failed = abridged(list(map(repr, one["groups"][one["status"] == name])))
            yield f"the fit of {failed} failed ({name}): {Status[name].advice}"


def printable(text: str) -> str:
    """With escapes for control characters, which drive a terminal and corrupt a workbook."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def _never_a_formula(text: str) -> str:
    return "'" * bool(_FORMULA.match(text)) + printable(text)


def _with_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    return frame.map(lambda v: change(v) if isinstance(v, str) else v).rename(columns=change)
