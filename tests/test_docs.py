"""The manual's opening examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ragcache.options import Options
from ragcache.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("library", "ingest", "langchain", "llamaindex", "tools"))]
)
def test_the_python_examples_run(page, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAGCACHE_MODEL", tiny_model)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "handbook").mkdir()
    (tmp_path / "handbook/parking.md").write_text("Crew park in the north garage, beside the harbour office.")
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, {})
    assert (tmp_path / "kb/ragcache.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("fields", "page"), [(Settings, "configuration.md"), (Options, "library.md")])
def test_every_setting_and_option_is_described(fields, page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in fields.model_fields if f"`{name}`" not in text] == []


def test_importing_the_package_and_its_commands_loads_nothing_heavy():
    script = "import sys, ragcache, ragcache_app.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "qdrant_client"}.intersection(loaded)
