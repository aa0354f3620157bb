"""A file as people save it gives the clean numbers, or a message with its line and an option."""

import datetime
import tracemalloc

import numpy as np
import openpyxl
import pytest

from jaxfit.cli import sources
from jaxfit.cli.sources import Format
from jaxfit.cli.table import Table

ROWS = ["well,t,signal", "A,0,1500.25", "A,0.5,-2.5", "B 2,1,0.1", "B 2,2,7"]
CLEAN = "\n".join(ROWS) + "\n"
NUMBERS = [[0, 0.5, 1, 2], [1500.25, -2.5, 0.1, 7]]
SPACED = CLEAN.replace("B 2", '"B 2"').replace(",", "   ")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
PREAMBLE = "".join(f"Setting {i},{i},{i / 7}\nsignal,mV\nColumns,t,signal\n" for i in range(150))


@pytest.fixture
def load(tmp_path):
    def read(content, name="data.txt", **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = Table(path, Format(**options), ["signal", "well", "a", "t", "b"])
        y, t = table.find("signal", "--y"), table.find("t", "--x")
        values = table.values([y], [t])
        return table, [values[t].tolist(), values[y].tolist()]

    return read


def column(cells, sep=";", t=None):
    rows = zip(t or range(len(cells)), cells, strict=True)
    return f"t{sep}signal\n" + "".join(f"{a}{sep}{b}\n" for a, b in rows)


ALIKE = [
    (CLEAN, {}),
    ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    (CLEAN.replace("\n", "\r").strip(), {}),
    (CLEAN.replace(",", ";"), {}),
    (CLEAN.replace(",", "\t"), {}),
    (CLEAN.replace(",", " , "), {}),
    (CLEAN.replace("\n", ",,\n"), {}),
    ("\n" + CLEAN.replace("\n", "\n\n,,\n \n"), {}),
    (CLEAN.replace("well,t,signal", ' Well ,"T", SIGNAL'), {}),
    (CLEAN.replace("-", "−").replace("7", "７"), {}),
    (CLEAN.replace("-2.5", "2.5-"), {}),
    ("Run 7, signal\nthe signal of a well at t\n\n" + CLEAN, {}),
    (PREAMBLE + CLEAN, {}),
    (SPACED.replace("\n", " \n\n  "), {}),
    ("# signal against t in each well\n# " + SPACED, {}),
    (EUROPEAN, {}),
    (EUROPEAN.replace(";", "\t"), {}),
    (EUROPEAN.replace("1500", "1.500"), {}),
    (EUROPEAN.replace("1500", "1\u00a0500"), {}),
    (EUROPEAN.replace("1500", "1.500"), {"decimal": ",", "thousands": "."}),
    (CLEAN.replace("1500.25", '"1,500.25"'), {}),
    (CLEAN.encode("utf-16"), {}),
    (CLEAN.encode("utf-16-le"), {}),
    (("測定\n" + CLEAN).encode("shift_jis"), {"encoding": "shift_jis"}),
    (CLEAN.replace(",", ":"), {"sep": ":"}),
    (CLEAN.replace("l\n", "l\n,1/s,mV\n"), {}),
    ("\n".join([ROWS[0], *(f"{row} mV" for row in ROWS[1:])]), {}),
    (CLEAN + '# 5" cuvette, at 20, 25, 30, 35\nEnd of run\n', {}),
    (CLEAN + "\nTemperature,25,C\nOperator,Kim\n", {}),
    (CLEAN + "2 samples were lost, sadly, on the way, by post\n", {}),
    (CLEAN.replace("-2.5\n", "-2.5\n# lamp changed\n"), {}),
    (CLEAN.replace("-2.5\n", "-2.5\n#A,0.7,99\n"), {}),
    (CLEAN + "\nTotal,3.5,1504.85", {}),
    (CLEAN + "Mittelwert,0.88,376.2\nMax,2,1500.25\nσ,0.85,749\nn,4,4", {}),
    (CLEAN + ",Mittelwert,376.2", {}),
    (CLEAN.replace("l\n", "l\n平均,0.875,376.21\n"), {}),
    (CLEAN.replace("-2.5\n", "-2.5\nSumme,0.5,1497.75\n") + "Summe,3,7.1", {}),
    (CLEAN.replace("l\n", "l\n,s,1\n") + "Total,3,9", {"skip": [range(2, 3), range(7, 99)]}),
]


@pytest.mark.parametrize(("content", "options"), ALIKE, ids=range(len(ALIKE)))
def test_these_all_read_alike(load, content, options):
    table, numbers = load(content, **options)
    codes, names = table.groups(table.find("well", "--by"))
    assert (names[codes].tolist(), numbers) == (["A", "A", "B 2", "B 2"], NUMBERS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("l\n", "l,note\n") + CLEAN, "line 6: 't' in column 't'"),
        (CLEAN.replace("0.1", "<LOD"), "line 4: '<LOD'.*--missing '<LOD' --nan-policy omit"),
        (CLEAN.replace(",7", ",<LOD"), "line 5: '<LOD'"),
        (CLEAN.replace("0.1", "TRUE"), "line 4: 'TRUE'"),
        (CLEAN.replace("0.1", "(0.1)"), "line 4.*minus sign"),
        (CLEAN.replace("0.1", "inf"), "line 4: 'inf'.*not finite"),
        (CLEAN.replace("0.1", "2024-01-02"), "line 4.*Only a variable can be a date"),
        (CLEAN.replace("0.1", "-999"), "line 4: '-999'.*--missing -999.*--keep 4"),
        (column([-220, -999, -150, 250, -20]), "line 3: '-999'"),
        (column([1.5, 2.5, 9999, 3.5, 4]), "line 4: '9999'.*--missing 9999"),
        (column([1, 2, 3, 5, 8, 13, 32], t=[0, 1, 2, 3, 4, 5, 15]), "line 8 holds the total"),
        ("a,t,signal\nBo,1,5\nEva,2,9.5\nKim,3,4\nMax,3,9.5", "--skip 5.*--keep 5"),
        (CLEAN.replace("0.1", '"1,234"'), r'line 4.*1\.234 \(give --decimal ","\) or 1234 \(give'),
        (EUROPEAN.replace(";7", ";7.125"), r"line 5.*7\.125 .* or 7125"),
        (column(["2.826", "1.913"]), r"line 2.*2\.826 .* or 2826"),
        (column(["2,826", "1,913"], "\t"), r"line 2.*2\.826 .* or 2826"),
        (column(["950", "1.204", "2.826"], "\t"), r"line 3.*1\.204 .* or 1204"),
        (column(["900", "100", "33.333", "1.235"]), r"line 4.*33\.333 .* or 33333"),
        (column([1, 2], t=["01/02/2026", "02/02/2026"]), 'line 2.*--date-format "%d/%m/%Y" or'),
        (column([1, 2], t=["12:30", "12:45"]), "line 2.*hours or in minutes"),
        (column([1, 2], t=["23:30:00", "00:15:00"]), "line 3.*next day"),
        (column([1, 2, 4], t=["08:00:00", "23:00:00", "09:00:00"]), "line 4.*next day"),
        (column([1, 2], t=["00:10.5", "00:20.5"]), "line 2.*--date-format"),
        (column([1, 2, 3], t=["2026-01-30", "2026-02-30", "2026-03-30"]), "line 3: '2026-02-30'"),
        (CLEAN.replace("0.1", "0,1"), "line 4 has more cells"),
        ("title\n" + CLEAN.replace("0.1", "0" + ",1" * 30), "line 5 has more cells"),
        ("title\n" + CLEAN.replace("0.1", '"0.1'), "line 5 .*unclosed quote"),
        (CLEAN.replace("A,", '",'), "line 2 .*unclosed quote"),
        (CLEAN.replace("A,0,", '"A\n\n",0,').replace("0.1", "?"), "line 6: '\\?'"),
        (SPACED.replace("0.5", ""), "line 3 has fewer cells"),
        (CLEAN.replace("0.1", "1\x002"), r"line 4: '1\\x002'"),
        (CLEAN.replace("l\n", "l,t\n"), "line 1 names 2 columns 't'"),
        (CLEAN.replace("signal", "mV"), "no column 'signal'.*'well', 't', 'mV'.*--skip 1"),
        (ROWS[0], "no data below the header"),
        (" \n", "empty"),
        (b"PK\3\4", "workbook"),
    ],
)
def test_these_name_the_line_and_the_remedy(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (column(["713", "950", "1.204", "2.826"]), {}, [713, 950, 1204, 2826]),
        (column(["713", '"2,826"'], ","), {}, [713, 2826]),
        (column(["2.826", "1.913"], t=["0,5", "1"]), {}, [2826, 1913]),
        (column(["2.826", "1.913"], t=["0.5", "1"]), {}, [2.826, 1.913]),
        (column(["2.826", "0.913"]), {}, [2.826, 0.913]),
        (column(["2,826", "1,913"]), {}, [2.826, 1.913]),
        (column(["2.826", "1.913"], "\t"), {}, [2.826, 1.913]),
        (column(["2.826", "1.913"]), {"decimal": "."}, [2.826, 1.913]),
        (column(["2.826", "1.913"]), {"thousands": "."}, [2826, 1913]),
        (column([1, 2, -999, 3, 4]), {"keep": [range(4, 5)]}, [1, 2, -999, 3, 4]),
        (column([-700, -800, -999, -1200]), {}, [-700, -800, -999, -1200]),
    ],
)
def test_the_table_or_an_option_settles_a_doubt(load, content, options, expected):
    assert load(content, **options)[1][1] == expected


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["2026-02-01", "2026-01-30"], {}, [2, 0]),
        (["30/01/2026", "1/2/2026"], {"time_unit": "h"}, [0, 48]),
        (["1/30/2026", "2/1/2026"], {"time_origin": "2026-01-01"}, [29, 31]),
        (["01.02.2026", "01.03.2026"], {}, [0, 28]),
        (["31 Jan 2026", "2 February 2026"], {}, [0, 2]),
        (["Jan 31, 2026 11:59 PM", "Feb 1, 2026 12:01 AM"], {}, [0, 120]),
        (["2026-03-29T01:30:00+01:00", "2026-03-29T03:30:00.5+02:00"], {}, [0, 3600.5]),
        (["2026-03-29 10:00Z", "2026-03-29 07:00-03:30"], {}, [0, 1800]),
        (["0:05:00", "36:00:00"], {"time_unit": "min", "time_origin": "0:00:00"}, [5, 2160]),
        (["01/02/2026", "02/02/2026"], {"date_format": "%m/%d/%Y"}, [0, 31]),
        (["12:30", "12:45"], {"date_format": "%M:%S"}, [0, 15]),
        (["20260131", "20260201"], {}, [0, 1]),
        ([46053, "46053,75"], {"time_unit": "h"}, [0, 18]),
        ([46053, 46055], {"time_origin": "2026-01-01"}, [30, 32]),
    ],
)
def test_dates_and_times(load, cells, options, expected):
    table, (t, _) = load(column([1, 2], t=cells), **options)
    assert t == expected and " after " in table.label(0) and " after " in table.notes[0]


