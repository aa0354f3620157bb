import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from experiments import runner

ROOT = Path(__file__).parents[2]


@pytest.fixture
def main(monkeypatch, tmp_path):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["experiments", "--out", str(tmp_path), *arguments])
        runner.main()

    monkeypatch.setattr(runner, "configure", lambda device: None)  # or other tests would inherit it
    return call


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    command = [sys.executable, *map(str, arguments)]
    options = {"capture_output": True, "encoding": "utf-8", "check": True, "timeout": 600}
    return subprocess.run(command, env=environment, cwd=ROOT, **options)


def test_every_script_is_listed_and_in_the_gallery(main, capsys):
    main("--list")
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[::2]]
    scripts = {path.stem for path in (ROOT / "experiments").glob("[a-z]*.py")} - {"runner"}
    assert len(listed) == 20 and set(listed) == scripts
    gallery = (ROOT / "docs/gallery.md").read_text(encoding="utf-8")
    for name in listed:
        assert f"python -m experiments {name}`" in gallery and f"(images/{name}.png)" in gallery
        assert (ROOT / f"docs/images/{name}.png").stat().st_size < 50_000


@pytest.mark.mode("auto")  # as in the other process, since the last digits depend on it
def test_the_seed_alone_fixes_the_numbers_in_a_file_or_the_package(main, tmp_path, capsys):
    def numbers(folder):
        return json.loads((folder / "kl_divergence.json").read_text(encoding="utf-8"))

    done = python("experiments/kl_divergence.py", "--seed", 3, "--out", tmp_path / "file")
    main("kl-divergence", "--seed", "3")
    assert numbers(tmp_path) == numbers(tmp_path / "file")
    assert numbers(tmp_path)["finding"] in " ".join(done.stdout.split())
    main("kl_divergence", "--seed", "4")
    key = "from_samples_by_floor"
    assert numbers(tmp_path)[key] != numbers(tmp_path / "file")[key]


def test_a_setting_reaches_the_experiment_and_its_record(main, tmp_path):
    main("tradeoff_curve", "--seconds", "2")
    record = json.loads((tmp_path / "tradeoff_curve.json").read_bytes())
    assert record["seconds"] == 2 and record["penalty"] == 100
    assert record["effort_at_zero_error"] == pytest.approx(1 / (1.5**2 + 0.5**2))
    with pytest.raises(SystemExit, match="system_identification cannot run with these settings"):
        main("system_identification", "--points", "5")


@pytest.mark.thorough
@pytest.mark.parametrize("name", runner.NAMES)
def test_every_setting_changes_the_figure(name, tmp_path):
    def picture(**given):
        runner.perform(name, tmp_path, **{"datasets": 10, **given})
        return (tmp_path / f"{name}.png").read_bytes()

    usual = picture()
    for key, value in runner.settings(name).items():
        other = 9 if key == "datasets" else type(value)(0.8 * value)
        assert picture(**{key: other}) != usual, key


@pytest.mark.thorough
def test_several_run_in_parallel_with_a_progress_bar(tmp_path):
    names = "growing_regressors", "pareto_front"
    done = python(
        "-m", "experiments", *names, "--datasets", 7, "--device", "cpu", "--out", tmp_path
    )
    assert "2/2" in done.stderr and len(list(tmp_path.iterdir())) == 4
    assert json.loads((tmp_path / "pareto_front.json").read_bytes())["datasets"] == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no experiment is called 'nothing'"),
        (["--datasets", "1"], "at least 2"),
        (["--noise", "nan"], "finite and not negative"),
        (["two_wells", "--noise", "1"], "--noise is no setting of two_wells: there is --points"),
        (["--seed", "-1"], "must not be negative"),
        (["--out", __file__], "cannot be a folder"),
        (["--device", "gpu"], "finds no GPU"),
    ],
)
def test_bad_arguments_are_named(main, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit, match="2"):
        main(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_few_points_and_a_wild_rate_still_give_a_finding(tmp_path):
    assert "Averaging 35 " in runner.perform("cross_validation", tmp_path, points=50, degree=6)
    assert "LMS diverges" in runner.perform("basis_functions", tmp_path, rate=1.0)
