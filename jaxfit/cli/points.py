"""From the columns of a table to one list of points, however wide the table is."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfit.cli.table import Table
from jaxfit.cli.text import abridged


class Roles(NamedTuple):
    """What the columns of a table are, by position."""

    y: dict[str, list[int]]  # the replicates under each heading
    variables: list[int]
    errors: dict[str, list[int]]  # by argument: the column for each of `fitted`
    by: list[int]

    @classmethod
    def of(
        cls,
        table: Table,
        y: dict[str, list[int]],
        variables: list[int],
        errors: dict[str, list[list[int]]],
        by: list[int],
    ) -> Self:
        """`errors` has the columns that each repeat of an option matched."""
        fitted, paired = [*chain(*y.values())], {}
        for name, repeats in errors.items():
            if len(columns := [*chain(*repeats)]) not in (1, len(fitted)):
                raise ValueError(
                    f"{table.listed(columns)} give the {name} of {table.listed(fitted)}: name one "
                    "column, or one for each"
                )
            # Repeats pair with those of --y. One pattern pairs from left to right in the table.
            if not repeats[1:]:
                ranks = np.argsort(np.argsort(fitted))
                columns = np.take(sorted(columns), ranks, mode="clip").tolist()
            paired[name] = columns
        return cls(y, variables, paired, by)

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
        for i in set(columns) if name == "sigma" else ():
            table.require(i, ~(values[i] <= 0), "must be positive")
    for i in fitted if counts else ():
        table.require(i, ~(values[i] < 0), "is a negative count")
    codes, groups = np.zeros(len(table.lines), int), None
    grouping = [table.names[i] for i in roles.by]
    checked = dict(values)
    for replicates in roles.y.values():
        _require_alike(table, {i: values[i] for i in replicates})
    for i in roles.by:
        own, names = table.groups(i)
        checked[i] = np.where(own < 0, np.nan, 0)
        codes, groups = (own, names) if groups is None else _crossed(codes, groups, own, names)

    rows, dropped = [], set()
    for place, y in enumerate(fitted):
        # The columns of a wide table often differ in length, so an empty cell there is no fault.
        present = (table.columns[y] != "").to_numpy() | (not wide)
        needed = [*roles.by, *roles.variables, y, *(c[place] for c in roles.errors.values())]
        kept = _complete(table, {i: checked[i] for i in needed}, present, omit)
        rows.append(np.flatnonzero(kept))
        dropped.update(table.lines[present & ~kept].tolist())
    if not (every := np.concatenate(rows)).size:
        raise ValueError(f"no line has a value in each of {table.listed(checked)}")
    if dropped:
        table.notes.append(f"Left out for a missing value: line {abridged(sorted(dropped))}.")

    def stacked(columns: list[int]) -> np.ndarray:
        return np.concatenate([values[i][part] for i, part in zip(columns, rows, strict=True)])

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


def _crossed(
    outer: np.ndarray, outer_names: np.ndarray, inner: np.ndarray, inner_names: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The groups of two columns together: each row's, and the names of the pairs that occur."""
    known, codes = (outer >= 0) & (inner >= 0), np.full(len(outer), -1)
    pairs, codes[known] = np.unique((outer * len(inner_names) + inner)[known], return_inverse=True)
    first, second = np.divmod(pairs, len(inner_names))
    return codes, outer_names[first] + " / " + inner_names[second]


def _require_alike(table: Table, replicates: Mapping[int, np.ndarray]) -> None:
    """A deviation, a count or a side calculation may stand where a replicate would."""
    (first, a), *others = replicates.items()
    if any(table.header in span for span in table.form.keep):
        return
    for column, b in others:
        if (pair := np.array([a, b])[:, ~np.isnan(a + b)]).shape[1] < 4:
            continue
        gap, scatter = np.sqrt(np.mean(np.diff(pair, axis=0) ** 2)), np.sqrt(pair.std(1).prod())
        if gap > 3 * scatter and gap > 0.6 * np.sqrt(np.mean(pair**2, 1)).max():
            raise ValueError(
                f"line {table.header} puts columns {first + 1} and {column + 1} under the heading "
                f"{table.names[first]!r}, but their values are unlike. Give each its own heading, "
                f"or if they are replicates, give --keep {table.header}"
            )


def _complete(
    table: Table, values: Mapping[int, np.ndarray], present: np.ndarray, omit: bool
) -> np.ndarray:
    kept = present.copy()
    for column, numbers in values.items():
        kept &= ~np.isnan(numbers)
        if not omit:
            fault = "is a missing value, like any others that --nan-policy omit would drop"
            table.require(column, kept | ~present, fault)
    return kept