def test_a_time_option_is_never_ignored_and_no_clock_runs_past_midnight(load):
    with pytest.raises(ValueError, match="line 2 has none in 't'"):
        load(CLEAN, time_unit="h")
    with pytest.raises(ValueError, match=r"line 3.*next day"):
        load(column([1, 2], t=["23:30", "00:15"]), date_format="%H:%M")
    assert load(column([1, 2, 4, 9], t=["1:00:00", "20:00:00"] * 2))[1][0] == [0, 68400] * 2
    table, (t, _) = load(column([1, 2], t=[46053, 46054]))
    assert t == [46053, 46054] and "--time-unit d" in table.notes[0]


def test_a_sample_may_be_called_by_a_number_sign(load):
    assert load(CLEAN.replace("A,", "#1,"))[1] == NUMBERS


@pytest.mark.parametrize(
    ("between", "foot"),
    [
        ("A Total,15,10.52\n", "B Total,15,25.91\nGrand Total,30,36.43\n"),
        ("", "Mean A,2.5,1.753\nMean B,2.5,4.318\n"),
        ("", "Moyenne,2.5,1.753\nMoyenne,2.5,4.318\n"),
    ],
)
def test_each_group_may_have_its_summary(load, between, foot):
    y = [3.41, 2.37, 1.72, 1.29, 0.95, 0.78, 8.13, 5.96, 4.27, 3.14, 2.43, 1.98]
    rows = [f"{'AB'[i // 6]},{i % 6},{value}\n" for i, value in enumerate(y)]
    head = "".join([ROWS[0], "\n", *rows[:6]])
    assert load("".join([head, between, *rows[6:], foot]))[1][1] == y
    with pytest.raises(ValueError, match=r"line 8 holds the mean.*--keep 8"):
        load(head + "Mittelwert,0,1.753")


