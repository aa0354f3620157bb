import inspect
import re
from pathlib import Path

import pytest

import jaxfit as jf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(text):
        exec(compile(block, page.name, "exec"), namespace)
    for target in re.findall(r"\]\(([\w/.-]+\.md)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("module", [jf.basis, jf.ensemble, jf.losses, jf.models])
def test_the_reference_lists_every_public_function(module):
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    (listed,) = re.findall(rf"::: {module.__name__}\s+options:\s+members: \[(.*?)\]", pages, re.S)
    functions = inspect.getmembers(module, inspect.isfunction)
    public = {name for name, f in functions if f.__module__ == module.__name__ and name[0] != "_"}
    assert public <= set(re.findall(r"\w+", listed))
