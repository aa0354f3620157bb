"""Reading a table. Every cell stays text until it is needed, and every row knows its line."""

import codecs
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NoReturn
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

_SEPARATORS = "\t;,| "  # a space stands for any run of whitespace
_HEADER_WITHIN = 200  # lines that are not blank
_GAPS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none"])
_SUMMARY = re.compile(r"(?i)((.* |sub-?)?totals?|sum|mean|median|average|avg|st\w*\W*dev\w*)\W*")
_MARKS = [(".", ""), (",", ""), (".", ","), (",", "."), (".", "'"), (".", " "), (",", " ")]
_LOOKALIKES = str.maketrans("−\u00a0\u202f’", "-  '")


@dataclasses.dataclass(frozen=True)
class Format:
    """The options that settle how a file is read."""

    skip: Collection[range] = ()
    sep: str | None = None
    decimal: str = "."
    thousands: str = ""
    missing: Collection[str] = ()
    encoding: str = "utf-8"
    sheet: str | None = None

    def number(self, cell: Any) -> float | None:
        """NaN for a gap, and None for anything else that is no number."""
        text = str(cell).strip()
        if text.casefold() in _GAPS or text in self.missing:
            return np.nan
        if isinstance(cell, str):  # a spreadsheet's own numbers have no marks
            text = text.translate(_LOOKALIKES)
            whole, point, rest = text.partition(self.decimal)
            if self.thousands and re.fullmatch(
                rf"[+-]?[1-9]\d?\d?({re.escape(self.thousands)}\d{{3}})+", whole
            ):
                whole = whole.replace(self.thousands, "")
            if "." in whole:
                return None
            text = whole + "." * len(point) + rest
        try:
            value = float(text)
        except ValueError:
            return None
        return np.nan if value in self._missing_numbers else value

    @functools.cached_property
    def _missing_numbers(self) -> set[float | None]:
        forms = Format(), dataclasses.replace(self, missing=())
        return {form.number(text) for text in self.missing for form in forms}


