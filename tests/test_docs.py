import contextlib
import inspect
import io
import re
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot

import jaxfit as jf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW = "jax", "models", "timeseries"  # whose examples mostly compile
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# `make docs` runs the blocks that have options, and puts what they print on the site.
LIVE = re.compile(r"^```(python|pycon) exec.*?\n(.*?)^```", re.MULTILINE | re.DOTALL)
STATEMENT = re.compile(r"^(>>> .*\n(?:\.\.\. .*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")


def assert_prints(code, namespace, shown):
    """Rounding may change the last digits and the count of steps, but nothing else."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    new, old = (re.sub(r"\d+ steps", "steps", text) for text in (printed.getvalue(), shown))
    assert NUMBER.sub("", new).split() == NUMBER.sub("", old).split()
    numbers = [[*map(float, NUMBER.findall(text))] for text in (new, old)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-3)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.thorough] * (p.stem in SLOW)) for p in PAGES],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_run_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(text):
        exec(compile(block, page.name, "exec"), namespace)
    for target in re.findall(r"\]\(([\w/.-]+\.md)", text):
        assert (page.parent / target).exists(), target


def test_the_readme_shows_its_report():
    text = PAGES[0].read_text(encoding="utf-8")
    assert_prints(BLOCK.search(text)[1], {}, re.search(r"```text\n(.*?)```", text, re.S)[1])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:1 of 8 fits failed")  # as the plate's page says
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda p: p.stem)
def test_a_tutorial_holds_what_it_prints(page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(page.parent, tmp_path / "pages"))
    namespace = {"__name__": "__main__"}
    for language, block in LIVE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            assert_prints(block, namespace, "")
            continue
        parts = STATEMENT.split(block)[1:]
        for statement, shown in zip(parts[::2], parts[1::2], strict=True):
            assert_prints(re.sub(r"(?m)^.{4}", "", statement), namespace, shown)
    pyplot.close("all")


@pytest.mark.parametrize("module", [jf.basis, jf.ensemble, jf.losses])
def test_the_reference_lists_every_public_function(module):
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    (listed,) = re.findall(rf"::: {module.__name__}\s+options:\s+members: \[(.*?)\]", pages, re.S)
    functions = inspect.getmembers(module, inspect.isfunction)
    public = {name for name, f in functions if f.__module__ == module.__name__ and name[0] != "_"}
    assert public <= set(re.findall(r"\w+", listed))
