"""From the columns of a table to one list of points, however wide the table is."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfit.cli.table import Table
from jaxfit.cli.text import abridged


class Roles(NamedTuple):
    """What the columns of a table are, by position."""

    y: dict[str, list[int]]  # the replicates under each heading
    variables: list[int]
    errors: dict[str, list[int]]  # by argument: one column for all of y, or one for each
    by: int | None

    @property
    def fitted(self) -> list[int]:
        return [i for replicates in self.y.values() for i in replicates]

    @property
    def measured(self) -> list[int]:
        return self.fitted + [i for columns in self.errors.values() for i in columns]


class Points(NamedTuple):
    """Each array but `groups` has an entry for each point."""

    y: np.ndarray
    variables: dict[int, np.ndarray]  # by column
    errors: dict[str, np.ndarray]  # by argument
    lines: np.ndarray
    codes: np.ndarray  # the position of the point's group
    groups: np.ndarray | None  # their names, unless there is one fit
    grouping: str  # what the groups are called


def gather(table: Table, roles: Roles, omit: bool, counts: bool) -> Points:
    """The points that have all their values. Others are refused, or with `omit` left out."""
    fitted, wide = roles.fitted, len(roles.fitted) > 1
    values = table.values(roles.measured, roles.variables)
    for name, columns in roles.errors.items():
        if len(columns) not in (1, len(fitted)):
            raise ValueError(
                f"{table.listed(columns)} give the {name} of {table.listed(fitted)}: name one "
                "column, or one for each"
            )
        for i in columns if name == "sigma" else ():
            table.require(i, ~(values[i] <= 0), "must be positive")
    for i in fitted if counts else ():
        table.require(i, ~(values[i] < 0), "is a negative count")
    codes, groups, grouping = np.zeros(len(table.lines), int), None, []
    checked = dict(values)
    if roles.by is not None:
        codes, groups = table.groups(roles.by)
        checked[roles.by], grouping = np.where(codes < 0, np.nan, 0), [table.names[roles.by]]

    def own(columns: list[int], place: int) -> int:
        return columns[place if len(columns) > 1 else 0]

    rows, dropped = [], set()
    for place, y in enumerate(fitted):
        # The columns of a wide table often differ in length, so an empty cell there is no fault.
        present = (table.columns[y] != "").to_numpy() | (not wide)
        needed = [roles.by, *roles.variables, y, *(own(c, place) for c in roles.errors.values())]
        kept = _complete(table, {i: checked[i] for i in needed if i is not None}, present, omit)
        rows.append(np.flatnonzero(kept))
        dropped.update(table.lines[present & ~kept].tolist())
    if not (every := np.concatenate(rows)).size:
        raise ValueError(f"no line has a value in each of {table.listed(checked)}")
    if dropped:
        table.notes.append(f"Left out for a missing value: line {abridged(sorted(dropped))}.")

    def stacked(columns: list[int]) -> np.ndarray:
        return np.concatenate([values[own(columns, i)][part] for i, part in enumerate(rows)])

    codes = codes[every]
    if len(roles.y) > 1:
        heading = np.repeat(range(len(roles.y)), [*map(len, roles.y.values())])
        codes = codes * len(roles.y) + heading.repeat([*map(len, rows)])
        names = roles.y if groups is None else [f"{g} / {h}" for g in groups for h in roles.y]
        groups, grouping = np.array(list(names), object), [*grouping, "column"]
    return Points(
        stacked(fitted),
        {i: values[i][every] for i in roles.variables},
        {name: stacked(columns) for name, columns in roles.errors.items()},
        table.lines[every],
        codes,
        groups,
        " / ".join(grouping),
    )


def fitted_columns(table: Table, names: list[str], taken: Collection[Any]) -> dict[str, list[int]]:
    """The headings that all the `--y` options match, with their columns."""
    headings: dict[str, list[int]] = {}
    for name in names:
        headings |= table.headings(name, "--y", taken)
    if repeated := [f"{h!r} has {len(c)}" for h, c in headings.items() if len(c) > 1]:
        table.notes.append(f"Columns under one heading are replicates: {abridged(repeated)}.")
    return headings


def _complete(
    table: Table, values: Mapping[int, np.ndarray], present: np.ndarray, omit: bool
) -> np.ndarray:
    kept = present.copy()
    for column, numbers in values.items():
        kept &= ~np.isnan(numbers)
        if not omit:
            fault = "is a missing value. Leave out all such lines with --nan-policy omit"
            table.require(column, kept | ~present, fault)
    return kept
