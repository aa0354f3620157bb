"""Dates and times as numbers: so many units after an origin."""

import contextlib
import dataclasses
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from jaxfit.cli.numbers import Fault, Reading, gaps, is_number
from jaxfit.cli.sources import Format

UNITS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}
_DAY = 86400 * 10**6  # in microseconds, as all times are here
_SERIAL_EPOCH = 25569  # the number that spreadsheets give to 1970-01-01
_COMPACT = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_TIME = (
    r"^(?i)(?<date>(?:\d{1,4}[-/.]\d\d?[-/.]|\d\d?\.?[- ][a-z]{3,9}\.?[- ]|[a-z]{3,9}\.? \d\d?,? )"
    r"\d{1,4})?[T ,]*(?:(?<h>\d+):(?<min>[0-5]\d)(?::(?<s>[0-5]\d(?:[.,]\d+)?))? ?(?<half>[AP]M)?"
    r" ?(?<zone>Z|UTC|GMT|(?<zone_h>[+-]\d\d):?(?<zone_min>\d\d)?)?)?$"
)
_ORDERS = "%Y-%m-%d %d-%m-%Y %m-%d-%Y %d-%B-%Y %B-%d-%Y".split()


def is_time(cells: pl.Series) -> np.ndarray:
    return (cells.str.contains(_TIME) & cells.str.contains(r"\d")).to_numpy()


def format_of(cells: pl.Series, form: Format) -> Format | None:
    """The options with which to read a column, if it is of dates and times."""
    head = cells[:20]
    if is_time(head).sum() > is_number(head).sum():
        return form
    if form.date_format and _by_format(head, form.date_format).is_not_null().any():
        return form
    if (
        head.str.contains(_COMPACT).any()
        and cells.filter(is_number(cells)).str.contains(_COMPACT).all()
    ):
        return dataclasses.replace(form, date_format="%Y%m%d")
    return None


def are_serial(values: np.ndarray) -> bool:
    """Whether these could be a spreadsheet's serial numbers for days from 1980 to 2049."""
    return bool(29221 <= np.fmin.reduce(values) <= np.fmax.reduce(values) < 54789)


def read_serial(serial: Reading, form: Format) -> Reading:
    """Numbers of days, read as the dates that a spreadsheet shows for them."""
    stamps = pl.Series((serial.values - _SERIAL_EPOCH) * _DAY / 1000, nan_to_null=True).round()
    cells = stamps.cast(pl.Int64).cast(pl.Datetime("ms")).dt.to_string("%F %T%.f").fill_null("")
    reading = read_times(cells, dataclasses.replace(form, date_format=None))
    return reading._replace(is_text=serial.is_text)


def read_times(cells: pl.Series, form: Format) -> Reading:
    """By default in days if there are only dates, or else in seconds, after the earliest."""
    empty = gaps(cells, form).to_numpy()
    times = _by_format(cells, form.date_format) if form.date_format else _by_form(cells)
    known = times.is_not_null().to_numpy() & ~empty
    if not known.any():
        return Reading(np.full(len(cells), np.nan), ~empty)
    if times.filter(known).is_between(0, _DAY, "left").all():  # on a clock, with no date
        # Another group or replicate may start again from a time that was seen before.
        back = (times.drop_nulls().diff() < -_DAY // 2) & times.drop_nulls().is_first_distinct()
        if back.any():
            row = times.is_not_null().arg_true()[back.arg_max() or 0]
            raise Fault(row, "may be on the next day: add the dates, or sort the rows")
    first = int(np.flatnonzero(known)[times.filter(known).arg_min() or 0])
    origin, label = times[first], cells[first]
    if form.time_origin:
        label, given = form.time_origin, pl.Series([form.time_origin])
        origin = _by_format(given, form.date_format)[0] if form.date_format else None
        if origin is None:
            with contextlib.suppress(Fault):
                origin = _by_form(given)[0]
        if origin is None or abs(origin - times[first]) > 30 * 365 * _DAY:
            raise ValueError(
                f"--time-origin must be a time near {cells[first]!r}, written as 2026-01-31, "
                f"2026-01-31 14:30:00 or 14:30:00, not {label!r}"
            )
    whole_days = (times.filter(known) % _DAY == 0).all()
    unit = form.time_unit or ("d" if whole_days else "s")
    values = np.where(known, (times - origin).to_numpy() / (1e6 * UNITS[unit]), np.nan)
    unit = f"{unit} after {label}"
    return Reading(values, ~known & ~empty, unit, f"dates and times are read as {unit}")


def _by_format(cells: pl.Series, form: str) -> pl.Series:
    epoch = datetime(1970 if "%y" in form.lower() else 1900, 1, 1, tzinfo=UTC)

    def one(cell: str) -> int | None:
        try:
            time = datetime.strptime(cell, form)
        except ValueError:
            return None
        return (time.replace(tzinfo=time.tzinfo or UTC) - epoch) // timedelta(microseconds=1)

    return pl.Series(map(one, cells), dtype=pl.Int64)


def _by_form(cells: pl.Series) -> pl.Series:
    """Null for a cell that is no time, or is of another kind than the first."""
    parts = cells.str.extract_groups(_TIME).struct.unnest()
    date, hour, half, good = parts["date"], parts["h"], parts["half"], pl.Series(is_time(cells))
    first = good.arg_max() or 0
    for part in date, parts["zone"]:
        good &= part.is_null() == (part[first] is None)

    def number(name: str) -> pl.Series:
        return parts[name].str.replace(",", ".", literal=True).cast(float).fill_null(0)

    hours = number("h").zip_with(half.is_null(), number("h") % 12)
    hours += 12 * half.str.contains("[Pp]").fill_null(False).cast(float) - number("zone_h")
    west = parts["zone_h"].str.starts_with("-").fill_null(False).cast(float)
    minutes = 60 * hours + number("min") - number("zone_min") * (1 - 2 * west)
    times = ((60 * minutes + number("s")) * 1e6).round().cast(pl.Int64, strict=False)
    if date[first] is not None:
        times += _days(date) * _DAY
    elif (short := good & hour.is_not_null() & parts["s"].is_null() & half.is_null()).any():
        remedy = 'give --date-format "%H:%M" or --date-format "%M:%S"'
        raise Fault(short.arg_max() or 0, f"could be in hours or in minutes: {remedy}")
    return times.set(~good, None)


def _days(dates: pl.Series) -> pl.Series:
    """Days after 1970, in the one order of day, month and year that suits the most cells."""
    text = dates.str.replace_all(r"\W+", "-")
    orders = _ORDERS
    if dates.str.contains(r"^\d\d?\.").any():  # nobody puts the month first with points
        orders = [order for order in orders if order.startswith("%d")]
    if not text.str.contains(r"\d{4}").any():
        orders = [order.replace("%Y", "%y") for order in orders]
    each = {o: text.str.to_date(o, strict=False).cast(pl.Int64) for o in orders}
    least = min(days.null_count() for days in each.values())
    (order, days), *others = [item for item in each.items() if item[1].null_count() == least]
    for other, different in others:
        if (differs := days != different).any():
            row = differs.arg_max() or 0
            mark = dates[row].lstrip("0123456789")[0]
            remedy = " or ".join(f'--date-format "{o.replace("-", mark)}"' for o in (order, other))
            raise Fault(row, f"could be either of two dates: give {remedy}, with any time's form")
    return days
