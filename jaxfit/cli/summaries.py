"""Rows that hold a statistic of the other rows, such as their mean, in whatever language."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxfit.cli.numbers import is_number

_UNLIKELY, _NO_ACCIDENT = 0.02, 0.002  # chances
_MOST_LABELS = 40  # that are tried at each end of a column


class Summary(NamedTuple):
    rows: np.ndarray
    statistic: str
    certain: bool  # chance would hardly give its numbers, and its label is unlike the data's


class Numbers(NamedTuple):
    """A column that is to be fitted."""

    cells: pl.Series
    values: np.ndarray


class _Match(NamedTuple):
    statistic: str
    chance: float  # roughly, that a measurement would come as close


def summaries(columns: Sequence[pl.Series], numbers: Sequence[Numbers]) -> Iterator[Summary]:
    """The rows whose `numbers` are all one statistic of the rows above, to the digits shown.

    A label in any of `columns` marks summaries only if every row that has it is one. The rows
    summed up are all those above, those since the label was last seen, or at the top all below.
    """
    count = len(numbers[0].values)
    is_data, order = np.ones(count, bool), np.arange(count)
    for rows, odd in sorted(_rare_labels(columns), key=lambda label: label[0][0]):
        match, chance, previous = None, 1.0, -1
        for row in rows.tolist() if is_data[rows].all() else ():
            others = is_data & (order < row if is_data[:row].any() else order > row)
            others[rows] = False
            match = _match(numbers, row, others & (order > previous), labelled=True)
            if not (match := match or _match(numbers, row, others, labelled=True)):
                break
            chance, previous = min(chance, match.chance), row
        if match and (chance < _UNLIKELY or (odd and len(rows) == 1)):
            is_data[rows] = False
            yield Summary(rows, match.statistic, odd and chance < _NO_ACCIDENT)
    for row in order[5:][-3:][is_data[5:][-3:]].tolist():  # those with no label
        match = _match(numbers, row, is_data & (order < row), labelled=False)
        if match and (match.statistic == "total" or match.chance < _NO_ACCIDENT / 20):
            yield Summary(np.array([row]), match.statistic, False)


def _rare_labels(columns: Sequence[pl.Series]) -> Iterator[tuple[np.ndarray, bool]]:
    """The rows of each label that never follows itself, and whether the others repeat.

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
        labels = labels[np.argsort(firsts)]
        rare = labels[~np.isin(labels, [0, *np.unique(codes[1:][codes[1:] == codes[:-1]])])]
        repeats = np.trim_zeros(np.bincount(codes)[codes] > 1)
        for label in {*rare[:_MOST_LABELS], *rare[-_MOST_LABELS:]}:
            yield np.flatnonzero(codes == label), bool(repeats.size and repeats.mean() > 0.5)


def _match(
    numbers: Sequence[Numbers], row: int, others: np.ndarray, labelled: bool
) -> _Match | None:
    """The first statistic of the `others` that `row` holds in each column where it has a value."""
    names, chance = None, 1.0
    for cells, values in numbers:
        if np.isfinite(value := values[row]):
            if (rest := values[others & np.isfinite(values)]).size < 2:
                return None
            slack = _last_digit(cells[row], value) / 2 + 1e-9 * abs(value)
            each = _statistics(rest, labelled)
            names = [n for n in names or each if np.any(abs(value - np.array(each[n])) <= slack)]
            if not names:
                return None
            ties = np.count_nonzero(rest == value) - 1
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