@dataclasses.dataclass
class Table:
    """`cells` has a row for each of `lines`. `notes` tell of whatever was not read."""

    names: list[str]
    header: int  # its line
    cells: np.ndarray
    lines: np.ndarray
    form: Format
    notes: list[str]

    def matches(self, name: str) -> list[int]:
        """The columns with exactly this name, or failing that, with it in another case."""
        exact = [i for i, label in enumerate(self.names) if label == name.strip()]
        return exact or [i for i, label in enumerate(self.names) if _folded(label) == _folded(name)]

    def find(self, name: str, option: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            raise ValueError(f"line {self.header} names {len(found)} columns {name!r}: rename one")
        if not found:
            raise ValueError(
                f"there is no column {name!r} for {option}. Line {self.header} gives the columns "
                f"{self.listed()}. If that is not the header, use --skip {self.header} or --sep"
                + "".join(f". {note[:-1]}" for note in self.notes)
            )
        return found[0]

    def listed(self, columns: Iterable[int] | None = None) -> str:
        names = self.names if columns is None else [self.names[i] for i in columns]
        return abridged([repr(name[:80]) for name in names if name], 30)

    def numbers(self, column: int) -> np.ndarray:
        """Finite values, or NaN for gaps."""
        cells, form, values = self.cells[:, column], self.form, None
        if form.decimal == "." and not form.missing:
            with contextlib.suppress(TypeError, ValueError):
                values = cells.astype(float)
        if values is None:
            if None in (parsed := list(map(form.number, cells))):
                row = parsed.index(None)
                self.refuse(row, column, f"is not a number. {self._remedy(row, cells[row])}")
            values = np.array(parsed)
        self.require(column, ~np.isinf(values), "is not finite")
        return values

    def groups(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group, or −1 for none, and the groups' names in order of appearance."""
        codes, cells = pd.factorize(self.cells[:, column])
        labels = [str(cell).strip() for cell in cells]
        known = [label if label and label not in self.form.missing else None for label in labels]
        merged, names = pd.factorize(np.array([*known, None], object))
        if (alike := pd.Index(map(_folded, names)).duplicated(keep=False)).any():
            self.notes.append(f"These are separate groups: {abridged([*map(repr, names[alike])])}.")
        return merged[codes], names

    def require(self, column: int, good: np.ndarray, fault: str) -> None:
        if not good.all():
            row = int(np.argmin(good))
            self.refuse(row, column, f"{fault}. Leave the line out with --skip {self.lines[row]}")

    def refuse(self, row: int, column: int, fault: str) -> NoReturn:
        cell, name = str(self.cells[row, column])[:60], self.names[column]
        raise ValueError(f"line {self.lines[row]}: {cell!r} in column {name!r} {fault}")

    def _remedy(self, row: int, cell: Any) -> str:
        readings: dict[float, str] = {}
        for decimal, thousands in _MARKS:
            if (value := Format(decimal=decimal, thousands=thousands).number(cell)) is not None:
                option = f' --decimal "{decimal}"' * (decimal != self.form.decimal)
                option += f' --thousands "{thousands}"' * bool(thousands)
                readings.setdefault(value, f"With{option} it is {value:.12g}")
        if readings:
            return ". ".join(readings.values())
        if re.match(r"\s*\d+([-/.]\w+[-/.]|:)\d", str(cell)):
            return "Give dates and times as numbers, such as seconds from the start"
        return (
            f"Correct it, or leave the line out with --skip {self.lines[row]}. If it stands for no "
            f"value, give --missing {str(cell).strip()[:60]!r} --nan-policy omit"
        )


def read(path: Path, form: Format, wanted: list[str]) -> Table:
    """The table in a file, or stdin for "-". Its header has `wanted[0]` and most of the rest."""
    wanted = list(map(_folded, wanted))
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path.suffix} files cannot be read: save it as .xlsx or .csv")
    reader = _read_excel if path.suffix.lower() in (".xlsx", ".xlsm") else _read_text
    cells, lines, sep, notes = reader(path, form, wanted)
    names, header = [str(cell).strip() for cell in cells[0]], int(lines[0])
    if all(form.number(name) is not None for name in names):
        names = [f"column{i}" * bool(name) for i, name in enumerate(names, 1)]
        notes.append(f"Line {header} is data, so the columns are column1, column2 and so on.")
    else:
        cells, lines = cells[1:], lines[1:]
    kept = np.ones(len(cells), bool)
    for row in np.flatnonzero((cells[:, :2] == "").any(1)):
        kept[row] = any(str(cell).strip() for cell in cells[row])
    table = Table(names, header, cells[kept], lines[kept], form, notes)
    if not kept.any():
        raise ValueError(f"there are no data below the header on line {header}")
    if sep:
        _check_widths(table, sep)
    _check_summaries(table)
    return table


def abridged(items: list[Any], most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" * (len(items) > most)
    return ", ".join(map(str, items[:most])) + more


def _read_text(path: Path, form: Format, wanted: list[str]) -> tuple[Any, Any, str, list[str]]:
    raw = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    remedy = "give its encoding, such as --encoding cp1252 or --encoding utf-16"
    marked = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and form.encoding == "utf-8"
    try:
        text = raw.decode("utf-16" if marked else form.encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = len((raw[: error.start] + b".").splitlines())
        raise ValueError(f"line {line} is not {form.encoding} text: {remedy}") from None
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from None
    if "\0" in text:  # the parser would end a cell there
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} has a zero byte. If the file is text, {remedy}")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for span in form.skip:
        lines[span.start - 1 : span.stop - 1] = [""] * len(lines[span.start - 1 : span.stop - 1])

    head = itertools.islice(((i, s) for i, s in enumerate(lines) if s.strip()), _HEADER_WITHIN)
    candidates = [
        (i, sep, line.startswith("#"), _split(line.removeprefix("#"), sep))
        for i, line in head
        for sep in form.sep or _SEPARATORS
    ]
    first, sep, names, notes = _header(candidates, wanted)
    lines = [lines[first].removeprefix("#"), *lines[first + 1 :]]
    if sep == " ":
        lines, width = list(map(str.strip, lines)), len(names) + 1
    else:
        width = min(len(names) + 16, max(line.count(sep) for line in lines) + 1)
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join([*lines, ""]).encode()),
            sep=r"\s+" if sep == " " else sep,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).to_numpy()
    except pd.errors.ParserError as error:
        place = re.search(r"(line|row) (\d+)", str(error))
        line = first + (int(place[2]) + (place[1] == "row") if place else 1)
        raise ValueError(
            f"line {line} has too many cells or an unclosed quote: use --skip {line} or --sep"
        ) from None
    spans = np.ones(len(cells), int)
    if len(cells) < len(lines):
        spans += ["".join(row).count("\n") for row in cells]
    numbers = first + 1 + spans.cumsum() - spans
    if long := numbers[spans > 1].tolist():
        notes.append(f"A quoted cell takes in the lines after line {abridged(long)}.")
    return cells, numbers, sep, notes


