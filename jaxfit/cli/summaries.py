"""Rows that hold a statistic of the other rows, such as their mean, in whatever language."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxfit.cli.numbers import is_number

_UNLIKELY, _NO_ACCIDENT = 0.02, 0.002  # chances
_MOST_LABELS = 40  # that are tried at each end of a column
_MOST_GROUPS = 400  # whose summaries are looked for at the foot of a table


class Summary(NamedTuple):
    rows: np.ndarray
    statistic: str
    certain: bool  # chance would hardly give its numbers, and its label is unlike the data's


class Numbers(NamedTuple):
    """A column that is to be fitted."""

    cells: pl.Series
    values: np.ndarray
    measured: bool  # and not a variable


class _Match(NamedTuple):
    statistic: str
    chance: float  # roughly, that a measurement would come as close


class _Label(NamedTuple):
    """A text that could mark summaries."""

    cells: pl.Series  # its column
    rows: np.ndarray
    odd: bool  # the other labels repeat


def summaries(columns: Sequence[pl.Series], numbers: Sequence[Numbers]) -> Iterator[Summary]:
    """The rows whose `numbers` are all one statistic of the rows above, to the digits shown.

    A label in any of `columns` marks summaries only if every row that has it is one. The rows
    summed up are all those above, those since the last summary, or at the top all below. Rows at
    the foot of the table may also sum up a group each.
    """
    count = len(numbers[0].values)
    is_data, order = np.ones(count, bool), np.arange(count)
    for label in sorted(_rare_labels(columns), key=lambda label: label.rows[0]):
        if is_data[label.rows].all() and (summary := _judged(numbers, label, is_data)):
            is_data[label.rows] = False
            yield summary
    for row in order[5:][-3:][is_data[5:][-3:]].tolist():  # those with no label
        match = _match(numbers, row, is_data & (order < row), labelled=False)
        if match and (match.statistic == "total" or match.chance < _NO_ACCIDENT / 20):
            yield Summary(np.array([row]), match.statistic, False)


def _judged(numbers: Sequence[Numbers], label: _Label, is_data: np.ndarray) -> Summary | None:
    """The rows of one label, if they all hold the same statistic."""
    rows, order, matches = label.rows, np.arange(len(is_data)), list[_Match]()
    lone = label.odd and len(rows) == 1
    for previous, row in itertools.pairwise([-1, *rows.tolist()]):
        others = is_data & (order < row if is_data[:row].any() else order > row)
        others[rows] = False
        starts = dict.fromkeys([previous, *np.flatnonzero(~is_data[:row])[-1:], -1])
        each = (_match(numbers, row, others & (order > start), labelled=True) for start in starts)
        match = next(filter(None, each), None) or _of_group(numbers, row, label)
        if lone and not match:  # beside a mean of y, x may be a count or a mere zero
            match = _match([n for n in numbers if n.measured], row, others, labelled=False)
            return (
                Summary(rows, match.statistic, False)
                if match and match.chance < _UNLIKELY
                else None
            )
        if not match or (matches and match.statistic != matches[0].statistic):
            return None
        matches.append(match)
    chance = min(match.chance for match in matches)
    certain = label.odd and chance < _NO_ACCIDENT
    return Summary(rows, matches[0].statistic, certain) if lone or chance < _UNLIKELY else None


def _rare_labels(columns: Sequence[pl.Series]) -> Iterator[_Label]:
    """Each label that never follows itself, or that is found only at the foot of the table.

    Labels that differ only in their digits, as S1 and S2 do, count as one.
    """
    for cells in columns:
        texts = cells.filter(cells.cast(float, strict=False).is_null()).unique()
        texts = texts.filter(~is_number(texts) & texts.str.contains(r"[\p{L}∑⌀]").to_numpy())
        if texts.is_empty():
            continue
        stems = texts.str.replace_all(r"\d", "").rank("dense")
        codes = cells.replace_strict(texts, stems, default=0).to_numpy()
        labels, firsts = np.unique(codes, return_index=True)
        labels, firsts = labels[np.argsort(firsts)], np.sort(firsts)
        runs = np.isin(labels, codes[1:][codes[1:] == codes[:-1]])
        at_foot = firsts > max(len(codes) - _MOST_GROUPS, len(codes) * 2 / 3)
        rare = labels[(labels != 0) & (~runs | at_foot)]
        repeats = np.trim_zeros(np.bincount(codes)[codes] > 1)
        odd = bool(repeats.size and repeats.mean() > 0.5)
        for label in {*rare[:_MOST_LABELS], *rare[-_MOST_LABELS:]}:
            yield _Label(cells, np.flatnonzero(codes == label), odd)


def _of_group(numbers: Sequence[Numbers], row: int, label: _Label) -> _Match | None:
    """Whether a row at the foot sums up the rows above that have some one label."""
    above = label.cells[: label.rows[0]]
    if not label.odd or len(label.cells) - len(above) > _MOST_GROUPS:
        return None
    if len(names := above.unique()) > _MOST_GROUPS:
        return None
    groups = above.to_frame("label").with_row_index().group_by("label").agg("index")["index"]
    each = filter(None, (_match(numbers, row, rows.to_numpy(), False) for rows in groups))
    match = min(each, key=lambda match: match.chance, default=None)
    if match and (chance := match.chance * len(names)) < _UNLIKELY:
        return match._replace(chance=chance)
    return None


def _match(
    numbers: Sequence[Numbers], row: int, others: np.ndarray, labelled: bool
) -> _Match | None:
    """The first statistic of the `others` that `row` holds in each column where it has a value."""
    names, chance = None, 1.0
    for cells, values, measured in numbers:
        if np.isfinite(value := values[row]):
            rest = values[others]
            if (rest := rest[np.isfinite(rest)]).size < 2:
                return None
            slack = _last_digit(cells[row], value) / 2 + 1e-9 * abs(value)
            each = _statistics(rest, labelled)
            names = [n for n in names or each if np.any(abs(value - np.array(each[n])) <= slack)]
            if not names:
                return None
            ties = np.count_nonzero(rest == value) - 1
            if measured or ties < 0:  # an experiment often repeats a value of x
                chance *= min(1, max(2 * slack / (np.ptp(rest) or slack), ties / rest.size))
    return _Match(names[0], chance) if names and chance < 1 else None


@np.errstate(all="ignore")
def _statistics(values: np.ndarray, labelled: bool) -> dict[str, Any]:
    count, mean = len(values), values.mean()
    deviations = values.std() * np.sqrt([count / (count - 1), 1])
    found = {
        "total": mean * count,
        "mean": mean,
        "standard deviation": deviations,
        "variance": deviations**2,
        "standard error": deviations / np.sqrt(count),
        "relative deviation": deviations[0] / mean * np.array([1, 100]),
    }
    if not labelled:  # a measurement often has one of the values below
        return found
    return found | {
        "maximum": values.max(),
        "minimum": values.min(),
        "median": np.median(values),
        "range": np.ptp(values),
        "count": count,
        "geometric mean": np.exp(np.log(values).mean()),
    }


def _last_digit(cell: str, value: float) -> float:
    """The worth of a one in the last place of `cell`, which was read as `value`."""
    digits = "".join(filter(str.isdecimal, cell.lower().partition("e")[0]))[:30]
    return abs(value) / int(digits) if value and digits.strip("0") else 0.1 ** len(digits[1:])
