"""Cells as numbers, whatever their decimal mark and thousands mark."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxfit.cli.sources import Format

_GAPS = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
_ERRORS = ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
_OTHER = {".": ",", ",": "."}
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # a fraction, or thousands
_UNIT = r"^[$€£¥]\s*|\s*[\p{L}%°$€£¥][\p{L}%°/·²³]*$"
# The codes that instruments and data bases write for no value.
_SENTINEL = r"^(-99|-?9{3,})(\.(0|9+|25))?$|^-32768\.0$|^-?(9\.91?e\+37|1e\+(3\d|99))$"


class Fault(Exception):
    """What is wrong with the cell in `row`."""

    def __init__(self, row: int, text: str) -> None:
        self.row, self.text = int(row), text


class Reading(NamedTuple):
    values: np.ndarray  # NaN for a gap, and for text
    is_text: np.ndarray
    unit: str = ""
    note: str = ""


def gaps(cells: pl.Series, form: Format) -> pl.Series:
    """Which cells stand for no value."""
    return cells.str.to_lowercase().is_in(_GAPS + _ERRORS) | cells.is_in(list(form.missing))


def as_number(cells: pl.Series, mark: str) -> pl.Series:
    """The values if `mark` is the decimal mark, with null for what is then no number."""
    grouping, decimal = f"[{_OTHER[mark]} ']", f"[{mark}]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+|\d*)"
    valid = cells.str.contains(
        rf"^(?i)[+-]?(?:{whole}(?:{decimal}\d*)?(?:e[+-]?\d+)?|inf|infinity)$"
    )
    plain = cells.str.replace_all(grouping, "").str.replace(",", ".", literal=True)
    return plain.cast(float, strict=False).set(~valid, None)


def tidied(cells: pl.Series) -> pl.Series:
    """With plain digits, spaces and signs, and a minus that was last put first."""
    cells = cells.str.normalize("NFKC").str.replace_many(["−", "–", "’"], ["-", "-", "'"])
    return cells.str.replace(r"^([\d.,]+)-$", "-$1")


def is_number(cells: pl.Series) -> np.ndarray:
    """Which cells are a number with either decimal mark."""
    found = cells.cast(float, strict=False).is_not_null().to_numpy().copy()
    if not found.all():
        rest = tidied(cells.filter(~found))
        found[~found] = as_number(rest, ".").is_not_null() | as_number(rest, ",").is_not_null()
    return found


def marks_shown(cells: pl.Series) -> set[str]:
    """The decimal marks without which some cell would be no number."""
    cells = tidied(cells)
    point, comma = (as_number(cells, mark).is_not_null() for mark in ".,")
    return {mark for mark, shown in ((".", point & ~comma), (",", comma & ~point)) if shown.any()}


def read_numbers(
    cells: pl.Series, form: Format, sep: str, elsewhere: Callable[[], set[str]]
) -> Reading:
    """A column's values. `elsewhere` gives the decimal marks that the whole table shows.

    Raises:
        Fault: If the table leaves it open whether a cell such as 2.826 is a fraction.
    """
    plain = cells.cast(float, strict=False)
    if sep == "," and not (plain.null_count() or form.decimal or form.thousands or form.missing):
        return Reading(plain.to_numpy(), np.zeros(len(cells), bool))
    empty, cells, unit = gaps(cells, form), tidied(cells), ""
    if len(units := cells.filter(~empty).str.extract(_UNIT, 0).str.strip_chars().unique()) == 1:
        cells, unit = cells.str.replace(_UNIT, "") if units[0] else cells, units[0] or ""
    readings = {mark: as_number(cells, mark) for mark in ".,"}
    mark, note = ".", ""
    if (either := cells.str.contains(_EITHER) & ~empty).any():
        mark, row = _decimal_mark(cells, either, form, sep, elsewhere), either.arg_max() or 0
        if mark not in cells[row]:
            note = f"{cells[row]} is read as {readings[mark][row]:.0f}"
    values = readings[mark].fill_null(readings[_OTHER[mark]])
    codes = pl.Series(list(form.missing), dtype=pl.String)
    empty |= values.is_in([*as_number(codes, ".").fill_null(as_number(codes, ",")).drop_nulls()])
    empty = empty.fill_null(False)
    return Reading(
        values.set(empty, None).to_numpy(), (values.is_null() & ~empty).to_numpy(), unit, note
    )


def _decimal_mark(
    cells: pl.Series, either: pl.Series, form: Format, sep: str, elsewhere: Callable[[], set[str]]
) -> str:
    """The mark with which to read the cells that could be read with `either`."""
    doubtful = cells.filter(either)
    used = {mark for mark in ".," if doubtful.str.contains(mark, literal=True).any()}
    if form.thousands:
        return form.decimal or _OTHER.get(form.thousands, ".")
    own = marks_shown(cells)
    # A workbook's own numbers are written with a point here, whatever its user's custom.
    shown = {form.decimal} if form.decimal else own or elsewhere() - (set() if sep else {"."})
    custom, bare = "," if sep == ";" else ".", cells.filter(cells.str.contains(r"^[+-]?\d{3}$"))
    if not shown and used == {custom} and (sep == "," or bare.is_empty()):
        shown = used
    elif not shown and custom not in used and len(bare):
        # 713, 950, 1.204, 2.826 run on as thousands, where as fractions they leave a gulf.
        small, large = (
            as_number(bare, ".").abs().to_numpy(),
            as_number(doubtful, custom).abs().to_numpy(),
        )
        shown = (
            {custom} if 1000 * small.min() / large.max() > 10 * large.min() / small.max() else set()
        )
    if len(shown) == 1:
        (mark,) = shown
        # Among fractions or ungrouped thousands, the other mark may be a slip of the hand.
        groups = cells.str.contains(rf"\d[{_OTHER[mark]}]\d{{3}}[.,]\d").any()
        if used == shown or groups or not (own or cells.str.contains(r"^[+-]?\d{4}").any()):
            return mark
    row = (
        either & ~cells.str.contains(f"[{''.join(shown)} ]") if len(shown) == 1 else either
    ).arg_max()
    cell = cells[row or 0]
    mark = cell[-4]
    raise Fault(
        row or 0,
        f'could be {cell.replace(mark, ".")} (give --decimal "{mark}") or '
        f'{cell.replace(mark, "")} (give --thousands "{mark}")',
    )


def sentinel(values: np.ndarray) -> np.ndarray:
    """Which values are a code such as −999, far from all the others."""
    known = values[np.isfinite(values)]
    for code in (known.min(), known.max()) if known.size else ():
        if re.search(_SENTINEL, str(code)) and (rest := known[known != code]).size > 1:
            far = abs(rest - code).min() > 3 * np.ptp(rest)
            if far or rest.min() > code / (2 if code < -100 else 10) < 0:
                return values == code
    return np.zeros(len(values), bool)
