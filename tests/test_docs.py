"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

import lightning_evalkit
from lightning_evalkit.metrics import registry

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}
# Blocks fenced as `py` are fragments.
CODE = {name: code for name, text in TEXTS.items() if (code := re.findall(r"```python\n(.*?)```", text, re.DOTALL))}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CODE)
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in CODE[name]:
        exec(compile(block, name, "exec"), vars(module))


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", TEXTS[name]):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target


def test_every_page_name_and_metric_is_mentioned():
    assert not [name for name in PAGES if name != "README.md" and f"docs/{name}" not in TEXTS["README.md"]]
    assert not [name for name in lightning_evalkit.__all__ if f"`{name}" not in TEXTS["api.md"] + TEXTS["metrics.md"]]
    assert not [name for name in registry.names() if f"`{name}`" not in TEXTS["metrics.md"]]
    assert not [name for name in registry.names() if f" {name}" not in lightning_evalkit.Evaluator.__doc__]
