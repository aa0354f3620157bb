"""The command against SciPy's answers: in this process, and a few times as a real one."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import jaxfit as jf
from jaxfit.cli import cache_folder, fits, output
from jaxfit.cli.app import run

MODEL = '--model "a*exp(-k*t) + c" --y signal'
NAMES = ["007", "=1+1", "-5", "$\\x\x1b$"]
RNG = np.random.default_rng(0)
GROUP = RNG.permutation(np.repeat(range(4), [8, 12, 16, 60]))
DATA = pd.DataFrame({"well": np.take(NAMES, GROUP), "t": RNG.uniform(0, 6, GROUP.size)})


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


DATA["error"] = RNG.uniform(0.02, 0.05, GROUP.size)
DATA["signal"] = decay(DATA["t"], 2.5 + GROUP / 20, 0.9, 0.5) + RNG.normal(0, DATA["error"])


def expected(rows=DATA, model=decay, p0=(2, 1, 0.5), **options):
    p, covariance = optimize.curve_fit(model, rows["t"], rows["signal"], p0, ftol=1e-14, **options)
    return np.array([p, np.sqrt(np.diag(covariance))])


def estimates(document):
    return np.array([list(document[key].values()) for key in ("params", "stderr")], float)


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(options, data=DATA, code=0):
        data.to_csv("data.csv", index=False)
        with pytest.raises(SystemExit) as ended:
            run(["fit", "data.csv", *shlex.split(options)])
        captured = capsys.readouterr()
        assert ended.value.code == code, captured.err
        return captured

    return call


def test_the_report_says_which_names_are_columns(command):
    renamed = DATA.rename(columns={"t": "T", "error": "offsets", "signal": "Signal"})
    out, err = command('--model "a*exp(-k*t) + offset" --y signal', renamed)
    assert "Variables: t = column 'T'\nParameters: a, k, offset\n" in out
    assert "Columns not used: 'well', 'offsets'" in out and f"{expected()[0, 1]:.6g}" in out
    assert "offset is a parameter. Did you mean the column 'offsets'?" in err
    assert "t is the column 'T'" in err


def test_sigma_intervals_and_an_awkward_column(command):
    options = '--model "a*exp(-k*x) + sigma" --x "time (s)" --y signal --sigma sigma --json'
    renamed = DATA.rename(columns={"t": "time (s)", "error": "sigma"})
    document = strict(command(f"{options} --intervals wald --level 0.9", renamed).out)
    value, error = answer = expected(sigma=DATA["error"], absolute_sigma=True)
    np.testing.assert_allclose(estimates(document), answer, rtol=1e-5)
    ends = stats.norm.interval(0.9, value[1], error[1])
    np.testing.assert_allclose(document["intervals"]["k"], ends, rtol=1e-6)
    assert document["variables"] == {"x": "time (s)"}


def test_bounds_and_fixed_values(command):
    options = "--bounds k=:0.8,a=0: --fixed c=0.5 --sigma 0.1 --start a=2 --start k=0.5 --json"
    document = strict(command(f"{MODEL} {options}").out)
    (a,), _ = expected(model=lambda t, a: decay(t, a, 0.8, 0.5), p0=[2])
    assert document["params"] == pytest.approx({"a": a, "k": 0.8, "c": 0.5})
    assert document["stderr"]["k"] is None and document["at_bound"]["k"]


def test_missing_values_are_dropped_only_when_asked_and_then_named(command):
    gaps = DATA.assign(signal=DATA["signal"].mask(DATA.index == 3))
    assert "line 5: '' in column 'signal'" in command(MODEL, gaps, code=2).err
    out, err = command(f"{MODEL} --nan-policy omit --skip 2 --json", gaps)
    np.testing.assert_allclose(estimates(strict(out)), expected(DATA.drop([0, 3])), rtol=1e-5)
    assert "missing value: line 5" in err


def test_a_total_is_known_whatever_its_label(command):
    total = DATA.sum().to_frame().T.assign(well="Gesamt")
    out, err = command(f"{MODEL} --json", pd.concat([DATA, total]))
    np.testing.assert_allclose(estimates(strict(out)), expected(), rtol=1e-5)
    assert "Left out as the total of other rows: line 98" in err


def test_each_heading_of_a_wide_table_is_a_fit_of_its_replicates(command):
    t = np.linspace(0, 6, 10)
    y = decay(t[:, None], 2.5, np.r_[0.9, 0.9, 0.5, 0.5, 1.5], 0.5) + RNG.normal(0, 0.03, (10, 5))
    y[-2:, -1] = np.nan
    wide = pd.DataFrame(np.c_[t, y], columns=["t", "run A", "", "run B", "run B", "C"])
    wide["note"] = "fine"
    parts = [pd.DataFrame({"t": t.repeat(2), "signal": y[:, i : i + 2].ravel()}) for i in (0, 2)]
    each = [*map(expected, parts), expected(pd.DataFrame({"t": t, "signal": y[:, 4]})[:-2])]
    for options, count in (
        ('--y "*"', 3),
        ('--y "run*" --start c=1', 2),
        ('--y "run A" --y "run B" --y c', 3),
    ):
        document = strict(command(f'--model "a*exp(-k*t) + c" {options} --json', wide).out)
        assert document["groups"] == ["run A", "run B", "C"][:count]
        np.testing.assert_allclose(estimates(document), np.stack(each[:count], -1), rtol=1e-4)


@pytest.mark.parametrize("sigma", ["--sigma eC --sigma eA", '--sigma "e?"'])
def test_each_column_keeps_its_own_errors_and_no_letter_is_taken_for_a_well(command, sigma):
    y, error = DATA["signal"], DATA["error"]
    wide = DATA[["t"]].assign(A=y, eA=error, C=y, eC=9 * error, K=y)
    options = f'--model "a*exp(-k*t) + c" --y C --y A {sigma} --start a=2,c=1 --json'
    out, err = command(options, wide)
    each = [expected(sigma=factor * error, absolute_sigma=True) for factor in (9, 1)]
    np.testing.assert_allclose(estimates(strict(out)), np.stack(each, -1), rtol=1e-4)
    assert "k is a parameter. Did you mean the column 'K'?" in err


def test_a_deviation_beside_its_mean_is_no_replicate(command):
    wide = DATA[["t", "signal", "error"]].set_axis(["", "signal", ""], axis=1)
    options = '--model "a*x + b" --x column1 --y signal --json'
    assert "columns 2 and 3 under the heading 'signal'" in command(options, wide, code=2).err
    assert strict(command(f"{options} --keep 1", wide).out)["points"] == 2 * len(DATA)


def test_groups_by_two_columns(command):
    data = DATA.assign(plate=np.where((GROUP == 3) & (DATA.index % 2 == 0), "P", "Q"))
    document = strict(command(f"{MODEL} --by plate --by well --start a=2,k=1,c=1 --json", data).out)
    each = {f"{p} / {w}": expected(rows) for (p, w), rows in data.groupby(["plate", "well"])}
    assert sorted(document["groups"]) == sorted(each) and document["by"] == "plate / well"
    wanted = np.stack([each[name] for name in document["groups"]], -1)
    np.testing.assert_allclose(estimates(document), wanted, rtol=1e-4)


def test_ties_and_derived_quantities(command):
    options = f"{MODEL} --tied c=a/5 --derived half=log(2)/k --derived a*k"
    document = strict(command(f"{options} --json --out fit.csv").out)
    (a, k), (_, error) = expected(model=lambda t, a, k: decay(t, a, k, a / 5), p0=[2, 1])
    assert document["params"] == pytest.approx({"a": a, "k": k, "c": a / 5})
    half = {"value": np.log(2) / k, "stderr": np.log(2) / k**2 * error}
    assert document["derived"]["half"] == pytest.approx(half, rel=1e-5)
    assert pd.read_csv("fit.csv", index_col=0).loc["a*k", "value"] == pytest.approx(a * k)
    assert f"half = {half['value']:.6g} ± " in command(options).out


def test_a_saved_result_has_the_names_of_the_table(command):
    command(f"{MODEL} --by well --save fits.jaxfit --plot fits.png")
    saved = jf.load("fits.jaxfit")
    k = saved.to_frame().loc["007", "k"]
    assert k == pytest.approx(expected(DATA[GROUP == 0])[0, 1], rel=1e-5)
    ax = saved[0].plot(Figure().subplots(), level=None)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("t", "signal")


@pytest.mark.parametrize("by", ["", pytest.param("--by well", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("options", "given"),
    [
        ("--sigma 0.03 --sigma-x error", lambda rows: {"sigma": 0.03, "sigma_x": rows["error"]}),
        ("--noise proportional:0.5", lambda rows: {"noise": jf.noise.Proportional(0.5)}),
        ("--noise binomial:n", lambda rows: {"noise": jf.noise.Binomial(rows["n"])}),
        pytest.param(
            "--noise AR1", lambda rows: {"noise": jf.noise.AR1()}, marks=pytest.mark.thorough
        ),
    ],
)
def test_noise_options_are_those_of_fit(command, options, given, by):
    data = DATA.assign(n=200 + GROUP, signal=(DATA["signal"] * 40).round())
    start = {"a": 0.5, "k": 1, "c": 0.1} if "binomial" in options else {"a": 99, "k": 1, "c": 20}
    options += "".join(f" --start {name}={value}" for name, value in start.items())
    document = strict(command(f"{MODEL} {options} {by} --json", data).out)
    rows = data[data["well"] == document["groups"][0]] if by else data
    result = jf.fit("a*exp(-k*t) + c", rows, rows["signal"], start, **given(rows))
    found = estimates(document)[..., 0] if by else estimates(document)
    np.testing.assert_allclose(found, estimates(result.to_dict()), rtol=1e-3)


def test_groups_share_parameters(command):
    options = f"{MODEL} --by well --shared k,c --derived half=log(2)/k --start a=2,k=1,c=0.5"
    assert "Shared by all groups: k, c" in command(f"{options} --out fits.csv").out
    stacked = expected(model=lambda t, *p: decay(t, np.take(p, GROUP), *p[4:]), p0=[2] * 4 + [1, 1])
    saved = pd.read_csv("fits.csv", dtype={"well": str}, index_col="well")
    found = saved.loc["007", ["a", "k", "a_stderr", "k_stderr"]].to_numpy(float)
    np.testing.assert_allclose(found, stacked[:, [0, 4]].ravel(), rtol=1e-4)
    np.testing.assert_allclose(saved["half"], np.log(2) / stacked[0, 4], rtol=1e-5)


def test_dates_are_a_variable_with_a_stated_unit_and_origin(command):
    stamps = pd.Timestamp("2026-03-01") + pd.to_timedelta(DATA["t"], "h")
    options = f"{MODEL} --time-unit h --time-origin 2026-03-01 --json"
    document = strict(command(options, DATA.assign(t=stamps)).out)
    np.testing.assert_allclose(estimates(document), expected(), rtol=1e-5)
    assert document["units"] == {"t": "h after 2026-03-01"}


@pytest.mark.skipif(os.name != "posix", reason="other systems have no modes")
def test_a_file_that_is_replaced_keeps_its_mode(command):
    (path := Path("fit.csv")).touch(0o600)
    command(f"{MODEL} --out fit.csv")
    assert path.stat().st_size and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_groups_of_unequal_length(command, monkeypatch, apart):
    data = DATA
    if apart:
        monkeypatch.setattr(fits, "_FREE_PADDING", 0)
        data = pd.concat([DATA, *(DATA[GROUP == 0].assign(well=str(i)) for i in range(20))])
        data = pd.concat([data, *[DATA[GROUP == 3]] * 3])
    document = strict(command(f"{MODEL} --by well --json --intervals wald", data).out)
    assert document["groups"] == data["well"].unique().tolist()
    each = [expected(data[data["well"] == name]) for name in document["groups"]]
    np.testing.assert_allclose(estimates(document), np.stack(each, -1), rtol=1e-4)
    np.testing.assert_allclose(np.mean(document["intervals"]["k"], 0), document["params"]["k"])


def test_a_group_fails_alone_and_names_stay_text(command):
    data = pd.concat([DATA, DATA[:2].assign(well="#N/A")])
    for name in "fits.xlsx", "fits.csv":
        out, err = command(f"{MODEL} --by well --out {name} --plot groups.svg", data, code=3)
    assert "4 of 5 fits converged" in out and "\x1b" not in out
    assert "'#N/A' failed (BAD_DATA)" in err
    cells = openpyxl.load_workbook("fits.xlsx").active["A"]
    assert {cell.data_type for cell in cells} == {"s"}
    assert {cell.value for cell in cells} == {"well", *NAMES[:3], "$\\x\\x1b$", "#N/A"}
    saved = pd.read_csv("fits.csv", dtype={"well": str}, index_col="well")
    assert saved.loc["'=1+1", "k"] == pytest.approx(expected(DATA[GROUP == 1])[0, 1])
    assert {"007", "-5"} < set(saved.index) and Path("groups.svg").stat().st_size


def test_groups_that_fail_a_check_are_named_and_a_search_can_be_refused(command):
    report = command('--model "a + b*t" --y signal --by well').out
    assert repr(NAMES[3]) in report.split('fail the check "structure" in')[1]
    assert "needs a start for" in command(f"{MODEL} --no-search", code=2).err


def test_several_models_are_compared(command):
    options = '--model polynomial(1) --model "exponential + constant" --x t --y signal'
    document = strict(command(f"{options} --json --out fits.csv --plot best.png").out)
    np.testing.assert_allclose(estimates(document), expected(), rtol=1e-5)
    line, best = document["comparison"]
    rss = np.polyfit(DATA["t"], DATA["signal"], 1, full=True)[1].item()
    assert line["difference"] == pytest.approx(len(DATA) * np.log(rss / best["rss"]) - 2)
    assert pd.read_csv("fits.csv")["weight"].round(6).tolist() == [0, 0, 1, 1, 1]
    assert Path("best.png").read_bytes().startswith(b"\x89PNG")
    assert command(options).out.splitlines()[-2].startswith("exponential + constant")


def test_several_models_are_compared_in_each_group(command):
    options = f'{MODEL} --model "weight*exp(-k*t) + c" --fixed weight=2.5 --by well'
    data = pd.concat([DATA, DATA[:1].assign(well="lone")])
    document = strict(command(f"{options} --json --out fits.csv", data, code=3).out)
    free, held = document["comparison"]
    gain = np.array(held["points"][:4]) * np.log(np.divide(held["rss"][:4], free["rss"][:4])) - 2
    assert np.subtract(held["difference"][:4], free["difference"][:4]) == pytest.approx(gain)
    assert document["best"] == [(free if g > 0 else held)["model"] for g in gain] + [None]
    saved = pd.read_csv("fits.csv")
    assert saved["model"].tolist() == [free["model"]] * 5 + [held["model"]] * 5
    assert saved["weight"][5] == 2.5 and saved["weight.1"][5] == pytest.approx(held["weight"][0])


def test_library_names_are_told_from_parameters():
    twice = fits.choose("gaussian + gaussian + b*x")
    assert twice.model.parameters[3::3] == ("m2_amplitude", "b") and twice.open_names == ("x", "b")
    assert fits.choose("constant + b*x").model.parameters == ("constant", "b")


def test_a_failed_fit_gives_no_numbers_and_no_file(command, monkeypatch):
    monkeypatch.setattr(fits, "fit", lambda *args, **more: jf.fit(*args, **more, max_steps=1))
    out, err = command(f"{MODEL} --start a=20,k=9,c=3 --json --out fit.csv", code=3)
    assert strict(out)["params"] == dict.fromkeys("akc") and "failed (MAX_STEPS)" in err
    assert os.listdir() == ["data.csv"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('--model "a*exp(-k*tme)" --y signal', "no variable: none of a, k, tme"),
        ("--model gausian --y signal", "jaxfit models"),
        ("--model gaussian --y signal", "say with --x"),
        ('--model "a*t +" --y signal', "cannot read the expression"),
        ('--model "a*t + signal" --y signal', "is the fitted column"),
        ("--model a*t", "no column 'y' for --y"),
        (f"{MODEL} --x error", "no model reads x"),
        (f"{MODEL} --x t --x error", "--x names one column"),
        (f"{MODEL} --sigma error --sigma error", "name one column, or one for each"),
        (f"{MODEL} --start kk=1", "--start names 'kk'"),
        (f"{MODEL} --start k", "write a=1.5"),
        (f"{MODEL} --bounds k=1", "write a=0:5"),
        (f"{MODEL} --bounds k=0:1 --start k=2", "--start for k is 2.0, outside"),
        (f"{MODEL} --sigma 0", "sigma has zero"),
        (f"{MODEL} --sigma well", "in column 'well' is not a number"),
        (f"{MODEL} --loss l3", "loss must be one of"),
        (f"{MODEL} --level 95", "--level must lie"),
        (f"{MODEL} --shared k", "--shared needs several groups"),
        (f"{MODEL} --tied k", "write b=2*a"),
        (f"{MODEL} --tied k=c --tied c=k", "circular"),
        (f"{MODEL} --derived half=log(2)/kk", "--derived names 'kk'"),
        (f"{MODEL} --noise binomial", "binomial:TRIALS"),
        (f"{MODEL} --sigma-x 0.1", "errors of y"),
        (f"{MODEL} --save data.csv", "overwrite the data"),
        (f"{MODEL} --skip 0", "--skip"),
        (f"{MODEL} --encoding klingon", "--encoding"),
        (f"{MODEL} --model a*t --loss l1", "only with --loss l2"),
        (f"{MODEL} --out data.csv", "overwrite the data"),
        (f"{MODEL} --out fits.doc", "must end in"),
        (f"{MODEL} --plot nowhere/fit.png", "folder that exists"),
        (f"{MODEL} --colour", "No such option"),
    ],
)
def test_bad_input_names_its_cause(command, options, message):
    out, err = command(options, code=2)
    assert message in err and not out


def test_a_file_is_written_whole_or_not_at_all(tmp_path):
    path = tmp_path / "fits.csv"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), output.whole(path) as draft:
        draft.write_text("half")
        raise OSError("the disk is full")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_the_library_is_listed(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["models"])
    assert set(jf.models.LIBRARY) < set(capsys.readouterr().out.splitlines())


@pytest.mark.skipif(os.name != "posix", reason="other systems have no modes")
def test_the_cache_must_be_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder().stat().st_mode & 0o777 == 0o700
    cache_folder().chmod(0o770)
    with pytest.raises(PermissionError, match="yours alone"):
        cache_folder()


def process(tmp_path, arguments, given=""):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    environment["JAXFIT_MODE"] = "compile"
    line, root = [sys.executable, *shlex.split(arguments)], Path(jf.__file__).parents[1]
    return subprocess.run(
        line, input=given, env=environment, cwd=root, capture_output=True, text=True
    )


def test_a_repeated_fit_from_standard_input_uses_the_cache(tmp_path):
    arguments = f"-m jaxfit fit - {MODEL} --start a=2,k=1,c=1 --json"
    first, second = (process(tmp_path, arguments, DATA.to_csv(sep=";")) for _ in range(2))
    assert (first.returncode, first.stdout) == (0, second.stdout), first.stderr
    np.testing.assert_allclose(estimates(strict(first.stdout)), expected(), rtol=1e-5)
    assert ["cache hit" in done.stderr for done in (first, second)] == [False, True]
    assert any((tmp_path / "jaxfit").iterdir())


def test_a_missing_file_or_extra_is_one_line(tmp_path):
    done = process(tmp_path, f"-m jaxfit fit absent.csv {MODEL}")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "absent.csv" in done.stderr
    code = "import sys; sys.modules['typer'] = None; from jaxfit.cli import main; main()"
    done = process(tmp_path, f'-c "{code}"')
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "'.[cli]'" in done.stderr