def test_a_blank_that_ties_with_the_least_reading_is_not_dropped(load):
    rows = [f"{'AB'[i // 20]},{i % 20},{i * 7 % 41}\n" for i in range(40)]
    with pytest.raises(ValueError, match="--keep 42"):
        load("".join([ROWS[0], "\n", *rows, "blank,0,0"]))


def test_measurements_are_never_taken_for_summaries(load):
    rng = np.random.default_rng(0)
    for _ in range(60):  # small whole numbers often equal a maximum, a median or a mean
        t = np.arange(rng.integers(3, 7)).repeat(rng.integers(1, 4))
        y = rng.binomial(5, (t + 1) / (t.max() + 1))
        wells = [f"{'ABC'[i % 3]}{i}" for i in range(len(t))]
        content = "well,t,signal\n" + "".join(map("{},{},{}\n".format, wells, t, y, strict=True))
        assert load(content)[1] == [t.tolist(), y.tolist()]


def test_windows_text_keeps_its_names(load):
    table, _ = load(CLEAN.replace("well", "Größe (µm)").encode("cp1252"))
    assert table.names[0] == "Größe (µm)" and "1252" in table.notes[0]


@pytest.mark.parametrize("missing", ["-999", "-999.0", "-9.99e2"])
def test_whatever_is_not_read_is_noted(load, missing):
    content = "Run 7\n" + CLEAN.replace("A,0.5", "a,0.5").replace("0.1", "-999.00")
    table, (_, signal) = load(content.replace("l\n", "l\n,s,[mV]\n") + "Done", missing=[missing])
    table.groups(0)
    assert np.isnan(signal).tolist() == [False, False, True, False]
    endings = "Not read: line 1.", "below the data: line 8.", "headings: line 3.", "'A', 'a'."
    assert all(map(str.endswith, table.notes, endings, strict=True))
    assert table.label(2) == "signal (mV)"


