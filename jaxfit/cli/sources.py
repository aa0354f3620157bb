"""From a text file or a workbook to a header and columns of text, with the line of each row."""

import csv
import dataclasses
import functools
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import chardet
import numpy as np
import polars as pl

from jaxfit.cli.text import abridged, folded, pattern

MOST_BYTES = 500 * 10**6  # of text, or of a workbook once it is unpacked
MOST_CELLS = 50 * 10**6
_HEADER_WITHIN = 10_000  # lines
_SHEET_ROWS = 1 << 20
_SEPARATORS = "\t;,| "  # a space stands for any run of whitespace
# In a table of numbers, one µ or ° is too little to choose among all the world's code pages.
_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"
_STARTS_AS_NUMBER = re.compile(r"\W{0,3}\d")


@dataclasses.dataclass(frozen=True)
class Format:
    """The options that settle how a file is read. What is None is read from the file."""

    skip: Collection[range] = ()
    keep: Collection[range] = ()
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Collection[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    date_format: str | None = None
    time_unit: str | None = None
    time_origin: str | None = None


class Grid(NamedTuple):
    """A header and the rows below it. There is a column for each cell of the header."""

    names: list[str]
    header: int  # its line
    columns: list[pl.Series]
    lines: np.ndarray
    widths: np.ndarray  # of each row, up to its last cell that is not empty
    sep: str  # empty for a workbook
    notes: list[str]


def read_grid(path: Path, form: Format, wanted: list[str]) -> Grid:
    """The table in a file, or stdin for "-". Its header has `wanted[0]` and most of the rest."""
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path.suffix} files cannot be read: save it as .xlsx or .csv")
    reader = _read_workbook if path.suffix.lower() in (".xlsx", ".xlsm") else _read_text
    return reader(path, form, wanted)


def among(lines: np.ndarray, spans: Collection[range]) -> np.ndarray:
    """Which of `lines` an option such as `--skip` names."""
    each = [(span.start <= lines) & (lines < span.stop) for span in spans]
    return np.logical_or.reduce([np.zeros(len(lines), bool), *each])


def _read_text(path: Path, form: Format, wanted: list[str]) -> Grid:
    text, notes = _decoded(path, form.encoding)
    _require_size(text.count("\n"), MOST_CELLS, "lines")
    lines = pl.read_lines(text.encode() or b"\n").to_series()
    numbers = np.arange(len(lines)) + 1
    lines = lines.scatter(np.flatnonzero(among(numbers, form.skip)), "")
    head = {i: line for i, line in enumerate(lines[:_HEADER_WITHIN], 1) if line.strip()}

    def split(line: int, sep: str) -> list[str]:
        return _split(head[line].removeprefix("#"), sep)

    header, sep, names = _header(head, split, form.sep or _SEPARATORS, wanted, notes)
    lines = lines.scatter(header - 1, head[header].removeprefix("#"))[header - 1 :]
    if sep == " ":
        lines = lines.str.strip_chars().str.replace_all(r"\s+", " ")
    numbers = numbers[header - 1 :]
    # A sample may be called #1, and a formula's error is #N/A, but then the row is whole.
    marked = lines.gather(rows := lines.str.starts_with("#").arg_true().to_numpy())
    short = marked.str.count_matches(sep, literal=True) < _width(names) - 1
    rows = rows[(marked.str.contains(r"^#[ #]") | short | _disabled(marked, lines, sep)).to_numpy()]
    if (rows := rows[~among(numbers[rows], [*form.keep, range(header + 1)])]).size:
        notes.append(f"Left out as a comment: line {abridged(numbers[rows])}.")
        lines = lines.scatter(rows, "")
    _require_size(len(lines) * len(names), MOST_CELLS, "cells")
    if '"' in text and lines.str.contains('"', literal=True).any():
        return _grid(_quoted_rows(lines, header, sep, len(names)), sep, notes)
    line, filled = pl.col("line"), pl.col("line").str.strip_chars_end(f"{sep} \t\u00a0")
    cells = line.str.split_exact(sep, len(names) - 1).alias("cells")
    width = filled.str.count_matches(sep, literal=True) + (filled != "")
    body, each = lines[1:].to_frame().lazy().select(cells, width), pl.exclude("line").fill_null("")
    if not text.isascii() or any(space in text for space in {*" \t\v\f"} - {sep}):
        each = each.str.strip_chars()
    *columns, widths = body.unnest("cells").select(each, "line").collect(engine="streaming")
    return Grid(names, header, columns, numbers[1:], widths.to_numpy(), sep, notes)


