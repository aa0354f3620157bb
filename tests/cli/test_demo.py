import pytest

from jaxfit.cli.app import run


def test_the_demo_prints_the_answer_and_saves_a_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        run(["demo"])
    output = capsys.readouterr().out
    for text in "212.684", "0.0641213", "AIC 95.271", "100,000 of 100,000", "fits per second":
        assert text in output
    assert (tmp_path / "out/demo.png").read_bytes().startswith(b"\x89PNG")