def test_a_file_without_a_header_keeps_its_first_row_and_every_digit(tmp_path):
    values = np.random.default_rng(0).normal(size=(50, 2))
    np.savetxt(tmp_path / "data.txt", values, header="An instrument's export")
    table = Table(tmp_path / "data.txt", Format(), ["column2"])
    np.testing.assert_array_equal(table.values([1], [])[1], values[:, 1])


def workbook(path, rows, **cells):
    book = openpyxl.Workbook()
    book.active.append(["Cover"])
    sheet = book.create_sheet("Run")
    for row in [], ["A title"], ["Well", "t", "signal"], [], *rows:
        sheet.append(row)
    for place, value in cells.items():
        sheet[place] = value
    book.save(path / "data.xlsx")


def test_a_workbook(load, tmp_path):
    workbook(tmp_path, zip("AABB", [0, "0,5", 1, 2], [2.826, 950, 1.204, 7], strict=True))
    assert load(None, "data.xlsx")[1] == [NUMBERS[0], [2.826, 950, 1.204, 7]]
    with pytest.raises(ValueError, match="no column 'signal'"):
        load(None, "data.xlsx", sheet="Sheet")
    workbook(tmp_path, zip("AABB", *NUMBERS, strict=True), C6=True)
    with pytest.raises(ValueError, match="line 6: 'TRUE'"):
        load(None, "data.xlsx")
    with pytest.raises(ValueError, match="not an Excel workbook"):
        load(CLEAN, "data.xlsx")


@pytest.mark.parametrize("start", [datetime.datetime(2026, 1, 2), datetime.timedelta(hours=23)])
def test_the_times_of_a_workbook(load, tmp_path, start):
    workbook(tmp_path, [("A", start + datetime.timedelta(hours=i), 1) for i in (0, 1.5)])
    assert load(None, "data.xlsx")[1][0] == [0, 5400]


@pytest.mark.parametrize("place", ["XFD50000", "XFD3", "B50000"])
def test_a_stray_cell_costs_no_memory(load, tmp_path, place):
    workbook(tmp_path, zip("AABB", *NUMBERS, strict=True), **{place: "x"})
    tracemalloc.start()
    try:
        assert load(None, "data.xlsx")[1] == NUMBERS
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_CELLS"])
def test_a_table_beyond_the_limits_is_refused(load, tmp_path, monkeypatch, limit):
    workbook(tmp_path, zip("AABB", *NUMBERS, strict=True))
    monkeypatch.setattr(sources, limit, 10)
    for content, name in (None, "data.xlsx"), (CLEAN, "data.csv"):
        with pytest.raises(ValueError, match="more than the 10 "):
            load(content, name)