def _disabled(marked: pl.Series, lines: pl.Series, sep: str) -> pl.Series:
    """Which `marked` lines start as other rows do but for the #, and so were commented out."""

    def stems(rows: pl.Series) -> pl.Series:
        return rows.str.split_exact(sep, 0).struct[0].str.replace_all(r"[\d.,+-]+", "0")

    others = lines[1:] if len(marked) else lines.clear()
    return stems(marked.str.slice(1)).is_in(stems(others).unique().to_list())


def _decoded(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """The text, with one kind of line end."""
    piped = str(path) == "-"
    _require_size(0 if piped else path.stat().st_size, MOST_BYTES, "bytes")
    with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
        raw = file.read(MOST_BYTES + 1)
    _require_size(len(raw), MOST_BYTES, "bytes")
    remedy = "give its encoding, such as --encoding shift_jis"
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive: save it as .xlsx or .csv")
    # One µ may come last in a file, but if there is none, the start shows all that the rest would.
    reach = 4096 if raw.isascii() else len(raw)
    options: Any = {"include_encodings": _ENCODINGS, "max_bytes": reach}
    name = encoding or chardet.detect(raw, **options)["encoding"] or "utf-8"
    try:
        text = raw.decode(name).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = len((raw[: error.start] + b".").splitlines())
        raise ValueError(f"line {line} is not {name} text: {remedy}") from None
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    guessed = not encoding and name.endswith("1252")
    return text, [f"The text was read as {name}. If names look wrong, {remedy}."] * guessed


def _quoted_rows(
    lines: pl.Series, first: int, sep: str, width: int
) -> Iterable[tuple[int, list[str]]]:
    """Each row with its line. A quoted cell may hold separators and line ends."""
    reader, line = csv.reader((f"{s}\n" for s in [*lines, ""]), **_dialect(sep)), first
    try:
        for cells in reader:
            after = first + reader.line_num
            if after > line + 1:  # a stray quote must not take in the rows below it
                taken = "".join(cell for cell in cells if "\n" in cell)
                if reader.line_num > len(lines) or taken.count(sep) >= max(width - 1, 2):
                    raise csv.Error
            yield line, cells
            line = after
    except csv.Error:
        raise ValueError(f"line {line} has an unclosed quote: close it, or --skip {line}") from None


def _read_workbook(path: Path, form: Format, wanted: list[str]) -> Grid:
    import openpyxl  # slow to import

    try:
        with ZipFile(path) as archive:
            _require_size(sum(part.file_size for part in archive.infolist()), MOST_BYTES, "bytes")
        with open(path, "rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if form.sheet and form.sheet not in sheets:
                raise ValueError(f"--sheet is {form.sheet!r}, but the sheets are {[*sheets]}")
            # Without --sheet: the first that has the fitted column, or else the first of all.
            first = None
            for title in [form.sheet] if form.sheet else sheets:
                rows = _sheet_rows(sheets[title], form.skip)
                first = first or (title, rows)
                head = itertools.islice(rows.values(), _HEADER_WITHIN)
                if any(pattern(wanted[0]).fullmatch(folded(c)) for row in head for c in row):
                    break
            else:
                title, rows = first or ("", {})
    except BadZipFile, KeyError, ParseError, EOFError, zlib.error:
        raise ValueError(f"{path} is not an Excel workbook. If it is text, rename it") from None
    notes = [f"Only the sheet {title!r} of {[*sheets]} was read: choose with --sheet."]
    notes *= len(sheets) > 1 and not form.sheet
    texts = {line: " ".join(rows[line]) for line in itertools.islice(rows, _HEADER_WITHIN)}
    header, *_ = _header(texts, lambda line, _: rows[line], [""], wanted, notes)
    return _grid([(line, cells) for line, cells in rows.items() if line >= header], "", notes)


def _sheet_rows(sheet: Any, skip: Collection[range]) -> dict[int, list[str]]:
    """The rows that hold something, by line. Memory follows them, and not the sheet's extent."""
    sheet.reset_dimensions()
    rows, count = {}, 0
    for line, row in zip(range(1, _SHEET_ROWS + 1), sheet.values, strict=False):
        if row:
            _require_size(count := count + len(row), MOST_CELLS, "cells")
        if row.count(None) < len(row) and not any(line in span for span in skip):
            rows[line] = {i: _cell_text(cell) for i, cell in enumerate(row) if cell is not None}
    # One empty column stands for each run of them.
    columns = sorted({i + step for row in rows.values() for i in row for step in (0, 1)})
    _require_size(len(rows) * len(columns), MOST_CELLS, "cells")
    return {line: [row.get(i, "") for i in columns] for line, row in rows.items()}


def _cell_text(cell: Any) -> str:
    """A workbook's value, as text that can be read in only one way."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    # With a fourth decimal, 2.826 cannot be taken for thousands.
    return f"{cell}0" if isinstance(cell, float) and str(cell)[-4:-3] == "." else str(cell)


def _grid(rows: Iterable[tuple[int, list[str]]], sep: str, notes: list[str]) -> Grid:
    (header, names), *body = rows
    _require_size(len(body) * len(names), MOST_CELLS, "cells")
    widths = np.array([_width(cells) for _, cells in body], int)
    columns = [
        pl.Series(
            [cells[i].strip() if i < len(cells) else "" for _, cells in body], dtype=pl.String
        )
        for i in range(len(names))
    ]
    return Grid(
        names, header, columns, np.array([line for line, _ in body], int), widths, sep, notes
    )


def _width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _header(
    texts: dict[int, str],
    split: Callable[[int, str], list[str]],
    separators: Sequence[str],
    wanted: list[str],
    notes: list[str],
) -> tuple[int, str, list[str]]:
    """The line, separator and cells that best name the `wanted` columns, with numbers below."""
    if not (lines := list(texts)):
        raise ValueError("the table is empty")
    patterns, split = [*dict.fromkeys(map(pattern, wanted))], functools.cache(split)

    def named(i: int, sep: str) -> list[int]:
        """The columns of the wanted names, if the first is among them."""
        cells, columns = [*map(folded, split(lines[i], sep))], list[int]()
        for name in patterns[::-1]:  # the first may be a pattern, for the columns that are left
            free = [j for j, c in enumerate(cells) if c and j not in columns and name.fullmatch(c)]
            columns += free[:1]
        return columns if free and len(cells) > 1 else []

    def numbers(i: int, sep: str) -> list[int]:
        """The columns of this line that hold a number."""
        cells = split(lines[i], sep) if i < len(lines) else []
        return [j for j, cell in enumerate(cells) if _STARTS_AS_NUMBER.match(cell)]

    def is_data(i: int, sep: str, columns: list[int]) -> bool:
        return len(set(columns) & set(numbers(i, sep))) >= min(2, len(columns))

    def merit(i: int, sep: str) -> tuple[Any, ...]:
        # A preamble may have the same names. Only the header has data below, after any units.
        columns, above_data = named(i, sep), False
        for below in range(i + 1, min(i + 5, len(lines))):
            if is_data(below, sep, columns):
                above_data = below + 1 == len(lines) or is_data(below + 1, sep, columns)
                break
            if named(below, sep):
                break
        cells = split(lines[i], sep)
        if len(columns) > 1 and sep != " ":  # then the first, and not a second table below it
            return 2, len(columns), above_data, -i
        return 1, len(columns), above_data, sep != " ", -len(numbers(i, sep)), -len(cells), -i

    word = re.compile(rf"(?<!\w){patterns[0].pattern}(?!\w)")
    likely = [i for i, line in enumerate(lines) if word.search(folded(texts[line]))][:1000]
    if found := [(i, sep) for i in likely for sep in separators if named(i, sep)]:
        i, sep = max(found, key=lambda candidate: merit(*candidate))
    else:  # the first of three rows of numbers, or the header above them
        runs = (
            (i, sep)
            for i in range(len(lines))
            for sep in separators
            if all(numbers(j, sep)[1:] for j in range(i, min(i + 3, len(lines))))
        )
        i, sep = next(runs, (0, max(separators, key=lambda sep: len(split(lines[0], sep)))))
        i -= i > 0 and len(split(lines[i - 1], sep)) == len(split(lines[i], sep))
    if i:
        notes.append(f"The table starts on line {lines[i]}. Not read: line {abridged(lines[:i])}.")
    return lines[i], sep, split(lines[i], sep)


def _split(line: str, sep: str) -> list[str]:
    line = (" ".join(line.split()) if sep == " " else line)[: csv.field_size_limit()]
    return next(csv.reader([line], **_dialect(sep)))


def _dialect(sep: str) -> dict[str, Any]:
    return {"delimiter": sep, "skipinitialspace": sep != " "}


def _require_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(
            f"the table has more than the {most:,} {what} that the command reads: split it, or "
            "fit its arrays with jaxfit.fit_batch"
        )
