"""A table whose cells stay text until they are needed, and whose rows know their lines."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NoReturn

import numpy as np
import polars as pl

from jaxfit.cli import numbers, times
from jaxfit.cli.numbers import Fault, Reading
from jaxfit.cli.sources import Format, among, read_grid
from jaxfit.cli.summaries import Numbers, summaries
from jaxfit.cli.text import abridged, folded, pattern

_GLANCE = 1000  # rows, which show what a column holds


class Table:
    """The table in a file, or stdin for "-". Its header has `wanted[0]` and most of the rest.

    Attributes:
        columns: Text, with a cell for each of `lines`.
        units: By column, from a row of units or from the cells.
        notes: Tell of whatever was left out, or was read in a way that the user should know.
    """

    def __init__(self, path: Path, form: Format, wanted: list[str]) -> None:
        grid = read_grid(path, form, wanted)
        self.form, self.sep, self.header, self.notes = form, grid.sep, grid.header, grid.notes
        self.names = [name.strip() for name in grid.names]
        self.columns, self.lines, self.widths = grid.columns, grid.lines, grid.widths
        self.units: dict[int, str] = {}
        self._timed: set[int] = set()  # the columns that were read as dates and times
        if numbers.is_number(pl.Series([name for name in self.names if name] or [""])).all():
            first = [pl.Series([name]) for name in self.names]
            self.columns = [pl.concat(pair) for pair in zip(first, self.columns, strict=True)]
            self.lines, self.widths = np.r_[self.header, self.lines], np.r_[len(first), self.widths]
            self.names = [f"column{i}" * bool(name) for i, name in enumerate(self.names, 1)]
            self.notes.append(
                f"Line {self.header} is data, so the columns are column1, column2, ..."
            )
        self._leave_out(self.widths == 0)

    def matches(self, name: str) -> list[int]:
        """The columns with exactly this name, or failing that, with it in another case."""
        exact = [i for i, label in enumerate(self.names) if label == name.strip()]
        return exact or [i for i, label in enumerate(self.names) if folded(label) == folded(name)]

    def matches_pattern(self, name: str) -> list[int]:
        matcher = pattern(name)
        return [
            i for i, label in enumerate(self.names) if label and matcher.fullmatch(folded(label))
        ]

    def find(self, name: str, option: str) -> int:
        # A column with no heading, such as the index that pandas writes, goes by its place.
        self.names = [n or name * (name == f"column{i}") for i, n in enumerate(self.names, 1)]
        found = self.matches(name) or self._absent(name, option)
        if len(found) > 1:
            raise ValueError(f"line {self.header} names {len(found)} columns {name!r}: rename one")
        return found[0]

    def headings(self, name: str, option: str, taken: Collection[int]) -> dict[str, list[int]]:
        """The columns under each heading that a name or a pattern matches, except any `taken`.

        Replicates repeat their heading, or follow it in columns that have none.
        """
        if not (found := self.matches(name)):
            offered = [i for i in self.matches_pattern(name) if i not in taken]
            found = [*filter(self._has_numbers, offered)]
            if passed := self.listed(i for i in offered if i not in found):
                self.notes.append(f"Too few numbers for {option} {name!r}: column {passed}.")
        headings: dict[str, list[int]] = {}
        for i in found or self._absent(name, option):
            replicates = headings.setdefault(self.names[i], [])
            replicates.append(i)
            while self.names[i + 1 : i + 2] == [""] and self._has_numbers(i := i + 1):
                replicates.append(i)
        return headings

    def listed(self, columns: Iterable[int] | None = None) -> str:
        names = self.names if columns is None else [self.names[i] for i in columns]
        return abridged([repr(name[:80]) for name in names if name], 30)

    def label(self, column: int) -> str:
        """For an axis: the name, with any unit."""
        return self.names[column] + (f" ({unit})" if (unit := self.units.get(column)) else "")

    def values(
        self, measured: Collection[int], variables: Collection[int]
    ) -> dict[int, np.ndarray]:
        """Finite numbers, or NaN for gaps, by column. Variables may be dates and times.

        The rows that are no measurements leave the table here: units, remarks and summaries.
        """
        used = list(dict.fromkeys([*variables, *measured]))
        if not len(self.lines):
            raise ValueError(f"there are no data below the header on line {self.header}")
        self._leave_out_prose(used)
        self._check_widths(used)
        readings = {i: self._read(i, i in variables) for i in used}
        if (self.form.time_unit or self.form.time_origin) and not self._timed:
            raise ValueError(
                f"--time-unit and --time-origin are for dates and times, but line {self.lines[0]} "
                f"has none in {self.listed(variables)}. If it has, give their --date-format"
            )
        kept = ~self._summaries(readings, measured)
        self._leave_out(~kept)
        for i, (values, is_text, unit, note) in readings.items():
            if is_text[kept].any():
                row = int(is_text[kept].argmax())
                self.refuse(row, i, f"is not a number. {self._remedy(row, i)}")
            self.require(i, ~np.isinf(values[kept]), "is not finite")
            if (coded := numbers.sentinel(values[kept]) & ~among(self.lines, self.form.keep)).any():
                row, code = int(coded.argmax()), values[kept][coded][0]
                self.refuse(
                    row,
                    i,
                    f"is far from the rest. If it stands for no value, give --missing {code:.12g} "
                    f"--nan-policy omit. If it was measured, give --keep {self._spelt(coded)}",
                )
            if i in variables and i not in self._timed and times.are_serial(values[kept]):
                note = "the numbers stay as they are. If they are dates, give --time-unit d"
            self.units[i] = unit or self.units.get(i, "")
            self.notes += [f"In column {self.names[i]!r}, {note}."] * bool(note)
        return {i: reading.values[kept] for i, reading in readings.items()}

    def groups(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group, or −1 for none, and the groups' names in order of appearance."""
        cells = self.columns[column].unique(maintain_order=True)
        labels = [unicodedata.normalize("NFC", cell).strip("\0") for cell in cells]
        known = [
            label for label in dict.fromkeys(labels) if label and label not in self.form.missing
        ]
        places = {label: i for i, label in enumerate(known)}
        seen = self.columns[column].cast(pl.Enum(cells)).to_physical().to_numpy()
        names = np.array(known, object)
        if (alike := pl.Series([*map(folded, known)], dtype=pl.String).is_duplicated()).any():
            listed = abridged([*map(repr, names[alike.to_numpy()])])
            self.notes.append(f"These are separate groups: {listed}.")
        return np.array([places.get(label, -1) for label in labels], int)[seen], names

    def require(self, column: int, good: np.ndarray, fault: str) -> None:
        if not good.all():
            row = int(np.argmin(good))
            self.refuse(row, column, f"{fault}. Leave the line out with --skip {self.lines[row]}")

    def refuse(self, row: int, column: int, fault: str) -> NoReturn:
        cell, name = self.columns[column][row][:60], self.names[column] or column + 1
        raise ValueError(f"line {self.lines[row]}: {cell!r} in column {name!r} {fault}") from None

    def _absent(self, name: str, option: str) -> NoReturn:
        raise ValueError(
            f"there is no column {name!r} for {option}. Line {self.header} gives the columns "
            f"{self.listed()}. If that is not the header, use --skip {self.header} or --sep"
            + "".join(f". {note[:-1]}" for note in self.notes)
        )

    def _spelt(self, rows: np.ndarray) -> str:
        """The lines of `rows`, as `--skip` and `--keep` take them."""
        return ",".join(map(str, self.lines[rows][:40])) + ",..." * (len(self.lines[rows]) > 40)

    def _has_numbers(self, column: int) -> bool:
        """Whether most cells are numbers or gaps, and more than a stray one are numbers."""
        cells = self.columns[column][:_GLANCE]
        count = numbers.is_number(cells).sum()
        return count > max(1, (~numbers.gaps(cells, self.form)).sum() / 2)

    def _leave_out(self, rows: np.ndarray, reason: str = "") -> None:
        if rows.any():
            self.notes += [f"Left out as {reason}: line {abridged(self.lines[rows])}."] * bool(
                reason
            )
            self.columns = [cells.filter(~rows) for cells in self.columns]
            self.lines, self.widths = self.lines[~rows], self.widths[~rows]

    def _leave_out_prose(self, used: list[int]) -> None:
        """Units above the data and remarks below them: rows with no value in a `used` column."""
        count = len(self.lines)
        rows = np.unique(np.r_[: min(count, 4), max(0, count - _GLANCE) : count])
        cells = [self.columns[i].gather(rows) for i in used]
        is_value = np.array([numbers.is_number(c) | times.is_time(c) for c in cells])
        is_gap = np.array([numbers.gaps(c, self.form).to_numpy() for c in cells])
        is_word = ~is_gap & [~c.str.contains(r"^\W{0,3}\d").to_numpy() for c in cells]
        is_blank = np.array([(c == "").to_numpy() for c in cells])
        prose = ~is_value.any(0) & (is_word | is_blank).any(0)
        # Below a blank line or a remark, one number does not make data of "Temperature, 25".
        apart = np.diff(self.lines, prepend=self.header)[rows] > 1
        worded = np.logical_and.accumulate((prose | is_word.any(0))[::-1])[::-1]
        free = ~among(self.lines[rows], self.form.keep)
        above, below = np.zeros((2, count), bool)
        above[rows] = np.logical_and.accumulate(prose & (rows < 4)) & free
        below[rows] = np.logical_or.accumulate(worded & (prose | apart)) & free
        if (above | below).all():  # then a message about the first cell says more
            return
        self.units = {i: self.columns[i][0].strip("()[]") for i in used if above[0]}
        self._leave_out(below, "a remark below the data")
        self._leave_out(above[~below], "units or further headings")

    def _check_widths(self, used: list[int]) -> None:
        """A cell too many, or where spaces separate them one too few, shifts the others."""
        width = max([i for i, name in enumerate(self.names) if name] + used) + 1
        # Only these separators can stand inside a number or a label.
        beyond = (self.widths > width) & (self.sep in (",", " ") or self.widths > len(self.names))
        bad = beyond | (self.widths < width) & (self.sep == " ")
        if self.sep and bad.any():
            row = bad.argmax()
            raise ValueError(
                f"line {self.lines[row]} has {'more' if beyond[row] else 'fewer'} cells than the "
                f"{width} of line {self.header}: leave either out with --skip, or give --sep"
                + ". Decimal commas need another separator, or quotes"
                * (self.sep == ",")
            )

    def _read(self, column: int, may_be_times: bool) -> Reading:
        cells, form = self.columns[column], self.form
        try:
            if may_be_times and (own := times.format_of(cells, form)):
                self._timed.add(column)
                return times.read_times(cells, own)
            reading = numbers.read_numbers(cells, form, self.sep, lambda: self._marks_shown)
            asked = may_be_times and (form.time_unit or form.time_origin)
            if asked and times.are_serial(reading.values):
                self._timed.add(column)
                return times.read_serial(reading, form)
            return reading
        except Fault as fault:
            self.refuse(fault.row, column, fault.text)

    @functools.cached_property
    def _marks_shown(self) -> set[str]:
        numeric = [cells for i, cells in enumerate(self.columns) if self._has_numbers(i)]
        return set().union(*map(numbers.marks_shown, numeric))

    def _summaries(self, readings: dict[int, Reading], measured: Collection[int]) -> np.ndarray:
        """Which rows are certainly summaries. One that may be a measurement stops the command."""
        found, kept = np.zeros(len(self.lines), bool), among(self.lines, self.form.keep)
        columns = [
            Numbers(self.columns[i], reading.values, i in measured)
            for i, reading in readings.items()
            if i not in self._timed
        ]
        labels = [cells for i, cells in enumerate(self.columns) if i not in measured]
        for rows, statistic, certain in summaries(labels, columns):
            if kept[rows].all():
                continue
            lines = self._spelt(rows)
            if not certain:
                raise ValueError(
                    f"line {lines} holds the {statistic} of the other rows: leave it out with "
                    f"--skip {lines}, or if it was measured, give --keep {lines}"
                )
            found[rows] = True
            self.notes.append(f"Left out as the {statistic} of other rows: line {lines}.")
        return found

    def _remedy(self, row: int, column: int) -> str:
        cell = self.columns[column][row]
        if times.is_time(pl.Series([cell]))[0]:
            return "Only a variable can be a date or a time, and then all its cells in one form"
        correct = "If it is negative, give it a minus sign" if cell[0] == "(" else "Correct it"
        if re.match(r"\d+[-/:]\d", cell):
            correct = "If it is a variable's date or time, give its --date-format"
        return (
            f"{correct}, or leave the line out with --skip {self.lines[row]}. If it stands for no "
            f"value, give --missing {cell[:60]!r} --nan-policy omit"
        )