def _read_excel(path: Path, form: Format, wanted: list[str]) -> tuple[Any, Any, str, list[str]]:
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            sheets = book.sheet_names
            if (sheet := form.sheet or sheets[0]) not in sheets:
                raise ValueError(f"--sheet is {sheet!r}, but the sheets are {sheets}")
            frame = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
    except BadZipFile, KeyError, ParseError:
        raise ValueError(f"{path} is not an Excel workbook. If it is text, rename it") from None
    cells = np.where(frame.isna(), "#N/A", frame.to_numpy(object))  # the errors of formulas
    for span in form.skip:
        cells[span.start - 1 : span.stop - 1] = ""
    head = itertools.islice(((i, r) for i, r in enumerate(cells) if any(r != "")), _HEADER_WITHIN)
    first, _, _, notes = _header([(i, "", False, list(map(str, row))) for i, row in head], wanted)
    if len(sheets) > 1 and not form.sheet:
        notes.append(f"Only the sheet {sheet!r} of {sheets} was read: choose with --sheet.")
    return cells[first:], np.arange(first, len(cells)) + 1, "", notes


def _header(
    candidates: list[tuple[int, str, bool, list[str]]], wanted: list[str]
) -> tuple[int, str, list[str], list[str]]:
    """The best of some (row, separator, whether commented, cells), and a note of what is above."""

    def merit(candidate: tuple[int, str, bool, list[str]]) -> tuple[Any, ...]:
        row, sep, commented, cells = candidate
        named = set(map(_folded, cells)) - {""}
        if wanted[0] in named and len(cells) > 1:  # a title can have them too, among other words
            found = len(named.intersection(wanted))
            sure = found > 1 and sep != " "  # and then the first, not a second table below it
            return 1 + sure, found, sep != " ", -row if sure else -len(named)
        return 0, not commented, len(named) > 1 and sep != " ", -row, len(cells) > 1

    if not candidates:
        raise ValueError("the table is empty")
    row, sep, _, cells = max(candidates, key=merit)
    above = sorted({candidate[0] + 1 for candidate in candidates if candidate[0] < row})
    note = f"The table starts on line {row + 1}. Not read: line {abridged(above)}."
    return row, sep, cells, [note] * bool(above)


def _check_widths(table: Table, sep: str) -> None:
    """A cell too many, or where spaces separate them one too few, shifts the others."""
    width = max(i for i, name in enumerate(table.names, 1) if name)
    beyond, short = (table.cells[:, width:] != "").any(1), table.cells[:, width - 1] == ""
    if (bad := beyond | (short & (sep == " "))).any():
        row = bad.argmax()
        raise ValueError(
            f"line {table.lines[row]} has {'more' if beyond[row] else 'fewer'} cells than the "
            f"{width} of line {table.header}: leave either out with --skip, or give --sep"
            + ". Decimal commas need another separator, or quotes"
            * (sep == ",")
        )


def _check_summaries(table: Table) -> None:
    """A row of totals can be all numbers in the columns that are fitted."""
    for column, cells in enumerate(table.cells.T):
        if any(table.form.number(cell) is None for cell in cells[[0, -1]]):
            for label in filter(lambda c: _SUMMARY.fullmatch(str(c).strip()), pd.unique(cells)):
                if len(lines := table.lines[cells == label].tolist()) == 1:
                    table.require(column, cells != label, "marks a summary, not a measurement")
                table.notes.append(f"{label!r} is read as data, on line {abridged(lines)}.")


def _split(line: str, sep: str) -> list[str]:
    line = (" ".join(line.split()) if sep == " " else line)[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=sep, skipinitialspace=sep != " "))


def _folded(name: str) -> str:
    return " ".join(name.split()).casefold()
