"""A file as people save it gives the clean numbers, or a message with its line and an option."""

import numpy as np
import openpyxl
import pytest

from jaxfit.cli.table import Format, read

ROWS = ["well,t,signal", "A,0,1500.25", "A,0.5,-2.5", "B 2,1,0.1", "B 2,2,7"]
CLEAN = "\n".join(ROWS) + "\n"
NUMBERS = [[0, 0.5, 1, 2], [1500.25, -2.5, 0.1, 7]]
SPACED = CLEAN.replace("B 2", '"B 2"').replace(",", "   ")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def load(path, content, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read(path, Format(**options), ["signal", "well", "a", "t", "b"])
    codes, names = table.groups(table.find("well", "--by"))
    numbers = [table.numbers(table.find(name, "--y")).tolist() for name in ("t", "signal")]
    return table, names[codes].tolist(), numbers


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r").strip(), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,\n \n"), {}),
        (CLEAN.replace("well,t,signal", ' Well ,"T", SIGNAL'), {}),
        (CLEAN.replace("-", "−"), {}),
        ("Run 7, signal\nthe signal of a well at t\n\n" + CLEAN, {}),
        (SPACED.replace("\n", " \n\n  "), {}),
        ("# signal against t in each well\n# " + SPACED, {}),
        (EUROPEAN, {"decimal": ","}),
        (EUROPEAN.replace("1500", "1.500"), {"decimal": ",", "thousands": "."}),
        (CLEAN.replace("1500.25", '"1,500.25"'), {"thousands": ","}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (CLEAN.replace(",", ":"), {"sep": ":"}),
        (CLEAN.replace("l\n", "l\n,s,mV\n") + "Total,3,9", {"skip": [range(2, 3), range(7, 99)]}),
    ],
)
def test_these_all_read_alike(tmp_path, content, options):
    assert load(tmp_path / "data.txt", content, **options)[1:] == (
        ["A", "A", "B 2", "B 2"],
        NUMBERS,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("l\n", "l\n,s,mV\n"), "line 2: 's' in column 't'.*--skip 2"),
        (CLEAN + "\nTotal,3.5,1504.85", "line 7: 'Total'.*--skip 7"),
        (CLEAN.replace("l\n", "l,note\n") + CLEAN, "line 6: 't' in column 't'"),
        (CLEAN + "Std. Dev.,0.85,749", "line 6: 'Std. Dev.'.*--skip 6"),
        (CLEAN.replace("0.1", "<LOD"), "line 4: '<LOD'.*--missing '<LOD' --nan-policy omit"),
        (CLEAN.replace("0.1", "inf"), "line 4: 'inf'.*not finite"),
        (CLEAN.replace("0.1", "2024-01-02"), "line 4.*dates and times as numbers"),
        (EUROPEAN, "line 3: '0,5'.*--decimal \",\""),
        (CLEAN.replace("0.1", '"1,234"'), 'line 4.*--decimal "," it is 1.234.*--thousands "," it'),
        (CLEAN.replace("0.1", "0,1"), "line 4 has more cells"),
        ("title\n" + CLEAN.replace("0.1", "0" + ",1" * 30), "line 5 has too many cells"),
        ("title\n" + CLEAN.replace("0.1", '"0.1'), "line 5 .*unclosed quote"),
        (CLEAN.replace("A,0,", '"A\n\n",0,').replace("0.1", "?"), "line 6: '\\?'"),
        (SPACED.replace("0.5", ""), "line 3 has fewer cells"),
        (CLEAN.replace("B 2,2", "µ,2").encode("cp1252"), "line 5 is not utf-8.*--encoding"),
        (CLEAN.replace("0.1", "1\x002"), "line 4 has a zero byte"),
        (CLEAN.replace("l\n", "l,t\n"), "line 1 names 2 columns 't'"),
        (CLEAN.replace("signal", "mV"), "no column 'signal'.*'well', 't', 'mV'.*--skip 1"),
        (ROWS[0], "no data below the header"),
        (" \n", "empty"),
    ],
)
def test_these_name_the_line_and_the_remedy(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "data.csv", content)


def test_a_point_is_not_guessed_at_beside_decimal_commas(tmp_path):
    with pytest.raises(ValueError, match=r'line 5.*it is 7\.125.*--thousands "\." it is 7125'):
        load(tmp_path / "data.csv", EUROPEAN.replace(";7", ";7.125"), decimal=",")


@pytest.mark.parametrize("missing", ["-999", "-999.0", "-9.99e2"])
def test_whatever_is_not_read_is_noted(tmp_path, missing):
    content = "Run 7\n" + CLEAN.replace("A,0.5", "a,0.5").replace("0.1", "-999.00")
    content = content.replace("B 2", "Mean")
    table, _, (_, signal) = load(tmp_path / "data.csv", content, missing=[missing])
    assert np.isnan(signal).tolist() == [False, False, True, False]
    assert "Not read: line 1" in table.notes[0] and "'A', 'a'" in table.notes[2]
    assert table.notes[1] == "'Mean' is read as data, on line 5, 6."


def test_a_file_without_a_header_keeps_its_first_row_and_every_digit(tmp_path):
    values = np.random.default_rng(0).normal(size=(50, 2))
    np.savetxt(tmp_path / "data.txt", values)
    table = read(tmp_path / "data.txt", Format(), ["column2"])
    np.testing.assert_array_equal(table.numbers(table.find("column2", "--y")), values[:, 1])


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "data.xlsx"
    book.active.append(["Cover"])
    book.active.append(["page"])
    sheet = book.create_sheet("Run")
    rows = zip(["A", "A", 7, 7], [0, "0,5", 1, 2], NUMBERS[1], strict=True)
    for row in [], ["A title"], ["Well", "t", "signal"], [], *rows:
        sheet.append(row)
    book.save(path)
    assert load(path, None, sheet="Run", decimal=",")[1:] == (["A", "A", "7", "7"], NUMBERS)
    for options, message in ({}, "'Run'.*--sheet"), ({"sheet": "Run"}, "line 6: '0,5'"):
        with pytest.raises(ValueError, match=message):
            load(path, None, **options)
    with pytest.raises(ValueError, match="not an Excel workbook"):
        load(path, CLEAN)
